"""One rank's share of `ds-dflash generate`."""

import json
import time
from collections.abc import Iterator
from contextlib import AbstractContextManager
from dataclasses import replace
from pathlib import Path
from typing import Any

import torch
import xxhash

from ds_dflash.config.generation import GenerateConfig
from ds_dflash.config.models import Precision
from ds_dflash.config.resuming import response_settings
from ds_dflash.config.schema import RunConfig
from ds_dflash.data.rows.chat_template import Template
from ds_dflash.data.rows.source_report import too_many
from ds_dflash.data.rows.template_args import check_template_args
from ds_dflash.decoding.engine import Engine
from ds_dflash.decoding.sampling import Sampling
from ds_dflash.decoding.target_pass import require_decodable
from ds_dflash.errors import UserError, explained
from ds_dflash.generation.backend import Backend, Question, Refusal, ServerFailure
from ds_dflash.generation.dialogues import Turns
from ds_dflash.generation.endpoint import EndpointBackend
from ds_dflash.generation.journal import PROMPTS, TEMPLATE, Entry, Journal, describe
from ds_dflash.generation.local import LocalBackend
from ds_dflash.generation.prompt_file import PromptFile
from ds_dflash.kernels.precision import DTYPES, has_fp8
from ds_dflash.pipeline.device import pick_device, share_cores
from ds_dflash.pipeline.launch import Launch
from ds_dflash.reporting.terminal import Terminal
from ds_dflash.reporting.text import plural, show
from ds_dflash.target.causal_lm import load_whole
from ds_dflash.target.outline import decodable_tokens, read_config, skeleton
from ds_dflash.target.stop_tokens import listed_stop_ids, stop_token_ids
from ds_dflash.target.tokenizer import load_tokenizer
from ds_dflash.target.weights import TargetWeights, fingerprint

_ENDPOINT_BATCH = 64
_KEPT = "Finished conversations are kept, and the same command resumes."


def generate(config: RunConfig, prompts: str, out: Path) -> None:
    """Answer this rank's share of `prompts`. The last rank to finish writes `out`."""
    launch = Launch.from_environment()
    terminal = Terminal(launch.rank == 0, stderr=True)
    if out.suffix != ".jsonl":
        raise UserError(f"--out must name a .jsonl file, not '{out}'.")
    described = read_config(config.target)
    vocab_size = described.get_text_config().vocab_size
    tokenizer = load_tokenizer(config.target)
    template = Template(tokenizer, config.data).source
    # With the template's text in place of its file, which would be read again for every turn.
    fixed = config.updated("data", chat_template=config.data.chat_template and template)
    turns = Turns(fixed, tokenizer, _context_tokens(config, described), vocab_size)
    for note in check_template_args(turns.tokenizer, config.data):
        terminal.say(f"warning: {note}")
    if not config.generate.temperature and (config.generate.top_k or config.generate.top_p < 1):
        terminal.say("warning: generate.top_p and generate.top_k have no effect while generate.temperature is 0.")
    if not config.generate.endpoint:
        require_decodable(skeleton(config.target, described))
        TargetWeights(config.target, described).check()
    source = PromptFile(prompts, config.data)
    terminal.say(f"Read {source.report.account.describe(prompts)}.")
    for note in source.report.warnings():
        terminal.say(f"warning: {note}")
    journal, total = Journal(out, _settings(config, turns, source), source.total), source.total
    with explained(f"--out: cannot write beside {out}", OSError, remedy="Make room, or choose another folder."):
        done = journal.start(source.is_answered_by)
    if done is None:
        terminal.say(f"{out} is already complete.")
        return
    if done:
        terminal.say(f"Resuming: {len(done):,} of {total:,} prompts are done.")
    share = set(range(launch.rank, total, launch.ranks)) - done
    try:
        pace = _answer(turns, launch, terminal, source, share, journal) if share else None
    except ServerFailure as error:
        if not out.exists():
            raise
        # An earlier run has accepted the output with these gaps, and a script may run this again without its server.
        pace = None
        Terminal(stderr=True).say(f"warning: {out} keeps the gaps that the endpoint left. {error}")
    source.require_unchanged()
    if Template(tokenizer, config.data).source != template:
        raise UserError(f"data.chat_template changed while the prompts were answered. Put it back. {_KEPT}")
    with _writing(out):
        summary = journal.finish(share)
    if summary:
        show(describe(summary, journal))
    elif not out.exists():
        # Every rank says it, since a host that shares no folder with rank 0 may not share its terminal either.
        told = f"Rank {launch.rank} has done its share. The last rank to finish writes {out}"
        Terminal(stderr=True).say(told + ("." if launch.single_host else ", if that is on a shared file system."))
    if pace:
        print(pace, flush=True)


