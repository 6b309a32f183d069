algo: a2c
env: Pendulum-v1
steps: 200000
n_envs: 8
normalize_observations: true
learning_rate:
  end: 0
  start: 0.0013261758017947746
policy_kwargs:
  activation_fn: ReLU
  log_std_init: -0.14505263394810264
ent_coef: 0.01
gae_lambda: 0.9287980398459275
max_grad_norm: 1.652121736686761
normalize_advantage: true
normalize_rewards: true
gamma: 0.956880184252
