"""Stand-ins for the mixers of recurrent layers, which keep each packed sequence's state in the cache."""

import copy
import inspect
from functools import partial
from itertools import pairwise
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from transformers import DynamicCache

from ds_dflash.decoding.cache import CURRENT_PASS, recur_cached
from ds_dflash.kernels.paged import Packing


class DeltaMixer(nn.Module):
    """Qwen3.5's and Qwen3.6's, on our kernel."""

    def __init__(self, mixer: Any) -> None:
        super().__init__()
        self.mixer = mixer

    @staticmethod
    def suits(mixer: Any) -> bool:
        known = type(mixer).__name__ in ("Qwen3_5GatedDeltaNet", "Qwen3_5MoeGatedDeltaNet")
        return (
            known and mixer.activation == "silu" and mixer.head_k_dim.bit_count() == mixer.head_v_dim.bit_count() == 1
        )

    def forward(self, hidden_states: Tensor, *_: Any, **__: Any) -> Tensor:
        mixer, x = self.mixer, hidden_states[0]
        mixed, gate, beta, step = mixer.in_proj_qkv(x), mixer.in_proj_z(x), mixer.in_proj_b(x), mixer.in_proj_a(x)
        decay = -mixer.A_log.float().exp() * F.softplus(step.float() + mixer.dt_bias)
        sizes = mixer.num_v_heads, mixer.head_v_dim, mixer.head_k_dim
        output = recur_cached(mixed, decay, beta.sigmoid(), mixer.conv1d.weight[:, 0], sizes)
        return mixer.out_proj(mixer.norm(output, gate.unflatten(1, sizes[:2])).flatten(1))[None]


class ForeignMixer(nn.Module):
    """Any other: transformers' own code, on one sequence after another. It can be neither compiled nor captured."""

    def __init__(self, mixer: nn.Module, config: Any) -> None:
        super().__init__()
        self.mixer, self._config = mixer, config
        # transformers renamed this argument within the versions that we support.
        self._keyword = "cache" if "cache" in inspect.signature(mixer.forward).parameters else "cache_params"
        # Given several tokens, the first Mamba starts from an empty state whatever the cache has.
        self._singly = type(mixer).__name__ == "JambaMambaMixer"

    def forward(self, hidden_states: Tensor, *_: Any, **__: Any) -> Tensor:
        current = CURRENT_PASS.get()
        return current.advance(partial(self._run, current.cache.foreign, current.packing, current.seats, hidden_states))

    def _run(self, caches: dict[Any, Any], packing: Packing, seats: Tensor, x: Tensor, kept: Tensor | None) -> Tensor:
        outputs = []
        for index, (start, stop) in enumerate(pairwise(packing.starts.tolist())):
            name = self, int(seats[index])
            if fresh := bool(packing.ends[index] == stop - start):
                caches[name] = DynamicCache(config=self._config)
            cache, stop = (
                (copy.deepcopy(caches[name]), stop) if kept is None else (caches[name], start + int(kept[index]))
            )
            pieces = x[:, start:stop].split(stop - start if fresh or not self._singly else 1, 1)
            outputs += [self.mixer(piece, **{self._keyword: cache}) for piece in pieces]
        return torch.cat(outputs, 1)
