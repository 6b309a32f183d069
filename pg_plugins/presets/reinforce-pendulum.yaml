algo: reinforce
env: Pendulum-v1
steps: 400000
n_envs: 8
normalize_observations: true
learning_rate:
  end: 0
  start: 0.008747064810385988
policy_kwargs:
  activation_fn: ReLU
  log_std_init: 0.38839495743899155
ent_coef: 0.001
n_episodes: 16
normalize_advantage: true
gamma: 0.917374933124
