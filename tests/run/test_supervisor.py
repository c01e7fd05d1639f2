"""`ds-dflash train`: its flags, its exit status, and its work as a container's first process."""

import os
import signal
import subprocess
import sys

import psutil
import pytest
import yaml

from ds_dflash import cli
from ds_dflash.distributed.verdict import Outcome
from ds_dflash.run import supervisor
from ds_dflash.run.supervisor import exit_status, find_nodes
from ds_dflash.run.through_launcher import Nodes
from ds_dflash.run_folder import RunFolder
from ds_dflash.training.checkpoints.folder import Checkpoints
from ds_dflash.training.checkpoints.storage import verify
from tests.distributed.test_launch import SRUN
from tests.faults import until
from tests.jobs import REPOSITORY
from tests.launches import CONTAINER, Launched, has_containers

# The supervisor, over shell scripts in place of the launcher and its rank.
SUPERVISE = """
import sys
from ds_dflash.run import supervisor
supervisor.launcher_command = lambda *_: ["sh", "-c", sys.argv[1], "launcher", sys.argv[2]]
sys.exit(supervisor.supervise([], 1, None))
"""
LAUNCHER = 'sh -c "$1" --local_rank=0; true'
RANK = 'trap "touch asked" TERM INT USR1; touch ready; until [ -e release ]; do sleep 0.05; done; touch saved'


@pytest.fixture
def container():
    if not has_containers():
        pytest.skip("a PID namespace needs root")
    return CONTAINER


@pytest.fixture
def supervised(tmp_path):
    started = []

    def start(launcher=LAUNCHER, prefix=()):
        command = [*prefix, sys.executable, "-c", SUPERVISE, launcher, RANK]
        started.append(subprocess.Popen(command, cwd=tmp_path, env=os.environ | {"PYTHONPATH": str(REPOSITORY)}))
        until((tmp_path / "ready").exists)
        return started[-1]

    yield start
    (tmp_path / "release").touch()
    for process in started:
        process.kill()
        process.wait()


def test_sigterm_to_a_containers_first_process_saves_and_gives_143(run_config, tmp_path, container):
    folder = tmp_path / "out"
    with Launched(run_config, folder, [1], ["train.max_steps=100000"], launcher="ds-dflash", prefix=container) as job:
        job.until_printed("step 2/", 0.1)
        (first,) = job.command().children()
        first.terminate()
        assert job.wait() == [143], job.output()
    checkpoints = Checkpoints(RunFolder(folder))
    (step,) = checkpoints.steps()
    assert verify(checkpoints.path(step)).step >= 2
    assert f"Stopped after step {step} of" in job.output()
    assert "Traceback" not in job.output()


@pytest.mark.parametrize(
    ("number", "status"), [(signal.SIGTERM, 143), (signal.SIGHUP, 143), (signal.SIGINT, 130), (signal.SIGUSR1, 0)]
)
def test_a_signal_reaches_the_rank_and_the_command_waits_for_it(supervised, tmp_path, number, status):
    command = supervised(prefix=("env", "--default-signal"))
    command.send_signal(number)
    until((tmp_path / "asked").exists)
    assert command.poll() is None
    (tmp_path / "release").touch()
    assert command.wait() == status
    assert (tmp_path / "saved").exists()


def test_a_rank_that_starts_while_the_ranks_are_listed_is_not_killed(tmp_path, monkeypatch):
    launcher = subprocess.Popen(["sh", "-c", LAUNCHER, "launcher", RANK], cwd=tmp_path, start_new_session=True)
    received = []
    children = psutil.Process.children

    def outdated_at_first(process):
        if not received:
            until((tmp_path / "ready").exists)
            received.append(signal.SIGTERM)
            return []
        if (tmp_path / "asked").exists():
            (tmp_path / "release").touch()
        return children(process)

    monkeypatch.setattr(psutil.Process, "children", outdated_at_first)
    supervisor._wait(launcher, received)
    assert (tmp_path / "saved").exists()


def test_a_second_ctrl_c_does_not_wait(supervised, tmp_path):
    command = supervised()
    command.send_signal(signal.SIGINT)
    until((tmp_path / "asked").exists)
    command.send_signal(signal.SIGINT)
    assert command.wait() == 130
    assert not (tmp_path / "saved").exists()


def test_a_signal_before_there_are_ranks_ends_the_launcher(supervised):
    command = supervised("touch ready; sleep 600")
    command.terminate()
    assert command.wait(60) == 143


