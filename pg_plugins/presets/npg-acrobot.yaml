algo: npg
env: Acrobot-v1
steps: 80000
n_envs: 8
normalize_observations: true
cg_damping: 0.2611999878379712
gae_lambda: 0.8616750372357137
learning_rate: 0.006594879037539098
n_steps: 64
n_critic_updates: 17
normalize_rewards: true
gamma: 0.995341169827
policy_kwargs:
  net_arch:
  - 64
target_kl: 0.05573351385632374
