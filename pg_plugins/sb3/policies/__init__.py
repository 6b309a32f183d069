"""Our policy classes, what can be added to any policy, and a policy's TorchRL views."""

from pg_plugins.sb3.policies.memory import CnnGruPolicy, MlpGruPolicy, MultiInputGruPolicy
from pg_plugins.sb3.policies.native import TorchRLPolicy
from pg_plugins.sb3.policies.simple import LinearPolicy, TabularPolicy

__all__ = [
    "CnnGruPolicy",
    "LinearPolicy",
    "MlpGruPolicy",
    "MultiInputGruPolicy",
    "TabularPolicy",
    "TorchRLPolicy",
]
