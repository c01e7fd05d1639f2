"""Gated DeltaNet, the linear attention of Qwen3.5 and Qwen3.6, on packed rows and on the CPU.

A *mixer* is the module that mixes tokens in a recurrent layer, as attention does in the others.
``PackedDelta`` runs one on a whole row with static shapes, so that its layer compiles as one graph.
"""

import functools
import inspect
import sys
from collections.abc import Callable
from importlib.util import find_spec
from types import ModuleType
from typing import Any, NamedTuple

import numpy as np
import torch
import torch.nn.functional as F
import transformers
from torch import Tensor, nn

from ds_dflash.device import to_device
from ds_dflash.target.packing import conversation_lengths
from ds_dflash.target.past import CHUNKED_PASS, ChunkMask, PlacedChunk

_TUNING_TOKENS = 4096
_CHOOSES_BY_DEVICE = tuple(map(int, transformers.__version__.split(".")[:2])) >= (5, 25)
"""Whether transformers itself keeps CPU tensors away from the ``_GPU_KERNELS``."""
_GPU_KERNELS = (
    "torch_chunk_gated_delta_rule",
    "torch_recurrent_gated_delta_rule",
    "causal_conv1d_fn",
    "causal_conv1d_update",
)
"""Before 5.25, transformers sends every call of these to fla-core or causal-conv1d if installed."""


class RowPositions(NamedTuple):
    """A row's positions [tokens], which the layer gets in place of an attention mask."""

    on_device: Tensor
    on_host: Tensor


def is_delta_mixer(mixer: Any) -> bool:
    """Whether ``PackedDelta`` computes what this module does."""
    is_known = type(mixer).__name__ in ("Qwen3_5GatedDeltaNet", "Qwen3_5MoeGatedDeltaNet")
    return is_known and mixer.activation == "silu"


def gates(mixer: Any, x: Tensor) -> tuple[Tensor, Tensor]:
    """Return the log of the state's decay, and beta, the strength with which a token is written.

    ``x`` is [tokens, hidden], and both results are [tokens, value heads].
    """
    decay = -mixer.A_log.float().exp() * F.softplus(mixer.in_proj_a(x).float() + mixer.dt_bias)
    return decay, mixer.in_proj_b(x).sigmoid()


class PackedDelta(nn.Module):
    """Replaces a Gated DeltaNet module, and keeps the conversations of a packed row apart."""

    def __init__(self, mixer: Any) -> None:
        super().__init__()
        self.mixer = mixer

    def forward(
        self, hidden_states: Tensor, attention_mask: RowPositions | ChunkMask, **_: Any
    ) -> Tensor:
        mixer = self.mixer
        x = hidden_states[0]  # [tokens, hidden]
        heads = mixer.num_v_heads
        sizes = [mixer.key_dim, mixer.key_dim, mixer.value_dim]
        qkv = mixer.in_proj_qkv(x)
        projections = qkv.split(sizes, 1)
        kernels = mixer.conv1d.weight.split(sizes)
        if isinstance(attention_mask, ChunkMask):
            positions = attention_mask.offsets
            from_past = convolve_past(qkv, mixer.conv1d.weight).split(sizes, 1)
        else:
            positions = attention_mask.on_device
            from_past = [None] * len(sizes)
        query, key, value = (
            _convolve(projection, kernel, positions, terms)
            for projection, kernel, terms in zip(projections, kernels, from_past, strict=True)
        )
        # Each becomes [tokens, value heads, size]. Several value heads share one key head.
        repeats = heads // mixer.num_k_heads
        query = query.unflatten(1, (mixer.num_k_heads, -1)).repeat_interleave(repeats, 1)
        key = key.unflatten(1, (mixer.num_k_heads, -1)).repeat_interleave(repeats, 1)
        value = value.unflatten(1, (heads, -1))
        decay, beta = gates(mixer, x)
        if isinstance(attention_mask, ChunkMask):
            output = delta_rule_with_past(query, key, value, decay, beta)
        else:
            output = delta_rule(query, key, value, decay, beta, attention_mask.on_host)
        output_gate = mixer.in_proj_z(x).unflatten(1, (heads, -1))
        return mixer.out_proj(mixer.norm(output, output_gate).flatten(1))[None]


