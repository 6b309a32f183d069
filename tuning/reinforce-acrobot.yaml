# The fixed values were chosen in trial runs, starting from the winner of an earlier, wider study.
# With the baseline `mean`, the policy stays as it is until an episode first reaches the goal.
algo: reinforce
env: Acrobot-v1
steps: 320_000
n_envs: 8
n_episodes: 8
baseline: mean
learning_rate: {end: 0}
gamma: 0.995
ent_coef: 0.0
normalize_advantage: false
normalize_observations: true
normalize_rewards: true
policy_kwargs: {net_arch: [64], activation_fn: Tanh}

objective: tail
sampler: bruteforce
pruner: none
trials: 2
seeds: 1
evaluations: 1
episodes: 48
finalists: 2
finalist_seeds: 2
space:
  learning_rate.start: [0.007, 0.01]
