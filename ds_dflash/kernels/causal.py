"""Causal attention over conversations of any lengths, forward only. ``attention.is_tuned`` says where it runs."""

import torch
from torch import Tensor


def attend_causally(
    query: Tensor,  # [1, heads, tokens, head_dim]
    key: Tensor,  # [1, kv_heads, tokens, head_dim]
    value: Tensor,
    first: Tensor,  # [tokens], int32: each token sees the keys from this one up to its own
    scale: float | None = None,
) -> Tensor:
    """Returns [1, tokens, heads, head_dim]."""
    # The compiler folds these copies into the kernels that make the three.
    parts = (part[0].transpose(0, 1).contiguous() for part in (query, key, value))
    return _kernel(*parts, first, scale or query.shape[-1] ** -0.5)[None]


@torch.library.custom_op("ds_dflash::attend_causally", mutates_args=())
def _kernel(query: Tensor, key: Tensor, value: Tensor, first: Tensor, scale: float) -> Tensor:
    from ds_dflash.kernels import causal_triton

    return causal_triton.attend(
        query.contiguous(), key.contiguous(), value.contiguous(), first, scale
    )


_kernel.register_fake(lambda query, *_: query.new_empty(query.shape))