def autotune_kernels(mixer: Any) -> None:
    """Run a long row through flash-linear-attention's kernels, if they are used.

    They keep the tile sizes that suit their first input, which would otherwise be the short row of
    self_check.py.
    """
    weight = mixer.conv1d.weight
    if _uses_fla(weight):
        positions = torch.arange(_TUNING_TOKENS)
        hidden_states = weight.new_ones(1, _TUNING_TOKENS, mixer.hidden_size)
        PackedDelta(mixer)(hidden_states, RowPositions(positions.to(weight.device), positions))


def autotune_kernels_with_past(mixer: Any) -> None:
    """Do as ``autotune_kernels`` does, for the forms of the kernels that carry a state on."""
    weight = mixer.conv1d.weight
    if _uses_fla(weight):
        key = weight.new_ones(_TUNING_TOKENS, mixer.num_v_heads, mixer.head_k_dim)
        value = weight.new_ones(_TUNING_TOKENS, mixer.num_v_heads, mixer.head_v_dim)
        inputs = [
            key,
            key,
            value,
            *gates(mixer, weight.new_ones(_TUNING_TOKENS, mixer.hidden_size)),
        ]
        _, state = _continue_delta_rule(inputs, None)
        _continue_delta_rule(inputs, state)


@torch.library.custom_op("ds_dflash::delta_rule", mutates_args=())
def delta_rule(
    query: Tensor, key: Tensor, value: Tensor, decay: Tensor, beta: Tensor, positions: Tensor
) -> Tensor:
    """Apply the gated delta rule to [tokens, heads, size], from a zero state in each conversation.

    ``positions`` [tokens] are on the host.
    """
    lengths = conversation_lengths(positions.numpy())
    inputs = [tensor[None] for tensor in (query, key, value, decay, beta)]
    if _uses_fla(query):
        from fla.ops.gated_delta_rule import chunk_gated_delta_rule

        cu_seqlens = _cu_seqlens(query.device, *lengths)
        return chunk_gated_delta_rule(*inputs, use_qk_l2norm_in_kernel=True, **cu_seqlens)[0][0]
    plain_rule = _plain_rule()
    conversations = zip(*(tensor.split(lengths, 1) for tensor in inputs), strict=True)
    outputs = [plain_rule(*each, use_qk_l2norm_in_kernel=True)[0][0] for each in conversations]
    return torch.cat(outputs)


delta_rule.register_fake(lambda query, key, value, *_: value.new_empty(value.shape))


@torch.library.custom_op("ds_dflash::delta_rule_with_past", mutates_args=())
def delta_rule_with_past(
    query: Tensor, key: Tensor, value: Tensor, decay: Tensor, beta: Tensor
) -> Tensor:
    """Apply the gated delta rule to a pass of chunks, each from the state at its start."""
    chunked_pass = CHUNKED_PASS.get()
    inputs = (query, key, value, decay, beta)
    output = value.new_empty(value.shape)
    whole = [chunk.tokens for chunk in chunked_pass.chunks if chunk.is_whole]
    if whole:
        # A call takes the host long, so all whole conversations share one. The outputs of other
        # chunks that lie between them are overwritten below.
        span = slice(whole[0].start, whole[-1].stop)
        offsets = torch.from_numpy(chunked_pass.offsets[span])
        output[span] = delta_rule(*(tensor[span] for tensor in inputs), offsets)

    def step(chunk: PlacedChunk, state: Tensor | None) -> Tensor | None:
        if not chunk.is_whole:
            parts = [tensor[chunk.tokens] for tensor in inputs]
            output[chunk.tokens], state = _continue_delta_rule(parts, state)
        return state

    chunked_pass.scan("delta rule", step)
    return output


delta_rule_with_past.register_fake(lambda query, key, value, *_: value.new_empty(value.shape))


def _continue_delta_rule(inputs: list[Tensor], state: Tensor | None) -> tuple[Tensor, Tensor]:
    """Return the output for one sequence, and a new tensor with the state after it."""
    if _uses_fla(inputs[0]):
        from fla.ops.gated_delta_rule import chunk_gated_delta_rule as rule
    else:
        rule = _plain_rule()
    output, state = rule(
        *(tensor[None] for tensor in inputs),
        initial_state=state,
        output_final_state=True,
        use_qk_l2norm_in_kernel=True,
    )
    return output[0], state


def _plain_rule() -> Callable[..., Any]:
    from transformers.models.qwen3_5 import modeling_qwen3_5

    allow_cpu_in(modeling_qwen3_5)
    return modeling_qwen3_5.torch_chunk_gated_delta_rule


