algo: reinforce
env: Pendulum-v1
steps: 400000
n_envs: 8
learning_rate:
  start: 0.005
  end: 0
critic_learning_rate: 0.02
normalize_advantage: true
normalize_rewards: true
policy_kwargs:
  activation_fn: ReLU
  log_std_init: 0.4
gamma: 0.95
