"""The engine that a config asks for: its context, its cache, its compiling and its memory."""

from typing import Any

import torch

from ds_dflash.config.schema import RunConfig
from ds_dflash.decoding.engine import Engine
from ds_dflash.decoding.sampling import GREEDY, Sampling
from ds_dflash.device import has_fp8
from ds_dflash.distributed.launch import Launch
from ds_dflash.drafter.model import Drafter
from ds_dflash.errors import UserError
from ds_dflash.target.model import Target
from ds_dflash.target.vision import Vision

_ASSUMED_CONTEXT_TOKENS = 131072
"""The context of a target that states no limit."""


def response_engine(
    model: Any,
    config: RunConfig,
    context: int,
    device: torch.device,
    launch: Launch,
    stop_ids: frozenset[int] = frozenset(),
    sampling: Sampling = GREEDY,
    stop_loops: bool = False,
    drafter: Drafter | None = None,
    vision: Vision | None = None,
) -> Engine:
    """Build the engine that writes the responses. ``ds-dflash plan`` times the same one."""
    return Engine(
        model,
        batch_size=config.generate.batch_size,
        context_tokens=context,
        sampling=sampling,
        stop_ids=stop_ids,
        stop_loops=stop_loops,
        drafter=drafter,
        adaptive=True,
        vision=vision,
        fp8_cache=has_fp8_cache(config, device),
        **engine_options(config, device, launch),
    )


def has_fp8_cache(config: RunConfig, device: torch.device) -> bool:
    return config.wants_fp8_cache and has_fp8(device)


def engine_options(config: RunConfig, device: torch.device, launch: Launch) -> dict[str, Any]:
    """How one rank's engine is compiled, and how much of the device's memory it may take."""
    on_gpu = device.type == "cuda"
    has_own_gpu = on_gpu and not config.topology.share_gpu
    return {
        "cuda_graphs": config.generate.cuda_graphs,
        "backend": config.compile.backend if on_gpu else "none",
        "memory_share": 1 if has_own_gpu else 1 / launch.local_ranks,
    }


def context_tokens(config: RunConfig, target: Target, *, local: bool = False) -> int:
    """The most tokens in a prompt and its response.

    That is ``generate.context_tokens``, else ``data.context_tokens``, else the longest context that
    the target can decode, and never more than that. A drafter without a window is trained on a row
    at most. With ``local``, the cap is our own engine's even if an endpoint writes the responses.
    """
    requested = config.generate.context_tokens
    limit = target.max_context_tokens(served=bool(config.generate.endpoint))
    if requested and limit and requested > limit:
        raise UserError(
            f"generate.context_tokens: the target can decode only {limit} positions; "
            "set it to at most that."
        )
    if local:
        limit = target.max_context_tokens()
    trained = config.data.context_tokens
    if not trained and config.drafter.sliding_window is None:
        trained = config.data.row_tokens
    wanted = requested or trained or limit or _ASSUMED_CONTEXT_TOKENS
    return min(wanted, limit or wanted)
