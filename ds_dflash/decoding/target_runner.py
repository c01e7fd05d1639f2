"""Runs a transformers causal LM on the packed tokens of many sequences, with our KV cache.

The model's own code does everything but attention and recurrence. Before a model decodes, its
results through our cache are checked against its own forward pass.
"""

from collections.abc import Mapping, Sequence
from functools import partial
from itertools import pairwise
from typing import Any
from weakref import WeakKeyDictionary

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from transformers import AttentionInterface

from ds_dflash.compiler import Compiler
from ds_dflash.decoding.cache import FORWARD_CONTEXT, ForwardContext, KVCache, attend_cached
from ds_dflash.decoding.images import ImageInputs
from ds_dflash.decoding.recurrent import DeltaMixer, TransformersMixer
from ds_dflash.decoding.shared_weights import copy_sharing_weights, fuse_linears
from ds_dflash.device import made_current
from ds_dflash.errors import UserError
from ds_dflash.kernels.paged import NO_WINDOW, PAGE, BatchMetadata
from ds_dflash.target.architecture import (
    RECURRENT_LAYER,
    USE_A_SERVER,
    decodable_tokens,
    layer_list,
    layer_types,
    mixer_name,
    require_decodable,
)
from ds_dflash.target.packing import use_attention
from ds_dflash.target.self_check import LENGTHS, ReferencePass, random_tokens, refuse_on_failure

Windows = Mapping[int, int | None]
"""The sliding window, if any, of each layer that has attention, by the layer's index."""

_NO_IMAGES = ImageInputs()
_ATTENTION = "cached_pages"
"""The name under which ``_paged_attention`` is registered with transformers."""
_CHECKED: WeakKeyDictionary[Any, Windows] = WeakKeyDictionary()
"""The models that have passed ``check_decoding``, each with its result."""


def _paged_attention(
    module: Any, query: Tensor, key: Tensor, value: Tensor, *_: Any, **kwargs: Any
) -> tuple[Tensor, None]:
    """Implement transformers' attention interface, whose tensors are [1, heads, tokens, dim]."""
    scale = kwargs.get("scaling") or query.shape[-1] ** -0.5
    softcap = kwargs.get("softcap")
    sinks = kwargs.get("s_aux")  # transformers' name for attention sinks
    query, key, value = (part[0].transpose(0, 1) for part in (query, key, value))
    output = attend_cached(query, key, value, scale, module.cached_window, True, softcap, sinks)
    return output[None], None


AttentionInterface.register(_ATTENTION, _paged_attention)


