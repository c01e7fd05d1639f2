"""The run config. Each field gives a key, its description in docs/config.md, and a fixed default.

The sections ``target``, ``drafter`` and ``loss`` are in models.py, ``data`` is in data.py and
``generate`` in generation.py. Defaults that are computed are in training/: defaults.py,
default_shape.py and mask_token.py.

``Resume``, ``Tuned`` and ``DECIDES_RESPONSES`` mark fields, as section.py explains.
"""

from pathlib import Path
from typing import Annotated, Any, Literal, Self

from pydantic import Field, PositiveFloat, PositiveInt, model_validator

from ds_dflash.config.data import SYNTHETIC_PROMPTS, DataConfig
from ds_dflash.config.generation import GenerateConfig
from ds_dflash.config.models import DrafterConfig, LossConfig, Precision, TargetConfig
from ds_dflash.config.places import is_url, run_folder
from ds_dflash.config.section import (
    DECIDES_RESPONSES,
    Folder,
    FolderOrUrl,
    Resume,
    Seconds,
    Section,
    Seed,
    Size,
    SmallSize,
    Steps,
    Tuned,
    Weight,
)
from ds_dflash.config.tags import RunName, Tags
from ds_dflash.run_folder import RunFolder

Backend = Literal["inductor", "aot_eager", "none"]
WarmupOrder = Literal["ranks", "leaders"] | tuple[tuple[int, ...], ...]


class TrainConfig(Section):
    """The optimisation."""

    max_steps: Annotated[Steps | None, Resume.SAME_STEPS] = None
    """Optimizer steps to train for. If `epochs` is given too, the run ends at whichever comes
    first."""
    epochs: Annotated[float | None, Resume.SAME_STEPS] = Field(default=None, gt=0, le=10**9)
    """Passes over the data. Default: 6, unless `max_steps` is given."""
    rows_per_step: Annotated[Size | None, Tuned()] = None
    """The batch size, in rows over all ranks. A multiple of the drafter ranks. With `paper`, the
    smallest such multiple that is at least 24."""
    draws_per_row: SmallSize = 1
    """How often each row is trained on, with new anchors each time. Raise it if drafters wait for
    the target."""
    precision: Precision = "bf16"
    """The drafter's training precision. `bf16` and `fp8` keep fp32 master weights; `fp8` needs Ada
    or Hopper."""
    optimizer: Annotated[Literal["adamw", "muon"], Tuned("muon")] = "adamw"
    """`muon` orthogonalises the updates of the layers' matrices and leaves the rest to AdamW."""
    momentum: Annotated[float, Tuned()] = Field(default=0.95, ge=0, lt=1)
    """Muon's momentum."""
    all_matrices: Annotated[bool, Tuned(True)] = False
    """Muon and weight decay also take the matrices that `dflash2` adds, which AdamW cannot train at
    a high learning rate."""
    conv_lr_share: Annotated[float, Tuned(0.3)] = Field(default=1.0, gt=0, le=1)
    """With Muon and `all_matrices`, the matrices behind `dflash2`'s convolutions get this share of
    the learning rate."""
    lr: Annotated[float, Tuned()] = Field(default=6e-4, gt=0, le=10**6)
    """Peak of the learning rate. The tuned one suits Muon, so give your own with `adamw`."""
    lr_schedule: Annotated[Literal["cosine", "flat"], Tuned("flat")] = "cosine"
    """After its rise, the rate follows a `cosine` to zero, or stays `flat` and then falls in a
    straight line. Only a run with a flat rate can be [made
    longer](long-runs.md#making-a-run-longer)."""
    lr_warmup_share: Annotated[float, Tuned(0.01)] = Field(default=0.04, ge=0, lt=1)
    """Share of the steps over which the rate rises to its peak."""
    lr_warmup_steps: int | None = Field(default=None, ge=0, lt=2**63)
    """The same as a number of steps. It takes the place of `lr_warmup_share`."""
    lr_decay_share: Annotated[float, Tuned(0.5)] = Field(default=0.2, ge=0, le=1)
    """Share of the steps, at the end, over which a `flat` rate falls to zero."""
    scale_features: Annotated[bool, Tuned(True)] = False
    """Divide each channel of the tapped states by its usual size. The export has that folded into
    its weights."""
    scale_logits: Annotated[bool, Tuned(True)] = False
    """A new drafter's last norm starts at a size that suits the target's head, so that its first
    logits are small."""
    weight_decay: Annotated[Weight, Tuned()] = 0.0
    """Decoupled weight decay, on the layers' matrices."""
    max_grad_norm: PositiveFloat = 1.0
    """The gradient is clipped to this norm."""
    log_every_steps: Annotated[PositiveInt, Resume.FREE] = 10
    """Training metrics are logged this often, as averages over the steps in between."""
    eval_every_steps: Annotated[PositiveInt, Resume.FREE] = 500
    """Steps between evaluations on held-out data. The last step and scheduled checkpoints are
    evaluated too."""


