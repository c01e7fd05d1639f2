"""What all ranks settle together before any weights load."""

from functools import partial
from importlib.metadata import version

import torch

from ds_dflash.config.deepspeed import monitor_sections, read_deepspeed
from ds_dflash.config.load import dump_config
from ds_dflash.config.resuming import changes_of_meaning
from ds_dflash.config.schema import RunConfig
from ds_dflash.device import device_name
from ds_dflash.distributed.rank import Rank
from ds_dflash.distributed.schedule import Schedule
from ds_dflash.errors import UserError
from ds_dflash.kernels.precision import check_precision
from ds_dflash.planning.memory import check_target_fits
from ds_dflash.planning.preflight import check_warm_start
from ds_dflash.planning.summary import summarise
from ds_dflash.run.output_folder import write_config
from ds_dflash.run.tracking import open_tracker, start_afresh
from ds_dflash.terminal import labelled
from ds_dflash.tracking.tracker import last_settings
from ds_dflash.training.checkpoints.history import Checkpoints
from ds_dflash.training.checkpoints.to_drafter import check_place_for_export
from ds_dflash.training.setup import Setup, resolve, shown_settings
from ds_dflash.training.zero_engine import checked_settings


def start(config: RunConfig, rank: Rank) -> tuple[Setup, Schedule]:
    """Check the config, the data and the target, on each host and between hosts, and look for a checkpoint."""
    check_launch(config, rank)
    return settle(config, rank)


def check_launch(config: RunConfig, rank: Rank) -> None:
    """The part that needs no data."""
    _agree_on_launch(config, rank)
    monitor_sections(config)
    if rank.leads:
        check_place_for_export(config.output_dir)


def settle(config: RunConfig, rank: Rank) -> tuple[Setup, Schedule]:
    """The rest, which prepares the data."""
    world, checkpoints = rank.world, Checkpoints(config.output_dir)
    setup = _resolve_in_turn(config, rank)
    rank.role, roles = setup.topology.role(world.rank), setup.topology.roles(world.rank)
    check_precision(setup.config, rank.device)
    if "target" in roles and rank.device.type == "cuda":
        check_target_fits(setup, torch.cuda.get_device_properties(rank.device).total_memory)
    if "drafter" in roles:
        rank.starting("importing DeepSpeed")
        checked_settings(setup.config, len(setup.topology.drafters))
    if rank.leads and config.drafter.init_from is not None:
        rank.starting("reading drafter.init_from")
        check_warm_start(config)
    rank.starting("fetching the target")
    fingerprints = {
        key: value for key, value in setup.settings.items() if key.endswith("_fingerprint")
    }
    rank.starting("waiting for the other ranks to read the data and the target", limit=None)
    world.agree("data or target", fingerprints)
    if rank.leads:
        rank.starting("checking the newest checkpoint")
        done = checkpoints.resume_point(
            setup.settings, lambda text: rank.terminal.say(f"warning: {text}")
        )
        world.put("resume", [done, checkpoints.score(done) is not None])
    rank.waiting("waiting for rank 0 to look for checkpoints")
    return setup, setup.schedule(*world.get("resume"))


def open_run(setup: Setup, done: int, rank: Rank) -> None:
    """On the lead, open the MLflow run, record the config, and show the user what is about to happen."""
    config, terminal, lead = setup.config, rank.terminal, rank.world.members[0]
    if (
        not done
        and (last := last_settings(config.output_dir))
        and changes_of_meaning(last, setup.settings)
    ):
        kept = start_afresh(rank)
        terminal.say(
            f"The last launch had other settings and left no checkpoint. Its metrics are now in {kept}."
        )
    tracker = rank.tracker or open_tracker(rank)
    write_config(config.output_dir, dump_config(config))
    tracker.describe(setup.settings, dump_config(config))
    lines = summarise(setup, [member.host for member in rank.world.members])
    lines += [
        ("device", device_name(rank.device)),
        ("mlflow", tracker.uri),
        ("output", str(config.output_dir)),
    ]
    terminal.say(
        labelled([*lines, ("stop", f"`kill -USR1 {lead.pid}` on {lead.host} saves and exits")])
    )
    if done:
        terminal.say(f"Resuming after step {done} of {setup.steps}.")


def show_preparing(rank: Rank, stage: str, done: int) -> None:
    rank.working("preparing the data", "failure.startup_timeout_s")
    rank.terminal.progress(f"{stage}, row", done)


def _resolve_in_turn(config: RunConfig, rank: Rank) -> Setup:
    """Rank 0 prepares the data, then each other host's first rank unless it finds it done. The rest only open it."""
    world, hosts = rank.world, [member.node for member in rank.world.members]
    if not rank.leads:
        first = hosts.index(hosts[world.rank])
        before = 0 if first == world.rank else first
        rank.waiting(f"waiting for rank {before} to prepare the data")
        world.get(f"prepared/{before}")
    rank.starting("checking the config and preparing the data")
    setup = resolve(config, hosts, partial(show_preparing, rank))
    rank.terminal.close()
    world.put(f"prepared/{world.rank}", True)
    return setup


def _agree_on_launch(config: RunConfig, rank: Rank) -> None:
    world = rank.world
    world.agree(
        "config", shown_settings(config.model_copy(update={"deepspeed": read_deepspeed(config)}))
    )
    world.agree("software", {"torch": torch.__version__, "transformers": version("transformers")})
    kinds = world.gather("device", rank.device.type)
    if len(set(kinds)) > 1:
        without = kinds.index("cpu")
        raise UserError(
            f"Rank {without} on {world.members[without].host} has no GPU of its own. Launch one rank for each GPU, "
            "or set topology.share_gpu=true to try more on one card."
        )
