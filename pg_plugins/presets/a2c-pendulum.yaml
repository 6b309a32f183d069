algo: a2c
env: Pendulum-v1
steps: 200000
n_envs: 8
normalize_observations: true
learning_rate:
  end: 0
  start: 0.0013252449072696881
policy_kwargs:
  activation_fn: ReLU
  log_std_init: -0.8934459127031695
ent_coef: 0.001
gae_lambda: 0.9089766365993794
max_grad_norm: 1.8463165777223223
n_steps: 11
normalize_advantage: true
normalize_rewards: true
gamma: 0.948407064498
