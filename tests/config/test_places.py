"""A URL is never taken for a path."""

from pathlib import Path

import pytest
import yaml

import ds_dflash
from ds_dflash import UserError, cli
from ds_dflash.config.load import flatten

URL = "s3://bucket/run"
LOCAL_KEYS = ("deepspeed", "compile.cache_dir", "data.cache_dir", "data.chat_template")
URL_KEYS = (
    *("output_dir", "target.model", "drafter.init_from", "generate.drafter"),
    *("data.train", "data.prompts", "data.eval"),
)


@pytest.fixture(autouse=True)
def nothing_is_written(tmp_path, monkeypatch):
    (folder := tmp_path / "working").mkdir()
    monkeypatch.chdir(folder)
    yield
    assert list(folder.iterdir()) == []


@pytest.mark.parametrize("key", LOCAL_KEYS)
@pytest.mark.parametrize("url", [URL, "gs://bucket", "dbfs:/mnt/run", "file:///tmp/run", "simplecache::s3://b/c"])
def test_a_key_refuses_it_in_an_override_and_in_the_file(run_config, tmp_path, key, url):
    tree = yaml.safe_load(run_config.read_text())
    section, _, name = key.rpartition(".")
    (tree[section] if section else tree)[name] = url
    (tmp_path / "run.yaml").write_text(yaml.safe_dump(tree))
    for given in (run_config, [f"{key}={url}"]), (tmp_path / "run.yaml", []):
        with pytest.raises(UserError, match=f"^{key}: .* is a URL"):
            ds_dflash.load_config(*given)


@pytest.mark.parametrize("key", URL_KEYS)
def test_a_key_that_takes_it_keeps_it_whole(run_config, key):
    assert flatten(ds_dflash.load_config(run_config, [f"{key}={URL}/"]))[key] == URL


@pytest.mark.parametrize("key", URL_KEYS)
@pytest.mark.parametrize(
    ("url", "cause"),
    [
        *(
            (url, "is neither a path nor a URL")
            for url in ("s3:/bucket/run", "s3//b/run", "s3://", "simplecache::s3://b/c")
        ),
        *((url, "has a password or a query") for url in ("s3://id:hunter2@bucket/run", "az://box/run?sig=hunter2")),
    ],
)
def test_a_malformed_one_or_one_with_a_key_is_refused(run_config, key, url, cause):
    with pytest.raises(UserError, match=f"^{key}: .* {cause}") as refusal:
        ds_dflash.load_config(run_config, [f"{key}={url}"])
    assert "hunter2" not in str(refusal.value)


@pytest.mark.parametrize(
    "override",
    [
        f"deepspeed.csv_monitor={{enabled: true, output_path: '{URL}'}}",
        f"mlflow.tracking_uri=sqlite:///{URL}/mlflow.db",
    ],
)
def test_a_place_inside_a_value_refuses_it(run_config, override):
    with pytest.raises(UserError, match=f"{URL}.* is a URL"):
        ds_dflash.check(ds_dflash.load_config(run_config, [override]))


def test_the_variable_for_the_cache_refuses_it_unless_the_config_has_a_folder(run_config, monkeypatch):
    monkeypatch.setenv("DS_DFLASH_CACHE", URL)
    with pytest.raises(UserError, match=f"DS_DFLASH_CACHE: {URL} is a URL"):
        ds_dflash.fit(run_config)
    assert ds_dflash.load_config(run_config, ["data.cache_dir=cache"]).data.cache_dir == Path("cache")


@pytest.mark.parametrize(
    "line",
    [
        "check --config URL",
        "generate --config CONFIG --prompts CHATS --out URL",
        "init --model TARGET --prompts CHATS --out URL",
        "eval --config URL",
        *(f"eval --config CONFIG --prompts CHATS --{flag} URL" for flag in ("per-prompt", "chat-template")),
    ],
)
def test_a_command_refuses_it(run_config, chats, tiny_target, capsys, line):
    values = {"URL": f"{URL}.jsonl", "CONFIG": run_config, "CHATS": chats, "TARGET": tiny_target()}
    assert cli.main([str(values.get(word, word)) for word in line.split()]) == 2
    assert f"{URL}.jsonl is a URL" in capsys.readouterr().err


@pytest.mark.parametrize("url", [URL, Path(URL)])
def test_a_function_refuses_it(tiny_target, url):
    with pytest.raises(UserError, match=f"out: {URL} is a URL"):
        ds_dflash.merge_target(tiny_target(), url)
    with pytest.raises(UserError, match="s3:/bucket/run is neither a path nor a URL"):
        ds_dflash.load_drafter(Path(url))


def test_a_colon_elsewhere_is_no_url_and_a_folder_named_like_one_can_be_reached(run_config, tmp_path, monkeypatch):
    names = ["output_dir=runs/12:30", "data.train=owner/name:train[:9]", "data.chat_template=user:/{{ messages }}"]
    assert ds_dflash.load_config(run_config, names).output_dir == Path("runs/12:30")
    (folder := tmp_path / URL).mkdir(parents=True)
    monkeypatch.chdir(tmp_path)
    with pytest.raises(UserError, match=f"start the path with {tmp_path}/"):
        ds_dflash.load_config(run_config, [f"data.cache_dir={URL}"])
    assert ds_dflash.load_config(run_config, [f"output_dir={folder}"]).output_dir == folder
