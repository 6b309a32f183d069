"""What the known code around an island may have set for it, besides its arguments."""

from collections.abc import Callable
from contextlib import ExitStack
from contextvars import ContextVar, copy_context
from typing import Any

import torch
from tensordict.nn.probabilistic import interaction_type, set_interaction_type
from torchrl.modules import recurrent_mode, set_recurrent_mode

# Each key is a context variable, or makes a block in which a mode has the value.
Settings = dict[Any, Any]


def current_settings() -> Settings:
    modes = {
        torch.set_grad_enabled: torch.is_grad_enabled(),
        set_interaction_type: interaction_type(),
        set_recurrent_mode: recurrent_mode(),
    }
    return {**modes, **copy_context()}


def settings_since(earlier: Settings) -> Settings:
    return {key: x for key, x in current_settings().items() if x is not earlier.get(key)}


def under(settings: Settings, function: Callable[..., Any], *args: Any) -> Any:
    with ExitStack() as stack:
        for key, value in settings.items():
            if isinstance(key, ContextVar):
                stack.callback(key.reset, key.set(value))
            else:
                stack.enter_context(key(value))
        return function(*args)
