algo: reinforce
env: Pendulum-v1
steps: 400_000
n_envs: 8
normalize_observations: true
learning_rate: {end: 0}
policy_kwargs: {net_arch: [64, 64]}

trials: 14
seeds: 1
objective: final
episodes: 5
finalists: 2
finalist_seeds: 3
space:
  one_minus_gamma: {low: 0.02, high: 0.12, log: true}
  policy_kwargs.log_std_init: {low: -1.0, high: 0.5}
  learning_rate.start: {low: 2e-3, high: 3e-2, log: true}
  n_episodes: [8, 16]
  ent_coef: [0.0, 0.001, 0.01]
