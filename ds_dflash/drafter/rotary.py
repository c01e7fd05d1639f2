"""RoPE angles in fp32."""

import torch
from torch import Tensor
from transformers import Qwen3Config
from transformers.modeling_rope_utils import ROPE_INIT_FUNCTIONS

from ds_dflash.drafter.shape import DrafterShape
from ds_dflash.errors import UserError, explained


class Rotary:
    """Not a module, so that casting the drafter to bf16 cannot round the frequencies."""

    def __init__(self, shape: DrafterShape) -> None:
        rope = dict(shape.rope_parameters)
        if (kind := rope["rope_type"]) == "default":
            exponents = torch.arange(0, shape.head_dim, 2, device="cpu").float() / shape.head_dim
            self.frequencies, self.amplitude = 1.0 / rope["rope_theta"] ** exponents, 1.0
        elif kind in ("linear", "yarn", "llama3"):
            if "factor" not in rope:
                raise UserError(
                    f"The drafter's rope_parameters are of type '{kind}' but have no factor."
                )
            sizes = {"head_dim": shape.head_dim, "max_position_embeddings": shape.max_positions}
            problem = f"The drafter's rope_parameters {shape.rope_parameters} cannot be computed"
            with torch.device("cpu"), explained(problem, Exception):
                self.frequencies, self.amplitude = ROPE_INIT_FUNCTIONS[kind](
                    Qwen3Config(**sizes, rope_parameters=rope)
                )
                if not (self.frequencies * self.amplitude).isfinite().all():
                    raise ValueError("they give no finite angles")
        else:
            raise UserError(
                f"The drafter's rope_type '{kind}' is not supported: only default, linear, yarn, llama3."
            )

    def __call__(self, positions: Tensor) -> tuple[Tensor, Tensor]:
        """cos and sin, [positions, head_dim / 2]."""
        self.frequencies = self.frequencies.to(positions.device)
        angles = positions[:, None] * self.frequencies
        return angles.cos() * self.amplitude, angles.sin() * self.amplitude
