"""What the work would take on some GPU, from its operations and bytes. One formula serves every shape."""

import math
from statistics import fmean

import numpy as np
from torch import nn

from ds_dflash.config.models import Precision
from ds_dflash.decoding.capacity import PREFILL_TOKENS, USUAL_TOKENS
from ds_dflash.decoding.engine import BATCH_SIZE, REFILL_ONE_IN, ROUNDS_AT_ONCE
from ds_dflash.drafter.layers import Projection
from ds_dflash.drafter.model import blank_drafter
from ds_dflash.kernels.paged import PAGE
from ds_dflash.kernels.precision import DTYPES
from ds_dflash.planning.gpus import Gpu
from ds_dflash.planning.memory import GIB, WholeTarget
from ds_dflash.planning.throughput import Costs, DecodingPace
from ds_dflash.target.outline import RECURRENT_LAYER, read_config
from ds_dflash.training.setup import Setup
from ds_dflash.training.stand_in import Corpus

# The host's seconds, which bound a small model. benchmarks/README.md gives the source of each.
_HOST_TARGET_LAYER, _HOST_FP8_EXPERTS = 0.6e-3, 1.75e-3
_HOST_DRAFTER_LAYER, _HOST_DRAW, _HOST_OPTIMIZER = 3.5e-3, 25e-3, 30e-3
_GRAPH_LAYER, _HOST_TOKEN = 35e-6, 3.3e-6
_OPTIMIZER_BYTES = {"adamw": 112, "muon": 190}
"""For each parameter, with ZeRO's copies, casts and clipping."""
_FP8_TRAFFIC = 1.5
"""Times the bytes that move between the products, for the casts."""
_LOGIT_PASSES = 3
_ENGINE_SPARE = 3 * GIB
_ROWS_SEEN = 16


def estimate_costs(setup: Setup, gpu: Gpu) -> Costs:
    """What ``best_split.measure`` would find on that GPU."""
    config, rows = setup.config, setup.data.train
    seen = [rows[index] for index in range(min(len(rows), _ROWS_SEEN))]
    positions = np.concatenate([row.positions for row in seen])
    at_anchors = positions[np.concatenate([row.supervised for row in seen])]
    target, tokens = _Target(setup, gpu), config.data.row_tokens
    stages = [
        target.packed_pass(
            layers, tokens, positions, tokens * bool(config.loss.teacher_width and last)
        )
        for layers in setup.stage_layers()
        for last in [layers.stop == setup.needed_layers]
    ]
    return Costs(
        max(stages),
        config.train.draws_per_row * _draw(setup, gpu, at_anchors),
        _optimizer(setup, gpu),
    )


