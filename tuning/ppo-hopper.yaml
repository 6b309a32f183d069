# Needs gymnasium[mujoco].
algo: ppo
env: Hopper-v5
steps: 500_000
trials: 100
normalize_observations: true
normalize_rewards: true
ent_coef: 0
space:
  learning_rate: {low: 3e-5, high: 1e-3, log: true}
  log2_n_steps: {low: 9, high: 12}
  vf_coef: {low: 0.25, high: 1}
