algo: trpo
env: HalfCheetah-v5
steps: 1000000
n_envs: 8
normalize_observations: true
normalize_rewards: true
batch_size: 256
n_steps: 256
policy_kwargs:
  activation_fn: SiLU
  log_std_init: -0.9812063943686538
gae_lambda: 0.8921934363250151
gamma: 0.972869528513
target_kl: 0.03710909971018817
