"""From the speeds of training and decoding to the hours and memory of each phase of a job."""

import math
import os
from collections.abc import Sequence
from dataclasses import asdict, dataclass, fields
from typing import Any, Literal

from ds_dflash.config.schema import RunConfig
from ds_dflash.device import DTYPES
from ds_dflash.drafter.model import count_parameters
from ds_dflash.exports.advice import BATCH_SIZES
from ds_dflash.planning import fixed_costs
from ds_dflash.planning.better_buy import BetterBuy, better_buy
from ds_dflash.planning.corpus import Corpus
from ds_dflash.planning.data_stats import DataStats
from ds_dflash.planning.drafted_responses import DraftedResponses
from ds_dflash.planning.encoder_cost import ASSUMPTION
from ds_dflash.planning.memory import GIB, DecodingMemory
from ds_dflash.planning.throughput import Costs, DecodingSpeed, Split
from ds_dflash.terminal import plural
from ds_dflash.training.resolved import ResolvedConfig

# benchmarks/README.md says which measurement gave this.
_PROOF_TIMING_S = 15
# The proof decodes its prompts without the drafter and with each draft setting that it tries.
_PROOF_PASSES_GREEDY = 5
_PROOF_PASSES_SAMPLED = 7
_PROOF_S_PER_BATCH_SIZE = 7 * 0.5
"""It times plain decoding and about six settings."""
_SERVER_NOTE = "a server writes them; --gpu gives an estimate"

Basis = Literal["measured", "estimated", "done", "unknown", "left out"]
"""Where a figure comes from."""
Phase = dict[str, Any]
"""One item of ``phases`` in ``plan --json``."""


@dataclass(frozen=True)
class Engines:
    """What writes the responses: ``count`` engines, on ``gpus`` GPUs in all."""

    speed: DecodingSpeed
    proof_speed: DecodingSpeed | None
    """The proof's cache is never in FP8. None if that was not timed."""
    count: int
    gpus: int
    prompt_speed: DecodingSpeed | None = None
    """On the tries for ``data.synthetic_prompts``, if any are to be made."""


@dataclass(frozen=True)
class Speeds:
    """How fast the job trains and decodes, as measured or estimated."""

    basis: Basis
    training: Costs
    engines: Engines | None
    """None if decoding was not timed."""
    gpus: int
    """The GPUs that the job holds. It is 0 on CPUs."""
    image: float = 0
    """The vision encoder's seconds for one image. ``training`` includes them."""