@functools.lru_cache(maxsize=1)
def _cu_seqlens(device: torch.device, *lengths: int) -> dict[str, Tensor]:
    # These are the conversations' boundaries, as the keyword arguments that the kernel takes.
    # flash-linear-attention waits for the GPU whenever these are new tensors, so the cache lets
    # all layers share a row's.
    starts = np.cumsum([0, *lengths])
    return {"cu_seqlens": to_device(starts, device), "cu_seqlens_cpu": torch.from_numpy(starts)}


def _uses_fla(tensor: Tensor) -> bool:
    """Whether the flash-linear-attention package ("fla") is installed, and can take this tensor."""
    return tensor.is_cuda and find_spec("fla") is not None


def _convolve(x: Tensor, kernel: Tensor, positions: Tensor, from_past: Tensor | None) -> Tensor:
    """Apply a causal convolution and SiLU, such that no token sees another conversation's.

    ``x`` is [tokens, channels] and ``kernel`` is [channels, 1, width]. In a pass of chunks,
    ``positions`` count from each chunk's start, and ``from_past`` is what ``convolve_past`` gave.
    """
    total = x.float() * kernel[:, 0, -1]
    for lag in range(1, kernel.shape[2]):
        earlier = torch.where(positions[:, None] >= lag, F.pad(x, (0, 0, lag, 0))[: len(x)], 0)
        total = total + earlier.float() * kernel[:, 0, -1 - lag]
    if from_past is not None:
        total = total + from_past
    return F.silu(total).to(x.dtype)


@torch.library.custom_op("ds_dflash::convolve_past", mutates_args=())
def convolve_past(x: Tensor, kernel: Tensor) -> Tensor:
    """Return what the tokens before each chunk add to its convolution, [tokens, channels] in fp32.

    That is zero for all but a chunk's first few tokens. The rest is left to compiled code.
    """
    reach = kernel.shape[2] - 1
    terms = x.new_zeros(x.shape, dtype=torch.float32)

    def step(chunk: PlacedChunk, earlier: Tensor | None) -> Tensor | None:
        if chunk.is_whole:
            return None
        if earlier is None:
            earlier = x.new_zeros(reach, x.shape[1])
        own = x[chunk.tokens]
        reached = min(reach, len(own))
        # [reached, channels, width], with zeros in place of the chunk's own tokens
        windows = F.pad(earlier.float(), (0, 0, 0, reached)).unfold(0, reach + 1, 1)
        terms[chunk.tokens][:reached] = (windows * kernel[:, 0]).sum(2)
        return torch.cat([earlier[reached:], own[len(own) - reached :]])

    CHUNKED_PASS.get().scan("convolution", step)
    return terms


convolve_past.register_fake(lambda x, _: x.new_empty(x.shape, dtype=torch.float32))


def allow_cpu(model: nn.Module) -> None:
    """Let the model's recurrent mixers run on CPU tensors, whatever GPU kernels are installed."""
    for name in {type(module).__module__ for module in model.modules()}:
        if name.startswith("transformers.models."):
            allow_cpu_in(sys.modules[name])


@functools.cache
def allow_cpu_in(modeling: ModuleType) -> None:
    """Patch one of transformers' modeling files, so that only GPU tensors reach its GPU kernels."""
    if _CHOOSES_BY_DEVICE:
        return
    for name in _GPU_KERNELS:
        function = getattr(modeling, name, None)
        if function:
            setattr(modeling, name, _dispatch_by_device(function))


def _dispatch_by_device(installed: Callable[..., Any]) -> Callable[..., Any]:
    """Wrap a function of transformers, so that CPU tensors go to its undecorated PyTorch code."""
    wrapped = installed
    if isinstance(installed, nn.Module):
        # Hugging Face's ``kernels`` package has wrapped the function in a module.
        wrapped = inspect.getclosurevars(type(installed).forward).nonlocals["func"]
    plain = inspect.unwrap(wrapped)
    parameters = inspect.signature(plain).parameters

    def call(*args: Any, **kwargs: Any) -> Any:
        first = next(value for value in (*args, *kwargs.values()) if isinstance(value, Tensor))
        if first.device.type != "cpu":
            return installed(*args, **kwargs)
        return plain(*args, **{key: value for key, value in kwargs.items() if key in parameters})

    return call
