"""Opening the job's trackers."""

import platform
from importlib.metadata import version
from pathlib import Path

import psutil
import torch
import yaml

import ds_dflash
from ds_dflash.config.load import dump_config
from ds_dflash.device import device_name
from ds_dflash.distributed.rank import MLFLOW_PATIENCE_S, Rank
from ds_dflash.run.output_folder import CONFIG, write_config
from ds_dflash.tracking.metrics_file import last_status
from ds_dflash.tracking.mirrors import enabled_sections
from ds_dflash.tracking.tracker import Tracker, set_aside


def open_tracker(rank: Rank) -> Tracker:
    """On the lead, once in a launch. With prompts to answer, that is before the run's settings are known."""
    rank.starting("opening MLflow")
    config, sections = rank.config, enabled_sections(rank.config)
    tags = _versions(rank.device) | _hardware(rank)
    rank.tracker = Tracker(
        config.output_dir,
        config.mlflow,
        tags,
        rank.world.job_id,
        lambda text: rank.terminal.say(f"warning: {text}"),
    )
    _leave_config_for_sync(rank)
    if sections:
        rank.starting(f"opening {', '.join(sections)}")
    rank.tracker.mirrors.open(sections, config.mlflow.run_name)
    return rank.tracker


def start_afresh(rank: Rank) -> Path:
    """``set_aside``, also if this launch has opened the old run, which then ends as it had before."""
    if rank.tracker is not None:
        tracker, rank.tracker = rank.tracker, None
        tracker.close(last_status(rank.config.output_dir) or "KILLED", MLFLOW_PATIENCE_S)
    return set_aside(rank.config.output_dir)


def _leave_config_for_sync(rank: Rank) -> None:
    """``sync`` reads the ``mlflow`` section. The rest of an earlier config stays, as this one may yet be refused."""
    path, given = rank.config.output_dir / CONFIG, yaml.safe_load(dump_config(rank.config))
    try:
        tree = {**yaml.safe_load(path.read_bytes()), "mlflow": given["mlflow"]}
    except (
        FileNotFoundError,
        yaml.YAMLError,
        TypeError,
    ):  # A kill leaves an empty file, and a power cut zeros.
        tree = given
    write_config(rank.config.output_dir, yaml.safe_dump(tree, sort_keys=False, allow_unicode=True))


def _versions(device: torch.device) -> dict[str, str]:
    found = {
        "ds_dflash": ds_dflash.__version__,
        "python": platform.python_version(),
        "torch": str(torch.__version__),
    }
    found |= {name: version(name) for name in ("transformers", "deepspeed")}
    if device.type == "cuda":
        found |= {
            "cuda": str(torch.version.cuda),
            "nccl": ".".join(map(str, torch.cuda.nccl.version())),
        }
    return {f"version.{name}": value for name, value in found.items()}


def _hardware(rank: Rank) -> dict[str, str]:
    members, on_gpu = rank.world.members, rank.device.type == "cuda"
    memory = (
        torch.cuda.get_device_properties(rank.device).total_memory
        if on_gpu
        else psutil.virtual_memory().total
    )
    hosts = {member.node: member.host for member in members}
    return {
        "hardware.device": device_name(rank.device),
        "hardware.device_memory_gib": f"{memory / 2**30:.1f}",
        "hardware.ranks": str(len(members)),
        "hardware.hosts": str(len(hosts)),
        "hardware.host_names": ", ".join(hosts.values())[:5000],
    }
