"""The flags, keys, files and metrics of whichever ds_dflash is importable. `record.py` stored those of 53fb72a.

It cannot share `documented.py`, which imports modules that 53fb72a does not have.
"""

import contextlib
import io
import json
import re

from ds_dflash import cli
from ds_dflash.config.load import flatten, validate_config

COMMANDS = ["check", "prepare", "generate", "plan", "eval", "export", "sync"]
EVAL = ["eval", "--target", "target", "--prompts", "prompts.jsonl", "--limit", "2", "--max-new-tokens", "8", "--json"]
JSON_COMMANDS = {
    "prepare": ["prepare", "--config", "run.yaml", "--json"],
    "plan": ["plan", "--config", "run.yaml", "--ranks", "2", "--json"],
    "eval": [*EVAL, "--drafter", "exports/dflash"],
}


def printed(argv):
    with contextlib.redirect_stdout(io.StringIO()) as output, contextlib.suppress(SystemExit):
        assert cli.main(argv) == 0
    return output.getvalue()


def flags(command):
    return sorted(set(re.findall(r"--[a-z][a-z-]+", printed([command, "--help"]).partition("\n\n")[0])))


def config_defaults():
    return flatten(validate_config({"target": {"model": "m"}, "data": {"train": "d"}}))


def key_paths(value, prefix=""):
    """Of JSON. A list's entries share their keys."""
    if isinstance(value, list):
        return {path for item in value for path in key_paths(item, prefix)}
    entries = value.items() if isinstance(value, dict) else ()
    return {path for key, item in entries for path in (prefix + key, *key_paths(item, f"{prefix}{key}."))}


def json_keys(command):
    return sorted(key_paths(json.loads(printed(JSON_COMMANDS[command]))))


def output_files(folder):
    return sorted(str(path.relative_to(folder)) for path in folder.rglob("*") if path.is_file())


def metric_names(folder):
    records = map(json.loads, (folder / "metrics.jsonl").read_text().splitlines())
    return sorted({key for record in records for key in record.get("metrics", {})})
