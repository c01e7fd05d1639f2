"""A run of the target's layers, applied to packed rows."""

from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor, nn

from ds_dflash.config.models import TargetConfig
from ds_dflash.kernels.fp8 import FrozenLinear
from ds_dflash.kernels.precision import DTYPES
from ds_dflash.kernels.softmax import summarise, top_ids
from ds_dflash.kernels.transfer import to_device
from ds_dflash.target import packing
from ds_dflash.target.facts import RECURRENT_LAYER, fp8_linears, layer_types
from ds_dflash.target.parts import Absent, Parts

Compiler = Callable[[Callable[..., Any]], Callable[..., Any]]
_HEAD_CHUNK = 1024


class _Recorder(nn.Module):
    """Takes a layer's place in the model, to learn what the model would have passed to it."""

    def __init__(self) -> None:
        super().__init__()
        self.call: Any = None
        self.result: Tensor | None = None

    def forward(self, x: Tensor, *args: Any, **kwargs: Any) -> Tensor:
        self.call = x, args, kwargs
        return x if self.result is None else self.result


def _run_layer(layer: nn.Module, x: Tensor, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Tensor:
    return layer.forward(x, *args, **kwargs)


def _run_mlp(mlp: nn.Module, x: Tensor) -> Tensor:
    return type(mlp).forward(mlp, x)


class Stage:
    """The model's own code embeds the tokens, computes rotary angles and applies the head; we run the layers.

    ``layers`` may go past the last tapped layer. Those run only when logits are wanted.
    """

    def __init__(
        self,
        target: TargetConfig,
        layers: range,
        taps: Sequence[int],
        head: bool,
        device: torch.device,
        compiler: Compiler,
        sparse: bool,
    ) -> None:
        self.device, self.sparse = device, sparse
        self.dtype = DTYPES[target.precision or "bf16"]
        self.taps = [index for index in taps if index in layers]
        parts = Parts(target, self.dtype, device)
        self._model = parts.shell(layers.start == 0, head)
        self._decoder = self._model.get_decoder()
        self._config = self._model.config.get_text_config()
        self._config._attn_implementation = packing.ATTENTION
        self._types = layer_types(self._config)
        self._run_layer, self._run_mlp = compiler(_run_layer), compiler(_run_mlp)
        self._layers = {index: self._adopt(parts.layer(index), index, target.precision == "fp8") for index in layers}
        self._recorders = [_Recorder() for _ in self._types]
        self._decoder.layers = nn.ModuleList(self._recorders)
        if layers.start > 0:
            self._model.set_input_embeddings(Absent())
        self._model.to(device)

    def _adopt(self, layer: Any, index: int, use_fp8: bool) -> nn.Module:
        """Layers arrive one at a time, so FP8 never needs room for all of them in bf16."""
        for module in layer.modules():
            if hasattr(module, "config"):
                module.config = self._config
        if use_fp8:
            for name, linear in fp8_linears(layer).items():
                layer.set_submodule(name, FrozenLinear(linear))
        if self._types[index] == RECURRENT_LAYER:
            # Conversations differ in length, so of such a layer only the MLP has static shapes to compile.
            layer.linear_attn = packing.PerConversation(layer.linear_attn)
            layer.mlp.forward = lambda x: self._run_mlp(layer.mlp, x)
        return layer

    @torch.no_grad()
    def run(
        self,
        tokens: NDArray[np.int64],
        positions: NDArray[np.int64],
        incoming: Tensor | None,
        features: Tensor,
        between_layers: Callable[[], None] = lambda: None,
    ) -> Tensor:
        """Fill ``features`` [own taps, tokens, H] and return the residual stream [tokens, H] after the last layer.

        ``incoming`` is the stream from the stage before; the first stage has none.
        """
        inputs = (
            {"input_ids": to_device(tokens, self.device)[None]}
            if incoming is None
            else {"inputs_embeds": incoming[None]}
        )
        self._decoder(**inputs, position_ids=to_device(positions, self.device)[None], use_cache=False)
        x = self._recorders[0].call[0] if incoming is None else incoming[None]
        masks = {kind: self._mask(kind, positions) for kind in {self._types[index] for index in self._layers}}
        for index, layer in self._layers.items():
            between_layers()
            kind = self._types[index]
            _, args, kwargs = self._recorders[index].call
            run = _run_layer if kind == RECURRENT_LAYER else self._run_layer
            x = run(layer, x, args, {**kwargs, "attention_mask": masks[kind]})
            if index in self.taps:
                features[self.taps.index(index)].copy_(x[0])
        return x[0]

    @torch.no_grad()
    def predict(self, stream: Tensor, ids: Tensor, probs: Tensor) -> None:
        """Fill ``ids`` and ``probs`` [tokens, k] with the most likely next tokens, given the last layer's output."""
        for states, some_ids, some_probs in zip(
            *(part.split(_HEAD_CHUNK) for part in (stream, ids, probs)), strict=True
        ):
            self._recorders[-1].result = states[None]
            logits = self._model(inputs_embeds=states[None], use_cache=False).logits[0]
            lse, best = summarise(logits)
            top = best[:, None] if ids.shape[1] == 1 else top_ids(logits, ids.shape[1])
            some_ids.copy_(top)
            some_probs.copy_((logits.gather(1, top) - lse[:, None]).exp())
        self._recorders[-1].result = None

    def shorten(self, stop: int) -> None:
        """Free the head and the layers from ``stop`` on, for a run that needs no more logits."""
        self._layers = {index: layer for index, layer in self._layers.items() if index < stop}
        self._model.set_output_embeddings(Absent())

    def _mask(self, kind: str, positions: NDArray[np.int64]) -> Any:
        if kind == RECURRENT_LAYER:
            return packing.conversation_lengths(positions)
        window = self._config.sliding_window if kind == "sliding_attention" else None
        return packing.row_mask(positions, window, self.device, self.sparse)
