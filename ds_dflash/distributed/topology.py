"""Which rank plays which role. All rank arithmetic is here."""

import math
from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass, replace
from itertools import chain, pairwise, product

from ds_dflash.config.schema import TopologyConfig, WarmupOrder
from ds_dflash.distributed.routing import Task
from ds_dflash.errors import UserError

Pair = tuple[int, int]
"""The ranks of a link: its sender, and its receiver."""


@dataclass(frozen=True)
class Topology:
    """The ranks of each role.

    Of P pipelines and D drafters, row r is trained on by drafter r mod D. It is computed by
    pipeline r mod P, unless the data has chains; see routing.py.
    """

    hosts: tuple[int, ...]
    """The host of each rank."""
    drafters: tuple[int, ...]
    pipelines: tuple[tuple[int, ...], ...]
    """For each copy of the target, the rank of each stage."""
    has_chains: bool = False
    """Whether any pipeline may compute any row, and so needs a link to every drafter."""

    @property
    def targets(self) -> tuple[int, ...]:
        return tuple(rank for pipeline in self.pipelines for rank in pipeline)

    @property
    def colocated(self) -> bool:
        return self.targets == self.drafters

    def roles(self, rank: int) -> set[str]:
        return {
            role
            for role, ranks in (("target", self.targets), ("drafter", self.drafters))
            if rank in ranks
        }

    def role(self, rank: int) -> str:
        """For messages: ``target``, ``drafter`` or ``both``."""
        return "both" if self.colocated else self.roles(rank).pop()

    def peers(self, rank: int) -> tuple[int, ...]:
        """The ranks of the same role."""
        return self.drafters if rank in self.drafters else self.targets

    def stage_of(self, rank: int) -> tuple[int, int]:
        """The index of a target rank's pipeline, and that of its stage in the pipeline."""
        return divmod(self.targets.index(rank), len(self.pipelines[0]))

    def drafter_for(self, row: int) -> int:
        return self.drafters[row % len(self.drafters)]

    def sender_for(self, rank: int, task: Task) -> int | None:
        """The rank from which this one receives something for the task, if any."""
        if rank in self.drafters and not self.colocated:
            return self.pipelines[task.pipeline][-1]
        pipeline, stage = self.stage_of(rank)
        if stage == 0 or task.forward is None:
            return None
        return self.pipelines[pipeline][stage - 1]

    def receiver_for(self, rank: int, task: Task) -> int | None:
        """The rank to which this one sends something for the task, if any."""
        if rank in self.drafters:
            return None
        pipeline, stage = self.stage_of(rank)
        later_stages = self.pipelines[pipeline][stage + 1 :]
        if later_stages:
            return None if task.forward is None else later_stages[0]
        return self.drafter_for(task.item.number) if task.delivers else None

    def pairs(self) -> list[Pair]:
        """Every link, in the order in which all ranks connect them."""
        if self.colocated:
            return []
        between = [pair for ranks in self.pipelines for pair in pairwise(ranks)]
        last_stages = [ranks[-1] for ranks in self.pipelines]
        if self.has_chains:
            return between + list(product(last_stages, self.drafters))
        rows = range(math.lcm(len(last_stages), len(self.drafters)))
        return between + [
            (last_stages[row % len(last_stages)], self.drafter_for(row)) for row in rows
        ]

    def crossing_share(self) -> float:
        """The share of hidden states that go from one host to another."""
        links = [
            (sender, receiver) for sender, receiver in self.pairs() if receiver in self.drafters
        ]
        return sum(self.hosts[sender] != self.hosts[receiver] for sender, receiver in links) / max(
            len(links), 1
        )

    def crosses_rails(self, pair: Pair) -> bool:
        """Whether a link joins ranks that differ both in their host and in their place on it.

        A *rail* is the network of the n-th GPU of every host. Some clusters do not join theirs.
        """
        hosts = {self.hosts[rank] for rank in pair}
        rails = {self.hosts[:rank].count(self.hosts[rank]) for rank in pair}
        return len(hosts) > 1 and len(rails) > 1

    def rail_crossings(self) -> int:
        return sum(map(self.crosses_rails, self.pairs()))

    def turns(self, order: WarmupOrder) -> tuple[tuple[int, ...], ...]:
        """The warm-up turns. The ranks of one turn work at the same time."""
        ranks = range(len(self.hosts))
        if order == "ranks":
            return tuple((rank,) for rank in ranks)
        # A leader is the first rank of its role on its host. Each has a turn to itself, and then
        # all other ranks share one.
        if order == "leaders":
            leaders = sorted(
                {(self.hosts[rank], self.role(rank)): rank for rank in reversed(ranks)}.values()
            )
            rest = tuple(rank for rank in ranks if rank not in leaders)
            return tuple(turn for turn in (*((rank,) for rank in leaders), rest) if turn)
        named = Counter(rank for turn in order for rank in turn)
        faults = {
            "missing": [rank for rank in ranks if rank not in named],
            "repeated": [rank for rank, count in named.items() if count > 1],
            "not launched": [rank for rank in named if rank not in ranks],
        }
        found = "; ".join(f"{fault}: {which}" for fault, which in faults.items() if which)
        if found:
            raise UserError(
                f"warmup.order must name each of the {len(ranks)} ranks once ({found})."
            )
        return tuple(turn for turn in order if turn)


