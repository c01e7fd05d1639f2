"""A launch whose target writes its own prompts."""

import json
import os
import signal

import pytest
import yaml

import ds_dflash
from ds_dflash.config.load import load_config
from ds_dflash.errors import UserError
from ds_dflash.generation.synthetic.store import TryStore
from tests.generation.writer import save_babbler
from tests.jobs import Job


def kill_at_fifth_try(rank):
    add = TryStore.add
    made = []

    def add_or_die(store, *arguments):
        made.append(arguments)
        if len(made) == 5:
            os.kill(os.getpid(), signal.SIGKILL)
        add(store, *arguments)

    TryStore.add = add_or_die


def test_a_model_and_a_number_are_a_whole_config_and_a_kill_resumes_on_other_ranks(run_config, tmp_path, capsys):
    tree = yaml.safe_load(run_config.read_text())
    tree["target"]["model"] = str(save_babbler(tmp_path / "target"))
    tree["data"] |= {"train": None, "synthetic_prompts": 40}
    tree["drafter"] |= {"num_layers": 1, "target_layer_ids": [0]}
    tree["train"] |= {"max_steps": 1, "rows_per_step": 2}
    tree["generate"] = {"max_new_tokens": 8, "batch_size": 4}
    config = tmp_path / "run.yaml"
    config.write_text(yaml.safe_dump(tree))
    ds_dflash.generate(load_config(config, [f"output_dir={tmp_path / 'alone'}", "generate.batch_size=16"]))

    folder = tmp_path / "out"
    Job(config, folder, 2, hook=kill_at_fifth_try).start().wait(succeeds=False)
    assert any(folder.glob("prompts.jsonl.progress/*.log"))
    assert not (folder / "prompts.jsonl").exists()
    ds_dflash.fit(load_config(config, [f"output_dir={folder}"]))
    output = "".join(capsys.readouterr())
    for name in ("prompts.jsonl", "synthetic_responses.jsonl"):
        assert (folder / name).read_bytes() == (tmp_path / "alone" / name).read_bytes()
    assert "40 model-generated prompts, on a broad mix" in output
    assert "prompts" in json.loads((folder / "phase_seconds.json").read_text())["seconds"]
    card = (folder / "drafter" / "README.md").read_text()
    assert "40 model-generated prompts" in card and "no figure here is of real prompts" in card
    with pytest.raises(UserError, match=r"(?s)has trained with other prompts.*was 40, is 41"):
        ds_dflash.check(load_config(config, [f"output_dir={folder}", "data.synthetic_prompts=41"]))