@dataclass(frozen=True)
class PhaseCosts:
    """Works out each phase's time and memory for one split of the ranks."""

    config: RunConfig
    resolved: ResolvedConfig
    stats: DataStats
    speeds: Speeds
    split: Split
    stages: int
    steps: int
    training_bytes: int
    """The memory that training takes on the fullest GPU."""
    decoding_memory: DecodingMemory
    proof_memory: DecodingMemory
    """The same without an FP8 cache, which the proof never has."""
    obstacle: str | None
    """Why no rank can write responses, if none can."""
    proof_obstacle: str | None
    capacity: int | None
    """A GPU's memory in bytes, if it is known."""
    drafted: DraftedResponses | None

    def describe(self) -> dict[str, Any]:
        """The keys of ``plan --json`` on the whole job. The sums leave out what is unknown."""
        phases = [self._start_up()]
        if self.config.data.synthetic_prompts:
            phases.append(self._prompts())
        phases.append(self._responses())
        if self.drafted and self.drafted.epochs:
            phases.append(self._first_drafter(self.drafted))
        phases += [self._preparing(), self._training(), self._export(), self._proof()]
        stats = self.stats
        speed = dict.fromkeys(field.name for field in fields(DecodingSpeed))
        if self.speeds.engines:
            speed = asdict(self.speeds.engines.speed)
        to_write = sum(corpus.conversations * corpus.response_tokens for corpus in stats.unanswered)
        return {
            "basis": self.speeds.basis,
            "data": {
                "conversations": stats.conversations,
                "tokens": stats.tokens,
                "response_tokens": stats.response_tokens,
                "counted": stats.counted,
            },
            "images": self._describe_images(),
            "assumptions": [*stats.assumptions, *self._image_assumptions()],
            "generation": {
                "prompts": stats.unwritten,
                "tokens": round(to_write),
                "needs_server": self.obstacle,
                "drafter": self._describe_drafter(),
                **speed,
            },
            "better_buy": self._better_buy(),
            "phases": phases,
            "hours": sum(phase["hours"] or 0 for phase in phases),
            "gpu_hours": sum(phase["gpu_hours"] or 0 for phase in phases),
        }

    def _describe_images(self) -> dict[str, Any] | None:
        images = self.stats.images
        if images is None:
            return None
        return {"count": images.count, "tokens": images.mean_tokens, "seconds": self.speeds.image}

    def _image_assumptions(self) -> list[str]:
        images = self.stats.images
        if images is None:
            return []
        counted = (
            f"An image has {images.mean_tokens:,.0f} tokens on average, and takes the vision "
            f"encoder {self.speeds.image * 1000:,.0f} ms for its response, in each epoch, and in "
            "each pass of the proof."
        )
        return [counted, ASSUMPTION] if self.speeds.basis == "estimated" else [counted]

    def _encoding_seconds(self, corpora: Sequence[Corpus], engines: Engines) -> float:
        """What the images add to the responses. No drafter shortens that."""
        images = sum(corpus.conversations * corpus.images for corpus in corpora)
        return images * self.speeds.image / engines.count

    @property
    def _uses_server(self) -> bool:
        return bool(self.obstacle or self.config.generate.endpoint)

    @property
    def _engine_start_seconds(self) -> float:
        on_gpu = self.speeds.gpus > 0
        return fixed_costs.engine_start_seconds(self.config, self.decoding_memory, on_gpu)

    def _phase(
        self,
        name: str,
        basis: Basis,
        note: str,
        seconds: float | None = 0,
        size: float | None = None,
        gpus: int = 0,
    ) -> Phase:
        """Describe a phase.

        ``size`` is the memory on one GPU, in bytes. ``gpus`` defaults to those of the job.
        """
        hours = None if seconds is None else seconds / 3600
        return {
            "name": name,
            "hours": hours,
            "gpu_hours": None if hours is None else hours * (gpus or self.speeds.gpus),
            "gib": None if size is None else size / GIB,
            "basis": basis,
            "note": note,
        }

    def _start_up(self) -> Phase:
        seconds = fixed_costs.LAUNCH_S
        seconds += fixed_costs.load_seconds(self.decoding_memory) / self.stages
        if self.stats.unanswered and not self._uses_server:
            on_gpu = self.speeds.gpus > 0
            drafts = self.config.generate.given_drafter is not None
            memory = self.decoding_memory
            seconds += fixed_costs.engine_start_seconds(self.config, memory, on_gpu, drafts)
        compiling = fixed_costs.warmup_seconds(self.config, self.split)
        work = "loading and compiling" if compiling else "loading"
        return self._phase("start-up", "estimated", f"{work}, no download", seconds + compiling)

    @property
    def _engines(self) -> Engines | None:
        """None if their speed is not known. A server's cannot be told from this device's."""
        if self._uses_server and self.speeds.basis == "measured":
            return None
        return self.speeds.engines

    def _prompts(self) -> Phase:
        tries = self.stats.tries
        if tries is None:
            return self._phase("prompts", "done", "they exist")
        engines = self._engines
        if engines is None or engines.prompt_speed is None:
            return self._phase("prompts", "unknown", _SERVER_NOTE, None)
        speed = engines.prompt_speed
        seconds = _writing_seconds(speed, tries, engines.count)
        note = (
            f"{self.stats.unwritten:,} from about {tries.conversations:,} tries "
            f"of {tries.response_tokens:,.0f} tokens"
        )
        if self._uses_server:
            return self._phase("prompts", "estimated", note, seconds, gpus=engines.gpus)
        # The responses get an engine of their own.
        seconds += fixed_costs.load_seconds(self.decoding_memory)
        size = self._engine_bytes(self.decoding_memory, speed.at_once)
        return self._phase("prompts", self.speeds.basis, note, seconds, size)

    def _plain_response_seconds(self, engines: Engines) -> float:
        corpora = self.stats.unanswered
        return sum(_writing_seconds(engines.speed, corpus, engines.count) for corpus in corpora)

    def _responses(self) -> Phase:
        if not self.stats.unanswered:
            return self._phase("responses", "done", "they exist")
        engines = self._engines
        if engines is None:
            return self._phase("responses", "unknown", _SERVER_NOTE, None)
        speed = engines.speed
        seconds = self._plain_response_seconds(engines)
        encoding = self._encoding_seconds(self.stats.unanswered, engines)
        note = (
            f"{speed.tokens_per_s * engines.count:,.0f} tokens/s, "
            f"{speed.at_once * engines.count:,} at a time"
        )
        if self._uses_server:
            note += f", on a server with {engines.gpus} such GPUs"
            return self._phase(
                "responses", "estimated", note, seconds + encoding, gpus=engines.gpus
            )
        basis = self.speeds.basis
        drafted = self.drafted
        if drafted and drafted.relative_time:
            seconds *= drafted.relative_time
            if drafted.accepted_length:
                note += f", and {1 / drafted.relative_time:.2f} times as fast with the drafter"
                basis = "estimated"
        note += f"; it can do with {self.decoding_memory.minimum / GIB:.1f} GiB"
        size = self._engine_bytes(self.decoding_memory, speed.at_once)
        return self._phase("responses", basis, note, seconds + encoding, size)

    def _first_drafter(self, drafted: DraftedResponses) -> Phase:
        assert drafted.epochs and drafted.first_prompts
        seconds = drafted.training_seconds
        if seconds is None:
            # There is no model of this device, but the run's own training has been timed on it.
            corpus = Corpus.joined(self.stats.unanswered)
            tokens = drafted.first_prompts * (corpus.prompt_tokens + corpus.response_tokens)
            rows = drafted.epochs * tokens / self.resolved.row_tokens
            on_gpu = self.speeds.gpus > 0
            seconds = rows / self.split.rows_per_s + fixed_costs.preparing_seconds(tokens)
            seconds += fixed_costs.first_drafter_seconds(
                self.config, self.decoding_memory, self.resolved.shape, self.split, on_gpu
            )
        note = f"{plural(drafted.epochs, 'epoch')} on the first {drafted.first_prompts:,} prompts"
        return self._phase("first drafter", "estimated", note, seconds, self.training_bytes)

    def _describe_drafter(self) -> dict[str, Any] | None:
        drafted = self.drafted
        if drafted is None:
            return None
        saved_hours = None
        if drafted.relative_time and self._engines:
            gain = (1 - drafted.relative_time) * self._plain_response_seconds(self._engines)
            saved_hours = (gain - (drafted.training_seconds or 0)) / 3600
        return {
            "first_prompts": drafted.first_prompts,
            "epochs": drafted.epochs,
            "accepted_length": drafted.accepted_length,
            "saved_hours": saved_hours,
        }

    def _preparing(self) -> Phase:
        if self.stats.counted:
            return self._phase("preparing", "done", "the rows are in the cache")
        cores = fixed_costs.USEFUL_CORES
        if self.speeds.basis == "measured":
            cores = min(len(os.sched_getaffinity(0)), cores)
        tokens = self.stats.tokens
        note = f"{tokens:,} tokens on {cores} CPU cores"
        seconds = fixed_costs.preparing_seconds(tokens, cores)
        return self._phase("preparing", "estimated", note, seconds)

    def _better_buy(self) -> BetterBuy | None:
        """None if it is not known how fast the target writes."""
        engines = self._engines
        if engines is None:
            return None
        stats = self.stats
        # Responses that exist count too, as further ones would have to be written.
        writing = sum(
            _writing_seconds(engines.speed, each, engines.count) for each in stats.corpora
        )
        if self.drafted and self.drafted.relative_time:
            writing *= self.drafted.relative_time
        writing += self._encoding_seconds(stats.corpora, engines)
        if stats.tries and engines.prompt_speed:
            writing += _writing_seconds(engines.prompt_speed, stats.tries, engines.count)
        data_seconds = writing + fixed_costs.preparing_seconds(stats.tokens)
        training_seconds = self._trained_rows / self.split.rows_per_s
        epochs = self._trained_rows / stats.rows
        return better_buy(epochs, data_seconds / 3600, training_seconds / 3600)

    @property
    def _trained_rows(self) -> int:
        return self.steps * self.split.rows_per_step

    def _training(self) -> Phase:
        split = self.split
        seconds = self._trained_rows / split.rows_per_s + self._evaluation_seconds()
        if split.targets:
            ranks = f"{split.targets} + {split.drafters} ranks"
        elif split.drafters > 1:
            ranks = f"{split.drafters} with both roles"
        else:
            ranks = "one rank"
        tokens_per_s = split.rows_per_s * self.resolved.row_tokens
        note = f"{tokens_per_s:,.0f} tokens/s, {self.steps:,} steps, {ranks}"
        return self._phase("training", self.speeds.basis, note, seconds, self.training_bytes)

    def _evaluation_seconds(self) -> float:
        config = self.resolved
        stats = self.stats
        costs = self.speeds.training
        # The last step is evaluated, and so is each earlier multiple of either period.
        periods = (config.train.eval_every_steps, config.checkpoint.every_steps)
        earlier = self.steps - 1
        multiples = sum(earlier // period for period in periods) - earlier // math.lcm(*periods)
        # A held-out row is drafted at every response token. The forward pass is a third of a batch.
        batches = math.ceil(stats.train_response_tokens / stats.rows / config.anchors_per_row)
        row = costs.target_row + batches * costs.drafter_row / config.train.draws_per_row / 3
        return (multiples + 1) * math.ceil(stats.eval_rows / self.split.drafters) * row

    def _export(self) -> Phase:
        seconds = fixed_costs.export_seconds(self.resolved.shape)
        return self._phase("export", "estimated", "the last checkpoint and the drafters", seconds)

    def _proof(self) -> Phase:
        prompts = min(self.config.proof_prompts, self.stats.eval_requests)
        if not prompts:
            return self._phase("proof", "left out", "no prompts for it")
        if self.proof_obstacle:
            return self._phase("proof", "left out", self.proof_obstacle)
        if self.speeds.engines is None or self.speeds.engines.proof_speed is None:
            return self._phase("proof", "unknown", "this device cannot hold the whole target", None)
        speed = self.speeds.engines.proof_speed
        seconds = self._engine_start_seconds + _PROOF_TIMING_S
        batch_sizes = self.config.proof.batch_sizes or (BATCH_SIZES if self.speeds.gpus else [1])
        seconds += len(batch_sizes) * _PROOF_S_PER_BATCH_SIZE
        is_sampled = self.resolved.sampling.temperature > 0
        passes = _PROOF_PASSES_SAMPLED if is_sampled else _PROOF_PASSES_GREEDY
        corpus = self.stats.decoded
        lengths = corpus.response_lengths / corpus.turns
        seconds += passes * speed.seconds(prompts, lengths.tolist())
        seconds += passes * prompts * corpus.images * self.speeds.image
        size = self._engine_bytes(
            self.proof_memory, min(prompts, speed.at_once), count_parameters(self.resolved.shape)
        )
        note = f"{plural(prompts, 'request')}, without the drafter and with each draft length"
        return self._phase("proof", "estimated", note, seconds, size)

    def _engine_bytes(
        self, memory: DecodingMemory, batch: int, drafter_parameters: int = 0
    ) -> float:
        """The KV cache takes the memory that is free, up to a full context for each sequence."""
        drafter = drafter_parameters * DTYPES[self.resolved.target_precision].itemsize
        wanted = memory.weights + drafter + memory.largest_cache(batch, self.speeds.gpus > 0)
        return min(wanted, self.capacity or math.inf)


def _writing_seconds(speed: DecodingSpeed, corpus: Corpus, engines: int) -> float:
    return corpus.writing_seconds(speed, corpus.conversations / engines)
