"""Which serving engines can serve a drafter, where they differ from training, and vLLM's command.

A target's *family* is the ``model_type`` in its config. An engine has a class for each family, and
only some of those classes can hand the target's hidden states to a drafter.
"""

import json
import shlex
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from ds_dflash.config.places import download_folder, is_url
from ds_dflash.drafter.shape import DrafterShape
from ds_dflash.drafter.variants import variant_class
from ds_dflash.exports.advice import Advice
from ds_dflash.target.image_rules import ImageRules

VLLM = "vLLM 0.36"
SGLANG = "SGLang 1.0.1"
TRANSFORMERS = "transformers"
# This is the build that tests/exports/test_llama_cpp.py last ran with.
LLAMA_CPP = "llama.cpp 1.0.0-dev (commit f5e6915)"

# The key says whether vLLM can serve a drafter and whether SGLang can; None means not known. The
# value lists the ``model_type`` at the top of each such target's config. vLLM's class must
# implement ``SupportsEagle3``, and SGLang's ``set_dflash_layers_to_capture``, down to the decoder.
FAMILIES: dict[tuple[bool | None, bool | None], str] = {
    (True, True): (
        "llama llama4_text mistral ministral3 phi3 qwen3 qwen3_moe qwen3_next qwen3_5 qwen3_5_text"
        " qwen3_5_moe qwen3_5_moe_text qwen3_vl_moe gemma4 gemma4_text gpt_oss deepseek_v2"
        " deepseek_v3 deepseek_v32 glm_moe_dsa"
    ),
    (True, False): (
        "llama4 mistral3 qwen2 qwen2_moe qwen3_vl gemma granite granitemoe glm olmo2 olmo3 smollm3"
        " seed_oss minimax_m2"
    ),
    (False, True): "glm4_moe_lite",
    (False, False): (
        "mixtral qwen2_vl gemma2 gemma3 gemma3_text glm4 glm4_moe cohere cohere2 exaone4"
        # Qwen2.5-VL's class has the interface, but never sets the hooks of its decoder.
        " idefics3 smolvlm qwen2_5_vl"
    ),
}
MAX_GRAPH_TOKENS = 2048
"""A pass over more tokens keeps the GPU busy without a CUDA graph, which would only take memory."""
_DEFAULT_GRAPH_TOKENS = 512
_GRAPH_TOKENS_STEP = 16
_ANSWERS = {True: "yes", False: "no", None: "not known"}


def can_serve(family: str | None) -> dict[str, bool | None]:
    """Say for each engine whether it can serve a drafter for such a target. None means unknown."""
    for (vllm, sglang), names in FAMILIES.items():
        if family in names.split():
            return {VLLM: vllm, SGLANG: sglang}
    return {VLLM: None, SGLANG: None}


def _can_serve_variant(shape: DrafterShape, family: str | None) -> dict[str, bool | None]:
    """``can_serve``, with no yes from an engine that is not known to have the drafter's variant."""
    able = can_serve(family)
    if variant_class(shape.variant).only_vllm and able[SGLANG]:
        able[SGLANG] = None
    return able


def engine_support(shape: DrafterShape, family: str | None) -> str:
    """Say in one line which engines can serve this drafter."""
    able = _can_serve_variant(shape, family)
    answers = "; ".join(f"{engine}: {_ANSWERS[can]}" for engine, can in able.items())
    target = f"{family} targets" if family else "a target whose family was not recorded"
    return f"{answers} (for {target}, as read in their source)"


def image_support(shape: DrafterShape, family: str) -> str:
    """Say which engines serve a drafter behind images with the positions that it is trained on."""
    able = [engine for engine, can in _can_serve_variant(shape, family).items() if can]
    if not able:
        return f"behind images, neither {VLLM} nor {SGLANG}"
    return f"behind images, {' and '.join(able)}, with the positions of training"


def image_warnings(family: str, rules: ImageRules) -> list[str]:
    """Warn where an engine that serves such a target treats images unlike training does."""
    able = can_serve(family)
    warnings = []
    if rules.has_grid and able[VLLM]:
        warnings.append(
            "Behind an image, vLLM's V1 model runner gives a drafter other positions than training"
            " does. vLLM 0.35 no longer has it; with an earlier one, set"
            " VLLM_USE_V2_MODEL_RUNNER=1."
        )
    if rules.two_way_layers and able[SGLANG]:
        warnings.append(
            "In SGLang an image's tokens attend both ways, as in training, only with"
            " --attention-backend triton or fa4, and --chunked-prefill-size=-1."
        )
    return warnings


