# These values were chosen in trial runs. The study searches nothing: it writes them out,
# and compares this gamma with the default. Give a setting more choices to search it.
algo: a2c
env: Pendulum-v1
steps: 200_000
n_envs: 8
n_steps: 16
use_rms_prop: false
learning_rate: {start: 0.0015, end: 0}
critic_learning_rate: {start: 0.005, end: 0.001}
gae_lambda: 0.9
ent_coef: 0.0
max_grad_norm: 0.5
normalize_advantage: false
normalize_observations: false
normalize_rewards: true
policy_kwargs: {net_arch: [64, 64], activation_fn: ReLU, log_std_init: 0.5}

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
  gamma: [0.98]
