algo: reinforce
env: CartPole-v1
steps: 150000
n_envs: 8
normalize_observations: true
learning_rate:
  end: 0
  start: 0.003
