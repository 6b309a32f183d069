algo: trpo
env: LunarLander-v3
steps: 300000
n_envs: 8
normalize_observations: true
policy_kwargs:
  activation_fn: ReLU
cg_damping: 0.06330003268473802
gae_lambda: 0.9129427809304607
learning_rate: 0.00836001570685786
n_steps: 256
n_critic_updates: 4
normalize_rewards: true
gamma: 0.997169740193
target_kl: 0.03681478056998662
