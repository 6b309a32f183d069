algo: trpo
env: Pendulum-v1
steps: 100000
n_envs: 8
normalize_observations: true
policy_kwargs:
  activation_fn: ReLU
  log_std_init: 0.09000349453860756
cg_damping: 0.21907893162049658
gae_lambda: 0.9395773133738271
learning_rate: 0.0005449293848002044
n_steps: 128
n_critic_updates: 6
gamma: 0.959584334401
target_kl: 0.009273251652710365
