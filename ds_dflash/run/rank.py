"""One process of a job, with what lasts through all phases: its device, links and tracking."""

import gc
import time
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager

import torch
import torch.distributed as dist

from ds_dflash.compiler import Compiler, compiling_allowed
from ds_dflash.config.schema import RunConfig
from ds_dflash.device import pick_device, share_cores
from ds_dflash.distributed.connecting import Connections
from ds_dflash.distributed.flow import Endpoint
from ds_dflash.distributed.launch import Launch, kept_environment
from ds_dflash.distributed.link_report import LinkReport
from ds_dflash.distributed.link_timing import LinkTimer
from ds_dflash.distributed.links import Links
from ds_dflash.distributed.rank_state import RankState
from ds_dflash.distributed.rendezvous import World
from ds_dflash.distributed.topology import Pair, Topology
from ds_dflash.distributed.verdict import Outcome
from ds_dflash.errors import UserError
from ds_dflash.run.files import RankFiles
from ds_dflash.run.tracking import JobTracking
from ds_dflash.terminal import Terminal

_POLL_S = 0.2


class Rank:
    """This process's place in the job. Making one waits until all ranks have joined.

    Rank 0 is the lead: it prints, tracks and exports.
    """

    def __init__(self, config: RunConfig, launch: Launch) -> None:
        self.is_lead = launch.rank == 0
        self.device = pick_device()
        self.terminal = Terminal(self.is_lead)
        share_cores(launch.local_ranks)
        self.compiler = Compiler(config.compile.backend, self.device, config.compile_cache)
        if launch.ranks > 1:
            self.announce(f"waiting for all {launch.ranks} ranks to join")
        self.world = World(launch, config.failure.join_timeout_s)
        self.state = RankState(self.world, self.device)
        self.files = RankFiles(config, self.state, self.terminal)
        self.tracking = JobTracking(config, self.world, self.device, self.terminal, self.starting)
        self.on_failure: Callable[[Outcome], None] | None = None
        """Saves what can be saved when the job has failed."""
        self.on_release: Callable[[], None] | None = None
        """Frees what the phase under way holds."""
        self._logs = config.folder.logs
        shares_gpu = config.topology.share_gpu and self.device.type == "cuda"
        self.link_report = LinkReport(self.world.members, self.device.type, shares_gpu)
        self._connections = Connections(self.state, self.device)
        """The links must last as long as the process, which ends only when all ranks are done."""

    def announce(self, activity: str) -> None:
        """Show the user which part of start-up the lead is in."""
        self.terminal.say(f"start-up  {activity}")

    def starting(
        self, activity: str, timeout_key: str | None = "failure.startup_timeout_s"
    ) -> None:
        """Begin a part of start-up, and tell the user and the watchdog.

        ``timeout_key`` is the config key that limits its time. A part that only waits for other
        ranks has none.
        """
        if timeout_key or len(self.world.members) > 1:
            self.announce(activity)
        self.state.working(activity, timeout_key)

    def await_files(self, activity: str, exist: Callable[[], bool]) -> None:
        """Wait until this host sees files that another rank has written. It is a collective.

        A network file system remembers for a while that a name was missing.
        """
        self.files.share()
        self.state.working(activity)
        while not exist():
            time.sleep(_POLL_S)

    def connect(self, topology: Topology) -> Endpoint:
        """Make, time and report the process groups that the job lacks. It is a collective."""
        connections = self._connections
        pairs = connections.missing(topology)
        has_new_exchange = not connections.has_role and len(topology.drafters) > 1
        if pairs or has_new_exchange:
            self.starting("connecting to the other ranks", None)
        role = self.state.role
        self.state.role = topology.role(self.world.rank)
        links = connections.connect(topology)
        if pairs or has_new_exchange:
            self._time_connections(links, pairs, topology.drafters if has_new_exchange else ())
        # Ranks connect before they write responses, in which they have no roles.
        self.state.role = role
        return Endpoint(self.world.rank, topology, links, self.state.idling)

    def _time_connections(
        self, links: Links, pairs: Sequence[Pair], drafters: Sequence[int]
    ) -> None:
        report = self.link_report
        timer = LinkTimer(self.state, links, self.device)
        key = f"after {len(report.rates)} links"
        report.add(timer.time_links(key, pairs))
        if drafters:
            report.gradient_rate = timer.time_gradients(drafters)
        # A link that was only unlucky does better a second time.
        suspects = report.slow(pairs)
        report.add(timer.time_links(f"{key}, again", suspects))
        torch.cuda.empty_cache()
        self.terminal.say(f"links     {report.summary()}")
        for warning in report.warnings(report.slow(suspects)):
            self.terminal.warn(warning)
        if self.is_lead:
            # A launched rank's standard output is its log.
            print(*report.details(pairs), sep="\n", flush=True)

    def link_error(self) -> str | None:
        return self._connections.nccl_error()

    def release(self) -> None:
        """Free the last phase's memory and compiled code."""
        self.compiler.forget()
        self.free_memory()

    def free_memory(self) -> None:
        """Free the last phase's memory, and keep its compiled code for a later one."""
        if self.on_release:
            self.on_release()
        self.on_release = None
        self.on_failure = None
        # The trainer's parts refer to each other.
        gc.collect()
        torch.cuda.empty_cache()

    def shut_down(self, outcome: Outcome, prints: bool) -> None:
        """Print the outcome if this rank ``prints``, save what can be saved, and end tracking."""
        self.terminal.close()
        self.files.begin_closing()
        if prints:
            message = outcome.message
            if outcome.culprit is not None:
                message += f"\nEach rank's log is in {self._logs}."
            if outcome.state == "failed":
                self.terminal.error(message)
            else:
                self.terminal.say(message)
        if outcome.state == "failed" and self.on_failure:
            self.on_failure(outcome)
        if self.tracking.is_open:
            self.tracking.close(outcome)
        elif prints and outcome.lost and outcome.culprit == 0:
            # The lead is dead or out of reach, and cannot end the MLflow run itself.
            self.tracking.close_for_lost_lead(outcome)
        self.files.close()


@contextmanager
def single_rank(config: RunConfig) -> Iterator[Rank]:
    """Act as a job's only rank inside the caller's process, with no watchdog.

    Afterwards the environment, torch's compile stance and the random state are what they were.
    """
    if dist.is_initialized():
        raise UserError(
            "This process already has a torch.distributed process group, and training needs its "
            "own. Close the other trainer or destroy that group first, or pass ranks=2 or more to "
            "fit, which starts new processes."
        )
    gpus = range(torch.cuda.device_count() if pick_device().type == "cuda" else 0)
    with kept_environment(), compiling_allowed(), torch.random.fork_rng(gpus):
        rank = Rank(config, Launch())
        try:
            with torch.cuda.device(rank.device if gpus else -1), torch.enable_grad():
                yield rank
        finally:
            rank.release()
            if dist.is_initialized():
                dist.destroy_process_group()