def split_ranks(config: TopologyConfig, ranks: int) -> tuple[int, int]:
    """How many target and drafter ranks there are. Ranks with both roles count as drafters."""
    targets = config.target_ranks
    drafters = config.drafter_ranks
    stages = config.target_stages
    if config.colocate:
        return 0, ranks
    if targets is None and drafters is None:
        if ranks == stages == 1:
            return 0, 1
        # About five ranks in eight run the target, in whole pipelines that leave a drafter.
        pipelines = min(int(ranks * 5 / 8 / stages + 0.5), (ranks - 1) // stages)
        targets = stages * max(1, pipelines)
    targets = ranks - (drafters or 0) if targets is None else targets
    drafters = ranks - targets if drafters is None else drafters
    if min(targets, drafters) < 1 or targets + drafters != ranks:
        given = " and ".join(
            f"topology.{key}={value}"
            for key, value in config.model_dump(exclude_defaults=True).items()
            if key in ("target_ranks", "drafter_ranks", "target_stages")
        )
        raise UserError(
            f"{given} needs {max(targets, 1) + max(drafters, 1)} ranks, but the launch has "
            f"{ranks}. Change the launcher's --num_gpus or hostfile, "
            "or change the split (null restores a default)."
        )
    if targets % stages:
        raise UserError(
            f"topology.target_ranks ({targets}) must be a multiple of "
            f"topology.target_stages ({stages})."
        )
    return targets, drafters


def place(config: TopologyConfig, hosts: Sequence[int]) -> Topology:
    """Give each rank its role, so that no link crosses rails if the split allows that.

    Rank 0 is always a drafter, so that the progress display is on the first host.
    """
    compact = _place_compactly(config, hosts)
    if not compact.rail_crossings():
        return compact
    choices = [compact, _match_rails(compact), _place_in_sets(compact)]
    return min(filter(None, choices), key=Topology.rail_crossings)


def _place_compactly(config: TopologyConfig, hosts: Sequence[int]) -> Topology:
    """Put the drafters on few hosts, for their gradients, and each pipeline on one if it fits."""
    separate_targets, drafters = split_ranks(config, len(hosts))
    stages = config.target_stages
    ranks_on = Counter(hosts)
    # Rank 0's host comes first, and then the largest.
    order = sorted(
        range(len(hosts)), key=lambda rank: (hosts[rank] != hosts[0], -ranks_on[hosts[rank]], rank)
    )
    in_whole_pipelines = []
    left_over = []
    for host in ranks_on:
        free = [rank for rank in order[drafters:] if hosts[rank] == host]
        cut = len(free) - len(free) % stages
        in_whole_pipelines += free[:cut]
        left_over += free[cut:]
    targets = in_whole_pipelines + left_over if separate_targets else order
    pipelines = tuple(
        tuple(targets[start : start + stages]) for start in range(0, len(targets), stages)
    )
    return Topology(tuple(hosts), tuple(order[:drafters]), pipelines)


def _match_rails(topology: Topology) -> Topology:
    """Number the pipelines so that the fewest of their links to the drafters cross rails."""
    # It is slow to import, and one host never needs it.
    from scipy.optimize import linear_sum_assignment

    pipelines = topology.pipelines
    sets = math.gcd(len(pipelines), len(topology.drafters))

    def crossings(number: int, sender: int) -> int:
        drafters = topology.drafters[number % sets :: sets]
        return sum(topology.crosses_rails((sender, drafter)) for drafter in drafters)

    costs = [
        [crossings(number, ranks[-1]) for ranks in pipelines] for number in range(len(pipelines))
    ]
    _, chosen = linear_sum_assignment(costs)
    return replace(topology, pipelines=tuple(pipelines[index] for index in chosen))


def _place_in_sets(topology: Topology) -> Topology | None:
    """The same split with every link inside a host, or None if the hosts' sizes forbid that.

    Pipeline p sends to drafter d only if p and d are equal modulo the greatest common divisor of
    their counts. So the ranks fall into that many sets, with no link from one to another. Each
    host's drafters are its first ranks, so that the gradient exchange can keep to their rails.
    """
    hosts = topology.hosts
    sets = math.gcd(len(topology.pipelines), len(topology.drafters))
    set_size = len(hosts) // sets
    set_drafters = len(topology.drafters) // sets
    stages = len(topology.pipelines[0])
    drafters = []
    pipelines = []
    for host in dict.fromkeys(hosts):
        ranks = [rank for rank, its_host in enumerate(hosts) if its_host == host]
        host_sets, left_over = divmod(len(ranks), set_size)
        if left_over:
            return None
        cut = host_sets * set_drafters
        whole = [tuple(ranks[start : start + stages]) for start in range(cut, len(ranks), stages)]
        drafters += [ranks[number:cut:host_sets] for number in range(host_sets)]
        pipelines += [whole[number::host_sets] for number in range(host_sets)]
    # Each set in turn gives one of its drafters, or of its pipelines.
    return Topology(
        hosts,
        tuple(chain.from_iterable(zip(*drafters, strict=True))),
        tuple(chain.from_iterable(zip(*pipelines, strict=True))),
    )
