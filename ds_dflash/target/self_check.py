"""Holding our way of running a model's layers against the model's own forward pass, on a few short conversations.

Each part of a layer is compared and then given the model's own result to pass on. So rounding cannot build up, even
in bf16, and the first part that differs is the one at fault.
"""

import inspect
from collections import Counter, defaultdict
from collections.abc import Callable, Iterator, Mapping
from contextlib import ExitStack, contextmanager
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn
from transformers import AttentionInterface, AttentionMaskInterface
from transformers.integrations.sdpa_attention import sdpa_attention_forward
from transformers.masking_utils import eager_mask

from ds_dflash.errors import UserError, reason
from ds_dflash.target.cpu_mixers import allow_cpu
from ds_dflash.target.location import quietly
from ds_dflash.target.packing import use_attention
from ds_dflash.torch_private import base_of

LENGTHS = (12, 4, 4, 4, 4, 4)
"""A leak between neighbours would show in five tokens at least."""
TOKENS = sum(LENGTHS)
_OWN = "own_in_fp32"
_FP32_TOLERANCE, _BF16_TOLERANCE = 0.01, 0.08
"""Some GPU kernels keep only ten bits of an fp32 value. In bf16, SmolLM2's parts differ by 0.4%."""
_STRAY_TOKENS = 2


class DiffersError(Exception):
    """Says how, as a sentence's end."""


class OwnPass:
    """What the model itself computes for each conversation alone, with ``layers`` by their numbers.

    ``given`` has the tokens or the embeddings of all conversations, under the name by which the model takes them.
    """

    def __init__(
        self, model: Any, layers: Mapping[int, nn.Module], given: dict[str, Tensor]
    ) -> None:
        in_fp32 = all(weight.itemsize >= 4 for weight in model.parameters())
        self.layers, self._tolerance = layers, _FP32_TOLERANCE if in_fp32 else _BF16_TOLERANCE
        self._results: dict[tuple[str, int], list[Tensor]] = defaultdict(list)
        self._calls: Counter[str] = Counter()
        logits = []
        use_attention(model, _OWN)
        allow_cpu(model)
        ((key, whole),) = given.items()
        for part in whole.split(LENGTHS):
            with self._watching(partial(self._record, len(part))):
                logits.append(model(**{key: part[None]}, use_cache=False).logits[0])
        self.logits = torch.cat(logits)
        self.windows: dict[int, int | None] = {
            index: vars(module).pop("_own_window")
            for index, layer in layers.items()
            for module in layer.modules()
            if "_own_window" in vars(module)
        }
        """For each layer with attention, how far back the model's mask lets it see."""

    def output_of(self, layer: int) -> Tensor:
        return torch.cat(self._results[f"layer {layer}", 0])

    @contextmanager
    def following(self, tokens: Tensor) -> Iterator[None]:
        """Within, the layers are to run once, on the ``tokens`` of these numbers."""
        with self._watching(partial(self._follow, tokens)):
            yield

    def compare(self, what: str, ours: Tensor, own: Tensor, allowed: int = _STRAY_TOKENS) -> None:
        """Both are [tokens, width]."""
        if not own.isfinite().all():
            raise UserError(
                f"target.model: the output of {what} is not finite; check the weights, or try fp32."
            )
        errors = (ours.float() - own.float()).norm(dim=1) / own.float().norm(dim=1).clamp_min(1e-20)
        if (off := int((~(errors <= self._tolerance)).sum())) > allowed:
            raise DiffersError(
                f"{what} differs in {off} of {len(own)} tokens, by up to {errors.max():.1%}"
            )

    @contextmanager
    def _watching(self, watch: Callable[[str, nn.Module, Any, Any], Any]) -> Iterator[None]:
        self._calls.clear()
        with ExitStack() as hooks:
            for index, layer in self.layers.items():
                parts = {f"{name} of layer {index}": part for name, part in layer.named_children()}
                for name, part in {**parts, f"layer {index}": layer}.items():
                    hooks.enter_context(part.register_forward_hook(partial(watch, name)))
            yield

    def _record(self, tokens: int, name: str, _: nn.Module, __: Any, output: Any) -> None:
        if (result := _by_token(output, tokens)) is not None:
            self._results[name, self._calls[name]].append(result.clone())
        self._calls[name] += 1

    def _follow(self, tokens: Tensor, name: str, part: nn.Module, _: Any, output: Any) -> Any:
        recorded, ours = self._results[name, self._calls[name]], _by_token(output, len(tokens))
        self._calls[name] += 1
        if ours is None or len(recorded) < len(LENGTHS):
            return None
        own = torch.cat(recorded)[tokens]
        # A last bit can send a token to another expert.
        routes = " of " in name and any("expert" in key for key, _ in part.named_parameters(name))
        self.compare(name, ours, own, len(tokens) // 2 if routes else _STRAY_TOKENS)
        return (
            (own.view(output[0].shape), *output[1:])
            if isinstance(output, tuple)
            else own.view(output.shape)
        )


def trial_tokens(vocab_size: int, device: torch.device) -> Tensor:
    """From the middle of the vocabulary, since special tokens are at its ends."""
    chosen = torch.randint(
        vocab_size // 4, vocab_size // 2 + 1, (TOKENS,), generator=torch.Generator().manual_seed(0)
    )
    return chosen.to(device)


@contextmanager
def refusing(model_type: str, manner: str, remedy: str) -> Iterator[None]:
    """Whatever goes wrong in a model's code while it is being checked becomes one line."""
    problem = f"target.model: this {model_type} model cannot be {manner}"
    try:
        with torch.no_grad(), quietly():
            yield
    except (UserError, torch.OutOfMemoryError):
        raise
    except DiffersError as error:
        raise UserError(f"{problem}: against its own forward pass, {error}. {remedy}") from None
    except Exception as error:
        raise UserError(
            f"{problem}: its code fails there ({type(error).__name__}: {reason(error)}). {remedy}"
        ) from error


def _by_token(output: Any, tokens: int) -> Tensor | None:
    first = output[0] if isinstance(output, tuple) else output
    if not isinstance(first, Tensor) or not first.is_floating_point():
        return None
    return (
        first.reshape(tokens, -1)
        if first.shape[:2] == (1, tokens) or first.shape[:1] == (tokens,)
        else None
    )


def _own_mask(**given: Any) -> Tensor | None:
    """transformers' mask. One that slides or is causal carries its window, which a short conversation hides."""
    mask, window = eager_mask(**given), given.get("local_size")
    if mask is not None and window in (None, getattr(given["config"], "sliding_window", None)):
        mask.window = window
    return mask


def _own_attention(
    module: Any, query: Tensor, key: Tensor, value: Tensor, attention_mask: Any, **given: Any
) -> Any:
    """The model's own, in fp32: large scores lose too much in bf16."""
    # A model may pass on a view of the mask.
    built: Any = base_of(attention_mask) if isinstance(attention_mask, Tensor) else None
    if not hasattr(built, "window"):
        raise DiffersError("its attention has another mask than a causal one or a sliding window")
    module._own_window = built.window
    own = inspect.unwrap(type(module).forward).__globals__.get(
        "eager_attention_forward", sdpa_attention_forward
    )
    output, _ = own(
        module, query.float(), key.float(), value.float(), attention_mask.float(), **given
    )
    return output.to(query.dtype), None


AttentionInterface.register(_OWN, _own_attention)
AttentionMaskInterface.register(_OWN, _own_mask)
