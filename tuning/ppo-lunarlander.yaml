# Needs gymnasium[box2d].
algo: ppo
env: LunarLander-v3
steps: 300_000
n_envs: 8
normalize_observations: true
learning_rate: {end: 0}
policy_kwargs: {net_arch: [64, 64]}

trials: 24
seeds: 1
objective: auc
episodes: 5
finalists: 2
finalist_seeds: 2
space:
  one_minus_gamma: {low: 0.001, high: 0.01, log: true}
  learning_rate.start: {low: 3e-4, high: 5e-3, log: true}
  log2_n_steps: {low: 6, high: 9}
  log2_batch_size: {low: 7, high: 8}
  n_epochs: {low: 4, high: 12}
  recompute_advantages: [false, true]
  gae_lambda: {low: 0.9, high: 0.99}
  ent_coef: [0.0, 0.001, 0.01]
