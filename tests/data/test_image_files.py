"""Where a record's images may be, their limits, and noticing that they have changed."""

import json
import os
import shutil
import threading
from http.server import BaseHTTPRequestHandler, HTTPServer

import fsspec
import pyarrow
import pyarrow.parquet
import pytest

from ds_dflash.config.evaluation import validate_options
from ds_dflash.data.conversations import image_places
from ds_dflash.data.conversations.conversation import BadRecord, images_in, with_parts_as_content
from ds_dflash.data.conversations.read import SourceReader
from ds_dflash.data.files import arrow_files, image_downloads, json_files, records, text_files
from ds_dflash.data.files.image_loader import SourceImages
from ds_dflash.data.files.permissions import ReadAccess
from ds_dflash.data.files.records import TOO_LARGE
from ds_dflash.data.files.sources import resolve
from ds_dflash.images.urls import MAX_BYTES, content_of
from tests.data.helpers import chat, png, read, run_config, write_lines

RED, BLUE = png("red"), png("blue")


def put(path, content=RED):
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_bytes(content)
    return path


def naming(path, *names):
    path.parent.mkdir(parents=True, exist_ok=True)
    return write_lines(path, [chat("Q", "A") | {"images": [str(name)]} for name in names])


def outcomes(source, **data):
    """Each record's image, or why it is bad."""
    return [
        record.reason if isinstance(record, BadRecord) else content_of(*images_in(record.messages))
        for record in read(source, **data)
    ]


def test_a_record_leaves_its_folder_only_if_the_config_allows_it(tmp_path):
    outside = put(tmp_path / "data2/a.png")
    inside = put(tmp_path / "data/in side.png", BLUE)
    (tmp_path / "data/link.png").symlink_to(outside)
    (tmp_path / "data/linked").symlink_to(outside.parent)
    ways_out = ["../data2/a.png", outside, outside.as_uri(), "link.png", "linked/a.png", "linked/../data2/a.png"]
    source = naming(tmp_path / "data/a.jsonl", inside, inside.as_uri(), *ways_out, "../data2/missing.png", "a.png")
    found = outcomes(source)
    assert found[:2] == [BLUE, BLUE] and "'a.png' is not found" in found[-1]
    assert all("outside the data's folder" in reason for reason in found[2:-1])
    allowed = outcomes(source, image_folders=str(outside.parent))
    assert allowed[2:-2] == [RED] * len(ways_out) and "is not found" in allowed[-2] and allowed[-1] == RED


def test_a_loop_of_links_hides_no_way_out(tmp_path):
    source = naming(tmp_path / "data/a.jsonl", "loop/../link.png")
    (tmp_path / "data/loop").symlink_to("loop")
    (tmp_path / "data/link.png").symlink_to(put(tmp_path / "a.png"))
    assert outcomes(source) != [RED]


def test_an_accent_may_be_spelt_in_either_way(tmp_path):
    put(tmp_path / "\u00e9.png")
    put(tmp_path / "u\u0308.png", BLUE)
    assert outcomes(naming(tmp_path / "a.jsonl", "e\u0301.png", "\u00fc.png")) == [RED, BLUE]


def test_a_folder_or_glob_allows_all_below_it(tmp_path):
    put(tmp_path / "images/a.png")
    source = naming(tmp_path / "train/a.jsonl", "../images/a.png", "images/a.png")
    assert outcomes(tmp_path) == outcomes(tmp_path / "*/a.jsonl") == [RED, RED]
    assert RED not in outcomes(source) + outcomes(tmp_path / "train/*.jsonl")


def test_the_links_of_a_hub_snapshot_count_as_its_files(tmp_path):
    repository = tmp_path / "hub/datasets--a--b"
    snapshot = repository / "snapshots/main"
    snapshot.mkdir(parents=True)
    shared = put(tmp_path / "hub/blobs/00/00ff", BLUE)
    links = {
        snapshot / "a.jsonl": naming(repository / "blobs/1", "own.png", "shared.png", "other.png", shared),
        snapshot / "own.png": put(repository / "blobs/2"),
        snapshot / "shared.png": repository / "blobs/3",
        repository / "blobs/3": shared,
        snapshot / "other.png": repository / "blobs/4",
        repository / "blobs/4": put(tmp_path / "private/blobs/a.png"),
    }
    for link, target in links.items():
        link.symlink_to(target)
    own, deduplicated, *others = outcomes(snapshot / "a.jsonl")
    assert (own, deduplicated) == (RED, BLUE) and all("outside" in reason for reason in others)