def engine_warnings(shape: DrafterShape, family: str | None = None) -> list[str]:
    """Warn of each engine that cannot serve this drafter, or runs it unlike training did.

    If an engine computes the drafter's outputs differently, fewer draft tokens are accepted.
    """
    variant = variant_class(shape.variant)
    warnings = list(variant.caveats)
    unable = [engine for engine, can in can_serve(family).items() if can is False]
    if unable:
        warnings.append(
            f"{' and '.join(unable)} cannot tap the layers of {family} targets, and so cannot"
            " serve a drafter."
        )
    if shape.sample_from_anchor and not variant.sample_from_anchor:
        warnings.append(
            f"No engine serves {variant.title} with sample_from_anchor; train it as dspark."
        )
    engines = scale_mismatches(shape, family)
    if engines:
        warnings.append(
            f"With {' or '.join(engines)}, this drafter accepts far fewer tokens: it was trained "
            f"with an embedding scale of {shape.embedding_scale:.4g}, and there it gets another."
        )
    engines = _causality_mismatches(shape)
    if engines:
        warnings.append(
            f"With {' or '.join(engines)}, this drafter may accept fewer tokens: layers that were"
            " trained to be causal in a block see all of it there."
        )
    return warnings


def _causality_mismatches(shape: DrafterShape) -> list[str]:
    """List the engines in which this drafter's causal layers see their whole block."""
    engines = []
    if shape.causal_layers and shape.variant == "dflash":
        engines.append(TRANSFORMERS)
    # llama.cpp has one setting for all layers.
    if 0 < len(shape.causal_layers) < shape.num_layers:
        engines.append("llama.cpp")
    return engines


def window_notes(shape: DrafterShape, engine: str) -> list[str]:
    """Say what a user of ``engine`` should know about this drafter's sliding window.

    These are not warnings: each is about an older release, or about a few keys at the window's far
    edge, which hardly change what is accepted.
    """
    if not shape.sliding_layers:
        return []
    notes = []
    if engine == VLLM and len(shape.sliding_layers) < shape.num_layers:
        notes.append(
            "This drafter mixes sliding and full layers, for which an older vLLM may ask you to set"
            " VLLM_USE_V2_MODEL_RUNNER=1."
        )
    if engine == SGLANG and not set(shape.sliding_layers) <= set(shape.causal_layers):
        notes.append(
            "Use SGLang 0.5.18 or later. Earlier releases make this drafter's sliding layers causal"
            " in a block, unlike its training."
        )
    if engine == TRANSFORMERS:
        notes.append(
            "In transformers, the drafter's window is one position wider than in training."
        )
    return notes


def scale_mismatches(shape: DrafterShape, family: str | None) -> list[str]:
    """List the engines that would scale this drafter's token embeddings unlike its training."""
    is_scaled = shape.embedding_scale != 1
    differs_from_target = is_scaled != ("gemma" in family) if family else False
    variant = variant_class(shape.variant)
    mismatches = {
        VLLM: is_scaled and not variant.vllm_scales_embedding,
        # These two run the target's own embedding module, which applies the target's scale.
        SGLANG: differs_from_target if variant.method == "dspark" else is_scaled,
        TRANSFORMERS: differs_from_target and shape.variant == "dflash",
    }
    able = can_serve(family)
    return [name for name, differs in mismatches.items() if differs and able.get(name) is not False]


def serve_command(
    shape: DrafterShape,
    target: str,
    folder: Path,
    revision: str | None = None,
    advice: Advice | None = None,
    image_args: Mapping[str, Any] | None = None,
) -> str:
    """Return the vLLM command line that serves the drafter in ``folder`` on this machine."""
    # Paths are made absolute, so that they are never read as flags.
    local = download_folder(target) if is_url(target) else Path(target)
    model = str(local.absolute()) if local.is_dir() else target
    config = speculative_config(shape, str(folder.absolute()), advice)
    flags = [*revision_flags(revision), *image_flags(image_args), *graph_flags(advice)]
    return shlex.join(["vllm", "serve", model, *flags, "--speculative-config", config])


def image_flags(image_args: Mapping[str, Any] | None) -> list[str]:
    """Return the flag with which vLLM gives images the sizes that they had in training."""
    return ["--mm-processor-kwargs", json.dumps(image_args)] if image_args else []


def graph_flags(advice: Advice | None) -> list[str]:
    """Return the flag that gives the widest advised round a CUDA graph, if vLLM's default does not.

    Without a graph the CPU launches each kernel, and a round can take twice as long.
    """
    if advice is None:
        return []
    requests = max((size for size, tokens in advice.draft_tokens.items() if tokens), default=0)
    tokens = requests * (advice.proposed_tokens + 1)
    if tokens <= _DEFAULT_GRAPH_TOKENS:
        return []
    size = min(tokens + -tokens % _GRAPH_TOKENS_STEP, MAX_GRAPH_TOKENS)
    return [f"--max-cudagraph-capture-size={size}"]


def speculative_config(shape: DrafterShape, drafter: str, advice: Advice | None = None) -> str:
    """Return the JSON that vLLM takes as ``--speculative-config``.

    Without ``advice`` it drafts the whole block, greedily.
    """
    config: dict[str, Any] = {
        "method": variant_class(shape.variant).method,
        "model": drafter,
        "num_speculative_tokens": advice.proposed_tokens if advice else shape.draft_tokens,
    }
    if advice and advice.draft_sampling != "greedy":
        config["draft_sample_method"] = advice.draft_sampling
    if advice and advice.ranges():
        config["num_speculative_tokens_per_batch_size"] = advice.ranges()
    return json.dumps(config)


def revision_flags(revision: str | None) -> list[str]:
    return [f"--revision={revision}"] if revision else []
