"""How an attribute of a model is laid out as an entry of the file's `data`.

An entry is plain JSON, or a dict with a pickle in it. One that the model is built from must load
whole. Any other is optional, and what cannot be loaded of it is left out with a warning.
"""

import base64
import inspect
import warnings
from typing import Any

from pg_plugins.sb3.checkpoints.parsing import Untrusted

PICKLE = ":serialized:"
# To stock SB3 an entry with only this key is plain JSON, so it needs none of the classes inside.
OWN_PICKLE = ":pg_plugins:"
TYPE = ":type:"
# SB3 calls these classes with these arguments while it loads.
SB3_PARTS = {"policy_class", "policy_kwargs", "rollout_buffer_class", "rollout_buffer_kwargs"}
SPACES = {"observation_space", "action_space", "_env_spaces"}


def needed(cls: type) -> set[str]:
    """The attributes that a model is built from: its spaces and its constructor's settings."""
    settings = {name for base in cls.__mro__[:-1] for name in inspect.signature(base).parameters}
    return settings | SB3_PARTS | SPACES


def takes_functions(key: str) -> bool:
    """Whether the entry may hold functions. One that `load` calls as a class may not."""
    return key not in SB3_PARTS and not key.endswith("_class")


def pickles(entry: Any) -> list[str]:
    """The entry's pickles in Base64, the best first. A schedule may have samples as its second."""
    if not isinstance(entry, dict):
        return []
    return [str(entry[name]) for name in (OWN_PICKLE, PICKLE) if name in entry]


def as_text(pickled: bytes) -> str:
    return base64.b64encode(pickled).decode()


def explanation(key: str, error: Exception) -> str:
    """Why the entry does not load, and what the user can do about it."""
    if not isinstance(error, Untrusted):
        return f"its entry {key!r} is unreadable: {error!r}"
    return (
        f"the entry {key!r} {error}. Give `load` a replacement with "
        f"custom_objects={{{key!r}: ...}}, or pass trust=True to run the file's code."
    )


def warn(message: str) -> None:
    warnings.warn(message, stacklevel=2)