class ResolvedTrain(TrainConfig):
    """The ``train`` section with its defaults filled in."""

    max_steps: int
    """The steps that the run takes."""
    epochs: float
    """The passes over the data that those steps make."""
    rows_per_step: int
    lr_warmup_steps: int


class TopologyConfig(Section):
    """How the launched ranks are split. One rank alone runs both roles."""

    target_ranks: PositiveInt | None = None
    """Ranks that run the target. Default: those that `drafter_ranks` leaves, or five in eight."""
    drafter_ranks: PositiveInt | None = None
    """Ranks that train the drafter. Default: those that `target_ranks` leaves, or three in
    eight."""
    target_stages: SmallSize = 1
    """Ranks among which one copy of the target's layers is divided. Raise it if the target
    overflows a GPU."""
    colocate: bool = False
    """Every rank holds the whole target and a drafter, so no hidden states travel.
    `target_ranks`, `drafter_ranks` and `target_stages` must keep their defaults."""
    rows_ahead: SmallSize = 3
    """Rows whose hidden states a rank may hold at once. More evens out uneven speeds, and takes
    more memory."""
    share_gpu: bool = False
    """Put all of a host's ranks on its first GPU, to try a split on one card. Slow."""

    @model_validator(mode="after")
    def _colocated_ranks_are_not_split(self) -> Self:
        unset = {"target_ranks": None, "drafter_ranks": None, "target_stages": 1}
        given = {key: value for key, value in unset.items() if getattr(self, key) != value}
        if self.colocate and given:
            remedy = " ".join(f"topology.{key}={value or 'null'}" for key, value in given.items())
            raise ValueError(
                f"colocate gives every rank both roles, so there is no split to set. Pass {remedy}"
            )
        return self


class CompileConfig(Section):
    """`torch.compile` settings."""

    backend: Backend = "inductor"
    """How the models are compiled; `none` runs them eagerly. On a GPU, only `inductor` has the fast
    attention kernel. On a CPU it needs a C++ compiler."""
    cache_dir: Folder | None = None
    """Where compiled code is kept. Default: `compile_cache` in `output_dir`, which every host
    sees."""


class WarmupConfig(Section):
    """Compilation before training, rank by rank."""

    order: WarmupOrder = "ranks"
    """The order in which ranks compile: `ranks` (one by one), `leaders` (each role's first rank on
    each host, then the rest together), or a list of turns that names every rank once, such as
    `[[0], [1], [2, 3]]`."""
    timeout_s: PositiveFloat = 900
    """Seconds that one turn of compiling may take."""


class CheckpointConfig(Section):
    """Saving and resuming. Running the same command again resumes."""

    every_steps: PositiveInt = 500
    """Steps between checkpoints. The last step is always saved."""
    every_minutes: PositiveFloat | None = 10
    """A checkpoint is also written once this long has passed since the last; null for never."""
    keep: PositiveInt = 2
    """How many of the newest are kept, beside the one with the best held-out accepted length."""


class FailureConfig(Section):
    """How long the job waits for a rank before it ends with an error that names it."""

    timeout_s: PositiveFloat = 600
    """Seconds that a rank may spend on one row, step or checkpoint."""
    startup_timeout_s: PositiveFloat = 7200
    """Seconds that a rank may spend on one part of start-up, such as loading the target or
    preparing data."""
    join_timeout_s: Seconds = 600
    """Seconds to wait for all ranks to be launched."""
    connect_timeout_s: PositiveFloat = 180
    """Seconds that one link, or the ranks of one role, may take to connect or to be timed."""
    silence_timeout_s: Seconds = 45
    """Seconds that a rank may send no heartbeat, as when it is paused or its host is cut off."""
    max_skipped_steps: PositiveInt = 3
    """This many steps in a row with a gradient that is not finite stop the run."""


class ProofConfig(Section):
    """The job's last phase: decoding held-out prompts with and without the drafter, at the served
    sampling, to choose the serving command."""

    max_prompts: int | None = Field(default=None, ge=0, le=2**20)
    """Most held-out prompts to decode; 0 leaves the phase out. Fewer are decoded if they average
    over 4,096 tokens. Default: 200."""
    batch_sizes: list[Annotated[int, Field(gt=0, le=4096)]] | None = Field(
        default=None, min_length=1, max_length=16
    )
    """Numbers of requests at a time to measure, and for which the serving command and `plan` choose
    a draft length. Default: `[1, 8, 32, 128]` on a GPU, `[1]` on a CPU."""


class MlflowConfig(Section):
    """Where metrics go. [Tracking](tracking.md) has MLflow's environment variables, and other
    trackers."""

    tracking_uri: str | None = Field(default=None, repr=False)
    """The MLflow server or database. Default: `MLFLOW_TRACKING_URI`, else `mlflow.db` in the
    working folder."""
    experiment: str = Field(default="ds_dflash", min_length=1)
    """The MLflow experiment that the run is filed under. It is made if it does not exist. If this
    key is left out, `MLFLOW_EXPERIMENT_NAME` and `MLFLOW_EXPERIMENT_ID` come before its default."""
    run_name: RunName | None = None
    """The run's name, in W&B too. Default: that of `output_dir`."""
    tags: Tags = Field(default_factory=dict)
    """The run's tags, such as `{team: search}`. Numbers and booleans become text."""


