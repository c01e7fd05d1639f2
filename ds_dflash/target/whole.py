"""Loading the whole target on one device, for the commands that decode with it."""

from typing import Any

import torch
from safetensors import SafetensorError
from transformers import AutoConfig, AutoModelForCausalLM, GenerationConfig

from ds_dflash.config.models import TargetConfig
from ds_dflash.errors import UserError

# The formats that transformers can expand while it loads, with no kernel package.
_EXPANDABLE = ("fp8", "mxfp4")


def load_whole(target: TargetConfig, device: torch.device, dtype: torch.dtype) -> Any:
    """The target as a frozen transformers causal LM in eval mode, with all its weights on `device` in `dtype`."""
    config = load_model_config(target)
    options: dict[str, Any] = {"dtype": dtype, "trust_remote_code": target.trust_remote_code}
    if getattr(config.get_text_config(), "attn_logit_softcapping", None):
        # transformers' SDPA path drops the soft cap without a word.
        options["attn_implementation"] = "eager"
    try:
        with torch.device("meta"):
            outline = AutoModelForCausalLM.from_config(config, **options)
    except ValueError as error:
        reason = str(error).splitlines()[0]
        raise UserError(f"target.model: '{target.model}' is not a causal language model: {reason}") from None
    if device.type == "cuda":
        require_room(target, outline.num_parameters() * dtype.itemsize, torch.cuda.mem_get_info(device)[0])
    if target.random_weights:
        with torch.random.fork_rng([device] if device.type == "cuda" else []), device:
            torch.manual_seed(0)
            model = AutoModelForCausalLM.from_config(config, **options)
    else:
        model = _read_weights(target, config, device, options)
    return model.eval().requires_grad_(False)


def load_model_config(target: TargetConfig) -> Any:
    """The target's transformers config."""
    try:
        return AutoConfig.from_pretrained(target.model, trust_remote_code=target.trust_remote_code)
    except (OSError, ValueError) as error:
        raise UserError(
            f"target.model: no model config loads from '{target.model}'; give a Hub name or a folder with config.json"
            f" (and target.trust_remote_code=true if the model brings its own code): {str(error).splitlines()[0]}"
        ) from None


def require_room(target: TargetConfig, weight_bytes: int, free_bytes: int) -> None:
    """Refuse a target whose weights alone overflow the GPU, before minutes go into reading them."""
    if weight_bytes > free_bytes:
        raise UserError(
            f"The weights of '{target.model}' take {weight_bytes / 2**30:.1f} GiB and the GPU has"
            f" {free_bytes / 2**30:.1f} GiB free, but `generate` and `eval` hold the whole target on one GPU.\n"
            "To generate, serve the target on several GPUs and put its OpenAI-compatible URL in generate.endpoint.\n"
            "To evaluate, read the serving engine's own acceptance metrics, or the trainer's eval/accepted_length."
        )


def stop_token_ids(model_or_name: Any, tokenizer: Any) -> frozenset[int]:
    """The ids that end a response: the generation config's and the tokenizer's end-of-sequence tokens."""
    if hasattr(model_or_name, "generation_config"):
        generation = model_or_name.generation_config
    else:
        try:
            generation = GenerationConfig.from_pretrained(model_or_name)
        except OSError:
            # The file is optional, and transformers then takes the same ids from the model's config.
            generation = GenerationConfig.from_model_config(load_model_config(TargetConfig(model=str(model_or_name))))
    listed = generation.eos_token_id
    found = [*(listed if isinstance(listed, list | tuple) else [listed]), tokenizer.eos_token_id]
    return frozenset(token for token in found if token is not None)


def _read_weights(target: TargetConfig, config: Any, device: torch.device, options: dict[str, Any]) -> Any:
    quantization = getattr(config, "quantization_config", None)
    if quantization:
        method = quantization.get("quant_method")
        if method not in _EXPANDABLE:
            raise UserError(
                f"target.model: '{target.model}' is quantised with {method}, which cannot be loaded here;"
                " name its bf16 or FP8 release."
            )
        config.quantization_config = {**quantization, "dequantize": True}
    try:
        model, report = AutoModelForCausalLM.from_pretrained(
            target.model, config=config, device_map=device, use_safetensors=True, output_loading_info=True, **options
        )
    except (OSError, SafetensorError) as error:
        raise UserError(
            f"target.model: no weights load from '{target.model}'. They must be whole safetensors files, since"
            f" pickled ones can run code: {str(error).splitlines()[0]}"
        ) from None
    if missing := sorted(report["missing_keys"]):
        # transformers would fill them with random numbers and go on.
        raise UserError(
            f"target.model: the checkpoint '{target.model}' lacks {len(missing)} of the model's weights, such as"
            f" {missing[0]}; download or save it again."
        )
    return model
