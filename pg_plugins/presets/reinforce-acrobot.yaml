algo: reinforce
env: Acrobot-v1
steps: 250000
n_envs: 8
normalize_observations: true
learning_rate:
  end: 0
  start: 0.015489752580875179
ent_coef: 0.01
n_episodes: 16
normalize_advantage: true
normalize_rewards: true
gamma: 0.994595269097
