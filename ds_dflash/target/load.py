"""Loading only the parts of a target that one rank needs."""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import torch
import xxhash
from torch import Tensor, nn
from transformers import FineGrainedFP8Config, PreTrainedModel
from transformers.utils import logging

from ds_dflash.config.models import TargetConfig
from ds_dflash.errors import UserError
from ds_dflash.target.facts import read_config, skeleton


class Absent(nn.Module):
    """Stands in for a part that this rank does not hold."""

    def forward(self, x: Tensor, *args: Any, **kwargs: Any) -> Tensor:
        return x


def load_part(
    target: TargetConfig, layers: range, embedding: bool, head: bool, dtype: torch.dtype, device: torch.device
) -> Any:
    """The causal LM with only the named parts; the rest is never read.

    Stored weights stay on the host, mapped from their shards, for the caller to move. Random ones are made on
    ``device``, which is much faster.
    """
    config = read_config(target)
    model_class = type(skeleton(target, config))
    tied = getattr(config, "tie_word_embeddings", False) or getattr(
        config.get_text_config(), "tie_word_embeddings", False
    )

    def prune(model: Any) -> Any:
        decoder = model.get_decoder()
        for index in set(range(len(decoder.layers))) - set(layers):
            decoder.layers[index] = Absent()
        if not (embedding or (head and tied)):
            model.set_input_embeddings(Absent())
        if not head:
            model.set_output_embeddings(Absent())
            model.config.tie_word_embeddings = False
            model.all_tied_weights_keys = {}
        return model

    if target.random_weights:
        return _randomise(prune(skeleton(target, config)), dtype, device).eval().requires_grad_(False)

    def construct(self: Any, *args: Any, **kwargs: Any) -> None:
        model_class.__init__(self, *args, **kwargs)
        prune(self)

    # Going through from_pretrained keeps its renaming, merging and dequantising of stored weights, which it looks up
    # by the class's name and module.
    pruned: Any = type(
        model_class.__name__, (model_class,), {"__init__": construct, "__module__": model_class.__module__}
    )
    options = {"dtype": dtype, "use_safetensors": True, "output_loading_info": True, **_dequantising(config)}
    try:
        with _quiet():
            model, report = pruned.from_pretrained(target.model, **options)
    except (OSError, ImportError) as error:
        raise UserError(f"target.model: the weights of '{target.model}' do not load: {error}") from None
    if missing := sorted(report["missing_keys"]):
        raise UserError(f"target.model: '{target.model}' lacks {len(missing)} weights, such as {missing[0]}.")
    return model.eval().requires_grad_(False)


def load_ends(target: TargetConfig, dtype: torch.dtype, device: torch.device) -> tuple[Tensor, Tensor]:
    """The embedding, on the host since a row needs few of its rows, and the head, on ``device``."""
    model = load_part(target, range(0), True, True, dtype, device)
    return model.get_input_embeddings().weight.data.cpu(), model.get_output_embeddings().weight.data.to(device)


def _dequantising(config: Any) -> dict[str, Any]:
    stored = getattr(config, "quantization_config", None)
    if stored is None:
        return {}
    method = stored.get("quant_method")
    if method == "fp8":
        return {"quantization_config": FineGrainedFP8Config(**{**stored, "dequantize": True})}
    if method == "mxfp4":
        from transformers import Mxfp4Config

        return {"quantization_config": Mxfp4Config(dequantize=True)}
    raise UserError(
        f"target.model: weights stored as '{method}' are not supported; "
        "name the unquantised model, or one whose quant_method is fp8 or mxfp4."
    )


@contextmanager
def _quiet() -> Iterator[None]:
    """transformers would list every weight that was left unread on purpose."""
    level = logging.get_verbosity()
    logging.set_verbosity_error()
    try:
        yield
    finally:
        logging.set_verbosity(level)


def _randomise(model: PreTrainedModel, dtype: torch.dtype, device: torch.device) -> Any:
    """Each weight is seeded by its name, so that all ranks agree on it."""
    for parameter in model.parameters():
        parameter.data = parameter.data.to(dtype)
    model.to_empty(device=device)
    for prefix, module in model.named_modules():
        if next(module.buffers(recurse=False), None) is not None:
            model._init_weights(module)
        for name, parameter in module.named_parameters(prefix, recurse=False):
            generator = torch.Generator(device).manual_seed(xxhash.xxh32_intdigest(name.encode()))
            parameter.data.normal_(1.0 if "norm" in name else 0.0, 0.02, generator=generator)
    return model
