"""Rejax's PPO, in which JAX compiles the whole loop, with gymnax's copy of the env."""

import jax
from rejax import PPO

from benchmarks.timing import Work
from benchmarks.workloads import Workload


def ppo(workload: Workload) -> Work:
    """It has the workload's sizes, and otherwise SB3's defaults."""
    settings = {"n_steps": 2048, "batch_size": 64, "n_epochs": 10} | workload.settings
    rollout = settings["n_steps"] * workload.n_envs
    agent = PPO.create(
        env=workload.env,
        agent_kwargs={"activation": "tanh"},
        num_envs=workload.n_envs,
        num_steps=settings["n_steps"],
        num_minibatches=rollout // settings["batch_size"],
        num_epochs=settings["n_epochs"],
        learning_rate=3e-4,
        ent_coef=0.0,
        max_grad_norm=0.5,
    )
    iterate = jax.jit(agent.train_iteration)
    state = iterate(agent.init_state(jax.random.PRNGKey(0)))  # Its types settle after one call.

    def learn(steps: int) -> int:
        nonlocal state
        for _ in range(iterations := -(-steps // rollout)):
            state = iterate(state)
        jax.block_until_ready(state)
        return iterations * rollout

    learn(1)
    return learn
