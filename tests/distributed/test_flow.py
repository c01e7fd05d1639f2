"""The real flow over fake links: every row arrives whole and in order, and no layout hangs."""

import random
from contextlib import nullcontext
from dataclasses import replace
from functools import partial

import pytest

from ds_dflash.config.schema import TopologyConfig
from ds_dflash.distributed.flow import Endpoint, Flow, Place, serve
from ds_dflash.distributed.routing import Routing
from ds_dflash.distributed.schedule import Schedule
from ds_dflash.distributed.topology import place
from tests.distributed.fake_ranks import Deadlock, FakeLinks, FakeTensor, Habits, Machine
from tests.distributed.test_arithmetic import random_order

pytestmark = pytest.mark.slow
LAYOUTS = [
    (pipelines, stages, drafters)
    for stages in range(1, 8)
    for pipelines in range(1, 8)
    for drafters in range(1, 9 - pipelines * stages)
]
HABITS = {
    "independent streams": Habits(),
    "host order": Habits(one_queue=True),
    "whole device": Habits(waits_for_device=True),
    "host order and whole device": Habits(one_queue=True, waits_for_device=True),
    "blocking launches": Habits(blocks_host=True),
}


def places(count, receives, sends):
    buffers = [[] for _ in range(count)]
    return [Place(each, [FakeTensor(each, True)] * receives, [FakeTensor(each, False)] * sends) for each in buffers]


def be_target(end, schedule, ring):
    """Each stage signs each pass, so a drafter sees what its row was made of."""
    _, stage = end.topology.stage_of(end.rank)

    passes = []

    def assemble(task, buffer):
        """The last stage makes a chain's row of the passes that it has kept."""
        if task.forward == 0:
            passes.clear()
        if task.forward is not None:
            passes.append(list(buffer))
        buffer[:] = [task.item, *passes]

    def work(task, buffer, poll):
        if task.forward is not None:
            signature = (task.chain, task.forward, end.rank)
            for layer in (buffer.clear if stage == 0 else None, partial(buffer.append, signature)):
                poll()
                end.links.compute(layer)
        if stage == len(end.topology.pipelines[0]) - 1:
            end.links.compute(partial(assemble, task, buffer))

    serve(end, schedule, places(ring, stage > 0, True), work, partial(meet, end))


def meet(end, step):
    end.links.meet(step, len(end.topology.hosts))


def be_drafter(end, schedule, ring, exchanges_every_row, seen):
    drafters = end.topology.drafters
    among = drafters.index(end.rank), len(drafters)
    rows = iter(Flow(end, schedule.arrivals(*among, len(end.topology.pipelines)), places(ring, True, False)))

    def take(items, exchanges):
        for _, (_, buffer) in zip(items, rows, strict=False):
            end.links.compute(lambda buffer=buffer: seen.append(list(buffer)))
            if exchanges:
                end.links.collective(drafters, read=False)
        end.links.collective(drafters, read=True)

    if schedule.evaluates_first:
        meet(end, schedule.done)
        take(schedule.held_out_items(*among), False)
    for step in schedule.remaining:
        end.links.collective(drafters, read=True)
        take(schedule.training_items(step, *among), exchanges_every_row)
        if schedule.evaluates(step):
            meet(end, step)
            take(schedule.held_out_items(*among), False)


def simulate(layout, habits, ring, seed, links=FakeLinks, hosts=None):
    (pipelines, stages, drafters), rng = layout, random.Random(seed)
    hosts = hosts or [0] * (pipelines * stages + drafters)
    topology = place(TopologyConfig(drafter_ranks=drafters, target_stages=stages), hosts)
    # Few held-out rows leave some ranks with none, and neither role's number divides a prime.
    schedule = Schedule(1, 4, drafters * rng.randint(1, 3), rng.choice([1, 2, 11]), (3,), rng.random() < 0.5)
    if rng.random() < 0.6:
        routing = Routing(random_order(rng, rng.randint(1, 12)), random_order(rng, schedule.eval_rows))
        schedule, topology = replace(schedule, routing=routing), replace(topology, has_chains=True)
    machine, seen, zero2 = Machine(habits, seed), {rank: [] for rank in topology.drafters}, rng.random() < 0.5

    def program(rank):
        end = Endpoint(rank, topology, links(machine, rank), lambda _: nullcontext())
        be_drafter(end, schedule, ring, zero2, seen[rank]) if rank in seen else be_target(end, schedule, ring)

    machine.run([partial(program, rank) for rank in range(len(topology.hosts))])
    for index, rank in enumerate(topology.drafters):
        items = schedule.items(index, drafters)
        assert seen[rank] == [expected(item, schedule.routing, topology) for item in items]


def expected(item, routing, topology):
    """A row is made after all the passes up to its own, each through all stages of one pipeline."""
    ranks = topology.pipelines[routing.pipeline(item, len(topology.pipelines))]
    order = routing.held_out if item.held_out else routing.train
    unit, row = order.locate(item.number)
    chain = unit - order.packed if unit >= order.packed else None
    passes = 1 if chain is None else order.chains[chain].last_passes[row] + 1
    return [item, *([(chain, number, rank) for rank in ranks] for number in range(passes))]


@pytest.mark.parametrize("habits", HABITS)
def test_no_layout_of_up_to_eight_ranks_hangs(habits):
    assert len(LAYOUTS) == 57
    for index, layout in enumerate(LAYOUTS):
        for ring in (1 + index % 2, 3):
            simulate(layout, HABITS[habits], ring, seed=3 * index + ring)


@pytest.mark.parametrize("habits", HABITS)
def test_no_placement_that_keeps_to_the_rails_hangs(habits):
    for layout, sizes in (((10, 1, 6), (8, 8)), ((2, 3, 2), (4, 4)), ((4, 1, 4), (5, 3))):
        hosts = [host for host, size in enumerate(sizes) for _ in range(size)]
        for seed in range(2):
            simulate(layout, HABITS[habits], 1 + seed, seed, hosts=hosts)


class Unagreed(FakeLinks):
    """Each end posts as soon as it can by itself."""

    def signal(self, peer):
        pass

    def take_signal(self, peer):
        return True


@pytest.mark.parametrize("habits", ["host order", "whole device", "blocking launches"])
def test_the_simulation_finds_the_deadlocks_of_transfers_that_are_not_agreed(habits):
    with pytest.raises(Deadlock):
        for seed, layout in enumerate(LAYOUTS):
            simulate(layout, HABITS[habits], 3, seed, Unagreed)


@pytest.mark.parametrize("stalled", ["target", "drafter"])
def test_nothing_is_posted_towards_a_rank_that_is_not_ready(stalled):
    topology, machine, posted = place(TopologyConfig(), [0, 0]), Machine(Habits(), 0), []
    schedule = Schedule(0, 2, 4, 0, ())

    class Watched(FakeLinks):
        def post(self, peer, tensors):
            posted.append(peer)
            return super().post(peer, tensors)

    def program(rank):
        end = Endpoint(rank, topology, Watched(machine, rank), lambda _: nullcontext())
        if topology.role(rank) != stalled:
            be_target(end, schedule, 3) if rank else be_drafter(end, schedule, 3, False, [])

    with pytest.raises(Deadlock):
        machine.run([partial(program, rank) for rank in (0, 1)])
    assert posted == []
    assert machine.signals[0] == ([1] if stalled == "drafter" else [])
