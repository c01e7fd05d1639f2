"""What all ranks agree on before any weights load."""

import copy
import os
from importlib.metadata import version

import torch

from ds_dflash.config.deepspeed import read_deepspeed
from ds_dflash.config.load import dump_settings, flatten
from ds_dflash.config.resuming import changes_of_meaning
from ds_dflash.config.schema import RunConfig
from ds_dflash.decoding.served import sampling_settings
from ds_dflash.device import device_name
from ds_dflash.distributed.schedule import Schedule
from ds_dflash.distributed.topology import place
from ds_dflash.errors import UserError
from ds_dflash.kernels.tiles import shared_memory_bytes
from ds_dflash.planning.memory import gpu_capacity
from ds_dflash.redaction import shown_setting
from ds_dflash.run.preflight import Preflight, check_heads, check_machine, check_outputs, preflight
from ds_dflash.run.rank import Rank
from ds_dflash.run.resolve import Run, resolve_run
from ds_dflash.run.summary import summarise
from ds_dflash.run_folder import RunFolder
from ds_dflash.terminal import labelled
from ds_dflash.tracking.tracker import last_settings
from ds_dflash.training.checkpoints.folder import Checkpoints
from ds_dflash.training.zero_engine import import_deepspeed


class Startup:
    """A rank's way from the user's config to a resolved run, in step with the other ranks.

    Making one is a collective, which checks that all hosts have the same config and software.
    """

    def __init__(self, config: RunConfig, rank: Rank, uses_mlflow: bool = True) -> None:
        self._config = config
        self._rank = rank
        world = rank.world
        self._hosts = [member.node for member in world.members]
        settings = flatten(config) | {"deepspeed": read_deepspeed(config)}
        # ``shown_setting`` hides secrets, as a difference is printed.
        world.agree("config", shown_setting("", settings))
        world.agree(
            "software", {"torch": torch.__version__, "transformers": version("transformers")}
        )
        gpu_bytes = world.gather("gpu_bytes", gpu_capacity())
        if any(gpu_bytes) and None in gpu_bytes:
            without = gpu_bytes.index(None)
            raise UserError(
                f"Rank {without} on {world.members[without].host} has no GPU of its own. Launch "
                "one rank for each GPU, or set topology.share_gpu=true to try more on one card."
            )
        self._gpu_bytes = gpu_bytes if any(gpu_bytes) else None
        self._shared_bytes = None
        if self._gpu_bytes:
            self._shared_bytes = min(world.gather("shared_bytes", shared_memory_bytes()))
        check_machine(config, rank.device)
        # DeepSpeed reads this on import. The check above needs the user's own value.
        os.environ["DS_ACCELERATOR"] = rank.device.type
        if rank.is_lead:
            check_outputs(config, uses_mlflow)

    def of_inner_run(self, config: RunConfig) -> "Startup":
        """The start-up of a run that all ranks have derived from this one's config."""
        inner = copy.copy(self)
        inner._config = config
        return inner

    def import_deepspeed(self) -> None:
        """Import it if this rank will be a drafter, while the lead is busy with the data."""
        if self._rank.world.rank in place(self._config.topology, self._hosts).drafters:
            self._rank.starting("importing DeepSpeed")
            import_deepspeed()

    def preflight(self, has_responses: bool) -> Preflight:
        """Make the checks that need no weights. Only the lead calls it, for all ranks."""
        checked = preflight(
            self._config, self._hosts, self._gpu_bytes, self._show_progress, has_responses
        )
        self._rank.terminal.close()
        if self._shared_bytes:
            check_heads(checked.run, self._shared_bytes)
        return checked

    def resolve(self) -> tuple[Run, Schedule]:
        """Prepare the data, and find the step to go on from. It is a collective."""
        self.import_deepspeed()
        if not self._rank.is_lead:
            return self.follow(None)
        self._rank.starting("checking the config and preparing the data")
        return self.follow(self.preflight(has_responses=True))

    def follow(self, checked: Preflight | None) -> tuple[Run, Schedule]:
        """Resolve on all ranks the run that the lead has ``checked``. The others pass None."""
        rank = self._rank
        world = rank.world
        run = checked.run if checked else self._resolve_after_lead()
        world.put(f"prepared/{world.rank}", True)
        rank.state.role = run.topology.role(world.rank)

        rank.starting("fetching the target")
        settings = run.checkpoint_settings
        fingerprints = {key: settings[key] for key in ("data_fingerprint", "target_fingerprint")}
        rank.starting("waiting for the other ranks to read the data and the target", None)
        world.agree("data or target", fingerprints)
        world.agree("sampling", sampling_settings(run.resolved.sampling))

        if checked:
            checkpoints = Checkpoints(self._config.folder)
            checkpoints.clean_up(checked.resume_step, checked.damaged, rank.terminal.warn)
            evaluated = checkpoints.score(checked.resume_step) is not None
            world.put("resume", [checked.resume_step, evaluated])
        rank.state.waiting("waiting for rank 0 to look for checkpoints")
        step, evaluated = world.get("resume")
        restores = step and world.rank in run.topology.drafters
        rank.files.share(Checkpoints(self._config.folder).path(step) if restores else None)
        return run, run.dataset.schedule(step, evaluated)

    def _resolve_after_lead(self) -> Run:
        """Resolve the run on a rank other than the lead, once it is this rank's turn.

        After rank 0, each host's first rank fills that host's data cache if need be. The rest only
        read.
        """
        rank = self._rank
        own = rank.world.rank
        first_on_host = self._hosts.index(self._hosts[own])
        awaited = 0 if own == first_on_host else first_on_host
        rank.state.waiting(f"waiting for rank {awaited} to prepare the data")
        rank.world.get(f"prepared/{awaited}")
        rank.starting("checking the config and preparing the data")
        return resolve_run(self._config, self._hosts, self._show_progress)

    def _show_progress(self, stage: str, done: int) -> None:
        self._rank.state.working("preparing the data", "failure.startup_timeout_s")
        self._rank.terminal.progress(f"{stage}, record", done)


def announce_run(run: Run, steps_done: int, rank: Rank) -> None:
    """On the lead: open the MLflow run, record the config, and show what is about to happen."""
    last = None if steps_done else last_settings(run.config.folder)
    # A change of meaning is one that a run could not resume with.
    if last and changes_of_meaning(last, run.checkpoint_settings):
        earlier_folder = rank.tracking.start_new_run()
        rank.terminal.say(
            "The last launch had other settings and left no checkpoint. "
            f"Its metrics are now in {earlier_folder}."
        )
    tracker = rank.tracking.open()
    config_text = dump_settings(run.config_settings)
    run.config.folder.write_config(config_text)
    tracker.describe(run.checkpoint_settings, config_text)

    lead = rank.world.members[0]
    lines = [
        *summarise(run, [member.host for member in rank.world.members]),
        ("device", device_name(rank.device)),
        ("mlflow", tracker.uri),
        ("output", _describe_output(run.config.folder)),
        ("stop", f"`kill -USR1 {lead.pid}` on {lead.host} saves and exits"),
    ]
    rank.terminal.say(labelled(lines))
    if steps_done:
        rank.terminal.say(f"Resuming after step {steps_done} of {run.resolved.train.max_steps}.")


def _describe_output(folder: RunFolder) -> str:
    return f"{folder.url}, by way of {folder.root}" if folder.url else str(folder.root)
