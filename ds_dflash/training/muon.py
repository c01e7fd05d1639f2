"""Muon's orthogonalisation, for matrices that ZeRO has cut into pieces on several ranks.

A matrix's *owners* are the ranks that hold a piece of it. Its *worker* is the one of them that
orthogonalises it.
"""

import math
from collections import Counter, defaultdict
from collections.abc import Sequence
from dataclasses import dataclass

import torch
import torch.distributed as dist
from torch import Tensor

from ds_dflash.training.zero_partition import Piece

# The coefficients of the Newton-Schulz polynomial.
_LINEAR = 3.4445
_CUBIC = -4.7750
_QUINTIC = 2.0315
_BATCH = 1 << 25
"""Elements of equally shaped matrices to orthogonalise at once, so that a GPU has enough work."""


def orthogonalise(matrix: Tensor) -> Tensor:
    """Bring the singular values near 1, by five Newton-Schulz steps. [..., rows, columns]"""
    tall = matrix.shape[-2] > matrix.shape[-1]
    x = matrix.reshape(-1, *matrix.shape[-2:])
    x = x / torch.linalg.vector_norm(x, dim=(1, 2), keepdim=True).clamp_min(1e-12)
    x = x.mT if tall else x
    if x.dtype == torch.bfloat16:
        # The Gram matrix needs more bits, and no value is large now. Most CPUs are slow in fp16.
        x = x.half() if x.is_cuda else x.float()
    # Steps on the Gram matrix save FLOPs only where it is much the smaller. Its rounding errors
    # grow with each, so it is computed anew after two.
    is_oblong = x.shape[2] >= 2 * x.shape[1]
    groups_of_steps = (2, 3) if is_oblong else (1, 1, 1, 1, 1)
    for steps in groups_of_steps:
        x = _newton_schulz(x, steps)
    return (x.mT if tall else x).to(matrix.dtype).reshape(matrix.shape)


def _newton_schulz(x: Tensor, steps: int) -> Tensor:
    """Take ``steps`` Newton-Schulz steps, and multiply ``x`` only once for all of them.

    A step multiplies ``x`` by a polynomial in its Gram matrix, so several can be combined.
    """
    gram = x @ x.mT
    factor = _nonlinear_part(gram)
    product = factor.clone() if steps > 1 else factor
    product.diagonal(dim1=1, dim2=2).add_(_LINEAR)
    for _ in range(steps - 1):
        gram = _step(factor, _step(factor, gram))
        factor = _nonlinear_part(gram)
        product = _step(factor, product)
    return product @ x


def _nonlinear_part(gram: Tensor) -> Tensor:
    return torch.baddbmm(gram, gram, gram, beta=_CUBIC, alpha=_QUINTIC)


def _step(factor: Tensor, values: Tensor) -> Tensor:
    """Multiply ``values`` by a step's polynomial, of which ``factor`` is the nonlinear part."""
    return torch.baddbmm(values, factor, values, beta=_LINEAR)


def choose_workers(shapes: Sequence[tuple[int, ...]], owners: Sequence[Sequence[int]]) -> list[int]:
    """For each matrix, the least busy of its owners. Those with one owner are assigned first."""
    costs = [min(shape) ** 2 * (2 * max(shape) + min(shape)) for shape in shapes]
    busy: Counter[int] = Counter()
    workers = {}
    for index in sorted(
        range(len(shapes)), key=lambda index: (len(owners[index]) > 1, -costs[index])
    ):
        workers[index] = min(owners[index], key=busy.__getitem__)
        busy[workers[index]] += costs[index]
    return [workers[index] for index in range(len(shapes))]


@dataclass(frozen=True)
class _Matrix:
    piece: Piece
    """This rank's piece."""
    spans: dict[int, slice]
    """Each owner's elements."""
    worker: int
    """The owner that orthogonalises the whole matrix."""


class Orthogonaliser:
    """Gathers each matrix on one of the ranks that own a piece of it, and scatters the result.

    Making one and calling it are collectives.
    """

    def __init__(self, pieces: Sequence[Piece], device: torch.device) -> None:
        self._rank = dist.get_rank()
        bounds = torch.zeros(
            len(pieces), dist.get_world_size(), 2, dtype=torch.int64, device=device
        )
        bounds[:, self._rank] = torch.tensor(
            [(piece.start, piece.start + piece.size) for piece in pieces]
        )
        dist.all_reduce(bounds)
        spans = [
            {rank: slice(*span) for rank, span in enumerate(each) if span[0] < span[1]}
            for each in bounds.tolist()
        ]
        workers = choose_workers([piece.shape for piece in pieces], list(map(list, spans)))
        self._matrices = [
            _Matrix(*each) for each in zip(pieces, spans, workers, strict=True) if each[0].size
        ]
        self.pieces = [matrix.piece for matrix in self._matrices]
        """This rank's pieces that are not empty."""

    def __call__(self, directions: Sequence[Tensor]) -> list[Tensor]:
        """From this rank's flat pieces of the matrices to those of the orthogonalised matrices."""
        buffers = [
            self._buffer_for(matrix, values)
            for matrix, values in zip(self._matrices, directions, strict=True)
        ]
        # The exchanges come before and after all the products, so the workers compute in parallel.
        self._exchange(buffers, to_workers=True)
        updates = []
        by_shape = defaultdict(list)
        for matrix, values in zip(self._matrices, buffers, strict=True):
            if matrix.worker == self._rank:
                by_shape[matrix.piece.shape].append(values.view(matrix.piece.shape))
            updates.append(
                values[matrix.spans[self._rank]] if matrix.worker == self._rank else values
            )
        for shape, wholes in by_shape.items():
            size = max(_BATCH // math.prod(shape), 1)
            for batch in (wholes[start : start + size] for start in range(0, len(wholes), size)):
                for whole, update in zip(batch, orthogonalise(torch.stack(batch)), strict=True):
                    whole.copy_(update)
        self._exchange(buffers, to_workers=False)
        return updates

    def _buffer_for(self, matrix: _Matrix, values: Tensor) -> Tensor:
        """The rank's piece, inside a buffer for the whole matrix if the rank is its worker."""
        if matrix.worker != self._rank or len(matrix.spans) == 1:
            return values
        whole = values.new_empty(math.prod(matrix.piece.shape))
        whole[matrix.spans[self._rank]] = values
        return whole

    def _exchange(self, buffers: Sequence[Tensor], to_workers: bool) -> None:
        as_worker = dist.irecv if to_workers else dist.isend
        as_owner = dist.isend if to_workers else dist.irecv
        transfers = []
        for matrix, values in zip(self._matrices, buffers, strict=True):
            if matrix.worker == self._rank:
                others = ((rank, span) for rank, span in matrix.spans.items() if rank != self._rank)
                transfers += [dist.P2POp(as_worker, values[span], rank) for rank, span in others]
            else:
                transfers.append(dist.P2POp(as_owner, values, matrix.worker))
        if transfers:
            for transfer in dist.batch_isend_irecv(transfers):
                transfer.wait()
