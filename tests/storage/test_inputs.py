"""Data, targets and drafters in a real S3 server, and what is said when a URL cannot be used."""

import os
import sys
from pathlib import Path

import fsspec
import pytest

import ds_dflash
from ds_dflash import UserError
from ds_dflash.config.load import load_config
from ds_dflash.config.models import TargetConfig
from ds_dflash.data.files.sources import resolve
from ds_dflash.storage.downloads import pinned
from ds_dflash.storage.store import Store
from ds_dflash.target.model import Target
from tests import s3_server


@pytest.fixture
def keys(s3):
    """Sets this process's keys, which fsspec would otherwise remember."""

    def use(values):
        os.environ.update(values)
        fsspec.get_filesystem_class("s3").clear_instance_cache()

    yield use
    use(s3_server.KEYS)


def test_a_source_is_a_file_a_folder_or_a_glob(s3):
    names = ["a.jsonl", "b[1].jsonl", "more/c.jsonl", "README.md", ".hidden/d.jsonl"]
    s3.client().pipe({f"bucket/data/{name}": name.encode() for name in names} | {"bucket/data2/e.jsonl": b""})
    warnings = []
    expected = {"/": names[:3], "/b[1].jsonl": names[1:2], "/*.jsonl": names[:2], "/m*/*": names[2:3]}
    for ending, found in expected.items():
        parts = resolve(f"s3://bucket/data{ending}", warnings.append)
        assert [part.name for part in parts] == [f"s3://bucket/data/{name}" for name in found]
        assert [part.files[0].read_text() for part in parts] == found
    assert len(warnings) == 1 and "README.md" in warnings[0]


def test_a_file_is_downloaded_again_only_if_it_has_changed_and_not_during_a_job(s3):
    url = "s3://bucket/changing.jsonl"

    def read():
        (path,) = resolve(url)[0].files
        return path.read_text(), path.stat().st_mtime_ns

    s3.client().pipe(url, b"old")
    first = read()
    assert read() == first
    with pinned(url):
        s3.client().pipe(url, b"new")
        assert read() == first
    assert read()[0] == "new"


def test_check_reads_only_the_headers_of_a_target_which_is_the_same_as_its_folder(s3, run_config, tiny_target, chats):
    s3.client().put(str(tiny_target()), "bucket/target", recursive=True)
    s3.client().put(str(chats), "bucket/chats.jsonl")
    urls = ["target.model=s3://bucket/target", "data.train=s3://bucket/chats.jsonl", "output_dir=s3://bucket/new"]
    assert "are valid" in ds_dflash.check(load_config(run_config, urls), ranks=1)
    assert not s3.client().find("bucket/new")
    assert not list(Path(os.environ["DS_DFLASH_CACHE"]).rglob("*.safetensors"))
    stored, local = (Target(TargetConfig(model=name)) for name in ("s3://bucket/target", str(tiny_target())))
    assert stored.fingerprint(None) == local.fingerprint(None)
    s3.client().pipe(s3.client().glob("bucket/target/*.safetensors")[0], b"no weights at all")
    with pytest.raises(UserError, match="It must be a whole safetensors file"):
        Target(TargetConfig(model="s3://bucket/target")).check_weights()


@pytest.mark.parametrize("command", [ds_dflash.check, ds_dflash.fit])
@pytest.mark.parametrize(
    ("override", "environment", "message"),
    [
        ("output_dir=s3://typo/run", {}, "output_dir: Cannot list s3://typo/run: The specified bucket does not exist"),
        ("output_dir=s3://bucket/run", s3_server.READER_KEYS, "output_dir: Cannot write s3://bucket/.*Access Denied"),
        ("output_dir=zz://bucket/run", {}, "output_dir: .* no installed package knows zz://"),
        ("data.train=s3://bucket/none", {}, "No file matches s3://bucket/none"),
        ("target.model=s3://bucket/ready", {}, "target.model: s3://bucket/ready is no folder"),
        ("drafter.init_from=s3://typo/drafter", {}, "s3://typo/drafter: The specified bucket does not exist"),
    ],
)
def test_a_url_that_cannot_be_used_is_refused_at_once(
    s3, keys, run_config, tmp_path, command, override, environment, message
):
    if environment:
        keys(environment)
    with pytest.raises(UserError, match=message):
        command(load_config(run_config, [f"output_dir={tmp_path}/out", override]), ranks=1)
    assert not s3.client().exists("typo")


def test_a_missing_package_is_named(monkeypatch):
    monkeypatch.setitem(sys.modules, "s3fs", None)
    monkeypatch.delitem(sys.modules["fsspec.registry"]._registry, "s3", raising=False)
    with pytest.raises(UserError, match="Run `pip install s3fs`"):
        Store("s3://bucket/run")


def test_a_key_that_a_backend_quotes_is_hidden(monkeypatch, tmp_path):
    monkeypatch.setenv("AWS_SECRET_ACCESS_KEY", "hunter2hunter2")

    def refuse(*given, **named):
        raise ValueError("Invalid header value 'hunter2hunter2'")

    monkeypatch.setattr(fsspec.get_filesystem_class("file"), "find", refuse)
    with pytest.raises(UserError, match=r"Invalid header value '\*\*\*'"):
        Store(f"file://{tmp_path}").versions()
