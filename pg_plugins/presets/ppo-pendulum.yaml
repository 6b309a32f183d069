algo: ppo
env: Pendulum-v1
steps: 60000
n_envs: 8
n_steps: 128
batch_size: 128
n_epochs: 12
learning_rate:
  start: 0.0045
  end: 0
clip_range: 0.13
gae_lambda: 0.91
ent_coef: 0.01
normalize_rewards: true
recompute_advantages: true
policy_kwargs:
  activation_fn: ReLU
  log_std_init: 0.37
gamma: 0.97
