"""A mistake in a config gets one message that names the key, before any weights load."""

import json
from pathlib import Path
from types import NoneType
from typing import get_args, get_type_hints

import pytest
from pydantic import ValidationError

from ds_dflash.config.deepspeed import engine_settings, read_deepspeed
from ds_dflash.config.load import dump_settings, load_config
from ds_dflash.config.reference import reference
from ds_dflash.errors import UserError
from ds_dflash.run.resolve import resolve_run
from ds_dflash.run_folder import RunFolder
from ds_dflash.training.checkpoints.folder import Checkpoints
from ds_dflash.training.checkpoints.storage import read_manifest, write_manifest
from ds_dflash.training.resolved import ResolvedConfig
from tests import tiny
from tests.jobs import REPOSITORY, rewind

EIGHT = [0] * 8


def for_deepspeed(config, drafters):
    return engine_settings(read_deepspeed(config), config.train, drafters)


def test_only_the_target_and_the_data_are_required(tmp_path, tiny_target, chats):
    path = tmp_path / "run.yaml"
    path.write_text(f"target: {{model: {tiny_target()}}}\ndata: {{train: {chats}}}\ntrain:\n")
    run = resolve_run(load_config(path), EIGHT)
    config = run.resolved
    assert (len(run.topology.targets), len(run.topology.drafters), config.train.rows_per_step) == (5, 3, 3)
    assert (config.shape.num_layers, config.shape.block_size, config.shape.intermediate_size) == (5, 16, 64)
    assert (config.recipe, config.train.optimizer, config.loss.kl) == ("tuned", "muon", 4)
    assert run.config.proof_prompts == 200
    paper = resolve_run(load_config(path, ["recipe=paper"]), EIGHT).resolved
    assert (paper.train.optimizer, paper.train.rows_per_step, paper.loss.kl) == ("adamw", 24, 0)
    assert (paper.loss.ce, paper.loss.gamma, paper.train.lr, paper.target_precision) == (1, 7, 6e-4, "bf16")
    with pytest.raises(ValidationError, match="frozen"):
        config.train.lr = 1

    assert run.config == load_config(path)
    path.write_text(dump_settings(run.config_settings))
    assert resolve_run(load_config(path), EIGHT).config_settings == run.config_settings


def test_overrides_are_yaml_but_names_stay_text(run_config):
    overrides = ["train.lr=1e-4", "drafter.target_layer_ids=[0, 2]", "output_dir=007", "mlflow.experiment=no #1: x"]
    config = load_config(run_config, overrides)
    assert (config.train.lr, config.drafter.target_layer_ids) == (1e-4, (0, 2))
    at_home = load_config(run_config, ["output_dir=~/run", "target.model=~/model", "drafter.init_from=12"])
    assert (at_home.output_dir, Path(at_home.target.model)) == (Path.home() / "run", Path.home() / "model")
    assert at_home.drafter.init_from == "12"
    assert (config.output_dir, config.mlflow.experiment) == (Path("007"), "no #1: x")


def test_the_resolved_config_has_no_gaps(run_config):
    optional = {name for name, kind in get_type_hints(ResolvedConfig).items() if NoneType in get_args(kind)}
    assert optional == {"init_from"}
    config = resolve_run(load_config(run_config), [0]).resolved
    for section in config.train, config.loss, config.checkpoint:
        fields = type(section).model_fields.items()
        optional = {name for name, field in fields if NoneType in get_args(field.annotation)}
        assert optional <= {"every_minutes"}  # There null means never, and is no gap.
        assert None not in section.model_dump().values()


