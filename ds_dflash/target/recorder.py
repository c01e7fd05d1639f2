"""Learning what a model's own code passes to its layers, without running them."""

import inspect
from itertools import pairwise
from typing import Any

import torch
from torch import Tensor, nn

from ds_dflash.errors import reason
from ds_dflash.target.outline import Absent
from ds_dflash.target.packing import ATTENTION, use_attention
from ds_dflash.torch_private import tensors_in


class Recorder(Absent):
    """Takes the place of a ``layer``. It keeps all arguments but the stream by their names."""

    def __init__(self, layer: nn.Module) -> None:
        super().__init__()
        # Some models ask a layer what kind it is.
        vars(self).update(
            {key: value for key, value in vars(layer).items() if isinstance(value, str | int)}
        )
        self._names = list(inspect.signature(type(layer).forward).parameters)[2:]
        self.stream: Any = None
        self.arguments: dict[str, Any] = {}
        self.result: Tensor | None = None

    def forward(self, hidden_states: Tensor, *args: Any, **kwargs: Any) -> Tensor:
        self.stream, self.arguments = (
            hidden_states,
            dict(zip(self._names, args, strict=False)) | kwargs,
        )
        return hidden_states if self.result is None else self.result


def obstacle_to_stages(skeleton: Any, layers: nn.ModuleList) -> str | None:
    """Why the layers could not be run one after another on the residual stream alone. It uses up the ``skeleton``."""
    tokens, width = (
        torch.zeros(1, 3, dtype=torch.long),
        skeleton.get_input_embeddings().weight.shape[1],
    )
    recorders = [Recorder(layer) for layer in layers]
    for index, recorder in enumerate(recorders):
        # Whatever is computed from a stream will need a gradient.
        layers[index], recorder.result = (
            recorder,
            torch.full((1, 3, width), index + 1.0, requires_grad=True),
        )
    for module in skeleton.modules():
        for name, parameter in list(module.named_parameters(recurse=False)):
            setattr(
                module,
                name,
                nn.Parameter(torch.zeros(()).expand(parameter.shape), requires_grad=False),
            )
        for name, buffer in list(module.named_buffers(recurse=False)):
            setattr(module, name, torch.zeros_like(buffer, device="cpu"))
    skeleton.get_input_embeddings().register_forward_hook(
        lambda _, __, output: output.clone().requires_grad_()
    )
    use_attention(skeleton.eval(), ATTENTION)
    try:
        with torch.enable_grad():
            skeleton.get_decoder()(
                input_ids=tokens, position_ids=torch.arange(3)[None], use_cache=False
            )
    except Exception as error:
        return f"its code needs more of a layer than its output ({reason(error)})"
    given = tensors_in([recorder.arguments for recorder in recorders])
    if any(leaf.requires_grad or leaf is tokens for leaf in given):
        return "its layers get more of the tokens than the residual stream"
    if any(after.stream is not before.result for before, after in pairwise(recorders)):
        return "its code does not hand a layer's output to the next as it is"
    return None
