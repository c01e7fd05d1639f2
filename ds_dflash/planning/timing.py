"""Timing each role's real work on this device, in one process and on random tokens."""

import gc
import os
import random
import statistics
import time
from collections.abc import Callable, Sequence
from itertools import count, cycle, islice, pairwise

import numpy as np
import torch
import torch.distributed as dist

from ds_dflash.compiler import Compiler
from ds_dflash.config.schema import RunConfig
from ds_dflash.data.rows.row import Row
from ds_dflash.decoding.sampling import Sampling
from ds_dflash.distributed.launch import Launch
from ds_dflash.distributed.links import join_role
from ds_dflash.distributed.routing import Item, Task
from ds_dflash.generation.engine_settings import context_tokens, response_engine
from ds_dflash.images.table import FIRST_IMAGE_ID, Layout
from ds_dflash.kernels.paged import PAGE
from ds_dflash.planning.corpus import Corpus, RowLayout
from ds_dflash.planning.image_stats import ImageStats
from ds_dflash.planning.pass_costs import PassCost
from ds_dflash.planning.throughput import Costs, DecodingSpeed
from ds_dflash.target.model import Target
from ds_dflash.target.past import Chunk
from ds_dflash.target.vision import Span
from ds_dflash.training.drafter_role import DrafterRole
from ds_dflash.training.payload import Payload, new_payload
from ds_dflash.training.resolved import ResolvedConfig
from ds_dflash.training.target_role import TargetRole
from ds_dflash.training.zero_engine import ZeroEngine

Workload = Callable[[], object]
_DECODING_S = 4.0
_DECODING_STEPS = 32
"""Decoding is timed for at least this many steps, and at least ``_DECODING_S`` seconds."""
_SINGLE_SEQUENCE_TOKENS = 17
_TIMED_WALKS = 3
_TIMED_PASSES = 8
"""A long conversation is timed for so many passes. Deeper ones are extrapolated."""
_TIMED_IMAGES = {"cpu": 1, "cuda": 16}


def durations(workload: Workload, device: torch.device, repeats: int) -> list[float]:
    """The seconds of each of some calls in a row. As in training, the host may run ahead."""
    if device.type == "cpu":
        times = [time.perf_counter()]
        for _ in range(repeats):
            workload()
            times.append(time.perf_counter())
        return [end - start for start, end in pairwise(times)]
    events = [torch.cuda.Event(enable_timing=True) for _ in range(repeats + 1)]
    for event in events:
        workload()
        event.record()
    events[-1].synchronize()
    return [start.elapsed_time(end) / 1000 for start, end in pairwise(events)]


def seconds(workload: Workload, device: torch.device, repeats: int = 8) -> float:
    """The median duration, after one call that compiles."""
    workload()
    return statistics.median(durations(workload, device, repeats))


def measure_costs(
    config: ResolvedConfig,
    target: Target,
    layouts: Sequence[RowLayout],
    stages: int,
    device: torch.device,
    compiler: Compiler,
) -> Costs:
    """Time a row in each role, and an optimizer step, on rows of random tokens.

    ``layouts`` say how conversations lie in those rows. Of a pipeline, only the first and last
    stages are timed, as the others do no more work.
    """
    rng = np.random.default_rng(0)
    rows = [
        Row(rng.integers(config.shape.vocab_size, size=config.row_tokens), *layout)
        for layout in layouts
    ]

    def read_row(item: Item) -> Row:
        return rows[item.number % len(rows)]

    def time_stage(layers: range) -> float:
        role = TargetRole(config, target, read_row, layers, device, compiler)
        return seconds(target_row(role), device)

    stage_layers = config.stage_layers(stages)
    stage_seconds = []
    for stage in {0, stages - 1}:
        stage_seconds.append(time_stage(stage_layers[stage]))
        gc.collect()
    drafter = DrafterRole(config, target, read_row, device, compiler)
    payload = random_payload(config, device)
    row_seconds = seconds(drafter_row(drafter, payload), device)
    costs = Costs(max(stage_seconds), row_seconds, _optimizer_seconds(drafter, payload))
    compiler.forget()
    return costs


