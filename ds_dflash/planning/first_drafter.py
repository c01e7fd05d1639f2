"""Whether ``generate.drafter: auto`` saves time.

A launch may answer a *first share* of the prompts, train a *first drafter* on those responses, and
write the rest with it. It decides in two looks. ``first_share`` comes before any response exists,
and may be hopeful, since a share that leads to nothing costs only a batch that drains.
``first_training`` knows the share's lengths and speed, and is careful.
"""

import math
from dataclasses import dataclass, replace
from functools import cached_property
from statistics import fmean

from ds_dflash.config.arguments import LINK_GB_PER_S
from ds_dflash.config.schema import RunConfig
from ds_dflash.distributed.topology import split_ranks
from ds_dflash.generation.engine_settings import context_tokens
from ds_dflash.planning import fixed_costs
from ds_dflash.planning.acceptance import length_after_training
from ds_dflash.planning.corpus import Corpus
from ds_dflash.planning.cost_model import TargetCost, estimate_costs, estimate_passes
from ds_dflash.planning.data_stats import DataStats, expected_stats
from ds_dflash.planning.drafting_cost import DraftingCost
from ds_dflash.planning.encoder_cost import EncoderCost
from ds_dflash.planning.gpus import Gpu
from ds_dflash.planning.image_stats import ImageStats
from ds_dflash.planning.memory import GIB, DecodingMemory, fits
from ds_dflash.planning.pass_costs import TargetRowCost
from ds_dflash.planning.throughput import Costs, Split, predict
from ds_dflash.planning.traffic import link_traffic
from ds_dflash.target.model import Target
from ds_dflash.training.defaults import tuned_rows_per_step
from ds_dflash.training.resolved import Resolver

_EPOCHS = (1, 2, 3, 4, 6)
_EPOCHS_WITHOUT_A_MODEL = 3
"""For ``generate.first_prompts`` on a device whose speed is not known."""
_SHARES = (1 / 256, 1 / 128, 1 / 64, 1 / 32, 1 / 16, 1 / 8, 1 / 5, 1 / 3)
_MIN_PROMPTS = 64
"""Fewer would say too little about the others' lengths, and leave next to none to hold out."""
_LENGTH_FACTORS = (1 / 3, 1, 3, 9)
"""Responses are taken as equally likely to be so many times as long as was assumed."""
_SIMULATED_ROWS = 512
"""A rough cost of long conversations is enough here."""
_MARGIN = 1.25
"""The first drafter has to gain this many times what it costs, as both are estimates."""


@dataclass(frozen=True)
class Share:
    """The prompts that have been answered so far. Tokens are sums over all of them."""

    prompts: int
    prompt_tokens: float
    response_tokens: float
    tokens_per_s: float | None = None
    """Of all ranks together, from the first request to the last response. None if not timed."""
    turns: float = 1.0
    """The mean number of responses in a conversation."""
    images: float = 0
    """The mean number of images in a conversation."""
    image_stats: ImageStats | None = None


@dataclass(frozen=True)
class FirstTraining:
    """The best training on a share. The estimates are None on a device that is not known."""

    should_train: bool
    epochs: int
    accepted_length: float | None = None
    seconds: float | None = None
    """What it adds to the job, with loading and compiling."""
    saved_seconds: float | None = None
    """What the rest of the responses gain, less ``seconds``. It may be negative."""
    rows: int | None = None
    """The rows that ``seconds`` pays for, over all epochs."""


def first_share(
    config: RunConfig, target: Target, stats: DataStats, gpu: Gpu | None, ranks: int
) -> int | None:
    """How many prompts to answer before asking ``first_training``. None if that cannot pay.

    ``stats`` are estimates, and ``gpu`` is None for a CPU or a GPU that ``gpu_of_device`` does not
    know. ``generate.first_prompts`` is returned on any device, if it leaves prompts to answer.
    """
    generate = config.generate
    if generate.drafter != "auto" or generate.endpoint or not stats.unanswered:
        return None
    corpus = Corpus.joined(stats.unanswered)
    total = corpus.conversations
    if generate.first_prompts:
        return generate.first_prompts if generate.first_prompts < total else None
    sizes = _share_sizes(total)
    if gpu is None or not sizes:
        return None
    encoder = EncoderCost.of(target, stats.images, config.target_precision)
    jobs = []
    for factor in _LENGTH_FACTORS:
        length = min(max(factor * corpus.response_tokens, 1), corpus.max_response_tokens)
        assumed = replace(corpus, response_tokens=length)
        jobs.append(_Job(config, target, assumed, encoder, gpu, ranks))
    # In seconds, the longest responses would decide alone, and their share is too small for others.
    expected = {size: fmean(job.relative_saving(size) for job in jobs) for size in sizes}
    best = max(sizes, key=expected.__getitem__)
    return best if expected[best] > 0 else None


def first_training(
    config: RunConfig, target: Target, share: Share, prompts_left: int, gpu: Gpu | None, ranks: int
) -> FirstTraining:
    """Whether to train on the ``share`` now, for how long, and what that is expected to save.

    With ``generate.first_prompts`` the answer is yes, whatever it saves.
    """
    if not (prompts_left and share.prompts and share.response_tokens):
        return FirstTraining(False, 0)
    is_demanded = config.generate.first_prompts is not None
    if gpu is None:
        return FirstTraining(is_demanded, _EPOCHS_WITHOUT_A_MODEL)
    prompt = share.prompt_tokens / share.prompts
    response = share.response_tokens / share.prompts
    room = context_tokens(config, target) - prompt
    longest = max(min(share.turns * config.generate.max_new_tokens, room), response)
    corpus = Corpus(share.prompts + prompts_left, prompt, response, longest, share.turns)
    encoder = EncoderCost.of(target, share.image_stats, config.target_precision)
    job = _Job(config, target, replace(corpus, images=share.images), encoder, gpu, ranks)
    # An engine that beats the model leaves less to gain. One that is slower may be waiting for the
    # host, which a drafter does not help, so that promises no more.
    scale = 1.0
    if share.tokens_per_s:
        measured = share.response_tokens / share.tokens_per_s
        scale = min(measured / job.plain_seconds(share.prompts), 1)
    training = job.best_training(share.prompts, scale)
    return replace(training, should_train=training.should_train or is_demanded)


