"""Checking our way of running a model's layers against the model's own forward pass.

Both run a few short conversations. The output of each submodule of a layer is compared, and then
replaced with the model's own. So rounding cannot build up, even in bf16, and the first submodule
that differs is the one at fault.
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
from ds_dflash.target.linear_attention import allow_cpu
from ds_dflash.target.location import quiet_transformers, target_error
from ds_dflash.target.packing import use_attention
from ds_dflash.target.past import Chunk
from ds_dflash.torch_private import base_of

LENGTHS = (12, 4, 4, 4, 4, 4)
"""The lengths of the test conversations. If each saw the one before it, at least five tokens would
differ, which is more than ``_ALLOWED_OUTLIERS``."""
TOKENS = sum(LENGTHS)
CHUNKED_PASSES = (
    (Chunk(0, 4, False, 12), Chunk(0, 3, False, 12), Chunk(3, 1, False, 12), Chunk(4, 4, True, 12)),
    (Chunk(8, 4, False, 12), Chunk(4, 1, True, 12), Chunk(5, 4, False, 12), Chunk(4, 8, False, 12)),
)
"""Passes through the first conversation, each of whose branches has the same tokens. In the second
pass, more than ``_ALLOWED_OUTLIERS`` chunks do not follow the token before them in the row."""
_REFERENCE_ATTENTION = "own_in_fp32"
_FP32_TOLERANCE = 0.01
"""Some GPU kernels keep only ten bits of an fp32 value."""
_BF16_TOLERANCE = 0.08
"""In bf16, the submodules of SmolLM2 differ by 0.4%."""
_ALLOWED_OUTLIERS = 2
"""How many tokens may differ by more than the tolerance, which is a relative error."""


class MismatchError(Exception):
    """We compute something else than the model does. The message is the end of a sentence."""


class ReferencePass:
    """What the model's own code computes for each conversation alone, to compare ours with.

    ``layers`` are the decoder layers to watch, by index. ``inputs`` has one key, with all
    conversations end to end: ``input_ids`` [TOKENS] or ``inputs_embeds`` [TOKENS, hidden].
    """

    def __init__(
        self, model: Any, layers: Mapping[int, nn.Module], inputs: dict[str, Tensor]
    ) -> None:
        self.layers = layers
        in_fp32 = all(weight.itemsize >= 4 for weight in model.parameters())
        self._tolerance = _FP32_TOLERANCE if in_fp32 else _BF16_TOLERANCE
        # Each conversation's output, by the module's name and the number of its call in the pass.
        self._outputs: dict[tuple[str, int], list[Tensor]] = defaultdict(list)
        self._calls: Counter[str] = Counter()
        use_attention(model, _REFERENCE_ATTENTION)
        allow_cpu(model)
        ((keyword, packed),) = inputs.items()
        logits = []
        for conversation in packed.split(LENGTHS):
            with self._hooks(partial(self._record, len(conversation))):
                logits.append(model(**{keyword: conversation[None]}, use_cache=False).logits[0])
        self.logits = torch.cat(logits)
        self.windows: dict[int, int | None] = {}
        """For each layer with attention, the sliding window of the model's own mask, if any."""
        for index, layer in layers.items():
            for module in layer.modules():
                if "_reference_window" in vars(module):
                    self.windows[index] = vars(module).pop("_reference_window")

    def output_of(self, layer: int) -> Tensor:
        """The output [TOKENS, hidden] of one decoder layer."""
        return torch.cat(self._outputs[f"layer {layer}", 0])

    @contextmanager
    def comparing(self, indices: Tensor) -> Iterator[None]:
        """Compare each submodule while the layers run once, on the tokens at these ``indices``."""
        with self._hooks(partial(self._compare_and_replace, indices)):
            yield

    def compare(
        self, what: str, ours: Tensor, reference: Tensor, allowed: int = _ALLOWED_OUTLIERS
    ) -> None:
        """Raise if two tensors [tokens, width] differ in more than ``allowed`` tokens."""
        if not reference.isfinite().all():
            raise target_error(
                f"the output of {what} is not finite; check the weights, or try fp32."
            )
        distances = (ours.float() - reference.float()).norm(dim=1)
        errors = distances / reference.float().norm(dim=1).clamp_min(1e-20)
        # Negated, so that NaN counts as an outlier.
        outliers = int((~(errors <= self._tolerance)).sum())
        if outliers > allowed:
            raise MismatchError(
                f"{what} differs in {outliers} of {len(reference)} tokens, "
                f"by up to {errors.max():.1%}"
            )

    @contextmanager
    def _hooks(self, hook: Callable[[str, nn.Module, Any, Any], Any]) -> Iterator[None]:
        """Call ``hook`` after each layer and each of its direct submodules, with its name."""
        self._calls.clear()
        with ExitStack() as handles:
            for index, layer in self.layers.items():
                modules = {
                    f"{name} of layer {index}": child for name, child in layer.named_children()
                }
                modules[f"layer {index}"] = layer
                for name, module in modules.items():
                    handles.enter_context(module.register_forward_hook(partial(hook, name)))
            yield

    def _record(self, tokens: int, name: str, _: nn.Module, __: Any, output: Any) -> None:
        per_token = _per_token(output, tokens)
        if per_token is not None:
            self._outputs[name, self._calls[name]].append(per_token.clone())
        self._calls[name] += 1

    def _compare_and_replace(
        self, indices: Tensor, name: str, module: nn.Module, _: Any, output: Any
    ) -> Any:
        recorded = self._outputs[name, self._calls[name]]
        self._calls[name] += 1
        ours = _per_token(output, len(indices))
        if ours is None or len(recorded) < len(LENGTHS):
            return None
        reference = torch.cat(recorded)[indices]
        allowed = _ALLOWED_OUTLIERS
        is_submodule = module not in self.layers.values()
        if is_submodule and any("expert" in key for key, _ in module.named_parameters(name)):
            # A difference in the last bit can route a token to another expert.
            allowed = len(indices) // 2
        self.compare(name, ours, reference, allowed)
        if isinstance(output, tuple):
            return reference.view(output[0].shape), *output[1:]
        return reference.view(output.shape)


