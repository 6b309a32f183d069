algo: ppo
env: CartPole-v1
steps: 40000
n_envs: 8
n_steps: 128
batch_size: 128
learning_rate:
  start: 0.0026
  end: 0
clip_range:
  start: 0.29
  end: 0
gamma: 0.995
gae_lambda: 0.93
normalize_rewards: true
recompute_advantages: true