def test_a_containers_first_process_reaps_orphans(supervised, container):
    command = supervised(f"(sleep 600 &); {LAUNCHER}", container)
    (first,) = psutil.Process(command.pid).children()
    until(lambda: "sleep" in [child.name() for child in first.children()])
    (orphan,) = [child for child in first.children() if child.name() == "sleep"]
    orphan.kill()
    until(lambda: not psutil.pid_exists(orphan.pid))
    assert command.poll() is None


@pytest.mark.parametrize(
    ("outcome", "received", "launcher", "status"),
    [
        (Outcome("finished"), [signal.SIGTERM], 0, 0),
        (Outcome("failed"), [signal.SIGTERM], 143, 1),
        (Outcome("failed"), [], 2, 2),
        (Outcome("stopped", terminated=True), [], 1, 143),
        (Outcome("stopped"), [], 0, 0),
        (None, [], 256 - signal.SIGKILL, 137),
        (None, [], -signal.SIGKILL, 137),
        (None, [], 143, 143),
        (None, [], 1, 1),
    ],
)
def test_the_status_is_the_jobs_and_not_the_launchers(outcome, received, launcher, status):
    assert exit_status(outcome, received, launcher) == status


def test_slurm_gives_the_hosts(monkeypatch):
    one_task_each = {"SLURM_STEP_NUM_TASKS": "3", "SLURM_STEP_TASKS_PER_NODE": "1(x3)", "SLURM_PROCID": "2"}
    monkeypatch.setattr("os.environ", SRUN | one_task_each)
    assert find_nodes(None, None, None, None) == Nodes(20259, 3, 2, "gpu08")


@pytest.mark.parametrize(
    ("flags", "environment", "message"),
    [
        (["--nodes=2"], {}, "need all of --nodes, --node-rank and --master-addr"),
        (["--nodes=2", "--node-rank=2", "--master-addr=127.0.0.1"], {}, "must be below --nodes"),
        (["--nodes=2", "--node-rank=1", "--master-addr=127.0.0.1", "--ranks=3"], {}, "a multiple of --nodes"),
        (["--ranks=0"], {}, "from 1 to"),
        (["--master-port=70000"], {}, "from 1 to 65535"),
        (["train.no_such_key=1"], {}, "no_such_key"),
        ([], SRUN, "--ntasks-per-node=1"),
        ([], {"LOCAL_RANK": "0"}, "starts the ranks itself"),
    ],
)
def test_a_mistake_is_named_before_anything_starts(run_config, monkeypatch, capsys, flags, environment, message):
    for name, value in environment.items():
        monkeypatch.setenv(name, value)
    assert cli.main(["train", "--config", str(run_config), *flags]) == 2
    assert message in capsys.readouterr().err


@pytest.mark.parametrize(("name", "nodes"), [("one-node", 1), ("several-nodes", 2)])
def test_each_pod_of_the_kubernetes_examples_starts_its_share(run_config, monkeypatch, name, nodes):
    *_, job = yaml.safe_load_all((REPOSITORY / f"launch/kubernetes/{name}.yaml").read_text())
    assert job["spec"].get("completions", 1) == nodes
    (pod,) = job["spec"]["template"]["spec"]["containers"]
    started = []
    monkeypatch.setattr(supervisor, "supervise", lambda arguments, ranks, nodes: started.append(nodes))
    for index in range(nodes):
        words = [word.replace("$(NODE_RANK)", str(index)) for word in pod["args"]]
        assert cli.main([word.replace("/config/run.yaml", str(run_config)) for word in words]) == 0
    assert [(each.index, each.count) for each in started] == [(index, nodes) for index in range(nodes)]


@pytest.mark.parametrize(
    ("init", "loses_sigterm"), [(None, True), ("tini", True), ("systemd", False)], ids=["first", "tini", "host"]
)
def test_a_rank_knows_when_deepspeed_would_lose_a_containers_sigterm(tmp_path, container, init, loses_sigterm):
    """Shells under the programs' names stand in for them."""
    check = "from ds_dflash.distributed.stop_requests import deepspeed_leads_container as f; print(f())"
    command = [sys.executable, "-c", check]
    for name in filter(None, ["deepspeed.launcher.launch", "deepspeed", init]):
        (tmp_path / name).symlink_to("/bin/sh")
        command = [tmp_path / name, "-c", '"$@"; true', "shell", *command]
    assert subprocess.check_output([*container, *command], cwd=REPOSITORY, text=True) == f"{loses_sigterm}\n"
