"""A run of the target's layers, applied to packed rows."""

from collections.abc import Callable, Sequence
from functools import partial
from itertools import islice
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor, nn

from ds_dflash.config.models import TargetConfig
from ds_dflash.device import to_device
from ds_dflash.kernels.precision import DTYPES
from ds_dflash.kernels.softmax import summarise, top_ids
from ds_dflash.target import packing
from ds_dflash.target.fp8_layers import cast_to_fp8
from ds_dflash.target.outline import RECURRENT_LAYER, Absent, layer_list, layer_types, rope_switch
from ds_dflash.target.packed_delta import PackedDelta, RowPositions, is_delta_mixer, tune_kernels
from ds_dflash.target.parts import Parts
from ds_dflash.target.self_check import LENGTHS, TOKENS, OwnPass, refusing, trial_tokens

Compiler = Callable[[Callable[..., Any]], Callable[..., Any]]
_HEAD_CHUNK, _HEAD_LOGITS = 1024, 1 << 28
"""Tokens whose logits exist at once. A small vocabulary gets a multiple, within so many logits."""
_Sight = int | type[nn.Module] | None
"""How a layer sees earlier tokens: within a window, through a recurrent mixer of this kind, or all of them."""


def _run_layer(layer: nn.Module, x: Tensor, arguments: dict[str, Any]) -> Tensor:
    return layer.forward(x, **arguments)


def _run_mlp(mlp: nn.Module, x: Tensor) -> Tensor:
    return type(mlp).forward(mlp, x)


