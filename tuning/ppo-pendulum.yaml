# The fixed values are rounded from an earlier, wider study for quick learning, except that ReLU and
# raw observations were chosen in trial runs.
algo: ppo
env: Pendulum-v1
steps: 60_000
n_envs: 8
n_steps: 128
batch_size: 128
n_epochs: 12
learning_rate: {start: 0.0045, end: 0}
clip_range: 0.13
gae_lambda: 0.91
ent_coef: 0.01
normalize_observations: false
normalize_rewards: true
recompute_advantages: true
policy_kwargs: {net_arch: [64, 64], activation_fn: ReLU, log_std_init: 0.37}

objective: tail
solved_at: -200
sampler: bruteforce
pruner: none
trials: 3
seeds: 2
evaluations: 1
episodes: 48
finalists: 2
finalist_seeds: 4
space:
  gamma: [0.92, 0.95, 0.97]
