"""Choosing a first config that fits the target, the data and the machine.

No weights are loaded.
"""

import os
import shlex
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any

import torch

from ds_dflash.config.data import SYNTHETIC_PROMPTS, DataConfig
from ds_dflash.config.load import validate_config
from ds_dflash.config.schema import RunConfig
from ds_dflash.data.template.chat_template import Template, check_template_args
from ds_dflash.decoding.served import ServedSampling, served_sampling
from ds_dflash.device import pick_device
from ds_dflash.errors import UserError
from ds_dflash.exports.engines import SGLANG, VLLM
from ds_dflash.planning.encoder_cost import EncoderCost
from ds_dflash.scaffold import cpu_trial, small_target
from ds_dflash.scaffold.config_file import Suggestion, with_suggestions, write_config
from ds_dflash.scaffold.drafter import has_no_server, is_small, suggest_drafter, suggest_sizes
from ds_dflash.scaffold.input_data import InputData
from ds_dflash.target.model import Target
from ds_dflash.terminal import plural, show
from ds_dflash.training.resolved import checked_shape

# How many prompts the target is asked to write. Accepted length grows with each doubling of them.
_FEW_PROMPTS = 5000
_MORE_PROMPTS = 10_000
_CPU_PROMPTS = 200
_BROAD_PROMPTS = 30_000
"""Without examples they spread over every task, so it takes more."""


def write_starter(
    given: Mapping[str, Any], overrides: Sequence[str], out: Path, hardware: str | None
) -> None:
    """Check the target and the data, write the config to ``out``, and print the next commands.

    ``given`` has the config sections that ``init``'s flags set. ``hardware`` is the value of
    ``--for``, or None to go by this machine.
    """
    if os.path.lexists(out):
        raise UserError(f"{out} exists already, and is left alone. Name another file with --out.")
    asked = validate_config(given, overrides)
    for key, value in given["data"].items():
        if value is not None and getattr(asked.data, key) is None:
            raise UserError(
                f"data.{key} is what init starts from, so an override may not remove it."
            )
    proposes_prompts = "synthetic_prompts" not in asked.data.model_fields_set
    if not (asked.data.is_given or proposes_prompts):
        raise UserError(
            "With no synthetic prompts there is nothing to train on. Give --prompts for the target "
            "to answer, --train for what it has answered, or --synthetic-prompts above 0."
        )
    gpus = torch.cuda.device_count() if pick_device().type == "cuda" else 0
    on_cpu = hardware == "cpu" if hardware else not gpus

    target = Target(asked.target)
    train_must_exist = "train" in given["data"] or not asked.data.prompts
    data = InputData(asked.data, target, train_must_exist)
    facts = target.facts
    proposal = None
    # The target writes only text, which would be unlike prompts with images.
    if proposes_prompts and not data.has_images:
        proposal = _suggest_prompts(asked.data, data.records, on_cpu)
    suggestions = [proposal] if proposal else []

    def configured(*more: Suggestion) -> RunConfig:
        return validate_config(with_suggestions(given, [*suggestions, *more]), overrides)

    if configured().prompt_files and not asked.generate.endpoint:
        target.require_decodable()
    notes = check_template_args(target.tokenizer, asked.data)
    if has_no_server(facts.model_type):
        notes.append(
            f"Neither {VLLM} nor {SGLANG} can serve a drafter for {facts.model_type} targets. "
            "The drafter's README.md will have the commands of any other engine that can."
        )
    image_row_tokens = None
    if on_cpu and data.has_images:
        stats = data.stats(configured(cpu_trial.SHORT_RESPONSES))
        image_row_tokens = cpu_trial.row_for_images(stats)
        notes += cpu_trial.slow_encoder_notes(EncoderCost.of(target, stats.images, "fp32"))
    suggestions += _suggest(configured(), target, out, on_cpu, image_row_tokens)

    # This refuses overrides that give a drafter which does not fit the target.
    checked_shape(configured(), facts)
    if on_cpu:
        suggestions += cpu_trial.suggest_time_limits(configured, data)
    elif not asked.drafter.init_from:
        suggestions += suggest_sizes(asked, facts, data.stats(configured()))
    config = configured()
    amount, data_notes = data.check(config)
    data.require_examples(config)
    write_config(out, config, suggestions, "of small sizes, for a CPU" if on_cpu else "for GPUs")

    if on_cpu and facts.is_slow_on_cpu:
        notes.append(
            "A CPU is slow for a target of this size. To train it on GPUs, run init with --for gpu."
        )
    for note in dict.fromkeys(data.notes + data_notes + notes):
        show(f"warning: {note}")
    if proposal and asked.data.has_real_data:
        show(_describe_proposal(proposal, data.records))
    machine = "a CPU (--for gpu writes one for GPUs)" if on_cpu else "GPUs"
    show(f"Wrote {out}, for {amount} and {machine}. Read it, then plan and train:")
    for command in _next_commands(out, on_cpu, gpus):
        show(f"  {command}")


