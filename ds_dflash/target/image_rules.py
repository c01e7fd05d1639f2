"""Which targets take images, how their layers treat an image's tokens, and their processors."""

import copy
import inspect
import json
from collections.abc import Mapping
from typing import Any, NamedTuple

import xxhash
from PIL import Image

from ds_dflash.errors import UserError, explained, setting_name
from ds_dflash.images.processor import ProcessorFacts
from ds_dflash.target.architecture import ATTENTION_LAYERS, layer_types
from ds_dflash.target.location import Location, TargetFiles, as_target_error, quiet_transformers
from ds_dflash.target.lora import Adapter

_ON_A_GRID = ("qwen2_vl", "qwen2_5_vl", "qwen3_vl", "qwen3_vl_moe", "qwen3_5", "qwen3_5_moe")
FAMILIES = ("idefics3", "smolvlm", *_ON_A_GRID, "gemma3", "gemma4", "mistral3")
"""The ``model_type`` of each target that can be shown images."""
_SETTINGS_FILES = ("processor_config.json", "preprocessor_config.json")
_OTHER_MEDIA = ("video_processor", "feature_extractor")
_SIZE_ALIASES = {"min_pixels": "shortest_edge", "max_pixels": "longest_edge"}
"""Qwen's other names for the entries of ``size``."""


class ImageRules(NamedTuple):
    """How an image's tokens differ from text. vision_check.py holds a model to these."""

    has_grid: bool
    """Whether they have positions on a grid (M-RoPE), and so move those of the text after them."""
    two_way_layers: frozenset[int]
    """The layers in which they attend to all tokens of their image."""
    fed_layers: int
    """After each of so many first layers, more of the image's features are added (DeepStack)."""

    @classmethod
    def of(cls, hf_config: Any) -> "ImageRules":
        text_config = hf_config.get_text_config()
        two_way: tuple[str, ...] = ()
        if hf_config.model_type == "gemma3":
            two_way = ATTENTION_LAYERS
        elif getattr(text_config, "use_bidirectional_attention", None) == "vision":
            two_way = ("sliding_attention",)
        kinds = enumerate(layer_types(text_config))
        return cls(
            has_grid=hf_config.model_type in _ON_A_GRID,
            two_way_layers=frozenset(index for index, kind in kinds if kind in two_way),
            fed_layers=len(
                getattr(hf_config.vision_config, "deepstack_visual_indexes", None) or ()
            ),
        )


def why_no_images(hf_config: Any, files: TargetFiles) -> str | None:
    """Why this target cannot be shown images, as the end of a sentence, if it cannot."""
    family = hf_config.model_type
    if getattr(hf_config, "vision_config", None) is None:
        return f"{family} models take only text"
    if family not in FAMILIES:
        return f"images are read for {', '.join(FAMILIES)}, and not for {family}"
    if not any(map(files.base.has, _SETTINGS_FILES)):
        return f"it has no {' or '.join(_SETTINGS_FILES)}"
    if files.adapter and Adapter.read(files.adapter).changes_a_tower:
        return "its adapter changes the vision encoder; merge it with peft first"
    return None


def load_processor(
    hf_config: Any, files: TargetFiles, tokenizer: Any, arguments: Mapping[str, Any]
) -> ProcessorFacts:
    """Load the parts of a target's processor that images need. Those for video need torchvision."""
    # At the top, these would slow every command's start.
    from transformers import PROCESSOR_MAPPING
    from transformers.models.auto.image_processing_auto import AutoImageProcessor

    location = _processor_location(files)
    stored = location.read_json(_SETTINGS_FILES[0])
    problem = f"no image processor loads from '{location.name}'"
    with as_target_error(problem, Exception), quiet_transformers():
        try:
            own_class = PROCESSOR_MAPPING[type(hf_config)]
        except ImportError as error:
            # Only the cause names the package that is missing.
            raise error.__cause__ or error from None
        accepted = inspect.signature(own_class).parameters
        parts = {name: value for name, value in stored.items() if name in accepted}
        parts |= {name: None for name in _OTHER_MEDIA if name in accepted}
        # With Pillow, every machine gets the same pixels, whether or not it has torchvision.
        parts["image_processor"] = AutoImageProcessor.from_pretrained(
            location.folder, backend="pil", trust_remote_code=False
        )
        # A processor may add tokens to its tokenizer.
        parts["tokenizer"] = copy.deepcopy(tokenizer)
        members = {"check_argument_for_proper_class": lambda *_: None}
        processor = type(own_class.__name__, (own_class,), members)(**parts)
    if arguments:
        arguments = _checked_arguments(arguments, processor.image_processor)
    rules = ImageRules.of(hf_config)
    return ProcessorFacts(
        processor, hf_config.image_token_id, rules.has_grid, bool(rules.two_way_layers), arguments
    )


def processor_hash(files: TargetFiles) -> str:
    """A hash of the processor's stored settings, which no version of transformers changes."""
    settings = list(map(_processor_location(files).read_json, _SETTINGS_FILES))
    return xxhash.xxh3_64_hexdigest(json.dumps(settings, sort_keys=True).encode())


def _processor_location(files: TargetFiles) -> Location:
    has_own = files.adapter and any(map(files.adapter.has, _SETTINGS_FILES))
    return files.adapter if files.adapter and has_own else files.base


def _checked_arguments(given: Mapping[str, Any], image_processor: Any) -> Mapping[str, Any]:
    """Refuse what the processor does not take, which would else seem the fault of every image."""
    key = setting_name("target.image_args")
    known = sorted(image_processor.valid_kwargs.__annotations__)
    unknown = sorted(given.keys() - known)
    if unknown:
        raise UserError(
            f"{key}: the target's image processor has no {unknown[0]!r:.60}. "
            f"It takes {', '.join(known)}."
        )
    with explained(f"{key}: the target's image processor refuses them", Exception):
        arguments = _with_whole_size(given, image_processor) if "max_pixels" in known else given
        image_processor([[Image.new("RGB", (64, 64))]], **arguments)
    return arguments


def _with_whole_size(given: Mapping[str, Any], image_processor: Any) -> dict[str, Any]:
    """State both of Qwen's limits, as vLLM does. transformers ignores or refuses one alone."""
    size = {edge: image_processor.size[edge] for edge in _SIZE_ALIASES.values()}
    size |= given.get("size") or {}
    for alias, edge in _SIZE_ALIASES.items():
        if given.get(alias) is not None:
            size[edge] = given[alias]
    others = {name: value for name, value in given.items() if name not in _SIZE_ALIASES}
    return others | {"size": size}
