"""Ranks as coroutines, on simulated devices that order their work in the least helpful ways. A seed decides all."""

import random
from collections import defaultdict, deque
from dataclasses import dataclass, field

from greenlet import getcurrent, greenlet


class Deadlock(Exception):
    pass


@dataclass(frozen=True)
class Habits:
    """How a device treats its host and its work."""

    one_queue: bool = False
    """Transfers, collectives and compute run strictly in the order in which the host issued them."""
    waits_for_device: bool = False
    """Each layer first makes the host wait for all that the device has, posted transfers included."""
    blocks_host: bool = False
    """Every launch returns only when its work is over."""


@dataclass
class Work:
    """It runs when each of ``ranks`` has issued it and has it first in a queue."""

    ranks: tuple
    effect: object = None
    parts: dict = field(default_factory=dict)
    queues: list = field(default_factory=list)
    over: bool = False

    def can_run(self):
        return len(self.queues) == len(self.ranks) and all(queue[0] is self for queue in self.queues)


class Machine:
    def __init__(self, habits, seed):
        self.habits, self._rng = habits, random.Random(seed)
        self.queues = defaultdict(lambda: defaultdict(deque))
        self.signals, self.met = defaultdict(list), defaultdict(int)
        self._shared, self._issued = {}, defaultdict(int)
        self.changes = 0

    def run(self, programs):
        """Raises ``Deadlock`` if a time comes when neither a host nor a device can move."""
        self._scheduler = getcurrent()
        hosts = {greenlet(program): lambda: True for program in programs}
        # Some hosts and devices are much slower than others.
        speed = defaultdict(lambda: self._rng.choice([1, 5, 25]))
        while hosts:
            moves = [(host, host) for host, ready in hosts.items() if ready()]
            for rank, queues in self.queues.items():
                moves += [(rank, queue[0]) for queue in queues.values() if queue and queue[0].can_run()]
            if not moves:
                raise Deadlock
            _, move = self._rng.choices(moves, [speed[mover] for mover, _ in moves])[0]
            if isinstance(move, Work):
                self._finish(move)
            elif (ready := move.switch()) is None:
                del hosts[move]
            else:
                hosts[move] = ready

    def until(self, ready):
        self._scheduler.switch(ready)

    def issue(self, rank, queue, work, part=None):
        queue = self.queues[rank]["all" if self.habits.one_queue else queue]
        queue.append(work)
        work.queues.append(queue)
        work.parts[rank] = part
        self.until(lambda: work.over or not self.habits.blocks_host)
        return work

    def shared(self, rank, ranks, effect=None):
        """The next work that ``ranks`` do together."""
        self._issued[rank, ranks] += 1
        return self._shared.setdefault((ranks, self._issued[rank, ranks]), Work(ranks, effect))

    def _finish(self, work):
        for queue in work.queues:
            queue.popleft()
        if work.effect:
            work.effect(work.parts)
        work.over = True
        self.changes += 1


class FakeLinks:
    """``pipeline.links.Links`` for one rank. A tensor is a list; a transfer copies it when the device gets to it."""

    def __init__(self, machine, rank):
        self._machine, self._rank, self._heard, self._seen = machine, rank, set(), -1
        self.compute(None)

    def signal(self, peer):
        self._machine.signals[peer].append(self._rank)
        self._machine.changes += 1

    def listen(self, wait):
        machine = self._machine
        if wait:
            machine.until(lambda: machine.changes != self._seen)
        self._seen = machine.changes
        while machine.signals[self._rank]:
            peer = machine.signals[self._rank].pop()
            assert peer not in self._heard, "two signals on one line"
            self._heard.add(peer)

    def take_signal(self, peer):
        found = peer in self._heard
        self._heard.discard(peer)
        return found

    def post(self, peer, tensors):
        def carry(parts):
            (source,), (sink,) = sorted(parts.values(), key=lambda part: part[0].receives)
            sink.values[:] = source.values

        work = self._machine.shared(self._rank, tuple(sorted((self._rank, peer))), carry)
        self._machine.issue(self._rank, peer, work, tensors)
        return lambda: work.over

    def mark(self):
        last = self._last
        return lambda: last.over

    def compute(self, effect):
        if self._machine.habits.waits_for_device:
            self._machine.until(lambda: not any(self._machine.queues[self._rank].values()))
        self._last = self._machine.issue(self._rank, "compute", Work((self._rank,), effect and (lambda _: effect())))

    def meet(self, key, ranks):
        """A barrier of the hosts."""
        self._machine.met[key] += 1
        self._machine.until(lambda: self._machine.met[key] == ranks)

    def collective(self, ranks, read):
        """With ``read``, the host waits for the result."""
        self._last = work = self._machine.issue(self._rank, "compute", self._machine.shared(self._rank, ranks))
        self._machine.until(lambda: work.over or not read)


@dataclass
class FakeTensor:
    values: list
    receives: bool
