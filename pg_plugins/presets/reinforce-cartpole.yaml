algo: reinforce
env: CartPole-v1
steps: 400000
n_envs: 8
learning_rate:
  end: 0
  start: 0.01
gamma: 0.995
ent_coef: 0.001
normalize_advantage: true
normalize_observations: true
normalize_rewards: true
policy_kwargs:
  net_arch:
  - 64
