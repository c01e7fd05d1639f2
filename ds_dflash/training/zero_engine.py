"""The drafter inside a DeepSpeed engine whose world is the drafter ranks."""

from collections.abc import Iterator
from typing import Any

import torch.distributed as dist
from pydantic import ValidationError
from torch import Tensor, nn

from ds_dflash.config.deepspeed import engine_settings
from ds_dflash.config.schema import ResolvedTrain
from ds_dflash.device import DTYPES
from ds_dflash.drafter.batch import Batch
from ds_dflash.drafter.layers import Projection
from ds_dflash.drafter.loss import Objective, Scores
from ds_dflash.errors import UserError
from ds_dflash.terminal import quiet_libraries
from ds_dflash.training.checkpoints.storage import MASTER, Reader
from ds_dflash.training.optimizer import Optimizer
from ds_dflash.training.payload import Payload
from ds_dflash.training.zero_partition import Piece, pieces_of


def import_deepspeed() -> Any:
    """DeepSpeed is slow to import, and target ranks never need it."""
    with quiet_libraries():
        import deepspeed
    return deepspeed


def check_zero_settings(settings: dict[str, Any]) -> None:
    """Hold the ``zero_optimization`` section of an engine's settings to DeepSpeed's own schema."""
    try:
        import_deepspeed().runtime.zero.config.DeepSpeedZeroConfig(**settings["zero_optimization"])
    except ValidationError as error:
        detail = error.errors()[0]
        key = ".".join(map(str, detail["loc"]))
        raise UserError(f"deepspeed: zero_optimization.{key}: {detail['msg']}.") from None


def _matrices(objective: Objective, include_variants: bool) -> set[Tensor]:
    """The weights that get Muon and weight decay: no vectors, and no tables over the vocabulary.

    The matrices that a variant adds are among them only with ``include_variants``.
    """
    vocab_size = objective.drafter.shape.vocab_size
    matrices: set[Tensor] = set()
    for module in objective.modules():
        if isinstance(module, Projection):
            matrices.add(module.weight)
        elif isinstance(module, nn.Linear):
            is_matrix = module.out_features not in (1, vocab_size)
            if include_variants and is_matrix:
                matrices.add(module.weight)
    return matrices


class ZeroEngine:
    """Accumulates batches into optimizer steps. Making one, and training with it, are collectives.

    ``user_settings`` are those of the config's ``deepspeed`` key.
    """

    def __init__(
        self, objective: Objective, train: ResolvedTrain, user_settings: dict[str, Any]
    ) -> None:
        self._drafter = objective.drafter
        self._fp8 = train.precision == "fp8"
        named = objective.trained_parameters()
        matrices = _matrices(objective, train.all_matrices)
        matrix_group = [(name, weight) for name, weight in named if weight in matrices]
        other_group = [(name, weight) for name, weight in named if weight not in matrices]
        # A parameter of odd size would misalign all that follow it in the flat buffer.
        other_group.sort(key=lambda item: item[1].numel() % 8 > 0)
        # The names with ``_conv.`` are those of dflash2's convolutions, which have their own rate.
        self._optimizer = Optimizer(
            [
                {
                    "params": [weight for _, weight in matrix_group],
                    "weight_decay": train.weight_decay,
                    "orthogonal": train.optimizer == "muon",
                    "momentum": train.momentum,
                },
                {
                    "params": [weight for _, weight in other_group],
                    "weight_decay": 0.0,
                    "orthogonal": False,
                },
            ],
            DTYPES[train.precision],
            {name: train.conv_lr_share for name, _ in named if "_conv." in name},
        )
        settings = engine_settings(user_settings, train, dist.get_world_size())
        check_zero_settings(settings)
        deepspeed = import_deepspeed()
        # On a CPU, DeepSpeed would spend minutes building an all-reduce that only inference uses.
        deepspeed.ops.__compatible_ops__["deepspeed_shm_comm"] = False
        # Left to itself, ZeRO makes a second group of the drafters. That one would have torch's
        # timeout, and the watchdog could not see its errors.
        deepspeed.utils.groups._WORLD_GROUP = dist.group.WORLD
        with quiet_libraries():
            self._engine, *_ = deepspeed.initialize(
                model=objective,
                optimizer=self._optimizer,
                config=settings,
                dist_init_required=False,
            )
        # ZeRO also skips a step whose norm is not finite, so searching every gradient is a waste.
        self._engine.optimizer.check_overflow = lambda partition_gradients: None
        self._pieces = [pieces_of(matrix_group), pieces_of(other_group)]
        self._optimizer.attach(self._pieces)

    def set_rate(self, rate: float) -> None:
        for group in self._optimizer.param_groups:
            group["lr"] = rate

    def accumulate(self, payload: Payload, batch: Batch, scale: float) -> Scores:
        """Run forward and backward, and add ``scale`` times the gradient to all ranks' sum."""
        scores = self._engine(payload.features, payload.teacher, batch)
        self._engine.backward(scores.loss * (scale * dist.get_world_size()), scale_wrt_gas=False)
        return Scores(scores.loss.detach(), scores.correct)

    def advance(self) -> bool:
        """Call it after every batch. After a step's last, it applies a finite gradient.

        Returns whether the weights were updated.
        """
        self._engine.step()
        applied = self._engine.was_step_applied()
        if applied and self._fp8:
            self._drafter.cast_to_fp8()
        return applied

    @property
    def gradient_norm(self) -> float:
        """The last step's gradient norm, before clipping."""
        return float(self._engine.get_global_grad_norm())

    @property
    def updates(self) -> int:
        """The steps that were applied, and not skipped."""
        return int(next(iter(self._optimizer.state.values()))["step"])

    def close(self) -> None:
        """Remove ZeRO's hooks on the parameters, which would keep its state in memory for good."""
        self._engine.destroy()

    def state(self) -> Iterator[tuple[str, Piece, Tensor]]:
        """Views of this rank's fp32 master weights and optimizer moments.

        Each comes after its kind (``MASTER``, or the moment's name) and the piece of a parameter
        that it belongs to.
        """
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
        """Copy the fp32 masters to the model, after a change through ``state``. A collective."""
        self._engine.optimizer.update_lp_params()
        # ``cast`` is a weight's FP8 copy. There is none before the warm-up.
        if self._fp8 and self._drafter.fc.cast is not None:
            self._drafter.cast_to_fp8()
