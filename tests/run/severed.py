"""A training launch whose rank 1 aborts an NCCL group and lives on without a word: a drafter's, or a target's link."""

import os
import sys
import time

import torch.distributed as dist

from ds_dflash.distributed.links import Links
from ds_dflash.train import main
from tests.faults import at, in_step, target_row


def sever(group):
    Links.nccl_error = lambda _: None
    print(f"Severed at {time.time()}.", flush=True)
    group.abort()
    time.sleep(3600)


def sever_the_drafters(rank):
    sever(dist.group.WORLD)


def sever_the_next_transfer(rank):
    Links.post = lambda self, peer, tensors: sever(self._links[peer].group)


if __name__ == "__main__":
    colocated = "topology.colocate=true" in sys.argv
    hook = at(1, in_step(2), sever_the_drafters) if colocated else at(1, target_row(8), sever_the_next_transfer)
    hook(int(os.environ["RANK"]))
    main()
