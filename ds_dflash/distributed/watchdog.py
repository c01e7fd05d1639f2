"""Ending the job on all ranks, whether it is done, asked to stop, or has a dead, stuck or cut-off rank.

The main thread may be blocked for good inside NCCL, so it is a thread of the watchdog that ends the process.
"""

import contextlib
import ctypes
import faulthandler
import os
import signal
import socket
import sys
import tempfile
import threading
import time
import traceback
from dataclasses import asdict
from pathlib import Path
from typing import NoReturn

import psutil

from ds_dflash.config.load import flatten
from ds_dflash.distributed.heartbeat import PERIOD_S, Heartbeat
from ds_dflash.distributed.launch import record_outcome
from ds_dflash.distributed.rank import Rank
from ds_dflash.distributed.verdict import Outcome, describe, judge, judge_broken_link

STOP_SIGNALS = (signal.SIGINT, signal.SIGTERM, signal.SIGUSR1)
STACK_SIGNAL = signal.SIGUSR2
LAST_RESORT_S = 40
"""Beyond ``failure.silence_timeout_s``, and more than an orderly exit takes."""
_STORE_PATIENCE_S = 5


class Watchdog:
    """Watches a launched rank from outside its work, which never needs to know of it."""

    def __init__(self, rank: Rank) -> None:
        self._rank, self._world = rank, rank.world
        self._limits = {
            key: value for key, value in flatten(rank.config).items() if key.endswith("timeout_s")
        }
        self._broken_link: tuple[str, float] | None = None
        members, node = enumerate(rank.world.members), rank.world.launch.node
        self._neighbours = {
            number: _process(member.pid) for number, member in members if member.node == node
        }
        self._launchers = [
            parent for parent in psutil.Process().parents()[:2] if _is_launcher(parent)
        ]
        self._signals = _catch_stop_signals()
        self._heartbeat = Heartbeat(rank)
        threading.Thread(target=self._run, name="watchdog", daemon=True).start()

    def end(
        self, outcome: Outcome | None, activity: str = "waiting for the job to end"
    ) -> NoReturn:
        """Propose how the job ends, if this rank knows, and wait for the end."""
        if outcome is not None:
            self._rank.propose(outcome)
        self._rank.waiting(activity)
        while True:
            time.sleep(60)

    def fail(self, problem: str, secondhand: bool) -> NoReturn:
        """End the job over an error here. If it is ``secondhand``, as a broken link is, first let its cause show."""
        if not secondhand:
            self.end(Outcome("failed", self._report(problem)))
        self._broken_link = self._broken_link or (self._report(problem), time.monotonic())
        self.end(None, self._rank.status().activity)

    def _report(self, problem: str) -> str:
        status = self._rank.status()
        return f"{describe(self._world.rank, self._world.members, status)} failed while {status.activity}: {problem}"

    def _run(self) -> None:
        heartbeat, rank, outcome = self._heartbeat, self._rank, Outcome("failed")
        try:
            self._rewind_last_resort()
            while not heartbeat.settled.wait(PERIOD_S) and not rank.proposal:
                self._rewind_last_resort()
                if verdict := self._look():
                    rank.propose(verdict)
            heartbeat.settled.wait(_STORE_PATIENCE_S)
            # With neither, the store is gone, and so rank 0.
            ending = (
                heartbeat.outcome
                or rank.proposal
                or judge(self._world.members, rank.statuses, [0], [], {})
            )
            assert ending is not None
            outcome = ending
            self._leave(outcome)
        except Exception:
            traceback.print_exc()
        finally:
            for child in psutil.Process().children(recursive=True):
                with contextlib.suppress(psutil.Error):
                    child.kill()
            os._exit(1 if outcome.state == "failed" else 0)

    def _rewind_last_resort(self) -> None:
        """This thread too can be held up, as by C code that keeps the GIL. faulthandler's timer needs no GIL."""
        faulthandler.dump_traceback_later(
            self._limits["failure.silence_timeout_s"] + LAST_RESORT_S, file=2, exit=True
        )

    def _look(self) -> Outcome | None:
        rank, members = self._rank, self._world.members
        with contextlib.suppress(BlockingIOError):
            rank.stop |= any(number in STOP_SIGNALS for number in self._signals[0].recv(64))
        # A killed `deepspeed` command passes nothing on to its ranks.
        rank.stop |= not all(map(_alive, self._launchers))
        dead = [number for number, process in self._neighbours.items() if not _alive(process)]
        silences = [time.monotonic() - heard for heard in self._heartbeat.heard]
        # Not hearing even itself, a rank has lost the store, and so rank 0; that says nothing of the others.
        if silences[self._world.rank] > self._limits["failure.silence_timeout_s"] / 2:
            silences = [silences[0]] + [0.0] * (len(silences) - 1)
        verdict = judge(members, rank.statuses, dead, silences, self._limits)
        # The main thread may never come back from a link that has failed.
        if self._broken_link is None and rank.links and (problem := rank.links.nccl_error()):
            self._broken_link = self._report(problem), time.monotonic()
        if verdict is None and self._broken_link is not None:
            report, since = self._broken_link
            verdict = judge_broken_link(
                members, rank.statuses, silences, report, time.monotonic() - since
            )
        if verdict is None and rank.stop and not rank.can_save:
            return Outcome("stopped", rank.if_stopped)
        return verdict

    def _leave(self, outcome: Outcome) -> None:
        rank = self._world.rank
        # In a collective it is a guess which rank holds up the rest, so the others' stacks may be needed too.
        if outcome.culprit is not None:
            faulthandler.dump_traceback(sys.stderr)
        speaks = rank == 0 if outcome.state != "failed" else self._claim_voice(outcome)
        if speaks and outcome.lost and outcome.culprit != rank:
            _put_down(self._neighbours.get(-1 if outcome.culprit is None else outcome.culprit))
        if speaks:
            record_outcome(asdict(outcome))
        self._rank.end(outcome, speaks)
        if rank == 0:
            self._heartbeat.all_told.wait(_STORE_PATIENCE_S)

    def _claim_voice(self, outcome: Outcome) -> bool:
        """One rank on each host tells of a failure: the first that is still able to."""
        able = [rank for rank in self._neighbours if not (outcome.lost and rank == outcome.culprit)]
        if able[:1] != [self._world.rank]:
            time.sleep(1)
        try:
            Path(
                tempfile.gettempdir(), f"ds_dflash-{self._world.job_id}-{self._world.launch.node}"
            ).touch(exist_ok=False)
        except OSError as error:
            return not isinstance(error, FileExistsError)
        return True


