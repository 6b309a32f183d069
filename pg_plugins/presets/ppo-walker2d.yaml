algo: ppo
env: Walker2d-v5
steps: 1000000
n_envs: 8
normalize_observations: true
normalize_rewards: true
n_steps: 256
batch_size: 256
recompute_advantages: true
learning_rate:
  end: 0
  start: 0.0006566794763301918
policy_kwargs:
  log_std_init: -0.6820467268012412
gae_lambda: 0.941952540157093
gamma: 0.990312876789