def _share_sizes(prompts: int) -> list[int]:
    """The shares of so many ``prompts`` that are worth comparing, ascending."""
    sizes = {max(round(share * prompts), _MIN_PROMPTS) for share in _SHARES}
    return sorted(size for size in sizes if size <= round(max(_SHARES) * prompts))


class _Job:
    """The writing of a ``corpus``, with a first drafter and without one."""

    def __init__(
        self,
        config: RunConfig,
        target: Target,
        corpus: Corpus,
        encoder: EncoderCost,
        gpu: Gpu,
        ranks: int,
    ) -> None:
        config = config.for_device(gpu.has_fp8)
        self._config = config
        self._target = target
        self._corpus = corpus
        self._encoder = encoder
        self._gpu = gpu
        # Ranks that share a GPU are no faster than one.
        self._ranks = 1 if config.topology.share_gpu else ranks
        resolver = Resolver(config, target)
        data = resolver.data
        self._stats = expected_stats(data.section, [corpus], rule=data.window_rule)
        self._resolved = resolver.resolve(
            self._stats.rows, drafters=1, auto_window=self._stats.auto_window
        )
        self._traffic = link_traffic(self._resolved, LINK_GB_PER_S)
        self._plain = TargetCost(config, target, gpu)
        self._drafting = DraftingCost(config, target, self._resolved.shape, gpu)

    def plain_seconds(self, prompts: int) -> float:
        return self._plain.writing_seconds(self._corpus, prompts / self._ranks)

    def relative_saving(self, prompts: int) -> float:
        """The part of the writing's time that is saved, with a second look after ``prompts``."""
        total = self._corpus.conversations
        in_one_go = self.plain_seconds(total)
        in_two = self.plain_seconds(prompts) + self.plain_seconds(total - prompts)
        # The share's last batch drains.
        saved = min(in_one_go - in_two, 0)
        training = self.best_training(prompts)
        if training.should_train and training.saved_seconds:
            saved += training.saved_seconds
        return saved / in_one_go

    def best_training(self, prompts: int, scale: float = 1.0) -> FirstTraining:
        """On the first so many ``prompts``. Decoding takes ``scale`` times the model's seconds."""
        corpus = self._corpus
        left = corpus.conversations - prompts
        plain = self.plain_seconds(left)
        rows = self._stats.rows * prompts / corpus.conversations
        split = self._split(math.ceil(rows))
        all_tokens = prompts * (corpus.prompt_tokens + corpus.response_tokens)
        fixed = self._fixed_seconds + fixed_costs.preparing_seconds(all_tokens)
        has_room = fits(self._drafting.memory.minimum, int(self._gpu.gib * GIB))
        width = self._resolved.shape.hidden_size
        temperature = self._resolved.sampling.temperature
        tokens = prompts * corpus.response_tokens
        options = []
        for epochs in _EPOCHS:
            length = length_after_training(tokens, epochs, width, temperature)
            speed = self._drafting.decoding_speed(corpus, math.ceil(left / self._ranks), length)
            gain = scale * (plain - corpus.writing_seconds(speed, left / self._ranks))
            cost = fixed + epochs * rows / split.rows_per_s
            pays = has_room and gain > _MARGIN * cost
            trained_rows = math.ceil(epochs * rows)
            options.append(FirstTraining(pays, epochs, length, cost, gain - cost, trained_rows))
        return max(options, key=lambda each: (each.should_train, each.saved_seconds))

    @cached_property
    def _roles(self) -> tuple[int, int]:
        """The numbers of targets and drafters."""
        return split_ranks(self._config.topology, self._ranks) if self._ranks > 1 else (0, 1)

    @cached_property
    def _stages(self) -> int:
        return self._config.topology.target_stages if self._roles[0] else 1

    @cached_property
    def _costs(self) -> Costs:
        resolved = self._resolved
        mix = self._stats.mix
        layouts = self._stats.sample_layouts
        costs = estimate_costs(resolved, self._plain, layouts, self._stages, self._gpu)
        # A first drafter draws anchors once on each row.
        costs = replace(costs, drafter_row=costs.drafter_row / resolved.train.draws_per_row)
        row = costs.target_row
        if mix.chains:
            passes = estimate_passes(resolved, self._plain, mix.longest, self._stages)
            chains = TargetRowCost(mix.resampled(_SIMULATED_ROWS), row, passes)
            targets, drafters = self._roles
            row = chains.split() if targets else chains.colocated(drafters, drafters)
        row += self._stats.images_per_row(resolved.row_tokens) * self._encoder.seconds(self._gpu)
        return replace(costs, target_row=row)

    def _split(self, rows: int) -> Split:
        """The launch's split, with the tuned recipe's batch for data of so many ``rows``."""
        targets, drafters = self._roles
        batch = max(round(tuned_rows_per_step(rows, self._resolved.row_tokens)), 1)
        return predict(self._costs, targets, drafters, self._stages, batch, self._traffic)

    @cached_property
    def _fixed_seconds(self) -> float:
        memory = DecodingMemory.of(self._config, self._target)
        split = self._split(self._stats.rows)
        return fixed_costs.first_drafter_seconds(self._config, memory, self._resolved.shape, split)
