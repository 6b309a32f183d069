# For `python -m benchmarks.presets generalize`. Needs gymnasium[box2d,mujoco].
algo: ppo
steps: 300_000
n_envs: 8
normalize_observations: true
normalize_rewards: true
batch_size: 256
learning_rate: {end: 0}
recompute_advantages: true
n_epochs: 10
clip_range: 0.2
ent_coef: 0
policy_kwargs: {net_arch: [64, 64]}

trials: 10
space:  # Narrow, so that what wins in short runs is still safe in long ones.
  learning_rate.start: {low: 4e-4, high: 2e-3, log: true}
  policy_kwargs.log_std_init: {low: -0.8, high: 0.0}
  one_minus_gamma: {low: 0.005, high: 0.02, log: true}
  gae_lambda: {low: 0.9, high: 0.97}
  log2_n_steps: {low: 7, high: 8}
tasks:  # The steps of a run, and the returns that count as 0 and as 1.
  Pendulum-v1: [80_000, -1200, -150]
  LunarLanderContinuous-v3: [100_000, -200, 250]
  HalfCheetah-v5: [100_000, -300, 3000]
held_out:
  InvertedDoublePendulum-v5: 100_000
  Reacher-v5: 100_000
  Swimmer-v5: 100_000
