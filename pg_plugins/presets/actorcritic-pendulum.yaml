algo: actorcritic
env: Pendulum-v1
steps: 200000
n_envs: 8
n_steps: 16
learning_rate:
  start: 0.0015
  end: 0
critic_learning_rate:
  start: 0.005
  end: 0.001
normalize_rewards: true
policy_kwargs:
  activation_fn: ReLU
  log_std_init: 0.6
gamma: 0.97
