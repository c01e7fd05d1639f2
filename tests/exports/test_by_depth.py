"""What an export says and shows of the accepted length by depth."""

from xml.etree import ElementTree

import pytest

import ds_dflash
from ds_dflash.exports.by_depth import PLOT, fall_notes
from ds_dflash.training.checkpoints.export import export
from tests.exports.test_card import RELEASED, proven, served
from tests.exports.test_push import FILES, REPO, hub  # noqa: F401


def depths(*lengths, margin=0.1):
    return [
        {"first_depth": 512 * place, "last_depth": 512 * place + 511, "deepest": 512 * place + 500}
        | {"requests": 9, "rounds": 1200, "accepted_length": length}
        | {"accepted_length_interval": [length - margin, length + margin]}
        for place, length in enumerate(lengths)
    ]


def export_with(folder, by_depth, context_limit=None):
    report = proven(served(8, 3, 2.0) | {"context_limit": context_limit}) | {"by_depth": by_depth}
    export(RELEASED / "stopped/checkpoints/step-2", folder, report=report)
    return (folder / "README.md").read_text()


def test_only_a_clear_fall_is_pointed_out():
    (note,) = fall_notes(depths(3.9, 4, 2, 3))
    assert "by 50%: from 4.00 at 512 to 1,023 tokens to 2.00 at 1,024 to 1,535" in note
    assert fall_notes(depths(4, 3.7)) == fall_notes(depths(4, 3, margin=0.6)) == fall_notes(depths(2, 4)) == []


def test_the_card_has_the_table_the_plot_and_how_deep_it_was_measured(tmp_path):
    card = export_with(tmp_path, depths(4, 2), context_limit=2048)
    assert "| 512 to 1,023 | 9 | 1,200 | 2.00 (1.90 to 2.10) |" in card and f"]({PLOT})" in card
    assert "measured up to 1,012 tokens deep" in card and "falls with depth" in card
    assert "cut to 2,048 tokens for 8 at a time" in card
    plot = (tmp_path / PLOT).read_bytes()
    assert ElementTree.fromstring(plot).tag.endswith("svg")
    export_with(tmp_path, depths(4, 2))
    assert (tmp_path / PLOT).read_bytes() == plot

    card = export_with(tmp_path, depths(4))
    assert "measured up to 500 tokens deep" in card and PLOT not in card
    assert {path.name for path in tmp_path.iterdir()} == {"README.md", "config.json", "model.safetensors"}
    assert "How deep into a conversation the drafter holds was not measured" in export_with(tmp_path, [])


def test_the_users_own_plot_is_kept(tmp_path):
    export_with(tmp_path, [])
    (tmp_path / PLOT).write_text("mine")
    export_with(tmp_path, [])
    assert (tmp_path / PLOT).read_text() == "mine"
    export_with(tmp_path, depths(4, 2))
    assert [path.read_text() for path in tmp_path.glob(f"{PLOT}.edited*")] == ["mine"]


def test_the_plot_is_pushed_with_its_card(hub, tmp_path):  # noqa: F811
    folder = tmp_path / "drafter"
    export_with(folder, depths(4, 2))
    ds_dflash.push(folder, REPO)
    assert hub.repos[REPO].files.keys() == FILES | {PLOT}
    assert hub.repos[REPO].files[PLOT] == (folder / PLOT).read_bytes()
    (folder / PLOT).unlink()
    with pytest.raises(ds_dflash.UserError, match="which is missing"):
        ds_dflash.push(folder, REPO)
