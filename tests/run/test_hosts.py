"""Jobs on two hosts."""

import shutil
import socket
from pathlib import Path

import pytest

from tests import tiny
from tests.faults import WARM_UP, at, die, errors, heard, hold, in_step, on_hosts, reached, together
from tests.hosts import NoNamespacesError, two_hosts
from tests.jobs import Job, distance, final_weights, join_ranks
from tests.launches import Launched

FIRST, SECOND = (f"{socket.gethostname()} (node {node})" for node in (0, 1))


@pytest.fixture
def hosts():
    try:
        with two_hosts() as made:
            yield made
    except NoNamespacesError as error:
        pytest.skip(str(error))


def test_the_launcher_runs_a_job_on_uneven_hosts(train, run_config, tmp_path, hosts):
    with Launched(run_config, tmp_path / "out", [2, 1], hosts=hosts) as job:
        assert job.wait() == [0, 0], job.output(0) + job.output(1)
        assert not job.processes()
    assert f"{FIRST}: drafters [0], targets [1]" in job.output()
    assert f"{SECOND}: targets [2]" in job.output()
    assert distance(final_weights(job.folder), final_weights(train(3).folder)) == 0


def test_eight_ranks_on_uneven_hosts_give_the_weights_of_one_host(train, run_config, tmp_path, hosts):
    job = Job(run_config, tmp_path / "out", 8, hook=on_hosts((0,) * 5 + (1,) * 3, hosts=hosts)).start().wait()
    assert f"{FIRST}: drafters [0, 1, 2], targets [3, 4]" in job.output
    assert f"{SECOND}: targets [5, 6, 7]" in job.output
    assert "between hosts go 60% of the hidden states" in job.output
    assert distance(final_weights(job.folder), final_weights(train(8).folder)) == 0


def test_a_cut_link_ends_the_job_on_both_hosts(run_config, tmp_path, hosts):
    gate = tmp_path / "gate"
    hook = together(on_hosts((0, 1), hosts=hosts), heard(0), at(0, in_step(2), hold, gate))
    job = Job(run_config, tmp_path / "out", 2, ("failure.silence_timeout_s=8",), hook).start()
    reached(gate)
    hosts.cut()
    gate.touch()
    # No launcher tells one host of the other's end.
    assert [join_ranks([process]) for process in job.processes] == [[1], [1]]
    blamed = sorted(message.partition(" has not been heard")[0] for message in errors(job.output))
    assert blamed == [f"Rank 0 (drafter) on {FIRST}", f"Rank 1 (target) on {SECOND}"]


@pytest.mark.parametrize(("nodes", "victim", "host"), [((0, 1, 1), 2, SECOND), ((0, 0, 1), 0, FIRST)], ids=["2", "0"])
def test_a_death_is_told_once_on_each_host(run_config, tmp_path, nodes, victim, host):
    hook = together(on_hosts(nodes), at(victim, WARM_UP, die))
    job = Job(run_config, tmp_path / "out", 3, hook=hook).start()
    assert all(join_ranks([process])[0] for process in job.processes)
    first, second = errors(job.output)
    for message in (first, second):
        assert message.startswith(f"Rank {victim} (")
        assert f" on {host} died while" in message


@pytest.fixture
def homes(tmp_path, run_config, chats, tiny_target):
    """A working folder for each host, with its own copy of the config, the data and the target."""
    folders = [tmp_path / "first", tmp_path / "second"]
    for folder in folders:
        shutil.copytree(tiny_target(), folder / "target")
        shutil.copy(run_config, folder / "run.yaml")
        shutil.copy(chats, folder / "chats.jsonl")
    return folders


def refusals(homes, *overrides):
    """Each host's message. No launcher tells one host of the other's end, so each is waited for by itself."""
    overrides = "target.model=target", "data.train=chats.jsonl", *overrides
    job = Job(Path("run.yaml"), homes[0].parent / "out", 2, overrides, on_hosts((0, 1), homes)).start()
    assert all(join_ranks([process])[0] for process in job.processes)
    assert len(errors(job.output)) == 2, job.output
    return errors(job.output)


def test_a_host_with_another_config_is_named(homes):
    with (homes[1] / "run.yaml").open("a") as file:
        file.write("seed: 3\n")
    for message in refusals(homes):
        assert f"The config on host {SECOND} differs from that on {FIRST}: seed is 3 there, not 0." in message


@pytest.mark.parametrize("what", ["data", "target"])
def test_a_host_with_other_files_under_the_same_name_is_named(homes, what):
    if what == "data":
        tiny.save_chats(homes[1] / "chats.jsonl", seed=1)
    else:
        shard = min((homes[1] / "target").glob("*.safetensors"))
        shard.write_bytes(shard.read_bytes()[:-4] + bytes(4))
    for message in refusals(homes):
        assert f"on host {SECOND} differs from that on {FIRST}: {what}_fingerprint is" in message


def test_a_host_that_does_not_share_the_output_folder_is_named(homes):
    for message in refusals(homes, "output_dir=out"):
        assert f"output_dir (out) on {SECOND} is not the folder that {FIRST} sees" in message


@pytest.mark.parametrize("node", [0, 1])
def test_a_host_that_cannot_start_does_not_leave_the_other_waiting(homes, node):
    (homes[node] / "run.yaml").unlink()
    reason = "Cannot read the config run.yaml: No such file or directory."
    assert sorted(refusals(homes)) == [reason, f"Host {(FIRST, SECOND)[node]} cannot start: {reason}"]


def test_torchrun_on_two_hosts_gives_the_weights_of_one_host(train, run_config, tmp_path, hosts):
    with Launched(run_config, tmp_path / "out", [1, 1], hosts=hosts, launcher="torchrun") as job:
        assert job.wait() == [0, 0], job.output(0) + job.output(1)
        assert not job.processes()
    assert f"{FIRST}: drafters [0]" in job.output()
    assert f"{SECOND}: targets [1]" in job.output()
    assert distance(final_weights(job.folder), final_weights(train(2).folder)) == 0


def stay_away(rank):
    if rank == 1:
        raise SystemExit(0)


def test_a_rank_that_never_comes_is_named(run_config, tmp_path):
    job = Job(run_config, tmp_path / "out", 2, ("failure.join_timeout_s=3",), stay_away).start()
    assert join_ranks(job.processes) == [2, 0]
    assert errors(job.output) == ["Ranks [1] did not join within failure.join_timeout_s. Were they launched?"]
