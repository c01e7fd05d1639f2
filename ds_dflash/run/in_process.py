"""Training on one rank, inside the caller's process."""

import signal
import threading
from collections.abc import Iterator
from contextlib import contextmanager

from ds_dflash.config.schema import RunConfig
from ds_dflash.distributed.rank_state import RankState
from ds_dflash.distributed.stop_requests import STOP_SIGNALS
from ds_dflash.distributed.verdict import Outcome
from ds_dflash.run.launched import shortage_advice
from ds_dflash.run.phases import run_phases
from ds_dflash.run.rank import single_rank
from ds_dflash.run.startup import Startup
from ds_dflash.run.train_phase import load_target_role, load_trainer
from ds_dflash.training.features import LocalFeatures
from ds_dflash.training.trainer import Trainer


class _StopNow(KeyboardInterrupt):
    """SIGUSR1 has come with nothing to save. Unlike ``Stopped``, no library catches it."""


def run_in_process(config: RunConfig) -> Outcome:
    """Run the whole job. A failure is raised as it is, once the MLflow run is closed."""
    with single_rank(config) as rank, rank.files.opened(), _deferred_signals(rank.state):
        try:
            outcome = run_phases(config, rank)
        except _StopNow:
            outcome = Outcome("stopped", rank.state.stop_message)
        except BaseException as error:
            advice = shortage_advice(error, rank.state.role)
            if advice:
                error.add_note(f"ds_dflash: {advice}")
            interrupted = isinstance(error, KeyboardInterrupt)
            rank.shut_down(Outcome("stopped" if interrupted else "failed"), prints=False)
            raise
        assert outcome is not None
        rank.shut_down(outcome, prints=True)
        return outcome


@contextmanager
def trainer_in_process(config: RunConfig) -> Iterator[Trainer]:
    """The job's trainer, at the folder's newest checkpoint, with no tracking and no export."""
    with single_rank(config) as rank, rank.files.opened():
        run, schedule = Startup(config, rank, uses_mlflow=False).resolve()
        rank.connect(run.topology)
        features = LocalFeatures(load_target_role(run, rank), rank.state)
        try:
            yield load_trainer(run, rank, features, schedule)
        finally:
            # This waits for a checkpoint that is being written, which is then uploaded too.
            rank.free_memory()
            rank.files.close()


@contextmanager
def _deferred_signals(state: RankState) -> Iterator[None]:
    """Hold SIGINT and SIGTERM back from the caller until the step is saved.

    The caller gets a signal at once if there is nothing to save, or if it is the second signal.
    SIGUSR1 stops training too, but is not raised again afterwards.
    """
    caught = []

    def handle(number: int, _: object) -> None:
        caught.append(number)
        if number == signal.SIGUSR1 and not state.can_save:
            raise _StopNow
        if state.stop_requested or not state.can_save:
            raise KeyboardInterrupt
        state.stop_requested = True

    previous = {}
    # Python lets only the main thread set handlers, and cannot restore those that it did not set.
    if threading.current_thread() is threading.main_thread():
        for number in STOP_SIGNALS:
            if signal.getsignal(number) not in (None, signal.SIG_IGN):
                previous[number] = signal.signal(number, handle)
    try:
        yield
    finally:
        for number, handler in previous.items():
            signal.signal(number, handler)
        if caught and caught[0] != signal.SIGUSR1:
            signal.raise_signal(caught[0])
