algo: trpo
env: Pendulum-v1
steps: 100_000
n_envs: 2
trials: 60
