# Needs gymnasium[mujoco]. Runs are long, so pilot runs set the fixed values and narrow ranges.
algo: ppo
env: HalfCheetah-v5
steps: 400_000
n_envs: 8
normalize_observations: true
normalize_rewards: true
n_steps: 256
batch_size: 256
n_epochs: 10
clip_range: 0.2
recompute_advantages: true
learning_rate: {end: 0}
ent_coef: 0
policy_kwargs: {net_arch: [128, 128], activation_fn: SiLU}

trials: 6
seeds: 1
episodes: 3
pruner: {name: median, n_startup_trials: 2}
finalists: 2
finalist_seeds: 1
space:
  learning_rate.start: {low: 3e-4, high: 5e-4, log: true}
  one_minus_gamma: {low: 0.018, high: 0.03, log: true}
  gae_lambda: {low: 0.85, high: 0.92}
  policy_kwargs.log_std_init: {low: -1.3, high: -0.9}
