algo: npg
env: Pendulum-v1
steps: 100_000
n_envs: 8
normalize_observations: true
target_kl: {end: 0}
policy_kwargs: {net_arch: [64, 64]}

trials: 14
seeds: 2
objective: final
episodes: 5
finalists: 3
finalist_seeds: 3
space:
  one_minus_gamma: {low: 0.02, high: 0.12, log: true}
  policy_kwargs.log_std_init: {low: -1.0, high: 0.5}
  log2_n_steps: {low: 7, high: 8}
  log2_batch_size: {low: 8, high: 9}
  learning_rate: {low: 5e-4, high: 3e-3, log: true}
  target_kl.start: {low: 0.005, high: 0.04, log: true}
