"""The Python API: ``fit``, and a function for each command.

Each imports torch only once its input is valid, so that a mistake is reported at once.

A rank and its libraries write into ``os.environ``. ``kept_environment`` undoes that after a call.
"""

from collections.abc import Iterator, Mapping, Sequence
from contextlib import closing, contextmanager
from dataclasses import dataclass, field
from pathlib import Path
from typing import TYPE_CHECKING, Any

from ds_dflash.config.arguments import LINK_GB_PER_S, GivenSizes, check_positive, rank_count
from ds_dflash.config.evaluation import validate_options
from ds_dflash.config.load import IGNORE_TRAIN, load_config, validate_config
from ds_dflash.config.places import given_place, local_path, run_folder
from ds_dflash.config.schema import RunConfig
from ds_dflash.distributed.launch import Launch, kept_environment
from ds_dflash.errors import UserError
from ds_dflash.planning.gpus import find_gpu
from ds_dflash.storage.downloads import download_model
from ds_dflash.storage.exports import download_checkpoint, export_folder
from ds_dflash.storage.stored_run import refresh, working_in
from ds_dflash.terminal import Terminal, show
from ds_dflash.tracking.mlflow import upload_state

if TYPE_CHECKING:
    from ds_dflash.data.prepare import Prepared
    from ds_dflash.evaluation.server.report import ServerReport
    from ds_dflash.evaluation.verdicts import EvalReport
    from ds_dflash.training.trainer import Trainer

Config = Path | str | Mapping[str, Any] | RunConfig


@dataclass(frozen=True)
class FitResult:
    """What ``fit`` returns: where the drafters are, and what was measured of them."""

    drafter: Path | None
    """The export's folder. None if the run was stopped before its end."""
    accepted_length: float | None
    """On the held-out data, after the last step taken. None if that step was not evaluated."""
    steps: int
    mlflow_run_id: str | None
    """None if MLflow was never reached."""
    best: Path | None = None
    """The export of the checkpoint with the highest accepted length."""
    best_step: int | None = None
    decoded_accepted_length: float | None = None
    """From really decoding with ``drafter``. None without the proof phase, as is ``speedup``."""
    speedup: float | None = None
    gpu_hours: Mapping[str, float] = field(default_factory=dict)
    """By phase, over all launches in ``output_dir``. Empty on CPUs and for a stopped run."""


@kept_environment()
def fit(config: Config, ranks: int = 1) -> FitResult:
    """Run the job, or resume it. One rank runs in this process; more use DeepSpeed's launcher."""
    config = _validated_with_data(config)
    ranks = rank_count(config, ranks)
    from ds_dflash.run.in_process import run_in_process
    from ds_dflash.run.through_launcher import run_through_launcher
    from ds_dflash.training.checkpoints.folder import Checkpoints

    outcome = run_in_process(config) if ranks == 1 else run_through_launcher(config, ranks)
    checkpoints = Checkpoints(config.folder)
    steps = max(checkpoints.steps(), default=0)
    return FitResult(
        drafter=config.folder.drafter if outcome.state == "finished" else None,
        accepted_length=checkpoints.score(steps),
        steps=steps,
        mlflow_run_id=upload_state(config.folder).get("run_id"),
        best=config.folder.best if "best_step" in outcome.results else None,
        **outcome.results,
    )


@contextmanager
def open_trainer(config: Config) -> Iterator["Trainer"]:
    """A trainer on one rank, for a loop of your own. It starts from the newest checkpoint."""
    with kept_environment():
        config = _validated_with_data(config)
        from ds_dflash.run.in_process import trainer_in_process

        with trainer_in_process(config) as trainer:
            yield trainer


@kept_environment()
def check(config: Config, ranks: int | None = None, gpu_gib: float | None = None) -> str:
    """Make all of a launch's checks that load no weights, and describe the run."""
    config = _validated_with_data(config)
    ranks = rank_count(config, ranks)
    from ds_dflash.run.summary import check_and_describe

    with config.folder.explaining_copy():
        return check_and_describe(config, ranks, gpu_gib)


