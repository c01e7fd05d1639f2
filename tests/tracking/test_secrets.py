"""A password may be in the config, the environment or a command line. Only the run's config.yaml keeps it."""

import io
import json
import logging
import os
import random
import shutil
import socket
import string
import traceback
from pathlib import Path
from urllib.parse import quote

import pytest
import yaml
from huggingface_hub import close_session
from mlflow import MlflowClient

from ds_dflash import cli, train
from ds_dflash.config.load import load_config
from ds_dflash.config.schema import MlflowConfig
from ds_dflash.redaction import redact, split_secrets
from ds_dflash.run_folder import RunFolder
from ds_dflash.tracking.tracker import Uploader
from tests import hub_server
from tests.chat_server import completion
from tests.faults import impatient, mlflow_run
from tests.jobs import REPOSITORY, Job

SECRET = "Hunter2x"
FORMS = [
    "{scheme}://me:{0}@{host}/db",
    "{scheme}://me:{0}/{0}@{host}/db",
    "{scheme}://me:12/{0}@{host}/db",
    "{scheme}://me:{0}@{0}#{0}?{0}@{host}",
    "{scheme}://me@{host}/db?password={0}",
    "{scheme}://{host}/db?sslmode=require&pwd={0}@{0}&{0}",
]


def leaks(text):
    return SECRET.lower() in text.lower()


def leaking_files(*folders):
    files = [path for folder in folders for path in folder.rglob("*") if path.is_file()]
    return [path for path in files if leaks(path.read_bytes().decode("latin-1"))]


def only_loopback(host, *rest, real=socket.getaddrinfo, **options):
    assert host == "127.0.0.1"
    return real(host, *rest, **options)


@pytest.fixture
def closed_port():
    """It is ours, and refuses every connection."""
    with socket.socket() as held:
        held.bind(("127.0.0.1", 0))
        yield f"127.0.0.1:{held.getsockname()[1]}"


@pytest.fixture
def command(capfd, caplog):
    """Runs one, and requires that it neither shows nor logs the secret."""

    def run(*words):
        try:
            status = cli.main(list(map(str, words)))
        except SystemExit as stop:
            status = stop.code
        run.said = "".join(capfd.readouterr())
        assert not leaks(run.said + caplog.text)
        return status

    return run


