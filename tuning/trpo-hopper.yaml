# Needs gymnasium[mujoco]. Runs are long, so pilot runs set the fixed values and narrow ranges.
algo: trpo
env: Hopper-v5
steps: 600_000
n_envs: 8
normalize_observations: true
normalize_rewards: true
batch_size: 256
learning_rate: 1e-3
n_critic_updates: 10
cg_damping: 0.1
n_steps: 256
target_kl: {end: 0}
policy_kwargs: {net_arch: [64, 64], activation_fn: Tanh}

trials: 4
seeds: 1
episodes: 3
pruner: {name: median, n_startup_trials: 2}
finalists: 2
finalist_seeds: 1
space:
  target_kl.start: {low: 0.025, high: 0.035, log: true}
  one_minus_gamma: {low: 0.006, high: 0.008, log: true}
  gae_lambda: {low: 0.96, high: 0.975}
  policy_kwargs.log_std_init: {low: -0.8, high: -0.6}
