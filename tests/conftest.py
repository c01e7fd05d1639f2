import functools
import gc
import os
from unittest import mock

import pytest
import torch

from ds_dflash.config.models import TargetConfig
from ds_dflash.target.model import Target
from tests import chat_server, jobs, meta_tensors, s3_server, short_timings, tiers, tiny

os.environ["MLFLOW_DISABLE_TELEMETRY"] = "true"
# Without keys, an S3 client would ask the cloud's metadata service for some.
os.environ["AWS_EC2_METADATA_DISABLED"] = "true"
os.environ["TOKENIZERS_PARALLELISM"] = "false"
torch.set_num_threads(1)
if not torch.cuda.is_available():
    short_timings.shorten()
    meta_tensors.skip_random_draws()
    # Building a model makes many objects that live on, and few that only a collection could free.
    gc.set_threshold(50_000)


@pytest.hookimpl(wrapper=True)
def pytest_collection():
    """Spare the garbage collector its walks through the imported libraries."""
    gc.disable()
    try:
        return (yield)
    finally:
        gc.freeze()
        gc.enable()


def pytest_runtest_logstart():
    """Keep what earlier tests imported and cached out of the collections that each phase of a job makes."""
    # What is frozen is never freed, which a GPU's memory could not afford.
    if not torch.cuda.is_available():
        gc.collect()
        gc.freeze()


def pytest_itemcollected(item):
    """Mark as slow each test that starts processes, itself or through a fixture."""
    # pytest has no public way to a test's fixture functions.
    definitions = item._fixtureinfo.name2fixturedefs.values()
    fixtures = [overrides[-1].func for overrides in definitions]
    if any(map(tiers.starts_processes, [item.function, *fixtures])):
        item.add_marker("slow")


def pytest_runtest_setup(item):
    if item.get_closest_marker("gpu") and not torch.cuda.is_available():
        pytest.skip("needs a CUDA device")
    if item.get_closest_marker("hopper") and torch.cuda.get_device_capability() != (9, 0):
        pytest.skip("needs an H100 or H200")


@pytest.fixture(scope="session", autouse=True)
def private_cache(tmp_path_factory):
    os.environ["DS_DFLASH_CACHE"] = str(tmp_path_factory.mktemp("cache"))


@pytest.fixture(autouse=True)
def own_environment():
    """Code that acts as a rank sets the launcher's variables and a process group, which later tests must not get."""
    with mock.patch.dict(os.environ):
        yield
    if torch.distributed.is_initialized():
        torch.distributed.destroy_process_group()


@pytest.fixture(scope="session")
def tiny_target(tmp_path_factory):
    """Gives the folder of a tiny target of the named family."""
    return functools.cache(lambda family="qwen3": tiny.save_target(tmp_path_factory.mktemp(family), family))


@pytest.fixture(scope="session")
def target_model(tiny_target):
    """Gives the loaded tiny target of the named family."""

    @functools.cache
    def load(family="qwen3"):
        return Target(TargetConfig(model=str(tiny_target(family)))).load(torch.device("cpu"), "fp32")

    return load


@pytest.fixture(scope="session")
def chats(tmp_path_factory):
    return tiny.save_chats(tmp_path_factory.mktemp("chats") / "chats.jsonl")


@pytest.fixture
def server(monkeypatch):
    with chat_server.serving(monkeypatch) as running:
        yield running


@pytest.fixture(scope="session")
def running_s3(tmp_path_factory):
    if not s3_server.is_installed():
        pytest.skip("needs SeaweedFS: see CONTRIBUTING.md")
    server = s3_server.S3Server(tmp_path_factory.mktemp("s3"))
    try:
        with mock.patch.dict(os.environ, server.environment):
            server.start()
        yield server
    finally:
        server.kill()


@pytest.fixture
def s3(running_s3, tmp_path):
    """An S3 server, for which this process has the keys and an empty cache."""
    os.environ.update(running_s3.environment, DS_DFLASH_CACHE=str(tmp_path / "cache"))
    return running_s3


@pytest.fixture(scope="session")
def store(tmp_path_factory):
    """The URI of an MLflow store that many runs share, since making one takes seconds."""
    return f"sqlite:///{tmp_path_factory.mktemp('mlflow')}/mlflow.db"


@pytest.fixture(scope="session")
def run_config(tmp_path_factory, tiny_target, chats, store):
    return jobs.write_config(tmp_path_factory.mktemp("config") / "run.yaml", tiny_target(), chats, store)


@pytest.fixture(scope="session")
def train(tmp_path_factory, run_config):
    """Runs a job to its end and returns it. Equal calls share one run, so leave its folder as it is."""

    @functools.cache
    def run(ranks, *overrides, hook=None):
        return jobs.Job(run_config, tmp_path_factory.mktemp("job") / "out", ranks, overrides, hook).start().wait()

    return run
