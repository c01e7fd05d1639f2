"""Programs that follow the docs of commit 878186c keep working."""

import inspect
import json
import re
import subprocess
import sys
from pathlib import Path

import pytest

import ds_dflash
from tests import tiny
from tests.jobs import REPOSITORY, Job
from tests.released import documented
from tests.released.conftest import PROMISES, STORED

pytestmark = [pytest.mark.slow, pytest.mark.usefixtures("folder_of_878186c")]
NO_DEFAULT = repr(inspect.Parameter.empty)
VARIANT_VALUES = [
    *("default_sizes", "default_loss", "sample_from_anchor", "free_sizes", "layer", "top_k", "architectures"),
    *("title", "method", "caveats", "vllm_scales_embedding"),
]


@pytest.mark.parametrize("name", PROMISES["parameters"])
def test_a_call_takes_its_arguments_and_needs_no_more(name):
    old = PROMISES["parameters"][name]
    new = documented.parameters(name)
    for position, (parameter, kind, default) in enumerate(old):
        if kind == "POSITIONAL_OR_KEYWORD":
            assert new[position][:2] == [parameter, kind]
        if kind.startswith("VAR_"):
            assert kind in [new_kind for _, new_kind, _ in new]
        elif default != NO_DEFAULT:
            assert [parameter, default] in [[new_name, new_default] for new_name, _, new_default in new]

    def required(parameters):
        return {each for each, kind, default in parameters if default == NO_DEFAULT and not kind.startswith("VAR_")}

    assert required(new) <= required(old)


def test_the_other_names_are_there():
    assert issubclass(ds_dflash.UserError, ValueError)
    assert re.fullmatch(r"\d+\.\d+\.\d+.*", ds_dflash.__version__)
    assert isinstance(ds_dflash.load_config("run.yaml"), ds_dflash.RunConfig)
    assert {"cache_tokens", "memory_share"} <= inspect.signature(documented.Engine).parameters.keys()


def test_a_variant_has_its_base_class_and_its_registry():
    base = documented.find("drafter.variants.dflash:DFlash")
    assert [name for name in VARIANT_VALUES if not hasattr(base, name)] == []
    assert documented.find("config.models:VARIANTS")["dflash"] == "ds_dflash.drafter.variants.dflash:DFlash"


@pytest.mark.parametrize("command", PROMISES["flags"])
def test_a_command_keeps_its_flags(command):
    assert set(documented.flags(command)) >= set(PROMISES["flags"][command])


@pytest.mark.parametrize("command", PROMISES["json_keys"])
def test_a_command_keeps_its_json_keys(command):
    assert set(documented.json_keys(command)) >= set(PROMISES["json_keys"][command])


def test_the_results_of_the_functions_keep_their_members():
    prepared = ds_dflash.prepare("run.yaml")
    assert len(prepared.train) + len(prepared.eval) > len(prepared.train) > 0
    assert prepared.stats.conversations == 20
    assert all(isinstance(note, str) for note in prepared.notes)
    report = ds_dflash.evaluate("target", "exports/dflash", "prompts.jsonl", limit=1, max_new_tokens=4)
    assert [key for key in PROMISES["json_keys"]["eval"] if "." not in key and not hasattr(report, key)] == []
    with ds_dflash.open_trainer("run.yaml") as trainer:
        assert isinstance(trainer, ds_dflash.Trainer)
        assert trainer.step()
        assert trainer.steps_done == 1


def test_the_module_runs_as_the_command():
    version = subprocess.check_output([sys.executable, "-m", "ds_dflash", "--version"], cwd=REPOSITORY, text=True)
    assert version.split() == ["ds-dflash", ds_dflash.__version__]


def test_every_config_key_is_read_and_keeps_its_value_in_the_papers_recipe():
    ds_dflash.load_config("finished/config.yaml")
    overrides = ["output_dir=whole/paper", "recipe=paper", "data.anchors_per_row=8", "proof.max_prompts=0"]
    overrides += ["drafter.sliding_window=null", "generate.timeout_s=600"]
    ds_dflash.fit(ds_dflash.load_config("run.yaml", overrides))
    resolved = documented.resolved_config("whole/paper")
    assert resolved.keys() >= set(PROMISES["config_keys"])
    assert resolved.items() >= (PROMISES["paper_config"] | {"proof.max_prompts": 0}).items()


@pytest.mark.parametrize("path", sorted(STORED.glob("ds_configs/*.yaml")), ids=lambda path: path.stem)
def test_a_released_config_passes_check(path):
    assert (REPOSITORY / "ds_configs" / path.name).exists()
    target = tiny.save_target(Path("deep"), num_hidden_layers=30)
    overrides = [f"target.model={target}", "data.prompts=prompts.jsonl", "data.train=null"]
    assert "ranks" in documented.printed(["check", "--config", f"ds_configs/{path.name}", *overrides])


def test_a_run_writes_its_files_metrics_and_result():
    result = ds_dflash.fit(ds_dflash.load_config("from_prompts.yaml", ["output_dir=new"]))
    assert [field for field in PROMISES["fit_result"] if not hasattr(result, field)] == []
    assert set(documented.output_files("new")) >= set(PROMISES["output_files"])
    assert set(documented.metric_names("new")) >= set(PROMISES["metric_names"])
    for name in ("warmup.json", "phase_seconds.json", "checkpoints/step-4/manifest.json"):
        old = documented.key_paths(json.loads(Path("finished", name).read_text()))
        assert documented.key_paths(json.loads(Path("new", name).read_text())) >= old
    report = json.loads(Path("new/proof.json").read_text())["steps"]["4"]
    assert report.keys() >= json.loads(Path("finished/proof.json").read_text())["steps"]["4"].keys()


def test_a_launch_writes_each_ranks_files_and_metrics():
    overrides = "topology.drafter_ranks=2", "proof.max_prompts=0"
    folder = Job(Path("run.yaml"), Path("new").absolute(), 3, overrides).start().wait().folder
    assert set(documented.output_files(folder)) >= set(PROMISES["launch_output_files"])
    assert set(documented.metric_names(folder)) >= set(PROMISES["launch_metric_names"])
