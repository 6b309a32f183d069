algo: trpo
env: LunarLander-v3
steps: 300000
n_envs: 8
normalize_observations: true
normalize_rewards: true
target_kl:
  end: 0
  start: 0.015
batch_size: 256
n_steps: 512
gamma: 0.995