def estimate_pace(setup: Setup, gpu: Gpu, corpus: Corpus, most_at_once: int) -> DecodingPace:
    """Of the engine on such conversations, while there are enough of them to keep its batch full."""
    target, whole, lengths = _Target(setup, gpu), WholeTarget.of(setup), corpus.responses
    # A long response is under way for longer, and so counts for more.
    context = corpus.prompt_tokens + float(np.square(lengths).mean() / (2 * lengths.mean()))
    room = gpu.gib * GIB - whole.weights - _ENGINE_SPARE
    held = max(context, min(USUAL_TOKENS, whole.context_tokens) * bool(whole.seat)) + PAGE / 2
    batch = min(setup.config.generate.batch_size or BATCH_SIZE["cuda"], most_at_once)
    batch = max(min(batch, int(room / (whole.seat + whole.token * held))), 1)

    ending = batch * corpus.turns / corpus.response_tokens  # in a step
    together = max(ending * ROUNDS_AT_ONCE["cuda"][0], batch // REFILL_ONE_IN, 1)
    prompt = corpus.prompt_tokens / corpus.turns
    passes = math.ceil(together * prompt / PREFILL_TOKENS)
    one_pass = target.packed_pass(
        target.layers, together * prompt / passes, np.array([prompt / 2]), together / passes
    )
    step = target.step(batch, context) + ending / together * passes * one_pass
    return DecodingPace(batch / step, batch, target.step(1, context))


class _Target:
    def __init__(self, setup: Setup, gpu: Gpu) -> None:
        self._facts, self._gpu, self._precision = setup.facts, gpu, setup.config.target_precision
        self._size, self._whole = DTYPES[self._precision].itemsize, WholeTarget.of(setup)
        self._window = getattr(
            read_config(setup.config.target).get_text_config(), "sliding_window", None
        )
        self._graphs, self.layers = setup.config.generate.cuda_graphs, range(setup.facts.num_layers)

    def packed_pass(
        self, layers: range, tokens: float, positions: np.ndarray, scored: float
    ) -> float:
        """The host starts each layer's kernels, and the slower of the two sets the time."""
        facts, gpu = self._facts, self._gpu
        kernels = sum(self._weights(index, tokens) for index in layers) + self._head(scored)
        for kind in (facts.layer_types[index] for index in layers):
            if kind == RECURRENT_LAYER:
                kernels += gpu.recurrence(
                    tokens * 8 * self._whole.seat / 4 / facts.layer_types.count(kind)
                )
            else:
                keys = self._keys(kind, positions)
                kernels += gpu.attention(
                    4 * tokens * keys * facts.num_heads * facts.head_dim, self._precision
                )
        return max(kernels, sum(map(self._host, layers)))

    def step(self, batch: int, context: float) -> float:
        """One token for each sequence."""
        kinds = [kind for kind in self._facts.layer_types if kind != RECURRENT_LAYER]
        keys = fmean(self._keys(kind, np.array([context])) for kind in kinds)
        kernels = sum(
            self._weights(index, batch) + _GRAPH_LAYER for index in self.layers
        ) + self._head(batch)
        kernels += self._gpu.gather(batch * (keys * self._whole.token + 2 * self._whole.seat))
        return (
            max(kernels, 0 if self._graphs else sum(map(self._host, self.layers)))
            + batch * _HOST_TOKEN
        )

    def _weights(self, index: int, tokens: float) -> float:
        """A layer without its attention: bound by arithmetic or by reading its weights, and any further experts."""
        facts, gpu, fp8 = self._facts, self._gpu, self._precision == "fp8"
        active, stored = facts.layer_active_parameters[index], facts.layer_parameters[index]
        size = self._size - fp8 * facts.layer_linear_parameters[index] / stored
        further = (stored - active) * (1 - (1 - active / stored) ** max(tokens - 1, 0))
        products = max(
            gpu.products(2 * active * tokens, self._precision), gpu.stream(active * size)
        )
        return (
            products
            + gpu.gather(further * size)
            + _between(gpu, active * tokens / facts.hidden_size, self._precision)
        )

    def _head(self, tokens: float) -> float:
        facts, gpu = self._facts, self._gpu
        table, precision = facts.vocab_size * facts.hidden_size, _unquantised(self._precision)
        product = max(
            gpu.products(2 * table * tokens, precision),
            gpu.stream(table * self._size * bool(tokens)),
        )
        return product + gpu.stream(_LOGIT_PASSES * tokens * facts.vocab_size * self._size)

    def _keys(self, kind: str, positions: np.ndarray) -> float:
        return float(
            positions.clip(0, self._window if kind == "sliding_attention" else None).mean()
        )

    def _host(self, index: int) -> float:
        has_experts = (
            self._facts.layer_parameters[index] > self._facts.layer_active_parameters[index]
        )
        return _HOST_FP8_EXPERTS if has_experts and self._precision == "fp8" else _HOST_TARGET_LAYER


def _draw(setup: Setup, gpu: Gpu, positions: np.ndarray) -> float:
    """Forward and backward. ``positions`` are those of possible anchors."""
    config, shape, drafter = setup.config, setup.shape, blank_drafter(setup.shape)
    layer, precision, tokens = drafter.layers[0], config.train.precision, config.data.row_tokens
    anchors, hidden = config.data.anchors_per_row, shape.hidden_size
    slots = anchors * shape.block_size
    scored = anchors * (
        (shape.draft_tokens + 1) // 2 if config.loss.slot_sampling else shape.draft_tokens
    )
    each, entry = _count(layer), _count(layer.q_proj) + _count(layer.kv_proj)
    # Products of a weight and a row. A plain layer spares the first's mask tokens and the last's unscored slots.
    met = shape.num_layers * (slots * each + tokens * _count(layer.kv_proj))
    if not layer.mixes_slots:
        met -= (slots - anchors) * entry + (slots - scored) * (each - entry)
    met += scored * hidden**2 * bool(config.loss.features)
    frozen = tokens * _count(drafter.fc) + scored * shape.vocab_size * hidden
    bias = scored * shape.vocab_size * (shape.markov_rank or 0)
    kernels = gpu.products(6 * met + 4 * frozen, precision) + gpu.products(
        6 * bias, _unquantised(precision)
    )

    windows = [
        shape.sliding_window if index in shape.sliding_layers else None
        for index in range(shape.num_layers)
    ]
    keys = sum(float(positions.clip(0, window).mean()) + shape.block_size for window in windows)
    # The backward pass has five products to the forward's two, and flex_attention takes twice our kernel's time.
    attention = gpu.attention(14 * slots * keys * shape.num_heads * shape.head_dim, precision)
    kernels += attention * (1 if gpu.hopper and shape.head_dim in (64, 128) else 2)
    kernels += _between(gpu, 3 * met / hidden * (2 if layer.mixes_slots else 1), precision)
    kernels += gpu.stream(_LOGIT_PASSES * scored * shape.vocab_size * DTYPES[precision].itemsize)
    return max(kernels, _HOST_DRAW + shape.num_layers * _HOST_DRAFTER_LAYER)


def _optimizer(setup: Setup, gpu: Gpu) -> float:
    drafter, train = blank_drafter(setup.shape), setup.config.train
    kernels = gpu.stream(_count(drafter) * _OPTIMIZER_BYTES[train.optimizer])
    if train.optimizer == "muon":
        kinds = (Projection, nn.Linear) if train.all_matrices else (Projection,)
        sides = [sorted(each.weight.shape) for each in drafter.modules() if isinstance(each, kinds)]
        # An oblong matrix is touched four times, and the rest is done on its Gram matrix.
        operations = (m * m * (8 * n + 28 * m if n >= 2 * m else 20 * n + 10 * m) for m, n in sides)
        kernels += gpu.products(sum(operations), _unquantised(train.precision))
    return max(kernels, _HOST_OPTIMIZER)


def _between(gpu: Gpu, values: float, precision: Precision) -> float:
    """Norms, gates and sums read the ``values`` that go into and come out of products, and write as many."""
    return gpu.stream(
        2 * values * DTYPES[precision].itemsize * (_FP8_TRAFFIC if precision == "fp8" else 1)
    )


def _unquantised(precision: Precision) -> Precision:
    return "bf16" if precision == "fp8" else precision


def _count(module: nn.Module) -> int:
    return sum(parameter.numel() for parameter in module.parameters())
