"""The target's side of the job: one stage, turning rows into payloads."""

from collections.abc import Callable
from dataclasses import replace

import numpy as np
import torch
from torch import Tensor

from ds_dflash.compiler import Compiler
from ds_dflash.data.rows.anchors import candidates
from ds_dflash.distributed.flow import Endpoint, Flow, Place, serve
from ds_dflash.distributed.schedule import Item, Schedule
from ds_dflash.target.stage import Stage
from ds_dflash.training.payload import Payload, new_payload, new_teacher
from ds_dflash.training.setup import Setup

_CHECKED_ROWS = 4
_Buffers = tuple[Payload, Tensor | None]
"""For one row: its payload and, in a pipeline of several stages, its residual stream."""


class TargetRole:
    """Stage ``index`` of a pipeline. If it ``checks``, it holds what the whole target needs until ``agreement``."""

    def __init__(
        self, setup: Setup, index: int, checks: bool, device: torch.device, compiler: Compiler
    ) -> None:
        self.setup, self.device, self.checks = setup, device, checks
        self.layers = setup.stage_layers()[index]
        self._last = self.layers.stop == setup.needed_layers
        head = self._last and (checks or setup.config.loss.teacher_width > 0)
        loaded = range(self.layers.start, setup.facts.num_layers) if head else self.layers
        taps = setup.shape.target_layer_ids
        self.stage = Stage(
            setup.config.target, loaded, taps, head, device, compiler, compiler.sparse
        )
        self.payload = new_payload(setup, device, self.layers)
        self._earlier_taps = sum(tap < self.layers.start for tap in taps)

    def new_stream(self) -> Tensor:
        size = self.setup.config.data.row_tokens, self.setup.shape.hidden_size
        return torch.zeros(size, dtype=self.stage.dtype, device=self.device)

    def compute(
        self,
        item: Item,
        incoming: Tensor | None,
        payload: Payload,
        between_layers: Callable[[], None] = lambda: None,
    ) -> Tensor:
        """Fill this stage's part of ``payload`` and return the stream for the next stage."""
        row = self.setup.row(item)
        features = payload.features[self._earlier_taps :]
        stream = self.stage.run(row.tokens, row.positions, incoming, features, between_layers)
        if payload.teacher is not None:
            self.stage.predict(stream, *payload.teacher)
        return stream

    def rehearse(self) -> None:
        """Run a row alone, to compile."""
        self.compute(Item(0), self.new_stream() if self.layers.start else None, self.payload)

    def agreement(self, end: Endpoint) -> float | None:
        """The share of response tokens that are the target's greedy choice. Only the last stage learns it."""
        teacher, hits = new_teacher(self.setup.config.data.row_tokens, 1, self.device), []
        place = self._place(self.payload)
        flow = Flow(
            end,
            map(Item, range(_CHECKED_ROWS)),
            [replace(place, outgoing=()) if self._last else place],
        )
        for item, buffers in flow:
            stream = self._pass(item, buffers, flow.attend)
            if self._last:
                self.stage.predict(stream, *teacher)
                row = self.setup.row(item)
                hits.append(
                    teacher.ids.cpu().numpy()[candidates(row), 0] == row.tokens[candidates(row) + 1]
                )
        if not self.setup.config.loss.teacher_width:
            self.stage.shorten(self.layers.stop)
        return float(np.concatenate(hits).mean()) if hits else None

    def serve(
        self,
        end: Endpoint,
        schedule: Schedule,
        working: Callable[[str], None],
        meet: Callable[[int], None],
    ) -> None:
        """Make all of this stage's rows, for the ranks after it."""

        def work(item: Item, buffers: _Buffers, attend: Callable[[], None]) -> None:
            working(f"running the target on {item}")
            self._pass(item, buffers, attend)

        more = range(self.setup.config.topology.rows_ahead - 1)
        payloads = [
            self.payload,
            *(new_payload(self.setup, self.device, self.layers) for _ in more),
        ]
        serve(end, schedule, list(map(self._place, payloads)), work, meet)

    def _place(self, payload: Payload) -> Place[_Buffers]:
        """A stage passes on the earlier stages' tapped states with its own, so that a row makes one journey."""
        stream = self.new_stream() if self.layers.start or not self._last else None
        earlier = Payload(payload.features[: self._earlier_taps], None).tensors()
        passed = [] if stream is None else [stream]
        incoming = passed + earlier if self.layers.start else []
        return Place(
            (payload, stream), incoming, ([] if self._last else passed) + payload.tensors()
        )

    def _pass(self, item: Item, buffers: _Buffers, attend: Callable[[], None]) -> Tensor:
        payload, stream = buffers
        result = self.compute(item, stream if self.layers.start else None, payload, attend)
        return result if stream is None or self._last else stream.copy_(result)
