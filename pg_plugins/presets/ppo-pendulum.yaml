algo: ppo
env: Pendulum-v1
steps: 60000
n_envs: 8
normalize_observations: true
learning_rate:
  end: 0
  start: 0.004515753598965522
policy_kwargs:
  log_std_init: 0.3702506593953845
clip_range: 0.13233188723294378
ent_coef: 0.01
gae_lambda: 0.9129120284838718
batch_size: 128
n_steps: 128
n_epochs: 12
normalize_rewards: true
gamma: 0.914400971584
recompute_advantages: true
