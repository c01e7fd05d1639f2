"""What the rest of the project needs to know of a target, none of which takes its weights."""

from dataclasses import dataclass


@dataclass(frozen=True)
class TargetFacts:
    """Read from the target's config by ``ds_dflash.target.facts``."""

    vocab_size: int
    hidden_size: int
    intermediate_size: int
    num_heads: int
    num_kv_heads: int
    head_dim: int
    rms_norm_eps: float
    rope_theta: float
    max_positions: int
    embedding_scale: float
    layer_types: tuple[str, ...]
    layer_parameters: tuple[int, ...]
    layer_linear_parameters: tuple[int, ...]
    """Of each layer's parameters, those that ``target.precision: fp8`` stores in one byte."""
    layer_active_parameters: tuple[int, ...]
    """Of each layer's parameters, those that one token meets: fewer than all in a mixture of experts."""

    @property
    def num_layers(self) -> int:
        """Decoder layers."""
        return len(self.layer_types)
