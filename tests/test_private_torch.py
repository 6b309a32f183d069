"""Only `pg_plugins/_torch.py` may name private parts of torch, which any release may change."""

import ast
import re
import tomllib
from pathlib import Path

import pytest
import torch
from packaging.requirements import Requirement
from packaging.version import Version
from torch import nn

ROOT = Path(__file__).parents[1]
PACKAGE = ROOT / "pg_plugins"


def is_private(name):
    return name.startswith("_") and not name.endswith("__")


def private_attributes():
    """Those of the kinds of torch object that the package handles."""
    layer = nn.Linear(1, 1)
    optimizer = torch.optim.SGD(layer.parameters())
    torch.optim.lr_scheduler.ConstantLR(optimizer)
    optimizer.step()
    objects = [layer, layer.weight, layer.weight.untyped_storage(), optimizer, optimizer.step]
    objects += [torch.ops.aten.add.Tensor, torch.distributions.Normal(0.0, 1.0)]
    return {name for item in objects for name in dir(item) if is_private(name)}


ATTRIBUTES = private_attributes()


def private_uses(source):
    """Private names under what is imported from torch, and private attributes of its objects.

    A class may use what it inherits from torch, through `self`, `cls` or `super()`.
    """
    nodes, from_torch, found = list(ast.walk(ast.parse(source))), set(), []
    for node in nodes:
        for alias in node.names if isinstance(node, ast.Import | ast.ImportFrom) else ():
            path = f"{getattr(node, 'module', None) or ''}.{alias.name}".strip(".").split(".")
            if path[0] == "torch":
                from_torch.add(alias.asname or alias.name.partition(".")[0])
                found += filter(is_private, path)
    for node in nodes:
        if isinstance(node, ast.Attribute) and is_private(node.attr):
            owner = ast.unparse(node.value)
            is_attribute = node.attr in ATTRIBUTES and owner not in ("self", "cls", "super()")
            if is_attribute or owner.partition(".")[0] in from_torch:
                found.append(node.attr)
        elif isinstance(node, ast.Constant) and node.value in ATTRIBUTES:
            found.append(node.value)
    return found


def test_private_names_are_used_in_one_file():
    files = {x.relative_to(PACKAGE).as_posix(): x for x in PACKAGE.rglob("*.py")}
    uses = {name: private_uses(path.read_text("utf-8")) for name, path in files.items()}
    assert uses["_torch.py"]
    assert {name: x for name, x in uses.items() if x and name != "_torch.py"} == {}


@pytest.mark.parametrize(
    ("source", "expected"),
    [
        ("import torch._dynamo", ["_dynamo"]),
        ("from torch._ops import OpOverload", ["_ops"]),
        ("from torch.nn.modules.batchnorm import _BatchNorm", ["_BatchNorm"]),
        ("import torch as th; th._C.DisableTorchFunction()", ["_C"]),
        ("from torch.autograd import forward_ad; forward_ad._current_level", ["_current_level"]),
        ("tensor._version", ["_version"]),
        ("optimizer._opt_called = True", ["_opt_called"]),
        ("vars(module)['_forward_hooks']", ["_forward_hooks"]),
        ("import torch; torch.__version__; self._buffers; ours._secret", []),
    ],
)
def test_each_kind_of_use_is_found(source, expected):
    assert private_uses(source) == expected


def test_no_release_of_torch_after_the_locked_one_is_allowed():
    project = tomllib.loads((ROOT / "pyproject.toml").read_text("utf-8"))["project"]
    allowed = {x.name: x.specifier for x in map(Requirement, project["dependencies"])}["torch"]
    locked = Version(re.search("^torch==(.*)", (ROOT / ".ci/lock.txt").read_text(), re.M)[1])
    assert locked in allowed
    assert f"{locked.major}.{locked.minor + 1}" not in allowed
