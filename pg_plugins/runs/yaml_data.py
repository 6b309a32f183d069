"""YAML as plain data: mappings, lists, text, numbers, booleans and null."""

import re
from pathlib import Path
from typing import Any, ClassVar

import yaml

MAX_SIZE = 64 * 1024
MAX_DEPTH = 20

_TAG = "tag:yaml.org,2002:"
_DIGITS = "[0-9]+(?:_[0-9]+)*"
# PyYAML's own rules take 3e-4 for text, 010 for 8 and 1:30 for 90.
_SCALARS = {
    "null": "~|null|Null|NULL|None|",
    "bool": "(?i:true|false|yes|no|on|off)",
    "int": f"[-+]?{_DIGITS}",
    "float": rf"(?i:[-+]?(?:{_DIGITS}(?:\.[0-9]*)?|\.[0-9]+)(?:e[-+]?[0-9]+)?|[-+]?\.inf|\.nan)",
    "merge": "<<",
}
_PLAIN_TAGS = {_TAG + kind for kind in (*_SCALARS, "str", "seq", "map")}
_TOO_DEEP = f"it is nested more than {MAX_DEPTH} levels deep"


class _Loader(yaml.SafeLoader):
    yaml_implicit_resolvers: ClassVar[dict[Any, Any]] = {}  # type: ignore[misc]


class _Dumper(yaml.SafeDumper):
    """Quotes the text that either PyYAML's rules or ours would take for something else."""

    def ignore_aliases(self, data: Any) -> bool:
        return True


for _kind, _pattern in _SCALARS.items():
    yaml.add_implicit_resolver(
        _TAG + _kind, re.compile(rf"(?:{_pattern})\Z"), None, _Loader, _Dumper
    )
_Loader.add_constructor(_TAG + "int", lambda _, node: int(node.value))


def read_yaml(path: Path) -> Any:
    with path.open("rb") as file:
        return parse_yaml(file.read(MAX_SIZE + 1), str(path))


def parse_yaml(text: str | bytes, source: str) -> Any:
    """The data in `text`. Errors are ValueErrors that begin with `source`."""
    try:
        if len(text) > MAX_SIZE:
            raise ValueError(f"it is larger than {MAX_SIZE // 1024} KiB")
        loader = _Loader(text)
        if (root := loader.get_single_node()) is None:
            return None
        _check(root, depth=0, room=2 * MAX_SIZE)
        return loader.construct_document(root)
    except RecursionError:
        raise ValueError(f"{source}: {_TOO_DEEP}") from None
    except yaml.MarkedYAMLError as error:
        raise ValueError(f"{source}, {_describe(error)}") from error
    except yaml.reader.ReaderError as error:
        problem = f"{error.reason} at position {error.position}; it must be UTF-8 text"
        raise ValueError(f"{source}: {problem}") from error
    except (ValueError, TypeError, LookupError, OverflowError) as error:
        raise ValueError(f"{source}: {error}") from error


def dump_yaml(data: Any) -> str:
    """Text from which `parse_yaml`, and any other YAML reader, gets `data` back."""
    return yaml.dump(data, Dumper=_Dumper, sort_keys=False, allow_unicode=True)


def unquoted(value: Any) -> Any:
    """What `value` would be without quotes, if that is a number or a boolean; else `value`."""
    kinds = ("int", "float", "bool")
    if isinstance(value, str) and any(re.fullmatch(_SCALARS[k], value.strip()) for k in kinds):
        return parse_yaml(value.strip(), "a number")
    return value


def _check(node: yaml.Node, depth: int, room: int) -> int:
    """Walk the document with its aliases expanded, and return how many characters still fit."""
    if depth > MAX_DEPTH:
        raise _refusal(node, _TOO_DEEP)
    if node.tag not in _PLAIN_TAGS:
        raise _refusal(node, f"the tag {node.tag.replace(_TAG, '!!')} is not plain data")
    children = []
    if isinstance(node, yaml.MappingNode):
        _check_keys(node)
        children = [child for pair in node.value for child in pair]
    elif isinstance(node, yaml.SequenceNode):
        children = node.value
    else:
        room -= len(node.value)
    if room <= 0:
        raise _refusal(node, f"its aliases expand to more than {2 * MAX_SIZE // 1024} KiB")
    for child in children:
        room = _check(child, depth + 1, room - 1)
    return room


def _check_keys(mapping: yaml.MappingNode) -> None:
    seen = set()
    for key, _ in mapping.value:
        if not isinstance(key, yaml.ScalarNode):
            raise _refusal(key, "a key must be a name")
        if key.value in seen:
            raise _refusal(key, f"the key {key.value!r} is given twice")
        seen.add(key.value)


def _describe(error: yaml.MarkedYAMLError) -> str:
    mark: Any = error.problem_mark
    problem = ", ".join(filter(None, (error.context, error.problem)))
    # These look like spaces, and the parser may stumble only on a later line.
    for number, line in enumerate(mark.buffer.splitlines()[: mark.line + 1], start=1):
        for character, name in {"\t": "a tab", "\xa0": "a no-break space"}.items():
            if character in line.partition("#")[0]:
                return f"line {mark.line + 1}: {problem} (line {number} has {name}: use spaces)"
    return f"line {mark.line + 1}: {problem}"


def _refusal(node: yaml.Node, problem: str) -> yaml.MarkedYAMLError:
    return yaml.MarkedYAMLError(problem=problem, problem_mark=node.start_mark)
