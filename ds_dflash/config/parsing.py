"""From the text of a config to plain values, within limits that keep a small file from taking long to read."""

import json
import re
from collections import Counter
from collections.abc import Mapping
from itertools import chain
from pathlib import Path
from typing import Any

import yaml

from ds_dflash.errors import UserError, explained, reason

MOST_BYTES, MOST_VALUES, MOST_DEPTH = 256 * 1024, 10_000, 32
_MOST_DIGITS = 100
_TOO_MANY = f"has over {MOST_VALUES:,} keys and values, the limit for a config"
_TOO_DEEP = f"is nested over {MOST_DEPTH} deep, the limit for a config"
_TOO_LONG = f"is over {MOST_BYTES // 1024} KiB, the limit for a config"


class _Loader(yaml.SafeLoader):
    """Refuses what PyYAML would misread without a word."""

    def __init__(self, text: bytes | str, origin: str) -> None:
        super().__init__(text)
        self._origin, self._nodes, self._depth = origin, 0, 0

    def compose_node(self, parent: Any, index: Any) -> Any:
        self._nodes, self._depth = self._nodes + 1, self._depth + 1
        if self._nodes > MOST_VALUES or self._depth > MOST_DEPTH:
            raise UserError(
                f"{self._origin} {_TOO_MANY if self._nodes > MOST_VALUES else _TOO_DEEP}."
            )
        # PyYAML's own messages would quote it, and it may be a password.
        if (
            self.check_event(yaml.AliasEvent)
            and (alias := self.peek_event()).anchor not in self.anchors
        ):
            raise _fault(
                alias,
                "a * starts an alias, and this one is not defined; if it is text, put it in quotes",
            )
        node = super().compose_node(parent, index)
        if node.tag not in self.yaml_constructors and not node.tag.endswith((":merge", ":value")):
            raise _fault(
                node, "a ! starts a tag, and this one is not known; if it is text, put it in quotes"
            )
        self._depth -= 1
        return node

    def compose_mapping_node(self, anchor: Any) -> yaml.MappingNode:
        node, seen = super().compose_mapping_node(anchor), set()
        for key, _ in node.value:
            if isinstance(key, yaml.ScalarNode):
                if key.value in seen:
                    raise _fault(key, f"'{key.value:.60}' is given twice")
                seen.add(key.value)
        return node

    def construct_object(self, node: yaml.Node, deep: bool = False) -> Any:
        if isinstance(node, yaml.ScalarNode) and node.tag.endswith((":int", ":float")):
            if len(node.value) > _MOST_DIGITS:
                raise _fault(node, f"a number may have at most {_MOST_DIGITS} digits")
            if node.tag.endswith(":int") and re.fullmatch(r"[-+]?0[0_]*[1-7][0-7_]+", node.value):
                raise _fault(
                    node,
                    "a number that starts with 0 would be read as octal; remove the 0, or quote it",
                )
        try:
            return super().construct_object(node, deep)
        except (ValueError, LookupError, AttributeError):
            raise _fault(
                node, f"this is no {node.tag.rpartition(':')[2]}; if it is text, put it in quotes"
            ) from None

    def construct_scalar(self, node: Any) -> str:
        """JSON escapes an emoji as two halves, which PyYAML leaves apart."""
        return (
            super()
            .construct_scalar(node)
            .encode("utf-16-le", "surrogatepass")
            .decode("utf-16-le", "surrogatepass")
        )


def read_limited(path: Path) -> bytes:
    with path.open("rb") as file:
        content = file.read(MOST_BYTES + 1)
    if len(content) > MOST_BYTES:
        raise UserError(f"{path} {_TOO_LONG}.")
    return content


def parse_yaml(text: bytes | str, origin: str) -> Any:
    if len(text) > MOST_BYTES:
        raise UserError(f"{origin} {_TOO_LONG}.")
    try:
        loader = _Loader(text, origin)
        # Before any value is built, since merging aliases copies them.
        check_size(node := loader.get_single_node(), f"{origin}, with its aliases written out,")
        return node and loader.construct_document(node)
    except UserError:
        raise
    except yaml.MarkedYAMLError as error:
        line = f", line {error.problem_mark.line + 1}" if error.problem_mark else ""
        raise UserError(f"{origin}{line} is not valid YAML: {error.problem:.200}.") from None
    except (
        yaml.YAMLError,
        ValueError,
        OverflowError,
    ) as error:  # The last two are for an escape beyond Unicode.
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
    """Of YAML's nodes or of plain values. What is shared counts at each use, so a cycle is too deep."""
    unseen, values, letters = [(tree, 1)], 1, 0
    while unseen:
        value, depth = unseen.pop()
        if isinstance(value, yaml.Node):
            value = (
                list(chain(*value.value)) if isinstance(value, yaml.MappingNode) else value.value
            )
        if isinstance(value, str | bytes):
            letters += len(value)
        inner = [*value, *value.values()] if isinstance(value, Mapping) else value
        inner = inner if isinstance(inner, list | tuple | set) else ()
        values += len(inner)
        faults = {
            _TOO_MANY: values > MOST_VALUES,
            _TOO_DEEP: depth > MOST_DEPTH,
            _TOO_LONG: letters > MOST_BYTES,
        }
        if any(faults.values()):
            raise UserError(f"{origin} {next(filter(faults.get, faults))}.")
        unseen += [(item, depth + 1) for item in inner]


def _each_key_once(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
    if twice := [key for key, count in Counter(key for key, _ in pairs).items() if count > 1]:
        raise ValueError(f"'{twice[0]:.60}' is given twice")
    return dict(pairs)


def _fault(node: Any, problem: str) -> yaml.MarkedYAMLError:
    """At the line of a node or an event."""
    return yaml.MarkedYAMLError(problem=problem, problem_mark=node.start_mark)