@kept_environment()
def prepare(config: Config) -> "Prepared":
    """Tokenise and pack the data, unless the cache has it."""
    config = _validated_with_data(config)
    from ds_dflash.target.model import Target
    from ds_dflash.training.dataset import open_rows
    from ds_dflash.training.resolved import resolve_data

    refresh(config.folder)
    target = Target(config.target)
    with closing(Terminal(stderr=True)) as terminal:

        def progress(activity: str, done: int) -> None:
            terminal.progress(f"{activity}, record", done)

        return open_rows(config, resolve_data(config, target), target, progress)


@kept_environment()
def generate(
    config: Config, prompts: Path | str | None = None, out: Path | str | None = None
) -> Path:
    """Have the target answer ``prompts``, into the JSONL file ``out``.

    With neither, it writes ``data.synthetic_prompts`` and answers those and ``data.prompts`` into
    ``output_dir``, as a launch's first phases do. It then returns the first file of responses.
    """
    if (prompts is None) != (out is None):
        raise UserError(
            "Give both --prompts and --out; or neither, to answer data.prompts into output_dir."
        )
    config = _validated(config, [] if prompts is None else [IGNORE_TRAIN])
    if prompts is not None:
        given_place("--prompts", prompts)  # Only to refuse a malformed URL.
    if out is None and not config.prompt_files:
        raise UserError(
            "The config has no data.prompts to answer. Set it or data.synthetic_prompts, "
            "or give --prompts and --out."
        )
    from ds_dflash.generation.generator import check_given_drafter
    from ds_dflash.generation.job import generate, generate_for_run
    from ds_dflash.target.model import Target

    target = Target(config.target)
    if out is None:
        from ds_dflash.generation.synthetic.job import generate_prompts
        from ds_dflash.training.checkpoints.folder import Checkpoints

        if config.folder.url and Launch.from_environment().ranks > 1:
            raise UserError(
                "output_dir: only one process of `generate` can write to a URL. For more, launch "
                "the training, whose ranks all write responses."
            )
        with config.folder.explaining_copy(), working_in(config.folder):
            checkpoint = Checkpoints(config.folder).settings()
            if config.unanswered:
                check_given_drafter(config, target)
            if config.data.synthetic_prompts:
                generate_prompts(config, target, checkpoint)
            generate_for_run(config, target, checkpoint)
        _, responses = next(iter(config.prompt_files.values()))
        return responses
    path = local_path("--out", out)
    generate(config, target, str(prompts), path)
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
    """Predict the job's hours and the best splits of its ranks.

    The work is timed on this machine, or estimated for the GPU model that ``gpu`` names.
    """
    given = GivenSizes(conversations, prompt_tokens, response_tokens)
    config = _validated(config) if gpu or conversations else _validated_with_data(config)
    ranks = rank_count(config, ranks)
    check_positive("--link-gb-per-s", link_gb_per_s)
    named_gpu = None if gpu is None else find_gpu(gpu, gpu_gib)
    if named_gpu and on_cpu:
        raise UserError("--on-cpu times this machine, and --gpu times nothing. Give one of them.")
    from ds_dflash.planning.memory import gpu_capacity
    from ds_dflash.planning.plan import estimated_plan, measured_plan
    from ds_dflash.run.rank import single_rank

    refresh(config.folder)
    if named_gpu:
        return estimated_plan(config, ranks, named_gpu, link_gb_per_s, given)
    with single_rank(config) as rank:
        capacity = gpu_capacity(gpu_gib)
        return measured_plan(config, ranks, rank.device, capacity, link_gb_per_s, given, on_cpu)


@kept_environment()
def evaluate(
    target: Any = None, drafter: Any = None, prompts: Any = None, **options: Any
) -> "EvalReport | ServerReport | list[EvalReport] | list[ServerReport]":
    """Measure a drafter by decoding with it. The arguments are the flags of ``ds-dflash eval``.

    A list for any argument, such as ``drafter`` or ``batch_size``, gives a list of reports. A
    figure below ``min_accepted_length`` or ``min_speedup`` raises ``BelowThreshold``. With an
    ``endpoint`` a running server is measured, and each report is a ``ServerReport``.
    """
    given = {"target": target, "drafter": drafter, "prompts": prompts, **options}
    valid = validate_options(given)
    from ds_dflash.evaluation.runner import run_eval

    reports = run_eval(valid)
    has_list = any(isinstance(value, list | tuple) for value in given.values())
    return reports if has_list else reports[0]


