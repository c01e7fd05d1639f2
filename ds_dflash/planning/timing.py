"""Timing each role's real work on this device, in one process."""

import os
import random
import statistics
import time
from collections.abc import Callable
from itertools import count, pairwise

import torch
import torch.distributed as dist

from ds_dflash.compiler import Compiler
from ds_dflash.config.schema import RunConfig
from ds_dflash.distributed.launch import Launch
from ds_dflash.distributed.links import join_role
from ds_dflash.distributed.schedule import Item
from ds_dflash.generation.responder import response_engine
from ds_dflash.kernels.paged import PAGE
from ds_dflash.kernels.precision import DTYPES
from ds_dflash.planning.memory import decoding_context
from ds_dflash.planning.throughput import DecodingPace
from ds_dflash.target.causal_lm import load_whole
from ds_dflash.training.drafter_role import DrafterRole
from ds_dflash.training.payload import Payload, new_payload, training_dtype
from ds_dflash.training.setup import Setup
from ds_dflash.training.stand_in import Corpus
from ds_dflash.training.target_role import TargetRole
from ds_dflash.training.zero_engine import ZeroEngine

Work = Callable[[], object]
_DECODING_S, _DECODING_STEPS, _LONE_TOKENS = 4.0, 32, 17


def durations(work: Work, device: torch.device, repeats: int) -> list[float]:
    """Seconds for each of some calls in a row. As in training, the host may run ahead of a GPU."""
    if device.type == "cpu":
        times = [time.perf_counter()]
        for _ in range(repeats):
            work()
            times.append(time.perf_counter())
        return [end - start for start, end in pairwise(times)]
    events = [torch.cuda.Event(enable_timing=True) for _ in range(repeats + 1)]
    for event in events:
        work()
        event.record()
    events[-1].synchronize()
    return [start.elapsed_time(end) / 1000 for start, end in pairwise(events)]


def seconds(work: Work, device: torch.device, repeats: int = 8) -> float:
    """The median, after a call that compiles."""
    work()
    return statistics.median(durations(work, device, repeats))


def target_row(setup: Setup, stage: int, device: torch.device, compiler: Compiler) -> Work:
    """Each call runs one stage on the next row."""
    target, numbers = TargetRole(setup, stage, False, device, compiler), count()
    incoming = target.new_stream().normal_() if stage else None
    return lambda: target.compute(Item(next(numbers)), incoming, target.payload)


def random_payload(setup: Setup, device: torch.device) -> Payload:
    """Zeros would run faster than real states do."""
    payload = new_payload(setup, device)
    payload.features.normal_()
    if payload.teacher is not None:
        payload.teacher.ids.random_(setup.shape.vocab_size)
        payload.teacher.probs.fill_(0.9 / payload.teacher.probs.shape[1])
    return payload


def drafter_row(role: DrafterRole, payload: Payload) -> Work:
    """Each call draws the next row's anchors, builds their masks, and runs forward and backward."""
    numbers = count()
    if role.setup.config.train.precision == "fp8":
        role.drafter.cast_to_fp8()

    def work() -> None:
        for draw in role.draws(Item(next(numbers))):
            role.gradients(payload, draw)

    return work


def lone_engine(role: DrafterRole, config: RunConfig) -> ZeroEngine:
    """A DeepSpeed engine whose world is this process."""
    if not dist.is_initialized():
        os.environ.update(GLOO_SOCKET_IFNAME="lo", NCCL_SOCKET_IFNAME="lo")
        join_role(dist.HashStore(), 0, 1, role.device)
    return ZeroEngine(role.objective, config, training_dtype(role.setup))


def optimizer_seconds(role: DrafterRole, payload: Payload, repeats: int = 4) -> float:
    engine = lone_engine(role, role.setup.config.updated("train", rows_per_step=1, draws_per_row=1))
    device, times = role.device, []
    for number in range(repeats + 1):
        draw = role.draws(Item(number))[0]
        engine.accumulate(payload, role.batch(draw), 1 / max(draw.weight, 1))
        torch.get_device_module(device).synchronize()
        start = time.perf_counter()
        engine.advance()
        torch.get_device_module(device).synchronize()
        times.append(time.perf_counter() - start)
    engine.close()
    return statistics.median(times[1:])


def decoding_pace(
    setup: Setup, device: torch.device, corpus: Corpus, most_at_once: int
) -> DecodingPace:
    """The real engine, on random prompts. Set lengths stand in for stop tokens."""
    config, context = setup.config, decoding_context(setup.config)
    model = load_whole(
        config.target, device, DTYPES[config.target_precision], config.target_precision == "fp8"
    )
    engine = response_engine(model, config, context, device, Launch())
    rng, keys, counts, lengths = (
        random.Random(0),
        count(),
        engine.counts,
        list(corpus.responses / corpus.turns),
    )
    # A later turn finds the earlier ones in the cache, so only its own part of the prompts is read.
    prompt = max(round(corpus.prompt_tokens / corpus.turns), 1)

    def submit(length: float, written: float = 0) -> int:
        tokens = min(prompt + int(written), context - 1)
        engine.submit(
            next(keys),
            rng.choices(range(setup.facts.vocab_size), k=tokens),
            max(int(length - written), 1),
        )
        return tokens

    def rate(seconds: float, steps: int) -> float:
        """Over at least that time and so many steps, or until a whole batch has ended."""
        start, before, ended, tokens = time.perf_counter(), counts.produced, 0, 0
        while ended < at_once and (
            time.perf_counter() - start < seconds or tokens < steps * at_once
        ):
            for _ in engine.step():
                ended += 1
                submit(rng.choice(lengths))
            # The engine does not count a response's first token.
            tokens = counts.produced - before + ended
        return tokens / (time.perf_counter() - start)

    submit(_LONE_TOKENS)
    list(engine.drain())
    lone_step, room, at_once = counts.seconds / max(counts.rounds, 1), engine.cache_tokens, 0
    # The steady state would take minutes to reach, so the batch starts as far along as it would then be.
    for length in rng.choices(lengths, lengths, k=min(engine.batch_size, most_at_once)):
        room, at_once = room - submit(length, rng.random() * length) - PAGE, at_once + 1
        if room < context:
            break
    rate(0, 1)
    rate(_DECODING_S / 4, 1)
    tokens_per_s = rate(_DECODING_S, _DECODING_STEPS)
    torch.get_device_module(device).synchronize()
    return DecodingPace(tokens_per_s, at_once, lone_step)
