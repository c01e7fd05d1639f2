"""Measure a drafter's accepted length and speed-up by speculative decoding."""

import argparse
import json
from typing import Any

from ds_dflash.config.evaluation import EvalOptions, flag, validate_options


def _json(text: str) -> Any:
    try:
        return json.loads(text)
    except (ValueError, RecursionError) as error:
        raise argparse.ArgumentTypeError(f"invalid JSON: {error}") from None


_JSON: dict[str, Any] = {"type": _json, "metavar": "JSON"}
_NOT_PLAIN: dict[str, dict[str, Any]] = {
    "template_args": _JSON,
    "columns": _JSON,
    **{
        name: {"action": "store_true", "default": None}
        for name in ("trust_remote_code", "no_compile")
    },
    **{
        name: {"action": "extend", "nargs": "+"}
        for name in ("drafter", "prompts", "draft_tokens", "batch_size")
    },
    "mlflow": {"nargs": "?", "const": "", "metavar": "URI"},
}


def add_arguments(parser: argparse.ArgumentParser) -> None:
    for name, field in EvalOptions.model_fields.items():
        default = f" (default: {field.default})" if type(field.default) in (int, float, str) else ""
        parser.add_argument(
            flag(name), help=f"{field.description}{default}", **_NOT_PLAIN.get(name, {})
        )
    parser.add_argument("--json", action="store_true", help="print one JSON object")


def run(args: argparse.Namespace) -> None:
    options = validate_options({name: getattr(args, name) for name in EvalOptions.model_fields})
    from ds_dflash.evaluation.assessment import assess
    from ds_dflash.evaluation.report_table import show_json, show_tables

    assess(options, show_json if args.json else show_tables)
