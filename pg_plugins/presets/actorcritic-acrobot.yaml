algo: actorcritic
env: Acrobot-v1
steps: 100000
n_envs: 8
normalize_observations: true
learning_rate:
  end: 0
  start: 0.0013252449072696881
critic_learning_rate: 0.005176340429875837
n_steps: 16
normalize_rewards: true
gamma: 0.992746246827
