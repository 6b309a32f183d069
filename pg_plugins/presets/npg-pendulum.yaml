algo: npg
env: Pendulum-v1
steps: 100000
n_envs: 8
normalize_observations: true
policy_kwargs:
  activation_fn: ReLU
  log_std_init: -0.32600193356171087
cg_damping: 0.07952206891896924
gae_lambda: 0.863485905437609
learning_rate: 0.002681301897836887
batch_size: 512
n_steps: 64
n_critic_updates: 15
normalize_rewards: true
gamma: 0.907722582045
target_kl: 0.020518170261322598
