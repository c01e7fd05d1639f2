"""Dividing each channel of the tapped states by its usual size. An export has the division folded into ``fc``.

A target's channels differ in size by orders of magnitude, and unscaled the few largest drown the rest. The divisors are
powers of two, so the folded weights compute exactly what training did.
"""

from collections.abc import Iterator

import numpy as np
import torch
import torch.distributed as dist
from torch import Tensor

from ds_dflash.distributed.rank import Rank
from ds_dflash.distributed.schedule import Item
from ds_dflash.drafter.model import Drafter
from ds_dflash.errors import UserError
from ds_dflash.training.checkpoints.storage import DIVISOR, MASTER, READS_FEATURES, Reader
from ds_dflash.training.payload import Payload
from ds_dflash.training.row_sources import RowSource
from ds_dflash.training.setup import Setup
from ds_dflash.training.zero_engine import ZeroEngine
from ds_dflash.training.zero_partition import Piece

_FAINTEST = 1 / 16
"""Of its layer's typical channel. One that is nearly always silent must not be blown up where it speaks."""


def usual_sizes(features: Tensor) -> Tensor:
    """From [tapped layers, tokens, H], each channel's median magnitude as a power of two, [tapped layers, 1, H]."""
    sizes = features.abs().median(1, keepdim=True).values.float()
    return _power_of_two(sizes.maximum(sizes.median(2, keepdim=True).values * _FAINTEST))


class ScaledRows:
    """A source of rows. It measures the run's first row, and leaves the states before that as they are."""

    def __init__(
        self, rows: RowSource, setup: Setup, rank: Rank, drafter: Drafter, engine: ZeroEngine
    ) -> None:
        self.buffer, self._rows, self._setup, self._rank = rows.buffer, rows, setup, rank
        self._drafter, self._engine = drafter, engine
        self._divisors = torch.ones_like(rows.buffer.features[:, :1], dtype=torch.float32)

    def fetch(self, item: Item) -> Payload:
        """For each rank's first row of the run, a collective."""
        payload = self._rows.fetch(item)
        if item == Item(dist.get_rank()):
            self._measure(
                payload.features[:, : np.flatnonzero(self._setup.row(item).supervised)[-1] + 1]
            )
        payload.features.div_(self._divisors)
        return payload

    def state(self) -> Iterator[tuple[str, Piece, Tensor]]:
        """For a checkpoint. All ranks have the same, so the first one saves it."""
        if dist.get_rank() == 0:
            values = self._divisors.view(-1)
            yield DIVISOR, Piece(READS_FEATURES, (len(values),), 0, slice(0, len(values))), values

    def restore(self, checkpoint: Reader) -> None:
        checkpoint.read_into(self._divisors.view(-1), DIVISOR, READS_FEATURES, 0)

    def _measure(self, features: Tensor) -> None:
        self._divisors.copy_(usual_sizes(features))
        self._rank.waiting("waiting for the first drafter to measure the target's states")
        dist.broadcast(self._divisors, 0)
        if not (self._divisors.isfinite() & (self._divisors > 0)).all():
            raise UserError(
                "train.scale_features cannot measure the target's hidden states: in the first row, they hold NaN or "
                "infinity, or most of a tapped layer's are zero. Check the target's weights and target.precision."
            )
        if self._setup.config.drafter.init_from is not None:
            self._keep_function()

    @torch.no_grad()
    def _keep_function(self) -> None:
        """Multiply inherited weights by what their inputs are now divided by."""
        # A factor common to all channels is free. It gives fc the size of another matrix, so that one rate suits both.
        scaled, other = (
            self._drafter.fc.weight * self._divisors.flatten(),
            self._drafter.layers[0].kv_proj.weight,
        )
        self._divisors *= _power_of_two(other.float().std() / scaled.std())
        factors = self._divisors.flatten().repeat(len(scaled))
        for kind, piece, values in self._engine.state():
            if (kind, piece.name) == (MASTER, READS_FEATURES):
                values *= factors[piece.start : piece.start + piece.size]
        self._engine.adopt_masters()


def _power_of_two(values: Tensor) -> Tensor:
    return values.log2().round().exp2()
