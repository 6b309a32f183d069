algo: actorcritic
env: CartPole-v1
steps: 100000
n_envs: 8
normalize_observations: true
learning_rate:
  end: 0
  start: 0.0006273478086968597
critic_learning_rate: 0.008084238393690425
ent_coef: 0.01
k: 4
n_steps: 8
normalize_rewards: true
gamma: 0.986273130093
policy_kwargs:
  net_arch:
  - 64