@pytest.mark.parametrize(
    ("override", "message"),
    [
        ("train.max_step=3", "train.max_step: unknown key; did you mean train.max_steps"),
        ("lr=0.1", "did you mean train.lr"),
        ("train.learning_rate=0.1", "did you mean train.lr"),
        ("checkpoint.keep=yes", "checkpoint.keep: is no switch"),
        ("train.max_steps=0100", "would be read as octal"),
        ("loss.top_k=8", "loss.top_k has no effect without loss.kl or loss.tv"),
        ("trian.lr=0.1", "did you mean train"),
        ("train.lr=-1", "train.lr: must be greater than 0"),
        ("train.lr=.nan", "train.lr: must be a finite number"),
        ("train.precision=fp16", "train.precision: must be 'fp32', 'bf16' or 'fp8'"),
        ("train=3", "train: must be a section"),
        ("train.lr", "section.key=value"),
        ("loss.ce=0", "loss: every term has weight 0"),
        ("target.model=/nowhere/model", "target.model: no model config loads"),
        ("train.rows_per_step=4", r"train.rows_per_step \(4\) must be a multiple of the 3 drafter ranks; set it to 6"),
        ("train.rows_per_step=4", "for 8 ranks in all, which `check` takes from --ranks"),
        ("topology.target_ranks=8", "topology.target_ranks=8 needs 9 ranks, but the launch has 8"),
        ("topology={target_ranks: 5, target_stages: 2}", "multiple of topology.target_stages"),
        ("topology={colocate: true, drafter_ranks: 4}", "topology: colocate .* Pass topology.drafter_ranks=null$"),
        ("topology={colocate: true, target_stages: 2}", "Pass topology.target_stages=1$"),
        ("topology.colocate=true", "multiple of the 8 drafter ranks; .* or make the number of ranks a divisor"),
        ("topology.target_stages=6", "topology.target_stages must be at most 5"),
        ("warmup.order=[[0, 1], [1, 9]]", r"missing: \[2, 3, 4, 5, 6, 7\]; repeated: \[1\]; not launched: \[9\]"),
        ("drafter.target_layer_ids=[1, 5]", "drafter.target_layer_ids.*from 0 to 4"),
        ("drafter.target_layer_ids=[-1, 2]", "drafter.target_layer_ids"),
        ("drafter.target_layer_ids=[2, 2]", "drafter.target_layer_ids"),
        ("drafter.target_layer_ids=[]", "drafter.target_layer_ids"),
        ("drafter.mask_token_id=257", "drafter.mask_token_id: token 257 is the tokenizer's"),
        ("drafter.mask_token_id=64", "drafter.mask_token_id: token 64 occurs in the data"),
        ("drafter.mask_token_id=288", "drafter.mask_token_id must be below"),
        ("drafter.num_heads=3", "multiple of drafter.num_kv_heads"),
        ("drafter.sliding_window=2", "at least drafter.block_size"),
        ("drafter.markov_rank=8", "belongs to drafter.variant=dspark"),
        ("data.anchors_per_row=200", "data.anchors_per_row must be at most"),
        ("deepspeed=/nowhere.json", "deepspeed: cannot read"),
        ("deepspeed={gradient_clipping: 5}", "gradient_clipping is 5, but train.max_grad_norm makes it 1.0"),
        ("deepspeed={bf16: {enabled: true}}", "bf16.enabled is True, but train.precision"),
        ("deepspeed={optimizer: {type: Muon}}", "'optimizer' clashes with train.optimizer"),
        ("deepspeed={gradient_predivide_factor: n/a}", "gradient_predivide_factor: must be a valid number"),
        ("deepspeed={data_types: {grad_accum_dtype: fp23}}", "deepspeed: data_types: .*not 'fp23'"),
        ("deepspeed={gradient_predivide_factor: .inf}", "gradient_predivide_factor: must be a finite number"),
        ("generate.fp8_cache=sometimes", "^generate.fp8_cache: must be true or false.*or must be 'always'"),
        ("data.train=[a, {path: b, weight: n/a}]", "^data.train: source 2, weight: must be a valid number[^;]*$"),
        ("data.train=[a, 3]", "^data.train: must be a section with keys, not 3$"),
        ("generate.extra_body={min_p:0.1}", "generate.extra_body: 'min_p:.*' is one key with no value"),
        ("s\udce9ed=1", "A key: .* not 's.udce9ed'"),
        ("train={lr:0.1}", "train.lr:.* a colon and a space"),
        ("deepspeed={zero_optimisation: {}}", "did you mean zero_optimization"),
        ("deepspeed={zero_optimization: {stage: 3}}", "set it to 1 or 2"),
        ("deepspeed={zero_optimization: {offload_optimizer: {device: cpu}}}", "offload_optimizer is not supported"),
    ],
)
def test_a_mistake_names_its_key(run_config, override, message):
    with pytest.raises(UserError, match=message):
        resolve_run(load_config(run_config, [override]), EIGHT)


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("", "target.model: required"),
        ("train.lr: 1", "train.lr: unknown key; only an override has dots. .* put 'lr' inside 'train'"),
        ("seed: !!bool perhaps", "not valid YAML"),
        ("seed: 1\nseeds: 2024-13-01", "line 2 is not valid YAML: this is no timestamp"),
        ("seed: *a", "line 1 .* put it in quotes"),
        ('seed: "\\UFFFFFFFF"', "not valid YAML"),
        ("- a", "must hold sections"),
        ("seed: 1\ntrain:\n\tlr: 1", "line 3 is not valid YAML"),
        ("train: {lr: 1}\ntrain: {epochs: 1}", "line 2 is not valid YAML: 'train' is given twice"),
        ("seed: !!python/object/apply:os.getcwd []", "not valid YAML"),
    ],
)
def test_a_broken_file_is_located(tmp_path, text, message):
    (tmp_path / "run.yaml").write_text(text)
    with pytest.raises(UserError, match=message):
        load_config(tmp_path / "run.yaml")


