"""Where a trainer gets a row's features, which are the target's tapped hidden states."""

from collections.abc import Iterator
from typing import Protocol

import numpy as np
import torch
import torch.distributed as dist
from torch import Tensor

from ds_dflash.distributed.flow import Endpoint, Flow, Place
from ds_dflash.distributed.rank_state import RankState
from ds_dflash.distributed.routing import Item
from ds_dflash.distributed.schedule import Schedule
from ds_dflash.errors import UserError
from ds_dflash.training.checkpoints.storage import DIVISOR, FEATURE_PROJECTION, MASTER, Reader
from ds_dflash.training.drafter_role import DrafterRole
from ds_dflash.training.payload import Payload, new_payload
from ds_dflash.training.resolved import ResolvedConfig
from ds_dflash.training.target_role import TargetRole
from ds_dflash.training.zero_engine import ZeroEngine
from ds_dflash.training.zero_partition import Piece

_MIN_CHANNEL_SIZE = 1 / 16
"""The least size that a channel is taken to have, as a share of its layer's median channel.

It keeps a mostly zero channel from being blown up.
"""


class FeatureSource(Protocol):
    buffer: Payload
    """One of the payloads that ``fetch`` returns, to compile with."""

    def fetch(self, item: Item) -> Payload:
        """A row's payload. The caller may use it until the next call."""


class LocalFeatures:
    """Runs the target in this process, on each row when it is asked for."""

    def __init__(self, target: TargetRole, state: RankState) -> None:
        self.target = target
        self.buffer = target.payload
        self._state = state

    def fetch(self, item: Item) -> Payload:
        self.target.compute_row(item, self._state.working)
        self._state.working(f"running the drafter on {item}")
        return self.buffer


class RemoteFeatures:
    """Receives from target ranks. Rows arrive ahead of time, so ask in the schedule's order."""

    def __init__(
        self, config: ResolvedConfig, schedule: Schedule, endpoint: Endpoint, device: torch.device
    ) -> None:
        ring = [new_payload(config, device) for _ in range(config.rows_ahead)]
        drafters = endpoint.topology.drafters
        pipelines = len(endpoint.topology.pipelines)
        tasks = schedule.arrivals(drafters.index(endpoint.rank), len(drafters), pipelines)
        places = [Place(payload, payload.tensors()) for payload in ring]
        self.buffer = ring[0]
        self._flow = iter(Flow(endpoint, tasks, places))

    def fetch(self, item: Item) -> Payload:
        arrived, payload = next(self._flow)
        assert arrived.item == item
        return payload


class ScaledFeatures:
    """Divides each channel of another source by its usual size, for ``train.scale_features``.

    A target's channels differ in size by orders of magnitude, and the few largest would drown the
    rest. The sizes are measured on the run's first training row; until then nothing is scaled. An
    export has the division folded into ``fc``, the drafter's projection of the features. The
    divisors are powers of two, so the folded weights compute exactly what training did.
    """

    def __init__(
        self, source: FeatureSource, role: DrafterRole, engine: ZeroEngine, state: RankState
    ) -> None:
        self.buffer = source.buffer
        self._source = source
        self._role = role
        self._engine = engine
        self._state = state
        self._divisors = torch.ones_like(source.buffer.features[:, :1], dtype=torch.float32)

    def fetch(self, item: Item) -> Payload:
        """The scaled payload. For each rank's first row of the run, this is a collective."""
        payload = self._source.fetch(item)
        if item == Item(dist.get_rank()):
            # The row's padding would distort the sizes.
            last_response_token = np.flatnonzero(self._role.read_row(item).supervised)[-1]
            self._measure(payload.features[:, : last_response_token + 1])
        payload.features.div_(self._divisors)
        return payload

    def state(self) -> Iterator[tuple[str, Piece, Tensor]]:
        """The divisors for a checkpoint, in the form of ``ZeroEngine.state``.

        All ranks have the same, so the first saves them.
        """
        if dist.get_rank() == 0:
            values = self._divisors.view(-1)
            piece = Piece(FEATURE_PROJECTION, (len(values),), 0, slice(0, len(values)))
            yield DIVISOR, piece, values

    def restore(self, checkpoint: Reader) -> None:
        checkpoint.read_into(self._divisors.view(-1), DIVISOR, FEATURE_PROJECTION, 0)

    def _measure(self, features: Tensor) -> None:
        self._divisors.copy_(channel_sizes(features))
        self._state.waiting("waiting for the first drafter to measure the target's states")
        dist.broadcast(self._divisors, 0)
        if not (self._divisors.isfinite() & (self._divisors > 0)).all():
            raise UserError(
                "train.scale_features cannot measure the target's hidden states: in the first row, "
                "they hold NaN or infinity, or most of a tapped layer's are zero. Check the "
                "target's weights and target.precision."
            )
        if self._role.config.init_from is not None:
            self._rescale_inherited_weights()

    @torch.no_grad()
    def _rescale_inherited_weights(self) -> None:
        """In a warm start, multiply ``fc`` by its inputs' divisors, so that its output stays."""
        drafter = self._role.drafter
        scaled_fc = drafter.fc.weight * self._divisors.flatten()
        # A factor common to all channels changes nothing, as fc's output is normalised. This one
        # gives fc the size of another matrix, so that one learning rate suits both.
        other_std = drafter.layers[0].kv_proj.weight.float().std()
        self._divisors *= _nearest_power_of_two(other_std / scaled_fc.std())
        factors = self._divisors.flatten().repeat(len(scaled_fc))
        for kind, piece, values in self._engine.state():
            if kind == MASTER and piece.name == FEATURE_PROJECTION:
                values *= factors[piece.start : piece.start + piece.size]
        self._engine.adopt_masters()


def channel_sizes(features: Tensor) -> Tensor:
    """Each channel's median magnitude, as a power of two.

    [tapped layers, tokens, hidden] -> [tapped layers, 1, hidden]
    """
    sizes = features.abs().median(1, keepdim=True).values.float()
    floor = sizes.median(2, keepdim=True).values * _MIN_CHANNEL_SIZE
    return _nearest_power_of_two(sizes.maximum(floor))


def _nearest_power_of_two(values: Tensor) -> Tensor:
    return values.log2().round().exp2()
