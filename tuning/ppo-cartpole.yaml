# Most settings reach CartPole's ceiling of 500, so score how soon they get there.
algo: ppo
env: CartPole-v1
steps: 20_000
trials: 40
objective: auc
