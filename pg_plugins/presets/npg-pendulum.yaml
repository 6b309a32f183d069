algo: npg
env: Pendulum-v1
steps: 120000
n_envs: 8
n_steps: 128
batch_size: 256
learning_rate: 0.003
target_kl:
  start: 0.004
  end: 0
gae_lambda: 0.85
normalize_rewards: true
policy_kwargs:
  activation_fn: ReLU
  log_std_init: 0.3
gamma: 0.97
