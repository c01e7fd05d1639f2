"""What older versions stored comes out of reading in today's form. tests/released resumes from it."""

import pytest

from ds_dflash import migrations
from ds_dflash.config.schema import RunConfig
from ds_dflash.run_folder import RunFolder
from ds_dflash.tracking.tracker import last_settings
from ds_dflash.training.checkpoints.storage import read_manifest
from tests.jobs import REPOSITORY

FIXTURES = REPOSITORY / "tests/fixtures"
# As version 0.2.0 gave them. Exports that it wrote from such checkpoints hold these IDs.
RUN_IDS = {
    "format-1/step-2": "4ba3bef122181cd8353ae44840087917",
    "released/stopped/checkpoints/step-2": "5a4397622e9e212c7d681cb6a87660e4",
    "stopped_on_logs/53fb72a/stopped/checkpoints/step-2": "bbf4dafe950c319627048177f924b38b",
    "878186c/stopped/checkpoints/step-2": "4803c96d8c644e95bf5b121220820831",
}


@pytest.mark.parametrize("checkpoint", RUN_IDS)
def test_a_checkpoint_has_every_key_of_today_and_keeps_its_run_id(checkpoint):
    manifest = read_manifest(FIXTURES / checkpoint)
    assert manifest.settings.keys() >= set(RunConfig.value_keys())
    assert manifest.run_id == RUN_IDS[checkpoint]


def test_a_run_of_the_first_version_had_the_papers_recipe():
    run = FIXTURES / "released/stopped"
    for settings in (read_manifest(run / "checkpoints/step-2").settings, last_settings(RunFolder(run))):
        assert (settings["recipe"], settings["train.lr_schedule"], settings["loss.features"]) == ("paper", "cosine", 0)


def test_only_a_proof_that_names_its_batch_sizes_keeps_its_figures():
    record = {"measured": {"run": "r", "batch_sizes": [1]}, "steps": {"2": {"speedup": 2.0, "serving": [{}]}}}
    upgraded = migrations.upgrade_proof(record)
    assert upgraded["steps"] == {"2": {"speedup": 2.0, "serving": [{"context_limit": None}], "by_depth": []}}
    upgraded["steps"]["2"] |= {"serving": [{"context_limit": 300}], "by_depth": [{"rounds": 1}]}
    assert migrations.upgrade_proof(upgraded) == upgraded
    assert migrations.upgrade_proof(record | {"measured": {"run": "r"}})["steps"] == {}
