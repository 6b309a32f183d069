algo: ppo
steps: 300000
n_envs: 8
normalize_observations: true
normalize_rewards: true
batch_size: 256
learning_rate:
  end: 0
  start: 0.0018863894340695312
recompute_advantages: true
policy_kwargs:
  activation_fn: ReLU
  log_std_init: -0.05952268936587113
gae_lambda: 0.9624241100547456
n_steps: 128
gamma: 0.985015716753
