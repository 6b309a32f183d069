# These values were chosen in trial runs. The study searches nothing: it writes them out,
# and compares this gamma with the default. Give a setting more choices to search it.
algo: reinforce
env: Pendulum-v1
steps: 400_000
n_envs: 8
n_episodes: 8
learning_rate: {start: 0.005, end: 0}
critic_learning_rate: 0.02
ent_coef: 0.0
normalize_advantage: true
normalize_observations: false
normalize_rewards: true
policy_kwargs: {net_arch: [64, 64], activation_fn: ReLU, log_std_init: 0.4}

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
  gamma: [0.95]
