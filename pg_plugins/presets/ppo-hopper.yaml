algo: ppo
env: Hopper-v5
steps: 1000000
n_envs: 8
normalize_observations: true
normalize_rewards: true
n_steps: 256
batch_size: 256
recompute_advantages: true
learning_rate:
  end: 0
  start: 0.0004
policy_kwargs:
  log_std_init: -0.4
gamma: 0.992
