algo: a2c
env: CartPole-v1
steps: 100000
n_envs: 8
normalize_observations: true
learning_rate:
  end: 0
  start: 0.009600520185785505
ent_coef: 0.01
gae_lambda: 0.887720302692464
max_grad_norm: 0.399764825839305
n_steps: 7
normalize_advantage: true
normalize_rewards: true
gamma: 0.991221999599
policy_kwargs:
  net_arch:
  - 64
