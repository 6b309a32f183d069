algo: ppo
env: LunarLanderContinuous-v3
steps: 300000
n_envs: 8
normalize_observations: true
learning_rate:
  end: 0
  start: 0.00040218613661112857
policy_kwargs:
  activation_fn: ReLU
  log_std_init: -0.01597726225726051
clip_range: 0.24674505786189088
gae_lambda: 0.9452791426877941
batch_size: 128
n_steps: 256
n_epochs: 8
normalize_rewards: true
gamma: 0.998741953503
