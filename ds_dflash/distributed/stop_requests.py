"""How a request to stop reaches a rank: as a signal, or as the end of its launcher."""

import contextlib
import functools
import os
import signal
import socket
import threading
from collections.abc import Iterable
from pathlib import Path

import psutil

from ds_dflash.distributed.launch import OUTCOME_FILE

STOP_SIGNALS = (signal.SIGINT, signal.SIGTERM, signal.SIGUSR1)
TERMINATED_STATUS = 128 + signal.SIGTERM
"""The exit status of a job that SIGTERM stopped. A scheduler would take 0 for finished."""
_INIT_PROGRAMS = ("tini", "tini-static", "dumb-init", "docker-init", "catatonit")


class StopRequests:
    """Catches the stop signals. Only the main thread can make one, and any thread can poll it."""

    def __init__(self) -> None:
        self._reader, self._writer = _catch(STOP_SIGNALS)
        self._reader.setblocking(False)
        self._launchers = _launchers()

    def poll(self) -> int:
        """The next stop signal that has come, or 0."""
        with contextlib.suppress(BlockingIOError):
            # One at a time, or a SIGTERM right behind a SIGUSR1 would be lost.
            while True:
                (number,) = self._reader.recv(1)
                if number in STOP_SIGNALS:
                    return number
        # A killed launcher passes no signal on to its ranks.
        return 0 if all(map(is_alive, self._launchers)) else signal.SIGTERM


def exit_on_sigterm() -> None:
    """Until ``StopRequests`` takes over, have SIGTERM end this process with its usual status.

    DeepSpeed's launcher would turn a death by that signal into 241.
    """
    reader, writer = _catch([signal.SIGTERM])
    # A launcher that ends while torch is imported could no longer be found afterwards.
    _launchers()

    def wait() -> None:
        with reader, writer:
            while signal.SIGTERM not in reader.recv(64):
                pass
            os._exit(TERMINATED_STATUS)

    threading.Thread(target=wait, name="sigterm", daemon=True).start()


def deepspeed_leads_container() -> bool:
    """Whether a container's SIGTERM would go to the ``deepspeed`` command, and so be lost.

    As the first process, that command never gets it. Under an init program it ends at once, and the
    kernel then kills the ranks.
    """
    with contextlib.suppress(psutil.Error):
        for command in filter(_is_deepspeed, psutil.Process().parents()[1:2]):
            under_init = command.ppid() == 1 and psutil.Process(1).name() in _INIT_PROGRAMS
            return command.pid == 1 or under_init
    return False


def is_alive(process: psutil.Process | None) -> bool:
    try:
        return (
            process is not None
            and process.is_running()
            and process.status() != psutil.STATUS_ZOMBIE
        )
    except psutil.NoSuchProcess:
        return False


def _catch(numbers: Iterable[int]) -> tuple[socket.socket, socket.socket]:
    """Have each of these signals' number written to a socket. Returns its reading and writing ends.

    Python runs handlers only when the main thread is free, but writes to this socket at once.
    """
    reader, writer = socket.socketpair()
    writer.setblocking(False)
    signal.set_wakeup_fd(writer.fileno(), warn_on_full_buffer=False)
    for number in numbers:
        signal.signal(number, lambda *_: None)
        signal.siginterrupt(number, False)
    return reader, writer


@functools.cache
def _launchers() -> list[psutil.Process]:
    """The processes that started this rank, and wait for it."""
    parents = psutil.Process().parents()[:2]
    if OUTCOME_FILE in os.environ:
        # They are DeepSpeed's launcher, and ``ds-dflash train`` or the caller of ``fit``.
        return parents
    return [each for each in parents if _is_deepspeed(each) or _is_torchrun(each)]


def _is_deepspeed(process: psutil.Process) -> bool:
    return any(
        name in ("deepspeed", "ds") or name.startswith("deepspeed.launcher.")
        for name in _first_words(process)
    )


def _is_torchrun(process: psutil.Process) -> bool:
    return any(name in ("torchrun", "torch.distributed.run") for name in _first_words(process))


def _first_words(process: psutil.Process) -> list[str]:
    try:
        return [Path(word).name for word in process.cmdline()[:4]]
    except psutil.Error:
        return []
