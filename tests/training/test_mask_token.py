"""The mask token is one that served text will not hold, and stays for the whole run."""

import shutil
from pathlib import Path

import pytest
from transformers import AutoConfig, AutoTokenizer

from ds_dflash.config.load import load_config
from ds_dflash.errors import UserError
from ds_dflash.run.resolve import resolve_run
from ds_dflash.run_folder import RunFolder
from ds_dflash.training.checkpoints.folder import Checkpoints
from ds_dflash.training.checkpoints.storage import write_manifest
from ds_dflash.training.mask_token import choose_mask_token
from tests import tiny


def chosen(added, spare_rows=0, template=None):
    tokenizer = tiny.byte_tokenizer()
    tokenizer.add_tokens(added, special_tokens=True)
    return choose_mask_token(tokenizer, len(tokenizer) + spare_rows, template, lambda token: False)


@pytest.mark.parametrize(
    "placeholder", ["<|reserved_special_token_9|>", "<unused3>", "<\uff5cplace\u2581holder\u2581no\u25810\uff5c>"]
)
def test_a_placeholder_is_taken_and_a_token_added_for_use_is_not(placeholder):
    assert chosen([placeholder, "<|sql|>", "<seat_reserved>"]) == 258
    assert chosen([placeholder, "<|sql|>"], spare_rows=2) == 260


def test_with_only_tokens_in_use_it_asks_for_the_key():
    for added, template in (["<|sql|>"], None), (["<unused3>"], "{{ '<unused3>' if tools }}"):
        with pytest.raises(UserError, match=r"drafter\.mask_token_id: .*added for some use"):
            chosen(added, template=template)


def test_a_real_tokenizers_own_idle_token_wins_over_the_users(run_config, tmp_path):
    tokenizer = AutoTokenizer.from_pretrained(tiny.SMOLLM)
    tokenizer.add_tokens(["<|sql|>"], special_tokens=True)
    tokenizer.save_pretrained(tmp_path)
    AutoConfig.from_pretrained(tiny.SMOLLM, vocab_size=len(tokenizer)).save_pretrained(tmp_path)
    config = load_config(run_config, [f"target.model={tmp_path}", "target.random_weights=true"])
    assert resolve_run(config, [0]).resolved.shape.mask_token_id == 16


def test_a_stopped_run_keeps_the_token_that_it_began_with(tmp_path, monkeypatch):
    monkeypatch.chdir(shutil.copytree(Path(__file__).parents[1] / "fixtures/released", tmp_path / "home"))
    checkpoints = Checkpoints(RunFolder(Path("stopped")))
    manifest = checkpoints.newest()
    shape, settings = manifest.shape.model_copy(update={"mask_token_id": 259}), {"drafter.mask_token_id": 259}
    manifest = manifest.model_copy(update={"shape": shape, "settings": manifest.settings | settings})
    write_manifest(checkpoints.path(2), manifest)
    run = resolve_run(load_config(Path("run.yaml"), ["output_dir=stopped"]), [0])
    assert (run.resolved.shape.mask_token_id, checkpoints.find_resume_point(run.checkpoint_settings)[0]) == (259, 2)
    assert resolve_run(load_config(Path("run.yaml"), ["output_dir=new"]), [0]).resolved.shape.mask_token_id == 258
