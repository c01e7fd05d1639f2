"""A run whose ``output_dir`` is a URL: bringing its local copy up to date, to read or to work in.

The store has the run. A local copy is ahead of it only if the last lease names it as the writer.
"""

import uuid
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager, suppress

from filelock import FileLock, Timeout

from ds_dflash.errors import UserError, explained
from ds_dflash.run_folder import RunFolder
from ds_dflash.storage.lease import Lease, await_expiry, last_holder
from ds_dflash.storage.local_copy import LocalCopy
from ds_dflash.storage.run_names import is_of_run, is_shard, manifest_of, stays_local
from ds_dflash.storage.store import Missing, Store, StoreError
from ds_dflash.storage.uploader import Uploader
from ds_dflash.terminal import Terminal

_RELEASE_TIMEOUT_S = 2
_COMMAND_PATIENCE_S = 600
"""How long a command other than a launch waits at its end for a store that fails."""
_READ_ATTEMPTS = 3


def refresh(folder: RunFolder, with_shards: bool = False) -> None:
    """Bring the local copy up to date for a command that only reads. A job may be running."""
    if folder.url is None:
        return
    copy = _copy_of(folder)
    # A job that has the lock would delete from the store whatever is dropped here. The lock's file
    # also tells the run's logs from files of the user's.
    lock = FileLock(folder.lock_file, blocking=False)
    with _naming_the_key(), copy.locked(), suppress(Timeout), lock:
        holder = last_holder(copy.store)
        is_ahead = holder.writer == copy.writer
        if is_ahead and not holder.released:
            # Its job may be at work in it, on a host with which no locks are shared.
            return
        if not is_ahead:
            copy.writer = None
        for attempts_left in reversed(range(_READ_ATTEMPTS)):
            stored, _ = _without_orphans(copy, copy.store.versions(), is_ahead)
            copy.drop_outdated(stored, keeps_changes=is_ahead)
            try:
                _download(copy, stored, with_shards)
                break
            except Missing:
                # A job elsewhere has deleted the file since it was listed.
                if not attempts_left:
                    raise


def check_access(folder: RunFolder) -> None:
    """Raise ``UserError`` if a job could not write to the store, or delete old checkpoints."""
    if folder.url is not None:
        with explained("output_dir", UserError):
            Store(folder.url).require_write_access()


@contextmanager
def uploading(
    folder: RunFolder,
    terminal: Terminal,
    fail: Callable[[str], None],
    with_shards: bool = True,
    advances_run: bool = True,
) -> Iterator[Uploader]:
    """Keep other jobs out of the URL, download the run, and upload what changes in this block.

    Unless it ``advances_run``, what another machine has yet to upload still counts afterwards.
    """
    copy = _copy_of(folder)
    with ExitStack() as stack:
        check_access(folder)
        with _naming_the_key(), copy.locked():
            stack.enter_context(folder.lock())
            previous = last_holder(copy.store)
            # A job that still ran here would have the folder's lock.
            if not previous.is_here(copy.writer):
                previous = await_expiry(copy.store, previous, terminal.say)
            is_ahead = previous.writer == copy.writer
            is_writer = is_ahead or advances_run
            writer = uuid.uuid4().hex if advances_run and not is_ahead else previous.writer
            lease = Lease(copy.store.url, previous, writer)
            stack.callback(lease.release, _RELEASE_TIMEOUT_S)

            listed = copy.store.versions()
            if lease.name not in listed:
                # A listing that is empty by mistake would start the run afresh.
                raise StoreError(f"{folder.url} does not list a file that was just written to it.")
            stored, orphans = _without_orphans(copy, listed, is_ahead)
            copy.drop_outdated(stored, keeps_changes=is_ahead)
            # Only now is all that differs here newer than the store's.
            copy.writer = writer if is_writer else None
            copy.save()
            _download(copy, stored, with_shards)
            folder.check_own_files()
            # Otherwise the writer may still have their manifest.
            if is_writer:
                for name in orphans:
                    copy.remove_from_store(name)
        uploader = Uploader(folder, copy, lease, terminal.say, terminal.warn, fail)
        stack.callback(uploader.close)
        yield uploader


@contextmanager
def working_in(folder: RunFolder, advances_run: bool = True) -> Iterator[None]:
    """Wrap a command that writes to a run and trains nothing. It ends when all is uploaded."""
    if folder.url is None:
        yield
        return
    terminal = Terminal(stderr=True)
    with uploading(
        folder, terminal, terminal.warn, with_shards=False, advances_run=advances_run
    ) as uploader:
        try:
            yield
        except BaseException:
            uploader.flush(lambda: uploader.stalled_s > 0)
            raise
        if not uploader.flush(lambda: uploader.stalled_s > _COMMAND_PATIENCE_S):
            raise UserError(describe_rest(folder, uploader))


def describe_rest(folder: RunFolder, uploader: Uploader) -> str:
    """Tell the user of an upload that was given up."""
    cause = uploader.problem or "The store has not taken it in time."
    return (
        f"Not all is uploaded to {folder.url}. {cause} The rest is in {folder.root}: on this "
        f"machine, the same command or `ds-dflash sync {folder.url}` uploads it."
    )


@contextmanager
def _naming_the_key() -> Iterator[None]:
    try:
        yield
    except StoreError as error:
        raise UserError(f"output_dir: {error}") from None


def _copy_of(folder: RunFolder) -> LocalCopy:
    assert folder.url is not None
    with explained("output_dir", UserError):
        return LocalCopy(Store(folder.url), folder.root, stays_local)


def _without_orphans(
    copy: LocalCopy, listed: dict[str, str], is_ahead: bool
) -> tuple[dict[str, str], set[str]]:
    """Split off the shards whose manifest will never come, as their job was killed."""
    manifests = listed.keys() | (copy.versions().keys() if is_ahead else set())
    shards = (name for name in listed if is_of_run(name) and is_shard(name))
    orphans = {name for name in shards if manifest_of(name) not in manifests}
    return {name: version for name, version in listed.items() if name not in orphans}, orphans


def _download(copy: LocalCopy, stored: dict[str, str], with_shards: bool) -> None:
    names = [name for name in stored if is_of_run(name) and (with_shards or not is_shard(name))]
    copy.download(stored, names)
