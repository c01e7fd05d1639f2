"""Ending the job on all ranks, when it is done, is asked to stop, or has lost a rank.

The main thread may be blocked for good inside NCCL, so the watchdog's thread ends the process.
"""

import contextlib
import ctypes
import errno
import faulthandler
import json
import os
import signal
import socket
import sys
import threading
import time
import traceback
from collections.abc import Callable, Mapping
from dataclasses import asdict, replace
from typing import Any, NoReturn

import psutil

from ds_dflash.distributed.launch import record_outcome
from ds_dflash.distributed.rank_state import RankState
from ds_dflash.distributed.stop_requests import TERMINATED_STATUS, StopRequests, is_alive
from ds_dflash.distributed.verdict import Outcome, Status, describe, judge, judge_broken_link

STACK_SIGNAL = signal.SIGUSR2
"""Has a rank write its stack to its log."""
LAST_RESORT_S = 40
"""A rank exits if its watchdog is held up for ``failure.silence_timeout_s`` plus this long.

It is more than an orderly exit takes.
"""
_PERIOD_S = 0.25
_STORE_TIMEOUT_S = 5
_OTHERS_SHUT_DOWN_S = 30
"""After SIGTERM, a rank that has shut down waits this long for the others.

A launcher begins to kill its ranks once one has exited with any status but 0.
"""
_CLAIM_S = 10
"""By then, every rank of a host that still runs has learned of a failure."""


class Heartbeat:
    """A thread that exchanges statuses and the job's outcome through rank 0's key-value store.

    On a cut network its calls never return, so nobody waits for it without a timeout.
    """

    def __init__(self, state: RankState) -> None:
        self._state = state
        self._store: Any = state.world.side_store
        self._keys = [f"status/{rank}" for rank in range(len(state.statuses))]
        self.last_heard = [time.monotonic() for _ in self._keys]
        self.outcome: Outcome | None = None
        self.settled = threading.Event()
        """Set once there is an outcome, or the store is gone."""
        self.all_informed = threading.Event()
        """On rank 0, set once the other ranks have the outcome, so that the store may close."""
        self.has_shut_down = threading.Event()
        """For the watchdog to set."""
        self.all_shut_down = threading.Event()
        """After SIGTERM, set once every rank has shut down."""
        threading.Thread(target=self._run, name="heartbeat", daemon=True).start()

    def _run(self) -> None:
        is_lead = self._state.world.rank == 0
        # The store raises this once its host has closed the connection.
        with contextlib.suppress(RuntimeError):
            if is_lead:
                # Reading a missing key blocks, so a rank that died before its first heartbeat
                # would silence all others.
                self._store.multi_set(self._keys, ["{}"] * len(self._keys))
            while not (outcome := self._exchange()):
                self._state.has_proposal.wait(_PERIOD_S)
            self.outcome = Outcome(**json.loads(outcome))
            if self.outcome.terminated:
                self.settled.set()
                self.has_shut_down.wait()
                self._await_count("shut down", self._store.add("shut down", 1), len(self._keys))
            informed = self._store.add("informed", 1)
            self.settled.set()
            self.all_shut_down.set()
            living = len(self._keys) - 1 if self.outcome.lost else len(self._keys)
            if is_lead:
                self._await_count("informed", informed, living)
        self.settled.set()
        self.all_shut_down.set()
        self.all_informed.set()

    def _await_count(self, key: str, count: int, ranks: int) -> None:
        while count < ranks:
            time.sleep(_PERIOD_S / 5)
            count = self._store.add(key, 0)

    def _exchange(self) -> bytes:
        """Send this rank's status and read the others'. Returns the outcome, if there is one."""
        state = self._state
        # It is read first, so that the statuses hold the request to stop that it answers.
        proposal = state.proposal
        self._store.set(self._keys[state.world.rank], json.dumps(asdict(state.status())))
        for rank, text in enumerate(self._store.multi_get(self._keys)):
            status = Status(**json.loads(text))
            if status.beat != state.statuses[rank].beat:
                state.hear(rank, status)
                self.last_heard[rank] = time.monotonic()
        if proposal and proposal.state == "stopped":
            proposal = replace(proposal, terminated=state.terminated_at is not None)
        text = json.dumps(asdict(proposal)) if proposal else ""
        # This sets the key only if it is still empty, and returns whatever it then holds.
        return self._store.compare_set("outcome", "", text)


