"""Finds out when a Gymnasium vector env resets the envs whose episodes have ended.

Its `metadata` should say, but that dict often belongs to a class, and so tells of whichever env
wrote to it last. ALE's envs write to the one that every `VectorEnv` inherits.
"""

from contextlib import suppress

from gymnasium.vector import AutoresetMode, VectorEnv, VectorWrapper


def autoreset_mode(env: VectorEnv) -> tuple[AutoresetMode, bool]:
    """Return the env's mode, and whether it is certain, and not read from shared metadata."""
    listed = _listed(env)
    if isinstance(env, VectorWrapper):
        # Only a wrapper that changes the mode has anything to add.
        return autoreset_mode(env.env) if listed is _listed(env.env) else (listed, True)
    with suppress(ValueError):  # if it has no such attribute, or one in terms of its own
        return AutoresetMode(getattr(env, "autoreset_mode", None)), True
    if env.metadata is not type(env).metadata:
        return listed, True
    for value in vars(env).values():
        if isinstance(value, AutoresetMode):
            return value, True
    if env.metadata is VectorEnv.metadata and listed is AutoresetMode.SAME_STEP:
        return AutoresetMode.NEXT_STEP, False  # Corrected if "final_obs" ever appears.
    return listed, False


def _listed(env: VectorEnv) -> AutoresetMode:
    return AutoresetMode(env.metadata.get("autoreset_mode", AutoresetMode.NEXT_STEP))