def _run_layer(layer: nn.Module, x: Tensor, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
    # This calls the class's method, since ``TargetRunner`` replaces the layer's own ``forward``.
    return type(layer).forward(layer, x, *args, **kwargs)


class TargetRunner:
    """The target's forward pass for decoding. The caller can still use ``model`` as before."""

    def __init__(
        self,
        model: Any,
        windows: Windows,
        tapped: Sequence[int],  # the layers whose outputs a drafter reads
        compiler: Compiler,
        context_tokens: int = 0,
    ) -> None:
        self._model = copy_sharing_weights(model)
        self._tapped = tapped
        self._images = _NO_IMAGES
        self._tapped_states: dict[int, Tensor] = {}
        config = self._model.config.get_text_config()
        self._last_position = max(decodable_tokens(config) or NO_WINDOW, context_tokens) - 1
        self.layers = layer_list(self._model)
        self.is_recurrent = RECURRENT_LAYER in layer_types(config)
        self.uses_transformers_mixer = False
        """Whether any recurrent layer runs on transformers' code, for lack of a kernel of ours."""

        use_attention(self._model, _ATTENTION)
        compiled = compiler.with_dynamic_axis(_run_layer, axis=1)
        for index, (kind, layer) in enumerate(zip(layer_types(config), self.layers, strict=False)):
            # ``_paged_attention`` reads the window from whichever submodule calls it.
            for module in layer.modules():
                module.cached_window = windows.get(index) or NO_WINDOW
            mixer = _wrap_mixer(layer, config) if kind == RECURRENT_LAYER else None
            if isinstance(mixer, TransformersMixer):
                self.uses_transformers_mixer = True
                run = partial(_run_layer, layer)
            else:
                if compiler.backend != "none":
                    fuse_linears(layer)
                run = partial(compiled, layer)
            layer.forward = partial(self._run_and_tap, index, run)

    def __call__(
        self,
        tokens: Tensor,
        context: ForwardContext,
        logits_to_keep: Tensor | int = 0,
        images: ImageInputs = _NO_IMAGES,
    ) -> tuple[Tensor, list[Tensor]]:
        """Return the logits, and each tapped layer's output [tokens, hidden].

        ``logits_to_keep`` holds the indices of the tokens that get logits. By default all do.
        """
        # What a sequence computes after its end is dropped, but it must not run off a table of
        # position embeddings.
        positions = context.batch.positions if images.positions is None else images.positions
        positions = positions.clamp(max=self._last_position)
        self._images = images
        with context.active():
            output = self._model(
                tokens[None],
                position_ids=positions.unsqueeze(-2),
                use_cache=False,
                logits_to_keep=logits_to_keep,
            )
        self._images = _NO_IMAGES
        return output.logits[0], [self._tapped_states.pop(index) for index in self._tapped]

    def _run_and_tap(self, index: int, run: Any, x: Tensor, *args: Any, **kwargs: Any) -> Any:
        images = self._images
        if images.in_pass is None:
            output = run(x, args, kwargs)
        else:
            FORWARD_CONTEXT.get().two_way = images.two_way.get(index)
            x = images.in_pass.embed(x) if index == 0 else x
            output = images.in_pass.feed(index, run(x, args, kwargs))
        if index in self._tapped:
            states = output[0] if isinstance(output, tuple) else output
            if states.dim() != 3:
                raise UserError(
                    "The target's layers pass on several residual streams, "
                    "which no drafter can read."
                )
            self._tapped_states[index] = states[0]
        return output


def _wrap_mixer(layer: nn.Module, config: Any) -> nn.Module:
    """Replace a recurrent layer's mixer with one that uses our cache, and return the new one.

    A *mixer* is transformers' word for the module that such a layer has in place of attention.
    """
    name = mixer_name(layer)
    mixer = getattr(layer, name)
    wrapped = DeltaMixer(mixer) if DeltaMixer.suits(mixer) else TransformersMixer(mixer, config)
    setattr(layer, name, wrapped)
    return wrapped


def check_decoding(model: Any) -> Windows:
    """Refuse a model that we would decode differently, and return its sliding windows.

    They are read from the masks of the model's own forward pass. Each model is checked only once.
    """
    if model not in _CHECKED:
        require_decodable(model)
        config = model.config.get_text_config()
        device = model.device
        with (
            refuse_on_failure(config.model_type, "decoded here", USE_A_SERVER),
            made_current(device),
        ):
            tokens = random_tokens(config.vocab_size, device)
            _CHECKED[model] = _compare_with_own_pass(copy_sharing_weights(model).eval(), tokens)
    return _CHECKED[model]


def _compare_with_own_pass(model: Any, tokens: Tensor) -> Windows:
    """Raise if decoding ``tokens`` differs from the model's own pass. Return its sliding windows.

    ``tokens`` holds a few short sequences, of ``LENGTHS``. They go through our cache in three
    passes: a prefill, several tokens as in a draft, and a single token.
    """
    device = tokens.device
    reference = ReferencePass(model, dict(enumerate(layer_list(model))), {"input_ids": tokens})
    runner = TargetRunner(model, reference.windows, (), Compiler("none", device))
    reference.layers = dict(enumerate(runner.layers))

    # Sequence i has batch slot i + 1, and the one page of that number.
    assert max(LENGTHS) <= PAGE
    cache = KVCache(pages=len(LENGTHS) + 1, slots=len(LENGTHS) + 1)
    lengths = torch.tensor(LENGTHS, device=device)
    slots = torch.arange(1, len(LENGTHS) + 1, device=device)
    sequence = torch.arange(len(LENGTHS), device=device).repeat_interleave(lengths)  # of each token
    positions = torch.cat([torch.arange(length) for length in LENGTHS]).to(device)
    cache_indices = slots[sequence] * PAGE + positions

    lens_between_passes = [torch.zeros_like(lengths), lengths // 4, lengths - 1, lengths]
    for cached_lens, seq_lens in pairwise(lens_between_passes):
        in_pass = (cached_lens[sequence] <= positions) & (positions < seq_lens[sequence])
        indices = in_pass.nonzero()[:, 0]
        query_lens = seq_lens - cached_lens
        batch = BatchMetadata(
            page_table=slots[:, None].clone(),
            query_starts=F.pad(query_lens.cumsum(0), (1, 0)),
            seq_lens=seq_lens,
            positions=positions[indices],
            cache_indices=cache_indices[indices],
            max_query_len=int(query_lens.max()),
        )
        context = ForwardContext(cache, "target", batch, slots)
        # The reversed order shows up a model that ignores ``logits_to_keep``.
        logits_to_keep = torch.arange(len(indices), device=device).flip(0)
        with reference.comparing(indices):
            logits, _ = runner(tokens[indices], context, logits_to_keep)
        reference.compare("the head", logits, reference.logits[indices[logits_to_keep]])
    return reference.windows
