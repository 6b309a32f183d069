algo: ppo
env: Acrobot-v1
steps: 60000
n_envs: 8
normalize_observations: true
learning_rate:
  end: 0
  start: 0.0036027682273339356
clip_range: 0.35359470072900845
ent_coef: 0.001
gae_lambda: 0.9522273073349726
batch_size: 256
n_steps: 64
normalize_rewards: true
gamma: 0.974972937908
policy_kwargs:
  net_arch:
  - 64
recompute_advantages: true
