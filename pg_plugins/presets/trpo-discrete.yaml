algo: trpo
steps: 300000
n_envs: 8
normalize_observations: true
normalize_rewards: true
batch_size: 256
target_kl:
  end: 0
  start: 0.008444665531588359
gae_lambda: 0.9488341837149086
n_steps: 128
gamma: 0.987399041906