class Watchdog:
    """Watches a launched rank from a thread, so that the rank's work need not know of it.

    ``timeouts`` are by config key. ``link_error`` gives NCCL's reason if a link has failed.
    ``shut_down`` is called last, with the outcome and whether this rank is to print it.
    """

    def __init__(
        self,
        state: RankState,
        timeouts: Mapping[str, float],
        link_error: Callable[[], str | None],
        shut_down: Callable[[Outcome, bool], None],
    ) -> None:
        self._state = state
        self._world = state.world
        self._timeouts = timeouts
        self._link_error = link_error
        self._shut_down = shut_down
        self._broken_link: tuple[str, float] | None = None
        """The report of a broken link, and its time."""
        self._local_ranks = {
            rank: _process(member.pid)
            for rank, member in enumerate(self._world.members)
            if member.node == self._world.launch.node
        }
        # It is made now, since the failure may be that no more files can be opened.
        self._claim = socket.socket(socket.AF_UNIX)
        self._stop_requests = StopRequests()
        faulthandler.register(STACK_SIGNAL, file=2)
        self._heartbeat = Heartbeat(state)
        threading.Thread(target=self._run, name="watchdog", daemon=True).start()

    def end(
        self, outcome: Outcome | None, activity: str = "waiting for the job to end"
    ) -> NoReturn:
        """Propose how the job ends, if this rank knows, and wait for the end."""
        if outcome is not None:
            self._state.propose(outcome)
        self._state.waiting(activity)
        while True:
            time.sleep(60)

    def fail(self, problem: str, is_link_error: bool) -> NoReturn:
        """End the job over an error on this rank.

        A link's error is not proposed at once: a dead rank may be its cause, and is then blamed
        instead.
        """
        if not is_link_error:
            self.end(Outcome("failed", self._report(problem)))
        self._broken_link = self._broken_link or (self._report(problem), time.monotonic())
        self.end(None, self._state.status().activity)

    def _report(self, problem: str) -> str:
        status = self._state.status()
        rank = describe(self._world.rank, self._world.members, status)
        return f"{rank} failed while {status.activity}: {problem}"

    def _run(self) -> None:
        outcome = Outcome("failed")
        try:
            outcome = self._await_outcome()
            self._exit(outcome)
        except Exception:
            traceback.print_exc()
        finally:
            for child in psutil.Process().children(recursive=True):
                with contextlib.suppress(psutil.Error):
                    child.kill()
            os._exit(_exit_status(outcome))

    def _await_outcome(self) -> Outcome:
        state = self._state
        self._restart_last_resort_timer()
        while not self._heartbeat.settled.wait(_PERIOD_S) and not state.proposal:
            self._restart_last_resort_timer()
            verdict = self._poll()
            if verdict:
                state.propose(verdict)
        self._heartbeat.settled.wait(_STORE_TIMEOUT_S)
        outcome = self._heartbeat.outcome or state.proposal
        if outcome is None:
            # The store is gone, and so rank 0, which hosts it.
            outcome = judge(self._world.members, state.statuses, [0], [], {})
        assert outcome is not None
        if outcome.state == "stopped" and state.stop_signal == signal.SIGTERM:
            # The store may have gone before this rank's request was heard.
            return replace(outcome, terminated=True)
        return outcome

    def _restart_last_resort_timer(self) -> None:
        """Put off the timer that ends the process if this thread stops running.

        C code that keeps the GIL can hold up this thread too. The timer needs no GIL.
        """
        seconds = self._timeouts["failure.silence_timeout_s"] + LAST_RESORT_S
        faulthandler.dump_traceback_later(seconds, file=2, exit=True)

    def _poll(self) -> Outcome | None:
        """The job's outcome, if it must end now."""
        state = self._state
        members = self._world.members
        # After Ctrl-C, DeepSpeed's launcher sends SIGTERM too, which does not count.
        if state.stop_signal in (0, signal.SIGUSR1):
            state.stop_signal = self._stop_requests.poll() or state.stop_signal

        dead = [rank for rank, process in self._local_ranks.items() if not is_alive(process)]
        silences = [time.monotonic() - heard for heard in self._heartbeat.last_heard]
        # A rank that does not even hear itself has lost the store, and so rank 0. That says
        # nothing of the others.
        if silences[self._world.rank] > self._timeouts["failure.silence_timeout_s"] / 2:
            silences = [silences[0]] + [0.0] * (len(silences) - 1)
        verdict = judge(members, state.statuses, dead, silences, self._timeouts)

        # The main thread may never come back from a link that has failed.
        if self._broken_link is None:
            problem = self._link_error()
            if problem:
                self._broken_link = (self._report(problem), time.monotonic())
        if verdict is None and self._broken_link is not None:
            report, since = self._broken_link
            age = time.monotonic() - since
            verdict = judge_broken_link(members, state.statuses, silences, report, age)
        must_stop = state.stop_signal or state.any_rank_stops
        if verdict is None and must_stop and not state.can_save:
            return Outcome("stopped", state.stop_message)
        return verdict

    def _exit(self, outcome: Outcome) -> None:
        rank = self._world.rank
        # In a collective it is a guess which rank holds up the rest, so all write their stacks.
        if outcome.culprit is not None:
            faulthandler.dump_traceback(sys.stderr)
        prints = self._reports_for_host(outcome) if outcome.state == "failed" else rank == 0
        if prints and outcome.lost and outcome.culprit is not None and outcome.culprit != rank:
            _dump_stack_and_kill(self._local_ranks.get(outcome.culprit))
        is_first_on_host = rank == min(self._local_ranks)
        if prints or (is_first_on_host and outcome.state != "failed"):
            record_outcome(asdict(outcome))
        self._shut_down(outcome, prints)
        self._heartbeat.has_shut_down.set()
        if outcome.terminated:
            self._restart_last_resort_timer()
            self._heartbeat.all_shut_down.wait(_OTHERS_SHUT_DOWN_S)
        if rank == 0:
            self._heartbeat.all_informed.wait(_STORE_TIMEOUT_S)
        if prints and outcome.state == "failed":
            self._outlive_local_ranks()

    def _reports_for_host(self, outcome: Outcome) -> bool:
        """Whether this rank prints the failure. One on each host does: the first that still can."""
        lost = outcome.culprit if outcome.lost else None
        able = [rank for rank in self._local_ranks if rank != lost]
        if able[:1] != [self._world.rank]:
            time.sleep(1)
        # The rank that binds this name is the one. An abstract socket leaves no file behind.
        try:
            self._claim.bind(f"\0ds_dflash-{self._world.job_id}-{self._world.launch.node}")
        except OSError as error:
            return error.errno != errno.EADDRINUSE
        return True

    def _outlive_local_ranks(self) -> None:
        """Keep the claim to print until the host's other ranks, which could take it, have ended."""
        others = [each for rank, each in self._local_ranks.items() if rank != self._world.rank]
        deadline = time.monotonic() + _CLAIM_S
        while any(map(is_alive, others)) and time.monotonic() < deadline:
            time.sleep(0.05)


def _exit_status(outcome: Outcome) -> int:
    if outcome.state == "failed":
        return 1
    return TERMINATED_STATUS if outcome.terminated else 0


def _process(pid: int) -> psutil.Process | None:
    try:
        return psutil.Process(pid)
    except psutil.NoSuchProcess:
        return None


def _ask_for_stack(process: psutil.Process) -> None:
    """Have a rank write its stack.

    The signal goes to its main thread, which would otherwise move on before its stack is written.
    """
    libc = ctypes.CDLL(None)
    if hasattr(libc, "tgkill"):  # since glibc 2.30
        libc.tgkill(process.pid, process.pid, STACK_SIGNAL)
    else:
        process.send_signal(STACK_SIGNAL)


def _dump_stack_and_kill(process: psutil.Process | None) -> None:
    """Have a silent rank on this host write its stack to its log, then kill it."""
    if process is not None and is_alive(process):
        with contextlib.suppress(psutil.Error):
            _ask_for_stack(process)
            process.resume()
            time.sleep(0.5)
            for member in (*process.children(recursive=True), process):
                member.kill()
