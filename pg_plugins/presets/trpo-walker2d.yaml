algo: trpo
env: Walker2d-v5
steps: 1000000
n_envs: 8
normalize_observations: true
normalize_rewards: true
batch_size: 256
n_steps: 256
cg_max_steps: 25
policy_kwargs:
  log_std_init: -0.3
target_kl: 0.014
