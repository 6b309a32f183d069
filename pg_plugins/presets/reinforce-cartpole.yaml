algo: reinforce
env: CartPole-v1
steps: 250000
n_envs: 8
normalize_observations: true
learning_rate:
  end: 0
  start: 0.004256791317488722
ent_coef: 0.001
n_episodes: 16
normalize_advantage: true
gamma: 0.985015716753
policy_kwargs:
  activation_fn: ReLU
  net_arch:
  - 64
