"""Muon's orthogonalisation, for matrices that ZeRO has cut into pieces on several ranks."""

import math
from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass

import torch
import torch.distributed as dist
from torch import Tensor

from ds_dflash.training.zero_partition import Piece

_NEWTON_SCHULZ = 3.4445, -4.7750, 2.0315


def orthogonalise(matrix: Tensor) -> Tensor:
    """Five Newton-Schulz steps, which bring the singular values near 1."""
    tall = matrix.shape[0] > matrix.shape[1]
    x = matrix.T if tall else matrix
    x = x / x.norm().clamp_min(1e-12)
    linear, cubic, quintic = _NEWTON_SCHULZ
    for _ in range(5):
        gram = x @ x.T
        x = torch.addmm(x, torch.addmm(gram, gram, gram, beta=cubic, alpha=quintic), x, beta=linear)
    return x.T if tall else x


def choose_workers(shapes: Sequence[tuple[int, ...]], owners: Sequence[Sequence[int]]) -> list[int]:
    """For each matrix, the owner that orthogonalises it: the least busy one. Those with one owner are dealt first."""
    costs = [min(shape) ** 2 * (2 * max(shape) + min(shape)) for shape in shapes]
    busy: Counter[int] = Counter()
    workers = {}
    for index in sorted(range(len(shapes)), key=lambda index: (len(owners[index]) > 1, -costs[index])):
        workers[index] = min(owners[index], key=busy.__getitem__)
        busy[workers[index]] += costs[index]
    return [workers[index] for index in range(len(shapes))]


@dataclass(frozen=True)
class _Matrix:
    piece: Piece
    """This rank's."""
    runs: dict[int, slice]
    """Each owner's elements."""
    worker: int


class Orthogonaliser:
    """A matrix goes to one of its owners, and its update comes back. Making one and calling it are collectives."""

    def __init__(self, pieces: Sequence[Piece], device: torch.device) -> None:
        self._rank = dist.get_rank()
        bounds = torch.zeros(len(pieces), dist.get_world_size(), 2, dtype=torch.int64, device=device)
        bounds[:, self._rank] = torch.tensor([(piece.start, piece.start + piece.size) for piece in pieces])
        dist.all_reduce(bounds)
        runs = [{rank: slice(*run) for rank, run in enumerate(each) if run[0] < run[1]} for each in bounds.tolist()]
        workers = choose_workers([piece.shape for piece in pieces], list(map(list, runs)))
        self._matrices = [_Matrix(*each) for each in zip(pieces, runs, workers, strict=True) if each[0].size]
        self.pieces = [matrix.piece for matrix in self._matrices]
        """Those that are not empty."""

    def __call__(self, directions: Sequence[Tensor]) -> list[Tensor]:
        """From this rank's flat pieces of the matrices to the same pieces of their orthogonalised forms."""
        held = [self._with_room(matrix, values) for matrix, values in zip(self._matrices, directions, strict=True)]
        # The exchanges come before and after all the products, so that the workers compute side by side.
        self._exchange(held, to_workers=True)
        updates = []
        for matrix, values in zip(self._matrices, held, strict=True):
            if matrix.worker == self._rank:
                whole = values.view(matrix.piece.shape)
                whole.copy_(orthogonalise(whole))
            updates.append(values[matrix.runs[self._rank]] if matrix.worker == self._rank else values)
        self._exchange(held, to_workers=False)
        return updates

    def _with_room(self, matrix: _Matrix, values: Tensor) -> Tensor:
        """A worker needs room for the other owners' pieces."""
        if matrix.worker != self._rank or len(matrix.runs) == 1:
            return values
        whole = values.new_empty(math.prod(matrix.piece.shape))
        whole[matrix.runs[self._rank]] = values
        return whole

    def _exchange(self, held: Sequence[Tensor], to_workers: bool) -> None:
        as_worker, as_owner = (dist.irecv, dist.isend) if to_workers else (dist.isend, dist.irecv)
        transfers = []
        for matrix, values in zip(self._matrices, held, strict=True):
            if matrix.worker == self._rank:
                others = ((rank, run) for rank, run in matrix.runs.items() if rank != self._rank)
                transfers += [dist.P2POp(as_worker, values[run], rank) for rank, run in others]
            else:
                transfers.append(dist.P2POp(as_owner, values, matrix.worker))
        if transfers:
            for transfer in dist.batch_isend_irecv(transfers):
                transfer.wait()