def test_no_command_lets_out_a_secret_of_the_config_or_the_environment(
    run_config,
    tiny_target,
    store,
    chats,
    server,
    closed_port,
    command,
    tmp_path,
    monkeypatch,
):
    monkeypatch.setenv("DS_ACCELERATOR", "cpu")
    for name in ("MLFLOW_TRACKING_PASSWORD", "MLFLOW_TRACKING_TOKEN", "HF_TOKEN", f"key_{SECRET}"):
        monkeypatch.setenv(name, SECRET)
    config, work = tmp_path / "run.yaml", tmp_path / "work"
    out, uri = work / "out", f"http://me:{SECRET}%2F{SECRET}@{closed_port}/?token={SECRET}"
    body = {"api_key": SECRET, "gateway": {"headers": [f"Bearer {SECRET}"]}}
    generate = {
        "endpoint": f"http://127.0.0.1:{server.server_port}/v1",
        "api_key_env": f"key_{SECRET}",
        "extra_body": body,
    }
    planted = {"output_dir": str(out), "mlflow": {"tracking_uri": uri}, "generate": generate}
    config.write_text(yaml.safe_dump(yaml.safe_load(run_config.read_text()) | planted))
    work.mkdir()
    monkeypatch.chdir(work)
    assert not leaks(repr(load_config(config).mlflow))

    job = Job(config, out, 2, hook=impatient).start().wait()
    assert "me:***@" in job.output and "MLflow upload failed" in (out / "logs/rank-0.log").read_text()
    echoed = iter([True, False] * 2)
    server.reply = lambda body: (400, body) if body["max_tokens"] > 1 and next(echoed, False) else completion(body)
    measure = "eval", "--config", config, "--prompts", chats, "--limit=1", "--max-new-tokens=2"
    lines = [
        (0, "check", "--config", config),
        (2, "check", "--config", config, "seed=1"),
        (2, "train", "--config", config, f"mlflow.tracking_uri={uri}"),
        (0, "prepare", "--config", config, "--show=1"),
        (0, "plan", "--config", config, "--ranks=2", "--json"),
        (0, "generate", "--config", config, "--prompts", chats, "--out", "responses.jsonl"),
        (2, "generate", "--config", config, "--prompts", chats, "--out", "responses.jsonl", "generate.extra_body={}"),
        (0, "export", out / "checkpoints/step-6", "--out", "export"),
        (2, "push", "export", "drafter"),
        (
            0,
            "init",
            "--model",
            tiny_target(),
            "--prompts",
            chats,
            "--out",
            "../first.yaml",
            f"mlflow.tracking_uri={uri}",
        ),
        (2, "sync", out),
        (0, "sync", out, f"mlflow.tracking_uri={store}"),
        (2, *measure, "--mlflow"),
        (0, *measure, "--mlflow", store, "--json", "--per-prompt", "rows.jsonl"),
    ]
    monkeypatch.setenv("MLFLOW_HTTP_REQUEST_MAX_RETRIES", "0")
    assert {words[1] for words in lines} == set(cli.COMMANDS)
    with hub_server.serving(monkeypatch, tmp_path / "home") as hub:
        monkeypatch.setenv("HF_TOKEN", SECRET)
        hub.before["whoami"] = lambda: (401, {"error": f"{SECRET} is no token"})
        assert [command(*words) for _, *words in lines] == [status for status, *_ in lines]
    assert hub.calls and (tmp_path / "first.yaml").stat().st_mode & 0o077 == 0
    assert server.requests[-1][2]["api_key"] == SECRET
    assert "HTTP 400" in (work / ".responses.jsonl.progress/problems").read_text()
    artifacts = Path(mlflow_run(out).info.artifact_uri.removeprefix("file://"))
    assert (artifacts / "config.yaml").exists()
    assert leaking_files(work, artifacts, Path(store.removeprefix("sqlite:///")).parent) == [out / "config.yaml"]
    assert (out / "config.yaml").stat().st_mode & 0o077 == 0


@pytest.mark.parametrize("scheme", ["http", "postgresql", "unknown"])
@pytest.mark.parametrize("form", FORMS)
def test_a_store_that_fails_is_named_without_its_password(command, closed_port, tmp_path, monkeypatch, scheme, form):
    monkeypatch.setattr(socket, "getaddrinfo", only_loopback)
    # Whichever database drivers this machine has, none connects, and the failure quotes all that it was given.
    monkeypatch.setattr("mlflow.store.db.utils.create_sqlalchemy_engine", lambda uri: uri)
    monkeypatch.setattr("sqlalchemy.inspect", lambda uri: int(uri.replace("://", " ")))
    monkeypatch.setattr("mlflow.store.db.utils.MAX_RETRY_COUNT", 2)
    folder = shutil.copytree(REPOSITORY / "tests/fixtures/released/stopped", tmp_path / "out")
    monkeypatch.setenv("MLFLOW_TRACKING_URI", form.format(SECRET, scheme=scheme, host=closed_port))
    assert command("sync", folder) == 2 and f"{scheme}://" in command.said
    assert leaking_files(folder) == []


@pytest.mark.parametrize("form", FORMS)
def test_a_misplaced_secret_is_refused_without_being_shown(command, run_config, closed_port, form):
    uri = form.format(SECRET, scheme="http", host=closed_port)
    mistakes = [f"{key}={uri}" for key in ("mlflow", "mlflow.uri", "generate.endpoint", "seed", "train", "--mlflow")]
    mistakes += [uri, f"mlflow.tracking_uri=['{uri}']", f"generate.extra_body={SECRET}", f"--api-key={SECRET}"]
    assert {command("check", "--config", run_config, mistake) for mistake in mistakes} == {2}
    assert command(uri) == command("check", "--config", run_config, "--api-key", SECRET) == 2


