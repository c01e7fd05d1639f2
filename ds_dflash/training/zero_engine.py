"""The drafter inside a DeepSpeed engine whose world is the drafter ranks."""

from collections.abc import Iterator
from typing import Any

import torch
import torch.distributed as dist
from pydantic import ValidationError
from torch import Tensor, nn

from ds_dflash.config.deepspeed import engine_settings
from ds_dflash.config.schema import RunConfig
from ds_dflash.drafter.batch import Batch
from ds_dflash.drafter.layers import Projection
from ds_dflash.drafter.loss import Objective, Scores
from ds_dflash.errors import UserError
from ds_dflash.terminal import quiet_libraries
from ds_dflash.tracking.mirrors import enabled_sections
from ds_dflash.training.checkpoints.storage import MASTER, Reader
from ds_dflash.training.optimizer import Optimizer
from ds_dflash.training.payload import Payload
from ds_dflash.training.zero_partition import Piece, pieces_of


def checked_settings(config: RunConfig, drafters: int) -> dict[str, Any]:
    """The engine's settings, once the sections on ZeRO and on trackers have passed DeepSpeed's own schemas."""
    settings = engine_settings(config, drafters)
    enabled_sections(config)
    # DeepSpeed is slow to import, and target ranks never need it.
    with quiet_libraries():
        from deepspeed.runtime.zero.config import DeepSpeedZeroConfig
    try:
        DeepSpeedZeroConfig(**settings["zero_optimization"])
    except ValidationError as error:
        detail = error.errors()[0]
        raise UserError(
            f"deepspeed: zero_optimization.{'.'.join(map(str, detail['loc']))}: {detail['msg']}."
        ) from None
    return settings


def _matrices(objective: Objective, of_variant: bool) -> set[Tensor]:
    """A variant's table for the vocabulary is no matrix in this sense, nor is a single row."""
    vocab_size = objective.drafter.shape.vocab_size
    return {
        module.weight
        for module in objective.modules()
        if isinstance(module, Projection)
        or (
            of_variant
            and isinstance(module, nn.Linear)
            and module.out_features not in (1, vocab_size)
        )
    }


class ZeroEngine:
    """Accumulates rows into steps. Making one, and training with it, are collectives."""

    def __init__(self, objective: Objective, config: RunConfig, dtype: torch.dtype) -> None:
        self._drafter, self._fp8 = objective.drafter, config.train.precision == "fp8"
        named = objective.trained_parameters()
        train, matrices = config.train, _matrices(objective, config.train.all_matrices)
        # A parameter of odd size would misalign all that follow it in the flat buffer.
        rest = sorted(
            (item for item in named if item[1] not in matrices),
            key=lambda item: item[1].numel() % 8 > 0,
        )
        groups = [item for item in named if item[1] in matrices], rest
        options = (
            {
                "weight_decay": train.weight_decay,
                "orthogonal": train.optimizer == "muon",
                "momentum": train.momentum,
            },
            {"weight_decay": 0.0, "orthogonal": False},
        )
        self._optimizer = Optimizer(
            [
                {"params": [tensor for _, tensor in group], **more}
                for group, more in zip(groups, options, strict=True)
            ],
            dtype,
            {name: train.conv_lr_share for name, _ in named if "_conv." in name},
        )
        settings = checked_settings(config, dist.get_world_size())
        import deepspeed

        # On a CPU, DeepSpeed would spend minutes building a shared-memory all-reduce that only inference uses.
        deepspeed.ops.__compatible_ops__["deepspeed_shm_comm"] = False
        # Left to itself, ZeRO makes a second group of the drafters, with torch's timeout and out of our sight.
        deepspeed.utils.groups._WORLD_GROUP = dist.group.WORLD
        with quiet_libraries():
            self._engine, *_ = deepspeed.initialize(
                model=objective,
                optimizer=self._optimizer,
                config=settings,
                dist_init_required=False,
            )
        # ZeRO also skips a step whose norm is not finite, which makes this search through every gradient a waste.
        self._engine.optimizer.check_overflow = lambda partition_gradients: None
        self._pieces = [pieces_of(group) for group in groups]
        self._optimizer.attach(self._pieces)

    def set_rate(self, rate: float) -> None:
        for group in self._optimizer.param_groups:
            group["lr"] = rate

    def accumulate(self, payload: Payload, batch: Batch, scale: float) -> Scores:
        """Add ``scale`` times the batch's gradient to the sum over all ranks. Follow it with ``advance``."""
        scores = self._engine(payload.features, payload.teacher, batch)
        self._engine.backward(scores.loss * (scale * dist.get_world_size()), scale_wrt_gas=False)
        return Scores(scores.loss.detach(), scores.correct)

    def advance(self) -> bool:
        """Call it after every batch. After a step's last, it applies the gradient if that is finite, and says so."""
        self._engine.step()
        applied = self._engine.was_step_applied()
        if applied and self._fp8:
            self._drafter.cast_to_fp8()
        return applied

    @property
    def gradient_norm(self) -> float:
        """Of the last step, before clipping."""
        return float(self._engine.get_global_grad_norm())

    @property
    def updates(self) -> int:
        """Steps that were applied."""
        return int(next(iter(self._optimizer.state.values()))["step"])

    def close(self) -> None:
        """ZeRO's hooks on the parameters would keep all of the state in memory for good."""
        self._engine.destroy()

    def state(self) -> Iterator[tuple[str, Piece, Tensor]]:
        """Views of this rank's fp32 masters and optimizer moments, each with its kind."""
        for group, pieces in zip(self._optimizer.param_groups, self._pieces, strict=True):
            (flat,) = group["params"]
            for kind, values in {MASTER: flat.detach(), **self._optimizer.state[flat]}.items():
                if kind != "step":
                    yield from (
                        (kind, piece, values[piece.within]) for piece in pieces if piece.size
                    )

    def restore(self, checkpoint: Reader) -> None:
        """Take this rank's pieces from a checkpoint of any number of ranks. A collective."""
        for kind, piece, values in self.state():
            checkpoint.read_into(values, kind, piece.name, piece.start)
        for state in self._optimizer.state.values():
            state["step"].fill_(checkpoint.manifest.updates)
        self.adopt_masters()

    def adopt_masters(self) -> None:
        """Compute with the masters, after they have been changed through ``state``. A collective."""
        self._engine.optimizer.update_lp_params()
        if self._fp8 and self._drafter.fc.cast is not None:
            self._drafter.cast_to_fp8()
