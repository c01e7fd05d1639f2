"""The cards of earlier releases, whose commands name local folders."""

import re
import shlex
from pathlib import Path

from ds_dflash.drafter.shape import DrafterShape
from ds_dflash.exports.card import model_card
from ds_dflash.exports.hub_names import hub_name

# Each place in which they had an absolute path.
_LOCAL_PATH = re.compile(
    r"""(drafter for|Started from \||adapter of|--target|--drafter|-model-path|-model-dir|vllm serve|"model":"""
    r"""|gguf\.py|name, folder =(.*,)?) ['"`]*/"""
)
_STARTED = "Started from"


def line_with_path(card: str) -> int | None:
    """The number of the first."""
    return card.count("\n", 0, found.start()) + 1 if (found := _LOCAL_PATH.search(card)) else None


def renewed(card: str, shape: DrafterShape, folder: Path) -> str:
    """Today's card with the target and the figures of an earlier one, which must be as it was written."""
    words = shlex.split(
        re.findall(r"^ds-dflash eval (.*?) --prompts FILE$", card, re.MULTILINE | re.DOTALL)[0]
    )
    revision = words[2].removeprefix("--revision=") if words[2] != "--drafter" else None
    figures = dict(re.findall(r"^\| (.+?) \| `?(.+?)`? \|$", card, re.MULTILINE)[1:])
    if _STARTED in figures:
        figures[_STARTED] = (
            found[0] if (found := hub_name(figures[_STARTED])) else "a local drafter"
        )
    family, base = (
        _first(r"\(for a (\w+) target; ", card),
        _first(r"is a LoRA adapter of `(.+)`\. ", card),
    )
    return model_card(shape, words[1], folder, figures, family, revision, base)


def _first(pattern: str, card: str) -> str | None:
    return found[1] if (found := re.search(pattern, card)) else None