def test_a_hub_data_set_may_name_only_the_files_of_its_download(tmp_path, monkeypatch):
    import datasets

    own = put(tmp_path / "datasets--owner--name/snapshots/main/a.png")
    other = put(tmp_path / "datasets--owner--other/snapshots/main/a.png")
    images = [{"bytes": BLUE, "path": None}, *({"bytes": None, "path": str(path)} for path in (own, other))]
    dataset = datasets.Dataset.from_dict({"prompt": ["Q"] * 3, "image": images}).cast_column("image", datasets.Image())
    monkeypatch.setattr(datasets, "load_dataset", lambda *_, **__: dataset)
    monkeypatch.setattr("huggingface_hub.constants.HF_HUB_CACHE", str(tmp_path))
    inline, downloaded, reason = outcomes("owner/name")
    assert (inline, downloaded) == (BLUE, RED) and "outside" in reason


def test_what_is_no_usable_file_spoils_only_its_record(tmp_path):
    os.mkfifo(tmp_path / "pipe.png")
    os.truncate(put(tmp_path / "large.png"), MAX_BYTES + 1)
    (tmp_path / "loop.png").symlink_to("loop.png")
    put(tmp_path / "page.png", b"<html>")
    expected = {
        "pipe.png": "not a regular file",
        "./": "not a regular file",
        "large.png": "limit of 20 MiB",
        "loop.png": "not found",
        "page.png": "is not a PNG",
        "a\0.png": "a name that no file can have",
        "a_" * 200: "cannot be read",
        "gs://bucket/a.png": "not http or https",
    }
    for reason, wanted in zip(outcomes(naming(tmp_path / "a.jsonl", *expected)), expected.values(), strict=True):
        assert wanted in reason


def test_a_records_images_have_a_limit_together(tmp_path, monkeypatch):
    monkeypatch.setattr(image_places, "MAX_IMAGE_CHARS", 3 * len(RED))
    put(tmp_path / "a.png")
    source = write_lines(tmp_path / "a.jsonl", [chat("Q", "A") | {"images": ["a.png"] * 3}])
    assert "its images together are larger" in outcomes(source)[0]


def test_images_do_not_count_among_a_records_characters(tmp_path, monkeypatch):
    limit = 100_000
    for module in (records, arrow_files, json_files, text_files):
        monkeypatch.setattr(module, "MAX_RECORD_CHARS", limit)
    large = RED + bytes(2 * limit)
    table = pyarrow.Table.from_pylist([chat("Q", "A") | {"image": {"bytes": large}}])
    pyarrow.parquet.write_table(table, tmp_path / "a.parquet")
    (record,) = read(tmp_path / "a.parquet")
    line = json.dumps({"messages": list(map(with_parts_as_content, record.messages))})
    too_long = line.replace('"Q"', f'"{"x" * limit}"')
    assert outcomes(write_lines(tmp_path / "a.jsonl", [too_long, line])) == [TOO_LARGE, large]
    assert outcomes(write_lines(tmp_path / "a.json", [f"[{line}]"])) == [large]


def test_images_come_with_a_folder_in_a_store(tmp_path, monkeypatch):
    monkeypatch.setenv("DS_DFLASH_CACHE", str(tmp_path / "cache"))
    url = f"memory://{tmp_path.name}"
    store = fsspec.filesystem("memory")
    store.pipe({f"{url}/a.jsonl": naming(tmp_path / "a.jsonl", "in/a.png").read_bytes(), f"{url}/in/a.png": RED})
    assert outcomes(url) == [RED]
    assert "give the URL of a folder that holds both" in outcomes(f"{url}/a.jsonl")[0]
    store.rm(url, recursive=True)


def seen_by_reading(source, data):
    reader = SourceReader.of(str(source), data)
    list(reader)
    return json.loads(json.dumps(reader.images.seen()))


