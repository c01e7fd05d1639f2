"""One rank's share of `ds-dflash generate`."""

import contextlib
import json
import os
import sys
from dataclasses import replace
from pathlib import Path
from typing import Any

import torch
import xxhash

from ds_dflash.config.load import flatten
from ds_dflash.config.schema import RunConfig
from ds_dflash.data.conversations.conversation import BadRow
from ds_dflash.data.conversations.read import read_conversations
from ds_dflash.data.rows.chat_template import tokenizer_id
from ds_dflash.errors import UserError
from ds_dflash.generation.backend import Backend, Refusal
from ds_dflash.generation.dialogues import Turns
from ds_dflash.generation.display import describe, show_progress
from ds_dflash.generation.endpoint import EndpointBackend
from ds_dflash.generation.engine import Engine
from ds_dflash.generation.journal import Journal
from ds_dflash.generation.local import LocalBackend
from ds_dflash.generation.sampling import Sampling
from ds_dflash.pipeline.device import local_device
from ds_dflash.pipeline.launch import Launch
from ds_dflash.target.causal_lm import load_whole, stop_token_ids
from ds_dflash.target.facts import read_config
from ds_dflash.target.tokenizer import load_tokenizer
from ds_dflash.target.weights import fingerprint

# The settings that decide what is written. The rest, such as the batch size and the URL, may change on resuming.
_DECISIVE = (
    "seed",
    "target.model",
    "target.random_weights",
    "data.chat_template",
    "data.template_args",
    "generate.temperature",
    "generate.top_p",
    "generate.top_k",
    "generate.max_new_tokens",
    "generate.served_model",
    "generate.extra_body",
)
_PLAIN_TEXT = 'it is plain text; put the prompts in a .jsonl file, with rows such as {"prompt": "..."}.'


def generate(config: RunConfig, prompts: str, out: Path) -> None:
    """Answer this rank's share of `prompts`. The last rank to finish writes `out`."""
    launch = Launch.from_environment()
    if out.suffix != ".jsonl":
        raise UserError(f"--out must name a .jsonl file, not '{out}'.")
    tokenizer = load_tokenizer(config.target)
    context_tokens = _context_tokens(config)
    total, digest = _survey(prompts, config)
    settings = _settings(config, tokenizer, context_tokens) | {"--prompts": f"{total} rows with hash {digest}"}
    journal = Journal(out, settings, total)
    try:
        done = journal.start()
    except OSError as error:
        raise UserError(f"--out: cannot write beside {out}: {error.strerror}; choose another folder.") from None
    if done is None:
        _say(launch, f"{out} is already complete.")
        return
    if done:
        _say(launch, f"Resuming: {len(done):,} of {total:,} prompts are done.")
    if share := set(range(launch.rank, total, launch.ranks)) - done:
        _answer(config, launch, tokenizer, context_tokens, prompts, share, journal)
    if summary := journal.finish():
        print(describe(summary, journal), flush=True)
    elif not out.exists():
        # Every rank says it, since a host that shares no folder with rank 0 may not share its terminal either.
        condition = "" if launch.single_host else ", but only if --out is on a shared file system"
        print(
            f"Rank {launch.rank} has done its share. The last rank to finish writes {out}{condition}.",
            file=sys.stderr,
            flush=True,
        )


def _settings(config: RunConfig, tokenizer: Any, context_tokens: int) -> dict[str, Any]:
    """All but the prompts that must be the same on resuming."""
    settings = {key: value for key, value in flatten(config).items() if key in _DECISIVE}
    settings |= {"generate.context_tokens": context_tokens, "target.precision": _precision(config)}
    settings["the tokenizer"] = tokenizer_id(tokenizer)
    if not config.generate.endpoint:
        settings["the target's weights"] = fingerprint(config.target)
    return settings


def _answer(
    config: RunConfig,
    launch: Launch,
    tokenizer: Any,
    context_tokens: int,
    prompts: str,
    share: set[int],
    journal: Journal,
) -> None:
    """Put the answers to the rows numbered in `share` in the journal."""
    turns = Turns(config, tokenizer, context_tokens)
    rows = ((index, row) for index, row in enumerate(read_conversations(prompts, config.data)) if index in share)
    usual = 64 if config.generate.endpoint or local_device().type == "cuda" else 16
    batch_size = min(config.generate.batch_size or usual, len(share))
    try:
        if config.generate.endpoint:
            backend = _connect(config, launch, turns, batch_size)
        else:
            backend = _load(config, launch, tokenizer, batch_size, context_tokens)
        with show_progress(journal) if launch.rank == 0 else contextlib.nullcontext(lambda: None) as tick:
            # Twice the batch, so that a prompt is waiting whenever a slot comes free.
            for entry in turns.answer(rows, backend, 2 * batch_size, tick):
                journal.add(entry)
    except torch.OutOfMemoryError:
        raise UserError(
            f"The GPU cannot hold the target with {batch_size} responses of up to {context_tokens} tokens;"
            " lower generate.batch_size, which keeps finished conversations, or generate.context_tokens."
        ) from None