def _writing(out: Path) -> AbstractContextManager[None]:
    return explained(f"--out: cannot write beside {out}", OSError, remedy=f"Make room, or put that right. {_KEPT}")


def _settings(config: RunConfig, turns: Turns, source: PromptFile) -> dict[str, Any]:
    """All that must be the same on resuming."""
    template = json.dumps(Template(turns.tokenizer, turns.config.data).source).encode()
    contents = {"the tokenizer": turns.tokenizer_id, TEMPLATE: xxhash.xxh64_hexdigest(template)}
    contents[PROMPTS] = f"{source.total} rows with hash {source.digest}"
    resolved = {"generate.context_tokens": turns.context_tokens, "target.precision": _precision(config)}
    weights = {} if config.generate.endpoint else {"the target's weights": fingerprint(config.target)}
    return response_settings(config) | resolved | contents | weights


def _answer(
    turns: Turns, launch: Launch, terminal: Terminal, source: PromptFile, share: set[int], journal: Journal
) -> str:
    """Put the answers to the rows numbered in `share` in the journal, and say how fast that was."""
    config = turns.config
    rows = ((index, row) for index, row in source.rows() if index in share)
    started, tokens = time.perf_counter(), 0

    def tick() -> None:
        if terminal.progress_is_due:
            terminal.progress("prompt", journal.count_done(), journal.total)

    try:
        if config.generate.endpoint:
            batch_size = min(config.generate.batch_size or _ENDPOINT_BATCH, len(share))
            backend = _connect(turns, terminal, batch_size)
        else:
            backend, batch_size = _load(turns, terminal, launch)
        ready = time.perf_counter()
        # Twice the batch, so that a prompt is waiting whenever there is room for one.
        entries = turns.answer(rows, backend, 2 * batch_size, tick)
        if isinstance(backend, EndpointBackend):
            entries = _while_the_server_works(entries, backend, turns, journal.total / launch.ranks)
        for entry in entries:
            with _writing(journal.out):
                journal.add(entry)
            tokens += entry.counts.get("tokens", 0)
        terminal.progress("prompt", journal.count_done(), journal.total)
    except torch.OutOfMemoryError:
        raise UserError(
            "The GPU ran out of memory; another process may have taken some. Finished conversations are kept: run the "
            "same command again, with a lower generate.batch_size if it recurs."
        ) from None
    finally:
        terminal.close()
    seconds = time.perf_counter() - ready
    who = f"Rank {launch.rank}" if launch.ranks > 1 else "It"
    rate = f": {tokens / seconds:,.0f} tokens/s" if tokens else ""
    return f"{who} took {ready - started:,.1f} s to start, and {seconds:,.1f} s for {len(share):,} prompts{rate}."


def _while_the_server_works(
    entries: Iterator[Entry], backend: EndpointBackend, turns: Turns, rows: float
) -> Iterator[Entry]:
    """Those that it failed come last, and only if the rows are to blame: they are few, and it still answers others."""
    share, failed = turns.config.data.max_bad_share, []
    for entry in entries:
        if not entry.failed:
            yield entry
            continue
        failed.append(entry)
        # A short job in which most rows fail is no success either.
        if too_many(len(failed), rows, share) or len(failed) > max(1, rows * max(share, 0.5)):
            raise ServerFailure(
                f"generate.endpoint failed {plural(len(failed), 'row')}, more than data.max_bad_share ({share:g}) "
                f"allows. The first is {failed[0].note}\n"
                f"Mend the server, or raise that share to go without them. {_KEPT}"
            )
    if failed:
        backend.probe(_trial(turns))
    yield from failed


