algo: npg
env: Pendulum-v1
steps: 100000
n_envs: 8
normalize_observations: true
target_kl:
  end: 0
  start: 0.009697648428344217
policy_kwargs:
  activation_fn: ReLU
  log_std_init: 0.39394429636432116
cg_damping: 0.027380096858317052
gae_lambda: 0.8237455437908489
learning_rate: 0.0008839119655145652
batch_size: 256
n_steps: 128
n_critic_updates: 15
gamma: 0.948926440938