def _next_commands(out: Path, on_cpu: bool, gpus: int) -> list[str]:
    config = shlex.quote(f"./{out}" if str(out).startswith("-") else str(out))
    # Without the variable, a machine that has a GPU would use that.
    prefix = "DS_ACCELERATOR=cpu " if on_cpu else ""
    if on_cpu:
        machine = "--ranks 1"
    elif gpus:
        machine = f"--ranks {gpus}"
    else:
        machine = "--ranks 8 --gpu h100"
    return [
        f"{prefix}ds-dflash plan --config {config} {machine}",
        f"{prefix}deepspeed --module ds_dflash.train --config {config}",
    ]


def _suggest(
    asked: RunConfig, target: Target, out: Path, on_cpu: bool, image_row_tokens: int | None
) -> Iterator[Suggestion]:
    """Yield the suggestions that need of the data only a row's size for its images.

    ``asked`` is the config of the user's flags and overrides, and of any proposed prompts. The
    overrides are applied again after the suggestions, and so win over them.
    """
    yield Suggestion(
        "output_dir",
        f"runs/{out.stem}",
        "responses, checkpoints and the drafter; the same command resumes",
    )
    yield Suggestion(
        "recipe", "tuned", "fills in the optimizer, the rate and the batch for the amount of data"
    )
    yield from suggest_drafter(asked.drafter.init_from, target, on_cpu)
    chat_template = str(Template(target.tokenizer, asked.data).source)
    if on_cpu:
        yield from cpu_trial.suggest_settings(asked, image_row_tokens)
    else:
        yield from _suggest_for_gpus(asked)
        if is_small(target.facts):
            yield from small_target.suggest_settings(asked, target, chat_template)
    if asked.generate.temperature is None:
        yield _suggest_temperature(served_sampling(asked, target))
    yield from _left_to_the_user(asked, chat_template)


def _suggest_prompts(data: DataConfig, records: int, on_cpu: bool) -> Suggestion | None:
    """Prompts for the target to write, if the user's ``records`` are few."""
    if not data.has_real_data:
        comment = "the target writes a broad mix; your own in data.prompts would suit you better"
        return Suggestion(SYNTHETIC_PROMPTS, _CPU_PROMPTS if on_cpu else _BROAD_PROMPTS, comment)
    if records >= _FEW_PROMPTS:
        return None
    # A trial on a CPU ends before it has seen more. With answered data alone, the target may be
    # one that cannot write on a single GPU.
    active = bool(data.prompts) and not on_cpu
    comment = f"{records:,} train a weak drafter, so the target writes more like them"
    comment += "; remove this line for none" if active else " if you set this"
    return Suggestion(SYNTHETIC_PROMPTS, _MORE_PROMPTS, comment, active)


def _describe_proposal(proposal: Suggestion, records: int) -> str:
    reason = f"Data of {plural(records, 'record')} trains a weak drafter."
    if proposal.active:
        return (
            f"{reason} So the target is to write {proposal.value:,} more prompts like them; "
            f"to do without, remove {proposal.key} from the config."
        )
    return f"{reason} With {proposal.key} in the config, the target writes more prompts like them."


def _suggest_for_gpus(asked: RunConfig) -> Iterator[Suggestion]:
    yield Suggestion(
        "warmup.order", "leaders", "one rank of each role compiles, and the others reuse its code"
    )
    if asked.prompt_files:
        comment = "a server that runs the target; needed if it does not fit one GPU"
        yield Suggestion("generate.endpoint", "http://localhost:8000/v1", comment, active=False)


def _suggest_temperature(served: ServedSampling) -> Suggestion:
    """A comment that shows the default. As a key, it would not follow a change of the data."""
    temperature = served.sampling.temperature or 1.0
    comment = f"left out, it is {served.describe()}"
    return Suggestion("generate.temperature", temperature, comment, active=False)


def _left_to_the_user(asked: RunConfig, chat_template: str) -> Iterator[Suggestion]:
    """The settings that depend on how the user will serve and measure."""
    kind = "chats" if asked.data.train and not asked.data.prompts else "prompts"
    comment = f"{kind} to measure on; by default, some of the others are held out"
    yield Suggestion("data.eval", "held_out.jsonl", comment, active=False)
    if "enable_thinking" in chat_template:
        comment = "this model can think first; set it as you will serve"
        yield Suggestion("data.template_args", {"enable_thinking": False}, comment, active=False)
