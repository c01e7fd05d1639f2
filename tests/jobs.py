"""Running whole jobs quickly: the ranks are forked from one process that has already imported everything."""

import json
import multiprocessing
import os
import shutil
import sys
import tempfile
import time
from dataclasses import dataclass
from multiprocessing import forkserver
from pathlib import Path
from unittest import mock

import torch
import yaml

from ds_dflash.run.through_launcher import free_port
from ds_dflash.run_folder import RunFolder
from ds_dflash.training.checkpoints.folder import Checkpoints
from ds_dflash.training.checkpoints.storage import Reader

REPOSITORY = Path(__file__).parent.parent
CPU_ONLY = {"DS_ACCELERATOR": "cpu", "CUDA_VISIBLE_DEVICES": "", "OMP_NUM_THREADS": "1"}


def write_config(path, target, chats, store):
    """A run of six quick steps in fp32, with the paper's plain recipe and no proof."""
    config = {
        "recipe": "paper",
        "proof": {"max_prompts": 0},
        "target": {"model": str(target)},
        "data": {"train": str(chats), "row_tokens": 128, "anchors_per_row": 16},
        "drafter": {"num_layers": 2, "block_size": 4, "target_layer_ids": [1, 2, 4]},
        "train": {"max_steps": 6, "rows_per_step": 6, "lr": 0.003, "precision": "fp32", "log_every_steps": 1},
        "compile": {"backend": "none"},
        "mlflow": {"tracking_uri": store},
    }
    path.write_text(yaml.safe_dump(config))
    return path


def start_ranks(ranks, function, *args, output, port=None):
    """Call ``function(*args)`` in processes with the launcher's environment, all printing to ``output``."""
    context = multiprocessing.get_context("forkserver")
    context.set_forkserver_preload(["tests.forked"])
    with mock.patch.dict(os.environ, CPU_ONLY | {"PYTHONPATH": os.pathsep.join([str(REPOSITORY), *sys.path])}):
        forkserver.ensure_running()
    shared = {"WORLD_SIZE": ranks, "LOCAL_SIZE": ranks, "MASTER_PORT": port or free_port(), **os.environ, **CPU_ONLY}
    processes = [
        context.Process(target=_enter, args=(shared | {"RANK": rank, "LOCAL_RANK": rank}, output, function, args))
        for rank in range(ranks)
    ]
    for process in processes:
        process.start()
    return processes


def join_ranks(processes, timeout=240):
    """The ranks' exit codes. Like the launcher, it terminates the rest once one has failed."""
    deadline = time.monotonic() + timeout
    try:
        while any(process.is_alive() for process in processes):
            assert time.monotonic() < deadline, "the job hangs"
            if any(process.exitcode for process in processes):
                for process in processes:
                    process.terminate()
            time.sleep(0.1)
    finally:
        for process in processes:
            process.kill()
    return [process.exitcode for process in processes]


def _enter(environment, output, function, args):
    os.environ.update({name: str(value) for name, value in environment.items()})
    tempfile.tempdir = None  # The fork server's is cached, and would override the environment's.
    os.chdir(output.parent)
    with output.open("a") as file:
        os.dup2(file.fileno(), 1)
        os.dup2(file.fileno(), 2)
    function(*args)


def run_deepspeed(words, folder, **environment):
    """Run the `deepspeed` command in a folder, and return its standard output and its standard error.

    The command is forked, which saves one import of torch. What it starts are new processes, as ever.
    """
    files = folder / "deepspeed-out.txt", folder / "deepspeed-err.txt"
    words = [f"--master_port={free_port()}", *map(str, words)]
    codes = join_ranks(start_ranks(1, _deepspeed, words, environment, files[0], output=files[1]), timeout=580)
    printed, errors = (file.read_text() for file in files)
    assert codes == [0], errors
    return printed, errors


def _deepspeed(words, environment, printed):
    from deepspeed.launcher.runner import main

    os.environ.update(environment)
    with printed.open("w") as file:
        os.dup2(file.fileno(), 1)
    main(words)


def _train(argv, hook):
    from ds_dflash.train import main

    if hook is not None:
        hook(int(os.environ["RANK"]))
    main(argv)


@dataclass
class Job:
    """A launch. ``hook(rank)``, a module-level function or a partial of one, runs first in each rank."""

    config: Path
    folder: Path
    ranks: int = 1
    overrides: tuple = ()
    hook: object = None
    port: int | None = None

    def start(self):
        self._output = self.folder.with_name(f"{self.folder.name}-{time.monotonic_ns()}.txt")
        argv = ["--config", str(self.config), f"output_dir={self.folder}", *self.overrides]
        self.processes = start_ranks(self.ranks, _train, argv, self.hook, output=self._output, port=self.port)
        return self

    def wait(self, succeeds=True):
        codes = join_ranks(self.processes)
        logs = "".join(log.read_text()[-3000:] for log in self.folder.glob("logs/*") if "Traceback" in log.read_text())
        assert all(code == 0 for code in codes) if succeeds else all(codes), f"{codes}\n{self.output}\n{logs}"
        return self

    def terminated(self):
        """Wait for a job that SIGTERM stops."""
        assert join_ranks(self.processes) == [143] * self.ranks, self.output
        return self

    @property
    def output(self):
        return self._output.read_text()

    def metric(self, key):
        """Its values by step."""
        return logged(self.folder, key)


def logged(folder, key):
    """A metric's values by step."""
    records = map(json.loads, (folder / "metrics.jsonl").read_text().splitlines())
    return {record["step"]: record["metrics"][key] for record in records if key in record.get("metrics", {})}


def rewind(source, folder, step):
    """A copy of a run's checkpoints as they were after that step."""
    shutil.copytree(Checkpoints(RunFolder(source)).path(step), Checkpoints(RunFolder(folder)).path(step))
    return folder


def final_weights(folder):
    """The fp32 masters of the newest checkpoint."""
    checkpoints = Checkpoints(RunFolder(folder))
    return Reader(checkpoints.path(checkpoints.steps()[-1])).weights()


def distance(weights, reference):
    """The largest relative difference between two drafters' tensors."""
    assert weights.keys() == reference.keys()
    errors = [(weights[name] - value).norm() / value.norm().clamp_min(1e-12) for name, value in reference.items()]
    return torch.stack(errors).max().item()
