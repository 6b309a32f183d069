algo: ppo
env: CartPole-v1
steps: 40000
n_envs: 8
normalize_observations: true
learning_rate:
  end: 0
  start: 0.002617921104354468
clip_range: 0.2860351244589351
gae_lambda: 0.8511766238727325
batch_size: 128
n_steps: 128
n_epochs: 11
normalize_rewards: true
gamma: 0.988271664338
policy_kwargs:
  activation_fn: ReLU
recompute_advantages: true
