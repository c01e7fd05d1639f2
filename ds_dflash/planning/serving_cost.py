"""A roofline model of vLLM: the seconds of a decoding step, with a drafter and without one.

benchmarks/payoff.py compares it with a server.
"""

import math
from collections import Counter

from ds_dflash.config.arguments import LINK_GB_PER_S
from ds_dflash.config.models import Precision
from ds_dflash.config.schema import RunConfig
from ds_dflash.decoding.sampling import Sampling
from ds_dflash.device import DTYPES
from ds_dflash.drafter.model import blank_drafter
from ds_dflash.drafter.shape import DrafterShape
from ds_dflash.exports.engines import MAX_GRAPH_TOKENS
from ds_dflash.planning.cost_model import elementwise, parameters_of
from ds_dflash.planning.gpus import Gpu
from ds_dflash.planning.memory import GIB, DecodingMemory
from ds_dflash.target.architecture import RECURRENT_LAYER
from ds_dflash.target.model import Target
from ds_dflash.target.past_facts import layer_windows

_KNEE = 3.0
"""Reading and computing overlap imperfectly. Their times add as a norm of this order."""
_LAYER_S = 40e-6
"""The gaps between the kernels of one layer."""
_ROUND_S = 0.4e-3
"""The small kernels that prepare a draft and verify it."""
_SLOT_S = 30e-6
"""For each slot, in a variant that chooses a block's tokens one after another."""
_ALL_REDUCE_S = 8e-6

# The CPU prepares a step while the GPU runs the one before, so the slower of the two sets the pace.
_HOST_STEP_S = 2.5e-3
"""As timed for one request and a small target, like the factor below."""
_HOST_REQUEST_S = 12e-6
_HOST_DRAFTING = 1.55
"""A drafter multiplies the two above by this."""
_HOST_LAYER_S = 0.3e-3
"""To launch a layer's kernels, in a pass that is too wide for the printed command's CUDA graphs."""

# Memory traffic for each logit.
_GREEDY_BYTES = 6
_SAMPLED_BYTES = 24
_TRUNCATED_BYTES = 60
"""With top-k or top-p."""

_USED_SHARE = 0.9
"""The share of a GPU's memory that the server takes."""
_ACTIVATIONS = 2 * GIB
_ITEMSIZE = 2
"""A server keeps the drafter, the head and the KV cache in 16 bits."""


