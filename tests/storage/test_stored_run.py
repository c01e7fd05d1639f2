"""A run's local copy and its store, with made-up files and a file:// URL, which needs no server."""

import fcntl
import os
import shutil
import socket
import threading
from contextlib import ExitStack, contextmanager
from functools import partial
from unittest import mock

import pytest
import yaml

import ds_dflash
from ds_dflash.config.places import run_folder
from ds_dflash.errors import UserError
from ds_dflash.run import tracking
from ds_dflash.storage import lease, relay, uploader
from ds_dflash.storage.exports import export_folder
from ds_dflash.storage.local_copy import local_versions
from ds_dflash.storage.run_names import is_read_by_all_ranks, stays_local
from ds_dflash.storage.store import Store
from ds_dflash.storage.stored_run import refresh, uploading, working_in
from ds_dflash.terminal import Terminal
from tests.run.test_no_flock import no_flock

LOG = f"responses.jsonl.progress/job-{'a' * 32}.log"
JOURNAL = ["responses.jsonl.progress/settings", LOG]
RESPONSES = ["responses.jsonl.progress/written", "responses.jsonl"]
EXPORT = ["drafter/model.safetensors", "drafter/README.md", "drafter/config.json"]


def checkpoint(step):
    return [
        f"checkpoints/step-{step}/{name}"
        for name in ("drafter-0.safetensors", "drafter-1.safetensors", "manifest.json")
    ]


def write(root, names, text="x"):
    for name in names:
        (root / name).parent.mkdir(parents=True, exist_ok=True)
        (root / name).write_text(text)


def names_in(root):
    return {name for name in local_versions(root, stays_local) if not name.startswith("leases/")}


class Site:
    """A store, and machines that each have a cache."""

    def __init__(self, folder):
        self.bucket = folder / "bucket/run"
        self.url = f"file://{self.bucket}"
        self.failures = []
        self.is_down = False
        self.cut_off = set()
        self._folder = folder

    def on(self, machine):
        os.environ["DS_DFLASH_CACHE"] = str(self._folder / machine)
        return run_folder(self.url)

    @contextmanager
    def job(self, machine):
        folder = self.on(machine)
        with uploading(folder, Terminal(), self.failures.append) as uploads:
            yield folder.root, uploads


def flush(uploads):
    return uploads.flush(lambda: uploads.problem is not None)


@pytest.fixture
def site(tmp_path, monkeypatch):
    monkeypatch.setattr(uploader, "UPLOAD_EVERY_S", 3600)
    monkeypatch.setattr(uploader, "_RETRY_S", 0.01)
    monkeypatch.setattr(lease, "RENEW_EVERY_S", 0.02)
    made = Site(tmp_path)
    path = Store._path

    def path_unless_down(store, name):
        # Only the threads of a job are cut off, so that its successor gets through.
        if made.is_down and threading.current_thread() in made.cut_off:
            raise ConnectionError("no route")
        return path(store, name)

    monkeypatch.setattr(Store, "_path", path_unless_down)
    return made


def cut_off(site):
    site.cut_off = set(threading.enumerate()) - {threading.current_thread()}
    site.is_down = True


def test_the_store_holds_a_run_that_resumes_after_every_single_request(site, monkeypatch):
    states = []

    def recorded(real):
        def call(*arguments):
            real(*arguments)
            states.append(names_in(site.bucket))

        return call

    with site.job("first") as (root, uploads):
        write(root, [*JOURNAL, *checkpoint(1)])
        assert flush(uploads)
        monkeypatch.setattr(Store, "upload", recorded(Store.upload))
        monkeypatch.setattr(Store, "remove", recorded(Store.remove))
        write(root, [*RESPONSES, *checkpoint(2), *checkpoint(10), *EXPORT, "proof.json"])
        write(root, ["checkpoints/partial-11/drafter-0.safetensors", "compile_cache/a", "proof.json.7.partial"])
        (root / LOG).unlink()
        shutil.rmtree(root / "checkpoints/step-1")
        assert flush(uploads)
    for state in states:
        whole = [step for step in (1, 2, 10) if checkpoint(step)[-1] in state]
        assert whole and all(state >= set(checkpoint(step)) for step in whole)
        assert LOG in state or "responses.jsonl" in state
        assert RESPONSES[0] in state or RESPONSES[1] not in state
        assert 10 in whole or state.isdisjoint([*checkpoint(2), *EXPORT, "proof.json"])
        assert EXPORT[-1] not in state or state >= set(EXPORT)
    assert states[-1] == {JOURNAL[0], *RESPONSES, *checkpoint(2), *checkpoint(10), *EXPORT, "proof.json"}
    assert not list(site.bucket.rglob("*partial*"))


