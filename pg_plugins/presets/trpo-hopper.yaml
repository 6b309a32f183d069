algo: trpo
env: Hopper-v5
steps: 1000000
n_envs: 8
normalize_observations: true
normalize_rewards: true
batch_size: 256
n_steps: 256
target_kl:
  end: 0
  start: 0.03374838893769453
policy_kwargs:
  log_std_init: -0.7124825577474615
gae_lambda: 0.9663548219900835
gamma: 0.992774823764
