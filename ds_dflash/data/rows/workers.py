"""``map`` over JSON values on every core, in forked processes.

A fork starts in milliseconds, shares the tokenizer whatever its class, and does not run the user's script again. The
child touches only its pipe and the function, so the threads that it lacks, such as CUDA's and NCCL's, are not missed.
The standard pools will not do: they outlive a killed parent, or hang when a worker is killed as it writes.
"""

import contextlib
import ctypes
import gc
import json
import os
import signal
import traceback
from collections.abc import Callable, Generator, Iterable, Iterator
from multiprocessing.connection import Connection, Pipe, wait
from typing import Any, NoReturn, cast

from ds_dflash.errors import UserError, explained

_BATCH_BYTES = 256_000
_BATCHES_AHEAD = 4
"""For each worker. It bounds the results that wait behind a slow batch."""
_FEWER = "To use fewer cores, start the command with `taskset`."
_PR_SET_PDEATHSIG = 1


def usable_cores() -> int:
    """Those that the process's affinity and its container's quota allow."""
    import joblib  # Opening a cached entry does without it.

    return joblib.cpu_count()


def in_parallel(function: Callable[[Any], Any], items: Iterable[Any]) -> Generator[Any]:
    """The results, and any error, in the order in which ``map`` gives them. Closing it ends the workers."""
    with contextlib.closing(_Pool(function, usable_cores())) as pool:
        for results in pool.run(_batches(items)):
            if isinstance(results, Exception):
                raise results
            yield from results


def _batches(items: Iterable[Any]) -> Iterator[bytes | Exception]:
    """Each is a JSON list. An error in reading ahead is passed on too, so that it waits for its turn."""
    batch, size, errors = [], 0, []
    try:
        for item in items:
            batch.append(json.dumps(item))
            size += len(batch[-1])
            if size >= _BATCH_BYTES:
                yield f"[{','.join(batch)}]".encode()
                batch, size = [], 0
    except Exception as error:
        errors.append(error)
    yield f"[{','.join(batch)}]".encode()
    yield from errors


class _Pool:
    """A worker has one batch at a time, so neither end of its pipe ever waits for the other to stop writing."""

    def __init__(self, function: Callable[[Any], Any], cores: int) -> None:
        self._function, self._cores = function, cores
        self._pids: dict[Connection, int] = {}
        self._busy: dict[Connection, tuple[int, bytes]] = {}
        """The batch at each pipe, after its number."""
        self._done: dict[int, Iterable[Any] | Exception] = {}

    def run(self, batches: Iterator[bytes | Exception]) -> Iterator[Iterable[Any] | Exception]:
        due = 0
        for number, batch in enumerate(batches):
            if isinstance(batch, Exception):
                self._done[number] = batch
            elif number == 0 or self._cores == 1:
                # Small data needs no worker, and all of them inherit what the first batch has compiled.
                self._done[number] = map(self._function, json.loads(batch))
            else:
                self._send(batch, number)
            while due not in self._done and number - due >= _BATCHES_AHEAD * self._cores:
                self._collect(None)
            while due in self._done:
                yield self._done.pop(due)
                due += 1
        while self._busy or self._done:
            while due not in self._done:
                self._collect(None)
            yield self._done.pop(due)
            due += 1

    def close(self) -> None:
        for pipe in list(self._pids):
            self._end(pipe)

    def _send(self, batch: bytes, number: int) -> None:
        self._collect(None if len(self._busy) == self._cores else 0)
        pipe = next((pipe for pipe in self._pids if pipe not in self._busy), None) or self._start()
        with self._alive(pipe):
            pipe.send_bytes(batch)
        self._busy[pipe] = number, batch

    def _collect(self, timeout: float | None) -> None:
        for pipe in cast(list[Connection], wait(list(self._busy), timeout)):
            with self._alive(pipe):
                reply = pipe.recv_bytes()
            number, batch = self._busy.pop(pipe)
            # A batch that failed is done again here, in its turn, which raises the error itself with its traceback.
            self._done[number] = (
                json.loads(reply) if reply else map(self._function, json.loads(batch))
            )

    @contextlib.contextmanager
    def _alive(self, pipe: Connection) -> Iterator[None]:
        try:
            yield
        except (EOFError, OSError):
            code = self._end(pipe)
            how = (
                f"was ended by signal {-code} ({signal.strsignal(-code)})" if code < 0 else "failed"
            )
            raise UserError(
                f"A process that tokenises the data {how}. Memory may have run out. {_FEWER}"
            ) from None

    def _start(self) -> Connection:
        # The child keeps them all blocked. Ctrl-C and a scheduler's warning reach it too, but are for the parent.
        parent, mask = os.getpid(), signal.pthread_sigmask(signal.SIG_BLOCK, signal.valid_signals())
        try:
            with explained("Cannot start a process to tokenise the data", OSError, remedy=_FEWER):
                ours, theirs = Pipe()
                pid = os.fork()
            if not pid:
                _serve(self._function, theirs, parent)
            self._pids[ours] = pid
            theirs.close()
        finally:
            signal.pthread_sigmask(signal.SIG_SETMASK, mask)
        return ours

    def _end(self, pipe: Connection) -> int:
        """Kill a worker, unless it is dead, and give its exit code."""
        pid, status = self._pids.pop(pipe), 0
        # A program that ignores SIGCHLD has its children removed for it.
        with contextlib.suppress(ProcessLookupError, ChildProcessError):
            os.kill(pid, signal.SIGKILL)
            _, status = os.waitpid(pid, 0)
        pipe.close()
        return os.waitstatus_to_exitcode(status)


def _serve(function: Callable[[Any], Any], pipe: Connection, parent: int) -> NoReturn:
    try:
        # Collecting the parent's objects would copy its memory, and could free a tensor on its GPU.
        gc.freeze()
        # The tokenizer's own threads were not forked.
        os.environ["TOKENIZERS_PARALLELISM"] = "false"
        ctypes.CDLL(None).prctl(_PR_SET_PDEATHSIG, signal.SIGKILL)
        while os.getppid() == parent:
            batch = json.loads(pipe.recv_bytes())
            try:
                reply = json.dumps([function(item) for item in batch]).encode()
            except Exception:
                reply = b""
            pipe.send_bytes(reply)
    except BaseException:
        # Past sys.stderr, which may be a display whose lock another thread held at the fork.
        os.write(2, traceback.format_exc().encode())
    finally:
        os._exit(1)
