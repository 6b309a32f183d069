algo: reinforce
env: CartPole-v1
steps: 250_000
n_envs: 8
normalize_observations: true
learning_rate: {end: 0}

trials: 8
seeds: 2
objective: final
episodes: 5
finalists: 2
finalist_seeds: 2
space:
  one_minus_gamma: {low: 0.005, high: 0.02, log: true}
  policy_kwargs.net_arch: [[64], [64, 64]]
  learning_rate.start: {low: 2e-3, high: 8e-3, log: true}
  n_episodes: [8, 16]
  ent_coef: [0.0, 0.001, 0.01]
