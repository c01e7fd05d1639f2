"""A roofline model: the seconds that the work takes on some GPU, from its FLOPs and bytes.

benchmarks/README.md says which measurement gave each constant.
"""

import math
from collections.abc import Sequence
from functools import partial
from statistics import fmean

import numpy as np
from numpy.typing import NDArray
from torch import nn

from ds_dflash.config.models import Precision
from ds_dflash.config.schema import RunConfig
from ds_dflash.decoding.cache_sizing import PREFILL_TOKENS, USUAL_TOKENS
from ds_dflash.decoding.engine import BATCH_SIZE, REFILL_ONE_IN, ROUNDS_AT_ONCE
from ds_dflash.device import DTYPES
from ds_dflash.drafter.layers import Projection
from ds_dflash.drafter.model import blank_drafter
from ds_dflash.kernels.paged import PAGE
from ds_dflash.planning.corpus import Corpus, RowLayout
from ds_dflash.planning.gpus import AttentionKernel, Gpu
from ds_dflash.planning.memory import GIB, DecodingMemory
from ds_dflash.planning.pass_costs import PassCost
from ds_dflash.planning.throughput import Costs, DecodingSpeed
from ds_dflash.target.architecture import RECURRENT_LAYER
from ds_dflash.target.model import Target
from ds_dflash.target.past_facts import layer_windows
from ds_dflash.training.resolved import ResolvedConfig

# The CPU's seconds to launch kernels. They set the pace for a small model.
_HOST_TARGET_LAYER_S = 0.6e-3
_HOST_FP8_EXPERTS_S = 1.75e-3
_HOST_DRAFTER_LAYER_S = 3.5e-3
_HOST_DRAFTER_BATCH_S = 25e-3
_HOST_OPTIMIZER_S = 30e-3
HOST_DECODED_TOKEN_S = 3.3e-6

DECODE_LAYER_OVERHEAD_S = 35e-6
_OPTIMIZER_BYTES = {"adamw": 112, "muon": 190}
"""Memory traffic for each parameter, with ZeRO's copies, casts and clipping."""
_FP8_TRAFFIC = 1.5
"""The casts multiply the memory traffic between the matrix products by this."""
_PASSES_OVER_LOGITS = 3
_DEPTHS = 16
"""A chain's pass is estimated at so many depths, and interpolated between them."""
_ENGINE_RESERVE = 3 * GIB
"""The GPU memory that is taken to go neither to weights nor to the cache while decoding."""


