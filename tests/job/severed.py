"""A training launch whose rank 1 aborts an NCCL group and lives on without a word: a drafter's, or a target's link."""

import os
import time

import torch.distributed as dist

from ds_dflash.pipeline.links import Links
from ds_dflash.pipeline.watchdog import Watchdog
from ds_dflash.train import main

activities = []


def sever(watchdog, group):
    watchdog.link_error = lambda: None
    print(f"Severed at {time.time()}.", flush=True)
    group.abort()
    time.sleep(3600)


def working(self, activity, *more, real=Watchdog.working):
    activities.append((self, activity))
    if activity == "training step 2":
        sever(self, dist.group.WORLD)
    real(self, activity, *more)


def post(self, peer, tensors, real=Links.post):
    for watchdog, activity in activities:
        if activity == "running the target on row 8":
            sever(watchdog, self._links[peer].group)
    return real(self, peer, tensors)


if __name__ == "__main__":
    if os.environ["RANK"] == "1":
        Watchdog.working, Links.post = working, post
    main()