@pytest.mark.parametrize("names", [RESPONSES, EXPORT[:2]], ids=["responses", "export"])
def test_a_file_is_never_beside_the_hash_of_its_successor(site, monkeypatch, names):
    pairs = []
    upload = Store.upload

    def upload_and_look(*arguments):
        upload(*arguments)
        pairs.append([path.read_text() for path in map(site.bucket.joinpath, names) if path.exists()])

    with site.job("first") as (root, uploads):
        assert flush(uploads)
        write(root, names, "old")
        assert flush(uploads)
        monkeypatch.setattr(Store, "upload", upload_and_look)
        write(root, names, "newer")
        assert flush(uploads)
    assert pairs == [["newer"], ["newer", "newer"]]


def test_a_new_machine_gets_the_run_without_half_a_checkpoint_or_the_users_files(site):
    others = ["data/big.jsonl", f"inner-run/{checkpoint(1)[0]}"]
    write(site.bucket, [*checkpoint(1), *checkpoint(2)[:2], *others])
    with site.job("new") as (root, uploads):
        assert flush(uploads)
    assert names_in(root) == set(checkpoint(1))
    assert names_in(site.bucket) == {*checkpoint(1), *others}
    assert root.parent.parent.stat().st_mode & 0o777 == 0o700


def test_a_file_of_the_users_under_a_runs_name_is_not_overwritten(site):
    write(site.bucket, ["metrics.jsonl"], "mine")
    with pytest.raises(UserError, match=r"would overwrite your .*metrics\.jsonl"), site.job("first"):
        pass
    assert (site.bucket / "metrics.jsonl").read_text() == "mine"


def test_a_file_of_the_users_under_a_leases_name_is_not_deleted(site, monkeypatch):
    monkeypatch.setattr(lease, "EXPIRES_AFTER_S", 0.1)
    write(site.bucket, ["leases/2024"], "mine")
    with pytest.raises(UserError, match=f"did not write {site.url}/leases/2024"), site.job("first"):
        pass
    assert (site.bucket / "leases/2024").read_text() == "mine"


def test_an_export_leaves_the_users_files_beside_it_whatever_their_names(site):
    others = ["merged/model.safetensors", "wandb/notes", "lock", "notes.txt"]
    write(site.bucket, ["model.safetensors", *others])
    site.on("first")
    with export_folder(site.url) as folder:
        write(folder, ["model.safetensors"], "newer")
    assert (site.bucket / "model.safetensors").read_text() == "newer"
    assert [name for name in others if (site.bucket / name).exists()] == others


def test_an_outage_is_told_once_and_loses_nothing(site, capsys):
    with site.job("first") as (root, uploads):
        write(root, checkpoint(1))
        cut_off(site)
        assert not flush(uploads)
        write(root, checkpoint(2))
        site.is_down = False
        assert uploads.flush(lambda: False)
    assert names_in(site.bucket) == {*checkpoint(1), *checkpoint(2)}
    output = capsys.readouterr().out
    assert output.count("The job goes on") == output.count("takes uploads again") == 1


@pytest.mark.parametrize("went_on_elsewhere", [False, True])
def test_what_an_ended_job_could_not_upload_counts_unless_the_run_went_on(site, monkeypatch, went_on_elsewhere):
    with site.job("first") as (root, uploads):
        write(root, checkpoint(1))
        assert flush(uploads)
        cut_off(site)
        write(root, checkpoint(2), "first")
    monkeypatch.setattr(lease, "EXPIRES_AFTER_S", 0.1)
    if went_on_elsewhere:
        with site.job("second") as (other, uploads):
            write(other, checkpoint(3))
            assert flush(uploads)
    with working_in(site.on("first")):
        pass
    assert names_in(site.bucket) == {*checkpoint(1), *checkpoint(3 if went_on_elsewhere else 2)}


def test_sync_on_the_wrong_machine_does_not_cost_what_the_right_one_has_yet_to_upload(site, monkeypatch):
    monkeypatch.setattr(tracking, "Uploader", mock.Mock())
    with site.job("first") as (root, uploads):
        site.on("first").write_config("mlflow: {}")
        write(root, checkpoint(1)[:2])
        assert flush(uploads)
        uploads.close()
        write(root, [checkpoint(1)[-1], *EXPORT])
    for machine in ("laptop", "laptop", "first"):
        site.on(machine)
        ds_dflash.sync(site.url)
    assert names_in(site.bucket) == {"config.yaml", *checkpoint(1), *EXPORT}


def test_a_reader_leaves_the_copy_of_a_running_job_alone_whatever_the_store_says(site, monkeypatch):
    with site.job("first") as (root, uploads):
        write(root, checkpoint(1))
        assert flush(uploads)
        write(root, checkpoint(2))
        with monkeypatch.context() as patch:
            # As from a shell whose endpoint is another server's.
            patch.setattr(Store, "versions", lambda store, folder="": {})
            refresh(site.on("first"))
        assert flush(uploads)
    assert names_in(site.bucket) == {*checkpoint(1), *checkpoint(2)}


@pytest.mark.filterwarnings("ignore:flock not supported")
def test_without_flock_a_reader_leaves_no_lock_behind(site, monkeypatch):
    monkeypatch.setattr(fcntl, "flock", no_flock)
    write(site.bucket, checkpoint(1))
    refresh(site.on("first"))
    with site.job("first") as (root, _):
        assert names_in(root) == set(checkpoint(1))


