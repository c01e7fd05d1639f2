"""``map`` over lines of text on every core, in the workers of a torch ``DataLoader``.

The workers are forked. A fork starts in milliseconds, shares the tokenizer whatever its class, and
does not run the user's script again. It only tokenises, so it does not miss the threads that it
lacks, such as CUDA's and NCCL's. The standard library's pools will not do: they hang when a worker
is killed as it writes.
"""

import gc
import multiprocessing
import os
import signal
import threading
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from functools import partial
from itertools import chain, islice
from multiprocessing.context import ForkContext, ForkProcess
from typing import Any, Generic, TypeVar

from ds_dflash.errors import UserError, explained

_Result = TypeVar("_Result")
_BATCH_CHARS = 256_000
_PREFETCH = 4
"""Batches in flight for each worker. This bounds the results that wait behind a slow batch."""
_USE_FEWER = "To use fewer cores, start the command with `taskset`."


def usable_cores() -> int:
    """Count the cores that the process's affinity and its container's quota allow."""
    import joblib  # Imported late, since opening cached rows does not need it.

    # A daemonic process, such as a worker of the user's own pool, may not start others.
    return 1 if multiprocessing.current_process().daemon else joblib.cpu_count()


@contextmanager
def parallel_map(
    function: Callable[[str], _Result], lines: Iterable[str]
) -> Iterator[Iterator[_Result]]:
    """Give the results, and any error, in the order in which ``map`` would.

    Leaving the block ends the workers.
    """
    context = _RecordingContext()
    try:
        yield _results(function, lines, context)
    except RuntimeError:
        # The DataLoader raises this from its SIGCHLD handler, so anywhere in the caller's block.
        for worker in context.workers:
            if worker.exitcode:
                raise _worker_error(worker.exitcode) from None
        raise
    finally:
        running = [worker for worker in context.workers if worker.is_alive()]
        for worker in running:
            worker.terminate()
        for worker in running:
            worker.join()


class _RecordingContext(ForkContext):
    """A multiprocessing context that lists its processes, since a ``DataLoader`` hides them."""

    def __init__(self) -> None:
        self.workers: list[ForkProcess] = []

    def Process(self, **arguments: Any) -> ForkProcess:  # type: ignore[override]
        self.workers.append(ForkProcess(**arguments))
        return self.workers[-1]


class _Batches:
    """The lines in batches. An error in reading them ends the batches, and is kept in ``error``."""

    def __init__(self, lines: Iterable[str]) -> None:
        self._lines = lines
        self.error: Exception | None = None

    def __iter__(self) -> Iterator[list[str]]:
        batch = []
        chars = 0
        try:
            for line in self._lines:
                batch.append(line)
                chars += len(line)
                if chars >= _BATCH_CHARS:
                    yield batch
                    batch = []
                    chars = 0
        except Exception as error:
            self.error = error
        if batch:
            yield batch


class _BatchDataset(Generic[_Result]):
    """A map-style dataset whose index is a batch of lines."""

    def __init__(self, function: Callable[[str], _Result]) -> None:
        self._function = function

    def __getitem__(self, lines: list[str]) -> tuple[list[_Result], list[str]]:
        """Return the results up to the first line that fails, and the lines from that one on."""
        results = []
        for number, line in enumerate(lines):
            try:
                results.append(self._function(line))
            except Exception:
                return results, lines[number:]
        return results, []


def _results(
    function: Callable[[str], _Result], lines: Iterable[str], context: _RecordingContext
) -> Iterator[_Result]:
    source = _Batches(lines)
    batches = iter(source)
    # The first batch runs here: small data then needs no worker, and all workers inherit what it
    # has compiled, such as the chat template.
    yield from map(function, next(batches, []))
    cores = usable_cores()
    if cores == 1:
        yield from map(function, chain.from_iterable(batches))
    else:
        first = list(islice(batches, cores))
        if first:
            loaded = _start_workers(function, chain(first, batches), len(first), context)
            for results, failed in loaded:
                yield from results
                # Doing it again here raises the error itself, with its type and its traceback.
                yield from map(function, failed)
    if source.error:
        raise source.error


def _start_workers(
    function: Callable[[str], _Result],
    batches: Iterator[list[str]],
    count: int,
    context: _RecordingContext,
) -> Iterator[tuple[list[_Result], list[str]]]:
    import torch  # Imported late, since opening cached rows does not need it.

    dataset: Any = _BatchDataset(function)
    loader = torch.utils.data.DataLoader(
        dataset,
        sampler=batches,
        batch_size=None,
        collate_fn=lambda results: results,
        num_workers=count,
        prefetch_factor=_PREFETCH,
        multiprocessing_context=context,
        worker_init_fn=partial(_init_worker, os.getpid()),
        # Otherwise it draws the workers' seed from the global generator.
        generator=torch.Generator(),
    )
    # The workers keep every signal blocked. Ctrl-C and a cluster scheduler's notice of preemption
    # reach them too, but are meant for the parent.
    mask = signal.pthread_sigmask(signal.SIG_BLOCK, signal.valid_signals())
    try:
        with explained("Cannot start a process to tokenise the data", OSError, remedy=_USE_FEWER):
            return iter(loader)
    finally:
        signal.pthread_sigmask(signal.SIG_SETMASK, mask)


def _init_worker(parent: int, _worker_id: int) -> None:
    # Garbage-collecting the parent's objects would copy its memory, and could free a GPU tensor.
    gc.freeze()
    # The tokenizer's own threads were not forked.
    os.environ["TOKENIZERS_PARALLELISM"] = "false"
    threading.Thread(target=_exit_with_parent, args=(parent,), daemon=True).start()


def _exit_with_parent(parent: int) -> None:
    """End this worker, even inside a batch, once the parent is gone or sends it SIGTERM."""
    while os.getppid() == parent:
        received = signal.sigtimedwait({signal.SIGTERM}, 0.2)
        if received and received.si_pid == parent:
            break
    os._exit(0)


def _worker_error(exit_code: int) -> UserError:
    how = "failed"
    if exit_code < 0:
        how = f"was ended by signal {-exit_code} ({signal.strsignal(-exit_code)})"
    return UserError(
        f"A process that tokenises the data {how}. Memory may have run out. {_USE_FEWER}"
    )
