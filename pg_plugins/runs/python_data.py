"""Python text such as `dict(net_arch=[64], activation_fn=nn.ReLU)` as data. Nothing is run."""

import ast
from typing import Any

from pg_plugins.runs.yaml_data import MAX_DEPTH

MAX_LENGTH = 4096
_TOO_DEEP = f"it is nested more than {MAX_DEPTH} levels deep"


def parse_python(text: str, source: str) -> Any:
    """The data in `text`, with lists for tuples and text for names such as `nn.ReLU`."""
    try:
        if len(text) > MAX_LENGTH:
            raise ValueError(f"it is longer than {MAX_LENGTH:,} characters")
        return _data(ast.parse(text.strip(), mode="eval").body, depth=0)
    except RecursionError, MemoryError:  # The parser raises either when its stack is full.
        raise ValueError(f"{source}: {_TOO_DEEP}") from None
    except SyntaxError as error:
        raise ValueError(f"{source}: {error.msg} in {text!r:.80}") from error
    except ValueError as error:
        raise ValueError(f"{source}: {error}") from error


def _data(node: ast.expr, depth: int) -> Any:
    if (depth := depth + 1) > MAX_DEPTH:
        raise ValueError(_TOO_DEEP)
    match node:
        case ast.Constant(bool() | int() | float() | str() | None as value):
            return value
        case ast.UnaryOp(ast.USub() | ast.UAdd(), ast.Constant(int() | float())):
            return ast.literal_eval(node)
        case ast.List(items) | ast.Tuple(items):
            return [_data(item, depth) for item in items]
        case ast.Dict(keys, values) if all(isinstance(key, ast.Constant) for key in keys):
            return _mapping([_data(key, depth) for key in keys if key], values, depth)
        case ast.Call(ast.Name("dict"), [], keywords) if all(k.arg for k in keywords):
            return _mapping([k.arg for k in keywords], [k.value for k in keywords], depth)
        case ast.Name(name):
            return name
        case ast.Attribute(ast.Name() | ast.Attribute() as owner, name):
            return f"{_data(owner, depth)}.{name}"
        # The Zoo's only way to name a class that it has not imported, which `tune` writes too.
        case ast.Attribute(
            ast.Call(
                ast.Attribute(ast.Name("importlib"), "import_module"), [ast.Constant(str(module))]
            ),
            name,
        ):
            return f"{module}.{name}"
    raise ValueError(
        f"{ast.unparse(node)!r:.80} is not plain data, and is never run. Use dict(...), lists, "
        "numbers, text and the names of classes"
    )


def _mapping(keys: list[Any], values: list[ast.expr], depth: int) -> dict[Any, Any]:
    for key in keys:
        if keys.count(key) > 1:
            raise ValueError(f"the key {key!r} is given twice")
    return {key: _data(value, depth) for key, value in zip(keys, values, strict=True)}
