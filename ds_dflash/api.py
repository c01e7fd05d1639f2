"""What Python can call: ``fit``, and a function for each command. Each imports torch only once its input is valid."""

from collections.abc import Iterator, Mapping, Sequence
from contextlib import closing, contextmanager
from dataclasses import dataclass, field
from pathlib import Path
from typing import TYPE_CHECKING, Any

from ds_dflash.config.arguments import LINK_GB_PER_S, check_positive, rank_count
from ds_dflash.config.evaluation import validate_options
from ds_dflash.config.load import load_config, validate_config
from ds_dflash.config.places import local_path
from ds_dflash.config.schema import RunConfig
from ds_dflash.distributed.launch import kept_environment
from ds_dflash.errors import UserError
from ds_dflash.terminal import Terminal
from ds_dflash.tracking.tracker import upload_state

if TYPE_CHECKING:
    from ds_dflash.data.prepare import Prepared
    from ds_dflash.evaluation.measure import Report
    from ds_dflash.training.trainer import Trainer

Config = Path | str | Mapping[str, Any] | RunConfig


@dataclass(frozen=True)
class FitResult:
    drafter: Path | None
    """The export's folder; None if the run was stopped before its end."""
    accepted_length: float | None
    """On the held-out data, after the last step taken; None if that step was not evaluated."""
    steps: int
    mlflow_run_id: str | None
    """None if MLflow was never reached."""
    best: Path | None = None
    """The export of the checkpoint with the highest accepted length."""
    best_step: int | None = None
    decoded_accepted_length: float | None = None
    """Of ``drafter``, from the proof's real decoding; None without that phase, as is ``speedup``."""
    speedup: float | None = None
    gpu_hours: Mapping[str, float] = field(default_factory=dict)
    """By phase, over all launches in ``output_dir``; empty on CPUs and for a stopped run."""


@kept_environment()
def fit(config: Config, ranks: int = 1) -> FitResult:
    """Run the job, or resume it. One rank runs in this process; more go through DeepSpeed's launcher."""
    config = _with_data(config)
    ranks = rank_count(config, ranks)
    from ds_dflash.run.in_process import run_here
    from ds_dflash.run.through_launcher import run_launched
    from ds_dflash.training.checkpoints.history import Checkpoints

    outcome = run_here(config) if ranks == 1 else run_launched(config, ranks)
    folder, checkpoints = config.output_dir, Checkpoints(config.output_dir)
    steps, drafter = (
        max(checkpoints.steps(), default=0),
        folder / "drafter" if outcome.state == "finished" else None,
    )
    best, run_id = (
        folder / "best" if "best_step" in outcome.figures else None,
        upload_state(folder).get("run_id"),
    )
    return FitResult(drafter, checkpoints.score(steps), steps, run_id, best, **outcome.figures)


@contextmanager
def open_trainer(config: Config) -> Iterator["Trainer"]:
    """For a loop of your own, on one rank. It starts from the newest checkpoint in ``output_dir``, if there is one."""
    with kept_environment():
        config = _with_data(config)
        from ds_dflash.run.in_process import bare_trainer

        with bare_trainer(config) as trainer:
            yield trainer


@kept_environment()
def check(config: Config, ranks: int | None = None, gpu_gib: float | None = None) -> str:
    """Validate the config and its data, and describe the run."""
    config = _with_data(config)
    ranks = rank_count(config, ranks)
    from ds_dflash.planning.summary import check_run
    from ds_dflash.run.output_folder import check_own_files

    check_own_files(config.output_dir)
    return check_run(config, ranks, gpu_gib)


@kept_environment()
def prepare(config: Config) -> "Prepared":
    """Tokenise and pack the data, unless the cache has it."""
    config = _with_data(config)
    from ds_dflash.training.setup import prepare_alone

    with closing(Terminal(stderr=True)) as terminal:
        return prepare_alone(config, lambda stage, done: terminal.progress(f"{stage}, row", done))


@kept_environment()
def generate(
    config: Config, prompts: Path | str | None = None, out: Path | str | None = None
) -> Path:
    """Have the target answer ``prompts``, into the JSONL file ``out``. With neither, it is a launch's first phase."""
    if (prompts is None) != (out is None):
        raise UserError(
            "Give both --prompts and --out; or neither, to answer data.prompts into output_dir."
        )
    config = _valid(config)
    if prompts is not None:
        local_path("--prompts", prompts)
    if out is None and not config.data.prompts:
        raise UserError(
            "The config has no data.prompts to answer. Set it, or give --prompts and --out."
        )
    from ds_dflash.generation.responses import generate, generate_for_run

    if out is None:
        from ds_dflash.training.checkpoints.history import checkpoint_settings

        generate_for_run(config, checkpoint_settings(config.output_dir))
        return config.prompt_files["data.prompts"][1]
    path = local_path("--out", out)
    generate(config, str(prompts), path)
    return path


