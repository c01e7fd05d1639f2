"""Pre-empt one run in each of its phases, as a container runtime does, and compare it with an undisturbed run.

    python -m tests.stress.preemption

`ds-dflash train` is the first process of a PID namespace, which takes root. It has two ranks on CPUs.
"""

import os
import re
import sys
import tempfile
import time
from pathlib import Path
from typing import Any, NamedTuple
from unittest import mock

import yaml

_LIMIT_S = 25
_SLOW_PHASE = "DS_DFLASH_SLOW_PHASE"


class Moment(NamedTuple):
    """A rank's ``nth`` report of an ``activity`` in a ``phase``. From then on each report takes ``seconds``.

    Tiny models pass through a phase in no time, so a job that waited for its end would not show otherwise.
    """

    phase: str
    activity: str
    nth: int = 1
    seconds: float = 600


MOMENTS = {
    "prompts": Moment("prompts", "writing prompts", 3),
    "responses": Moment("responses", "writing responses", 3),
    "first drafter": Moment("first drafter", "training step 2", seconds=2),
    "preparing": Moment("preparing", "preparing the data"),
    "warm-up": Moment("warm-up", "taking its warm-up turn"),
    "training": Moment("training", "training step 3", seconds=2),
    "evaluation": Moment("training", "running the target on held-out row", seconds=2),
    "export": Moment("export", "exporting the drafter"),
    "proof": Moment("proof", ".", 3),
}


def slow_down() -> None:
    """Runs first in each rank, from ``sitecustomize``."""
    from ds_dflash.distributed.rank_state import RankState
    from ds_dflash.run.phase_timer import PhaseTimer

    mark = Path(os.environ[_SLOW_PHASE])
    moment = MOMENTS[mark.name]
    phases = ["start-up"]
    reports = []
    enter = PhaseTimer.enter
    working = RankState.working

    def note_phase(timer: PhaseTimer, phase: str) -> None:
        phases.append(phase)
        enter(timer, phase)

    def work_slowly(state: RankState, activity: str, *timeout: Any) -> None:
        working(state, activity, *timeout)
        if phases[-1] == moment.phase and re.match(moment.activity, activity):
            reports.append(activity)
            if len(reports) >= moment.nth:
                mark.touch()
                time.sleep(moment.seconds)

    mock.patch.object(PhaseTimer, "enter", note_phase).start()
    mock.patch.object(RankState, "working", work_slowly).start()


def write_run(folder: Path) -> Path:
    """A run with every phase. A step has 16 rows, so a slowed one takes over the limit."""
    from tests.generation.writer import save_babbler

    data = {"synthetic_prompts": 160, "row_tokens": 128, "anchors_per_row": 16, "eval_share": 0.3}
    config = {
        "recipe": "paper",
        "target": {"model": str(save_babbler(folder / "target"))},
        "data": data,
        "generate": {"max_new_tokens": 12, "batch_size": 8, "temperature": 1, "first_prompts": 64},
        "drafter": {"num_layers": 1, "block_size": 4, "target_layer_ids": [0]},
        "train": {"max_steps": 6, "rows_per_step": 16, "precision": "fp32", "eval_every_steps": 4},
        "proof": {"max_prompts": 4, "batch_sizes": [1]},
        "compile": {"backend": "none"},
        "mlflow": {"tracking_uri": f"sqlite:///{folder}/mlflow.db"},
    }
    (folder / "run.yaml").write_text(yaml.safe_dump(config))
    return folder / "run.yaml"


def preempt(config: Path, out: Path, name: str) -> bool:
    """Launch, send SIGTERM at that moment, print what followed, and say whether it was right."""
    from tests.launches import CONTAINER, Launched

    mark = out.with_name(name)
    environment = {}
    if name in MOMENTS:
        environment = {_SLOW_PHASE: str(mark), "PYTHONPATH": os.pathsep.join([str(out.parent), *sys.path])}
    overrides = [f"data.cache_dir={out}-cache"]
    if name == "compiling":
        overrides.append("compile.backend=inductor")
    with mock.patch.dict(os.environ, environment):
        job = Launched(config, out, [2], overrides, launcher="ds-dflash", prefix=CONTAINER)
    with job:
        if name == "launcher":
            job.until(lambda: len(job.command().children(recursive=True)) > 1)
        elif name == "import":
            job.until_printed("importing torch", 0.1)
        elif name == "compiling":
            job.until_printed("warming up rank 0", 0.1)
            time.sleep(10)
        else:
            job.until(mark.exists, 0.1)
        (first_process,) = job.command().children()
        first_process.terminate()
        began = time.monotonic()
        (status,) = job.wait(10 * _LIMIT_S)
        seconds = time.monotonic() - began
    print(f"{name:<14} status {status} after {seconds:4.1f} s: {job.output().splitlines()[-1]}", flush=True)
    return status == 143 and seconds < _LIMIT_S and "Traceback" not in job.output()


def main() -> int:
    from tests.jobs import distance, final_weights
    from tests.launches import CONTAINER, Launched

    with tempfile.TemporaryDirectory() as name:
        folder = Path(name)
        config = write_run(folder)
        (folder / "sitecustomize.py").write_text(
            "import os\nif 'RANK' in os.environ:\n    from tests.stress.preemption import slow_down\n    slow_down()\n"
        )
        names = ["launcher", "import", *MOMENTS]
        names.insert(names.index("training"), "compiling")
        results = [preempt(config, folder / "preempted", name) for name in names]
        for out in (folder / "preempted", folder / "whole"):
            overrides = [f"data.cache_dir={out}-cache"]
            with Launched(config, out, [2], overrides, launcher="ds-dflash", prefix=CONTAINER) as job:
                assert job.wait() == [0], job.output()
        difference = distance(final_weights(folder / "preempted"), final_weights(folder / "whole"))
    print(f"The weights differ from the undisturbed run's by {difference}.")
    return 0 if all(results) and difference == 0 else 1


if __name__ == "__main__":
    sys.exit(main())
