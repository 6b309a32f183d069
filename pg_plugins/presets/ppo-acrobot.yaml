algo: ppo
env: Acrobot-v1
steps: 60000
n_envs: 8
n_steps: 64
batch_size: 256
learning_rate:
  start: 0.0036
  end: 0
clip_range:
  start: 0.35
  end: 0
ent_coef: 0.001
normalize_rewards: true
recompute_advantages: true
policy_kwargs:
  net_arch:
  - 64
gae_lambda: 0.8
normalize_observations: true
