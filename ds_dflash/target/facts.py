"""The sizes of a target, and the check that a drafter can be trained for it."""

from dataclasses import dataclass
from itertools import pairwise
from typing import Any

import torch
from torch import Tensor, nn

from ds_dflash.errors import UserError, reason
from ds_dflash.target.architecture import (
    ATTENTION_LAYERS,
    RECURRENT_LAYER,
    LayerPlaceholder,
    first_layer_config,
    layer_list,
    layer_types,
    max_positions,
)
from ds_dflash.target.fp8_layers import count_fp8_parameters
from ds_dflash.target.location import target_error
from ds_dflash.target.packing import PACKED_ATTENTION, use_attention
from ds_dflash.torch_private import tensors_in

_EXPERTS_PER_TOKEN_KEYS = (
    "num_experts_per_tok",
    "top_k_experts",
    "moe_topk",
    "moe_k",
    "num_experts_per_token",
)


@dataclass(frozen=True)
class TargetFacts:
    """A target's sizes, under the same names for every model family."""

    vocab_size: int
    hidden_size: int
    intermediate_size: int
    """The MLP's width. Three times the hidden size if the layers have experts, or no one width."""
    num_heads: int
    num_kv_heads: int
    head_dim: int
    rms_norm_eps: float
    rope_theta: float
    max_positions: int
    embedding_scale: float
    """The factor by which the model multiplies its token embeddings, as Gemma does."""
    layer_types: tuple[str, ...]
    layer_parameters: tuple[int, ...]
    layer_linear_parameters: tuple[int, ...]
    """For each layer, the parameters that ``target.precision: fp8`` stores in one byte."""
    layer_active_parameters: tuple[int, ...]
    """For each layer, the parameters that one token uses: not all, in a mixture of experts."""
    has_plain_attention: bool
    """Whether its attention has no soft-capping, no sinks and no latent keys."""
    model_type: str = ""
    """The type in the published config, which may be that of a multimodal model."""
    adapter_base: str | None = None
    """The base model's name, if the target is a LoRA adapter."""

    @property
    def num_layers(self) -> int:
        return len(self.layer_types)

    @property
    def parameters(self) -> int:
        """Those of the layers and of the embedding."""
        return sum(self.layer_parameters) + self.vocab_size * self.hidden_size

    @property
    def is_slow_on_cpu(self) -> bool:
        """Whether it is so large that it runs on a CPU only if the user asks for that."""
        return self.parameters > 10**9


def facts_of(meta_model: Any, model_type: str, adapter_base: str | None) -> TargetFacts:
    """Read the sizes of a model on the meta device, which is unusable afterwards.

    Refuses a model that could not run on packed rows or in pipeline stages, or whose embedding
    and head a drafter could not share.
    """
    text_config = meta_model.config.get_text_config()
    problem = _why_unsupported(meta_model)
    if problem:
        raise _unsupported(text_config, problem)
    facts = _read_sizes(meta_model, model_type, adapter_base)
    problem = _why_not_in_stages(meta_model)
    if problem:
        raise _unsupported(text_config, problem)
    return facts


def active_values(name: str, weight: Tensor, text_config: Any) -> int:
    """How many of a weight's values one token uses.

    That is all of them, unless the weight stacks the matrices of several experts. Then only those
    of the experts that a token is routed to count.
    """
    if "experts" not in name.split(".") or weight.dim() != 3:
        return weight.numel()
    layer_config = first_layer_config(text_config)
    for key in _EXPERTS_PER_TOKEN_KEYS:
        chosen = getattr(layer_config, key, None)
        if isinstance(chosen, int):
            return weight.numel() // len(weight) * chosen
    return weight.numel()


def _read_sizes(model: Any, model_type: str, adapter_base: str | None) -> TargetFacts:
    text_config = model.config.get_text_config()
    layer_config = first_layer_config(text_config)
    embedding = model.get_input_embeddings()
    layers = layer_list(model)
    hidden_size = text_config.hidden_size
    num_heads = layer_config.num_attention_heads
    has_experts = any(".experts." in name for name, _ in layers.named_parameters())
    mlp_width = None if has_experts else getattr(layer_config, "intermediate_size", None)
    return TargetFacts(
        vocab_size=embedding.num_embeddings,
        hidden_size=hidden_size,
        intermediate_size=mlp_width if isinstance(mlp_width, int) else 3 * hidden_size,
        num_heads=num_heads,
        num_kv_heads=getattr(layer_config, "num_key_value_heads", None) or num_heads,
        head_dim=getattr(layer_config, "head_dim", None) or hidden_size // num_heads,
        rms_norm_eps=getattr(layer_config, "rms_norm_eps", None) or 1e-6,
        rope_theta=float(_rope_theta(layer_config)),
        max_positions=max_positions(text_config),
        embedding_scale=float(getattr(embedding, "scalar_embed_scale", 1.0)),
        layer_types=layer_types(text_config),
        layer_parameters=tuple(map(_count_parameters, layers)),
        layer_linear_parameters=tuple(map(count_fp8_parameters, layers)),
        layer_active_parameters=tuple(_count_active(layer, layer_config) for layer in layers),
        has_plain_attention=_has_plain_attention(layers, layer_config),
        model_type=model_type,
        adapter_base=adapter_base,
    )


