"""Imports TorchRL and undoes what that import changes for the whole process.

TorchRL turns off torch's distribution validation and fixes the multiprocessing start method to
spawn. Every package here that uses TorchRL imports this module first.
"""

import multiprocessing
import warnings
from importlib import import_module

from torch.distributions import Distribution

from pg_plugins._torch import VALIDATE_ARGS

_validates = getattr(Distribution, VALIDATE_ARGS)
_start_method = multiprocessing.get_start_method(allow_none=True)

with warnings.catch_warnings():
    warnings.filterwarnings("ignore", "failed to set start method")
    import_module("torchrl.objectives")

Distribution.set_default_validate_args(_validates)
multiprocessing.set_start_method(_start_method, force=True)


def _keep_unvalidated(kind: type[Distribution]) -> None:
    """TorchRL's own distributions rely on not being validated: `TanhNormal.support` raises."""
    if kind.__module__.startswith(("torchrl.", "tensordict.")):
        setattr(kind, VALIDATE_ARGS, False)
    for subclass in kind.__subclasses__():
        _keep_unvalidated(subclass)


_keep_unvalidated(Distribution)
