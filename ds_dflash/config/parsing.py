"""Parsing YAML and JSON, within limits that keep a small file from taking long to read."""

import json
import re
from collections import Counter
from collections.abc import Mapping
from itertools import chain
from pathlib import Path
from typing import Any

import yaml

from ds_dflash.errors import UserError, explained, reason

MAX_BYTES = 256 * 1024
MAX_VALUES = 10_000
MAX_DEPTH = 32
_MAX_DIGITS = 100


class _Loader(yaml.SafeLoader):
    """A YAML loader that keeps to the limits, and refuses what PyYAML would silently misread.

    ``origin``, here and below, is what messages call the text, such as its file's name.
    """

    def __init__(self, text: bytes | str, origin: str) -> None:
        super().__init__(text)
        self._origin = origin
        self._nodes = 0
        self._depth = 0

    def compose_node(self, parent: Any, index: Any) -> Any:
        self._nodes += 1
        self._depth += 1
        _check_limits(self._origin, values=self._nodes, depth=self._depth)
        # PyYAML's own messages would quote an unknown alias or tag, and it may be a password.
        if self.check_event(yaml.AliasEvent) and self.peek_event().anchor not in self.anchors:
            raise _yaml_error(
                self.peek_event(),
                "a * starts an alias, and this one is not defined; if it is text, put it in quotes",
            )
        node = super().compose_node(parent, index)
        if node.tag not in self.yaml_constructors and not node.tag.endswith((":merge", ":value")):
            raise _yaml_error(
                node, "a ! starts a tag, and this one is not known; if it is text, put it in quotes"
            )
        self._depth -= 1
        return node

    def compose_mapping_node(self, anchor: Any) -> yaml.MappingNode:
        node = super().compose_mapping_node(anchor)
        seen = set()
        for key, _ in node.value:
            if isinstance(key, yaml.ScalarNode):
                if key.value in seen:
                    raise _yaml_error(key, f"'{key.value:.60}' is given twice")
                seen.add(key.value)
        return node

    def construct_object(self, node: yaml.Node, deep: bool = False) -> Any:
        if isinstance(node, yaml.ScalarNode) and node.tag.endswith((":int", ":float")):
            if len(node.value) > _MAX_DIGITS:
                raise _yaml_error(node, f"a number may have at most {_MAX_DIGITS} digits")
            if node.tag.endswith(":int") and re.fullmatch(r"[-+]?0[0_]*[1-7][0-7_]+", node.value):
                raise _yaml_error(
                    node,
                    "a number that starts with 0 would be read as octal; remove the 0, or quote it",
                )
        try:
            return super().construct_object(node, deep)
        except (ValueError, LookupError, AttributeError):
            raise _yaml_error(
                node, f"this is no {node.tag.rpartition(':')[2]}; if it is text, put it in quotes"
            ) from None

    def construct_scalar(self, node: Any) -> str:
        """Join surrogate pairs: JSON escapes an emoji as two halves, which PyYAML leaves apart."""
        text = super().construct_scalar(node)
        return text.encode("utf-16-le", "surrogatepass").decode("utf-16-le", "surrogatepass")


def read_limited(path: Path) -> bytes:
    with path.open("rb") as file:
        content = file.read(MAX_BYTES + 1)
    _check_limits(str(path), size=len(content))
    return content


def parse_yaml(text: bytes | str, origin: str) -> Any:
    _check_limits(origin, size=len(text))
    try:
        loader = _Loader(text, origin)
        node = loader.get_single_node()
        # Before any value is built, since merging aliases copies them.
        check_size(node, f"{origin}, with its aliases written out,")
        return node and loader.construct_document(node)
    except UserError:
        raise
    except yaml.MarkedYAMLError as error:
        line = f", line {error.problem_mark.line + 1}" if error.problem_mark else ""
        raise UserError(f"{origin}{line} is not valid YAML: {error.problem:.200}.") from None
    except (yaml.YAMLError, ValueError, OverflowError) as error:
        # The last two are for an escape beyond Unicode.
        raise UserError(f"{origin} is not valid YAML: {reason(error):.200}.") from None


def read_json(path: Path, key: str) -> dict[str, Any]:
    """The object in the file that the config's ``key`` names."""
    with explained(f"{key}: cannot read {path} as JSON", OSError, ValueError, RecursionError):
        settings = json.loads(read_limited(path), object_pairs_hook=_each_key_once)
    if not isinstance(settings, dict):
        raise UserError(f"{key}: {path} must hold one JSON object.")
    check_size(settings, str(path))
    return settings


def check_size(tree: Any, origin: str) -> None:
    """Raise ``UserError`` if a tree of YAML nodes or plain values is too large or too deep.

    A value that is shared counts at each use, so a cycle is too deep.
    """
    pending = [(tree, 1)]
    values = 1
    size = 0
    while pending:
        value, depth = pending.pop()
        if isinstance(value, yaml.MappingNode):
            value = list(chain(*value.value))
        elif isinstance(value, yaml.Node):
            value = value.value
        children: list[Any] = []
        if isinstance(value, str | bytes):
            size += len(value)
        elif isinstance(value, Mapping):
            children = [*value, *value.values()]
        elif isinstance(value, list | tuple | set):
            children = list(value)
        values += len(children)
        _check_limits(origin, values, depth, size)
        pending += [(child, depth + 1) for child in children]


def _check_limits(origin: str, values: int = 0, depth: int = 0, size: int = 0) -> None:
    if values > MAX_VALUES:
        excess = f"has over {MAX_VALUES:,} keys and values"
    elif depth > MAX_DEPTH:
        excess = f"is nested over {MAX_DEPTH} deep"
    elif size > MAX_BYTES:
        excess = f"is over {MAX_BYTES // 1024} KiB"
    else:
        return
    raise UserError(f"{origin} {excess}, the limit for a config.")


def _each_key_once(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
    for key, count in Counter(key for key, _ in pairs).items():
        if count > 1:
            raise ValueError(f"'{key:.60}' is given twice")
    return dict(pairs)


def _yaml_error(node: Any, problem: str) -> yaml.MarkedYAMLError:
    """An error at the line of a node or an event."""
    return yaml.MarkedYAMLError(problem=problem, problem_mark=node.start_mark)
