"""Recognising the Arcade Learning Environment's games."""

from contextlib import suppress

EXTRA = "Atari needs the `atari` extra: pip install '.[atari]' in a clone"


def is_atari(env_id: str) -> bool:
    """Whether the id is a game's. The games are registered if it might be."""
    import gymnasium as gym  # The command line checks its input before this slow import.

    env_id = env_id.rpartition(":")[2]
    if env_id not in gym.registry:
        with suppress(ImportError):
            import ale_py  # noqa: F401
    if env_id in gym.registry:
        return "AtariEnv" in str(gym.registry[env_id].entry_point)
    return env_id.startswith("ALE/") or "NoFrameskip" in env_id
