"""A frozen mixture of experts in FP8."""

from typing import Any

import torch
from torch import Tensor, nn

from ds_dflash.kernels.fp8 import ALIGNMENT, E4M3, quantise


class FrozenExperts(nn.Module):
    """Takes the place and the weights of transformers' stacked ``experts``. Its scales are ``FrozenLinear``'s."""

    def __init__(self, experts: Any) -> None:
        super().__init__()
        self.gate_up, self.down = _Stack(experts, "gate_up_proj"), _Stack(experts, "down_proj")
        self.activation = experts

    @staticmethod
    def suits(module: Any) -> bool:
        """transformers marks those whose forward pass is its common one."""
        if not getattr(module, "has_gate", False) or getattr(module, "has_post_expert_norm", False):
            return False
        stack = getattr(module, "down_proj", None)
        return (
            isinstance(stack, Tensor)
            and stack.shape[1] % ALIGNMENT == stack.shape[2] % ALIGNMENT == 0
        )

    def forward(self, hidden_states: Tensor, top_k_index: Tensor, top_k_weights: Tensor) -> Tensor:
        chosen = top_k_index.flatten().int()
        ends = (chosen <= torch.arange(len(self.down.cast), device=chosen.device)[:, None]).sum(
            1, dtype=torch.int32
        )
        grouping = chosen, chosen.argsort(), ends
        outputs = self.down(
            self.activation._apply_gate(self.gate_up(hidden_states, *grouping)), *grouping
        )
        weighted = outputs.unflatten(0, top_k_index.shape).float() * top_k_weights[..., None]
        return weighted.sum(1).to(hidden_states.dtype)


class _Stack(nn.Module):
    def __init__(self, experts: Any, name: str) -> None:
        super().__init__()
        weights = getattr(experts, name).detach()
        weights = weights.mT if experts.is_transposed else weights
        self.cast = nn.Parameter(weights.new_empty(weights.shape, dtype=E4M3), requires_grad=False)
        self.scale = weights.new_empty(*weights.shape[:2], 1, dtype=torch.float32)
        # One at a time: all of them in fp32 may not fit.
        for index, weight in enumerate(weights):
            self.cast.data[index], self.scale[index] = quantise(weight, per_row=True)
        self.bias = getattr(experts, f"{name}_bias") if experts.has_bias else None
        delattr(experts, name)

    def forward(self, x: Tensor, chosen: Tensor, order: Tensor, ends: Tensor) -> Tensor:
        output = grouped_product(*quantise(x, per_row=True), self.cast, self.scale, order, ends)
        return (output if self.bias is None else output + self.bias[chosen]).to(x.dtype)


@torch.library.custom_op("ds_dflash::grouped_product", mutates_args=())
def grouped_product(
    x: Tensor,  # [rows, inputs], FP8. If there are more choices than rows, each row makes several in turn.
    x_scale: Tensor,  # [rows, 1]
    weights: Tensor,  # [experts, outputs, inputs], FP8
    scale: Tensor,  # [experts, outputs, 1]
    order: Tensor,  # [choices], sorted by their experts
    ends: Tensor,  # [experts]: where each one's choices end in ``order``
) -> Tensor:
    """[choices, outputs] in bf16: each choice's row times its expert's weight."""
    if x.is_cuda:
        from ds_dflash.kernels import experts_triton

        return experts_triton.grouped_product(
            x.contiguous(), x_scale.contiguous(), weights, scale, order, ends
        )
    output, rows = _blank(x, x_scale, weights, scale, order), x.float() * x_scale
    for expert, choices in enumerate(order.tensor_split(ends[:-1].tolist())):
        weight = weights[expert].float() * scale[expert]
        output[choices] = (rows[choices // (len(order) // len(x))] @ weight.T).to(output.dtype)
    return output


@grouped_product.register_fake
def _blank(
    x: Tensor, x_scale: Tensor, weights: Tensor, scale: Tensor, order: Tensor, *_: Tensor
) -> Tensor:
    return x.new_empty(order.shape[0], weights.shape[1], dtype=torch.bfloat16)
