algo: trpo
env: Pendulum-v1
steps: 100000
n_envs: 8
normalize_observations: true
policy_kwargs:
  activation_fn: ReLU
  log_std_init: 0.21201031553375416
cg_damping: 0.045276804508864996
gae_lambda: 0.8662260183641666
learning_rate: 0.0033516203099555127
batch_size: 512
n_steps: 64
n_critic_updates: 20
normalize_rewards: true
gamma: 0.921761653877
target_kl: 0.015651889453073983