def test_a_top_k_that_a_term_uses_or_a_run_began_with_is_kept(run_config, train, tmp_path):
    assert (
        resolve_run(load_config(run_config, ["loss.top_k=8", "drafter.variant=dspark"]), [0]).resolved.loss.top_k == 8
    )
    checkpoint = Checkpoints(RunFolder(rewind(train(1).folder, tmp_path, 6))).path(6)
    manifest = read_manifest(checkpoint)
    write_manifest(checkpoint, manifest.model_copy(update={"settings": manifest.settings | {"loss.top_k": 8}}))
    assert (
        resolve_run(load_config(run_config, ["loss.top_k=8", f"output_dir={tmp_path}"]), [0]).resolved.loss.top_k == 8
    )


def test_the_deepspeed_file_may_be_at_home_and_overridden_key_by_key(run_config, tmp_path, monkeypatch):
    monkeypatch.setenv("HOME", str(tmp_path))
    (tmp_path / "zero.json").write_text('{"zero_optimization": {"stage": 1, "overlap_comm": true}}')
    (tmp_path / "run.yaml").write_text(f"{run_config.read_text()}deepspeed: ~/zero.json")
    for path, named in (("~/run.yaml", []), (run_config, ["deepspeed=~/zero.json"])):
        assert load_config(path, named).deepspeed == tmp_path / "zero.json"
        changed = load_config(path, [*named, "deepspeed.zero_optimization.stage=2"])
        assert changed.deepspeed == {"zero_optimization": {"stage": 2, "overlap_comm": True}}
    (tmp_path / "zero.json").write_text('{"zero_optimization": {"stage": 2}, "zero_optimization": {}}')
    with pytest.raises(UserError, match="'zero_optimization' is given twice"):
        read_deepspeed(load_config("~/run.yaml"))


def test_a_quoted_switch_reaches_deepspeed_as_a_switch(run_config):
    config = load_config(run_config, ["deepspeed={prescale_gradients: 'false'}"])
    assert for_deepspeed(config, 1)["prescale_gradients"] is False


def test_a_size_may_be_written_as_in_deepspeeds_docs(run_config):
    config = load_config(run_config, ["deepspeed.zero_optimization.reduce_bucket_size=5e8"])
    assert for_deepspeed(config, 1)["zero_optimization"]["reduce_bucket_size"] == 500_000_000


def test_a_config_written_as_json_keeps_its_emoji(tmp_path):
    data = {"train": "d", "system": "Be kind \U0001f44d", "template_args": {"\U0001f44d": "\U0001f44d"}}
    (tmp_path / "run.json").write_text(json.dumps({"target": {"model": "m"}, "data": data}))
    assert load_config(tmp_path / "run.json").data.model_dump(include=set(data)) == data


def test_aliases_and_merges_are_read(run_config, tmp_path):
    more = "failure: &wait {timeout_s: 007}\nwarmup: {<<: *wait, order: leaders}\ngenerate: {<<: *wait, timeout_s: 9}"
    (tmp_path / "run.yaml").write_text(run_config.read_text() + more)
    config = load_config(tmp_path / "run.yaml")
    assert (config.failure.timeout_s, config.warmup.timeout_s, config.generate.timeout_s) == (7, 7, 9)


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16"])
def test_a_config_saved_on_windows_is_the_same(run_config, tmp_path, encoding):
    (tmp_path / "run.yaml").write_text(run_config.read_text(), encoding, newline="\r\n")
    assert load_config(tmp_path / "run.yaml") == load_config(run_config)


def test_the_mask_token_is_an_unused_row(run_config, tmp_path):
    assert resolve_run(load_config(run_config), [0]).resolved.shape.mask_token_id == 258
    full = tiny.save_target(tmp_path / "full", vocab_size=258)
    with pytest.raises(UserError, match="no spare row and no unused special token"):
        resolve_run(load_config(run_config, [f"target.model={full}"]), [0])
    # Its vocabulary has no spare row either, but it has special tokens that chats never use.
    shape = resolve_run(
        load_config(run_config, [f"target.model={tiny.SMOLLM}", "drafter.target_layer_ids=null"]), [0]
    ).resolved.shape
    assert (shape.mask_token_id, shape.pad_token_id, shape.eos_token_id) == (16, 2, 2)
    assert shape.target_layer_ids == (1, 8, 14, 20, 27)
    assert shape.rope_parameters == {"rope_type": "default", "rope_theta": 100000}


@pytest.mark.parametrize("path", sorted(REPOSITORY.glob("ds_configs/*.yaml")), ids=lambda path: path.name)
@pytest.mark.parametrize("zero", [1, 2])
def test_the_shipped_configs_are_valid(path, zero):
    config = load_config(path, ["train.rows_per_step=24", *([f"deepspeed={path.parent}/zero2.json"] * (zero == 2))])
    settings = for_deepspeed(config, drafters=3)
    assert (settings["zero_optimization"]["stage"], settings["gradient_accumulation_steps"]) == (zero, 8)


def test_the_reference_is_the_schemas():
    assert (REPOSITORY / "docs/config.md").read_text() == reference()
