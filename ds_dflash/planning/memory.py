"""The GPU memory that training and decoding need, by arithmetic. All sizes are in bytes."""

import math
from bisect import bisect_left
from dataclasses import dataclass, replace

import torch

from ds_dflash.config.arguments import check_positive
from ds_dflash.config.schema import RunConfig
from ds_dflash.decoding.cache_sizing import MIN_SEQUENCE_TOKENS
from ds_dflash.device import DTYPES, pick_device
from ds_dflash.distributed.routing import last_stage_ring
from ds_dflash.drafter.model import blank_drafter, count_parameters
from ds_dflash.drafter.shape import DrafterShape
from ds_dflash.drafter.slots import chunk_slots
from ds_dflash.drafter.variants import variant_class
from ds_dflash.errors import UserError
from ds_dflash.generation.engine_settings import context_tokens
from ds_dflash.planning.row_mix import RowMix
from ds_dflash.target.architecture import RECURRENT_LAYER
from ds_dflash.target.image_rules import ImageRules
from ds_dflash.target.model import Target
from ds_dflash.target.past_facts import past_bytes
from ds_dflash.training.payload import new_payload
from ds_dflash.training.resolved import ResolvedConfig

GIB = 2**30
_USABLE_SHARE = 0.92
"""CUDA and NCCL take their share of a GPU, and the allocator wastes some."""
_USUAL_ROWS_PER_PASS = 4 / 3
"""At the default sizes, a chain's rows overlap by a quarter."""
_MIN_KEPT_PASSES = 2
"""A row of a long reply has tokens of two passes."""
_RECURRENT_STATE_SIZES = ("linear_num_value_heads", "linear_key_head_dim", "linear_value_head_dim")
"""The keys of a transformers config whose product is the size of one layer's recurrent state."""


def gpu_capacity(gib: float | None = None) -> int | None:
    """The memory of one GPU: as given, else that of this machine's. None if it has no GPU."""
    if gib is not None:
        check_positive("--gpu-gib", gib)
        return int(gib * GIB)
    if pick_device().type == "cuda":
        return torch.cuda.get_device_properties(0).total_memory
    return None


def fits(size: int, capacity: int) -> bool:
    return size <= capacity * _USABLE_SHARE


def payload_bytes(config: ResolvedConfig) -> int:
    """The size of what the target hands to the drafter for one row."""
    payload = new_payload(config, torch.device("meta"))
    return sum(tensor.nbytes for tensor in payload.tensors())


