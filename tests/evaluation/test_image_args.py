"""The image settings with which ``eval`` measures a drafter."""

import json
import shutil
from contextlib import ExitStack

import pytest
from transformers import AutoConfig

import ds_dflash
from ds_dflash.config.evaluation import validate_options
from ds_dflash.evaluation.runner import _Evaluation
from ds_dflash.training.checkpoints import storage
from tests.image_server import SMALL
from tests.released.conftest import FIXTURES, STORED

LARGE = {"size": {"longest_edge": 4096}}


def checkpoint_with(image_args, folder):
    shutil.copytree(STORED / "finished/checkpoints/step-4", folder)
    document = json.loads((folder / storage.MANIFEST).read_text())
    document["checkpoint"]["settings"]["target.image_args"] = image_args
    document["hash"] = storage._hash_json(document["checkpoint"])
    (folder / storage.MANIFEST).write_text(json.dumps(document))
    return folder


def test_eval_takes_the_image_settings_of_training_unless_it_is_given_others(tmp_path):
    def measured_with(*drafters, **flags):
        given = {"target": FIXTURES / "released/target", "prompts": STORED / "prompts.jsonl", "max_new_tokens": 4}
        with ExitStack() as cleanup:
            evaluation = _Evaluation(validate_options(given | flags | {"drafter": list(drafters)}), cleanup)
        return evaluation._workload.target.config.image_args

    checkpoint = checkpoint_with(SMALL, tmp_path / "small")
    export = ds_dflash.export(checkpoint, tmp_path / "export")
    released = STORED / "finished/drafter"
    assert AutoConfig.from_pretrained(export).model_type == "qwen3"
    assert measured_with(export) == measured_with(checkpoint) == measured_with(released, export) == SMALL
    assert measured_with(released) is None
    assert measured_with(export, image_args={}) == {}
    assert measured_with(export, config=STORED / "run.yaml") == SMALL

    other = checkpoint_with(LARGE, tmp_path / "large")
    assert measured_with(export, other, image_args=LARGE) == LARGE
    with pytest.raises(ds_dflash.UserError, match=r"256.*4096.*--image-args"):
        measured_with(export, other)