def test_deleting_in_the_store_counts_and_deleting_the_copy_does_not(site):
    with site.job("first") as (root, uploads):
        write(root, [*RESPONSES, *checkpoint(1)])
        assert flush(uploads)
        shutil.rmtree(root)
        assert not flush(uploads)
    with site.job("first") as (root, uploads):
        assert flush(uploads)
    assert names_in(root) == names_in(site.bucket) == {*RESPONSES, *checkpoint(1)}
    shutil.rmtree(site.bucket / "checkpoints")
    refresh(site.on("first"))
    assert names_in(root) == set(RESPONSES) and not (root / "checkpoints").exists()


@pytest.mark.parametrize("machine", ["first", "second"])
def test_a_second_job_is_kept_out_but_a_reader_is_not(site, machine):
    with site.job("first") as (root, uploads):
        write(root, checkpoint(1))
        assert flush(uploads)
        with pytest.raises(UserError, match=f"another job.* is running in {site.url}"), site.job(machine):
            pass
        refresh(site.on(machine), with_shards=True)
        assert names_in(site.on(machine).root) == set(checkpoint(1))
        assert flush(uploads)
    with site.job(machine):
        assert not site.failures


def test_of_two_jobs_that_start_together_one_gets_in(site):
    previous = lease.last_holder(Store(site.url))
    winner = lease.Lease(site.url, previous, "one")
    with pytest.raises(UserError, match="another job"):
        lease.Lease(site.url, previous, "two")
    winner.release(60)


def test_a_job_that_was_cut_off_and_replaced_ends_and_writes_nothing(site, monkeypatch):
    monkeypatch.setattr(lease, "EXPIRES_AFTER_S", 0.1)
    with site.job("first") as (root, uploads):
        assert flush(uploads)
        cut_off(site)
        with site.job("second"):
            site.is_down = False
            write(root, checkpoint(1))
            assert not uploads.flush(lambda: False)
    assert names_in(site.bucket) == set()
    assert "has taken over" in site.failures[0]


def test_the_stored_config_has_no_secret(site):
    tree = {
        "mlflow": {"tracking_uri": "postgresql://me:hunter2@db/runs"},
        "generate": {"extra_body": {"key": "hunter3"}},
    }
    with site.job("first") as (_, uploads):
        site.on("first").write_config(yaml.safe_dump(tree))
        assert flush(uploads)
    stored = (site.bucket / "config.yaml").read_text()
    assert "hunter" not in stored and yaml.safe_load(stored)["mlflow"]["tracking_uri"] is None
    with site.job("second"):
        assert site.on("second").config.read_text() == stored
    assert "hunter2" in site.on("first").config.read_text()


def test_a_host_sends_its_logs_and_shards_and_gets_what_all_ranks_read(tmp_path, monkeypatch):
    monkeypatch.setattr(relay, "_CHUNK_BYTES", 3)
    lead, host = tmp_path / "lead", tmp_path / "host"
    write(lead, [JOURNAL[0], *checkpoint(1), *EXPORT, "config.yaml"], "the lead's")
    near, far = socket.socketpair()
    threading.Thread(target=partial(relay.serve, lead, far), daemon=True).start()
    with ExitStack() as stack:
        client = relay.Relay(host, near)
        stack.callback(client.close)
        for text in ("one line\n", "one line\nand more\n"):
            write(host, [LOG], text)
            client.send_logs()
            client.fetch(is_read_by_all_ranks)
            assert (lead / LOG).read_text() == (host / LOG).read_text() == text
        shard = "checkpoints/partial-2/drafter-1.safetensors"
        write(host, [shard], "weights")
        client.hand_over(host / shard)
        assert (lead / shard).read_text() == "weights" and not (host / shard).exists()

        (lead / LOG).unlink()
        write(lead, RESPONSES, "all responses")
        client.fetch(is_read_by_all_ranks)
    assert names_in(host) == {JOURNAL[0], *RESPONSES, checkpoint(1)[-1]}
    assert (host / "responses.jsonl").read_text() == "all responses"


@pytest.mark.parametrize("action", ["read", "append"])
@pytest.mark.parametrize(
    "name", ["config.yaml", "first_drafter/../config.yaml", "../checkpoints/partial-1/drafter-0.safetensors"]
)
def test_rank_0_passes_no_other_file(tmp_path, action, name):
    lead = tmp_path / "lead"
    write(lead, ["config.yaml", "first_drafter/responses.jsonl"], "a password")
    near, far = socket.socketpair()
    threading.Thread(target=partial(relay.serve, lead, far), daemon=True).start()
    with near, pytest.raises(PermissionError, match="is not passed between hosts"):
        relay.Relay(tmp_path / "host", near)._call({"do": action, "name": name, "offset": 0}, b"more")
    assert (lead / "config.yaml").read_text() == "a password" and list(tmp_path.iterdir()) == [lead]
