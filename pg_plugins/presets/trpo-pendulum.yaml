algo: trpo
env: Pendulum-v1
steps: 120000
n_envs: 8
n_steps: 128
batch_size: 256
learning_rate: 0.003
target_kl:
  end: 0
  start: 0.01
gamma: 0.97
gae_lambda: 0.9
normalize_rewards: true
policy_kwargs:
  activation_fn: ReLU
  log_std_init: 0.3
