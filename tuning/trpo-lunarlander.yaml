# Needs gymnasium[box2d].
algo: trpo
env: LunarLander-v3
steps: 300_000
n_envs: 8
normalize_observations: true
normalize_rewards: true
target_kl: {end: 0}
policy_kwargs: {net_arch: [64, 64]}

trials: 14
seeds: 1
objective: final
episodes: 5
finalists: 2
finalist_seeds: 2
space:
  one_minus_gamma: {low: 0.001, high: 0.005, log: true}
  log2_n_steps: {low: 7, high: 9}
  log2_batch_size: {low: 8, high: 9}
  learning_rate: {low: 1e-3, high: 5e-3, log: true}
  target_kl.start: {low: 0.015, high: 0.06, log: true}
  gae_lambda: {low: 0.9, high: 0.99}
