"""Starting a job on CPUs with the real ``deepspeed`` command, and watching it from outside."""

import contextlib
import os
import subprocess
import sys
import time
import uuid
from collections.abc import Callable, Sequence
from pathlib import Path
from types import TracebackType
from typing import Self

import psutil

from benchmarks.hosts import ADDRESSES, Hosts
from ds_dflash.run.through_launcher import free_port

_SCRIPT = Path(__file__).parent.parent / "launch" / "train.py"
_CPU_ONLY = {"DS_ACCELERATOR": "cpu", "OMP_NUM_THREADS": "1", "MLFLOW_DISABLE_TELEMETRY": "true"}
_MARK = "DS_DFLASH_LAUNCH"


class Launched:
    """One launch, with ``slots`` ranks on each host. Leaving the ``with`` block kills what is left of it."""

    def __init__(
        self,
        config: Path,
        folder: Path,
        slots: Sequence[int],
        overrides: Sequence[str] = (),
        hosts: Hosts | None = None,
    ) -> None:
        self.folder, self._mark = folder, uuid.uuid4().hex
        command = [
            sys.executable,
            "-m",
            "deepspeed.launcher.runner",
            "--master_port",
            str(free_port()),
        ]
        commands = [[*command, "--num_gpus", str(slots[0])]]
        if hosts is not None:
            hostfile = folder.with_name(f"{self._mark}.hostfile")
            hostfile.write_text(
                "".join(f"{ADDRESSES[node]} slots={count}\n" for node, count in enumerate(slots))
            )
            command += ["--hostfile", str(hostfile), "--no_ssh", "--master_addr", ADDRESSES[0]]
            commands = [
                [*hosts.prefix(node), *command, "--node_rank", str(node)]
                for node in range(len(slots))
            ]
        script = [str(_SCRIPT), "--config", str(config), f"output_dir={folder}", *overrides]
        environment = os.environ | _CPU_ONLY | {_MARK: self._mark}
        self._outputs = [
            folder.with_name(f"{self._mark}-{node}.txt") for node in range(len(commands))
        ]
        self._launchers = []
        for words, path in zip(commands, self._outputs, strict=True):
            with path.open("w") as file:
                self._launchers.append(
                    subprocess.Popen(
                        [*words, *script],
                        stdout=file,
                        stderr=file,
                        env=environment,
                        cwd=folder.parent,
                    )
                )

    def __enter__(self) -> Self:
        return self

    def __exit__(self, kind: object, error: object, traceback: TracebackType | None) -> None:
        for process in self.processes():
            with contextlib.suppress(psutil.Error):
                process.kill()
        self.wait()

    def output(self, node: int = 0) -> str:
        """What a host's terminal has shown so far."""
        return self._outputs[node].read_text()

    def processes(self) -> list[psutil.Process]:
        """All living descendants. They are known by a variable that they inherit, so orphans count too."""
        found = psutil.process_iter(["environ"])
        return [
            process for process in found if (process.info["environ"] or {}).get(_MARK) == self._mark
        ]

    def ranks(self) -> dict[int, psutil.Process]:
        """The ranks' processes."""
        found = [process for process in self.processes() if str(_SCRIPT) in process.cmdline()[:3]]
        return {int(process.info["environ"]["RANK"]): process for process in found}

    def running(self) -> bool:
        """Whether any host's launcher is."""
        return any(launcher.poll() is None for launcher in self._launchers)

    def until(self, condition: Callable[[], object], period_s: float = 0.02) -> None:
        """Wait for something that must happen while the job runs."""
        while not condition():
            if not self.running():
                raise RuntimeError(f"The job ended too early:\n{self.output()}")
            time.sleep(period_s)

    def wait(self, timeout_s: float | None = None) -> list[int]:
        """Each host's exit status."""
        return [launcher.wait(timeout_s) for launcher in self._launchers]
