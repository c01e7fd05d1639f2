"""Acting as the only rank inside someone else's process, which is left as it was found."""

from collections.abc import Iterator
from contextlib import contextmanager

import torch
import torch.distributed as dist

from ds_dflash.config.schema import RunConfig
from ds_dflash.device import pick_device
from ds_dflash.distributed.launch import Launch, kept_environment
from ds_dflash.distributed.rank import Rank
from ds_dflash.errors import UserError


@contextmanager
def lone_rank(config: RunConfig) -> Iterator[Rank]:
    """It has no watchdog. Afterwards the environment, the compile stance and the random state are what they were."""
    if dist.is_initialized():
        raise UserError(
            "This process already has a torch.distributed process group, and training needs its own. Close the other "
            "trainer or destroy that group first, or pass ranks=2 or more to fit, which starts new processes."
        )
    gpus = range(torch.cuda.device_count() if pick_device().type == "cuda" else 0)
    with kept_environment(), torch.compiler.set_stance("default"), torch.random.fork_rng(gpus):
        rank = Rank(config, Launch())
        try:
            with torch.cuda.device(rank.device if gpus else -1), torch.enable_grad():
                yield rank
        finally:
            rank.release()
            if dist.is_initialized():
                dist.destroy_process_group()
