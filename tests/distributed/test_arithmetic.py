"""Rank arithmetic and the schedule, as seeded properties."""

import itertools
import random
from collections import defaultdict
from contextlib import nullcontext
from dataclasses import replace

import pytest

from ds_dflash.config.schema import TopologyConfig
from ds_dflash.data.rows.row import row_index, row_rng
from ds_dflash.distributed.launch import Launch, claim_gpu, refuse_other_launchers
from ds_dflash.distributed.schedule import Schedule
from ds_dflash.distributed.topology import place, split_ranks
from ds_dflash.errors import UserError
from ds_dflash.target.stage import split_layers


def random_topology(rng):
    stages, drafters = rng.randint(1, 3), rng.randint(1, 6)
    ranks = stages * rng.randint(1, 5) + drafters
    hosts = sorted(rng.randrange(3) for _ in range(ranks))
    return place(TopologyConfig(drafter_ranks=drafters, target_stages=stages), hosts)


def test_the_default_split_is_five_to_three():
    found = [split_ranks(TopologyConfig(), ranks) for ranks in (1, 2, 3, 4, 8, 16, 64)]
    assert found == [(0, 1), (1, 1), (2, 1), (3, 1), (5, 3), (10, 6), (40, 24)]


def test_drafters_and_pipelines_stay_within_hosts_where_they_can():
    topology = place(TopologyConfig(drafter_ranks=5, target_stages=2), [0] * 2 + [1] * 3 + [2] * 6)
    assert topology.drafters == (0, 1, 5, 6, 7)
    assert topology.pipelines == ((2, 3), (8, 9), (4, 10))
    assert topology.turns("leaders") == ((0,), (2,), (5,), (8,), (1, 3, 4, 6, 7, 9, 10))


@pytest.mark.parametrize("seed", range(40))
def test_both_ends_of_every_link_expect_the_same_rows_in_the_same_order(seed):
    rng = random.Random(seed)
    topology = random_topology(rng)
    assert sorted(topology.drafters + topology.targets) == list(range(len(topology.hosts)))
    assert len(set(topology.pairs())) == len(topology.pairs())
    drafters, done = len(topology.drafters), rng.randint(0, 3)
    schedule = Schedule(done, done + rng.randint(1, 6), drafters * rng.randint(1, 3), rng.randint(0, 7), (2, 5))
    schedule = replace(schedule, evaluates_first=seed % 2 == 1)

    sent, received = defaultdict(list), defaultdict(list)
    for index, ranks in enumerate(topology.pipelines):
        for item in schedule.items(index, len(topology.pipelines)):
            sent[ranks[-1], topology.receiver_for(ranks[-1], item.number)].append(item)
    expected = [list(schedule.items(index, drafters)) for index in range(drafters)]
    for rank, items in zip(topology.drafters, expected, strict=True):
        for item in items:
            received[topology.sender_for(rank, item.number), rank].append(item)
    assert sent == received
    assert sent.keys() <= set(topology.pairs())

    rows = sorted(item for items in sent.values() for item in items)
    trained = [item.number for item in rows if not item.held_out]
    assert trained == list(range(done * schedule.rows_per_step, schedule.steps * schedule.rows_per_step))
    evaluations = schedule.evaluates_first + sum(map(schedule.evaluates, schedule.remaining))
    assert len(rows) - len(trained) == schedule.eval_rows * evaluations


def test_each_epoch_meets_every_row_in_a_new_order_with_new_anchors():
    epochs = [[row_index(3, 20, 20 * epoch + number) for number in range(20)] for epoch in range(3)]
    assert all(sorted(epoch) == list(range(20)) for epoch in epochs)
    assert len(set(map(tuple, epochs))) == 3
    assert len({row_rng(*key).random() for key in itertools.product(range(2), (0, 20), range(2))}) == 8


@pytest.mark.parametrize("seed", range(20))
def test_stages_are_balanced_as_well_as_can_be(seed):
    rng = random.Random(seed)
    costs = [rng.randint(1, 20) for _ in range(rng.randint(4, 10))]
    stages = split_layers(costs, rng.randint(1, 4))
    assert [index for layers in stages for index in layers] == list(range(len(costs)))
    every = (
        itertools.pairwise((0, *cuts, len(costs)))
        for cuts in itertools.combinations(range(1, len(costs)), len(stages) - 1)
    )
    best = min(max(sum(costs[start:stop]) for start, stop in runs) for runs in every)
    assert max(sum(costs[index] for index in layers) for layers in stages) == best


def test_every_rank_calls_its_own_gpu_device_zero(monkeypatch):
    environment = {"CUDA_VISIBLE_DEVICES": "2,3,6,7"}
    monkeypatch.setattr("os.environ", environment)
    claim_gpu(Launch(6, 8, 1, 2, 4, "host", 1), share=False)
    assert environment == {"CUDA_VISIBLE_DEVICES": "6,7,2,3"}


def test_ranks_started_by_mpi_are_refused(monkeypatch):
    monkeypatch.setattr("os.environ", {"OMPI_COMM_WORLD_SIZE": "8"})
    with pytest.raises(UserError, match="--no_ssh"):
        refuse_other_launchers()


@pytest.mark.parametrize(
    ("more", "refused"),
    [
        ({"LOCAL_WORLD_SIZE": "4", "MASTER_ADDR": "127.0.0.1"}, True),
        ({"LOCAL_WORLD_SIZE": "8", "TORCHELASTIC_USE_AGENT_STORE": "True"}, True),
        ({"MASTER_ADDR": "gpu-a"}, True),
        ({"MASTER_ADDR": "gpu-a", "LOCAL_SIZE": "4"}, False),
        ({"MASTER_ADDR": "gpu-a", "LOCAL_WORLD_SIZE": "8"}, False),
        ({"MASTER_ADDR": "127.0.0.1"}, False),
    ],
    ids=str,
)
def test_ranks_that_may_be_on_several_hosts_are_never_taken_for_one_host(monkeypatch, more, refused):
    monkeypatch.setattr("os.environ", {"RANK": "5", "WORLD_SIZE": "8", **more})
    with pytest.raises(UserError, match="not by torchrun") if refused else nullcontext():
        refuse_other_launchers()
