"""Where a run's files are. No other module knows a name inside ``output_dir``."""

import time
from dataclasses import dataclass
from pathlib import Path


@dataclass(frozen=True)
class RunFolder:
    root: Path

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
    def responses(self) -> Path:
        """The target's answers to ``data.prompts``."""
        return self.root / "responses.jsonl"

    @property
    def eval_responses(self) -> Path:
        """The target's answers to ``data.eval``."""
        return self.root / "eval_responses.jsonl"

    @property
    def checkpoints(self) -> Path:
        """The folder that holds a ``step-N`` for each checkpoint."""
        return self.root / "checkpoints"

    @property
    def compile_cache(self) -> Path:
        """The default of ``compile.cache_dir``."""
        return self.root / "compile_cache"

    # Records

    @property
    def config(self) -> Path:
        """The resolved config of the last launch."""
        return self.root / "config.yaml"

    @property
    def metrics(self) -> Path:
        """All that the launches have reported. MLflow and the other trackers are fed from it."""
        return self.root / "metrics.jsonl"

    @property
    def mlflow_state(self) -> Path:
        """Which MLflow run is this folder's, and how much of the metrics it has."""
        return self.root / "mlflow.json"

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
        """A new folder for the records of a run that left no checkpoint and is now replaced."""
        folder = self.root / f"earlier-run-{time.time_ns() // 1_000_000}"
        folder.mkdir()
        return folder

    # Keeping jobs apart

    @property
    def lock_file(self) -> Path:
        return self.root / "lock"

    def job_mark(self, job_id: str) -> Path:
        """Exists for a moment, so that each host can show that it sees this very folder."""
        return self.root / f"job-{job_id}"