def _catch_stop_signals() -> tuple[socket.socket, socket.socket]:
    """Python runs handlers only when the main thread is free, but it writes each signal's number here at once."""
    reader, writer = socket.socketpair()
    reader.setblocking(False)
    writer.setblocking(False)
    signal.set_wakeup_fd(writer.fileno(), warn_on_full_buffer=False)
    for number in STOP_SIGNALS:
        signal.signal(number, lambda *_: None)
        signal.siginterrupt(number, False)
    faulthandler.register(STACK_SIGNAL, file=2)
    return reader, writer


def _process(pid: int) -> psutil.Process | None:
    try:
        return psutil.Process(pid)
    except psutil.NoSuchProcess:
        return None


def _alive(process: psutil.Process | None) -> bool:
    try:
        return (
            process is not None
            and process.is_running()
            and process.status() != psutil.STATUS_ZOMBIE
        )
    except psutil.NoSuchProcess:
        return False


def _is_launcher(process: psutil.Process) -> bool:
    try:
        words = process.cmdline()[:4]
    except psutil.Error:
        return False
    return any(
        Path(word).name in ("deepspeed", "ds") or word.startswith("deepspeed.launcher.")
        for word in words
    )


def _ask_for_stack(process: psutil.Process) -> None:
    """If another thread took the signal, a resumed main thread would move on before its stack is written."""
    libc = ctypes.CDLL(None)
    if hasattr(libc, "tgkill"):  # since glibc 2.30
        libc.tgkill(process.pid, process.pid, STACK_SIGNAL)
    else:
        process.send_signal(STACK_SIGNAL)


def _put_down(process: psutil.Process | None) -> None:
    """Have a silent rank on this host write its stack to its log, then kill it."""
    if process is not None and _alive(process):
        with contextlib.suppress(psutil.Error):
            _ask_for_stack(process)
            process.resume()
            time.sleep(0.5)
            for member in (*process.children(recursive=True), process):
                member.kill()
