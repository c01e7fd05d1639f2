"""How much device memory each role needs, by arithmetic."""

import math
from collections import Counter
from dataclasses import dataclass, replace
from functools import cache

import torch

from ds_dflash.config.arguments import check_positive
from ds_dflash.config.schema import RunConfig
from ds_dflash.device import pick_device
from ds_dflash.drafter.model import count_parameters
from ds_dflash.drafter.shape import DrafterShape
from ds_dflash.drafter.slots import chunk_slots
from ds_dflash.errors import UserError
from ds_dflash.generation.responder import context_tokens
from ds_dflash.kernels.precision import DTYPES
from ds_dflash.target.outline import RECURRENT_LAYER, read_config
from ds_dflash.training.setup import Setup

GIB = 2**30
_USABLE = 0.92
"""CUDA and NCCL take their share of a GPU, and the allocator wastes some."""
_STATE_SIZES = "linear_num_value_heads", "linear_key_head_dim", "linear_value_head_dim"


def drafter_bytes(setup: Setup, drafters: int) -> int:
    """Weights, gradients, this rank's share of the optimizer, the head, activations and receive buffers."""
    config, shape = setup.config, setup.shape
    size = DTYPES[config.train.precision].itemsize
    parameters, head = _parameters(shape.model_dump_json()), shape.vocab_size * shape.hidden_size
    # Masters, two moments and an fp32 gradient are shared out.
    state = parameters * 2 * size + parameters * 16 // drafters + head * size
    if config.train.precision == "fp8":
        state += 2 * (parameters + head)
    slots = config.data.anchors_per_row * shape.block_size
    per_slot = (
        3 * shape.intermediate_size + 5 * shape.hidden_size + 3 * shape.num_heads * shape.head_dim
    )
    activations = (
        shape.num_layers * slots * per_slot
        + min(slots, chunk_slots(shape.vocab_size)) * shape.vocab_size
    )
    return state + size * (activations + (config.topology.rows_ahead + 1) * _features(setup))


def stage_bytes(setup: Setup, stages: int) -> list[int]:
    """For each stage: its weights, one layer's activations and its send buffers."""
    config, facts = setup.config, setup.facts
    size = DTYPES[config.target_precision].itemsize
    table = facts.vocab_size * facts.hidden_size * size
    activations = config.data.row_tokens * (3 * facts.intermediate_size + 12 * facts.hidden_size)
    needs = []
    for layers in setup.stage_layers(stages):
        need = size * (activations + config.topology.rows_ahead * _features(setup)) + table * (
            layers.start == 0
        )
        if layers.stop == setup.needed_layers and (
            config.loss.teacher_width or setup.checks_responses
        ):
            layers, need = range(layers.start, facts.num_layers), need + table
        need += size * sum(facts.layer_parameters[index] for index in layers)
        if config.target.precision == "fp8":
            need -= sum(facts.layer_linear_parameters[index] for index in layers)
        needs.append(need)
    return needs


def colocated_bytes(setup: Setup, ranks: int) -> int:
    """Both roles on one of ``ranks``. They share one buffer, and have no rings."""
    lone = replace(setup, config=setup.config.updated("topology", rows_ahead=0))
    return drafter_bytes(lone, ranks) + stage_bytes(lone, 1)[0]


def layout_bytes(setup: Setup, targets: int, drafters: int) -> int:
    """On the fullest GPU. Without ``targets``, each drafter has both roles."""
    if not targets:
        return colocated_bytes(setup, drafters)
    return max(
        *stage_bytes(setup, setup.config.topology.target_stages), drafter_bytes(setup, drafters)
    )


def fits(need: int, capacity: int) -> bool:
    """Whether a GPU of ``capacity`` bytes has room."""
    return need <= capacity * _USABLE


def gpu_capacity(gib: float | None = None) -> int | None:
    """Bytes on one GPU: as given, else as found here, else unknown."""
    if gib is not None:
        check_positive("--gpu-gib", gib)
        return int(gib * GIB)
    return (
        torch.cuda.get_device_properties(0).total_memory if pick_device().type == "cuda" else None
    )


def stages_needed(setup: Setup, capacity: int) -> int:
    """The configured number of stages if each fits a GPU of ``capacity`` bytes, else the next number that does."""
    for stages in range(setup.config.topology.target_stages, setup.needed_layers + 1):
        if fits(max(stage_bytes(setup, stages)), capacity):
            return stages
    raise UserError(
        f"The target does not fit GPUs of {capacity / GIB:.3g} GiB in any number of stages. Lower data.row_tokens, "
        "or set target.precision=fp8 or target.check_responses=false."
    )


