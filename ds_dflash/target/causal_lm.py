"""Loading the whole target on one device, for the commands that decode with it."""

from typing import Any

import torch

from ds_dflash.config.models import TargetConfig
from ds_dflash.errors import UserError
from ds_dflash.target.fp8_layers import cast_to_fp8
from ds_dflash.target.outline import keep_text_path, layer_list
from ds_dflash.target.stop_tokens import read_generation_config
from ds_dflash.target.weights import TargetWeights, local_folder


def load_whole(
    target: TargetConfig, device: torch.device, dtype: torch.dtype, fp8: bool = False
) -> Any:
    """The target as a frozen transformers causal LM in eval mode, with all its weights on `device` in `dtype`.

    With `fp8`, the parts that training runs in FP8 are then converted.
    """
    weights, options = TargetWeights(target), {}
    if getattr(weights.config.get_text_config(), "attn_logit_softcapping", None):
        # transformers' SDPA path drops the soft cap without a word.
        options["attn_implementation"] = "eager"
    if device.type == "cuda":
        require_room(
            target,
            weights.outline.num_parameters() * dtype.itemsize,
            torch.cuda.mem_get_info(device)[0],
        )
    if target.random_weights:
        with torch.random.fork_rng([device] if device.type == "cuda" else []), device:
            torch.manual_seed(0)
            model = weights.model_class._from_config(weights.config, dtype=dtype, **options)
        keep_text_path(model)
    else:
        weights.check()
        local_folder(target)
        model = weights.load(lambda _: None, dtype, device, **options)
        model.generation_config = read_generation_config(target)
    for layer in layer_list(model) or () if fp8 else ():
        cast_to_fp8(layer)
    return model.eval().requires_grad_(False)


def require_room(target: TargetConfig, weight_bytes: int, free_bytes: int) -> None:
    """Refuse a target whose weights alone overflow the GPU, before minutes go into reading them."""
    if weight_bytes > free_bytes:
        raise UserError(
            f"The weights of '{target.model}' take {weight_bytes / 2**30:.1f} GiB and the GPU has"
            f" {free_bytes / 2**30:.1f} GiB free, but `generate` and `eval` hold the whole target on one GPU.\n"
            "To generate, serve the target on several GPUs and put its OpenAI-compatible URL in generate.endpoint.\n"
            "To evaluate, read the serving engine's own acceptance metrics, or the trainer's eval/accepted_length."
        )