def random_tokens(vocab_size: int, device: torch.device) -> Tensor:
    """Fixed token ids [TOKENS] from mid-vocabulary, since special tokens are at its ends."""
    generator = torch.Generator().manual_seed(0)
    ids = torch.randint(vocab_size // 4, vocab_size // 2 + 1, (TOKENS,), generator=generator)
    return ids.to(device)


@contextmanager
def refuse_on_failure(model_type: str, action: str, remedy: str) -> Iterator[None]:
    """Turn a mismatch, or any error in a model's code, into "this model cannot be ``action``".

    The block also runs without gradients, and without transformers' warnings.
    """
    problem = f"this {model_type} model cannot be {action}"
    try:
        with torch.no_grad(), quiet_transformers():
            yield
    except (UserError, torch.OutOfMemoryError):
        raise
    except MismatchError as error:
        raise target_error(f"{problem}: against its own forward pass, {error}. {remedy}") from None
    except Exception as error:
        cause = f"{type(error).__name__}: {reason(error)}"
        raise target_error(f"{problem}: its code fails there ({cause}). {remedy}") from error


def _per_token(output: Any, tokens: int) -> Tensor | None:
    """A module's main output as [tokens, width], or None if it has no floats for each token."""
    first = output[0] if isinstance(output, tuple) else output
    if not isinstance(first, Tensor) or not first.is_floating_point():
        return None
    if first.shape[:2] == (1, tokens) or first.shape[:1] == (tokens,):
        return first.reshape(tokens, -1)
    return None


def _reference_mask(**arguments: Any) -> Tensor | None:
    """transformers' mask. A causal or sliding one is tagged with its window.

    The window cannot be told from the mask itself, as the conversations are shorter than it.
    """
    mask = eager_mask(**arguments)
    window = arguments.get("local_size")
    if mask is not None and window in (None, getattr(arguments["config"], "sliding_window", None)):
        mask.window = window
    return mask


def _reference_attention(
    module: Any, query: Tensor, key: Tensor, value: Tensor, attention_mask: Any, **kwargs: Any
) -> Any:
    """The model's own eager attention, in fp32, since large scores lose too much in bf16."""
    # A model may pass on a view of the mask.
    mask: Any = base_of(attention_mask) if isinstance(attention_mask, Tensor) else None
    if not hasattr(mask, "window"):
        raise MismatchError("its attention has another mask than a causal one or a sliding window")
    # ReferencePass collects this into its ``windows``.
    module._reference_window = mask.window
    modeling_globals = inspect.unwrap(type(module).forward).__globals__
    attention = modeling_globals.get("eager_attention_forward", sdpa_attention_forward)
    output, _ = attention(
        module, query.float(), key.float(), value.float(), attention_mask.float(), **kwargs
    )
    return output.to(query.dtype), None


AttentionInterface.register(_REFERENCE_ATTENTION, _reference_attention)
AttentionMaskInterface.register(_REFERENCE_ATTENTION, _reference_mask)
