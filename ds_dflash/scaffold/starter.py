"""A first config that fits the target, the data and the machine. No weights load."""

import os
import shlex
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any

import torch

from ds_dflash.config.load import flatten, validate_config
from ds_dflash.config.parsing import parse_yaml
from ds_dflash.config.schema import RunConfig
from ds_dflash.data.template.chat_template import Template, check_template_args
from ds_dflash.device import pick_device
from ds_dflash.errors import UserError, explained
from ds_dflash.exports.files import read_shape
from ds_dflash.redaction import shown_setting
from ds_dflash.scaffold.commented import Suggestion, commented_yaml, suggested_tree
from ds_dflash.scaffold.starting_data import StartingData
from ds_dflash.target.facts import TargetFacts
from ds_dflash.target.model import Target
from ds_dflash.terminal import show
from ds_dflash.training.resolved import checked_shape

_HEADING = """\
# A ds_dflash run {}. Relative paths start from the folder in which you run the commands.
# `python -m ds_dflash.config.reference` describes every key.
"""
_CPU_NEW_TOKENS, _CPU_ROW_TOKENS, _ROW_MULTIPLE = 64, 256, 128
_CPU_STEPS, _FEWEST_CPU_STEPS = 100, 10
_CPU_TOKENS = _CPU_STEPS * 1024
"""What a trial trains on where rows are long, so that it takes no longer than with rows of 1,024."""
_CPU_ANCHORS, _MOST_CPU_ANCHORS, _TOKENS_PER_ANCHOR = 32, 128, 16
_MOST_FOR_A_CPU = 10**9
"""Parameters in the target's layers."""


def write_starter(
    given: Mapping[str, Any], overrides: Sequence[str], out: Path, hardware: str | None
) -> None:
    """Check the target and the data that are ``given``, write the config, and say what comes next."""
    if os.path.lexists(out):
        raise UserError(f"{out} exists already, and is left alone. Name another file with --out.")
    asked = validate_config(given, overrides)
    for key in given["data"]:
        if getattr(asked.data, key) is None:
            raise UserError(
                f"data.{key} is what init starts from, so an override may not remove it."
            )
    gpus = torch.cuda.device_count() if pick_device().type == "cuda" else 0
    on_cpu = hardware == "cpu" if hardware else not gpus
    data = StartingData(asked, train_must_exist="train" in given["data"])
    target = Target(asked.target)
    facts = target.facts
    tokenizer = target.tokenizer
    if asked.data.prompts and not asked.generate.endpoint:
        target.require_decodable()
    notes = check_template_args(tokenizer, asked.data)

    chosen = "max_new_tokens" in asked.generate.model_fields_set
    response = _CPU_NEW_TOKENS if on_cpu and not chosen else asked.generate.max_new_tokens
    needed = data.tokens_needed(tokenizer, response, facts.max_positions)
    suggestions = [
        Suggestion(
            "output_dir",
            f"runs/{out.stem}",
            "responses, checkpoints and the drafter; the same command resumes",
        ),
        Suggestion(
            "recipe",
            "tuned",
            "fills in the optimizer, the rate and the batch for the amount of data",
        ),
        *_row_size(asked, needed, on_cpu),
        *(_for_a_cpu(asked, facts, needed) if on_cpu else _for_gpus(asked)),
        *_decisions(asked, str(Template(tokenizer, asked.data).source)),
    ]
    config = validate_config(suggested_tree(given, suggestions), overrides)
    checked_shape(config, facts)
    amount = data.check(config, tokenizer, facts)
    _write(out, config, suggestions, "of small sizes, for a CPU" if on_cpu else "for GPUs")

    if on_cpu and sum(facts.layer_parameters) > _MOST_FOR_A_CPU:
        notes.append(
            "A CPU is slow for a target of this size. To train it on GPUs, run init with --for gpu."
        )
    for note in dict.fromkeys(data.notes + notes):
        show(f"warning: {note}")
    kind = "a CPU (--for gpu writes one for GPUs)" if on_cpu else "GPUs"
    show(f"Wrote {out}, for {amount} and {kind}. Read it, then plan and train:")
    for command in _next_commands(out, on_cpu, gpus):
        show(f"  {command}")


def _row_size(asked: RunConfig, needed: int, on_cpu: bool) -> Iterator[Suggestion]:
    if on_cpu or needed > asked.data.row_tokens:
        why = f"holds a long conversation of yours (about {needed:,} tokens)"
        yield Suggestion("data.row_tokens", _rounded(needed), why)


def _rounded(tokens: int) -> int:
    return max(tokens + -tokens % _ROW_MULTIPLE, _CPU_ROW_TOKENS)


