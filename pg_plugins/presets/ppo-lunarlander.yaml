algo: ppo
env: LunarLander-v3
steps: 300000
n_envs: 8
normalize_observations: true
learning_rate:
  end: 0
  start: 0.0011316287217975939
policy_kwargs:
  activation_fn: ReLU
clip_range: 0.31798077742078795
ent_coef: 0.001
gae_lambda: 0.9610691667927349
batch_size: 128
n_steps: 256
n_epochs: 8
normalize_rewards: true
gamma: 0.994368193815
recompute_advantages: true
