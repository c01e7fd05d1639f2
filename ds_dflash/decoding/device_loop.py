"""The device's side of decoding: reading prompts, and running several rounds without a word to the host.

A round gives each sequence its next token, after those of a draft if there is a drafter. It reads and updates tensors
at fixed addresses, so a GPU can replay it as one CUDA graph.
"""

import warnings
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from typing import NamedTuple

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from ds_dflash.decoding.cache import Cache, Pass
from ds_dflash.decoding.drafting import Drafting
from ds_dflash.decoding.sampling import Sampling
from ds_dflash.decoding.target_pass import TargetPass
from ds_dflash.errors import reason
from ds_dflash.kernels.paged import PAGE, Packing
from ds_dflash.kernels.transfer import to_device

FEWEST_TOKENS = 2


class Work(NamedTuple):
    """What one sequence is to be fed: ``tokens``, after the ``length`` that the cache has."""

    tokens: Sequence[int]
    length: int
    pages: Sequence[int]
    seat: int
    uniforms: Sequence[float]


class DeviceLoop:
    """For up to ``batch_size`` sequences of up to ``most_pages`` each."""

    def __init__(
        self,
        target: TargetPass,
        drafting: Drafting | None,
        sampling: Sampling,
        device: torch.device,
        batch_size: int,
        most_pages: int,
    ) -> None:
        self._target, self._drafting, self._sampling, self.device = (
            target,
            drafting,
            sampling,
            device,
        )
        self.cache, self.captures = Cache(), False
        self.width = 1 + (drafting.tokens if drafting else 0)
        """The most tokens that a round yields. It takes ``2 * width - 1`` uniform numbers."""
        # One token alone would need graphs of its own, which take seconds to compile.
        self._fewest_rows = FEWEST_TOKENS if self.width == 1 else 1
        self.most_rows = batch_size = max(batch_size, self._fewest_rows)
        self._state = torch.zeros(3, batch_size, dtype=torch.long, device=device)
        self._table = self._state.new_zeros(batch_size, most_pages)
        self._uniforms = torch.zeros(
            batch_size, 2 * self.width - 1, dtype=torch.float64, device=device
        )
        self._graphs: dict[int, tuple[torch.cuda.CUDAGraph, Tensor]] = {}

    def prefill(self, work: Sequence[Work]) -> Tensor:
        """Read all their tokens in one pass, and choose the token that follows each."""
        counts = np.array([len(each.tokens) for each in work])
        ends, starts, table = (
            counts + [each.length for each in work],
            np.cumsum([0, *counts]),
            _table(work, len(work)),
        )
        owners = np.repeat(np.arange(len(work)), counts)
        positions = np.arange(starts[-1]) + (ends - starts[1:])[owners]
        places = table[owners, positions // PAGE] * PAGE + positions % PAGE
        table_, starts_, ends_, positions_, places_, tokens, seats, uniforms = (
            to_device(np.asarray(values), self.device)
            for values in (
                *(
                    table,
                    starts,
                    ends,
                    positions,
                    places,
                    [token for each in work for token in each.tokens],
                ),
                *([each.seat for each in work], [each.uniforms[0] for each in work]),
            )
        )
        packing = Packing(table_, starts_, ends_, positions_, places_, int(counts.max()))
        logits, states = self._target(
            tokens, Pass(self.cache, "target", packing, seats), packing.starts[1:] - 1
        )
        if self._drafting:
            self._drafting.read(self.cache, packing, states)
        return self._sampling.choose(logits, uniforms)

    def prepare(self, sequences: int) -> int:
        """Make the graph for so many, if it is wanted and new. Returns the rows that it has."""
        if not self.captures:
            return sequences
        unit = min(1 << (sequences - 1).bit_length(), 32)
        rows = min(max(sequences + -sequences % unit, self._fewest_rows), self.most_rows)
        if rows not in self._graphs:
            # Whatever compiles, or is set up on first use, must not do so inside a capture.
            self.rehearse(rows)
            graph, pool = (
                torch.cuda.CUDAGraph(),
                next((each.pool() for each, _ in self._graphs.values()), None),
            )
            with torch.cuda.graph(graph, pool=pool):
                self._graphs[rows] = graph, self._round(rows)
        return rows

    def run(self, work: Sequence[Work], rounds: int) -> Tensor:
        """Start the rounds. Gives [sequences, rounds, width + 1]: the draft, how much of it stands, the next token."""
        rows, results = self.prepare(len(work)), []
        state, table = np.zeros((3, rows), np.int64), _table(work, rows)
        state[:, : len(work)] = np.transpose(
            [(each.tokens[0], each.length, each.seat) for each in work]
        )
        self._state[:, :rows] = to_device(state, self.device)
        self._table[:rows, : table.shape[1]] = to_device(table, self.device)
        uniforms = to_device(np.array([each.uniforms for each in work]), self.device)
        for index in range(rounds):
            if self._sampling.temperature:
                self._uniforms[: len(work)] = uniforms.view(len(work), rounds, -1)[:, index]
            if self.captures:
                graph, result = self._graphs[rows]
                graph.replay()
            results.append(result.clone() if self.captures else self._round(rows))
        return torch.stack(results, 1)[: len(work)]

    def rehearse(self, rows: int) -> None:
        """A round of padding alone."""
        self._state.zero_()
        self._table.zero_()
        self._round(rows)

    def obstacle_to_capture(self) -> str | None:
        """Why a round cannot be a CUDA graph, if it cannot. A failed capture would leave CUDA in a bad state."""
        if self._target.foreign:
            return "its recurrent layers have no kernel of ours"
        self.rehearse(self.most_rows)  # the compiler itself reads tensors
        try:
            with _refusing_to_wait():
                self.rehearse(self.most_rows)
        except RuntimeError as error:
            if "synchroniz" not in reason(error):
                raise
            return "it reads tensors on the host, as dynamic RoPE scaling and experts in fp32 do"
        return None

    def _round(self, rows: int) -> Tensor:
        (anchors, lengths, seats), table, uniforms = (
            self._state[:, :rows],
            self._table[:rows],
            self._uniforms[:rows],
        )
        packing = Packing.even(table, lengths, self.width)
        current = Pass(self.cache, "target", packing, seats, tentative=self._drafting is not None)
        if self._drafting is None:
            own = self._sampling.choose(self._target(anchors, current)[0], uniforms[:, 0])
            result = [torch.zeros_like(own)[:, None], own[:, None]]
            lengths += 1
        else:
            for_draft, for_verdict = uniforms.split([self.width - 1, self.width], 1)

            def choose(scores: Tensor, slots: int | slice) -> Tensor:
                return self._sampling.guess(scores, for_draft[:, slots].flatten())

            draft, scores = self._drafting.propose(self.cache, table, lengths, anchors, choose)
            logits, states = self._target(
                torch.cat([anchors[:, None], draft], 1).flatten(), current
            )
            accepted, own = self._sampling.judge(
                draft, scores, logits.unflatten(0, (rows, -1)), for_verdict
            )
            self._drafting.read(self.cache, packing, states)
            result, kept = [draft, accepted[:, None], own[:, None]], accepted + 1
            current.keep(kept)
            lengths += kept
        torch.clamp(own, min=0, out=anchors)
        return torch.cat(result, 1)


def _table(work: Sequence[Work], rows: int) -> NDArray[np.int64]:
    table = np.zeros((rows, max(len(each.pages) for each in work)), np.int64)
    for row, each in zip(table, work, strict=False):
        row[: len(each.pages)] = each.pages
    return table


@contextmanager
def _refusing_to_wait() -> Iterator[None]:
    before = torch.cuda.get_sync_debug_mode()
    with warnings.catch_warnings(action="ignore"):
        torch.cuda.set_sync_debug_mode("error")
    try:
        yield
    finally:
        torch.cuda.set_sync_debug_mode(before)