def measure_passes(
    config: ResolvedConfig,
    target: Target,
    longest: int,
    stages: int,
    device: torch.device,
    compiler: Compiler,
) -> list[PassCost]:
    """Time the first passes of a long conversation, in the first and the last stage.

    Attention's cost grows in proportion to the depth, so a line through them gives the rest, up to
    ``longest`` tokens.
    """
    tokens = np.random.default_rng(0).integers(config.shape.vocab_size, size=config.row_tokens)
    row = Row(tokens, np.arange(len(tokens)), np.ones(len(tokens), np.bool_))
    stage_layers = config.stage_layers(stages)
    costs = []
    for stage in {0, stages - 1}:
        role = TargetRole(config, target, lambda _: row, stage_layers[stage], device, compiler)
        costs.append(_time_passes(role, row, longest))
        del role
        gc.collect()
    compiler.forget()
    return costs


def _time_passes(role: TargetRole, row: Row, longest: int) -> PassCost:
    size = len(row.tokens)
    passes = min(max(-(-longest // size), 2), _TIMED_PASSES)
    role.stage.reserve_past(passes * size, size)
    incoming = role.new_stream().normal_() if role.layers.start else None
    starts = cycle(range(0, passes * size, size))

    def next_pass() -> torch.Tensor:
        start = next(starts)
        chunks = [Chunk(start, size, False, passes * size)]
        positions = start + row.positions
        return role.stage.run(row.tokens, positions, incoming, role.payload.features, chunks=chunks)

    # The first walk compiles. On a GPU, ``durations`` makes an untimed call before its others.
    for _ in range(passes - (role.device.type == "cuda")):
        stream = next_pass()
    walks = durations(next_pass, role.device, _TIMED_WALKS * passes)
    times = np.median(np.reshape(walks, (_TIMED_WALKS, passes)), 0)
    depths = (np.arange(passes) + 0.5) * size
    slope = max(np.polyfit(depths, times, 1)[0], 0)
    ends = np.array([0, longest])
    layers = (times.mean() + slope * (ends - depths.mean())).clip(min=0)
    teacher = role.payload.teacher
    head = seconds(lambda: role.stage.predict(stream, *teacher), role.device) if teacher else 0.0
    return PassCost(ends.tolist(), layers.tolist(), head)


class _ExampleTable:
    """Has a few images under any number of ids, so that no features are reused."""

    def __init__(self, target: Target, urls: Sequence[str]) -> None:
        self._processor = target.image_processor
        self._urls = urls

    def layout(self, image_id: int) -> Layout:
        return self._processor.layout(self.url(image_id))

    def url(self, image_id: int) -> str:
        return self._urls[image_id % len(self._urls)]


def measure_image(
    config: ResolvedConfig, target: Target, images: ImageStats, device: torch.device
) -> float:
    """The seconds to decode, resize and encode an image of the data's mean size."""
    table = _ExampleTable(target, images.examples)
    vision = target.load_vision(table, config.target_precision, device)
    synchronize = torch.get_device_module(device).synchronize
    ids = count(FIRST_IMAGE_ID)

    def seconds_per_token() -> float:
        shown = list(islice(ids, _TIMED_IMAGES[device.type]))
        sizes = [table.layout(image_id).tokens for image_id in shown]
        # An example's copies would share a call of the encoder, which varied images cannot.
        in_pass = len(shown) if images.have_one_size else len(images.examples)
        start = time.perf_counter()
        vision.expect(shown)
        for first in range(0, len(shown), in_pass):
            part = slice(first, first + in_pass)
            tokens = np.repeat(shown[part], sizes[part])
            vision.for_pass([Span(tokens, 0, len(tokens))])
        synchronize()
        return (time.perf_counter() - start) / sum(sizes)

    if device.type == "cuda":
        seconds_per_token()  # A GPU loads its kernels on first use.
    return seconds_per_token() * images.mean_tokens


def target_row(role: TargetRole) -> Workload:
    """Each call runs the stage on the next row."""
    numbers = count()
    incoming = role.new_stream().normal_() if role.layers.start else None
    return lambda: role.compute(Task(Item(next(numbers))), incoming, role.payload)


def drafter_row(role: DrafterRole, payload: Payload) -> Workload:
    """Each call draws the next row's anchors, builds their masks, and runs forward and backward."""
    numbers = count()
    if role.config.train.precision == "fp8":
        role.drafter.cast_to_fp8()

    def workload() -> None:
        for draw in role.draws(Item(next(numbers))):
            role.gradients(payload, draw)

    return workload


def random_payload(config: ResolvedConfig, device: torch.device) -> Payload:
    """A payload of random values, as zeros would run faster than real hidden states do."""
    payload = new_payload(config, device)
    payload.features.normal_()
    if payload.teacher is not None:
        payload.teacher.ids.random_(config.shape.vocab_size)
        payload.teacher.probs.fill_(0.9 / payload.teacher.probs.shape[1])
    return payload


def single_batch_engine(role: DrafterRole) -> ZeroEngine:
    """A DeepSpeed engine whose world is this process, and which steps after every batch."""
    if not dist.is_initialized():
        os.environ.update(GLOO_SOCKET_IFNAME="lo", NCCL_SOCKET_IFNAME="lo")
        join_role(dist.HashStore(), 0, 1, role.device)
    train = role.config.train.model_copy(update={"rows_per_step": 1, "draws_per_row": 1})
    return ZeroEngine(role.objective, train, role.config.deepspeed)


def _optimizer_seconds(role: DrafterRole, payload: Payload, repeats: int = 4) -> float:
    engine = single_batch_engine(role)
    synchronize = torch.get_device_module(role.device).synchronize
    times = []
    for number in range(repeats + 1):
        draw = role.draws(Item(number))[0]
        engine.accumulate(payload, role.batch(draw), 1 / max(draw.weight, 1))
        synchronize()
        start = time.perf_counter()
        engine.advance()
        synchronize()
        times.append(time.perf_counter() - start)
    engine.close()
    return statistics.median(times[1:])


def measure_decoding(
    config: RunConfig,
    target: Target,
    device: torch.device,
    corpus: Corpus,
    max_batch: int,
    sampling: Sampling,
) -> DecodingSpeed:
    """Time the real engine on random prompts. Each response ends at a length drawn for it."""
    context = context_tokens(config, target)
    model = target.load(device, config.target_precision)
    engine = response_engine(model, config, context, device, Launch(), sampling=sampling)
    rng = random.Random(0)
    keys = count()
    lengths = list(corpus.response_lengths / corpus.turns)
    # A later turn finds the earlier ones in the KV cache, so only its own prompt is prefilled.
    prompt_tokens = max(round(corpus.prompt_tokens / corpus.turns), 1)

    def submit(length: float, written: float = 0) -> int:
        """Add a request that has already ``written`` some tokens. Returns its prompt's length."""
        tokens = min(prompt_tokens + int(written), context - 1)
        prompt = rng.choices(range(target.facts.vocab_size), k=tokens)
        engine.submit(next(keys), prompt, max(int(length - written), 1))
        return tokens

    def tokens_per_s(min_seconds: float, min_steps: int) -> float:
        """Decode for at least that long, or until a whole batch has ended."""
        start = time.perf_counter()
        produced_before = engine.counts.produced
        ended = 0
        tokens = 0
        while ended < batch:
            if time.perf_counter() - start >= min_seconds and tokens >= min_steps * batch:
                break
            for _ in engine.step():
                ended += 1
                submit(rng.choice(lengths))
            # The engine does not count a response's first token.
            tokens = engine.counts.produced - produced_before + ended
        return tokens / (time.perf_counter() - start)

    submit(_SINGLE_SEQUENCE_TOKENS)
    list(engine.drain())
    single_step = engine.counts.seconds / max(engine.counts.rounds, 1)

    # The steady state would take minutes to reach, so the batch starts as far along as it would
    # then be. In that state, a length is the more likely the longer it is.
    free_tokens = engine.cache_tokens
    longest = min(prompt_tokens + max(lengths), context)
    batch = 0
    for length in rng.choices(lengths, lengths, k=min(engine.batch_size, max_batch)):
        free_tokens -= submit(length, rng.random() * length) + PAGE
        batch += 1
        if free_tokens < longest:
            break
    # The first two calls only prefill the batch and warm up.
    tokens_per_s(0, 1)
    tokens_per_s(_DECODING_S / 4, 1)
    measured = tokens_per_s(_DECODING_S, _DECODING_STEPS)
    torch.get_device_module(device).synchronize()
    return DecodingSpeed(measured, batch, single_step)
