# These values were chosen in trial runs. The study searches nothing: it writes them out,
# and compares this gamma with the default. Give a setting more choices to search it.
algo: npg
env: Pendulum-v1
steps: 120_000
n_envs: 8
n_steps: 128
batch_size: 256
n_critic_updates: 10
learning_rate: 0.003
target_kl: {start: 0.004, end: 0}
cg_damping: 0.1
gae_lambda: 0.85
normalize_observations: false
normalize_rewards: true
policy_kwargs: {net_arch: [64, 64], activation_fn: ReLU, log_std_init: 0.3}

objective: tail
solved_at: -200
sampler: bruteforce
pruner: none
trials: 1
seeds: 1
evaluations: 1
episodes: 48
finalists: 1
finalist_seeds: 1
space:
  gamma: [0.97]
