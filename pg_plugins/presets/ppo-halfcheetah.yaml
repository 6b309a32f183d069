algo: ppo
env: HalfCheetah-v5
steps: 1000000
n_envs: 8
normalize_observations: true
normalize_rewards: true
n_steps: 256
batch_size: 256
recompute_advantages: true
learning_rate:
  end: 0
  start: 0.00048135303181359566
policy_kwargs:
  net_arch:
  - 128
  - 128
  activation_fn: SiLU
  log_std_init: -1.2651482801193839
gae_lambda: 0.8897631192765753
gamma: 0.981334837907