def check_target_fits(setup: Setup, capacity: int) -> None:
    """Refuse a target that is too large for its stages, and say how many it needs; or one too large to colocate."""
    need = colocated_bytes(setup, len(setup.topology.drafters))
    if setup.config.topology.colocate and not fits(need, capacity):
        raise UserError(
            f"The target and the drafter do not fit one GPU together: they need about {need / GIB:.3g} GiB, and a GPU "
            f"has {capacity / GIB:.3g}. Set topology.colocate=false, or target.precision=fp8."
        )
    stages, needed = setup.config.topology.target_stages, stages_needed(setup, capacity)
    if needed > stages:
        raise UserError(
            f"The target does not fit: a rank needs about {max(stage_bytes(setup, stages)) / GIB:.3g} GiB, and a GPU "
            f"has {capacity / GIB:.3g}. Set topology.target_stages={needed} and launch at least {needed + 1} ranks."
        )


@dataclass(frozen=True)
class WholeTarget:
    """What decoding holds on one device, in bytes."""

    loaded: int
    """The weights before any cast to FP8."""
    weights: int
    token: int
    """Keys and values for one token."""
    seat: int
    """Recurrent states for one sequence."""
    context_tokens: int

    @classmethod
    def of(cls, setup: Setup) -> "WholeTarget":
        config, facts = setup.config, setup.facts
        text, size = (
            read_config(config.target).get_text_config(),
            DTYPES[config.target_precision].itemsize,
        )
        tables = 1 if getattr(text, "tie_word_embeddings", False) else 2
        loaded = size * (
            sum(facts.layer_parameters) + tables * facts.vocab_size * facts.hidden_size
        )
        recurrent = facts.layer_types.count(RECURRENT_LAYER)
        return cls(
            loaded,
            loaded - sum(facts.layer_linear_parameters) * (config.target_precision == "fp8"),
            size * 2 * (facts.num_layers - recurrent) * facts.num_kv_heads * facts.head_dim,
            4 * recurrent * math.prod(getattr(text, key, 0) for key in _STATE_SIZES),
            decoding_context(config),
        )

    @property
    def least(self) -> int:
        """With one full context."""
        return max(self.loaded, self.weights + self.seat + self.token * self.context_tokens)


def decoding_context(config: RunConfig) -> int:
    """The most tokens in a prompt and its response."""
    return context_tokens(config, read_config(config.target))


def unanswered(config: RunConfig) -> list[str]:
    """The keys whose prompts have no responses yet."""
    return [key for key, (_, out) in config.prompt_files.items() if not out.exists()]


def whole_target_fits(setup: Setup, capacity: int) -> bool:
    """Whether one GPU of ``capacity`` bytes can decode with the target."""
    return fits(WholeTarget.of(setup).least, capacity)


def check_generation_fits(setup: Setup, capacity: int) -> None:
    """Refuse to write responses here with a target that is too large for that."""
    if setup.config.generate.endpoint or not unanswered(setup.config):
        return
    hosts, whole = setup.topology.hosts, WholeTarget.of(setup)
    copies = max(Counter(hosts).values()) if setup.config.topology.share_gpu else 1
    if not fits(copies * whole.least, capacity):
        shared = f" for each of the {copies} ranks that share it" if copies > 1 else ""
        shorter = (
            ", or lower generate.context_tokens" if fits(copies * whole.loaded, capacity) else ""
        )
        raise UserError(
            f"The target is too large to write the responses here. With one context of {whole.context_tokens:,} tokens "
            f"it needs about {whole.least / GIB:.3g} GiB on one GPU{shared}, and a GPU has {capacity / GIB:.3g}. "
            f"Serve it on several GPUs and put the server's OpenAI-compatible URL in generate.endpoint{shorter}."
        )


@cache
def _parameters(shape: str) -> int:
    """Counting builds the drafter, which is too slow to do for each of a thousand splits."""
    return count_parameters(DrafterShape.model_validate_json(shape))


def _features(setup: Setup) -> int:
    return (
        len(setup.shape.target_layer_ids) * setup.config.data.row_tokens * setup.shape.hidden_size
    )
