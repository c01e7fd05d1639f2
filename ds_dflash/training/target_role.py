"""The target's side of training: one pipeline stage, which turns rows into payloads."""

from collections.abc import Callable
from dataclasses import replace

import numpy as np
import torch
from torch import Tensor

from ds_dflash.compiler import Compiler
from ds_dflash.data.rows.row import Row, candidates
from ds_dflash.distributed.flow import Endpoint, Flow, Place, serve
from ds_dflash.distributed.schedule import Item, Schedule
from ds_dflash.target.model import Target
from ds_dflash.training.payload import Payload, new_payload, new_teacher
from ds_dflash.training.resolved import ResolvedConfig

_AGREEMENT_ROWS = 4
"""How many rows are compared with the target's greedy choices."""
_Buffers = tuple[Payload, Tensor | None]
"""A row's payload and, in a pipeline of several stages, its residual stream."""


class TargetRole:
    """Runs the target's ``layers`` on rows.

    With ``checks_responses``, the last stage also holds the later layers and the head, until
    ``greedy_agreement`` has used them.
    """

    def __init__(
        self,
        config: ResolvedConfig,
        target: Target,
        read_row: Callable[[Item], Row],
        layers: range,
        device: torch.device,
        compiler: Compiler,
        checks_responses: bool = False,
    ) -> None:
        self.config = config
        self.read_row = read_row
        self.layers = layers
        self.device = device
        self.checks_responses = checks_responses
        self._is_first = layers.start == 0
        self._is_last = layers.stop == config.target_layers
        # ``teacher_width`` is how many of the target's top predictions the loss needs.
        needs_head = self._is_last and (checks_responses or config.loss.teacher_width > 0)
        loaded = range(layers.start, target.facts.num_layers) if needs_head else layers
        taps = config.shape.target_layer_ids
        self.stage = target.load_stage(
            loaded, taps, needs_head, config.target_precision, device, compiler
        )
        self.payload = new_payload(config, device, layers.stop)
        self._earlier_taps = sum(tap < layers.start for tap in taps)

    def new_stream(self) -> Tensor:
        """A buffer for a row's residual stream, [tokens, hidden]."""
        size = (self.config.row_tokens, self.config.shape.hidden_size)
        return torch.zeros(size, dtype=self.stage.dtype, device=self.device)

    def compute(
        self,
        item: Item,
        incoming: Tensor | None,
        payload: Payload,
        between_layers: Callable[[], None] = lambda: None,
    ) -> Tensor:
        """Fill this stage's part of ``payload``, and return the residual stream for the next.

        ``incoming`` is the previous stage's residual stream, and None for the first stage.
        """
        row = self.read_row(item)
        features = payload.features[self._earlier_taps :]
        stream = self.stage.run(row.tokens, row.positions, incoming, features, between_layers)
        if payload.teacher is not None:
            self.stage.predict(stream, *payload.teacher)
        return stream

    def warm_up(self) -> None:
        """Compile, by running one row without any other rank."""
        self.compute(Item(0), None if self._is_first else self.new_stream(), self.payload)

    def greedy_agreement(self, endpoint: Endpoint) -> float | None:
        """The share of a few rows' response tokens that are the target's greedy choice.

        All stages of the pipeline must call it. Only the last gets the figure.
        """
        top_1 = new_teacher(self.config.row_tokens, 1, self.device)
        place = self._place(self.payload)
        if self._is_last:
            place = replace(place, outgoing=())
        flow = Flow(endpoint, map(Item, range(_AGREEMENT_ROWS)), [place])
        matches = []
        for item, buffers in flow:
            stream = self._run_row(item, buffers, flow.poll)
            if self._is_last:
                self.stage.predict(stream, *top_1)
                row = self.read_row(item)
                positions = candidates(row)  # response tokens that another one follows
                matches.append(top_1.ids.cpu().numpy()[positions, 0] == row.tokens[positions + 1])
        if not self.config.loss.teacher_width:
            # Free the head and the layers that only this comparison needed.
            self.stage.shorten(self.layers.stop)
        return float(np.concatenate(matches).mean()) if matches else None

    def serve(
        self,
        endpoint: Endpoint,
        schedule: Schedule,
        working: Callable[[str], None],
        before_evaluation: Callable[[int], None],
    ) -> None:
        """Compute all of this stage's rows, and send each to the next rank.

        ``working`` tells the watchdog what this rank does. ``before_evaluation`` is given a step,
        and waits until the drafters have finished it.
        """

        def work(item: Item, buffers: _Buffers, poll: Callable[[], None]) -> None:
            working(f"running the target on {item}")
            self._run_row(item, buffers, poll)

        payloads = [self.payload]
        for _ in range(self.config.rows_ahead - 1):
            payloads.append(new_payload(self.config, self.device, self.layers.stop))
        places = [self._place(payload) for payload in payloads]
        serve(endpoint, schedule, places, work, before_evaluation)

    def _place(self, payload: Payload) -> Place[_Buffers]:
        """A buffer of the ring, with the tensors that this stage receives and sends.

        A stage forwards the earlier stages' features with its own, so a row has one route.
        """
        if self._is_first and self._is_last:
            return Place((payload, None), [], payload.tensors())
        stream = self.new_stream()
        earlier = Payload(payload.features[: self._earlier_taps], None)
        incoming = [] if self._is_first else [stream, *earlier.tensors()]
        outgoing = payload.tensors() if self._is_last else [stream, *payload.tensors()]
        return Place((payload, stream), incoming, outgoing)

    def _run_row(self, item: Item, buffers: _Buffers, poll: Callable[[], None]) -> Tensor:
        payload, stream = buffers
        result = self.compute(item, None if self._is_first else stream, payload, poll)
        if stream is None or self._is_last:
            return result
        return stream.copy_(result)