class TrainingMemory:
    """What each role needs on one GPU, for any split of the ranks.

    A split is given as its numbers of ``targets`` and ``drafters``, and the ``stages`` of a
    pipeline. Without targets, each drafter has both roles. ``encoder`` is the bytes that the vision
    encoder takes, if the data has images.
    """

    def __init__(
        self, config: ResolvedConfig, target: Target, mix: RowMix, encoder: int = 0
    ) -> None:
        self._encoder = encoder
        self._config = config
        self._target = target
        self._facts = target.facts
        self._mix = mix
        shape = config.shape
        drafter = blank_drafter(shape)
        self._parameters = sum(weight.numel() for weight in drafter.parameters())
        self._head_cost = drafter.variant.head_cost()
        self._features = len(shape.target_layer_ids) * config.row_tokens * shape.hidden_size
        """The number of values in one row's tapped hidden states."""

    def with_longest(self, tokens: int) -> "TrainingMemory":
        """The same, if the longest conversation had so many tokens."""
        longest = tokens if tokens > self._config.row_tokens else 0
        kept_passes = max(self._mix.kept_passes, _MIN_KEPT_PASSES)
        tasks_per_token = _USUAL_ROWS_PER_PASS / self._config.row_tokens
        if self._mix.longest:
            tasks_per_token = self._mix.chain_tasks / self._mix.longest
        chain_tasks = math.ceil(longest * tasks_per_token)
        mix = replace(self._mix, longest=longest, kept_passes=kept_passes, chain_tasks=chain_tasks)
        return TrainingMemory(self._config, self._target, mix, self._encoder)

    def drafter(self, drafters: int) -> int:
        """One of ``drafters`` drafter ranks, with its receive buffers."""
        return self._drafter(drafters, self._config.rows_ahead)

    def stages(self, stages: int, pipelines: int = 1) -> list[int]:
        """Each of the target's ``stages``, with its send buffers."""
        config = self._config
        sizes = [self._stage(layers, config.rows_ahead) for layers in config.stage_layers(stages)]
        ring = last_stage_ring(config.rows_ahead, pipelines, self._mix.chain_tasks)
        per_buffer = payload_bytes(config)
        if stages > 1:
            stream = config.row_tokens * self._facts.hidden_size
            per_buffer += stream * DTYPES[config.target_precision].itemsize
        sizes[-1] += (ring - config.rows_ahead) * per_buffer
        return sizes

    def colocated(self, ranks: int) -> int:
        """Both roles on one of ``ranks``. They share one buffer, and transfer nothing."""
        return self._drafter(ranks, 0) + self._stage(range(self._config.target_layers), 0)

    def target_gpu(self, targets: int, drafters: int, stages: int) -> int:
        """The most on any rank of a split that runs the target."""
        return max(self.stages(stages, targets // stages)) if targets else self.colocated(drafters)

    def fullest_gpu(self, targets: int, drafters: int, stages: int) -> int:
        """The most on any rank of a split."""
        target = self.target_gpu(targets, drafters, stages)
        return max(target, self.drafter(drafters)) if targets else target

    def longest_fitting(
        self, capacity: int, targets: int, drafters: int, stages: int, limit: int
    ) -> int:
        """The longest conversation that a split's target holds: whole rows, or else ``limit``.

        It is 0 if the target does not fit whatever the data.
        """
        lengths = [*range(self._config.row_tokens, limit, self._config.row_tokens), limit]

        def overflows(tokens: int) -> bool:
            size = self.with_longest(tokens).target_gpu(targets, drafters, stages)
            return not fits(size, capacity)

        count = bisect_left(lengths, True, key=overflows)
        return lengths[count - 1] if count else 0

    def length_remedy(self, capacity: int, targets: int, drafters: int, stages: int) -> str:
        """A sentence to append, if shorter conversations would make a split's target fit."""
        longest = self._mix.longest
        if not longest or fits(self.target_gpu(targets, drafters, stages), capacity):
            return ""
        limit = max(longest - 1, self._config.row_tokens)
        tokens = self.longest_fitting(capacity, targets, drafters, stages, limit)
        if not tokens:
            return ""
        return (
            f" Or set data.context_tokens={tokens}, the most that fits, to cut conversations "
            f"there: the target keeps the past of the longest, which has {longest:,} tokens."
        )

    def stages_needed(self, capacity: int, targets: int, drafters: int, stages: int) -> int:
        """The fewest stages in which the target alone fits GPUs of ``capacity``.

        That is the split's own if they do. With more, the ranks may form any number of pipelines.
        """
        pipelines = targets // stages
        for count in range(stages, max(stages, self._config.target_layers) + 1):
            if fits(max(self.stages(count, pipelines)), capacity):
                return count
            pipelines = (targets + drafters - 1) // (count + 1)
        raise UserError(
            f"The target does not fit GPUs of {capacity / GIB:.3g} GiB in any number of stages. "
            "Lower data.row_tokens, or set target.precision=fp8 or target.check_responses=false."
            + self.length_remedy(capacity, targets, drafters, stages)
        )

    def check_stages_fit(self, capacity: int, targets: int, drafters: int, stages: int) -> None:
        """Refuse a target that is too large for its ``stages``, and say how many it needs."""
        needed = self.stages_needed(capacity, targets, drafters, stages)
        if needed > stages:
            size = max(self.stages(stages, targets // stages))
            raise UserError(
                f"The target does not fit: a rank needs about {size / GIB:.3g} GiB, and a GPU has "
                f"{capacity / GIB:.3g}. Set topology.target_stages={needed} and launch at least "
                f"{needed + 1} ranks.{self.length_remedy(capacity, targets, drafters, stages)}"
            )

    def check_colocated_fits(self, capacity: int, ranks: int) -> None:
        size = self.colocated(ranks)
        if not fits(size, capacity):
            apart = "Set topology.colocate=false, or" if ranks > 1 else "Use two GPUs, or set"
            raise UserError(
                "The target and the drafter do not fit one GPU together: they need about "
                f"{size / GIB:.3g} GiB, and a GPU has {capacity / GIB:.3g}. "
                f"{apart} target.precision=fp8.{self.length_remedy(capacity, 0, ranks, 1)}"
            )

    def _drafter(self, drafters: int, buffers: int) -> int:
        config = self._config
        shape = config.shape
        itemsize = config.dtype.itemsize
        head = shape.vocab_size * shape.hidden_size
        weights_and_gradients = (2 * self._parameters + head) * itemsize
        if config.train.precision == "fp8":
            weights_and_gradients += 2 * (self._parameters + head)
        # ZeRO shards the fp32 masters, two moments and an fp32 gradient.
        optimizer = self._parameters * 16 // drafters
        slots = config.anchors_per_row * shape.block_size
        attention_size = shape.num_heads * shape.head_dim
        per_slot = 3 * shape.intermediate_size + 5 * shape.hidden_size + 3 * attention_size
        logits = min(slots, chunk_slots(shape.vocab_size)) * shape.vocab_size
        activations = shape.num_layers * slots * per_slot + logits + (buffers + 1) * self._features
        if variant_class(shape.variant).reads_blocks:
            embedding = head  # other variants leave it on the host
            scored_slots = config.anchors_per_row * shape.draft_tokens
            activations += embedding + scored_slots * self._head_cost.activations
        return weights_and_gradients + optimizer + activations * itemsize

    def _stage(self, layers: range, buffers: int) -> int:
        """Its weights, one layer's activations, its buffers, and what it keeps of a chain."""
        config = self._config
        facts = self._facts
        table = facts.vocab_size * facts.hidden_size
        values = config.row_tokens * (3 * facts.intermediate_size + 12 * facts.hidden_size)
        values += buffers * self._features
        if layers.start == 0:
            values += table  # the embedding
        is_last = layers.stop == config.target_layers
        # The target's predictions, for the loss or to check the data, need all its layers.
        if is_last and (config.loss.teacher_width or config.checks_responses):
            layers = range(layers.start, facts.num_layers)
            values += table  # the head
        values += sum(facts.layer_parameters[index] for index in layers)
        dtype = DTYPES[config.target_precision]
        size = values * dtype.itemsize
        if config.target_precision == "fp8":
            # The weights of linear layers take one byte, and not two.
            size -= sum(facts.layer_linear_parameters[index] for index in layers)
        if self._encoder:
            fed_layers = ImageRules.of(self._target.hf_config).fed_layers
            size += self._encoder if layers.start == 0 or layers.start < fed_layers else 0
        mix = self._mix
        if mix.longest:
            tokens = max(mix.longest, config.row_tokens)
            size += past_bytes(self._target.hf_config, layers, tokens, dtype, mix.branch_points)
        if mix.longest and is_last:
            size += mix.kept_passes * payload_bytes(config)
        return size


@dataclass(frozen=True)
class DecodingMemory:
    """What decoding with the whole target needs on one GPU."""

    loaded_weights: int
    """The weights as they are loaded, before any cast to FP8."""
    weights: int
    per_token: int
    """The KV cache of one token."""
    cache_itemsize: int
    per_sequence: int
    """The recurrent states of one sequence."""
    context_tokens: int
    """The tokens that the cache must hold at least."""
    max_context_tokens: int

    @classmethod
    def of(cls, config: RunConfig, target: Target, encoder: int = 0) -> "DecodingMemory":
        """``encoder`` is the bytes that the vision encoder takes, if prompts have images."""
        facts = target.facts
        text_config = target.hf_config.get_text_config()
        itemsize = DTYPES[config.target_precision].itemsize
        tables = 1 if getattr(text_config, "tie_word_embeddings", False) else 2
        parameters = sum(facts.layer_parameters) + tables * facts.vocab_size * facts.hidden_size
        weights = parameters * itemsize
        if config.target_precision == "fp8":
            weights -= sum(facts.layer_linear_parameters)
        recurrent_layers = facts.layer_types.count(RECURRENT_LAYER)
        attention_layers = facts.num_layers - recurrent_layers
        state = math.prod(getattr(text_config, key, 0) for key in _RECURRENT_STATE_SIZES)
        cache_itemsize = 1 if config.wants_fp8_cache else itemsize
        head_bytes = 2 * facts.head_dim * cache_itemsize
        return cls(
            loaded_weights=parameters * itemsize + encoder,
            weights=weights + encoder,
            per_token=attention_layers * facts.num_kv_heads * head_bytes,
            cache_itemsize=cache_itemsize,
            per_sequence=recurrent_layers * state * torch.float32.itemsize,
            context_tokens=min(context_tokens(config, target), MIN_SEQUENCE_TOKENS),
            max_context_tokens=context_tokens(config, target),
        )

    def with_drafter(self, shape: DrafterShape, itemsize: int) -> "DecodingMemory":
        """The same beside a drafter, whose keys are cached for the whole context."""
        per_token = 2 * shape.num_layers * shape.num_kv_heads * shape.head_dim * self.cache_itemsize
        if variant_class(shape.variant).reads_blocks:
            per_token += shape.hidden_size * itemsize  # the context itself, which is never in FP8
        weights = self.weights + count_parameters(shape) * itemsize
        return replace(self, weights=weights, per_token=self.per_token + per_token)

    @property
    def minimum(self) -> int:
        """Enough to load the target, and to decode one sequence."""
        cache = self.per_sequence + self.per_token * self.context_tokens
        return max(self.loaded_weights, self.weights + cache)

    def largest_cache(self, batch: int, on_gpu: bool) -> int:
        """What the cache takes for so many sequences, if that much memory is free."""
        tokens = batch * self.max_context_tokens
        if not on_gpu:
            tokens = max(self.max_context_tokens, batch * self.context_tokens)
        return batch * self.per_sequence + tokens * self.per_token

    def check_fits(self, capacity: int, copies: int) -> None:
        """Refuse to write responses if ``copies`` of the target overflow a GPU."""
        if fits(copies * self.minimum, capacity):
            return
        shared = f" for each of the {copies} ranks that share it" if copies > 1 else ""
        weights_fit = fits(copies * self.loaded_weights, capacity)
        shorter = ", or lower generate.context_tokens" if weights_fit else ""
        raise UserError(
            "The target is too large to write the responses here. With one context of "
            f"{self.context_tokens:,} tokens it needs about {self.minimum / GIB:.3g} GiB on one "
            f"GPU{shared}, and a GPU has {capacity / GIB:.3g}. Serve it on several GPUs and put "
            f"the server's OpenAI-compatible URL in generate.endpoint{shorter}."
        )


def why_not_decodable(config: RunConfig, target: Target, capacity: int | None) -> str | None:
    """Why no rank can write responses, or None if one can."""
    if capacity and not fits(DecodingMemory.of(config, target).minimum, capacity):
        return "the whole target does not fit one GPU"
    try:
        target.require_decodable()
    except UserError:
        return f"a {target.facts.model_type} model cannot be decoded here"
    return None


def why_no_proof(config: RunConfig, target: Target, capacity: int | None) -> str | None:
    """The same for the proof, whose cache is never in FP8."""
    return why_not_decodable(config.without_fp8_cache(), target, capacity)