class TargetCost:
    """The seconds of the target's forward passes."""

    def __init__(self, config: RunConfig, target: Target, gpu: Gpu) -> None:
        self._generate = config.generate
        self._facts = target.facts
        self._gpu = gpu
        self._precision = config.target_precision
        self._itemsize = DTYPES[self._precision].itemsize
        self._memory = DecodingMemory.of(config, target)
        self._windows = layer_windows(target.hf_config)
        self._all_layers = range(target.facts.num_layers)

    def prefill(
        self,
        layers: range,
        tokens: float,
        positions: NDArray,
        tokens_with_logits: float,
        has_past: bool = False,
    ) -> float:
        """One pass of ``layers`` over so many packed ``tokens``.

        ``positions`` is a sample of the tokens' positions in their conversations, which set the
        cost of attention. ``has_past`` is for a pass of a conversation that is longer than a row.
        """
        facts = self._facts
        seconds = sum(self._layer_weights(index, tokens) for index in layers)
        seconds += self.head(tokens_with_logits)
        for index in layers:
            kind = facts.layer_types[index]
            if kind == RECURRENT_LAYER:
                # The state is in fp32, and a token takes eight FLOPs for each of its values.
                state = self._memory.per_sequence / 4 / facts.layer_types.count(kind)
                seconds += self._gpu.recurrence(tokens * 8 * state)
            else:
                keys = self._mean_keys(index, positions)
                flops = 4 * tokens * keys * facts.num_heads * facts.head_dim
                kernel = self._kernel_with_past(index) if has_past else "packed"
                seconds += self._gpu.attention(flops, self._precision, kernel)
        return max(seconds, self._host(layers))

    def decode_pass(self, batch: int, context: float, queries: int = 1) -> float:
        """So many ``queries`` for each of ``batch`` sequences of ``context`` tokens."""
        facts = self._facts
        kinds = facts.layer_types
        tokens = batch * queries
        seconds = sum(
            self._layer_weights(index, tokens) + DECODE_LAYER_OVERHEAD_S
            for index in self._all_layers
        )
        seconds += self.head(tokens)
        attending = [index for index in self._all_layers if kinds[index] != RECURRENT_LAYER]
        keys = fmean(min(context, self._windows[index] or context) for index in attending)
        # Each key is read once, however many queries its sequence has.
        reading = self._gpu.gather(batch * keys * self._memory.per_token)
        flops = 4 * tokens * keys * len(attending) * facts.num_heads * facts.head_dim
        seconds += max(reading, self._gpu.attention(flops, self._precision, "paged"))
        # A recurrent state is read and written. To verify a draft, it is read once before that.
        state_passes = 2 if queries == 1 else 3
        seconds += self._gpu.gather(batch * state_passes * self._memory.per_sequence)
        if not self._generate.cuda_graphs:
            seconds = max(seconds, self._host(self._all_layers))
        return seconds

    def decoding_speed(self, corpus: Corpus, max_batch: int) -> DecodingSpeed:
        """The decoding engine's speed on ``corpus``, while enough prompts fill its batch."""
        context = corpus.mean_context
        batch = self.batch_size(context, max_batch, self._memory)
        step = self.decode_pass(batch, context) + batch * HOST_DECODED_TOKEN_S
        step += self.refill(corpus, batch)
        lone_step = self.decode_pass(1, context) + HOST_DECODED_TOKEN_S
        return DecodingSpeed(batch / step, batch, lone_step)

    def writing_seconds(self, corpus: Corpus, conversations: float) -> float:
        """The time that one engine takes to answer so many of the corpus's conversations."""
        speed = self.decoding_speed(corpus, math.ceil(conversations))
        return corpus.writing_seconds(speed, conversations)

    def refill(self, corpus: Corpus, batch: int) -> float:
        """The prefill that keeps a ``batch`` full while each of its sequences gains a token."""
        # New prompts are prefilled in groups, as earlier responses end. The engine looks for ended
        # ones once in ``ROUNDS_AT_ONCE`` steps, and waits until one in ``REFILL_ONE_IN`` of the
        # batch is free.
        endings_per_step = batch * corpus.turns / corpus.response_tokens
        group = max(endings_per_step * ROUNDS_AT_ONCE["cuda"].plain, batch // REFILL_ONE_IN, 1)
        # Token ids may be supervised from the first, but a prefill has at least one.
        prompt = max(corpus.prompt_tokens / corpus.turns, 1)
        passes = math.ceil(group * prompt / PREFILL_TOKENS)
        one_pass = self.prefill(
            self._all_layers, group * prompt / passes, np.array([prompt / 2]), group / passes
        )
        return endings_per_step / group * passes * one_pass

    def batch_size(self, context: float, max_batch: int, memory: DecodingMemory) -> int:
        """How many sequences of ``context`` tokens the engine runs at once."""
        tokens = context
        if memory.per_sequence:
            # The target has recurrent states. The engine then divides its memory between those and
            # the KV cache's pages as if each sequence had ``USUAL_TOKENS``.
            tokens = max(context, min(USUAL_TOKENS, memory.context_tokens))
        sequence_bytes = memory.per_sequence + memory.per_token * (tokens + PAGE / 2)
        free = self._gpu.gib * GIB - memory.weights - _ENGINE_RESERVE
        wanted = self._generate.batch_size or BATCH_SIZE["cuda"]
        return max(min(wanted, max_batch, int(free / sequence_bytes)), 1)

    def _layer_weights(self, index: int, tokens: float) -> float:
        """The seconds for a layer without its attention."""
        facts = self._facts
        gpu = self._gpu
        active = facts.layer_active_parameters[index]
        stored = facts.layer_parameters[index]
        itemsize: float = self._itemsize
        if self._precision == "fp8":
            itemsize -= facts.layer_linear_parameters[index] / stored
        compute = gpu.matmul(2 * active * tokens, self._precision)
        products = max(compute, gpu.stream(active * itemsize))
        # In a mixture of experts, each token after the first may need others.
        other_experts = (stored - active) * (1 - (1 - active / stored) ** max(tokens - 1, 0))
        between = elementwise(gpu, active * tokens / facts.hidden_size, self._precision)
        return products + gpu.gather(other_experts * itemsize) + between

    def head(self, tokens: float) -> float:
        """The LM head, and the choice among its logits."""
        if not tokens:
            return 0.0
        facts = self._facts
        gpu = self._gpu
        table = facts.vocab_size * facts.hidden_size
        compute = gpu.matmul(2 * table * tokens, unquantised(self._precision))
        logits = _PASSES_OVER_LOGITS * tokens * facts.vocab_size * self._itemsize
        return max(compute, gpu.stream(table * self._itemsize)) + gpu.stream(logits)

    def _mean_keys(self, layer: int, positions: NDArray) -> float:
        """The mean number of keys that queries at ``positions`` see."""
        return float(positions.clip(0, self._windows[layer]).mean())

    def _kernel_with_past(self, index: int) -> AttentionKernel:
        """The kernel at whose rate ``prefill_attention`` reads most of a layer's keys."""
        facts = self._facts
        is_plain = facts.has_plain_attention and not self._windows[index]
        suits_cudnn = is_plain and facts.head_dim <= 256 and self._precision != "fp32"
        if not suits_cudnn:
            return "paged"
        # cuDNN's high rate comes from Hopper's own instructions, and was measured only there.
        return "cudnn" if self._gpu.hopper else "packed"

    def _host(self, layers: range) -> float:
        """The CPU's seconds to launch the kernels of ``layers``."""
        facts = self._facts
        seconds = 0.0
        for index in layers:
            has_experts = facts.layer_parameters[index] > facts.layer_active_parameters[index]
            fp8_experts = has_experts and self._precision == "fp8"
            seconds += _HOST_FP8_EXPERTS_S if fp8_experts else _HOST_TARGET_LAYER_S
        return seconds


def estimate_costs(
    config: ResolvedConfig, target: TargetCost, layouts: Sequence[RowLayout], stages: int, gpu: Gpu
) -> Costs:
    """What ``timing.measure_costs`` would find on that GPU."""
    positions = np.concatenate([layout.positions for layout in layouts])
    supervised = np.concatenate([layout.supervised for layout in layouts])
    stage_seconds = []
    for layers in config.stage_layers(stages):
        logits = _tokens_with_logits(config, layers)
        stage_seconds.append(target.prefill(layers, config.row_tokens, positions, logits))
    drafter_row = config.train.draws_per_row * _drafter_batch(config, gpu, positions[supervised])
    return Costs(max(stage_seconds), drafter_row, _optimizer_step(config, gpu))


def estimate_passes(
    config: ResolvedConfig, target: TargetCost, longest: int, stages: int
) -> list[PassCost]:
    """What ``timing.measure_passes`` would find on the target's GPU."""
    tokens = config.row_tokens
    depths = np.geomspace(1, longest, _DEPTHS).tolist()
    costs = []
    for layers in config.stage_layers(stages):
        one_pass = partial(target.prefill, layers, tokens, has_past=True)
        seconds = [one_pass(np.array([depth]), 0) for depth in depths]
        logits = _tokens_with_logits(config, layers)
        head = one_pass(np.array([longest]), logits) - seconds[-1]
        costs.append(PassCost(depths, seconds, head))
    return costs


def _tokens_with_logits(config: ResolvedConfig, layers: range) -> int:
    # ``teacher_width`` is 0 if the loss needs none of the target's predictions.
    has_head = config.loss.teacher_width and layers.stop == config.target_layers
    return config.row_tokens if has_head else 0


def _drafter_batch(config: ResolvedConfig, gpu: Gpu, anchor_positions: NDArray) -> float:
    """The seconds of forward and backward for one draw of anchors on a row."""
    shape = config.shape
    drafter = blank_drafter(shape)
    layer = drafter.layers[0]
    precision = config.train.precision
    anchors = config.anchors_per_row
    slots = anchors * shape.block_size
    scored_slots = anchors * shape.draft_tokens
    if config.loss.slot_sampling:
        scored_slots = anchors * ((shape.draft_tokens + 1) // 2)

    # Multiply-adds in the forward pass. ``trained`` counts those that need both gradients.
    per_slot = parameters_of(layer)
    qkv = parameters_of(layer.q_proj) + parameters_of(layer.kv_proj)
    trained = shape.num_layers * (
        slots * per_slot + config.row_tokens * parameters_of(layer.kv_proj)
    )
    if not layer.mixes_slots:
        # Slots affect each other only in attention. So the first layer projects the mask token
        # once, and the last skips the unscored slots.
        trained -= (slots - anchors) * qkv + (slots - scored_slots) * (per_slot - qkv)
    if config.loss.features:
        trained += scored_slots * shape.hidden_size**2
    logits = scored_slots * shape.vocab_size
    # The head needs no gradient for its weights, and fc none for its input.
    one_gradient = config.row_tokens * parameters_of(drafter.fc) + logits * shape.hidden_size
    seconds = gpu.matmul(6 * trained + 4 * one_gradient, precision)
    # dspark's correction of the logits.
    seconds += gpu.matmul(6 * logits * (shape.markov_rank or 0), unquantised(precision))
    # lilicorr's head, which every candidate passes through.
    head = drafter.variant.head_cost()
    head_products = scored_slots * drafter.variant.top_k * head.parameters
    seconds += gpu.matmul(6 * head_products, unquantised(precision))
    seconds += elementwise(gpu, scored_slots * head.activations, unquantised(precision))

    keys = 0.0
    for index in range(shape.num_layers):
        keys += float(anchor_positions.clip(0, shape.window_of(index)).mean()) + shape.block_size
    # The forward pass has two products, and the backward pass five.
    attention = gpu.attention(14 * slots * keys * shape.num_heads * shape.head_dim, precision)
    has_own_kernel = gpu.hopper and shape.head_dim in (64, 128)
    seconds += attention if has_own_kernel else 2 * attention  # flex_attention is half as fast

    values = 3 * trained / shape.hidden_size
    seconds += elementwise(gpu, 2 * values if layer.mixes_slots else values, precision)
    seconds += gpu.stream(_PASSES_OVER_LOGITS * logits * DTYPES[precision].itemsize)
    layers = shape.num_layers + head.layers
    return max(seconds, _HOST_DRAFTER_BATCH_S + layers * _HOST_DRAFTER_LAYER_S)


def _optimizer_step(config: ResolvedConfig, gpu: Gpu) -> float:
    drafter = blank_drafter(config.shape)
    train = config.train
    seconds = gpu.stream(parameters_of(drafter) * _OPTIMIZER_BYTES[train.optimizer])
    if train.optimizer == "muon":
        kinds = (Projection, nn.Linear) if train.all_matrices else (Projection,)
        matrices = [module.weight for module in drafter.modules() if isinstance(module, kinds)]
        flops = sum(_newton_schulz_flops(*sorted(matrix.shape)) for matrix in matrices)
        seconds += gpu.matmul(flops, unquantised(train.precision))
    return max(seconds, _HOST_OPTIMIZER_S)


def _newton_schulz_flops(short: int, long: int) -> int:
    if long >= 2 * short:
        # An oblong matrix is multiplied four times, and the rest is done on its Gram matrix.
        return short * short * (8 * long + 28 * short)
    return short * short * (20 * long + 10 * short)


def elementwise(gpu: Gpu, values: float, precision: Precision) -> float:
    """Norms, gates and sums read and write the ``values`` between the matrix products."""
    traffic = 2 * values * DTYPES[precision].itemsize
    return gpu.stream(traffic * _FP8_TRAFFIC if precision == "fp8" else traffic)


def unquantised(precision: Precision) -> Precision:
    return "bf16" if precision == "fp8" else precision


def parameters_of(module: nn.Module) -> int:
    return sum(parameter.numel() for parameter in module.parameters())
