algo: a2c
env: Acrobot-v1
steps: 100000
n_envs: 8
normalize_observations: true
learning_rate:
  end: 0
  start: 0.005202892296008538
ent_coef: 0.01
gae_lambda: 0.8091605196527621
max_grad_norm: 0.8545435525735811
n_steps: 18
normalize_advantage: true
normalize_rewards: true
gamma: 0.996080066768
policy_kwargs:
  net_arch:
  - 64
