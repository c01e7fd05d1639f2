"""A transformers model's two forward passes over slots: filling some with prompts, and advancing all by a token."""

import inspect
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor
from torch.nn.attention import SDPBackend, sdpa_kernel
from transformers import DynamicCache

from ds_dflash.errors import UserError
from ds_dflash.generation.slot_attention import IMPLEMENTATION, PADDING, SlotBuffers, SlotPass

_LAYER_TYPES = {"full_attention", "sliding_attention", "linear_attention"}
# cuDNN is left out because it builds a plan for every new shape, and prompts come in all shapes.
_KERNELS = [SDPBackend.FLASH_ATTENTION, SDPBackend.EFFICIENT_ATTENTION, SDPBackend.MATH]
_USE_A_SERVER = "serve it with another engine and set generate.endpoint"


class _RecurrentCache(DynamicCache):
    """Holds only the states of recurrent layers. Keys and values go on to the slot buffers."""

    def update(self, key: Tensor, value: Tensor, *_: Any, **__: Any) -> tuple[Tensor, Tensor]:
        return key, value

    def states(self) -> list[Tensor]:
        """Every state, with one row for each row of the batch."""
        kinds = [getattr(layer, name, {}) for layer in self.layers for name in ("conv_states", "recurrent_states")]
        return [state for kind in kinds for state in kind.values() if state is not None]


class SlotModel:
    """Keeps every tensor of the decode step at a fixed address, so that a GPU can replay the step as a graph."""

    @torch.no_grad()
    def __init__(self, model: Any, slots: int, context_tokens: int, cuda_graphs: bool) -> None:
        if unknown := set(getattr(model.config.get_text_config(), "layer_types", None) or ()) - _LAYER_TYPES:
            raise UserError(f"generate cannot run the target's {min(unknown)} layers; {_USE_A_SERVER}.")
        self.device: torch.device = model.device
        self._model, self._context_tokens = model, context_tokens
        self._cache_keyword = "cache" if "cache" in inspect.signature(model.forward).parameters else "past_key_values"
        self._buffers = SlotBuffers(slots, context_tokens)
        self._cache = _RecurrentCache(config=model.config)
        self._slots = torch.arange(slots, device=self.device)[:, None]
        self._tokens, self._positions = torch.zeros_like(self._slots), torch.zeros_like(self._slots)
        self._use_graphs = cuda_graphs and self.device.type == "cuda"
        self._graphs: dict[int, tuple[torch.cuda.CUDAGraph, Tensor]] = {}
        # The first step makes the buffers and states. The second takes the path of all later ones, so whatever
        # libraries set up on first use is there before a capture. It cannot wait until then: a step changes states.
        width = self._width(1)
        self._buffers.clear_up_to(width)
        for _ in range(2):
            self._step(width)
        if not self._buffers.layers:
            raise UserError(f"{type(model).__name__} does not use transformers' attention interface; {_USE_A_SERVER}.")

    def prefill(self, slots: Sequence[int], prompts: Sequence[Sequence[int]]) -> Tensor:
        """Start each slot afresh with its prompt. Returns the logits [prompts, vocabulary] of the first new token."""
        longest = max(map(len, prompts))
        self._buffers.clear_up_to(self._width(longest))
        tokens = torch.tensor([[0] * (longest - len(prompt)) + list(prompt) for prompt in prompts], device=self.device)
        starts = torch.tensor([[longest - len(prompt)] for prompt in prompts], device=self.device)
        positions = (torch.arange(longest, device=self.device) - starts).clamp(min=PADDING)
        rows = torch.tensor(slots, device=self.device)
        fresh = _RecurrentCache(config=self._model.config)
        # Recurrent layers take this mask, and keep a zero state until the padding ends.
        real = (positions != PADDING).long()
        logits = self._forward(tokens, SlotPass(self._buffers, rows[:, None], positions), fresh, real)
        for kept, new in zip(self._cache.states(), fresh.states(), strict=True):
            kept[rows] = new.to(kept.dtype)
        return logits

    def decode(self, tokens: Tensor, positions: Tensor, reach: int) -> Tensor:
        """Feed each slot one token at a position below `reach`. The next call reuses the logits' memory."""
        width = self._width(reach)
        self._buffers.clear_up_to(width)
        self._tokens.copy_(tokens[:, None])
        self._positions.copy_(positions[:, None])
        if not self._use_graphs:
            return self._step(width)
        if width not in self._graphs:
            self._graphs[width] = self._capture(width)
        graph, logits = self._graphs[width]
        graph.replay()
        return logits

    def _width(self, reach: int) -> int:
        """Round up to one of four widths per doubling: each width costs a graph, and each spare column a read."""
        unit = max(128, 1 << max(0, reach.bit_length() - 3))
        return min(-(-reach // unit) * unit, self._context_tokens)

    def _capture(self, width: int) -> tuple[torch.cuda.CUDAGraph, Tensor]:
        graph = torch.cuda.CUDAGraph()
        pool = next((earlier.pool() for earlier, _ in self._graphs.values()), None)
        try:
            with torch.cuda.graph(graph, pool=pool):
                logits = self._step(width)
        except torch.OutOfMemoryError:
            raise
        except RuntimeError as error:
            raise UserError(
                "The target's decode step cannot be captured as a CUDA graph; set generate.cuda_graphs=false."
                f" The cause: {str(error.__context__ or error).splitlines()[0]}"
            ) from error
        return graph, logits

    def _step(self, width: int) -> Tensor:
        return self._forward(self._tokens, SlotPass(self._buffers, self._slots, self._positions, width), self._cache)

    def _forward(self, tokens: Tensor, slot_pass: SlotPass, cache: Any, real: Tensor | None = None) -> Tensor:
        config = self._model.config.get_text_config()
        # The model is only borrowed: between passes its owner can use it as before.
        original, config._attn_implementation = config._attn_implementation, IMPLEMENTATION
        try:
            with sdpa_kernel(_KERNELS):
                output = self._model(
                    input_ids=tokens,
                    attention_mask=real,
                    position_ids=slot_pass.positions.clamp(min=0),
                    use_cache=True,
                    logits_to_keep=1,
                    slot_pass=slot_pass,
                    **{self._cache_keyword: cache},
                )
        finally:
            config._attn_implementation = original
        return output.logits[:, -1]
