"""A pipeline stage: consecutive layers of the target, applied to packed rows."""

from collections.abc import Callable, Sequence
from contextlib import nullcontext
from functools import partial
from itertools import accumulate, pairwise
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor, nn

from ds_dflash.compiler import Compiler
from ds_dflash.config.models import Precision
from ds_dflash.device import to_device
from ds_dflash.images.table import without_image_ids
from ds_dflash.kernels.softmax import summarise, top_ids
from ds_dflash.target.architecture import (
    RECURRENT_LAYER,
    Placeholder,
    layer_list,
    layer_types,
    rope_switch,
)
from ds_dflash.target.fp8_layers import cast_to_fp8
from ds_dflash.target.linear_attention import (
    PackedDelta,
    RowPositions,
    autotune_kernels,
    autotune_kernels_with_past,
    is_delta_mixer,
)
from ds_dflash.target.loading import PartLoader
from ds_dflash.target.packing import (
    PACKED_ATTENTION,
    MixerPerConversation,
    RotaryPerConversation,
    conversation_lengths,
    row_mask,
    two_way_mask,
    use_attention,
)
from ds_dflash.target.past import ChunkedPass, ChunkMask, Past
from ds_dflash.target.past_facts import USE_ONE_ROW
from ds_dflash.target.self_check import (
    CHUNKED_PASSES,
    LENGTHS,
    TOKENS,
    ReferencePass,
    random_tokens,
    refuse_on_failure,
)
from ds_dflash.target.vision import PassImages, Span, Vision

_HEAD_CHUNK = 1024
"""The LM head is applied to this many tokens at a time, to bound the memory of their logits."""
_HEAD_LOGITS = 1 << 28
"""With a small vocabulary it takes a multiple of that many tokens, up to this many logits."""
_MaskKind = int | type[nn.Module] | None
"""What decides a layer's mask. For attention it is the sliding window, or None without one. For a
recurrent layer it is the class that wraps its *mixer*, the module in attention's place."""


def split_layers(costs: Sequence[float], stages: int) -> list[range]:
    """Give each stage one or more consecutive layers, so that the highest total cost is least."""
    count = len(costs)
    sums = [0.0, *accumulate(costs)]
    # For the first n layers and the stages so far: the least highest cost, and its boundaries.
    best: dict[int, tuple[float, tuple[int, ...]]] = {0: (0.0, (0,))}
    for stage in range(1, stages + 1):
        previous = best
        best = {}
        for stop in range(stage, count + 1):
            best[stop] = min(
                (max(highest, sums[stop] - sums[start]), (*boundaries, stop))
                for start, (highest, boundaries) in previous.items()
                if start < stop
            )
    _, boundaries = best[count]
    return [range(start, stop) for start, stop in pairwise(boundaries)]


def _whole_spans(tokens: NDArray[np.int64], positions: NDArray[np.int64]) -> list[Span]:
    """The spans of a row in which no conversation has images before the row's start."""
    parts = np.split(tokens, np.flatnonzero(np.diff(positions) != 1) + 1)
    firsts = positions[np.cumsum([0, *map(len, parts[:-1])])].tolist()
    return [
        Span(np.pad(part, (first, 0)), first, first + len(part))
        for part, first in zip(parts, firsts, strict=True)
    ]


def _run_layer(layer: nn.Module, x: Tensor, arguments: dict[str, Any]) -> Tensor:
    return layer.forward(x, **arguments)


def _run_layer_on_chunks(layer: nn.Module, x: Tensor, arguments: dict[str, Any]) -> Tensor:
    # A function of its own, since torch allows each only a few graphs.
    return layer.forward(x, **arguments)


def _run_mlp(mlp: nn.Module, x: Tensor) -> Tensor:
    return type(mlp).forward(mlp, x)


