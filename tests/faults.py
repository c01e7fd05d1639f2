"""Hooks for ``Job`` that make something happen to a rank at an exact point of the job."""

import ctypes
import json
import os
import signal
import time
import traceback
from functools import partial
from pathlib import Path
from typing import NamedTuple

from mlflow import MlflowClient

from ds_dflash.data.rows import build
from ds_dflash.evaluation.comparison import Comparison
from ds_dflash.generation.journal import Journal
from ds_dflash.run import finish, tracking
from ds_dflash.run.rank import Rank
from ds_dflash.run_folder import RunFolder
from ds_dflash.training.checkpoints import saver
from ds_dflash.training.checkpoints.folder import Checkpoints
from ds_dflash.training.drafter_role import DrafterRole
from ds_dflash.training.target_role import TargetRole
from ds_dflash.training.trainer import Trainer
from tests.hosts import ADDRESSES

_CLONE_NEWNET = 0x40000000
_made = {}


class Point(NamedTuple):
    """Just before a call: of a function of that name, at that number of finished steps, or for that row."""

    name: str
    steps_done: int | None = None
    row: object = None


_OWNERS = {
    "__init__": [TargetRole],
    "warm_up": [TargetRole, DrafterRole],
    "compute": [TargetRole],
    "batch": [DrafterRole],
    "evaluate": [DrafterRole],
    "snapshot": [saver.Saver],
    "export": [finish],
    "write_rows": [build],
    "_timer": [Comparison],
    "add": [Journal],
}
LOADING_THE_TARGET, WARM_UP, EXPORT = Point("__init__"), Point("warm_up"), Point("export")
PACKING, TIMING_THE_PROOF = Point("write_rows"), Point("_timer")


def in_step(number):
    return Point("batch", number - 1)


def evaluation(after):
    return Point("evaluate", after)


def copy_of_step(number):
    return Point("snapshot", number)


def response(index):
    """As it is about to be recorded."""
    return Point("add", row=index)


def target_row(number, held_out=False):
    return Point("compute", row=(number, held_out))


def at(rank, point, action, *args):
    """A hook that calls ``action(its Rank, *args)`` when that rank first gets to the point."""
    return partial(_at, rank, point, action, args)


def remember(kind):
    """Returns a function that gives this process's instance, once there is one."""
    real = kind.__init__

    def construct(self, *args):
        _made[kind] = self
        real(self, *args)

    kind.__init__ = construct
    return lambda: _made[kind]


def _at(victim, point, action, args, rank):
    pending, own_rank, trainer = [action] if rank == victim else [], remember(Rank), remember(Trainer)

    def is_here(given):
        if point.name == "add":
            return given[1].index == point.row
        if point.row is not None:
            # The warm-up and the check of the data run the target too.
            return given[1].item == point.row and not _inside({"warm_up", "greedy_agreement"})
        if point.steps_done is not None:
            return trainer().steps_done == point.steps_done and not _inside({"warm_up", "_evaluate_row"})
        return True

    def wrap(real):
        def call(*given, **named):
            if pending and is_here(given):
                pending.pop()(own_rank(), *args)
            return real(*given, **named)

        return call

    for owner in _OWNERS[point.name]:
        setattr(owner, point.name, wrap(getattr(owner, point.name)))


def _inside(functions):
    return any(frame.f_code.co_name in functions for frame, _ in traceback.walk_stack(None))


def in_write(rank, number, action, *args):
    """A hook that calls ``action(None, *args)`` in the thread that is about to write that rank's file of a step."""
    return partial(_in_write, rank, number, action, args)


def _in_write(victim, number, action, args, rank):
    real = saver.write_pieces

    def write_pieces(path, state):
        if rank == victim and path.parent.name == f"partial-{number}":
            action(None, *args)
        return real(path, state)

    saver.write_pieces = write_pieces


def together(*hooks):
    return partial(_together, hooks)


def _together(hooks, rank):
    for hook in hooks:
        hook(rank)


def until(condition):
    """The limit is only there to end a test that has failed."""
    deadline = time.monotonic() + 300
    while not condition():
        assert time.monotonic() < deadline, "what the test waits for never happened"
        time.sleep(0.05)


def await_heartbeats(rank):
    """Hold this rank until the others have read what it is doing."""
    activity = rank.state.status().activity
    until(lambda: rank.state.statuses[rank.world.rank].activity == activity)
    for other, status in enumerate(list(rank.state.statuses)):
        until(lambda other=other, beat=status.beat: rank.state.statuses[other].beat > beat + 3)


def send(rank, number):
    await_heartbeats(rank)
    os.kill(os.getpid(), number)


def heard(rank):
    """A hook by which that rank and the others know each other's roles. A tiny job can outrun its first heartbeats."""
    return at(rank, WARM_UP, await_heartbeats)


def die(rank):
    os.kill(os.getpid(), signal.SIGKILL)


def once_saved(rank, folder, number, action, *args):
    """Checkpoints are written in the background, so a later step can come before one is whole."""
    until(lambda: Checkpoints(RunFolder(folder)).score(number) is not None)
    action(rank, *args)


def ask_to_stop(rank, number):
    """Signal this rank, and hold it until the request has spread, so that the quick steps cannot outrun it."""
    os.kill(os.getpid(), number)
    until(lambda: rank.state.statuses[rank.world.rank].stop)
    await_heartbeats(rank)


def lose_an_hour(rank):
    """A real short timeout could blame a rank that is only slow on a busy machine."""
    activity, limit, since = rank.state._activity
    rank.state._activity = activity, limit, since - 3600


def hang(rank):
    lose_an_hour(rank)
    time.sleep(3600)


def throw(rank, error):
    raise error


def hold(rank, gate):
    """Make ``GATE.reached``, then wait for the test to make ``GATE``."""
    gate.with_suffix(".reached").touch()
    until(gate.exists)


def reached(gate):
    until(gate.with_suffix(".reached").exists)


def impatient(rank):
    """For tests in which MLflow never answers."""
    tracking.MLFLOW_TIMEOUT_S = 0.2


def on_hosts(nodes, folders=None, hosts=None):
    """A hook that puts each rank on its node: by name only, or in a working folder or network namespace of its own."""
    return partial(_on_hosts, nodes, folders, hosts)


def _on_hosts(nodes, folders, hosts, rank):
    node = nodes[rank]
    os.environ.update(CROSS_RANK=str(node), LOCAL_SIZE=str(nodes.count(node)), LOCAL_RANK=str(rank - nodes.index(node)))
    if folders:
        os.chdir(folders[node])
    if hosts:
        # The first host's name means loopback on that host itself, as it does on Debian.
        os.environ["MASTER_ADDR"] = ADDRESSES[0] if node else "127.0.1.1"
        with Path("/run/netns", hosts.names[node]).open() as file:
            assert ctypes.CDLL(None).setns(file.fileno(), _CLONE_NEWNET) == 0


def mlflow_run(folder):
    state = json.loads((folder / "mlflow.json").read_text())
    return MlflowClient(state["uri"]).get_run(state["run_id"])


def errors(output):
    """The first line of each message."""
    return [line.removeprefix("error: ") for line in output.splitlines() if line.startswith("error: ")]
