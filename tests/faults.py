"""Hooks for ``Job`` that make something happen to a rank at an exact point of the job."""

import ctypes
import json
import os
import signal
import time
from functools import partial
from pathlib import Path

from mlflow import MlflowClient

from benchmarks.hosts import ADDRESSES
from ds_dflash.pipeline import rank as rank_module
from ds_dflash.pipeline.watchdog import Watchdog
from ds_dflash.training.checkpoints import saver
from ds_dflash.training.checkpoints.history import Checkpoints

_CLONE_NEWNET = 0x40000000


def at(rank, activity, action, *args):
    """A hook that calls ``action(watchdog, *args)`` when that rank first begins an activity that starts so."""
    return partial(_at, rank, activity, action, args)


def _at(victim, start, action, args, rank):
    pending = [action] if rank == victim else []

    def wrap(method):
        def announce(self, activity, *more):
            method(self, activity, *more)
            if pending and activity.startswith(start):
                pending.pop()(self, *args)

        return announce

    Watchdog.working, Watchdog.waiting = wrap(Watchdog.working), wrap(Watchdog.waiting)


def in_write(rank, step, action, *args):
    """A hook that calls ``action(None, *args)`` in the thread that is about to write that rank's file of a step."""
    return partial(_in_write, rank, step, action, args)


def _in_write(victim, step, action, args, rank):
    real = saver.write_pieces

    def write_pieces(path, state):
        if rank == victim and path.parent.name == f"partial-{step}":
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


def send(watchdog, number):
    """Signal this rank, once the others have read what it is doing."""
    world, activity = watchdog._world, watchdog._status().activity
    until(lambda: watchdog.statuses[world.rank].activity == activity)
    for rank, status in enumerate(list(watchdog.statuses)):
        until(lambda rank=rank, beat=status.beat: watchdog.statuses[rank].beat > beat + 3)
    os.kill(os.getpid(), number)


def die(watchdog):
    os.kill(os.getpid(), signal.SIGKILL)


def once_saved(watchdog, folder, step, action, *args):
    """Checkpoints are written in the background, so a later step can come before one is whole."""
    until(lambda: Checkpoints(folder).score(step) is not None)
    action(watchdog, *args)


def ask_to_stop(watchdog, number):
    """Signal this rank, and hold it until the request has spread, so that the quick steps cannot outrun it."""
    os.kill(os.getpid(), number)
    until(lambda: watchdog.statuses[watchdog._world.rank].stop)
    send(watchdog, 0)


def hang(watchdog):
    """As if for an hour already. A real short timeout could blame a rank that is only slow on a busy machine."""
    activity, limit, since = watchdog._activity
    watchdog._activity = activity, limit, since - 3600
    time.sleep(3600)


def throw(watchdog, error):
    raise error


def hold(watchdog, gate):
    """Make ``GATE.reached``, then wait for the test to make ``GATE``."""
    gate.with_suffix(".reached").touch()
    until(gate.exists)


def reached(gate):
    until(gate.with_suffix(".reached").exists)


def impatient(rank):
    """For tests in which MLflow never answers."""
    rank_module.MLFLOW_PATIENCE_S = 0.2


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
