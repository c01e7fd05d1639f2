"""The target's side of training: one pipeline stage, which turns rows into payloads."""

from collections.abc import Callable
from dataclasses import replace

import numpy as np
import torch
from torch import Tensor

from ds_dflash.compiler import Compiler
from ds_dflash.data.rows.row import Row, candidates
from ds_dflash.data.rows.row_set import ChainRows
from ds_dflash.distributed.flow import Endpoint, Flow, Place, serve
from ds_dflash.distributed.routing import Item, Routing, Task, count_tasks, last_stage_ring
from ds_dflash.distributed.schedule import Schedule
from ds_dflash.images.table import image_ids
from ds_dflash.target.model import Target
from ds_dflash.target.vision import Span
from ds_dflash.training.chain_states import ChainStates
from ds_dflash.training.coming_images import ComingImages
from ds_dflash.training.dataset import Dataset
from ds_dflash.training.payload import Payload, new_payload, new_teacher
from ds_dflash.training.resolved import ResolvedConfig

_AGREEMENT_ROWS = 4
"""How many rows are compared with the target's greedy choices."""
_Buffers = tuple[Payload, Tensor | None]
"""A row's payload and, in a pipeline of several stages, its residual stream."""


class TargetRole:
    """Runs the target's ``layers`` on rows.

    With ``checks_responses``, the last stage also holds the later layers and the head, until
    ``greedy_agreement`` has used them. Without a ``dataset``, every row is a packed one.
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
        dataset: Dataset | None = None,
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
        precision = config.target_precision
        vision = None
        self._coming_images = None
        if dataset and dataset.images:
            vision = target.load_vision(dataset.images, precision, device, layers.start)
            self._coming_images = ComingImages(dataset)
        self.stage = target.load_stage(
            loaded, taps, needs_head, precision, device, compiler, vision
        )
        self.payload = new_payload(config, device, layers.stop)
        self._earlier_taps = sum(tap < layers.start for tap in taps)
        self._dataset = dataset
        self._routing = dataset.routing if dataset else Routing()
        self._chains = dataset.chains if dataset else []
        self._states = ChainStates()
        self._last_task: Task | None = None
        if self._chains:
            longest = max(rows.chain.longest for rows in self._chains)
            self.stage.reserve_past(longest, config.row_tokens)

    def new_stream(self) -> Tensor:
        """A buffer for a row's residual stream, [tokens, hidden]."""
        size = (self.config.row_tokens, self.config.shape.hidden_size)
        return torch.zeros(size, dtype=self.stage.dtype, device=self.device)

    def compute(
        self,
        task: Task,
        incoming: Tensor | None,
        payload: Payload,
        between_layers: Callable[[], None] = lambda: None,
    ) -> Tensor | None:
        """Fill this stage's part of ``payload``, and return the residual stream for the next.

        ``incoming`` is the previous stage's residual stream, and None for the first stage. A task
        without a pass returns None.
        """
        if task.chain is None:
            stream = self._forward(task, incoming, payload, between_layers)
            self._predict(stream, payload)
            return stream
        rows = self._chain_of(task)
        if task.forward == 0:
            self._states.clear()
        result = None
        if task.forward is not None:
            result = self._forward(task, incoming, payload, between_layers)
            if self._is_last and rows.last_rows.get(task.forward, -1) >= task.row:
                self._predict(result, payload)
                self._states.keep(task.forward, payload)
        if self._is_last and task.delivers:
            self._states.fill(rows, task.row, payload)
        return result

    def compute_row(self, item: Item, working: Callable[[str], None]) -> None:
        """Fill ``self.payload`` for any row, where one stage is the whole target.

        ``working`` tells the watchdog of each pass.
        """
        last = self._last_task
        self._last_task = None  # in case a pass fails, and the caller goes on
        for task in self._routing.tasks([item], last=last):
            working(f"running the target on {item}")
            self.compute(task, None, self.payload)
        self._last_task = task

    def warm_up(self) -> None:
        """Compile, by running a packed row and a chain's pass without any other rank."""
        incoming = None if self._is_first else self.new_stream()
        self.compute(Task(Item(0)), incoming, self.payload)
        if self._chains:
            is_held_out = not self._routing.train.chains
            self._forward(Task(Item(0, is_held_out), chain=0), incoming, self.payload, lambda: None)
            self._last_task = None

    def greedy_agreement(self, endpoint: Endpoint, working: Callable[[str], None]) -> float | None:
        """The share of a few rows' response tokens that are the target's greedy choice.

        All stages of the pipeline must call it. Only the last gets the figure.
        """
        top_1 = new_teacher(self.config.row_tokens, 1, self.device)
        place = self._place(self.payload)
        if self._is_last:
            place = replace(place, outgoing=())
        tasks = self._routing.tasks(map(Item, range(_AGREEMENT_ROWS)))
        flow = Flow(endpoint, tasks, [place])
        matches = []
        for task, buffers in flow:
            working("comparing the data with the target's own choices")
            stream = self._run_task(task, buffers, flow.poll)
            if self._is_last and stream is not None:
                self.stage.predict(stream, *top_1)
                row = self._tokens_of(task)
                positions = candidates(row)  # response tokens that another one follows
                matches.append(top_1.ids.cpu().numpy()[positions, 0] == row.tokens[positions + 1])
        self._last_task = None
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

        def work(task: Task, buffers: _Buffers, poll: Callable[[], None]) -> None:
            working(f"running the target on {task.item}")
            self._run_task(task, buffers, poll)

        ring = self.config.rows_ahead
        if self._is_last:
            pipelines = len(endpoint.topology.pipelines)
            tasks = max((count_tasks(rows.last_passes) for rows in self._chains), default=0)
            ring = last_stage_ring(ring, pipelines, tasks)
        payloads = [self.payload]
        for _ in range(ring - 1):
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

    def _run_task(self, task: Task, buffers: _Buffers, poll: Callable[[], None]) -> Tensor | None:
        payload, stream = buffers
        result = self.compute(task, None if self._is_first else stream, payload, poll)
        if result is None or stream is None or self._is_last:
            return result
        return stream.copy_(result)

    def _forward(
        self, task: Task, incoming: Tensor | None, payload: Payload, poll: Callable[[], None]
    ) -> Tensor:
        """Run the task's pass through this stage's layers."""
        row = self._tokens_of(task)
        features = payload.features[self._earlier_taps :]
        vision = self.stage.vision
        if vision and self._coming_images:
            vision.expect(image_ids(row.tokens) + self._coming_images.after(task))
        if task.chain is None:
            return self.stage.run(row.tokens, row.positions, incoming, features, poll)
        assert task.forward is not None
        rows = self._chain_of(task)
        positions = rows.chain.positions(task.forward)
        chunks = rows.chain.chunks[task.forward]
        spans = None
        if vision:
            sequences = zip(rows.sequences(task.forward), chunks, strict=True)
            spans = [Span(tokens, chunk.start, len(tokens)) for tokens, chunk in sequences]
        return self.stage.run(row.tokens, positions, incoming, features, poll, chunks, spans)

    def _predict(self, stream: Tensor, payload: Payload) -> None:
        if payload.teacher is not None:
            self.stage.predict(stream, *payload.teacher)

    def _tokens_of(self, task: Task) -> Row:
        if task.chain is None:
            return self.read_row(task.item)
        assert task.forward is not None
        return self._chain_of(task).stored_pass(task.forward)

    def _chain_of(self, task: Task) -> ChainRows:
        assert self._dataset is not None
        return self._dataset.chain(task)
