algo: trpo
env: LunarLanderContinuous-v3
steps: 300000
n_envs: 8
normalize_observations: true
policy_kwargs:
  log_std_init: 0.31378117582988824
cg_damping: 0.05351339463416008
gae_lambda: 0.958975844992429
learning_rate: 0.0040384070197425565
batch_size: 256
n_steps: 512
gamma: 0.993377483226
target_kl: 0.007319225115336899
