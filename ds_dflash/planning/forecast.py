"""From the rates of the parts to the hours and memory of each phase of the launch."""

import math
import os
from dataclasses import asdict, dataclass
from functools import cached_property
from typing import Any, Literal

from ds_dflash.drafter.model import count_parameters
from ds_dflash.kernels.precision import DTYPES
from ds_dflash.planning.memory import GIB, WholeTarget, layout_bytes
from ds_dflash.planning.throughput import Costs, DecodingPace, Split
from ds_dflash.terminal import plural
from ds_dflash.training.setup import Setup
from ds_dflash.training.stand_in import Corpus, StandIn

# Seconds. benchmarks/README.md says which measurement gave each.
_LAUNCH, _COMPILING_THE_ENGINE, _TIMING_THE_PROOF = 35, 19, 15
_FIRST_TURN, _LATER_TURN = (7.4, 23.5), (1.9, 4.3)
"""Of a target and of a drafter."""
_DISK_BYTES_PER_S, _TOKENS_PER_CORE_S, _USEFUL_CORES = 1.07e9, 225_000, 12
_CHECKPOINT_BYTES = 12
"""For each parameter."""

Basis = Literal["measured", "estimated", "done", "unknown", "left out"]


@dataclass(frozen=True)
class Decoder:
    """What writes the responses: ``copies`` engines on ``gpus`` in all."""

    pace: DecodingPace
    copies: int
    gpus: int


