# Needs gymnasium[mujoco]. Runs are long, so pilot runs set the fixed values and narrow ranges.
algo: trpo
env: HalfCheetah-v5
steps: 500_000
n_envs: 8
normalize_observations: true
normalize_rewards: true
batch_size: 256
learning_rate: 1e-3
n_critic_updates: 10
cg_damping: 0.1
n_steps: 256
policy_kwargs: {net_arch: [64, 64]}

trials: 6
seeds: 1
episodes: 3
pruner: {name: median, n_startup_trials: 2}
finalists: 2
finalist_seeds: 1
space:
  target_kl: {low: 0.02, high: 0.04, log: true}
  one_minus_gamma: {low: 0.02, high: 0.035, log: true}
  gae_lambda: {low: 0.85, high: 0.92}
  policy_kwargs.activation_fn: [Tanh, ReLU, SiLU]
  policy_kwargs.log_std_init: {low: -1.2, high: -0.7}
