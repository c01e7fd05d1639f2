"""What each launcher's variables tell a rank, and how ranks find each other behind torchrun's agent."""

from concurrent.futures import ThreadPoolExecutor
from contextlib import nullcontext

import pytest
import torch.distributed as dist

from ds_dflash.distributed import slurm
from ds_dflash.distributed.launch import Launch, claim_gpu, refuse_other_launchers
from ds_dflash.distributed.rendezvous import World
from ds_dflash.errors import UserError
from ds_dflash.run.through_launcher import free_port

SRUN = {
    "SLURM_JOB_ID": "7",
    "SLURM_STEP_ID": "0",
    "SLURM_STEP_NUM_TASKS": "11",
    "SLURM_STEP_NODELIST": "gpu[08-09],big",
    "SLURM_STEP_TASKS_PER_NODE": "4(x2),3",
    "SLURM_PROCID": "9",
    "SLURM_NODEID": "2",
    "SLURM_LOCALID": "1",
}
RANK = {"RANK": "6", "WORLD_SIZE": "8", "LOCAL_RANK": "2", "MASTER_ADDR": "a", "MASTER_PORT": "5"}
TORCHRUN = RANK | {"GROUP_RANK": "1", "LOCAL_WORLD_SIZE": "4", "TORCHELASTIC_USE_AGENT_STORE": "True"}
DEEPSPEED = RANK | {"CROSS_RANK": "1", "LOCAL_SIZE": "4"}


@pytest.mark.parametrize(
    ("environment", "expected"),
    [
        (DEEPSPEED, Launch(6, 8, 1, 2, 4, "a", 5)),
        (DEEPSPEED | SRUN, Launch(6, 8, 1, 2, 4, "a", 5)),
        (TORCHRUN, Launch(6, 8, 1, 2, 4, "a", 5, "torchrun", port_is_agents=True)),
        (TORCHRUN | SRUN, Launch(6, 8, 1, 2, 4, "a", 5, "torchrun", port_is_agents=True)),
        (SRUN, Launch(9, 11, 2, 1, 3, "gpu08", 20259, "srun")),
        (SRUN | {"PMI_SIZE": "11", "MASTER_ADDR": "a", "MASTER_PORT": "5"}, Launch(9, 11, 2, 1, 3, "a", 5, "srun")),
        (SRUN | {"SLURM_PTY_PORT": "1"}, Launch()),
        ({"SLURM_NTASKS": "8", "SLURM_PROCID": "0"}, Launch()),
    ],
    ids=["deepspeed", "srun-deepspeed", "torchrun", "srun-torchrun", "srun", "own-port", "shell", "batch-script"],
)
def test_a_rank_finds_its_place(monkeypatch, environment, expected):
    monkeypatch.setattr("os.environ", environment)
    refuse_other_launchers()
    assert Launch.from_environment() == expected


@pytest.mark.parametrize(
    ("hosts", "first"), [("a", "a"), ("a,b[1-2]", "a"), ("n[3,7-9],m", "n3"), ("r[1-2]n[04-08]", "r1n04")]
)
def test_the_first_of_slurms_hosts(hosts, first):
    assert slurm.first_host(hosts) == first


@pytest.mark.parametrize(
    ("launcher", "visible", "own"),
    [
        ("deepspeed", "2,3,6,7", "6,7,2,3"),
        ("srun", "2,3,6,7", "6,7,2,3"),
        ("srun", "6", "6"),
        ("torchrun", "6", ""),
        ("srun", "6,7", ""),
    ],
)
def test_every_rank_calls_its_own_gpu_device_zero_and_takes_no_others(monkeypatch, launcher, visible, own):
    environment = {"CUDA_VISIBLE_DEVICES": visible}
    monkeypatch.setattr("os.environ", environment)
    claim_gpu(Launch(6, 8, 1, 2, 4, "host", 1, launcher), share=False)
    assert environment == {"CUDA_VISIBLE_DEVICES": own}


@pytest.mark.parametrize(
    ("environment", "refused"),
    [
        ({"OMPI_COMM_WORLD_SIZE": "8"}, True),
        (SRUN | {"OMPI_COMM_WORLD_SIZE": "11"}, True),
        (SRUN | {"PMI_SIZE": "88"}, True),
        (RANK, True),
        (RANK | {"LOCAL_WORLD_SIZE": "4", "MASTER_ADDR": "127.0.0.1"}, True),
        (RANK | {"LOCAL_WORLD_SIZE": "8"}, False),
        (RANK | {"MASTER_ADDR": "127.0.0.1"}, False),
    ],
)
def test_ranks_that_may_be_on_several_hosts_are_never_taken_for_one_host(monkeypatch, environment, refused):
    monkeypatch.setattr("os.environ", environment)
    with pytest.raises(UserError, match="torchrun or srun") if refused else nullcontext():
        refuse_other_launchers()


def test_ranks_that_torchrun_restarts_meet_anew_whatever_the_last_ones_left():
    agent = dist.TCPStore("127.0.0.1", 0, is_master=True)
    # As left by a rank 0 that died before the others had joined.
    agent.set("ds_dflash/port", str(free_port()))
    first, second = (Launch(rank, 2, 0, rank, 2, "127.0.0.1", agent.port, "torchrun", True) for rank in range(2))
    worlds = []
    with ThreadPoolExecutor(1) as pool:
        # The earlier rank 0 is still there, as while it saves.
        for _ in range(2):
            joining = pool.submit(World, second, 60)
            worlds.append(World(first, 60))
            assert joining.result().job_id == worlds[-1].job_id
    assert worlds[0].job_id != worlds[1].job_id