@pytest.mark.parametrize(
    "mistake",
    [
        *("generate.extra_body={api_key:S}", "generate.extra_body={a: {key=S}}", "generate.extra_body.api_key:S"),
        *("generate={api_key:S}", "mlflow={password=S}", "generate.extra_body=api_key: *S"),
        *("generate.extra_body=api_key: !S", "generate.extra_body=api_key: !!int S"),
        *("generate.endpoint=http://127.0.0.1:S", "generate.endpoint=http://127.0.0.1:1/v1#S"),
    ],
)
def test_a_slip_beside_a_secret_is_refused_without_showing_it(command, run_config, mistake):
    assert command("check", "--config", run_config, mistake.replace("S", SECRET)) == 2
    assert mistake.partition(".")[0].partition("=")[0] in command.said


@pytest.mark.parametrize(
    ("override", "way"),
    [
        *((f"mlflow.tracking_uri={form.format('<', scheme='db', host='h')}", "MLFLOW_TRACKING_URI") for form in FORMS),
        ("mlflow={tracking_uri: 'https://<@127.0.0.1'}", "MLFLOW_TRACKING_URI"),
        ("mlflow.tags.board=https://127.0.0.1/board?api_key=<", "config file"),
        ("generate.extra_body.api_key=<", "generate.api_key_env"),
        ("generate.extra_body={gateway: {headers: [Bearer <]}}", "generate.api_key_env"),
        ("generate={extra_body: {Authorization: <}}", "generate.api_key_env"),
        ("generate.api_key_env=key_<", "in a variable"),
        ("data.system=Log in at https://me:<@127.0.0.1/", "config file"),
    ],
)
def test_a_secret_in_an_override_is_refused_wherever_the_launcher_prints_it(
    command, run_config, tmp_path, monkeypatch, capfd, override, way
):
    words = ["--config", str(run_config), f"output_dir={tmp_path / 'out'}", override.replace("<", SECRET)]
    assert command("check", *words) == 2
    assert way in command.said and "launcher prints" in command.said
    refusal = command.said
    monkeypatch.setenv("LOCAL_RANK", "0")
    assert command("generate", *words) == 2 and command.said == refusal
    monkeypatch.setattr("signal.signal", lambda *_: None)
    with pytest.raises(SystemExit, match="2"):
        train.main(words)
    assert capfd.readouterr().err == refusal
    assert not (tmp_path / "out").exists()


def test_what_only_resembles_a_secret_may_be_an_override(command, run_config, store):
    overrides = [f"mlflow.tracking_uri={store}", "generate.api_key_env=MY_KEY", "mlflow.tags.jira_key=A-1"]
    overrides += ["data.system=See https://127.0.0.1/a?page=2, or ask me@home."]
    overrides += ["generate.extra_body={reasoning_effort: low, eos_token: x, api_key: null}"]
    assert command("check", "--config", run_config, "data.row_tokens=512", *overrides) == 0


@pytest.mark.parametrize("key", ["target.model", "drafter.init_from", "data.train"])
@pytest.mark.parametrize("bad_proxy", [False, True])
def test_the_hubs_address_and_a_proxys_keep_their_passwords(
    command, run_config, closed_port, tmp_path, monkeypatch, request, key, bad_proxy
):
    hub, log = f"http://me:{SECRET}@{closed_port}", io.StringIO()
    for name in [name for name in os.environ if name.lower().endswith("_proxy")]:
        monkeypatch.delenv(name)
    if bad_proxy:
        monkeypatch.setenv("http_proxy", f"http://me:{SECRET}/a@{closed_port}")
    # The libraries read their variables on import.
    for module in "huggingface_hub.constants", "datasets.config":
        monkeypatch.setattr(f"{module}.HF_HUB_OFFLINE", False)
    monkeypatch.setattr("datasets.config.HF_ENDPOINT", hub)
    monkeypatch.setattr("huggingface_hub.constants.ENDPOINT", hub)
    monkeypatch.setattr("huggingface_hub.constants.HF_HUB_CACHE", str(tmp_path))
    template = hub + "/{repo_id}/resolve/{revision}/{filename}"
    monkeypatch.setattr("huggingface_hub.constants.HUGGINGFACE_CO_URL_TEMPLATE", template)
    monkeypatch.setattr(socket, "getaddrinfo", only_loopback)
    monkeypatch.setattr("time.sleep", lambda _: None)
    monkeypatch.setattr(logging.getLogger("huggingface_hub"), "handlers", [logging.StreamHandler(log)])
    close_session()
    request.addfinalizer(close_session)
    assert command("check", "--config", run_config, f"{key}=nobody/nothing") == 2 and not leaks(log.getvalue())
    assert ("In a password, write" in command.said) == bad_proxy
    assert bad_proxy or key == "target.model" or closed_port in log.getvalue()


