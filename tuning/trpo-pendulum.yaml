# The fixed values were chosen in trial runs, starting from the winner of an earlier, wider study.
algo: trpo
env: Pendulum-v1
steps: 120_000
n_envs: 8
n_steps: 128
batch_size: 256
n_critic_updates: 10
learning_rate: 0.003
target_kl: {end: 0}
cg_damping: 0.1
gamma: 0.97
gae_lambda: 0.9
normalize_observations: false
normalize_rewards: true
policy_kwargs: {net_arch: [64, 64], activation_fn: ReLU, log_std_init: 0.3}

objective: tail
solved_at: -200
sampler: bruteforce
pruner: none
trials: 2
seeds: 2
evaluations: 1
episodes: 48
finalists: 2
finalist_seeds: 3
space:
  target_kl.start: [0.01, 0.03]
