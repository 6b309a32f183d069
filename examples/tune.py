"""Tune PPO on CartPole at a toy budget. A real study wants more trials, steps and seeds."""

from pg_plugins.tuning import tune

if __name__ == "__main__":
    result = tune(
        "ppo",
        "CartPole-v1",
        out="runs/tune-cartpole",
        workers=2,
        trials=6,
        steps=2048,
        seeds=1,
        evaluations=2,
        episodes=2,
        finalists=2,
        finalist_seeds=1,
        test_seeds=5,
        n_epochs=5,  # Fixed.
        space={"log2_n_steps": {"low": 7, "high": 9}},  # Narrowed: 128 to 512.
    )
    print(result.verdict)
    print(result.best_arguments)
    print(f"Open {result.folder.report}")
