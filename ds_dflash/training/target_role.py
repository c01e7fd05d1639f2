"""The target's side of the job: one stage, turning rows into payloads."""

from collections.abc import Callable, Iterable, Iterator

import numpy as np
import torch
from torch import Tensor

from ds_dflash.data.anchors import candidates
from ds_dflash.pipeline.compiler import Compiler
from ds_dflash.pipeline.flow import Endpoint, Outputs, serve
from ds_dflash.pipeline.schedule import Item, Schedule
from ds_dflash.target.stage import Stage
from ds_dflash.training.payload import Payload, new_payload, new_teacher
from ds_dflash.training.setup import Setup

_CHECKED_ROWS = 4


class TargetRole:
    """Stage ``index`` of a pipeline. If it ``checks``, it holds what the whole target needs until ``agreement``."""

    def __init__(self, setup: Setup, index: int, checks: bool, device: torch.device, compiler: Compiler) -> None:
        self.setup, self.device = setup, device
        self.layers = setup.stage_layers()[index]
        self._last = self.layers.stop == setup.needed_layers
        head = self._last and (checks or setup.config.loss.teacher_width > 0)
        loaded = range(self.layers.start, setup.facts.num_layers) if head else self.layers
        taps = setup.shape.target_layer_ids
        self.stage = Stage(setup.config.target, loaded, taps, head, device, compiler, compiler.sparse)
        self.payload = new_payload(setup, device, self.layers)

    def new_stream(self) -> Tensor:
        """Room for a row's residual stream."""
        size = self.setup.config.data.row_tokens, self.setup.shape.hidden_size
        return torch.zeros(size, dtype=self.stage.dtype, device=self.device)

    def compute(self, item: Item, incoming: Tensor | None, payload: Payload) -> Tensor:
        """Fill ``payload`` and return the stream for the next stage."""
        row = self.setup.row(item)
        stream = self.stage.run(row.tokens, row.positions, incoming, payload.features)
        if payload.teacher is not None:
            self.stage.predict(stream, *payload.teacher)
        return stream

    def rehearse(self) -> None:
        """Run a row alone, to compile."""
        self.compute(Item(0), self.new_stream() if self.layers.start else None, self.payload)

    def agreement(self, end: Endpoint) -> float | None:
        """The share of response tokens that are the target's greedy choice. Only the last stage learns it."""
        ranks = end.topology.pipelines[0] if end.topology.pipelines else (end.rank,)
        stage, hits = ranks.index(end.rank), []
        incoming = self.new_stream() if stage else None
        teacher = new_teacher(self.setup.config.data.row_tokens, 1, self.device)
        for item in map(Item, range(_CHECKED_ROWS)):
            if incoming is not None:
                end.finish(end.post([(ranks[stage - 1], incoming)]), f"waiting to receive {item}")
            stream = self.compute(item, incoming, self.payload)
            if not self._last:
                end.finish(end.post([(ranks[stage + 1], stream.contiguous())]), f"waiting for {item} to be taken")
                continue
            self.stage.predict(stream, *teacher)
            row = self.setup.row(item)
            hits.append(teacher.ids.cpu().numpy()[candidates(row), 0] == row.tokens[candidates(row) + 1])
        if not self.setup.config.loss.teacher_width:
            self.stage.shorten(self.layers.stop)
        return float(np.concatenate(hits).mean()) if hits else None

    def serve(self, end: Endpoint, schedule: Schedule, working: Callable[[str], None]) -> None:
        """The target loop."""

        def work(item: Item, incoming: Tensor | None, slot: Outputs[Payload]) -> None:
            working(f"running the target on {item}")
            stream = self.compute(item, incoming, slot.buffer)
            if slot.stream is not None:
                slot.stream.copy_(stream)

        more = range(self.setup.config.topology.rows_ahead - 1)
        payloads = [self.payload, *(new_payload(self.setup, self.device, self.layers) for _ in more)]
        slots = [Outputs(each, each.tensors(), None if self._last else self.new_stream()) for each in payloads]
        serve(end, schedule, [self.new_stream() for _ in range(2 if self.layers.start else 0)], slots, work)

    def feed(self, items: Iterable[Item | None]) -> Iterator[Payload]:
        """For a drafter in this same process: each row is computed when it is asked for."""
        for item in items:
            assert item is not None
            self.compute(item, None, self.payload)
            yield self.payload
