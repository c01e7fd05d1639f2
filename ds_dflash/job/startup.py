"""What all ranks settle together before any weights load."""

import time
from dataclasses import dataclass
from importlib.metadata import version
from typing import Any

import torch

from ds_dflash.config.deepspeed import read_deepspeed
from ds_dflash.config.load import dump_config, flatten
from ds_dflash.config.schema import RunConfig
from ds_dflash.data.rows.build import Progress
from ds_dflash.errors import UserError
from ds_dflash.job.output_folder import write_config
from ds_dflash.pipeline.rank import Rank, check_precision
from ds_dflash.pipeline.schedule import Schedule
from ds_dflash.planning.memory import check_target_fits
from ds_dflash.planning.summary import summarise
from ds_dflash.reporting.mlflow_client import redact
from ds_dflash.reporting.tracker import Tracker, last_settings, set_aside
from ds_dflash.target.weights import fingerprint
from ds_dflash.training.checkpoints.history import Checkpoints, changes_of_meaning
from ds_dflash.training.setup import Setup, resolve

_REPORT_EVERY_S = 15


@dataclass(frozen=True)
class Start:
    """The run, and where this launch takes it up."""

    setup: Setup
    settings: dict[str, Any]
    """What a checkpoint records, and a resume is checked against."""
    schedule: Schedule


def start(config: RunConfig, rank: Rank) -> Start:
    """Check the config, the data and the target, on each host and between hosts, and look for a checkpoint."""
    world = rank.world
    _agree_on_launch(config, rank)
    if config.train.rows_per_step is None:
        # The default follows the number of drafters, which may have changed since the run began.
        rows = Checkpoints(config.output_dir).saved_setting("train.rows_per_step")
        config = config.updated("train", rows_per_step=rows)
    setup = _resolve_in_turn(config, rank)
    rank.watchdog.role = setup.topology.role(world.rank)
    check_precision(setup.config, rank.device)
    if rank.device.type == "cuda" and rank.watchdog.role != "drafter":
        check_target_fits(setup, torch.cuda.get_device_properties(rank.device).total_memory)
    if world.rank in setup.topology.drafters:
        # Only drafters import DeepSpeed, which is slow.
        rank.starting("importing DeepSpeed")
        from ds_dflash.training.zero_engine import checked_settings

        checked_settings(setup.config, len(setup.topology.drafters))
    rank.starting("fetching the target")
    fingerprints = {"data_fingerprint": setup.data.fingerprint, "target_fingerprint": fingerprint(config.target)}
    rank.awaiting("waiting for the other ranks to read the data and the target")
    world.agree("data or target", fingerprints)
    settings = _shown(setup.config) | fingerprints | {"steps": setup.steps}
    if rank.leads:
        done = _open_run(setup, settings, rank)
        world.put("resume", [done, Checkpoints(config.output_dir).score(done) is not None])
    rank.watchdog.waiting("waiting for rank 0 to look for checkpoints")
    (done, evaluated), rank.tracked = world.get("resume"), True
    return Start(setup, settings, setup.schedule(done, evaluated))


def _resolve_in_turn(config: RunConfig, rank: Rank) -> Setup:
    """Rank 0 prepares the data, then each other host's first rank unless it finds it done. The rest only open it."""
    world, hosts = rank.world, [member.node for member in rank.world.members]
    if not rank.leads:
        first = hosts.index(hosts[world.rank])
        before = 0 if first == world.rank else first
        rank.watchdog.waiting(f"waiting for rank {before} to prepare the data")
        world.get(f"prepared/{before}")
    rank.starting("checking the config and preparing the data")
    setup = resolve(config, hosts, _reporter(rank))
    world.put(f"prepared/{world.rank}", True)
    return setup


def _agree_on_launch(config: RunConfig, rank: Rank) -> None:
    world = rank.world
    world.agree("config", _shown(config.model_copy(update={"deepspeed": read_deepspeed(config)})))
    world.agree("software", {"torch": torch.__version__, "transformers": version("transformers")})
    kinds = world.gather("device", rank.device.type)
    if len(set(kinds)) > 1:
        without = kinds.index("cpu")
        raise UserError(
            f"Rank {without} on {world.members[without].host} has no GPU of its own. Launch one rank for each GPU, "
            "or set topology.share_gpu=true to try more on one card."
        )


def _shown(config: RunConfig) -> dict[str, Any]:
    return {key: redact(value) if isinstance(value, str) else value for key, value in flatten(config).items()}


def _open_run(setup: Setup, settings: dict[str, Any], rank: Rank) -> int:
    config, terminal = setup.config, rank.terminal
    rank.starting("checking the newest checkpoint")
    done = Checkpoints(config.output_dir).resume_point(settings, lambda text: terminal.say(f"warning: {text}"))
    rank.starting("opening MLflow")
    if not done and changes_of_meaning(last_settings(config.output_dir), settings):
        kept = set_aside(config.output_dir)
        terminal.say(f"The last launch had other settings and left no checkpoint. Its metrics are now in {kept}.")
    rank.tracker = Tracker(config.output_dir, config.mlflow)
    write_config(config.output_dir, dump_config(config))
    rank.tracker.describe(settings, dump_config(config))
    device = torch.cuda.get_device_name(rank.device) if rank.device.type == "cuda" else "CPU"
    lead = rank.world.members[0]
    terminal.table(
        [
            *summarise(setup, [member.host for member in rank.world.members]),
            ("device", device),
            ("mlflow", rank.tracker.uri),
            ("output", str(config.output_dir)),
            ("stop", f"`kill -USR1 {lead.pid}` on {lead.host} saves and exits"),
        ]
    )
    if done:
        terminal.say(f"Resuming after step {done} of {setup.steps}.")
    return done


def _reporter(rank: Rank) -> Progress:
    due = time.monotonic() + _REPORT_EVERY_S

    def report(stage: str, done: int) -> None:
        nonlocal due
        if time.monotonic() > due:
            due = time.monotonic() + _REPORT_EVERY_S
            rank.starting(f"preparing the data: {stage} {done:,}")

    return report
