# Needs gymnasium[box2d].
algo: ppo
env: LunarLander-v3
steps: 300_000
n_envs: 8
trials: 100
space:
  # The reward for landing comes hundreds of steps late.
  one_minus_gamma: {low: 5e-4, high: 0.02, log: true}
