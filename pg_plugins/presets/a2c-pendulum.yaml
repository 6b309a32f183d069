algo: a2c
env: Pendulum-v1
steps: 200000
n_envs: 8
n_steps: 16
use_rms_prop: false
learning_rate:
  start: 0.0015
  end: 0
critic_learning_rate:
  start: 0.005
  end: 0.001
gae_lambda: 0.9
normalize_rewards: true
policy_kwargs:
  activation_fn: ReLU
  log_std_init: 0.5
gamma: 0.98
