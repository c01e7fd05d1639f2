"""A frozen mixture of experts in FP8.

The router sends each token to its top k experts. One such pair of token and expert is a *choice*.
"""

from typing import Any

import torch
from torch import Tensor, nn

from ds_dflash.kernels.fp8 import ALIGNMENT, E4M3, quantise


class FrozenExperts(nn.Module):
    """Replaces transformers' stacked ``experts`` module, and takes the weights out of it.

    As in ``fp8.FrozenLinear``, each token and each output channel has an FP8 scale.
    """

    def __init__(self, experts: Any) -> None:
        super().__init__()
        self.gate_up = _GroupedLinear(experts, "gate_up_proj")
        self.down = _GroupedLinear(experts, "down_proj")
        # The emptied module is kept for ``_apply_gate``, transformers' name for its activation.
        self.activation = experts

    @staticmethod
    def suits(module: Any) -> bool:
        """Return whether this class can replace ``module``."""
        # transformers sets these flags on the experts that use its common forward pass.
        if not getattr(module, "has_gate", False) or getattr(module, "has_post_expert_norm", False):
            return False
        weights = getattr(module, "down_proj", None)
        if not isinstance(weights, Tensor):
            return False
        return weights.shape[1] % ALIGNMENT == 0 and weights.shape[2] % ALIGNMENT == 0

    def forward(self, hidden_states: Tensor, top_k_index: Tensor, top_k_weights: Tensor) -> Tensor:
        chosen = top_k_index.flatten().int()  # [choices]: the expert of each
        experts = torch.arange(len(self.down.cast), device=chosen.device)
        # ``order`` sorts the choices by expert. ``ends`` says where each expert's choices end.
        ends = (chosen <= experts[:, None]).sum(1, dtype=torch.int32)
        order = chosen.argsort()
        x = self.gate_up(hidden_states, chosen, order, ends)
        x = self.activation._apply_gate(x)
        x = self.down(x, chosen, order, ends)
        weighted = x.unflatten(0, top_k_index.shape).float() * top_k_weights[..., None]
        return weighted.sum(1).to(hidden_states.dtype)


class _GroupedLinear(nn.Module):
    """One linear layer of every expert. Their weights are ``cast``, in FP8, times ``scale``."""

    def __init__(self, experts: Any, name: str) -> None:
        super().__init__()
        weights = getattr(experts, name).detach()
        if experts.is_transposed:
            weights = weights.mT
        self.cast = nn.Parameter(weights.new_empty(weights.shape, dtype=E4M3), requires_grad=False)
        self.scale = weights.new_empty(*weights.shape[:2], 1, dtype=torch.float32)
        # The experts are quantised one at a time, since all of them in fp32 may not fit.
        for index, weight in enumerate(weights):
            self.cast.data[index], self.scale[index] = quantise(weight, per_row=True)
        self.bias = getattr(experts, f"{name}_bias") if experts.has_bias else None
        delattr(experts, name)

    def forward(self, x: Tensor, chosen: Tensor, order: Tensor, ends: Tensor) -> Tensor:
        x_cast, x_scale = quantise(x, per_row=True)
        output = grouped_product(x_cast, x_scale, self.cast, self.scale, order, ends)
        if self.bias is not None:
            output = output + self.bias[chosen]
        return output.to(x.dtype)


@torch.library.custom_op("ds_dflash::grouped_product", mutates_args=())
def grouped_product(
    x: Tensor,  # [rows, inputs], FP8
    x_scale: Tensor,  # [rows, 1]
    weights: Tensor,  # [experts, outputs, inputs], FP8
    scale: Tensor,  # [experts, outputs, 1]
    order: Tensor,  # [choices]: their indices, sorted by expert
    ends: Tensor,  # [experts]: where each one's choices end in ``order``
) -> Tensor:
    """Multiply each choice's row of ``x`` by its expert's weight, into [choices, outputs] in bf16.

    If there are k times as many choices as rows, each row serves k consecutive choices.
    """
    if x.is_cuda:
        from ds_dflash.kernels import experts_triton

        return experts_triton.grouped_product(
            x.contiguous(), x_scale.contiguous(), weights, scale, order, ends
        )
    output = _empty_output(x, x_scale, weights, scale, order)
    rows = x.float() * x_scale
    choices_per_row = len(order) // len(x)
    for expert, choices in enumerate(order.tensor_split(ends[:-1].tolist())):
        weight = weights[expert].float() * scale[expert]
        output[choices] = (rows[choices // choices_per_row] @ weight.T).to(output.dtype)
    return output


@grouped_product.register_fake
def _empty_output(
    x: Tensor, x_scale: Tensor, weights: Tensor, scale: Tensor, order: Tensor, *_: Tensor
) -> Tensor:
    return x.new_empty(order.shape[0], weights.shape[1], dtype=torch.bfloat16)
