"""Training on one rank inside the caller's process."""

import signal
import threading
from collections.abc import Iterator
from contextlib import contextmanager

from ds_dflash.config.schema import RunConfig
from ds_dflash.distributed.lone import lone_rank
from ds_dflash.distributed.rank import Rank
from ds_dflash.distributed.verdict import Outcome
from ds_dflash.distributed.watchdog import STOP_SIGNALS
from ds_dflash.run.output_folder import lock
from ds_dflash.run.phases import run
from ds_dflash.run.startup import start
from ds_dflash.run.supervision import shortage
from ds_dflash.training.row_sources import LocalRows
from ds_dflash.training.target_role import TargetRole
from ds_dflash.training.trainer import Trainer


def run_here(config: RunConfig) -> Outcome:
    """The whole job. A failure is raised as it is, once the MLflow run is closed."""
    with lock(config.output_dir), lone_rank(config) as rank, _saving_before_signals(rank):
        try:
            outcome = run(config, rank)
        except BaseException as error:
            if lack := shortage(error, rank.role):
                error.add_note(f"ds_dflash: {lack}")
            rank.end(
                Outcome("stopped" if isinstance(error, KeyboardInterrupt) else "failed"),
                speaks=False,
            )
            raise
        assert outcome is not None
        rank.end(outcome, speaks=True)
        return outcome


@contextmanager
def bare_trainer(config: RunConfig) -> Iterator[Trainer]:
    """The job's trainer, at the folder's newest checkpoint, with no tracking and no export."""
    with lock(config.output_dir), lone_rank(config) as rank:
        setup, schedule = start(config, rank)
        rank.connect(setup.topology)
        target = TargetRole(setup, 0, False, rank.device, rank.compiler)
        yield Trainer(setup, rank, LocalRows(target, rank), schedule)


@contextmanager
def _saving_before_signals(rank: Rank) -> Iterator[None]:
    """The caller gets SIGINT or SIGTERM once the step is saved, or at once if there is none or a second comes."""
    caught = []

    def note(number: int, _: object) -> None:
        caught.append(number)
        if rank.stop or not rank.can_save:
            raise KeyboardInterrupt
        rank.stop = True

    # Python lets only the main thread set handlers, and cannot put back those that it did not set.
    ours = [
        number for number in STOP_SIGNALS if signal.getsignal(number) not in (None, signal.SIG_IGN)
    ]
    on_main_thread = threading.current_thread() is threading.main_thread()
    theirs = {number: signal.signal(number, note) for number in ours if on_main_thread}
    try:
        yield
    finally:
        for number, handler in theirs.items():
            signal.signal(number, handler)
        if caught and caught[0] != signal.SIGUSR1:
            signal.raise_signal(caught[0])