class RunConfig(Section):
    """Everything about one run."""

    output_dir: Annotated[FolderOrUrl, Resume.FREE] = Path("runs/drafter")
    """Where checkpoints, logs and the drafter go: a folder, which all hosts must share, or a
    [URL](object-stores.md) such as `s3://bucket/run`."""
    seed: Annotated[Seed, DECIDES_RESPONSES] = 0
    """Decides the drafter's initial weights, the order of rows, the anchors, and `generate`'s
    sampling."""
    deepspeed: Annotated[Folder | dict[str, Any] | None, Resume.FREE] = None
    """A DeepSpeed JSON file, relative to the run config, or the same inline. Default: ZeRO stage
    1."""
    recipe: Literal["paper", "tuned"] = "tuned"
    """Fills in the keys that are left out: `tuned` with [values that suit the
    data](recipes.md#the-tuned-recipe), `paper` with the DFlash paper's. If it is left out, a run
    that has checkpoints keeps the recipe it began with."""
    target: TargetConfig
    data: DataConfig
    drafter: DrafterConfig = DrafterConfig()
    loss: LossConfig = LossConfig()
    train: TrainConfig = TrainConfig()
    topology: Annotated[TopologyConfig, Resume.FREE] = TopologyConfig()
    compile: Annotated[CompileConfig, Resume.FREE] = CompileConfig()
    warmup: Annotated[WarmupConfig, Resume.FREE] = WarmupConfig()
    checkpoint: Annotated[CheckpointConfig, Resume.FREE] = CheckpointConfig()
    failure: Annotated[FailureConfig, Resume.FREE] = FailureConfig()
    mlflow: Annotated[MlflowConfig, Resume.FREE] = MlflowConfig()
    generate: Annotated[GenerateConfig, Resume.FREE] = GenerateConfig()
    proof: Annotated[ProofConfig, Resume.FREE] = ProofConfig()

    @property
    def folder(self) -> RunFolder:
        return run_folder(self.output_dir)

    @property
    def input_urls(self) -> list[tuple[str, str]]:
        """Each input that is given as a URL, with its key."""
        inputs = [
            ("target.model", self.target.model),
            ("drafter.init_from", self.drafter.init_from),
            ("generate.drafter", self.generate.drafter if self.unanswered else None),
            ("data.prompts", self.data.prompts),
            ("data.eval", self.data.eval),
            *(("data.train", source.path) for source in self.data.sources),
        ]
        return [(key, name) for key, name in inputs if name and is_url(name)]

    @property
    def prompt_files(self) -> dict[str, tuple[str, Path]]:
        """Each source that the target is to answer, and the file for its responses, by config
        key. The source of ``data.synthetic_prompts`` exists only once the target has written it."""
        data = self.data
        folder = self.folder
        files = {}
        if data.prompts:
            files["data.prompts"] = (data.prompts, folder.responses)
        if data.synthetic_prompts:
            files[SYNTHETIC_PROMPTS] = (str(folder.prompts), folder.synthetic_responses)
        if data.eval and files and (data.prompts or not data.train):
            files["data.eval"] = (data.eval, folder.eval_responses)
        return files

    @property
    def has_unwritten_prompts(self) -> bool:
        """Whether ``data.synthetic_prompts`` asks for a file that does not exist yet."""
        return bool(self.data.synthetic_prompts) and not self.folder.prompts.exists()

    @property
    def unanswered(self) -> list[str]:
        """The config keys whose prompts have no file of responses yet."""
        return [key for key, (_, responses) in self.prompt_files.items() if not responses.exists()]

    @property
    def proof_prompts(self) -> int:
        """``proof.max_prompts``, or its default."""
        return 200 if self.proof.max_prompts is None else self.proof.max_prompts

    @property
    def compile_cache(self) -> Path:
        return self.compile.cache_dir or self.folder.compile_cache

    @property
    def target_precision(self) -> Precision:
        """``target.precision``, or its default."""
        return self.target.precision or ("fp32" if self.train.precision == "fp32" else "bf16")

    @property
    def wants_fp8_cache(self) -> bool:
        """Whether responses are written with an FP8 KV cache, on a device that has FP8."""
        asked = self.generate.fp8_cache
        return asked == "always" or (asked and self.target_precision == "fp8")

    def without_fp8_cache(self) -> Self:
        """The config as the proof decodes with it."""
        generate = self.generate.model_copy(update={"fp8_cache": False})
        return self.model_copy(update={"generate": generate})

    def for_device(self, has_fp8: bool) -> Self:
        """The config as a device with FP8 units, or one without, writes responses with it."""
        return self if has_fp8 else self.without_fp8_cache()
