"""A task's place in its job, from the variables that Slurm's ``srun`` sets."""

import os
import re

_FIRST_PORT = 20000
_PORTS = 10000
"""They end below the ephemeral ports, which any connection may take."""


def started_by_srun() -> bool:
    """Whether this process is one of several tasks that are meant to work together."""
    env = os.environ
    tasks = env.get("SLURM_STEP_NUM_TASKS", "1")
    # mpirun starts its daemons through srun, and its ranks inherit their variables.
    is_mpi = "OMPI_COMM_WORLD_SIZE" in env or env.get("PMI_SIZE", tasks) != tasks
    # In a shell from `srun --pty`, the other tasks do not run the user's commands.
    is_interactive = "SLURM_PTY_PORT" in env
    return int(tasks) > 1 and not is_mpi and not is_interactive


def tasks_by_node(text: str) -> list[int]:
    """Expand Slurm's short form: ``4(x2),1`` is [4, 4, 1]."""
    groups = re.findall(r"(\d+)(?:\(x(\d+)\))?", text)
    return [int(tasks) for tasks, nodes in groups for _ in range(int(nodes or 1))]


def first_host(hosts: str) -> str:
    """The first name in Slurm's short form: that of ``gpu[07-09,12],big`` is ``gpu07``.

    ``scontrol`` could tell, but a container seldom has it.
    """
    firsts = re.sub(r"\[(\d+)[^\]]*\]", r"\1", hosts)
    return firsts.partition(",")[0]


def step_port() -> int:
    """A port on which all tasks of a step agree, and that differs between neighbouring steps."""
    number = int(os.environ["SLURM_JOB_ID"]) * 37 + int(os.environ["SLURM_STEP_ID"])
    return _FIRST_PORT + number % _PORTS
