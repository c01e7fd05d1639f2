"""`push`, with the real client, against a stand-in Hub."""

import re
import shutil
from pathlib import Path

import pytest
import torch
from huggingface_hub import ModelCard
from safetensors.torch import load_file, save_file

import ds_dflash
from ds_dflash import UserError, cli
from ds_dflash.exports.card import rewrite_old_card
from ds_dflash.migrations import line_with_local_path
from tests import hub_server
from tests.hub_server import TOKEN, Repository
from tests.jobs import REPOSITORY
from tests.saved_drafters import export, make_drafter, make_shape

REPO, FILES = "tester/drafter", {".gitattributes", "README.md", "config.json", "model.safetensors"}
RELEASED = REPOSITORY / "tests/fixtures/released/exports"


@pytest.fixture(autouse=True)
def hub(monkeypatch, tmp_path):
    with hub_server.serving(monkeypatch, tmp_path / "home") as running:
        yield running


@pytest.fixture
def folder(tmp_path, tiny_target):
    return Path(export(make_drafter(), tmp_path / "drafter", tiny_target()))


def contents(folder):
    return {path.name: path.read_bytes() for path in folder.iterdir() if path.is_file()}


def test_only_the_exports_files_arrive_in_private_and_load_from_there(hub, folder, tmp_path, tiny_target, capsys):
    shutil.copytree(folder, folder / "earlier-1")
    for name in ("README.md.edited-1", "notes.txt", "drafter.gguf", ".env"):
        (folder / name).write_text("mine")
    before = contents(folder)
    assert cli.main(["push", str(folder), "drafter"]) == 0
    assert f"{hub.address}/{REPO}, which is private" in capsys.readouterr().out
    repo = hub.repos[REPO]
    assert repo.private and repo.files.keys() == FILES and contents(folder) == before
    assert repo.files["config.json"] == before["config.json"]
    assert [repo.files["model.safetensors"]] == list(hub.large_files.values()) == [before["model.safetensors"]]
    card = repo.files["README.md"].decode()
    assert f'hf download {REPO} --local-dir drafter\nexport DRAFTER="$PWD/drafter"' in card
    assert tmp_path.parent.name not in card and tiny_target().name not in card
    torch.testing.assert_close(ds_dflash.load_drafter(REPO).state_dict(), make_drafter().state_dict(), rtol=0, atol=0)


def test_a_drafter_replaces_a_drafter_and_leaves_the_repositorys_other_files(hub, folder, tmp_path):
    assert ds_dflash.push(folder, REPO, public=True) == f"{hub.address}/{REPO}"
    hub.repos[REPO].files["LICENSE"] = b"theirs"
    other = Path(export(make_drafter("dspark"), tmp_path / "other"))
    (other / "README.md").write_text((other / "README.md").read_text() + "Send requests to /v1/chat/completions.")
    assert cli.main(["push", str(other), REPO, "--public"]) == 0
    repo = hub.repos[REPO]
    assert not repo.private and repo.files.keys() == FILES | {"LICENSE"}
    assert repo.files["README.md"].endswith(b"/v1/chat/completions.")
    assert ds_dflash.load_drafter(REPO).shape == make_shape("dspark")


@pytest.mark.parametrize(
    ("private", "public", "files", "said"),
    [
        (False, False, {}, "is public, so nothing was uploaded. Pass --public"),
        (True, True, {}, "would publish its history"),
        (True, False, {"README.md": b"Notes"}, r"other than a drafter \(README.md\)"),
        (True, False, {"config.json": b'{"architectures": ["Qwen3ForCausalLM"]}', "model.safetensors": b"8B"}, "other"),
    ],
)
def test_a_repository_that_does_not_suit_is_left_alone(hub, folder, private, public, files, said):
    hub.repos[REPO] = Repository(private, dict(files))
    with pytest.raises(UserError, match=said):
        ds_dflash.push(folder, REPO, public)
    assert hub.repos[REPO] == Repository(private, files) and not hub.large_files


def test_nothing_goes_to_a_hub_that_made_the_repository_public_unasked(hub, folder):
    hub.before["create"] = lambda: (
        hub.repos.update({REPO: Repository(False)}) or (200, {"url": f"{hub.address}/{REPO}"})
    )
    with pytest.raises(UserError, match="is public"):
        ds_dflash.push(folder, REPO)
    assert "preupload" not in hub.calls


def test_what_someone_commits_meanwhile_is_not_overwritten(hub, folder):
    hub.before["store"] = lambda: hub.repos[REPO].files.update({"config.json": b"theirs"})
    with pytest.raises(UserError, match="status 412: A commit has happened since"):
        ds_dflash.push(folder, REPO)
    assert hub.repos[REPO].files["config.json"] == b"theirs"


