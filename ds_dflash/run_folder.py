"""Where a run's files go. Every name directly inside ``output_dir`` is given here.

| Files                                     | Written by                     |
| drafter/, best/                           | exports/files.py               |
| proof.json                                | run/proof.py                   |
| proof_acceptance.png                      | run/finish.py                  |
| prompts.jsonl, prompts.jsonl.progress/    | generation/synthetic/store.py  |
| responses.jsonl, eval_responses.jsonl,    | generation/journal.py          |
|   synthetic_responses.jsonl,              |                                |
|   and a journal NAME.progress/ for each   |                                |
| first_drafter/                            | run/first_drafter.py           |
| checkpoints/step-N/                       | training/checkpoints/saver.py  |
| compile_cache/                            | torch, through compiler.py     |
| config.yaml                               | run/startup.py                 |
| metrics.jsonl                             | tracking/tracker.py            |
| mlflow.json                               | tracking/mlflow.py             |
| phase_seconds.json                        | run/phase_timer.py             |
| warmup.json                               | run/warmup.py                  |
| logs/rank-N.log, job-ID                   | run/launched.py                |
| tensorboard/, csv_monitor/                | tracking/writers.py            |
| earlier-run-TIME/                         | tracking/tracker.py            |
| lock                                      | this module                    |
"""

import errno
import fcntl
import re
import time
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from tempfile import TemporaryFile

import yaml
from filelock import FileLock, Timeout

from ds_dflash import migrations
from ds_dflash.disk import write_whole
from ds_dflash.errors import UserError, explained
from ds_dflash.redaction import HIDDEN, shown_config

PLOT_SOFTWARE = "ds_dflash"
"""The "Software" in the PNG metadata of the proof's plot, by which we know the file as ours."""
_CONFIG_HEADER = "# The resolved config, written by ds_dflash at every launch.\n"
_SOFT_LOCK = re.compile(rb"(\d+)\n(\S+)\n(\d+\n)?")
"""What filelock writes into a lock on a file system that has no flock: a process and its host."""


