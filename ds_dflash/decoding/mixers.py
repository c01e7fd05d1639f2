"""Stand-ins for the mixers of recurrent layers, which keep each packed sequence's state in the cache."""

import copy
import inspect
from functools import partial
from itertools import pairwise
from typing import Any

import torch
from torch import Tensor, nn
from transformers import DynamicCache

from ds_dflash.decoding.cache import CURRENT_PASS, recur_cached
from ds_dflash.kernels.paged import Packing
from ds_dflash.target.packed_delta import gates, is_delta_mixer


class DeltaMixer(nn.Module):
    """Qwen3.5's and Qwen3.6's, on our kernel."""

    def __init__(self, mixer: Any) -> None:
        super().__init__()
        self.mixer = mixer

    @staticmethod
    def suits(mixer: Any) -> bool:
        return (
            is_delta_mixer(mixer)
            and mixer.head_k_dim.bit_count() == mixer.head_v_dim.bit_count() == 1
        )

    def forward(self, hidden_states: Tensor, *_: Any, **__: Any) -> Tensor:
        mixer, x = self.mixer, hidden_states[0]
        mixed, gate = mixer.in_proj_qkv(x), mixer.in_proj_z(x)
        sizes = mixer.num_v_heads, mixer.head_v_dim, mixer.head_k_dim
        output = recur_cached(mixed, *gates(mixer, x), mixer.conv1d.weight[:, 0], sizes)
        return mixer.out_proj(mixer.norm(output, gate.unflatten(1, sizes[:2])).flatten(1))[None]


class _MixerCache(DynamicCache):
    """Only one mixer fills it. Before transformers 5.21, OLMo Hybrid's names no layer, which would mean the last."""

    def __init__(self, config: Any, own_layer: int | None) -> None:
        super().__init__(config=config)
        self._own_layer = own_layer

    def has_previous_state(
        self, layer_idx: int | None = None, state_idx: int | None = None
    ) -> bool:
        return super().has_previous_state(
            self._own_layer if layer_idx is None else layer_idx, state_idx
        )


class ForeignMixer(nn.Module):
    """Any other: transformers' own code, on one sequence after another. It can be neither compiled nor captured."""

    def __init__(self, mixer: nn.Module, config: Any) -> None:
        super().__init__()
        self.mixer, self._config = mixer, config
        # transformers renamed this argument within the versions that we support.
        self._keyword = (
            "cache" if "cache" in inspect.signature(mixer.forward).parameters else "cache_params"
        )
        # Given several tokens, the first Mamba starts from an empty state whatever the cache has.
        self._singly = type(mixer).__name__ == "JambaMambaMixer"

    def forward(self, hidden_states: Tensor, *_: Any, **__: Any) -> Tensor:
        current = CURRENT_PASS.get()
        return current.advance(
            partial(self._run, current.cache.foreign, current.packing, current.seats, hidden_states)
        )

    def _run(
        self,
        caches: dict[Any, Any],
        packing: Packing,
        seats: Tensor,
        x: Tensor,
        kept: Tensor | None,
    ) -> Tensor:
        outputs = []
        for index, (start, stop) in enumerate(pairwise(packing.starts.tolist())):
            name = self, int(seats[index])
            if fresh := bool(packing.ends[index] == stop - start):
                caches[name] = _MixerCache(self._config, getattr(self.mixer, "layer_idx", None))
            cache, stop = (
                (copy.deepcopy(caches[name]), stop)
                if kept is None
                else (caches[name], start + int(kept[index]))
            )
            pieces = x[:, start:stop].split(stop - start if fresh or not self._singly else 1, 1)
            outputs += [self.mixer(piece, **{self._keyword: cache}) for piece in pieces]
        return torch.cat(outputs, 1)
