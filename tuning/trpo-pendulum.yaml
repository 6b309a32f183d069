algo: trpo
env: Pendulum-v1
steps: 100_000
n_envs: 8
normalize_observations: true
policy_kwargs: {net_arch: [64, 64]}

trials: 24
seeds: 2
objective: final  # Long steps learn quickly here, and then unlearn.
episodes: 5
finalists: 3
finalist_seeds: 3
space:
  one_minus_gamma: {low: 0.02, high: 0.12, log: true}
  policy_kwargs.log_std_init: {low: -1.0, high: 0.5}
  log2_n_steps: {low: 5, high: 8}
  log2_batch_size: {low: 7, high: 9}
  learning_rate: {low: 5e-4, high: 1e-2, log: true}
  target_kl: {low: 0.005, high: 0.08, log: true}
