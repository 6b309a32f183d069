algo: ppo
steps: 300000
n_envs: 8
normalize_observations: true
normalize_rewards: true
batch_size: 256
learning_rate:
  end: 0
  start: 0.0016802835263655998
recompute_advantages: true
gae_lambda: 0.9306311047883885
n_steps: 256
gamma: 0.99149205249