@kept_environment()
def export(checkpoint: Path | str, out: Path | str) -> Path:
    """Turn a folder ``OUTPUT_DIR/checkpoints/step-N`` into a drafter. Either may be a URL."""
    from ds_dflash.training.checkpoints.export import verify_and_export

    source = given_place("CHECKPOINT", checkpoint)
    place = given_place("--out", out)
    local = source if isinstance(source, Path) else download_checkpoint(source)
    if isinstance(place, Path):
        verify_and_export(local, place)
        return place
    with export_folder(place) as folder:
        verify_and_export(local, folder)
    show(f"It is uploaded to {place}.")
    return folder


@kept_environment()
def merge_target(model: Path | str, out: Path | str, **settings: Any) -> Path:
    """Save a LoRA adapter merged into its base. ``settings`` are other ``target`` keys."""
    config = validate_config({"target": {"model": model, **settings}})
    from ds_dflash.target.model import Target

    folder = local_path("out", out)
    Target(config.target).save_merged(folder)
    return folder


@kept_environment()
def sync(output_dir: Path | str, *overrides: str) -> str:
    """Send MLflow the run's metrics that it has not received, and return its tracking URI.

    Overrides of the form ``mlflow.key=value`` send them to another server or database.
    """
    from ds_dflash.run.tracking import sync_metrics

    return sync_metrics(run_folder(given_place("OUTPUT_DIR", output_dir)), overrides)


@kept_environment()
def init(
    model: Path | str,
    prompts: Path | str | None = None,
    out: Path | str = "run.yaml",
    overrides: Sequence[str] = (),
    hardware: str | None = None,
    train: Path | str | None = None,
    synthetic_prompts: int | None = None,
) -> Path:
    """Write a commented config to the new file ``out``.

    ``hardware`` is ``cpu`` or ``gpu``. By default it is what this machine has. The target is to
    write ``synthetic_prompts`` more prompts; by default some if there are few, and with 0 none.
    """
    sources = {"prompts": prompts, "train": train}
    data: dict[str, Any] = {key: source for key, source in sources.items() if source is not None}
    if synthetic_prompts is not None:
        data["synthetic_prompts"] = synthetic_prompts or None
    given = {"target": {"model": model}, "data": data}
    validate_config(given, overrides)  # Only to raise for a mistake.
    if hardware not in (None, "cpu", "gpu"):
        raise UserError(f"hardware must be 'cpu' or 'gpu', not {hardware!r}.")
    from ds_dflash.scaffold.starter import write_starter

    path = local_path("--out", out)
    write_starter(given, overrides, path, hardware)
    return path


@kept_environment()
def push(folder: Path | str, repo: str, public: bool = False) -> str:
    """Upload an export to a Hub repository, private unless ``public``, and return its URL."""
    if not isinstance(public, bool):
        raise UserError(f"public must be True or False, not {public!r}.")
    from ds_dflash.exports.hub import upload_export

    place = given_place("FOLDER", folder)
    return upload_export(place if isinstance(place, Path) else download_model(place), repo, public)


def _validated_with_data(config: Config) -> RunConfig:
    valid = _validated(config)
    valid.data.require()
    return valid


def _validated(config: Config, overrides: Sequence[str] = ()) -> RunConfig:
    if isinstance(config, Path | str):
        return load_config(config, overrides)
    if not isinstance(config, Mapping | RunConfig):
        raise UserError(
            f"The config must be a path, a dict or a RunConfig, not a {type(config).__name__}."
        )
    if isinstance(config, RunConfig):
        # One that comes from model_copy has not been validated.
        return validate_config(config.model_dump(warnings=False, exclude_unset=True), overrides)
    return validate_config(config, overrides)
