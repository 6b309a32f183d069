# A2C varies much from seed to seed.
algo: a2c
env: Acrobot-v1
steps: 100_000
n_envs: 8
trials: 60
seeds: 3
