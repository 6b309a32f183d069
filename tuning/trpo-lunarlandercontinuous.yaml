# Needs gymnasium[box2d].
algo: trpo
env: LunarLanderContinuous-v3
steps: 300_000
n_envs: 8
normalize_observations: true
policy_kwargs: {net_arch: [64, 64]}

trials: 24
seeds: 1
objective: auc
episodes: 5
finalists: 2
finalist_seeds: 2
space:
  one_minus_gamma: {low: 0.001, high: 0.01, log: true}
  policy_kwargs.log_std_init: {low: -1.0, high: 0.5}
  log2_n_steps: {low: 7, high: 9}
  log2_batch_size: {low: 7, high: 9}
  learning_rate: {low: 5e-4, high: 1e-2, log: true}
  target_kl: {low: 0.005, high: 0.08, log: true}
  gae_lambda: {low: 0.9, high: 0.99}
