import functools

import pytest
import torch

from ds_dflash.config.models import TargetConfig
from ds_dflash.target.whole import load_whole


@pytest.fixture(scope="session")
def target_model(tiny_target):
    """Gives the loaded tiny target of the named family."""

    @functools.cache
    def load(family="qwen3"):
        return load_whole(TargetConfig(model=str(tiny_target(family))), torch.device("cpu"), torch.float32)

    return load