@pytest.mark.parametrize("start", ["", "http:/"])
def test_a_mistyped_store_is_named_without_its_password(command, closed_port, tmp_path, monkeypatch, start):
    monkeypatch.chdir(shutil.copytree(REPOSITORY / "tests/fixtures/released/stopped", tmp_path / "out"))
    assert command("sync", ".", f"mlflow.tracking_uri={start}me:{SECRET}@{closed_port}") == 2
    assert closed_port in command.said and leaking_files(tmp_path) == []


@pytest.mark.parametrize("key", ["data.train", "data.eval", "data.chat_template", "drafter.init_from", "deepspeed"])
def test_an_address_in_place_of_a_file_is_named_without_its_password(command, run_config, closed_port, key):
    assert command("check", "--config", run_config, f"{key}=http://me:{SECRET}@{closed_port}/file.json") == 2
    assert closed_port in command.said


def test_the_traceback_of_a_failed_upload_has_no_password(closed_port, tmp_path):
    with pytest.raises(ConnectionError) as failure:
        Uploader(RunFolder(tmp_path), MlflowConfig(tracking_uri=f"http://me:{SECRET}@{closed_port}")).upload()
    assert not leaks("".join(traceback.format_exception(failure.value)))


def test_what_an_earlier_release_left_in_the_metrics_file_does_not_reach_mlflow(store, tmp_path):
    folder = shutil.copytree(REPOSITORY / "tests/fixtures/released/stopped", tmp_path / "out")
    metrics = (folder / "metrics.jsonl").read_text()
    metrics = metrics.replace('"generate.extra_body": {}', f'"generate.extra_body": {json.dumps({"a": SECRET})}')
    (folder / "metrics.jsonl").write_text(metrics.replace("extra_body: {}", f"extra_body: {{a: {SECRET}}}"))
    assert cli.main(["sync", str(folder), f"mlflow.tracking_uri={store}"]) == 0
    run = mlflow_run(folder)
    assert run.data.params["generate.extra_body"] == "{'a': '***'}"
    assert not leaks(Path(MlflowClient(store).download_artifacts(run.info.run_id, "config.yaml")).read_text())


def test_no_part_of_a_random_password_is_left_in_its_uri():
    rng = random.Random(0)
    for _ in range(2000):
        password = "".join(rng.choice(["Q", "Q", *string.punctuation]) for _ in range(rng.randrange(1, 9))) + "Q"
        form = rng.choice(["db://me:{}@host:1/name", "db://me@host:1/name?password={}", "db://host?user=a@b&pw={}"])
        for uri in form.format(password), form.format(quote(password, safe="")):
            assert "Q" not in split_secrets(uri)[0] + redact(f"It says: '{uri}' fails"), uri


@pytest.mark.parametrize(
    "uri",
    ["postgresql://me@host/db?sslmode=require", "sqlite:////home/a:b@c/m.db", "http://[::1]:5000", "https://a.b/@me"],
)
def test_a_uri_without_a_secret_stays_as_it_is(uri):
    assert split_secrets(uri) == (uri, [])
