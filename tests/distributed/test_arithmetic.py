"""Rank arithmetic and the schedule, as seeded properties."""

import itertools
import random
from collections import defaultdict
from dataclasses import replace
from functools import partial

import pytest

from ds_dflash.config.schema import TopologyConfig
from ds_dflash.data.rows.row import epoch_order, row_rng
from ds_dflash.distributed.routing import ChainCost, Item, Routing, RowOrder
from ds_dflash.distributed.schedule import Schedule
from ds_dflash.distributed.topology import place, split_ranks
from ds_dflash.target.stage import split_layers


def random_topology(rng):
    stages, drafters = rng.randint(1, 3), rng.randint(1, 6)
    ranks = stages * rng.randint(1, 5) + drafters
    hosts = sorted(rng.randrange(3) for _ in range(ranks))
    return place(TopologyConfig(drafter_ranks=drafters, target_stages=stages), hosts)


def random_order(rng, rows):
    """So many rows, some in chains whose rows need none, one or several new passes."""
    chains, packed = [], rows
    while packed and rng.random() < 0.8:
        size = rng.randint(1, min(packed, 5))
        last_passes = list(itertools.accumulate(rng.choice([0, 1, 1, 3]) for _ in range(size)))
        chains.append(ChainCost(last_passes, last_passes[-1] + 1))
        packed -= size
    return RowOrder(packed, chains, partial(epoch_order, 0, packed + len(chains)))


@pytest.mark.parametrize("seed", range(10))
def test_pipelines_get_equal_work_and_run_each_pass_once(seed):
    rng = random.Random(seed)
    chains = [ChainCost(range(3, 3 + size), 3 + size) for size in rng.choices(range(1, 9), k=60)]
    routing = Routing(RowOrder(200, chains, partial(epoch_order, seed, 260)))
    items = list(map(Item, range(200 + sum(len(each.last_passes) for each in chains))))
    passes = []
    for pipeline in range(5):
        tasks = routing.tasks(item for item in items if routing.pipeline(item, 5) == pipeline)
        passes.append(sum(task.forward is not None for task in tasks))
    assert sum(passes) == 200 + sum(each.cost for each in chains)
    assert max(passes) - min(passes) <= max(each.cost for each in chains)


def test_the_default_split_is_five_to_three():
    found = [split_ranks(TopologyConfig(), ranks) for ranks in (1, 2, 3, 4, 8, 16, 64)]
    assert found == [(0, 1), (1, 1), (2, 1), (3, 1), (5, 3), (10, 6), (40, 24)]


def test_drafters_and_pipelines_stay_within_hosts_where_they_can():
    topology = place(TopologyConfig(drafter_ranks=5, target_stages=2), [0] * 2 + [1] * 3 + [2] * 6)
    assert topology.drafters == (0, 1, 5, 6, 7)
    assert topology.pipelines == ((2, 3), (8, 9), (4, 10))
    assert topology.turns("leaders") == ((0,), (2,), (5,), (8,), (1, 3, 4, 6, 7, 9, 10))


@pytest.mark.parametrize(
    ("sizes", "split", "share"),
    [
        ([8, 8], {}, 0),
        ([8] * 3, {}, 0),
        ([8] * 8, {}, 1),
        ([8, 8], {"drafter_ranks": 4, "target_stages": 3}, 0),
        ([8, 4], {"drafter_ranks": 3}, 0),
        ([8, 8], {"drafter_ranks": 8}, 1),
        ([5, 3], {"drafter_ranks": 4}, 0.75),
    ],
    ids=str,
)
def test_no_link_crosses_rails_where_the_split_allows(sizes, split, share):
    places = [(host, rail) for host, size in enumerate(sizes) for rail in range(size)]
    topology = place(TopologyConfig(**split), [host for host, _ in places])
    assert sorted(topology.drafters + topology.targets) == list(range(len(places)))
    assert topology.drafters[0] == 0
    for sender, receiver in topology.pairs():
        (host, rail), (other_host, other_rail) = places[sender], places[receiver]
        assert host == other_host or rail == other_rail
    assert topology.crossing_share() == share


def test_equal_hosts_have_their_drafters_on_the_same_rails():
    assert sorted(place(TopologyConfig(), [0] * 8 + [1] * 8).drafters) == [0, 1, 2, 8, 9, 10]


def test_a_split_that_must_cross_rails_keeps_its_drafters_together():
    topology = place(TopologyConfig(drafter_ranks=7), [0] * 8 + [1] * 8)
    assert topology.drafters == tuple(range(7))
    assert topology.rail_crossings() == 8 * 7 - 7


@pytest.mark.parametrize("seed", range(40))
def test_both_ends_of_every_link_expect_the_same_rows_in_the_same_order(seed):
    rng = random.Random(seed)
    topology = random_topology(rng)
    assert sorted(topology.drafters + topology.targets) == list(range(len(topology.hosts)))
    assert len(set(topology.pairs())) == len(topology.pairs())
    drafters, done = len(topology.drafters), rng.randint(0, 3)
    schedule = Schedule(done, done + rng.randint(1, 6), drafters * rng.randint(1, 3), rng.randint(0, 7), (2, 5))
    schedule = replace(schedule, evaluates_first=seed % 2 == 1)
    if seed % 3:
        routing = Routing(random_order(rng, 20), random_order(rng, schedule.eval_rows))
        schedule, topology = replace(schedule, routing=routing), replace(topology, has_chains=True)
    pipelines = len(topology.pipelines)

    sent, received = defaultdict(list), defaultdict(list)
    for index, ranks in enumerate(topology.pipelines):
        for task in itertools.chain(*(tasks for _, tasks in schedule.intervals(index, pipelines))):
            if task.delivers:
                sent[ranks[-1], topology.receiver_for(ranks[-1], task)].append(task.item)
    for index, rank in enumerate(topology.drafters):
        for task in schedule.arrivals(index, drafters, pipelines):
            received[topology.sender_for(rank, task), rank].append(task.item)
    assert sent == received
    assert sent.keys() <= set(topology.pairs())

    rows = sorted(item for items in sent.values() for item in items)
    trained = [item.number for item in rows if not item.held_out]
    assert trained == list(range(done * schedule.rows_per_step, schedule.steps * schedule.rows_per_step))
    evaluations = schedule.evaluates_first + sum(map(schedule.evaluates, schedule.remaining))
    assert len(rows) - len(trained) == schedule.eval_rows * evaluations


def test_each_epoch_meets_every_row_in_a_new_order_with_new_anchors():
    order = RowOrder(20, shuffle=partial(epoch_order, 3, 20))
    epochs = [[order.locate(20 * epoch + number)[0] for number in range(20)] for epoch in range(3)]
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