def _has_plain_attention(layers: nn.Module, config: Any) -> bool:
    has_sinks = any(name.endswith(".sinks") for name, _ in layers.named_parameters())
    softcap = getattr(config, "attn_logit_softcapping", None)
    return not (has_sinks or softcap or getattr(config, "kv_lora_rank", None))


def _count_parameters(layer: nn.Module) -> int:
    return sum(weight.numel() for weight in layer.parameters())


def _count_active(layer: nn.Module, config: Any) -> int:
    return sum(active_values(name, weight, config) for name, weight in layer.named_parameters())


def _rope_theta(layer_config: Any) -> Any:
    parameters = getattr(layer_config, "rope_parameters", None) or {}
    # Where theta differs by layer type, the drafter's layers are most like those of full attention.
    by_type = parameters.get("full_attention") or parameters.get("sliding_attention")
    return (by_type or parameters).get("rope_theta")


def _unsupported(text_config: Any, problem: str) -> UserError:
    return target_error(
        f"this {text_config.model_type} model is not supported: {problem}. See docs/targets.md."
    )


def _why_unsupported(model: Any) -> str | None:
    """What in the model's config or modules rules it out, if anything does."""
    text_config = model.config.get_text_config()
    layers = layer_list(model)
    if layers is None:
        return "its decoder is not one stack of layers"
    if not model._can_set_attn_implementation():
        return "its attention cannot be replaced by one that keeps packed conversations apart"
    for kind, layer in zip(layer_types(text_config), layers, strict=False):
        is_linear_attention = kind == RECURRENT_LAYER and hasattr(layer, "linear_attn")
        if kind not in ATTENTION_LAYERS and not is_linear_attention:
            return f"packed conversations would leak through its {kind} layers"
    for key in ("num_kv_shared_layers", "hidden_size_per_layer_input"):
        if getattr(text_config, key, 0):
            return f"with {key}, its layers pass on more than the residual stream"
    is_bidirectional = getattr(text_config, "use_bidirectional_attention", None) in (True, "all")
    if is_bidirectional or not getattr(text_config, "is_causal", True):
        return "it attends in both directions"
    head = model.get_output_embeddings()
    embedding = model.get_input_embeddings()
    if getattr(head, "bias", None) is not None:
        return "its head has a bias"
    if not isinstance(head, nn.Linear) or not isinstance(embedding, nn.Embedding):
        return "its embedding or head is not one matrix"
    shape = (embedding.num_embeddings, text_config.hidden_size)
    if head.weight.shape != shape or embedding.weight.shape != shape:
        return "its embedding and head are not both the vocabulary by the hidden size"
    if _rope_theta(first_layer_config(text_config)) is None:
        return "its config has no RoPE base for the drafter to follow"
    return None


def _why_not_in_stages(model: Any) -> str | None:
    """Why the layers could not be run one after another on the residual stream alone.

    This runs the model's own code on three tokens, with a placeholder for each layer. The embedded
    tokens and the layers' outputs are made to require gradients, so ``requires_grad`` shows which
    of a layer's other arguments were computed from them.
    """
    tokens = torch.zeros(1, 3, dtype=torch.long)
    embedding = model.get_input_embeddings()
    shape = (1, 3, embedding.weight.shape[1])
    layers = layer_list(model)
    placeholders = [LayerPlaceholder(layer) for layer in layers]
    for index, placeholder in enumerate(placeholders):
        placeholder.output = torch.full(shape, index + 1.0, requires_grad=True)
        layers[index] = placeholder
    _fill_with_zeros(model)
    embedding.register_forward_hook(lambda _, __, output: output.clone().requires_grad_())
    use_attention(model.eval(), PACKED_ATTENTION)
    positions = torch.arange(3)[None]
    try:
        with torch.enable_grad():
            model.get_decoder()(input_ids=tokens, position_ids=positions, use_cache=False)
    except Exception as error:
        return f"its code needs more of a layer than its output ({reason(error)})"
    arguments = tensors_in([placeholder.arguments for placeholder in placeholders])
    if any(tensor.requires_grad or tensor is tokens for tensor in arguments):
        return "its layers get more of the tokens than the residual stream"
    if any(after.hidden_states is not before.output for before, after in pairwise(placeholders)):
        return "its code does not hand a layer's output to the next as it is"
    return None


def _fill_with_zeros(model: nn.Module) -> None:
    """Make a meta model runnable on the CPU. Each parameter is a view of a single zero."""
    for module in model.modules():
        for name, parameter in list(module.named_parameters(recurse=False)):
            zeros = torch.zeros(()).expand(parameter.shape)
            setattr(module, name, nn.Parameter(zeros, requires_grad=False))
        for name, buffer in list(module.named_buffers(recurse=False)):
            setattr(module, name, torch.zeros_like(buffer, device="cpu"))
