"""Measure a drafter's accepted length and speed-up by speculative decoding."""

import argparse
import json
import math
import sys
from collections.abc import Callable
from contextlib import redirect_stdout
from dataclasses import asdict
from typing import Any

from pydantic import ValidationError

from ds_dflash.config.data import DataConfig
from ds_dflash.config.models import TargetConfig
from ds_dflash.errors import UserError

# The loaders' messages name keys of a run config, which this command does not take.
_FLAGS = {
    "target.trust_remote_code=true": "--trust-remote-code",
    "target.model": "--target",
    "data.columns": "--columns",
    "data.chat_template": "--chat-template",
    "data.template_args": "--template-args",
}


def add_arguments(parser: argparse.ArgumentParser) -> None:
    """Add this command's arguments."""
    add = parser.add_argument
    name = _checked(str, bool, "a name")
    count = _checked(int, lambda value: value > 0, "a whole number above 0")
    length = _checked(int, lambda value: value > 1, "at least 2, as the first token is never drafted")
    temperature = _checked(float, lambda value: 0 <= value < math.inf, "0 or more")
    share = _checked(float, lambda value: 0 < value <= 1, "above 0 and at most 1")
    seed = _checked(int, lambda value: 0 <= value < 2**63, "a whole number from 0 to 2^63 - 1")
    mapping = _checked(json.loads, lambda value: isinstance(value, dict), 'a JSON object, such as {"name": false}')
    add("--target", type=name, required=True, metavar="MODEL", help="Hub name or folder")
    add("--drafter", type=name, required=True, metavar="DIR", help="folder or Hub name of a drafter")
    add("--prompts", type=name, required=True, metavar="FILE", help="anything that data.train can name")
    add("--limit", type=count, metavar="N", help="use only the first N prompts (default: all)")
    add("--max-new-tokens", type=length, default=256, metavar="N", help="longest response (default: 256)")
    add("--temperature", type=temperature, default=0.0, metavar="T", help="default: 0, which is greedy")
    add("--top-p", type=share, default=1.0, metavar="P", help="sample from the fewest tokens with this probability")
    add("--top-k", type=count, metavar="K", help="sample from the K likeliest tokens")
    add("--seed", type=seed, default=0, help="for sampling (default: 0)")
    add("--precision", choices=("fp32", "bf16"), help="default: bf16 on a GPU, fp32 on a CPU")
    add("--device", help="cpu, cuda or cuda:N (default: a GPU if there is one)")
    add("--template-args", type=mapping, default={}, metavar="JSON", help='such as {"enable_thinking": false}')
    add("--chat-template", metavar="FILE", help="a Jinja template in place of the tokenizer's")
    add("--columns", type=mapping, default={}, metavar="JSON", help='your column names, such as {"prompt": "ask"}')
    add("--trust-remote-code", action="store_true", help="run the Python code that comes with the target")
    add("--mlflow", nargs="?", const="", metavar="URI", help="log there (default: MLFLOW_TRACKING_URI or ./mlflow.db)")
    add("--experiment", type=name, default="ds_dflash", metavar="NAME", help="for --mlflow (default: ds_dflash)")
    add("--json", action="store_true", help="print one JSON object")


def run(args: argparse.Namespace) -> None:
    """Print the report."""
    data = _data_config(args)
    if args.temperature == 0 and (args.top_k is not None or args.top_p < 1):
        raise UserError("--top-p and --top-k do nothing in greedy decoding; add a --temperature above 0.")

    from transformers.utils import logging

    from ds_dflash.evaluation.assessment import EvalJob, pick_device
    from ds_dflash.evaluation.report_table import show
    from ds_dflash.evaluation.report_upload import EvalTracker
    from ds_dflash.generation.sampling import Sampling

    logging.disable_progress_bar()
    device = pick_device(args.device)
    job = EvalJob(
        target=TargetConfig(model=args.target, trust_remote_code=args.trust_remote_code),
        drafter=args.drafter,
        prompts=args.prompts,
        data=data,
        limit=args.limit,
        max_new_tokens=args.max_new_tokens,
        sampling=Sampling(args.temperature, args.top_p, args.top_k),
        seed=args.seed,
        device=device,
        precision=args.precision or ("bf16" if device.type == "cuda" else "fp32"),
    )
    settings = {key: getattr(args, key) for key in ("target", "drafter", "max_new_tokens", "template_args", "seed")}
    settings |= {"source": args.prompts, **asdict(job.sampling), "device": str(device), "precision": job.precision}
    # Libraries print too, and standard output must hold only the report.
    with redirect_stdout(sys.stderr):
        tracker = None if args.mlflow is None else EvalTracker(args.mlflow, args.experiment)
        try:
            report = job.run()
        except UserError as error:
            raise UserError(_with_flags(str(error))) from None
    if args.json:
        print(json.dumps({**asdict(report), "settings": settings}))
    else:
        choice = f"temperature {args.temperature:g}" if args.temperature else "greedy"
        show(report, f"{choice}, up to {args.max_new_tokens} tokens, {job.precision} on {device}")
    if tracker is not None:
        with redirect_stdout(sys.stderr):
            print(f"Logged as MLflow run {tracker.log(report, settings)}")


def _data_config(args: argparse.Namespace) -> DataConfig:
    try:
        return DataConfig(
            train=args.prompts, columns=args.columns, chat_template=args.chat_template, template_args=args.template_args
        )
    except ValidationError as error:
        first = error.errors()[0]
        raise UserError(_with_flags(f"data.{first['loc'][0]}: {first['msg'].removeprefix('Value error, ')}.")) from None


def _with_flags(message: str) -> str:
    for key, flag in _FLAGS.items():
        message = message.replace(key, flag)
    return message


def _checked(parse: Callable[[str], Any], allowed: Callable[[Any], bool], wanted: str) -> Callable[[str], Any]:
    def convert(text: str) -> Any:
        try:
            if allowed(value := parse(text)):
                return value
        except ValueError:
            pass
        raise argparse.ArgumentTypeError(f"must be {wanted}, not {text!r}")

    return convert
