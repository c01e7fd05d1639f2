"""Muon on matrices that are cut into pieces."""

import json
import os
import random
from itertools import accumulate

import pytest
import torch
import torch.distributed as dist

from ds_dflash.training import muon
from ds_dflash.training.zero_partition import Piece
from tests.drafters import newton_schulz_in_fp64, relative_error
from tests.jobs import join_ranks, start_ranks

RANKS = 5
# Cut into five equal runs: one owner, three owners, two owners, one owner, two owners.
SHAPES = [(4, 6), (20, 8), (8, 8), (2, 6), (10, 9)]


def matrices():
    generator = torch.Generator().manual_seed(0)
    return [torch.randn(shape, generator=generator) for shape in SHAPES]


def pieces(rank):
    sizes = [rows * columns for rows, columns in SHAPES]
    share = sum(sizes) // RANKS
    for index, (start, size) in enumerate(zip(accumulate([0, *sizes]), sizes, strict=False)):
        low, high = max(start, rank * share), min(start + size, (rank + 1) * share)
        run = (low - start, slice(low - rank * share, high - rank * share)) if low < high else (0, slice(0, 0))
        yield Piece(str(index), SHAPES[index], *run)


def orthogonalise_own_pieces(folder):
    rank = int(os.environ["RANK"])
    os.environ["GLOO_SOCKET_IFNAME"] = "lo"
    dist.init_process_group("gloo", store=dist.FileStore(str(folder / "store"), RANKS), rank=rank, world_size=RANKS)
    orthogonaliser = muon.Orthogonaliser(list(pieces(rank)), torch.device("cpu"))
    expected = [muon.orthogonalise(matrix).flatten() for matrix in matrices()]
    worked_on, sent = [], []
    real, batch = muon.orthogonalise, dist.batch_isend_irecv
    muon.orthogonalise = lambda matrix: worked_on.append(SHAPES.index(matrix.shape[1:])) or real(matrix)
    dist.batch_isend_irecv = lambda ops: sent.extend((op.peer, len(op.tensor)) for op in ops) or batch(ops)
    dist.all_reduce = None

    def own(flat, piece):
        return flat[int(piece.name)].flatten()[piece.start : piece.start + piece.size]

    updates = orthogonaliser([own(matrices(), piece) for piece in orthogonaliser.pieces])
    for piece, update in zip(orthogonaliser.pieces, updates, strict=True):
        assert torch.equal(update, own(expected, piece))
    (folder / f"{rank}.json").write_text(json.dumps([worked_on, sent]))
    dist.barrier()


def test_each_matrix_is_orthogonalised_once_and_travels_only_among_its_owners(tmp_path):
    codes = join_ranks(start_ranks(RANKS, orthogonalise_own_pieces, tmp_path, output=tmp_path / "output"))
    assert codes == [0] * RANKS, (tmp_path / "output").read_text()
    records = [json.loads((tmp_path / f"{rank}.json").read_text()) for rank in range(RANKS)]
    assert sorted(index for worked_on, _ in records for index in worked_on) == list(range(len(SHAPES)))
    sizes = [[piece.size for piece in pieces(rank)] for rank in range(RANKS)]
    assert [sum(map(bool, column)) for column in zip(*sizes, strict=True)] == [1, 3, 2, 1, 2]
    expected = [[] for _ in range(RANKS)]
    for worker, (worked_on, _) in enumerate(records):
        for index in worked_on:
            assert sizes[worker][index]
            for owner in (rank for rank in range(RANKS) if rank != worker and sizes[rank][index]):
                # There and back.
                expected[worker] += [[owner, sizes[owner][index]]] * 2
                expected[owner] += [[worker, sizes[owner][index]]] * 2
    assert [sorted(sent) for _, sent in records] == [sorted(each) for each in expected]


@pytest.mark.parametrize("device", ["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])
@pytest.mark.parametrize("shape", [(48, 48), (48, 64), (48, 200), (200, 48)])
@pytest.mark.parametrize(("dtype", "tolerance"), [(torch.float64, 1e-9), (torch.bfloat16, 0.04)])
def test_a_batch_gets_five_newton_schulz_steps_on_each_matrixs_singular_values(shape, dtype, tolerance, device):
    torch.manual_seed(0)
    left, _, right = torch.linalg.svd(torch.randn(2, *shape).double(), full_matrices=False)
    spectra = torch.stack([1e-4 / torch.arange(1, 49), torch.ones(48)])
    batch = (left * spectra[:, None] @ right).to(dtype)
    for matrix, found in zip(batch, muon.orthogonalise(batch.to(device)), strict=True):
        assert relative_error(found, newton_schulz_in_fp64(matrix, (3.4445, -4.775, 2.0315), 5)) < tolerance


def test_shared_matrices_go_to_the_owner_with_least_to_do():
    assert muon.choose_workers([(8, 8)] * 4, [[0], [0, 1], [1, 2], [2, 3]]) == [0, 1, 2, 3]
    rng = random.Random(0)
    owners = [list(range(start, start + rng.randint(1, 3))) for start in range(20)]
    workers = muon.choose_workers([(rng.randint(1, 9), rng.randint(1, 9)) for _ in owners], owners)
    assert all(worker in each for worker, each in zip(workers, owners, strict=True))