class Stage:
    """The model's own code embeds the tokens, computes rotary angles and applies the head; we run the layers.

    ``layers`` may go past the last tapped layer. Those run only when logits are wanted. A model whose own forward
    pass gives something else than this stage does is refused.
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
        self.device, self.sparse = device, False
        self.dtype = DTYPES[target.precision or "bf16"]
        self.taps = [index for index in taps if index in layers]
        parts = Parts(target, self.dtype, device)
        self._model = parts.shell(layers.start == 0, head)
        if layers.start > 0:
            self._model.set_input_embeddings(Absent())
        self._decoder, self._config = (
            self._model.to(device).get_decoder(),
            self._model.config.get_text_config(),
        )
        self._types, self._recorders = layer_types(self._config), list(layer_list(self._model))
        self._layers: dict[int, Any] = {}
        for index in layers:
            # Layers arrive one at a time, so FP8 never needs room for all of them in bf16.
            self._layers[index] = layer = parts.layer(index, self._config)
            if target.precision == "fp8":
                cast_to_fp8(layer)
        # The check runs plain code, since its short row would need graphs of its own.
        self._run_layer: Callable[..., Any] = _run_layer
        with refusing(self._config.model_type, "run on packed rows", "See docs/targets.md."):
            for mixer in islice(
                filter(is_delta_mixer, nn.ModuleList(self._layers.values()).modules()), 1
            ):
                tune_kernels(mixer)
            given = self._trial_input(layers.start == 0)
            own = self._run_own_forward(given)
            self._adapt_to_rows(own)
            self._check(own, given, head)
        self.sparse, self._run_layer, run_mlp = sparse, compiler(_run_layer), compiler(_run_mlp)
        for index, layer in self._layers.items():
            if self._sights[index] is packing.PerConversation:
                # Conversations differ in length, so of such a layer only the MLP has static shapes to compile.
                layer.mlp.forward = partial(run_mlp, layer.mlp)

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
        self._decoder(
            **inputs, position_ids=to_device(positions, self.device)[None], use_cache=False
        )
        x = self._recorders[0].stream if incoming is None else incoming[None]
        masks = {
            sight: self._mask(sight, positions)
            for sight in {self._sights[index] for index in self._layers}
        }
        for index, layer in self._layers.items():
            between_layers()
            run = _run_layer if self._sights[index] is packing.PerConversation else self._run_layer
            x = run(
                layer,
                x,
                self._recorders[index].arguments | {"attention_mask": masks[self._sights[index]]},
            )
            if index in self.taps:
                features[self.taps.index(index)].copy_(x[0])
        return x[0]

    @torch.no_grad()
    def predict(self, stream: Tensor, ids: Tensor, probs: Tensor) -> None:
        """Fill ``ids`` and ``probs`` [tokens, k] with the most likely next tokens, given the last layer's output."""
        chunk = _HEAD_CHUNK * max(_HEAD_LOGITS // (_HEAD_CHUNK * self._config.vocab_size), 1)
        for states, some_ids, some_probs in zip(
            *(part.split(chunk) for part in (stream, ids, probs)), strict=True
        ):
            logits = self._logits(states)
            lse, best = summarise(logits)
            top = best[:, None] if ids.shape[1] == 1 else top_ids(logits, ids.shape[1])
            some_ids.copy_(top)
            some_probs.copy_((logits.gather(1, top) - lse[:, None]).exp())

    def shorten(self, stop: int) -> None:
        """Free the head and the layers from ``stop`` on, for a run that needs no more logits."""
        self._layers = {index: layer for index, layer in self._layers.items() if index < stop}
        self._model.set_output_embeddings(Absent())

    def _logits(self, states: Tensor) -> Tensor:
        self._recorders[-1].result = states[None]
        logits = self._model(inputs_embeds=states[None], use_cache=False).logits[0]
        self._recorders[-1].result = None
        return logits

    def _mask(self, sight: _Sight, positions: NDArray[np.int64]) -> Any:
        if sight is PackedDelta:
            return RowPositions(to_device(positions, self.device), torch.tensor(positions))
        if isinstance(sight, type):
            return packing.conversation_lengths(positions)
        return packing.row_mask(positions, sight, self.device, self.sparse)

    def _trial_input(self, embeds: bool) -> dict[str, Tensor]:
        if embeds:
            return {"input_ids": trial_tokens(self._config.vocab_size, self.device)}
        stream = torch.randn(
            TOKENS, self._config.hidden_size, generator=torch.Generator().manual_seed(0)
        )
        return {"inputs_embeds": stream.to(self.device, self.dtype)}

    def _run_own_forward(self, given: dict[str, Tensor]) -> OwnPass:
        """With this stage's layers in their places, and the others passing the stream on."""
        places = layer_list(self._model)
        for index, layer in self._layers.items():
            places[index] = layer
        own = OwnPass(self._model, self._layers, given)
        packing.use_attention(self._model, packing.ATTENTION)
        for index in self._layers:
            places[index] = self._recorders[index]
        return own

    def _adapt_to_rows(self, own: OwnPass) -> None:
        self._sights: dict[int, _Sight] = {}
        for index, layer in self._layers.items():
            self._sights[index] = own.windows.get(index)
            if self._types[index] == RECURRENT_LAYER:
                kind = PackedDelta if is_delta_mixer(layer.linear_attn) else packing.PerConversation
                self._sights[index], layer.linear_attn = kind, kind(layer.linear_attn)
        if rope_switch(self._config):
            self._decoder.rotary_emb = packing.AnglesPerConversation(self._decoder.rotary_emb)

    def _check(self, own: OwnPass, given: dict[str, Tensor], head: bool) -> None:
        tokens, incoming = given.get("input_ids", torch.zeros(TOKENS)).cpu().numpy(), None
        if "inputs_embeds" in given:
            # A model may scale the embeddings that it is given.
            self._decoder(inputs_embeds=given["inputs_embeds"][None], use_cache=False)
            incoming = self._recorders[0].stream[0]
        positions = np.concatenate([np.arange(length) for length in LENGTHS])
        features = torch.empty(len(self.taps), TOKENS, self._config.hidden_size, device=self.device)
        with own.following(torch.arange(TOKENS, device=self.device)):
            stream = self.run(tokens, positions, incoming, features)
        own.compare(f"layer {max(self._layers)}", stream, own.output_of(max(self._layers)))
        if head:
            own.compare("the head", self._logits(stream), own.logits)
