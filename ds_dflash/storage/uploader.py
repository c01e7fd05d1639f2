"""Uploading in the background whatever changes in the local copy of a run."""

import threading
import time
from collections.abc import Callable

from ds_dflash.errors import reason
from ds_dflash.run_folder import RunFolder
from ds_dflash.storage.lease import Lease, LeaseLost
from ds_dflash.storage.local_copy import LocalCopy
from ds_dflash.storage.run_names import (
    holds_hash_of,
    is_appended,
    removal_order,
    step_of_manifest,
    upload_order,
)

UPLOAD_EVERY_S = 10.0
_LOG_BYTES_PER_S = 2e6
"""A store cannot append, so a log goes whole each time. A long one goes less often."""
_POLL_S = 0.1
_RETRY_S = 1.0


class Uploader:
    """A thread that makes the store's files those of the local copy, and outlasts any outage.

    ``warn`` is told when an outage begins and ``say`` when it ends. ``fail`` is told if another job
    takes over.
    """

    def __init__(
        self,
        folder: RunFolder,
        copy: LocalCopy,
        lease: Lease,
        say: Callable[[str], None],
        warn: Callable[[str], None],
        fail: Callable[[str], None],
    ) -> None:
        self.problem: str | None = None
        """Why the last attempt failed, if it did."""
        self._folder = folder
        self._copy = copy
        self._lease = lease
        self._say = say
        self._warn = warn
        self._fail = fail
        self._failing_since: float | None = None
        self._log_is_due: dict[str, float] = {}
        self._requests = 0
        """How often ``hurry`` has been called."""
        self._requests_met = 0
        self._wake = threading.Event()
        self._is_closed = False
        self._thread = threading.Thread(target=self._run, name="uploader", daemon=True)
        self._thread.start()

    @property
    def stalled_s(self) -> float:
        """For how long uploads have failed, or the store has not answered."""
        since = self._failing_since
        return max(self._lease.silent_s, time.monotonic() - since if since else 0)

    @property
    def stored_step(self) -> int:
        """The step of the run's newest checkpoint that is whole in the store, or 0."""
        return max(map(step_of_manifest, list(self._copy.synced)), default=0)

    def hurry(self) -> int:
        """Start now to upload all that is here. Returns the number of this request."""
        self._requests += 1
        self._wake.set()
        return self._requests

    def flush(self, gives_up: Callable[[], bool]) -> bool:
        """Wait until all that is here now is in the store, and say whether it is."""
        request = self.hurry()
        while self._requests_met < request and self._thread.is_alive() and not gives_up():
            time.sleep(_POLL_S)
        return self._requests_met >= request

    def close(self) -> None:
        """Begin no further upload."""
        self._is_closed = True
        self._wake.set()

    def _run(self) -> None:
        while not self._is_closed:
            self._wake.clear()
            request = self._requests
            if self._try_upload(is_urgent=request > self._requests_met):
                self._requests_met = request
            is_awaited = self._requests > self._requests_met
            self._wake.wait(_RETRY_S if is_awaited else UPLOAD_EVERY_S)

    def _try_upload(self, is_urgent: bool) -> bool:
        try:
            self._upload(is_urgent)
        except FileNotFoundError:
            # The job has replaced a file meanwhile, so the store must keep what it has for now.
            return False
        except LeaseLost as error:
            if not self._is_closed:
                self.problem = str(error)
                self._is_closed = True
                self._fail(str(error))
            return False
        except Exception as error:  # Whatever it is, the job must not go on in silence.
            self.problem = f"{reason(error)}."
            if self._failing_since is None:
                self._failing_since = time.monotonic()
                self._warn(f"{self.problem} The job goes on, and uploads once the store takes it.")
            return False
        if self._failing_since is not None:
            self._say(f"{self._copy.store.url} takes uploads again.")
        self.problem = None
        self._failing_since = None
        return True

    def _upload(self, is_urgent: bool) -> None:
        copy = self._copy
        self._require_lease()
        # The job writes a file before it deletes what that replaces. So all that replaces what the
        # first look misses is there at the second.
        gone = copy.synced.keys() - copy.versions().keys()
        versions = copy.versions()
        changed = [name for name in versions if self._needs_upload(name, versions[name], is_urgent)]
        changed.sort(key=upload_order)
        # A file that vouches for others is taken before them, so it claims nothing that they lack.
        with copy.snapshot(reversed(changed)) as snapshot:
            if self._folder.config.name in changed:
                RunFolder(snapshot).hide_secrets_in_config()
            outdated = [name for name in changed if name in copy.synced]
            for name in changed:
                self._require_lease()
                for other in outdated:
                    if holds_hash_of(name, other):
                        copy.remove_from_store(other)
                copy.upload(name, snapshot, versions[name])
                if is_appended(name):
                    pause = (snapshot / name).stat().st_size / _LOG_BYTES_PER_S
                    self._log_is_due[name] = time.monotonic() + pause
        if not self._folder.lock_file.exists():
            # It was not the job that deleted files, and the store may have the only ones left.
            raise OSError(f"{self._folder.root} has been deleted")
        for name in sorted(gone - versions.keys(), key=removal_order):
            self._require_lease()
            copy.remove_from_store(name)

    def _needs_upload(self, name: str, version: str, is_urgent: bool) -> bool:
        synced = self._copy.synced.get(name)
        if synced and synced.local == version:
            return False
        return is_urgent or time.monotonic() >= self._log_is_due.get(name, 0)

    def _require_lease(self) -> None:
        if self._is_closed:
            raise LeaseLost("The job has ended.")
        self._lease.require()