@dataclass(frozen=True)
class RunFolder:
    root: Path
    url: str | None = None
    """The ``output_dir``, if that is a URL. ``root`` is then this machine's copy of it."""

    @classmethod
    def of_checkpoint(cls, checkpoint: Path) -> "RunFolder":
        """The folder of the run that wrote a checkpoint, if that has not been moved."""
        return cls(checkpoint.absolute().parent.parent)

    def names(self) -> set[str]:
        """The fixed names directly inside the folder, apart from the journals."""
        members = vars(RunFolder).items()
        paths = [getattr(self, name) for name, member in members if isinstance(member, property)]
        paths += map(self.metric_files, ("tensorboard", "csv_monitor"))
        return {path.name for path in paths}

    def place_of(self, path: Path) -> str:
        """What the user calls the folder, or a path in it."""
        if self.url is None:
            return str(path)
        return "/".join([self.url, *path.relative_to(self.root).parts])

    def explain_copy(self, message: str) -> str:
        """Add to a message that names files of a local copy where they really are."""
        if self.url is None or str(self.root) not in message or self.url in message:
            return message
        return f"{message}\n({self.root} is a copy of {self.url}. Move or delete files there.)"

    @contextmanager
    def explaining_copy(self) -> Iterator[None]:
        """Do the same for a ``UserError`` in this block."""
        try:
            yield
        except UserError as error:
            error.args = (self.explain_copy(str(error)),)
            raise

    # Results

    @property
    def drafter(self) -> Path:
        """The export of the last step."""
        return self.root / "drafter"

    @property
    def best(self) -> Path:
        """The export of the step with the highest accepted length on held-out data."""
        return self.root / "best"

    @property
    def proof(self) -> Path:
        """What decoding with those exports measured."""
        return self.root / "proof.json"

    @property
    def proof_plot(self) -> Path:
        return self.root / "proof_acceptance.png"

    # What a run resumes from

    @property
    def prompts(self) -> Path:
        """The prompts that the target wrote for ``data.synthetic_prompts``."""
        return self.root / "prompts.jsonl"

    @property
    def synthetic_responses(self) -> Path:
        """The target's answers to its own prompts."""
        return self.root / "synthetic_responses.jsonl"

    @property
    def responses(self) -> Path:
        """The target's answers to ``data.prompts``."""
        return self.root / "responses.jsonl"

    @property
    def eval_responses(self) -> Path:
        """The target's answers to ``data.eval``."""
        return self.root / "eval_responses.jsonl"

    @property
    def first_drafter(self) -> Path:
        """The folder of the short run whose drafter speeds up the writing of the responses."""
        return self.root / "first_drafter"

    @property
    def checkpoints(self) -> Path:
        """The folder that holds a ``step-N`` for each checkpoint."""
        return self.root / "checkpoints"

    @property
    def compile_cache(self) -> Path:
        """The default of ``compile.cache_dir``."""
        return self.root / "compile_cache"

    # What launches report

    @property
    def config(self) -> Path:
        """The resolved config of the last launch."""
        return self.root / "config.yaml"

    def write_config(self, text: str) -> None:
        # It is private, since it keeps any password in the MLflow URI for `ds-dflash sync`.
        write_whole(self.config, _CONFIG_HEADER + text, mode=0o600)

    def hide_secrets_in_config(self) -> None:
        """Rewrite ``config.yaml`` in a copy that leaves this machine."""
        tree = yaml.safe_load(shown_config(self.config.read_text("utf-8")))
        # A masked URI cannot connect. Without one, `sync` asks for it or takes the environment's.
        if HIDDEN in (tree["mlflow"].get("tracking_uri") or ""):
            tree["mlflow"]["tracking_uri"] = None
        self.write_config(yaml.safe_dump(tree, sort_keys=False, allow_unicode=True))

    @property
    def metrics(self) -> Path:
        """All that the launches have reported. MLflow and the other trackers are fed from it."""
        return self.root / "metrics.jsonl"

    @property
    def mlflow_state(self) -> Path:
        """Which MLflow run is this folder's, and how much of the metrics it has."""
        return self.root / "mlflow.json"

    def metric_files(self, section: str) -> Path:
        """The default folder of the DeepSpeed config's ``tensorboard`` or ``csv_monitor``."""
        return self.root / section

    @property
    def phase_seconds(self) -> Path:
        return self.root / "phase_seconds.json"

    @property
    def warmup(self) -> Path:
        """Each rank's time and graphs in the compile warm-up."""
        return self.root / "warmup.json"

    @property
    def logs(self) -> Path:
        return self.root / "logs"

    def rank_log(self, rank: int) -> Path:
        return self.logs / f"rank-{rank}.log"

    def new_earlier_run(self) -> Path:
        """A new folder for the reports of a run that left no checkpoint and is now replaced."""
        folder = self.root / f"earlier-run-{time.time_ns() // 1_000_000}"
        folder.mkdir()
        return folder

    # Keeping other jobs out, and the user's own files safe

    @property
    def lock_file(self) -> Path:
        return self.root / "lock"

    def job_mark(self, job_id: str) -> Path:
        """A file that exists for a moment, so that each host can show that it sees this folder."""
        return self.root / f"job-{job_id}"

    @contextmanager
    def lock(self) -> Iterator[None]:
        """Make the folder, and keep other jobs out of it. The lock ends with the process."""
        self.check_own_files()
        with explained(f"output_dir: cannot write to {self.root}", OSError):
            self.root.mkdir(parents=True, exist_ok=True)
            try:
                held = FileLock(self.lock_file).acquire(blocking=False)
            except Timeout:
                raise UserError(f"output_dir: {self._why_locked()}") from None
        with held:
            # Without flock, the journals' locks outlast a killed job too.
            if not _has_flock(self.root):
                for stale in self.root.glob("*.progress/lock"):
                    stale.unlink()
            yield

    def _why_locked(self) -> str:
        place = self.place_of(self.root)
        if _has_flock(self.root):
            return f"another job is running in {place}. Stop it, or choose another."
        mark = _SOFT_LOCK.match(self.lock_file.read_bytes())
        holder = (
            f"process {int(mark[1])} on {mark[2].decode(errors='replace')}" if mark else "a job"
        )
        return (
            f"{holder} has locked {place}. This file system has no flock, so a lock outlasts a job "
            f"that is killed on another host. If that job has ended, delete {self.lock_file}."
        )

    def check_own_files(self) -> None:
        """Raise ``UserError`` if a run would overwrite a file that no run has written."""
        with explained(f"output_dir: cannot read {self.root}", OSError):
            nearest = next(path for path in (self.root, *self.root.parents) if path.exists())
            if not nearest.is_dir():
                raise UserError(f"output_dir: {nearest} is a file. Choose another folder.")
            foreign = [
                path
                for path, signature in self._signatures().items()
                if path.exists() and not _is_ours(path, signature)
            ]
            if not self.lock_file.exists() and not self.config.exists():
                foreign += self.logs.glob("rank-*.log")
        if foreign:
            raise UserError(
                f"output_dir: the run would overwrite your {foreign[0]}. "
                "Move it, or choose another folder."
            )

    def _signatures(self) -> dict[Path, bytes]:
        """The first bytes of each file that a run replaces or appends to.

        A mark on the whole folder would not protect a file that the user puts there later.
        """
        return {
            self.config: _CONFIG_HEADER.encode(),
            self.metrics: b'{"launch": {"job"',
            self.mlflow_state: b'{"uri": ',
            self.warmup: b'[\n {\n  "rank": ',
            self.phase_seconds: b'{"seconds": ',
            self.proof: b'{\n "measured": ',
            self.proof_plot: b"\x89PNG",
            # A run's lock file is empty, or a soft lock. Any other text in it is the user's.
            self.lock_file: b"\0",
        }


def _has_flock(folder: Path) -> bool:
    try:
        with TemporaryFile(dir=folder) as file:
            fcntl.flock(file, fcntl.LOCK_EX)
    except OSError as error:
        return error.errno != errno.ENOSYS
    return True


def _is_ours(path: Path, signature: bytes) -> bool:
    if not path.is_file():
        return False
    with path.open("rb") as file:
        start = file.read(400)
    # A kill leaves an empty file, and a power cut may leave zeros.
    if start[:1] in (b"", b"\0"):
        return True
    if path.name == "lock" and _SOFT_LOCK.fullmatch(start):
        return True
    if path.suffix == ".png" and PLOT_SOFTWARE.encode() not in start:
        return False
    return start.startswith(signature) or migrations.is_earlier_run_file(path.name, start)