def _say(launch: Launch, text: str) -> None:
    if launch.rank == 0:
        print(text, file=sys.stderr, flush=True)


def _survey(prompts: str, config: RunConfig) -> tuple[int, str]:
    """Count and hash the rows, and find out before the target loads whether any is of use."""
    digest, total, usable, example = xxhash.xxh64(), 0, False, None
    for row in read_conversations(prompts, config.data):
        total += 1
        if isinstance(row, BadRow):
            example = example or f"{row.location}: {row.reason}"
            digest.update(b"bad")
        else:
            if row.text is not None:
                example = example or f"{row.location}: {_PLAIN_TEXT}"
            usable = usable or any(message["role"] == "user" for message in row.messages)
            digest.update(json.dumps([row.messages, row.tools], default=str).encode())
    if not usable:
        raise UserError(f"--prompts: no row of {prompts} has a user turn to answer. {example or ''}".strip())
    return total, digest.hexdigest()


def _context_tokens(config: RunConfig) -> int:
    asked = config.generate.context_tokens
    longest = getattr(read_config(config.target).get_text_config(), "max_position_embeddings", None)
    if asked and longest and asked > longest:
        raise UserError(f"generate.context_tokens: the target has only {longest} positions; set it to at most that.")
    return asked or min(config.data.row_tokens, longest or config.data.row_tokens)


def _precision(config: RunConfig) -> str:
    return "fp32" if (config.target.precision or config.train.precision) == "fp32" else "bf16"


def _connect(config: RunConfig, launch: Launch, turns: Turns, batch_size: int) -> Backend:
    backend = EndpointBackend(config, batch_size)
    trial = turns.question([{"role": "user", "content": "Hi"}], None, "trial")
    if isinstance(trial, Refusal):
        raise UserError(f"Not even the prompt 'Hi' can be answered: {trial.reason}.")
    _say(
        launch, f"Generating through {config.generate.endpoint}, {batch_size} at a time, {_sampling_in_words(config)}."
    )
    if not backend.probe(replace(trial, max_new_tokens=1)):
        _say(
            launch,
            "warning: the endpoint returns no token ids, or renders the prompt unlike the target's own template."
            " Only the text is kept, and tokenising it again may not give the ids that the target wrote.",
        )
    return backend


def _load(config: RunConfig, launch: Launch, tokenizer: Any, batch_size: int, context_tokens: int) -> Backend:
    device, settings, precision = _device(config, launch), config.generate, _precision(config)
    if config.target.precision == "fp8":
        _say(launch, "warning: target.precision is fp8, but generate decodes in bf16.")
    _say(launch, f"Generating on {device.type} in {precision}, {batch_size} at a time, {_sampling_in_words(config)}.")
    model = load_whole(config.target, device, torch.float32 if precision == "fp32" else torch.bfloat16)
    stop_ids = stop_token_ids(model, tokenizer)
    engine = Engine(
        model,
        batch_size=batch_size,
        context_tokens=context_tokens,
        sampling=Sampling(settings.temperature, settings.top_p, settings.top_k),
        stop_ids=stop_ids,
        cuda_graphs=settings.cuda_graphs,
    )
    return LocalBackend(engine, tokenizer, stop_ids)


def _device(config: RunConfig, launch: Launch) -> torch.device:
    if local_device().type == "cpu":
        if "OMP_NUM_THREADS" not in os.environ:
            # The launcher leaves every rank to claim all the cores.
            torch.set_num_threads(max(1, torch.get_num_threads() // launch.local_ranks))
        return torch.device("cpu")
    index = 0 if config.topology.share_gpu else launch.local_rank
    if index >= torch.cuda.device_count():
        raise UserError(f"Local rank {index} has no GPU; launch fewer ranks, or set topology.share_gpu=true.")
    torch.cuda.set_device(index)
    return torch.device("cuda", index)


def _sampling_in_words(config: RunConfig) -> str:
    settings = config.generate
    if settings.temperature == 0:
        return "greedy"
    return f"temperature {settings.temperature}, top_p {settings.top_p}, top_k {settings.top_k or 'off'}"
