"""Exporting a drafter that multiplies its token embeddings as one that does not.

Gemma scales its embeddings, but vLLM and SGLang give a drafter the table's own rows. So a new
drafter trains on those. One with a scale, from an earlier release or a warm start, is converted:
its residual stream is only ever read through RMSNorm, so dividing all that is added to the stream
by the scale gives the same drafts, but for the norms' epsilon.
"""

from collections.abc import Mapping

from torch import Tensor

from ds_dflash.drafter.layers import Layer
from ds_dflash.drafter.shape import DrafterShape
from ds_dflash.drafter.variants import variant_class
from ds_dflash.drafter.variants.dflash2 import ConvLayer
from ds_dflash.exports.engines import can_serve

_ADDED_TO_THE_STREAM = (".o_proj.weight", ".o_proj.bias", ".down_proj.weight")


def is_served_unscaled(family: str | None) -> bool:
    """Say whether vLLM or SGLang serves such a target. If not, transformers' scale is kept."""
    return any(can_serve(family).values())


def exported_shape(shape: DrafterShape, family: str | None) -> DrafterShape:
    """Return the shape as it is exported. A user's own kind of layer cannot be converted."""
    if is_served_unscaled(family) and variant_class(shape.variant).layer in (Layer, ConvLayer):
        return shape.model_copy(update={"embedding_scale": 1.0})
    return shape


def exported_weights(
    shape: DrafterShape, family: str | None, weights: Mapping[str, Tensor]
) -> dict[str, Tensor]:
    """Convert the state dict of a drafter of ``shape`` to one of ``exported_shape``."""
    divisor = shape.embedding_scale / exported_shape(shape, family).embedding_scale
    return {
        name: weight / divisor if _adds_to_the_stream(name) else weight
        for name, weight in weights.items()
    }


def _adds_to_the_stream(name: str) -> bool:
    # A variant's head may have layers too, with a stream of their own.
    return name.startswith("layers.") and name.endswith(_ADDED_TO_THE_STREAM)