def _for_a_cpu(asked: RunConfig, facts: TargetFacts, needed: int) -> Iterator[Suggestion]:
    row_tokens = (
        asked.data.row_tokens if "row_tokens" in asked.data.model_fields_set else _rounded(needed)
    )
    steps = min(max(_CPU_TOKENS // row_tokens, _FEWEST_CPU_STEPS), _CPU_STEPS)
    anchors = min(max(row_tokens // _TOKENS_PER_ANCHOR, _CPU_ANCHORS), _MOST_CPU_ANCHORS)
    if asked.drafter.init_from:
        yield _inherited_variant(asked.drafter.init_from)
    else:
        last = facts.num_layers // 4
        taps = sorted({round(last * third / 3) for third in (1, 2, 3)})
        yield Suggestion(
            "drafter.num_layers", 1, "more would take longer to train, and to draft with"
        )
        yield Suggestion("drafter.block_size", 8, "a small drafter seldom gets further ahead")
        yield Suggestion(
            "drafter.target_layer_ids",
            taps,
            "early ones, as training runs the target only that far",
        )
    if asked.train.epochs is None:
        yield Suggestion(
            "train.max_steps", steps, "a first try; more steps and prompts give a better drafter"
        )
    yield Suggestion(
        "data.anchors_per_row", anchors, "drafts trained on in a row; each adds to a step's time"
    )
    yield Suggestion(
        "data.eval_share", 0.1, "enough held-out prompts to measure on, even from a small file"
    )
    yield Suggestion(
        "loss.ce", 1, "without `kl`, it spares the CPU the target's later layers and head"
    )
    yield Suggestion("train.precision", "fp32", "most CPUs are slow in bf16")
    yield Suggestion(
        "compile.backend",
        "none",
        "compiling needs a C++ compiler, and takes longer than it saves here",
    )
    yield Suggestion(
        "generate.max_new_tokens", _CPU_NEW_TOKENS, "short responses keep the run short"
    )
    yield Suggestion("generate.batch_size", 64, "responses at a time; lower it if memory runs out")


def _for_gpus(asked: RunConfig) -> Iterator[Suggestion]:
    if asked.drafter.init_from:
        yield _inherited_variant(asked.drafter.init_from)
    else:
        why = "accepts more tokens in vLLM, SGLang and llama.cpp; transformers serves only `dflash`"
        yield Suggestion("drafter.variant", "dflash2", why)
    yield Suggestion(
        "warmup.order", "leaders", "one rank of each role compiles, and the others reuse its code"
    )
    if asked.data.prompts:
        why = "a server that runs the target; needed if it does not fit one GPU"
        yield Suggestion("generate.endpoint", "http://localhost:8000/v1", why, active=False)


def _inherited_variant(source: str) -> Suggestion:
    return Suggestion(
        "drafter.variant",
        read_shape(source).variant,
        "that of init_from, which also gives the sizes",
    )


def _decisions(asked: RunConfig, template: str) -> Iterator[Suggestion]:
    yield Suggestion(
        "generate.temperature", 0.7, "as you will serve; the default, 0, is greedy", active=False
    )
    why = f"{'prompts' if asked.data.prompts else 'chats'} to measure on; by default, some of the others are held out"
    yield Suggestion("data.eval", "held_out.jsonl", why, active=False)
    if "enable_thinking" in template:
        why = "this model can think first; set it as you will serve"
        yield Suggestion("data.template_args", {"enable_thinking": False}, why, active=False)


def _write(out: Path, config: RunConfig, suggestions: Sequence[Suggestion], purpose: str) -> None:
    if isinstance(config.deepspeed, Path) and not config.deepspeed.is_absolute():
        # In an override it starts from the working folder, but in a file from that file's.
        moved = os.path.relpath(config.deepspeed.resolve(), out.parent.resolve())
        config = config.model_copy(update={"deepspeed": Path(moved)})
    text = _HEADING.format(purpose) + commented_yaml(config, suggestions)
    validate_config(parse_yaml(text.encode(), "The config"))
    has_secret = shown_setting("", flatten(config)) != flatten(config)
    with explained(f"Cannot write {out}", OSError):
        out.parent.mkdir(parents=True, exist_ok=True)
        out.touch(0o600 if has_secret else 0o666, exist_ok=False)
        try:
            out.write_text(text, "utf-8")
        except OSError:
            out.unlink()
            raise


def _next_commands(out: Path, on_cpu: bool, gpus: int) -> list[str]:
    config = shlex.quote(f"./{out}" if str(out).startswith("-") else str(out))
    # Without it, a machine that has a GPU would use that.
    prefix = "DS_ACCELERATOR=cpu " if on_cpu else ""
    machine = "--ranks 1" if on_cpu else f"--ranks {gpus}" if gpus else "--ranks 8 --gpu h100"
    return [
        f"{prefix}ds-dflash plan --config {config} {machine}",
        f"{prefix}deepspeed --module ds_dflash.train --config {config}",
    ]