@dataclass(frozen=True)
class Forecast:
    """``basis`` is that of ``costs`` and ``decoder``. ``obstacle`` says why no rank can decode, if none can."""

    setup: Setup
    layout: Split
    steps: int
    costs: Costs
    decoder: Decoder | None
    obstacle: str | None
    basis: Basis
    gpus: int
    capacity: int | None

    def describe(self) -> dict[str, Any]:
        """The keys of ``plan --json`` on the whole job. The sums leave out what is unknown."""
        phases = [
            self._start_up(),
            self._responses(),
            self._preparing(),
            self._training(),
            self._export(),
            self._proof(),
        ]
        data, decoder = self.setup.data, self.decoder
        generation = {
            "tokens": round(
                sum(corpus.conversations * corpus.response_tokens for corpus in self._unanswered)
            ),
            "needs_server": self.obstacle,
            **(
                asdict(decoder.pace)
                if decoder
                else dict.fromkeys(DecodingPace.__dataclass_fields__)
            ),
        }
        sizes = {"conversations": data.stats.conversations, "tokens": data.stats.tokens}
        return {
            "basis": self.basis,
            "data": sizes
            | {
                "response_tokens": data.stats.supervised_tokens,
                "counted": not isinstance(data, StandIn),
            },
            "assumptions": list(data.basis) if isinstance(data, StandIn) else [],
            "generation": generation,
            "phases": phases,
            **{key: sum(phase[key] or 0 for phase in phases) for key in ("hours", "gpu_hours")},
        }

    @cached_property
    def _whole(self) -> WholeTarget:
        return WholeTarget.of(self.setup)

    @property
    def _unanswered(self) -> list[Corpus]:
        return self.setup.data.unanswered if isinstance(self.setup.data, StandIn) else []

    @property
    def _ranks(self) -> int:
        return self.layout.targets + self.layout.drafters

    @property
    def _served(self) -> bool:
        return bool(self.obstacle or self.setup.config.generate.endpoint)

    def _phase(
        self,
        name: str,
        basis: Basis,
        note: str,
        seconds: float | None = 0,
        size: float | None = None,
        gpus: int = 0,
    ) -> dict[str, Any]:
        hours = None if seconds is None else seconds / 3600
        gpu_hours = None if hours is None else hours * (gpus or self.gpus)
        gib = None if size is None else size / GIB
        return {
            "name": name,
            "hours": hours,
            "gpu_hours": gpu_hours,
            "gib": gib,
            "basis": basis,
            "note": note,
        }

    def _start_up(self) -> dict[str, Any]:
        config, layout = self.setup.config, self.layout
        loading = self._whole.loaded / _DISK_BYTES_PER_S
        seconds = _LAUNCH + loading / config.topology.target_stages
        compiles = config.compile.backend == "inductor"
        if self._unanswered and not self._served:
            seconds += loading + _COMPILING_THE_ENGINE * (compiles and self.gpus > 0)
        if compiles:
            later = (layout.targets or layout.drafters) - 1, layout.drafters - 1
            turns = [count * each for count, each in zip(later, _LATER_TURN, strict=True)]
            seconds += sum(_FIRST_TURN) + (
                sum(turns) if config.warmup.order == "ranks" else _LATER_TURN[1] * any(turns)
            )
        return self._phase(
            "start-up",
            "estimated",
            "loading" + " and compiling" * compiles + ", no download",
            seconds,
        )

    def _responses(self) -> dict[str, Any]:
        if not self._unanswered:
            return self._phase("responses", "done", "they exist")
        if (decoder := self.decoder) is None or (self._served and self.basis == "measured"):
            return self._phase(
                "responses", "unknown", "a server writes them; --gpu gives an estimate", None
            )
        pace = decoder.pace
        seconds = sum(
            pace.seconds(each.conversations / decoder.copies, each.responses.tolist())
            for each in self._unanswered
        )
        note = f"{pace.tokens_per_s * decoder.copies:,.0f} tokens/s, {pace.at_once * decoder.copies:,} at a time"
        if self._served:
            note += f", on a server with {decoder.gpus} such GPUs"
            return self._phase("responses", "estimated", note, seconds, gpus=decoder.gpus)
        note += f"; it can do with {self._whole.least / GIB:.1f} GiB"
        return self._phase("responses", self.basis, note, seconds, self._engine_bytes(pace.at_once))

    def _preparing(self) -> dict[str, Any]:
        if not isinstance(self.setup.data, StandIn):
            return self._phase("preparing", "done", "the rows are in the cache")
        cores = (
            min(len(os.sched_getaffinity(0)), _USEFUL_CORES)
            if self.basis == "measured"
            else _USEFUL_CORES
        )
        tokens = self.setup.data.stats.tokens
        note = f"{tokens:,} tokens on {cores} CPU cores"
        return self._phase("preparing", "estimated", note, tokens / (_TOKENS_PER_CORE_S * cores))

    def _training(self) -> dict[str, Any]:
        setup, layout, config = self.setup, self.layout, self.setup.config
        steps = self.steps
        stats = setup.data.stats
        seconds = steps * layout.rows_per_step / layout.rows_per_s
        periods = config.train.eval_every_steps, config.checkpoint.every_steps
        evaluations = (
            sum((steps - 1) // period for period in periods) - (steps - 1) // math.lcm(*periods) + 1
        )
        # A held-out row is drafted at every anchor, with no backward pass.
        batches = math.ceil(
            stats.train_supervised_tokens / stats.rows / config.data.anchors_per_row
        )
        held_out_row = (
            self.costs.target_row
            + batches * self.costs.drafter_row / config.train.draws_per_row / 3
        )
        seconds += evaluations * math.ceil(stats.eval_rows / layout.drafters) * held_out_row
        ranks = (
            f"{layout.targets} + {layout.drafters} ranks"
            if layout.targets
            else f"{layout.drafters} with both roles"
        )
        rate = layout.rows_per_s * config.data.row_tokens
        note = f"{rate:,.0f} tokens/s, {steps:,} steps, {ranks if self._ranks > 1 else 'one rank'}"
        return self._phase(
            "training",
            self.basis,
            note,
            seconds,
            layout_bytes(setup, layout.targets, layout.drafters),
        )

    def _export(self) -> dict[str, Any]:
        # The last checkpoint is written, and then it and the best one are read.
        size = 3 * _CHECKPOINT_BYTES * count_parameters(self.setup.shape)
        return self._phase(
            "export", "estimated", "the last checkpoint and the drafters", size / _DISK_BYTES_PER_S
        )

    def _proof(self) -> dict[str, Any]:
        setup, prompts = (
            self.setup,
            min(self.setup.config.proof_prompts, self.setup.data.stats.eval_conversations),
        )
        if not prompts or self.obstacle:
            return self._phase(
                "proof",
                "left out",
                self.obstacle if prompts and self.obstacle else "no prompts for it",
            )
        if self.decoder is None:
            return self._phase("proof", "unknown", "this device cannot hold the whole target", None)
        pace, whole = self.decoder.pace, self._whole
        compiles = setup.config.compile.backend == "inductor" and self.gpus > 0
        seconds = (
            whole.loaded / _DISK_BYTES_PER_S + _COMPILING_THE_ENGINE * compiles + _TIMING_THE_PROOF
        )
        seconds += 2 * pace.seconds(prompts, typical(setup).responses.tolist())
        size = self._engine_bytes(min(prompts, pace.at_once), count_parameters(setup.shape))
        return self._phase(
            "proof",
            "estimated",
            f"{plural(prompts, 'prompt')}, with the drafter and without",
            seconds,
            size,
        )

    def _engine_bytes(self, at_once: int, parameters: int = 0) -> float:
        """Its cache takes the memory that is free, up to a full context for each sequence."""
        whole, size = self._whole, DTYPES[self.setup.config.target_precision].itemsize
        wanted = (
            whole.weights
            + size * parameters
            + at_once * (whole.seat + whole.token * whole.context_tokens)
        )
        return min(wanted, self.capacity or math.inf)


def typical(setup: Setup) -> Corpus:
    """The conversations that decoding is timed on."""
    data, stats = setup.data, setup.data.stats
    if isinstance(data, StandIn):
        return (data.unanswered or data.corpora)[0]
    response = stats.supervised_tokens / stats.segments
    most = max(setup.config.generate.max_new_tokens, response)
    return Corpus(stats.segments, stats.tokens / stats.segments - response, response, most)
