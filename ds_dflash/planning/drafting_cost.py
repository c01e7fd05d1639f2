"""A roofline model of our decoding engine while it writes responses with a drafter."""

from ds_dflash.config.schema import RunConfig
from ds_dflash.decoding.draft_length import MAX_ROUND_TOKENS, draft_lengths
from ds_dflash.device import DTYPES
from ds_dflash.drafter.model import blank_drafter
from ds_dflash.drafter.shape import DrafterShape
from ds_dflash.planning.acceptance import MEASURED_DRAFT_TOKENS, acceptance_rates
from ds_dflash.planning.corpus import Corpus
from ds_dflash.planning.cost_model import (
    DECODE_LAYER_OVERHEAD_S,
    HOST_DECODED_TOKEN_S,
    TargetCost,
    elementwise,
    parameters_of,
    unquantised,
)
from ds_dflash.planning.gpus import Gpu
from ds_dflash.planning.memory import DecodingMemory
from ds_dflash.planning.throughput import DecodingSpeed
from ds_dflash.target.model import Target

_ROUND_S = 0.4e-3
"""The small kernels that prepare a draft and verify it."""


class DraftingCost:
    """The target and a drafter of some ``shape``, in one engine on ``gpu``."""

    def __init__(self, config: RunConfig, target: Target, shape: DrafterShape, gpu: Gpu) -> None:
        self._target = TargetCost(config, target, gpu)
        self._shape = shape
        shortest_round = 1 + draft_lengths(shape.draft_tokens)[0]
        self._max_batch = config.generate.batch_size or MAX_ROUND_TOKENS // shortest_round
        self._gpu = gpu
        self._precision = unquantised(config.target_precision)
        self._itemsize = DTYPES[self._precision].itemsize
        self.memory = DecodingMemory.of(config, target).with_drafter(shape, self._itemsize)
        drafter = blank_drafter(shape)
        self._layer_parameters = parameters_of(drafter.layers[0])
        projections = [drafter.fc, *(layer.kv_proj for layer in drafter.layers)]
        self._context_parameters = sum(map(parameters_of, projections))

    def decoding_speed(
        self, corpus: Corpus, max_batch: int, accepted_length: float
    ) -> DecodingSpeed:
        """Like ``TargetCost.decoding_speed``. The drafter's cache may make the batch smaller."""
        context = corpus.mean_context
        rates = acceptance_rates(accepted_length, MEASURED_DRAFT_TOKENS)
        batch = self._target.batch_size(context, min(max_batch, self._max_batch), self.memory)
        step = self._fastest_step(batch, context, rates) + self._target.refill(corpus, batch)
        prompt_tokens = batch * corpus.prompt_tokens / corpus.response_tokens
        step += self._gpu.matmul(2 * self._context_parameters * prompt_tokens, self._precision)
        return DecodingSpeed(batch / step, batch, self._fastest_step(1, context, rates))

    def _fastest_step(self, batch: int, context: float, rates: tuple[float, ...]) -> float:
        """The seconds for one token of each sequence, with the best draft length."""
        # Drafts that are longer than the measured ones are not counted on.
        most = min(MEASURED_DRAFT_TOKENS, MAX_ROUND_TOKENS // batch - 1)
        lengths = [0, *(each for each in draft_lengths(self._shape.draft_tokens) if each <= most)]
        step = min(self._round(batch, context, each) / (1 + sum(rates[:each])) for each in lengths)
        return step + batch * HOST_DECODED_TOKEN_S

    def _round(self, batch: int, context: float, draft_tokens: int) -> float:
        seconds = self._target.decode_pass(batch, context, draft_tokens + 1)
        # The drafter's cache is kept up to date even while nothing is drafted.
        seconds += self._products(self._context_parameters, batch * (draft_tokens + 1))
        seconds += DECODE_LAYER_OVERHEAD_S
        if draft_tokens:
            seconds += self._draft(batch, context, draft_tokens) + _ROUND_S
        return seconds

    def _draft(self, batch: int, context: float, draft_tokens: int) -> float:
        shape = self._shape
        slots = draft_tokens + shape.first_slot
        key_bytes = 2 * shape.num_kv_heads * shape.head_dim * self.memory.cache_itemsize
        seconds = self._target.head(batch * draft_tokens)
        for index in range(shape.num_layers):
            seconds += self._products(self._layer_parameters, batch * slots)
            keys = batch * min(context, shape.window_of(index) or context)
            flops = 4 * keys * slots * shape.num_heads * shape.head_dim
            computing = self._gpu.attention(flops, self._precision, "paged")
            seconds += max(computing, self._gpu.gather(keys * key_bytes)) + DECODE_LAYER_OVERHEAD_S
        return seconds

    def _products(self, parameters: int, tokens: int) -> float:
        gpu = self._gpu
        computing = gpu.matmul(2 * parameters * tokens, self._precision)
        between = elementwise(gpu, parameters * tokens / self._shape.hidden_size, self._precision)
        return max(computing, gpu.stream(parameters * self._itemsize)) + between
