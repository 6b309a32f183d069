algo: reinforce
env: Acrobot-v1
steps: 320000
n_envs: 8
baseline: mean
learning_rate:
  end: 0
  start: 0.007
gamma: 0.995
normalize_observations: true
normalize_rewards: true
policy_kwargs:
  net_arch:
  - 64
