"""The check of ``data.template_args`` with which each command starts."""

from typing import Any

from ds_dflash.config.data import DataConfig
from ds_dflash.data.rows.argument_mistakes import find_mistakes
from ds_dflash.data.rows.chat_template import Template
from ds_dflash.errors import UserError


def check_template_args(tokenizer: Any, config: DataConfig) -> list[str]:
    """Refuse a mistake that is seen to change the prompt. Returns warnings about the others."""
    template = Template(tokenizer, config)
    serious, harmless = find_mistakes(config.template_args, template.source, template.trial)
    if serious:
        raise UserError(f"data.template_args: {serious[0]}")
    return [f"data.template_args: {mistake}" for mistake in harmless]
