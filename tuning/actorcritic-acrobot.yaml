algo: actorcritic
env: Acrobot-v1
steps: 100_000
n_envs: 8
normalize_observations: true
learning_rate: {end: 0}

trials: 16
seeds: 2
objective: auc
episodes: 5
finalists: 2
finalist_seeds: 3
space:
  one_minus_gamma: {low: 0.003, high: 0.03, log: true}
  policy_kwargs.net_arch: [[64], [64, 64]]
  learning_rate.start: {low: 3e-4, high: 1e-2, log: true}
  critic_learning_rate: {low: 1e-3, high: 2e-2, log: true}
  log2_n_steps: {low: 3, high: 5}
  log2_k: {low: 2, high: 5}
  ent_coef: [0.0, 0.001, 0.01]
