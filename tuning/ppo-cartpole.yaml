# The fixed values are rounded from an earlier, wider study for quick learning, except that gamma,
# gae_lambda, the clip's schedule, Tanh and raw observations were chosen in trial runs. They keep
# the final policy from letting the cart drift off its track.
algo: ppo
env: CartPole-v1
steps: 40_000
n_envs: 8
n_steps: 128
batch_size: 128
n_epochs: 10
learning_rate: {start: 0.0026, end: 0}
clip_range: {start: 0.29, end: 0}
gamma: 0.995
gae_lambda: 0.93
normalize_observations: false
normalize_rewards: true
recompute_advantages: true
policy_kwargs: {net_arch: [64, 64], activation_fn: Tanh}

objective: tail
sampler: bruteforce
pruner: {name: threshold, lower: 475}
trials: 2
evaluations: 5
finalists: 2
finalist_seeds: 4
space:
  ent_coef: [0.0, 0.01]
