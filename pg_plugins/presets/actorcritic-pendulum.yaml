algo: actorcritic
env: Pendulum-v1
steps: 200000
n_envs: 8
normalize_observations: true
learning_rate:
  end: 0
  start: 0.0009723287801779598
policy_kwargs:
  activation_fn: ReLU
  log_std_init: 0.030910870180293037
critic_learning_rate: 0.003177864244285703
ent_coef: 0.001
k: 32
n_steps: 8
normalize_rewards: true
gamma: 0.935511079516