def test_a_changed_new_or_lost_file_is_noticed_and_a_copy_is_no_change(tmp_path):
    data = run_config().data
    put(tmp_path / "first/a.png")
    naming(tmp_path / "first/a.jsonl", "a.png", "later.png")
    seen = seen_by_reading(tmp_path / "first", data)
    copy = shutil.copytree(tmp_path / "first", tmp_path / "copy")

    def changed():
        return SourceImages(resolve(str(copy)), data).have_changed(seen)

    os.utime(copy / "a.png", (1, 1))
    assert not changed()
    put(copy / "later.png")
    assert changed()
    (copy / "later.png").unlink()
    os.utime(put(copy / "a.png", BLUE), (1, 1))
    assert len(BLUE) == len(RED) and changed()
    (copy / "a.png").unlink()
    assert changed()


def test_a_copy_is_as_private_as_the_images(tmp_path):
    source = naming(tmp_path / "a.jsonl", "a.png", "b.png", "c.png")
    for path, mode in ((source, 0o644), *((put(tmp_path / f"{name}.png"), 0o644) for name in "ac")):
        path.chmod(mode)
    put(tmp_path / "b.png").chmod(0o600)
    reader = SourceReader.of(str(source), run_config().data)
    list(reader)
    parts = resolve(str(source))
    assert ReadAccess.of(parts, reader.config, tmp_path).everyone
    assert ReadAccess.of(parts, reader.config, tmp_path, reader.images.typical_files()) == ReadAccess()


@pytest.fixture
def server(monkeypatch):
    """The address of a server of images, and the paths that it has been asked for."""
    monkeypatch.setenv("no_proxy", "127.0.0.1")
    asked = []
    bodies = {"/a.png": RED, "/page": b"<html>", "/large": RED + bytes(1000)}

    class Handler(BaseHTTPRequestHandler):
        def do_GET(self):
            path = self.path.partition("?")[0]
            asked.append(path)
            redirect = {"/moved": "/a.png", "/loop": "/loop"}.get(path)
            self.send_response(302 if redirect else 200 if path in bodies else 404)
            self.send_header("Location", redirect or "")
            self.end_headers()
            self.wfile.write(bodies.get(path, b""))

        def log_message(self, *_):
            pass

    with HTTPServer(("127.0.0.1", 0), Handler) as http:
        threading.Thread(target=http.serve_forever, args=(0.01,)).start()
        yield f"127.0.0.1:{http.server_port}", asked
        http.shutdown()


def test_urls_are_fetched_only_if_asked_and_only_once(tmp_path, server, monkeypatch):
    monkeypatch.setattr(image_downloads, "MAX_BYTES", 1000)
    host, asked = server
    paths = ["a.png", "moved", "gone/secret", "page", "large", "loop"]
    source = naming(tmp_path / "a.jsonl", *(f"http://me:secret@{host}/{path}?key=secret" for path in paths))
    refused = outcomes(source)
    assert all("fetched only with data.fetch_images" in reason for reason in refused) and not asked

    settings = {"fetch_images": True, "cache_dir": str(tmp_path / "cache")}
    found = outcomes(source, **settings)
    assert found[:2] == [RED, RED] and "secret" not in str(found + refused)
    for reason, wanted in zip(found[2:], ["HTTP 404", "not a PNG", "larger than", "redirects"], strict=True):
        assert wanted in reason and host in reason
    asked.clear()
    assert outcomes(source, **settings) == found and not asked
    assert (tmp_path / "cache/fetched").stat().st_mode & 0o077 == 0

    data = run_config(**settings).data
    seen = seen_by_reading(source, data)
    assert "secret" not in str(seen) and not SourceImages(resolve(str(source)), data).have_changed(seen)
    shutil.rmtree(tmp_path / "cache/fetched/failed")
    assert SourceImages(resolve(str(source)), data).have_changed(seen)


def test_a_password_with_a_slash_is_not_taken_for_the_host():
    assert "secret" not in image_downloads.shown_url("https://me:secret/x@host/a.png")


def test_eval_takes_both_keys(tmp_path):
    data = {"eval": "a.jsonl", "image_folders": ["in"], "fetch_images": True}
    config = write_lines(tmp_path / "run.yaml", [{"target": {"model": "m"}, "data": data}])
    options = validate_options({"config": config})
    assert [folder.name for folder in options.image_folders] == ["in"] and options.fetch_images
    assert validate_options({"config": config, "image_folders": tmp_path}).image_folders == (tmp_path,)
