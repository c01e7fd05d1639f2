"""What Python can call: ``fit``, and a function for each command. Each imports torch only once its input is valid."""

from collections.abc import Iterator, Mapping, Sequence
from contextlib import closing, contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING, Any

from ds_dflash.config.arguments import LINK_GB_PER_S, check_positive, rank_count
from ds_dflash.config.evaluation import validate_options
from ds_dflash.config.load import load_config, stand_in_for_data, validate_config
from ds_dflash.config.schema import RunConfig
from ds_dflash.errors import UserError
from ds_dflash.pipeline.launch import kept_environment
from ds_dflash.reporting.terminal import Terminal
from ds_dflash.reporting.tracker import upload_state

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


@kept_environment()
def fit(config: Config, ranks: int = 1) -> FitResult:
    """Train, or resume, and export. One rank runs in this process; more go through DeepSpeed's launcher."""
    config = _valid(config)
    ranks = rank_count(config, ranks)
    from ds_dflash.job.in_process import run_here
    from ds_dflash.job.through_launcher import run_launched
    from ds_dflash.training.checkpoints.history import Checkpoints

    outcome = run_here(config) if ranks == 1 else run_launched(config, ranks)
    folder, checkpoints = config.output_dir, Checkpoints(config.output_dir)
    steps, drafter = max(checkpoints.steps(), default=0), folder / "drafter" if outcome.state == "finished" else None
    return FitResult(drafter, checkpoints.score(steps), steps, upload_state(folder).get("run_id"))


@contextmanager
def open_trainer(config: Config) -> Iterator["Trainer"]:
    """For a loop of your own, on one rank. It starts from the newest checkpoint in ``output_dir``, if there is one."""
    with kept_environment():
        config = _valid(config)
        from ds_dflash.job.in_process import bare_trainer

        with bare_trainer(config) as trainer:
            yield trainer


@kept_environment()
def check(config: Config, ranks: int | None = None, gpu_gib: float | None = None) -> str:
    """Validate the config and its data, and describe the run."""
    config = _valid(config)
    ranks = rank_count(config, ranks)
    from ds_dflash.job.output_folder import check_own_files
    from ds_dflash.planning.summary import check_run

    check_own_files(config.output_dir)
    return check_run(config, ranks, gpu_gib)


@kept_environment()
def prepare(config: Config) -> "Prepared":
    """Tokenise and pack the data, unless the cache has it."""
    config = _valid(config)
    from ds_dflash.data.prepare import prepare
    from ds_dflash.target.facts import read_facts
    from ds_dflash.target.tokenizer import load_tokenizer

    vocab_size, tokenizer = read_facts(config.target).vocab_size, load_tokenizer(config.target)
    with closing(Terminal(stderr=True)) as terminal:
        return prepare(config, tokenizer, vocab_size, lambda stage, done: terminal.progress(f"{stage}, row", done))


@kept_environment()
def generate(config: Config, prompts: Path | str, out: Path | str) -> Path:
    """Have the target answer ``prompts``, into the JSONL file ``out``. The config needs no ``data.train``."""
    config, out = _valid(config, [stand_in_for_data(prompts)]), Path(out).expanduser()
    from ds_dflash.generation.responses import generate

    generate(config, str(prompts), out)
    return out


@kept_environment()
def plan(
    config: Config, ranks: int | None = None, gpu_gib: float | None = None, link_gb_per_s: float = LINK_GB_PER_S
) -> dict[str, Any]:
    """Time both roles here, and rank the splits. The keys are those of ``ds-dflash plan --json``."""
    config = _valid(config)
    ranks = rank_count(config, ranks)
    check_positive("--link-gb-per-s", link_gb_per_s)
    from ds_dflash.pipeline.lone import lone_rank
    from ds_dflash.planning.best_split import plan
    from ds_dflash.planning.memory import gpu_capacity

    with lone_rank(config) as rank:
        return plan(config, ranks, rank.device, gpu_capacity(gpu_gib), link_gb_per_s)


@kept_environment()
def evaluate(target: Any = None, drafter: Any = None, prompts: Any = None, **options: Any) -> "Report | list[Report]":
    """The arguments are the flags of ``ds-dflash eval``. Lists of drafters, prompts or sizes give a list of reports."""
    given = {"target": target, "drafter": drafter, "prompts": prompts, **options}
    valid = validate_options(given)
    from ds_dflash.evaluation.assessment import assess

    reports = assess(valid)
    return reports if any(isinstance(value, list | tuple) for value in given.values()) else reports[0]


@kept_environment()
def export(checkpoint: Path | str, out: Path | str) -> Path:
    """Turn a folder ``OUTPUT_DIR/checkpoints/step-N`` into a drafter."""
    from ds_dflash.training.checkpoints.to_drafter import export_checked

    export_checked(Path(checkpoint).expanduser(), folder := Path(out).expanduser())
    return folder


@kept_environment()
def merge_target(model: Path | str, out: Path | str, **settings: Any) -> Path:
    """Save a LoRA adapter merged into its base, as training has it. ``settings`` are keys of the ``target`` section."""
    config = validate_config({"target": {"model": model, **settings}}, [stand_in_for_data("unused")])
    from ds_dflash.target.merged import save_merged

    save_merged(config.target, folder := Path(out).expanduser())
    return folder


@kept_environment()
def sync(output_dir: Path | str, *overrides: str) -> str:
    """Send MLflow the metrics that it missed, or with ``mlflow.key=value`` to another store. Returns the store."""
    from ds_dflash.job.output_folder import sync_metrics

    return sync_metrics(Path(output_dir).expanduser(), overrides)


def _valid(config: Config, overrides: Sequence[str] = ()) -> RunConfig:
    if isinstance(config, Path | str):
        return load_config(config, overrides)
    if not isinstance(config, Mapping | RunConfig):
        raise UserError(f"The config must be a path, a dict or a RunConfig, not a {type(config).__name__}.")
    # One that comes from model_copy has not been validated.
    given = config.model_dump(warnings=False, exclude_unset=True) if isinstance(config, RunConfig) else config
    return validate_config(given, overrides)
