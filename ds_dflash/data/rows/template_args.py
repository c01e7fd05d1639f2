"""Mistakes in ``data.template_args``, which a chat template itself passes over without a word."""

import re
from difflib import get_close_matches
from typing import Any

import jinja2
from jinja2.meta import find_undeclared_variables

from ds_dflash.config.data import DataConfig
from ds_dflash.data.conversations.conversation import Message
from ds_dflash.data.rows.chat_template import Template, TemplateRejection
from ds_dflash.errors import UserError

_SWITCHES = {"true": True, "yes": True, "on": True, "1": True, "false": False, "no": False, "off": False, "0": False}
_CHAT: list[Message] = [
    {"role": "user", "content": "Hello"},
    {"role": "assistant", "content": "Hello", "reasoning_content": "A greeting."},
    {"role": "user", "content": "Go on"},
]
# transformers' own tag, which only marks the answers.
_GENERATION_TAG = re.compile(r"\{%[-+]?\s*(end)?generation\s*[-+]?%\}")


def check_template_args(tokenizer: Any, config: DataConfig) -> list[str]:
    """Refuse a mistake that is seen to change the prompt. Returns warnings about the others."""
    args, source = config.template_args, Template(tokenizer, config).source
    if not args or not source:
        return []

    def prompt(**changes: Any) -> str:
        try:
            changed = config.model_copy(update={"template_args": args | changes})
            return Template(tokenizer, changed).render(_CHAT, None, prompt=True)
        except TemplateRejection as error:
            return str(error)

    given, read, notes = prompt(), _variables(source), []
    for key, value in args.items():
        if key not in read:
            problem = f"data.template_args: the chat template does not read '{key}'"
            for meant in _like(key, read - args.keys()):
                if prompt(**{meant: value}) != given:
                    raise UserError(f"{problem}; did you mean '{meant}'?")
            notes.append(f"{problem}, so it has no effect.")
        elif not isinstance(value, bool) and (switch := _SWITCHES.get(str(value).lower())) is not None:
            # Unless the template tells it from any other word, and so knows it.
            if prompt(**{key: "Unknown7f3a"}) != given:
                continue
            problem = f"data.template_args: '{key}' is {value!r}, not a boolean"
            if prompt(**{key: switch}) != given:
                raise UserError(f"{problem}, and the template tells them apart; write {str(switch).lower()}, unquoted.")
            if str(value).lower() in ("true", "false"):
                notes.append(f"{problem}; write {str(switch).lower()}, unquoted.")
    return notes


def _variables(source: str | dict[str, str]) -> set[str]:
    environment = jinja2.Environment(extensions=["jinja2.ext.loopcontrols"])
    texts = source.values() if isinstance(source, dict) else [source]
    trees = [environment.parse(_GENERATION_TAG.sub("", text)) for text in texts]
    return {name for tree in trees for name in find_undeclared_variables(tree)}


def _like(key: str, names: set[str]) -> list[str]:
    """Misspellings, and another family's name for the same switch, as ``thinking`` is for ``enable_thinking``."""
    related = [name for name in sorted(names) if f"enable_{name}" == key or name.startswith(f"enable_{key}")]
    return [*get_close_matches(key, sorted(names), cutoff=0.8), *related]
