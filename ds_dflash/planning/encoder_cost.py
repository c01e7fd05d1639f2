"""The memory and FLOPs of a target's vision encoder, by arithmetic."""

from dataclasses import dataclass

from ds_dflash.config.models import Precision
from ds_dflash.device import DTYPES
from ds_dflash.planning.gpus import Gpu
from ds_dflash.planning.image_stats import ImageStats
from ds_dflash.target.loading import count_tower_parameters
from ds_dflash.target.model import Target
from ds_dflash.target.tower import BATCH_TOKENS

ASSUMPTION = (
    "The vision encoder is assumed to apply all its weights to every patch, with full attention in "
    "each tile; no run has calibrated that. Resizing images on the CPU can take longer, and is "
    "counted only without --gpu."
)
_ACTIVATION_WIDTHS = 16
"""One layer's values for a patch, in multiples of the encoder's width."""
_HOST_LAYER_S = 0.6e-3
"""The CPU's seconds to launch a layer's kernels, taken to be as for a layer of the target."""


@dataclass(frozen=True)
class EncoderCost:
    """What the encoder takes for the images of some data. Without images, that is nothing."""

    size: int = 0
    """The bytes of its weights, and of its activations for the largest image or batch."""
    weight_flops: float = 0
    attention_flops: float = 0
    """Both are for an image of the mean size."""
    layers: int = 0
    batch: int = 1
    """The images that are encoded together."""
    precision: Precision = "bf16"

    @classmethod
    def of(cls, target: Target, images: ImageStats | None, precision: Precision) -> "EncoderCost":
        if images is None:
            return cls()
        config = target.hf_config.vision_config
        # Qwen2-VL's ``hidden_size`` is that of the encoder's output.
        width = getattr(config, "embed_dim", None) or config.hidden_size
        layers = getattr(config, "depth", None) or config.num_hidden_layers
        inputs = target.image_processor.inputs(images.examples[0])
        pixels = inputs["pixel_values"]
        # Processors give flat patches [..., patches, values], or tiles [..., 3, rows, columns].
        if pixels.dim() <= 3:
            tiles = 1
            patches = pixels.shape[:-1].numel()
        else:
            tiles = pixels.shape[:-3].numel()
            patches = tiles * pixels.shape[-2:].numel() // config.patch_size**2
        patches_per_token = patches / target.image_processor.layout_of(inputs).tokens
        mean_patches = patches_per_token * images.mean_tokens
        keys = patches / tiles if tiles > 1 else mean_patches
        parameters = count_tower_parameters(target.hf_config)
        most_patches = patches_per_token * max(images.most_tokens, BATCH_TOKENS)
        activations = most_patches * _ACTIVATION_WIDTHS * width
        return cls(
            size=round((parameters + activations) * DTYPES[precision].itemsize),
            weight_flops=2 * parameters * mean_patches,
            attention_flops=4 * layers * width * mean_patches * keys,
            layers=layers,
            batch=max(BATCH_TOKENS // images.most_tokens, 1) if images.have_one_size else 1,
            precision="fp32" if precision == "fp32" else "bf16",
        )

    def seconds(self, gpu: Gpu) -> float:
        """For one image."""
        compute = gpu.matmul(self.weight_flops, self.precision)
        compute += gpu.attention(self.attention_flops, self.precision)
        return max(compute, self.layers * _HOST_LAYER_S / self.batch)
