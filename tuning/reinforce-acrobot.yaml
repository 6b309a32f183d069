algo: reinforce
env: Acrobot-v1
steps: 250_000
n_envs: 8
normalize_observations: true
learning_rate: {end: 0}

trials: 14
seeds: 1
objective: auc
episodes: 5
finalists: 2
finalist_seeds: 3
space:
  one_minus_gamma: {low: 0.003, high: 0.03, log: true}
  policy_kwargs.net_arch: [[64], [64, 64]]
  learning_rate.start: {low: 2e-3, high: 3e-2, log: true}
  n_episodes: [8, 16]
  ent_coef: [0.0, 0.001, 0.01]
