"""What a program sees of whichever ds_dflash is importable, through the names that the docs of 878186c show."""

import contextlib
import inspect
import io
import json
import pkgutil
import re
from pathlib import Path

import yaml
from transformers import AutoModelForCausalLM

import ds_dflash
from ds_dflash import cli
from ds_dflash.decoding.engine import Engine
from ds_dflash.decoding.sampling import Sampling
from ds_dflash.evaluation.decode import speculate
from ds_dflash.evaluation.measure import evaluate

COMMANDS = ["init", "check", "prepare", "generate", "plan", "eval", "export", "push", "sync"]
EVAL = ["eval", "--target", "target", "--prompts", "prompts.jsonl", "--limit", "2", "--max-new-tokens", "8", "--json"]
JSON_COMMANDS = {
    "prepare": ["prepare", "--config", "run.yaml", "--json"],
    "plan": ["plan", "--config", "run.yaml", "--ranks", "2", "--json"],
    "plan for a GPU": ["plan", "--config", "from_prompts.yaml", "--gpu", "h100", "--json", "train.rows_per_step=6"],
    "eval": [*EVAL, "--drafter", "exports/dflash"],
    "eval of two depths": [*EVAL, "--drafter", "exports/dflash", "--draft-tokens", "1", "2"],
}
FUNCTIONS = [
    *("fit", "open_trainer", "init", "check", "prepare", "generate", "plan", "evaluate", "export", "push"),
    *("merge_target", "sync", "load_config", "load_drafter"),
    *("Trainer.step", "Trainer.metrics", "Trainer.evaluate", "Trainer.save", "Trainer.train"),
]
VARIANT_METHODS = [
    f"drafter.variants.dflash:DFlash.{name}"
    for name in ("faults", "add_heads", "add_loss", "logit_bias", "rescore", "propose", "served_keys", "complete")
]


def find(name):
    return pkgutil.resolve_name(f"ds_dflash.{name}" if ":" in name else f"ds_dflash:{name}")


def parameters(name):
    """Each one's name, kind and default. A function as a default is only known to be there."""
    found = inspect.signature(find(name)).parameters.values()
    return [[each.name, each.kind.name, re.sub(r"<function .*", "a function", repr(each.default))] for each in found]


def printed(argv):
    with contextlib.redirect_stdout(io.StringIO()) as output:
        assert cli.main(argv) == 0
    return output.getvalue()


def flags(command):
    with contextlib.redirect_stdout(io.StringIO()) as output, contextlib.suppress(SystemExit):
        cli.main([command, "--help"])
    usage = output.getvalue().partition("\n\n")[0]
    return sorted(set(re.findall(r"--[a-z][a-z-]+", usage)))


def key_paths(value, prefix=""):
    """Of JSON. A list's entries share their keys."""
    paths = set()
    if isinstance(value, list):
        for item in value:
            paths |= key_paths(item, prefix)
    elif isinstance(value, dict):
        for key, item in value.items():
            paths |= {prefix + key} | key_paths(item, f"{prefix}{key}.")
    return paths


def json_keys(command):
    return sorted(key_paths(json.loads(printed(JSON_COMMANDS[command]))))


def resolved_config(folder):
    """A run's `config.yaml`, by dotted key."""
    values = {}
    for name, section in yaml.safe_load(Path(folder, "config.yaml").read_text()).items():
        if isinstance(section, dict) and name != "deepspeed":
            values |= {f"{name}.{key}": value for key, value in section.items()}
        else:
            values[name] = section
    return values


def output_files(folder):
    """The docs leave the name and the content of a journal's folder open."""
    paths = [str(path.relative_to(folder)) for path in Path(folder).rglob("*") if path.is_file()]
    return sorted(path for path in paths if ".progress/" not in path)


def metric_records(folder):
    records = map(json.loads, Path(folder, "metrics.jsonl").read_text().splitlines())
    return [record for record in records if "metrics" in record]


def metric_names(folder):
    return sorted({name for record in metric_records(folder) for name in record["metrics"]})


def decode_from_python(export):
    """The results of the calls under Decoding in `docs/python-api.md`."""
    model = AutoModelForCausalLM.from_pretrained("target")
    drafter = ds_dflash.load_drafter(export, model.device, model.dtype)
    engine = Engine(model, context_tokens=64, sampling=Sampling(temperature=0), stop_ids=[2], cache_tokens=1024)
    responses = engine.generate([[5, 6, 7], [8, 9]], max_new_tokens=8, seed=0)
    response = speculate(model, drafter, [5, 6, 7], 8, stop={2})
    report = evaluate(model, drafter, [[5, 6, 7]], 8, stop={2})
    return {
        "responses": [list(tokens) for tokens in responses],
        "tokens": list(response.tokens),
        "drafts": [list(each.draft) for each in response.rounds],
        "accepted": [each.accepted for each in response.rounds],
        "accepted_length": report.accepted_length,
        "lossless": report.lossless,
    }
