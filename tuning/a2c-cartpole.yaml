algo: a2c
env: CartPole-v1
steps: 100_000
n_envs: 8
normalize_observations: true
learning_rate: {end: 0}

trials: 24
seeds: 2
objective: auc
episodes: 5
finalists: 3
finalist_seeds: 3
space:
  one_minus_gamma: {low: 0.005, high: 0.05, log: true}
  policy_kwargs.net_arch: [[64], [64, 64]]
  learning_rate.start: {low: 3e-4, high: 1e-2, log: true}
  n_steps: {low: 5, high: 32, log: true}
  ent_coef: [0.0, 0.001, 0.01]