def _context_tokens(config: RunConfig, described: Any) -> int:
    asked = config.generate.context_tokens
    longest = decodable_tokens(described, served=bool(config.generate.endpoint))
    if asked and longest and asked > longest:
        raise UserError(
            f"generate.context_tokens: the target can decode only {longest} positions; set it to at most that."
        )
    return asked or min(config.data.row_tokens, longest or config.data.row_tokens)


def _precision(config: RunConfig) -> Precision:
    """A job may resume in FP8 what it began in bf16, as on another kind of GPU."""
    return "bf16" if config.target_precision == "fp8" else config.target_precision


def _stop_ids(turns: Turns, terminal: Terminal, listed: frozenset[int]) -> frozenset[int]:
    for note in turns.replies.stop_notes(listed):
        terminal.say(f"warning: {note}")
    return turns.replies.stop_ids(listed)


def _connect(turns: Turns, terminal: Terminal, batch_size: int) -> Backend:
    listed, settings = listed_stop_ids(turns.config.target, turns.tokenizer), turns.config.generate
    backend = EndpointBackend(turns.config, batch_size, _stop_ids(turns, terminal, listed) - listed)
    trial = _trial(turns)
    terminal.say(f"Generating through {settings.endpoint}, {batch_size} at a time, {_sampling_in_words(settings)}.")
    if not backend.probe(trial):
        terminal.say(
            "warning: the endpoint returns no token ids, or renders the prompt unlike the target's own template."
            " Only the text is kept, and tokenising it again may not give the ids that the target wrote."
        )
    if not backend.neutral:
        terminal.say("warning: the endpoint refuses repetition_penalty or min_p, so they are left to its defaults.")
    return backend


def _trial(turns: Turns) -> Question:
    trial = turns.question([{"role": "user", "content": "Hi"}], None, "trial")
    if isinstance(trial, Refusal):
        raise UserError(f"Not even the prompt 'Hi' can be answered: {trial.reason}.")
    return replace(trial, max_new_tokens=1)


def _load(turns: Turns, terminal: Terminal, launch: Launch) -> tuple[Backend, int]:
    """With the responses that it can have under way at once."""
    config, settings, device = turns.config, turns.config.generate, _own_device(turns.config, launch)
    precision = config.target_precision if has_fp8(device) else _precision(config)
    if precision != config.target_precision:
        terminal.say("warning: target.precision is fp8, but this device has no FP8 units, so generate decodes in bf16.")
    terminal.say(f"Loading the target on {device.type} in {precision}.")
    model = load_whole(config.target, device, DTYPES[precision], fp8=precision == "fp8")
    stop_ids, on_gpu = _stop_ids(turns, terminal, stop_token_ids(model, turns.tokenizer)), device.type == "cuda"
    engine = Engine(
        model,
        batch_size=settings.batch_size,
        context_tokens=turns.context_tokens,
        sampling=Sampling(settings.temperature, settings.top_p, settings.top_k),
        stop_ids=stop_ids,
        cuda_graphs=settings.cuda_graphs,
        backend=config.compile.backend if on_gpu else "none",
        memory_share=1 if on_gpu and not config.topology.share_gpu else 1 / launch.local_ranks,
    )
    for note in engine.notes:
        terminal.say(f"warning: {note}")
    room = f"up to {engine.batch_size} at a time in a cache of {engine.cache_tokens:,} tokens"
    terminal.say(f"Generating on {device.type} in {precision}, {room}, {_sampling_in_words(settings)}.")
    return LocalBackend(engine, turns.replies, stop_ids), engine.batch_size


def _own_device(config: RunConfig, launch: Launch) -> torch.device:
    if (device := pick_device()).type == "cpu":
        share_cores(launch.local_ranks)
        return device
    index = 0 if config.topology.share_gpu else launch.local_rank
    if index >= torch.cuda.device_count():
        raise UserError(f"Local rank {index} has no GPU; launch fewer ranks, or set topology.share_gpu=true.")
    torch.cuda.set_device(index)
    return pick_device(f"cuda:{index}")


def _sampling_in_words(settings: GenerateConfig) -> str:
    if settings.temperature == 0:
        return "greedy"
    return f"temperature {settings.temperature}, top_p {settings.top_p}, top_k {settings.top_k or 'off'}"