class Stage:
    """Runs some of the target's layers, and returns the hidden states of those that are tapped.

    The model's own code embeds the tokens, computes rotary angles and applies the head, with a
    placeholder for each layer. We run the layers, with the arguments that their placeholders got. A
    model is refused if its own forward pass gives other results (see self_check.py).

    ``taps`` are the indices of the tapped layers, and ``head`` says whether to load the LM head.
    ``layers`` may go past the last tapped layer. Those run only while logits are wanted.
    Rows with images need a ``vision``.
    """

    def __init__(
        self,
        loader: PartLoader,
        layers: range,
        taps: Sequence[int],
        head: bool,
        precision: Precision,
        compiler: Compiler,
        vision: Vision | None = None,
    ) -> None:
        self.vision = vision
        self.device = loader.device
        self.dtype = loader.dtype
        self.taps = [index for index in taps if index in layers]
        self._is_first = layers.start == 0
        self._model = loader.load_without_layers(embedding=self._is_first, head=head)
        if not self._is_first:
            # The embedding was loaded all the same if the head is tied to it.
            self._model.set_input_embeddings(Placeholder())
        self._decoder = self._model.to(self.device).get_decoder()
        self._config = self._model.config.get_text_config()
        self._placeholders = list(layer_list(self._model))
        self._layers: dict[int, Any] = {}
        for index in layers:
            # Layers arrive one at a time, so FP8 never needs room for all of them in bf16.
            self._layers[index] = loader.load_layer(index, self._config)
            if precision == "fp8":
                cast_to_fp8(self._layers[index])
        self._mask_kinds: dict[int, _MaskKind] = {}
        self._past: Past | None = None

        # The self-check runs uncompiled, since its short row would need graphs of its own.
        self._sparse = False
        self._run_layer: Callable[..., Any] = _run_layer
        model_type = self._config.model_type
        with refuse_on_failure(model_type, "run on packed rows", "See docs/targets.md."):
            self._autotune(autotune_kernels)
            inputs = self._self_check_inputs()
            reference = self._run_reference(inputs)
            self._adapt_to_packed_rows(reference.windows)
            self._compare_with(reference, inputs, head)
        self._compile(compiler)

    def reserve_past(self, tokens: int, row_tokens: int) -> None:
        """Allocate the past for conversations of up to ``tokens`` positions, to run on chunks.

        A model is refused if chunks give other results than its own forward pass.
        """
        # The last chunk of a pass may be padding, of up to a whole row.
        self._past = Past(max(tokens, row_tokens, TOKENS))
        action = "run on conversations longer than a row"
        refusal = refuse_on_failure(self._config.model_type, action, USE_ONE_ROW)
        with refusal, torch.compiler.set_stance("force_eager"):
            self._autotune(autotune_kernels_with_past)
            inputs = self._self_check_inputs()
            self._compare_chunks_with(self._run_reference(inputs), inputs)

    @torch.no_grad()
    def run(
        self,
        tokens: NDArray[np.int64],
        positions: NDArray[np.int64],
        incoming: Tensor | None,
        features: Tensor,
        between_layers: Callable[[], None] = lambda: None,
        chunks: Sequence[tuple[int, int, bool, int]] | None = None,
        spans: Sequence[Span] | None = None,
    ) -> Tensor:
        """Run one row, and return the residual stream [tokens, hidden] after the last layer.

        ``incoming`` is the stream from the stage before; the first stage has none. The outputs of
        this stage's tapped layers are written to ``features`` [taps, tokens, hidden].
        ``between_layers`` is called before each layer and image, so that transfers can go on.

        With ``chunks``, the row is those ``Chunk``s end to end, and ``reserve_past`` must have been
        called. Without, it holds whole conversations, and the past is neither read nor changed.
        If the chunks' conversations have images, ``spans`` gives each chunk within its own.
        """
        chunked_pass = None
        if chunks is not None:
            assert self._past is not None, "reserve_past was not called"
            chunked_pass = self._past.begin_pass(chunks)
            assert len(chunked_pass.offsets) == len(positions), "the chunks do not fill the row"
        images = PassImages()
        if self.vision:
            images = self.vision.for_pass(spans or _whole_spans(tokens, positions), between_layers)
            tokens = without_image_ids(tokens)
        if incoming is None:
            inputs = {"input_ids": to_device(tokens, self.device)[None]}
        else:
            inputs = {"inputs_embeds": incoming[None]}
        rotary_positions = positions if images.positions is None else images.positions
        position_ids = to_device(rotary_positions, self.device).unsqueeze(-2)
        with chunked_pass.active() if chunked_pass else nullcontext():
            # This hands each placeholder its layer's arguments.
            self._decoder(**inputs, position_ids=position_ids, use_cache=False)
            if incoming is None:
                x = images.embed(self._placeholders[0].hidden_states)
            else:
                x = incoming[None]
            masks = self._make_masks(positions, chunked_pass, images)
            for index in self._layers:
                between_layers()
                x = images.feed(index, self._apply_layer(index, x, masks[index], chunked_pass))
                if index in self.taps:
                    features[self.taps.index(index)].copy_(x[0])
        return x[0]

    @torch.no_grad()
    def predict(self, stream: Tensor, ids: Tensor, probs: Tensor) -> None:
        """Fill ``ids`` and ``probs`` [tokens, k] with the most likely next tokens.

        ``stream`` [tokens, hidden] is the output of the target's last layer.
        """
        chunk = _HEAD_CHUNK * max(_HEAD_LOGITS // (_HEAD_CHUNK * self._config.vocab_size), 1)
        chunks = zip(stream.split(chunk), ids.split(chunk), probs.split(chunk), strict=True)
        for states, chunk_ids, chunk_probs in chunks:
            logits = self._logits(states)
            log_sum_exp, best = summarise(logits)
            top = best[:, None] if ids.shape[1] == 1 else top_ids(logits, ids.shape[1])
            chunk_ids.copy_(top)
            chunk_probs.copy_((logits.gather(1, top) - log_sum_exp[:, None]).exp())

    def shorten(self, stop: int) -> None:
        """Free the head and the layers from ``stop`` on, for a run that needs no more logits."""
        self._layers = {index: layer for index, layer in self._layers.items() if index < stop}
        self._model.set_output_embeddings(Placeholder())
        if self._past is not None:
            self._past.free_layers(stop)

    def _apply_layer(
        self, index: int, x: Tensor, mask: Any, chunked_pass: ChunkedPass | None
    ) -> Tensor:
        kind = self._mask_kinds[index]
        run_layer = self._run_layer
        if chunked_pass is not None:
            chunked_pass.enter_layer(index, window=kind if isinstance(kind, int) else None)
            run_layer = self._run_layer_on_chunks
        if kind is MixerPerConversation:
            run_layer = _run_layer
        arguments = self._placeholders[index].arguments | {"attention_mask": mask}
        return run_layer(self._layers[index], x, arguments)

    def _logits(self, states: Tensor) -> Tensor:
        """Apply the model's own final norm and head, by having its last layer return ``states``."""
        self._placeholders[-1].output = states[None]
        logits = self._model(inputs_embeds=states[None], use_cache=False).logits[0]
        self._placeholders[-1].output = None
        return logits

    def _make_masks(
        self, positions: NDArray[np.int64], chunked_pass: ChunkedPass | None, images: PassImages
    ) -> dict[int, Any]:
        """Each layer's mask. Layers of one kind share theirs."""
        if chunked_pass is not None:
            assert not images.runs, "packing keeps such images out of chains"
            mask = ChunkMask(to_device(chunked_pass.offsets, self.device))
            return dict.fromkeys(self._layers, mask)
        two_way = self.vision.rules.two_way_layers if self.vision else ()
        kinds = {index: (self._mask_kinds[index], index in two_way) for index in self._layers}
        masks = {key: self._make_mask(*key, positions, images) for key in set(kinds.values())}
        return {index: masks[key] for index, key in kinds.items()}

    def _make_mask(
        self, kind: _MaskKind, is_two_way: bool, positions: NDArray[np.int64], images: PassImages
    ) -> Any:
        if kind is PackedDelta:
            return RowPositions(to_device(positions, self.device), torch.tensor(positions))
        if isinstance(kind, type):
            return conversation_lengths(positions)
        if is_two_way:
            # Rows without an image get this form too, so that all have the same graph.
            runs = [(run.first, run.first + run.length) for run in images.runs]
            return two_way_mask(positions, kind, runs, self.device, self._sparse)
        return row_mask(positions, kind, self.device, self._sparse)

    def _autotune(self, tune: Callable[[Any], None]) -> None:
        modules = nn.ModuleList(self._layers.values()).modules()
        mixer = next(filter(is_delta_mixer, modules), None)
        if mixer is not None:
            tune(mixer)

    def _self_check_inputs(self) -> dict[str, Tensor]:
        if self._is_first:
            return {"input_ids": random_tokens(self._config.vocab_size, self.device)}
        generator = torch.Generator().manual_seed(0)
        stream = torch.randn(TOKENS, self._config.hidden_size, generator=generator)
        return {"inputs_embeds": stream.to(self.device, self.dtype)}

    def _run_reference(self, inputs: dict[str, Tensor]) -> ReferencePass:
        """Run the model's own forward pass, with this stage's layers put in for the duration."""
        model_layers = layer_list(self._model)
        wrappers = {}
        for index, layer in self._layers.items():
            model_layers[index] = layer
            if isinstance(self._mask_kinds.get(index), type):
                wrappers[layer] = layer.linear_attn
                layer.linear_attn = layer.linear_attn.mixer
        reference = ReferencePass(self._model, self._layers, inputs)
        use_attention(self._model, PACKED_ATTENTION)
        for index in self._layers:
            model_layers[index] = self._placeholders[index]
        for layer, wrapper in wrappers.items():
            layer.linear_attn = wrapper
        return reference

    def _adapt_to_packed_rows(self, windows: dict[int, int | None]) -> None:
        """Wrap the modules that would let one conversation affect the next."""
        types = layer_types(self._config)
        for index, layer in self._layers.items():
            if types[index] == RECURRENT_LAYER:
                if is_delta_mixer(layer.linear_attn):
                    layer.linear_attn = PackedDelta(layer.linear_attn)
                else:
                    layer.linear_attn = MixerPerConversation(layer.linear_attn, self._config)
                self._mask_kinds[index] = type(layer.linear_attn)
            else:
                self._mask_kinds[index] = windows.get(index)
        if rope_switch(self._config):
            self._decoder.rotary_emb = RotaryPerConversation(self._decoder.rotary_emb)

    def _compare_with(
        self, reference: ReferencePass, inputs: dict[str, Tensor], head: bool
    ) -> None:
        """Run the reference's conversations as one packed row, and raise if the results differ."""
        tokens, incoming = self._self_check_row(inputs)
        positions = np.concatenate([np.arange(length) for length in LENGTHS])
        features = torch.empty(len(self.taps), TOKENS, self._config.hidden_size, device=self.device)
        with reference.comparing(torch.arange(TOKENS, device=self.device)):
            stream = self.run(tokens, positions, incoming, features)
        last = max(self._layers)
        reference.compare(f"layer {last}", stream, reference.output_of(last))
        if head:
            reference.compare("the head", self._logits(stream), reference.logits)

    def _compare_chunks_with(self, reference: ReferencePass, inputs: dict[str, Tensor]) -> None:
        """Run the reference's first conversation in chunks, and raise if the results differ."""
        tokens, incoming = self._self_check_row(inputs)
        last = max(self._layers)
        for chunks in CHUNKED_PASSES:
            positions = np.concatenate([chunk.start + np.arange(chunk.length) for chunk in chunks])
            indices = to_device(positions, self.device)
            size = (len(self.taps), len(positions), self._config.hidden_size)
            features = torch.empty(size, device=self.device)
            stream = None if incoming is None else incoming[indices]
            with reference.comparing(indices):
                stream = self.run(tokens[positions], positions, stream, features, chunks=chunks)
            reference.compare(f"layer {last}", stream, reference.output_of(last)[indices])

    def _self_check_row(self, inputs: dict[str, Tensor]) -> tuple[NDArray[np.int64], Tensor | None]:
        """The tokens and the incoming stream that ``run`` takes for the reference's ``inputs``."""
        if "input_ids" in inputs:
            return inputs["input_ids"].cpu().numpy(), None
        # A model may scale the embeddings that it is given.
        self._decoder(inputs_embeds=inputs["inputs_embeds"][None], use_cache=False)
        return np.zeros(TOKENS, np.int64), self._placeholders[0].hidden_states[0]

    def _compile(self, compiler: Compiler) -> None:
        self._sparse = compiler.sparse
        self._run_layer = compiler(_run_layer)
        self._run_layer_on_chunks = compiler(_run_layer_on_chunks)
        run_mlp = compiler(_run_mlp)
        for index, layer in self._layers.items():
            if self._mask_kinds[index] is MixerPerConversation:
                # Conversations differ in length, so only the MLP has static shapes to compile.
                layer.mlp.forward = partial(run_mlp, layer.mlp)
