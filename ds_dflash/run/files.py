"""How a rank gets at the job's files: its inputs, and an ``output_dir`` that may be a URL.

With a folder that all hosts share there is little to do. With a URL, the lead keeps the run in a
local copy that it uploads, and the ranks of other hosts exchange files with the lead.
"""

import threading
import time
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager, suppress
from functools import partial
from itertools import count
from pathlib import Path

from ds_dflash.config.schema import RunConfig
from ds_dflash.distributed.rank_state import RankState
from ds_dflash.distributed.verdict import Outcome
from ds_dflash.errors import UserError, explained
from ds_dflash.run.last_uploads import LastUploads
from ds_dflash.storage.downloads import download_model, pinned
from ds_dflash.storage.local_copy import make_private_copy
from ds_dflash.storage.relay import Relay, empty_folder, serve
from ds_dflash.storage.run_names import is_read_by_all_ranks
from ds_dflash.storage.stored_run import uploading
from ds_dflash.terminal import Terminal

_SHARED_FOLDER_TIMEOUT_S = 5
_RELAY_EVERY_S = 0.5
_LAST_LOGS_S = 2


class RankFiles:
    """One rank's part in keeping the job's files. Making one does nothing."""

    def __init__(self, config: RunConfig, state: RankState, terminal: Terminal) -> None:
        self.writes_prompts = False
        """While this is set, the host keeps fetching the prompts that other hosts write."""
        self._config = config
        self._folder = config.folder
        self._state = state
        self._world = state.world
        self._terminal = terminal
        nodes = [member.node for member in self._world.members]
        away = [rank for rank, node in enumerate(nodes) if node != nodes[0]]
        self._relayed_ranks = away if self._folder.url else []
        """The ranks that do not see the lead's folder."""
        self._is_first_on_host = nodes.index(nodes[self._world.rank]) == self._world.rank
        self._uploads: LastUploads | None = None
        self._relay: Relay | None = None
        self._relay_threads: list[threading.Thread] = []
        self._exchanges = count()
        self._closing = threading.Event()
        self._held = ExitStack()

    def open(self) -> None:
        """Keep other jobs out of the run, and fetch it and the inputs. It is a collective."""
        self._state.waiting("waiting for rank 0 to lock the output folder")
        if self._folder.url is not None:
            self._open_store()
        else:
            if self._world.rank == 0:
                self._held.enter_context(self._folder.lock())
            self._check_shared()
        for key, url in self._config.input_urls:
            self._starting(f"reading {url}")
            with explained(key, UserError):
                found = self._held.enter_context(pinned(url))
                if key.startswith("data."):
                    found.fetch(found.names)
                # Of a target, only the weights that it turns out to need are downloaded.
                elif key != "target.model":
                    download_model(url)

    @contextmanager
    def opened(self) -> Iterator[None]:
        """For a job that does not end with its process."""
        with self._folder.explaining_copy(), self._held:
            self.open()
            yield

    # Between hosts

    def send_logs(self) -> None:
        """Give the lead all that any rank has put in a journal. It is a collective."""
        if self._relayed_ranks:
            self._barrier()
            if self._relay and self._is_first_on_host:
                self._state.working("sending files to rank 0", "failure.startup_timeout_s")
                self._relay.send_logs()
            self._barrier()

    def share(self, checkpoint: Path | None = None) -> None:
        """Give every host what the lead has written for all ranks to read. It is a collective.

        A host also gets the shards of the ``checkpoint`` that any of its ranks names.
        """
        if not self._relayed_ranks:
            return
        name = f"{checkpoint.relative_to(self._folder.root)}/" if checkpoint else None
        names = zip(self._world.members, self._barrier(name), strict=True)
        node = self._world.launch.node
        needed = tuple(name for member, name in names if name and member.node == node)
        if self._relay and self._is_first_on_host:
            self._state.working("fetching files from rank 0", "failure.startup_timeout_s")
            self._relay.fetch(lambda name: is_read_by_all_ranks(name) or name.startswith(needed))
        self._barrier()

    def deliver(self, shard: Path) -> None:
        """See that a checkpoint's shard, which this rank has just written, reaches the lead."""
        if self._relay:
            self._relay.hand_over(shard)

    # The job's end

    def await_upload(self, outcome: Outcome) -> Outcome:
        """On the lead: wait until the store has all, before the job says that it is done."""
        return self._uploads.settle(outcome) if self._uploads else outcome

    def begin_closing(self) -> None:
        """Start on the last uploads, which ``close`` waits for."""
        if self._uploads:
            self._uploads.begin()

    def close(self) -> None:
        """Upload what the job has left, and let the next job into the URL."""
        self._closing.set()
        deadline = time.monotonic() + _LAST_LOGS_S
        for thread in self._relay_threads:
            thread.join(deadline - time.monotonic())
        uploads = self._uploads
        self._uploads = None
        if uploads:
            uploads.finish()
            self._held.close()

    # Opening

    def _open_store(self) -> None:
        world = self._world
        if world.rank == 0:
            self._starting(f"fetching the run from {self._folder.url}")
            uploader = self._held.enter_context(uploading(self._folder, self._terminal, self._fail))
            self._uploads = LastUploads(uploader, self._config, self._state, self._terminal)
        self._state.waiting("waiting for rank 0 to fetch the run")
        world.gather("locked")  # a barrier
        if world.rank == 0:
            for rank in self._relayed_ranks:
                connection = world.open_socket(f"files/{rank}", listens=True)
                self._start_relay_thread(partial(serve, self._folder.root, connection))
        elif world.rank in self._relayed_ranks:
            connection = world.open_socket(f"files/{world.rank}", listens=False)
            self._relay = Relay(self._folder.root, connection)
            if self._is_first_on_host:
                with explained(f"Cannot write to {self._folder.root}", OSError):
                    make_private_copy(self._folder.root)
                    empty_folder(self._folder.root, keep=self._folder.compile_cache)
            self._start_relay_thread(partial(self._relay_logs, self._relay))
        self.share()

    def _relay_logs(self, relay: Relay) -> None:
        is_last_round = False
        while not is_last_round:
            is_last_round = self._closing.wait(_RELAY_EVERY_S)
            # ``send_logs`` meets the same error where it matters, and a lost lead is the
            # watchdog's to report.
            with suppress(OSError):
                if self._is_first_on_host:
                    relay.send_logs()
                if self._is_first_on_host and self.writes_prompts:
                    relay.fetch_new_prompts()
        relay.close()

    def _check_shared(self) -> None:
        """Refuse an output folder that not all hosts share, by a file that rank 0 makes there."""
        world = self._world
        mark = self._folder.job_mark(world.job_id)
        if world.rank == 0:
            mark.touch()
        world.gather("locked")
        deadline = time.monotonic() + _SHARED_FOLDER_TIMEOUT_S
        while not mark.exists() and time.monotonic() < deadline:
            time.sleep(0.2)
        sees_mark = zip(world.members, world.gather("sees", mark.exists()), strict=True)
        if world.rank == 0:
            mark.unlink()
        hosts = {member.host for member, sees in sees_mark if not sees}
        if hosts:
            raise UserError(
                f"output_dir ({self._folder.root}) on {', '.join(sorted(hosts))} is not the folder "
                f"that {world.members[0].host} sees. It must be on a file system that all hosts "
                "share, or a URL such as s3://bucket/run."
            )

    def _start_relay_thread(self, work: Callable[[], None]) -> None:
        thread = threading.Thread(target=work, name="relay", daemon=True)
        thread.start()
        self._relay_threads.append(thread)

    def _barrier(self, value: str | None = None) -> list[str | None]:
        self._state.waiting("waiting for the hosts to exchange files")
        return self._world.gather(f"files/{next(self._exchanges)}", value)

    def _starting(self, activity: str) -> None:
        self._terminal.say(f"start-up  {activity}")
        self._state.working(activity, "failure.startup_timeout_s")

    def _fail(self, message: str) -> None:
        self._state.propose(Outcome("failed", message, mistake=True))
