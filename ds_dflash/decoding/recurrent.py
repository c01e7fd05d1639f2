"""Runs the recurrent layers of hybrid models on packed sequences, with their states in the cache.

Such a layer has a *mixer*, as transformers calls it, in the place of attention. Each class here
wraps one and takes its place.
"""

import copy
from functools import partial
from itertools import pairwise
from typing import Any

import torch
from torch import Tensor, nn

from ds_dflash.decoding.cache import FORWARD_CONTEXT, gated_delta_cached
from ds_dflash.kernels.paged import BatchMetadata
from ds_dflash.target.linear_attention import gates, is_delta_mixer
from ds_dflash.target.packing import MixerCache, cache_keyword


class DeltaMixer(nn.Module):
    """Runs the Gated DeltaNet of Qwen3.5 and Qwen3.6 on our kernel."""

    def __init__(self, mixer: Any) -> None:
        super().__init__()
        self.mixer = mixer

    @staticmethod
    def suits(mixer: Any) -> bool:
        """Return whether our kernel can run ``mixer``. It needs head sizes that are powers of 2."""
        if not is_delta_mixer(mixer):
            return False
        return mixer.head_k_dim.bit_count() == 1 and mixer.head_v_dim.bit_count() == 1

    def forward(self, hidden_states: Tensor, *_: Any, **__: Any) -> Tensor:
        mixer = self.mixer
        x = hidden_states[0]
        qkv = mixer.in_proj_qkv(x)
        output_gate = mixer.in_proj_z(x)
        log_decay, beta = gates(mixer, x)
        state_shape = (mixer.num_v_heads, mixer.head_v_dim, mixer.head_k_dim)
        output = gated_delta_cached(qkv, log_decay, beta, mixer.conv1d.weight[:, 0], state_shape)
        output = mixer.norm(output, output_gate.unflatten(1, state_shape[:2]))
        return mixer.out_proj(output.flatten(1))[None]


class TransformersMixer(nn.Module):
    """Runs any other mixer with transformers' own code, on one sequence after another.

    It can be neither compiled nor captured in a CUDA graph.
    """

    def __init__(self, mixer: nn.Module, config: Any) -> None:
        super().__init__()
        self.mixer = mixer
        self._config = config
        self._cache_keyword = cache_keyword(mixer) or "cache_params"
        # Given several tokens, Mamba 1 starts from an empty state, whatever the cache holds.
        self._continues_token_by_token = type(mixer).__name__ == "JambaMambaMixer"

    def forward(self, hidden_states: Tensor, *_: Any, **__: Any) -> Tensor:
        context = FORWARD_CONTEXT.get()
        assert context.slots is not None
        caches = context.cache.transformers_caches
        recurrence = partial(self._run, caches, context.batch, context.slots, hidden_states)
        return context.run_recurrence(recurrence)

    def _run(
        self,
        caches: dict[Any, Any],
        batch: BatchMetadata,
        slots: Tensor,
        x: Tensor,  # [1, tokens, hidden]
        commit: Tensor | None,  # [sequences]: how many tokens each state advances over, if any
    ) -> Tensor:
        outputs = []
        for sequence, (start, stop) in enumerate(pairwise(batch.query_starts.tolist())):
            key = (self, int(slots[sequence]))
            is_new = bool(batch.seq_lens[sequence] == stop - start)
            if is_new:
                caches[key] = MixerCache(self._config, getattr(self.mixer, "layer_idx", None))
            if commit is None:
                # The pass is speculative, so it must leave the stored state as it is.
                cache = copy.deepcopy(caches[key])
                count = stop - start
            else:
                cache = caches[key]
                count = int(commit[sequence])
            piece_len = 1 if self._continues_token_by_token and not is_new else count
            for piece in x[:, start : start + count].split(piece_len, 1):
                outputs.append(self.mixer(piece, **{self._cache_keyword: cache}))
        return torch.cat(outputs, 1)
