import functools
import os

import pytest
import torch

from tests import tiny

os.environ["MLFLOW_DISABLE_TELEMETRY"] = "true"
os.environ["TOKENIZERS_PARALLELISM"] = "false"
torch.set_num_threads(1)


def pytest_runtest_setup(item):
    if item.get_closest_marker("gpu") and not torch.cuda.is_available():
        pytest.skip("needs a CUDA device")


@pytest.fixture(scope="session", autouse=True)
def private_cache(tmp_path_factory):
    os.environ["DS_DFLASH_CACHE"] = str(tmp_path_factory.mktemp("cache"))


@pytest.fixture(scope="session")
def tiny_target(tmp_path_factory):
    """Gives the folder of a tiny target of the named family."""
    return functools.cache(lambda family="qwen3": tiny.save_target(tmp_path_factory.mktemp(family), family))


@pytest.fixture(scope="session")
def chats(tmp_path_factory):
    return tiny.save_chats(tmp_path_factory.mktemp("chats") / "chats.jsonl")