@kept_environment()
def plan(
    config: Config,
    ranks: int | None = None,
    gpu_gib: float | None = None,
    link_gb_per_s: float = LINK_GB_PER_S,
    *,
    gpu: str | None = None,
    conversations: int | None = None,
    prompt_tokens: int | None = None,
    response_tokens: int | None = None,
    on_cpu: bool = False,
) -> dict[str, Any]:
    """The job's hours and the best splits, timed here or estimated for ``gpu``: ``ds-dflash plan --json``."""
    from ds_dflash.config.arguments import GivenSizes
    from ds_dflash.planning.gpus import find_gpu

    given = GivenSizes(conversations, prompt_tokens, response_tokens)
    valid = _valid(config) if gpu or conversations else _with_data(config)
    ranks = rank_count(valid, ranks)
    check_positive("--link-gb-per-s", link_gb_per_s)
    named = None if gpu is None else find_gpu(gpu, gpu_gib)
    if named and on_cpu:
        raise UserError("--on-cpu times this machine, and --gpu times nothing. Give one of them.")
    from ds_dflash.distributed.lone import lone_rank
    from ds_dflash.planning.best_split import plan, plan_for
    from ds_dflash.planning.memory import gpu_capacity

    if named:
        return plan_for(valid, ranks, named, link_gb_per_s, given)
    with lone_rank(valid) as rank:
        return plan(valid, ranks, rank.device, gpu_capacity(gpu_gib), link_gb_per_s, given, on_cpu)


@kept_environment()
def evaluate(
    target: Any = None, drafter: Any = None, prompts: Any = None, **options: Any
) -> "Report | list[Report]":
    """The arguments are the flags of ``ds-dflash eval``. Lists of drafters, prompts or sizes give a list of reports."""
    given = {"target": target, "drafter": drafter, "prompts": prompts, **options}
    valid = validate_options(given)
    from ds_dflash.evaluation.assessment import assess

    reports = assess(valid)
    return (
        reports if any(isinstance(value, list | tuple) for value in given.values()) else reports[0]
    )


@kept_environment()
def export(checkpoint: Path | str, out: Path | str) -> Path:
    """Turn a folder ``OUTPUT_DIR/checkpoints/step-N`` into a drafter."""
    from ds_dflash.training.checkpoints.to_drafter import export_checked

    folder = local_path("--out", out)
    export_checked(local_path("CHECKPOINT", checkpoint), folder)
    return folder


@kept_environment()
def merge_target(model: Path | str, out: Path | str, **settings: Any) -> Path:
    """Save a LoRA adapter merged into its base, as training has it. ``settings`` are keys of the ``target`` section."""
    config = validate_config({"target": {"model": model, **settings}})
    from ds_dflash.target.merged import save_merged

    folder = local_path("out", out)
    save_merged(config.target, folder)
    return folder


@kept_environment()
def sync(output_dir: Path | str, *overrides: str) -> str:
    """Send MLflow the metrics that it missed, or with ``mlflow.key=value`` to another store. Returns the store."""
    from ds_dflash.run.output_folder import sync_metrics

    return sync_metrics(local_path("OUTPUT_DIR", output_dir), overrides)


@kept_environment()
def init(
    model: Path | str,
    prompts: Path | str | None = None,
    out: Path | str = "run.yaml",
    overrides: Sequence[str] = (),
    hardware: str | None = None,
    train: Path | str | None = None,
) -> Path:
    """Write a commented config to the new file ``out``. ``hardware`` is cpu or gpu; by default, what is here."""
    data = {
        key: source
        for key, source in (("prompts", prompts), ("train", train))
        if source is not None
    }
    if not data:
        raise UserError(
            "Give --prompts for the target to answer, --train for what it has answered, or both."
        )
    given = {"target": {"model": model}, "data": data}
    validate_config(given, overrides)
    if hardware not in (None, "cpu", "gpu"):
        raise UserError(f"hardware must be 'cpu' or 'gpu', not {hardware!r}.")
    from ds_dflash.scaffold.starter import write_starter

    path = local_path("--out", out)
    write_starter(given, overrides, path, hardware)
    return path


@kept_environment()
def push(folder: Path | str, repo: str, public: bool = False) -> str:
    """Upload an export to a repository of the Hub, which is private unless ``public``. Returns its address."""
    if not isinstance(public, bool):
        raise UserError(f"public must be True or False, not {public!r}.")
    from ds_dflash.exports.hub_upload import upload_export

    return upload_export(local_path("FOLDER", folder), repo, public)


def _with_data(config: Config) -> RunConfig:
    valid = _valid(config)
    valid.data.require()
    return valid


def _valid(config: Config) -> RunConfig:
    if isinstance(config, Path | str):
        return load_config(config)
    if not isinstance(config, Mapping | RunConfig):
        raise UserError(
            f"The config must be a path, a dict or a RunConfig, not a {type(config).__name__}."
        )
    # One that comes from model_copy has not been validated.
    given = (
        config.model_dump(warnings=False, exclude_unset=True)
        if isinstance(config, RunConfig)
        else config
    )
    return validate_config(given)