def test_a_failed_upload_commits_nothing_and_can_be_repeated(hub, folder):
    hub.before["store"] = lambda: (413, {"error": "The storage is full"})
    with pytest.raises(UserError, match="status 413: The storage is full"):
        ds_dflash.push(folder, REPO)
    assert hub.repos[REPO] == Repository(True)
    hub.before.clear()
    ds_dflash.push(folder, REPO)
    assert hub.repos[REPO].files.keys() == FILES


def test_what_is_no_whole_export_is_refused_before_the_hub_is_asked(hub, folder, tiny_target):
    def refused(source, said, repo=REPO, public=False):
        with pytest.raises(UserError, match=said):
            ds_dflash.push(source, repo, public)

    refused("owner/name", "is not a folder")
    refused(tiny_target(), "but a drafter's is one of")
    refused(folder.parent, "the run's drafter is")
    refused(folder, "REPO must be OWNER/NAME", "a/b/c")
    refused(folder, "must be True or False", public="no")
    (folder / "README.md").unlink()
    refused(folder, "Cannot read the card .*ds-dflash export")
    weights = folder / "model.safetensors"
    save_file({name: tensor.clone() for name, tensor in load_file(weights).items()}, weights)
    refused(folder, "did not export")
    weights.write_bytes(weights.read_bytes()[:-8])
    refused(folder, "cannot be used")
    assert hub.calls == []


@pytest.mark.parametrize(
    ("token", "repo", "said"),
    [
        ("", REPO, "There is no token for the Hub. Run `hf auth login`"),
        ("hf_MadeUpButWrong", REPO, "refused the token"),
        (TOKEN, "others/drafter", "may not write to others/drafter"),
    ],
)
def test_a_missing_or_refused_token_is_explained_and_not_shown(hub, folder, monkeypatch, capfd, token, repo, said):
    monkeypatch.setenv("HF_TOKEN", token)
    assert cli.main(["push", str(folder), repo]) == 2
    output = "".join(capfd.readouterr())
    assert said in output and "MadeUp" not in output and hub.repos == {}


def test_a_hub_that_is_down_is_explained_without_secrets(hub, folder, monkeypatch, capfd):
    hub.shutdown()
    hub.server_close()
    monkeypatch.setattr("huggingface_hub.constants.ENDPOINT", hub.address.replace("//", "//me:MadeUpPassword@"))
    assert cli.main(["push", str(folder), REPO]) == 2
    output = "".join(capfd.readouterr())
    assert f":{hub.server_port} cannot be reached" in output and "MadeUp" not in output


@pytest.mark.parametrize("variant", ["dflash", "dflash2", "dspark"])
def test_the_first_releases_card_arrives_with_its_figures_and_without_its_paths(hub, variant, tmp_path, capsys):
    stored = shutil.copytree(RELEASED / variant, tmp_path / "old") / "README.md"
    old = stored.read_text()
    ds_dflash.push(stored.parent, REPO)
    card = hub.repos[REPO].files["README.md"].decode()
    assert "/tmp/run" in old and not re.search("/tmp|/run|`target`", card) and f"hf download {REPO}" in card
    assert old.partition("## Measured")[2].partition("##")[0] in card
    assert "gets a new card" in capsys.readouterr().out
    assert ds_dflash.load_drafter(REPO).shape == ds_dflash.load_drafter(RELEASED / variant).shape


def test_an_earlier_card_keeps_its_targets_hub_name_but_not_the_folder_that_it_started_from():
    old = (RELEASED / "dflash/README.md").read_text().replace("/tmp/run/target", "owner/model")
    card = rewrite_old_card(old.replace("| 512 |", "| 512 |\n| Started from | `runs/my_first/drafter` |"), make_shape())
    assert ModelCard(card).data.base_model == "owner/model" and "my_first" not in card


def test_an_edited_card_is_refused_until_its_last_path_is_gone(hub, tmp_path):
    card = shutil.copytree(RELEASED / "dflash", tmp_path / "old") / "README.md"
    card.write_text(text := card.read_text() + "My notes.\n")
    with pytest.raises(UserError, match=r"names a local folder in line 22.*ds-dflash export"):
        ds_dflash.push(card.parent, REPO)
    assert hub.calls == []
    assert all(line_with_local_path(line) for line in text.splitlines() if "/tmp/run" in line)
    card.write_text(text.replace("/tmp/run/", ""))
    ds_dflash.push(card.parent, REPO)
    assert hub.repos[REPO].files["README.md"] == card.read_bytes()