class ServingCost:
    """A target and its drafter on one server, which has the fewest GPUs that hold a ``context``.

    In a round, the drafter writes ``proposed`` tokens for each request and the target checks the
    first ``verified`` of them. With none proposed, the server has no drafter.
    """

    def __init__(
        self,
        config: RunConfig,
        target: Target,
        shape: DrafterShape,
        sampling: Sampling,
        gpu: Gpu,
        context: int,
        link_gb_per_s: float = LINK_GB_PER_S,
    ) -> None:
        self.shape = shape
        self.sampling = sampling
        self.precision: Precision = "fp8" if config.target_precision == "fp8" else "bf16"
        self._link_bytes_per_s = link_gb_per_s * 1e9

        facts = target.facts
        self._facts = facts
        memory = DecodingMemory.of(config, target)
        self._target_bytes = memory.weights * _ITEMSIZE / DTYPES[config.target_precision].itemsize
        self._state_bytes = memory.per_sequence
        sizes = (facts.layer_parameters, facts.layer_active_parameters)
        self._layer_sizes = Counter(zip(*sizes, facts.layer_linear_parameters, strict=True))

        layers = zip(facts.layer_types, layer_windows(target.hf_config), strict=True)
        self._target_windows = Counter(window for kind, window in layers if kind != RECURRENT_LAYER)
        text_config = target.hf_config.get_text_config()
        self._target_key_bytes = 2 * facts.num_kv_heads * facts.head_dim * _ITEMSIZE
        if getattr(text_config, "kv_lora_rank", None):
            # Latent attention caches one compressed vector for all heads.
            latent = text_config.kv_lora_rank + text_config.qk_rope_head_dim
            self._target_key_bytes = latent * _ITEMSIZE

        drafter = blank_drafter(shape)
        self._drafter_bytes = parameters_of(drafter) * _ITEMSIZE
        self._drafter_layer = parameters_of(drafter.layers[0])
        self._head_cost = drafter.variant.head_cost()
        self._candidates = drafter.variant.top_k
        context_layers = (layer.kv_proj for layer in drafter.layers)
        self._context_projections = sum(map(parameters_of, (drafter.fc, *context_layers)))
        self._drafter_windows = Counter(map(shape.window_of, range(shape.num_layers)))
        self._drafter_cache_windows = _padded(self._drafter_windows, Counter(facts.layer_types))
        self._drafter_key_bytes = 2 * shape.num_kv_heads * shape.head_dim * _ITEMSIZE

        needed = self.weight_bytes(1) + self.cache_bytes(shape.draft_tokens, 1, context)
        gpus_needed = (needed + _ACTIVATIONS) / (_USED_SHARE * gpu.gib * GIB)
        self.gpus = 2 ** max(math.ceil(math.log2(gpus_needed)), 0)
        self._gpu = gpu.in_parallel(self.gpus)

    def weight_bytes(self, proposed: int) -> float:
        return self._target_bytes + (self._drafter_bytes if proposed else 0)

    def cache_bytes(self, proposed: int, requests: int, context: float) -> float:
        """The KV cache, and the recurrent states, of which each proposed token needs its own."""
        size = _keys(self._target_windows, context) * self._target_key_bytes
        if proposed:
            size += _keys(self._drafter_cache_windows, context) * self._drafter_key_bytes
        return requests * (size + (proposed + 1) * self._state_bytes)

    def window_bytes(self, requests: int, context: float) -> float:
        """The part of the cache that is for the drafter's sliding layers, with vLLM's padding."""
        sliding = self._drafter_cache_windows.copy()
        del sliding[None]
        return requests * _keys(sliding, context) * self._drafter_key_bytes

    def room_for_cache(self, proposed: int) -> float:
        return _USED_SHARE * self._gpu.gib * GIB - self.weight_bytes(proposed) - _ACTIVATIONS

    def fits(self, proposed: int, requests: int, context: float) -> bool:
        return self.cache_bytes(proposed, requests, context) <= self.room_for_cache(proposed)

    def seconds(self, proposed: int, verified: int, requests: int, context: float) -> float:
        """One round of ``requests`` that each have ``context`` tokens so far."""
        tokens = requests * (verified + 1)
        device = self._target_pass(verified + 1, requests, context)
        host = _HOST_STEP_S + requests * _HOST_REQUEST_S
        if proposed:
            # The drafter's cache is kept up to date even while nothing is drafted.
            device += self._matmul(self._context_projections, tokens) + _LAYER_S
            host *= _HOST_DRAFTING
        if verified:
            device += self._draft(proposed, requests, context) + _ROUND_S
        if tokens > MAX_GRAPH_TOKENS:
            host += self._facts.num_layers * _HOST_LAYER_S
        return max(device, host)

    def _target_pass(self, queries: int, requests: int, context: float) -> float:
        facts = self._facts
        tokens = requests * queries
        seconds = sum(
            count * self._layer(*sizes, tokens, self.precision)
            for sizes, count in self._layer_sizes.items()
        )
        keys = requests * _keys(self._target_windows, context)
        width = facts.num_heads * facts.head_dim
        seconds += self._attention(keys, self._target_key_bytes, queries * width)
        # A recurrent state is read once, and written after each token, as any may be the last kept.
        seconds += self._gpu.gather((requests + tokens) * self._state_bytes)
        logit_bytes = _GREEDY_BYTES
        if self.sampling.temperature > 0:
            is_truncated = self.sampling.top_k or self.sampling.top_p < 1
            logit_bytes = _TRUNCATED_BYTES if is_truncated else _SAMPLED_BYTES
        return seconds + self._head(tokens, logit_bytes)

    def _draft(self, proposed: int, requests: int, context: float) -> float:
        shape = self.shape
        slots = proposed + shape.first_slot
        size = self._drafter_layer
        seconds = shape.num_layers * self._layer(size, size, size, requests * slots, "bf16")
        keys = requests * _keys(self._drafter_windows, context)
        width = shape.num_heads * shape.head_dim
        seconds += self._attention(keys, self._drafter_key_bytes, slots * width)
        # Drafts are never truncated, and a selector samples among a few candidates only.
        is_sampled = self.sampling.temperature > 0 and not shape.has_candidates
        seconds += self._head(requests * proposed, _SAMPLED_BYTES if is_sampled else _GREEDY_BYTES)
        if shape.selector_rank or shape.markov_rank:
            markov_table = shape.vocab_size * (shape.markov_rank or 0)
            seconds += proposed * (_SLOT_S + self._matmul(markov_table, requests))
        head = self._head_cost
        if head.layers:
            seconds += self._matmul(head.parameters, requests * proposed * self._candidates)
            # What comes before and after its layers has about as many kernels as one of them each.
            seconds += (head.layers + 2) * _LAYER_S
        return seconds

    def _layer(
        self, stored: int, active: int, linear: int, tokens: int, precision: Precision
    ) -> float:
        """A layer without its attention. Its sizes are in parameters, as in ``TargetFacts``."""
        gpu = self._gpu
        hidden = self._facts.hidden_size
        itemsize = _ITEMSIZE - linear / stored if precision == "fp8" else _ITEMSIZE
        # In a mixture of experts, each token after the first may need others.
        other_experts = (stored - active) * (1 - (1 - active / stored) ** (tokens - 1))
        reading = gpu.stream(active * itemsize) + gpu.gather(other_experts * itemsize)
        seconds = _overlapped(reading, gpu.matmul(2 * active * tokens, precision))
        seconds += elementwise(gpu, active * tokens / hidden, precision) + _LAYER_S
        # Under tensor parallelism, the attention's and the MLP's outputs are summed in a ring.
        if self.gpus > 1:
            sent = 2 * (1 - 1 / self.gpus) * tokens * hidden * _ITEMSIZE
            seconds += 2 * (_ALL_REDUCE_S + sent / self._link_bytes_per_s)
        return seconds

    def _attention(self, keys: float, key_bytes: int, query_values: int) -> float:
        """Each key is read once, however many queries its request has."""
        computing = self._gpu.attention(4 * keys * query_values, "bf16")
        return _overlapped(self._gpu.gather(keys * key_bytes), computing)

    def _head(self, tokens: int, logit_bytes: int) -> float:
        vocab = self._facts.vocab_size
        # Every GPU of the server samples from all the logits.
        sampling = self.gpus * self._gpu.stream(tokens * vocab * logit_bytes)
        return self._matmul(vocab * self._facts.hidden_size, tokens) + sampling

    def _matmul(self, parameters: int, tokens: int) -> float:
        computing = self._gpu.matmul(2 * parameters * tokens, "bf16")
        return _overlapped(self._gpu.stream(parameters * _ITEMSIZE), computing)


def _overlapped(reading: float, computing: float) -> float:
    return (reading**_KNEE + computing**_KNEE) ** (1 / _KNEE)


def _padded(windows: Counter[int | None], target_layers: Counter[str]) -> Counter[int | None]:
    """The drafter's layers that vLLM keeps a cache for, by their window.

    vLLM allocates for groups of equally many layers of one type. The target's types set that
    number, and the drafter's sliding layers are padded to a multiple of it.
    """
    fewest = min(target_layers.values())
    most = max(target_layers.values())
    # vLLM pads the rarer types if all are about as frequent, and else splits the common ones.
    group = most if most < 1.5 * fewest else fewest
    padded = windows.copy()
    for window in filter(None, windows):
        padded[window] = math.ceil(windows[window] / group) * group
    return padded


def _keys(windows: Counter[int | None], context: float) -> float:
    """The keys that one request has in all layers, which ``windows`` counts by their window."""
    return sum(layers * min(context, window or context) for window, layers in windows.items())
