# The fixed values are rounded from an earlier, wider study for quick learning, except that gamma
# and the clip's schedule were chosen in trial runs.
algo: ppo
env: Acrobot-v1
steps: 60_000
n_envs: 8
n_steps: 64
batch_size: 256
n_epochs: 10
learning_rate: {start: 0.0036, end: 0}
clip_range: {start: 0.35, end: 0}
gamma: 0.99
ent_coef: 0.001
normalize_rewards: true
recompute_advantages: true
policy_kwargs: {net_arch: [64], activation_fn: Tanh}

objective: tail
sampler: bruteforce
pruner: {name: threshold, lower: -100}
trials: 4
evaluations: 1
episodes: 96
finalists: 2
finalist_seeds: 4
space:
  normalize_observations: [false, true]
  gae_lambda: [0.8, 0.9]
