"""How long the lead of an ending job waits for its uploads to an ``output_dir`` that is a URL."""

import time
from dataclasses import replace

from ds_dflash.config.schema import RunConfig
from ds_dflash.distributed.rank_state import RankState
from ds_dflash.distributed.verdict import Outcome
from ds_dflash.errors import UserError
from ds_dflash.storage.stored_run import describe_rest
from ds_dflash.storage.uploader import Uploader
from ds_dflash.terminal import Terminal

_PATIENCE_S = 15
"""How long after a stop or a failure the lead still waits for a store that does not answer."""
_LONGEST_SHUTDOWN_S = 35
"""While it does answer, this long. The watchdog allows a rank little more to shut down."""
_ANSWER_S = 3
"""A store that is stalled for longer counts as not answering."""


class LastUploads:
    """The lead's waits for its ``uploader``: before the job has an outcome, and after."""

    def __init__(
        self, uploader: Uploader, config: RunConfig, state: RankState, terminal: Terminal
    ) -> None:
        self._uploader = uploader
        self._folder = config.folder
        self._timeout_s = config.failure.startup_timeout_s
        self._state = state
        self._terminal = terminal
        self._ending_since: float | None = None

    def settle(self, outcome: Outcome) -> Outcome:
        """Wait until the store has all, before the job says that it is done."""
        state = self._state
        # A request to stop must wait for this too.
        state.can_save = True
        self._terminal.say(f"Uploading the rest to {self._folder.url}.")
        state.waiting(f"uploading to {self._folder.url}")
        is_uploaded = self._uploader.flush(self._gives_up)
        if outcome.state != "finished":
            return outcome if is_uploaded else self._only_here(outcome)
        if is_uploaded:
            folder = self._folder
            drafter = folder.place_of(folder.drafter)
            where = f"All of {folder.root} is uploaded to {folder.url}, the drafter to {drafter}."
            return replace(outcome, message=f"{outcome.message}\n{where}")
        if state.any_rank_stops:
            return Outcome("stopped", "Stopped before the drafter was uploaded.")
        raise UserError(describe_rest(self._folder, self._uploader))

    def begin(self) -> None:
        """Start on the uploads that ``finish`` waits for."""
        self._begin_ending()
        self._uploader.hurry()

    def finish(self) -> None:
        """Upload what the rank's shutdown has left, or warn of what stays behind."""
        deadline = time.monotonic() + _LONGEST_SHUTDOWN_S
        if not self._uploader.flush(lambda: self._is_late() or time.monotonic() > deadline):
            self._terminal.warn(describe_rest(self._folder, self._uploader))

    def _only_here(self, outcome: Outcome) -> Outcome:
        """Correct a stop's message, which takes for granted that what is saved is uploaded."""
        folder = self._folder
        message = outcome.message.replace(f"{folder.url}/", f"{folder.root}/")
        step = self._uploader.stored_step
        held = f"its newest checkpoint is of step {step}" if step else "it has no checkpoint"
        lag = f"The store lacks some of that; {held}, and another machine goes on from what it has."
        return replace(outcome, message=f"{message}\n{lag}")

    def _gives_up(self) -> bool:
        if self._state.any_rank_stops:
            return self._is_late()
        return self._uploader.stalled_s > self._timeout_s

    def _is_late(self) -> bool:
        """Whether an ending job is to give up. While the store answers, only a kill stops it."""
        waited = time.monotonic() - self._begin_ending()
        return waited > _PATIENCE_S and self._uploader.stalled_s > _ANSWER_S

    def _begin_ending(self) -> float:
        """The time at which the job began to end: that of any SIGTERM, or of the first call."""
        self._ending_since = self._state.terminated_at or self._ending_since or time.monotonic()
        return self._ending_since
