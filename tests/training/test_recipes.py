"""The tuned recipe, its scaled features, and a run that goes on."""

import json

import pytest
import torch
import yaml

import ds_dflash
from ds_dflash import cli, migrations
from ds_dflash.config.load import flatten, load_config, validate_config
from ds_dflash.config.models import LossConfig
from ds_dflash.config.schema import RunConfig
from ds_dflash.config.section import Tuned
from ds_dflash.distributed.routing import Item
from ds_dflash.exports.files import load_drafter, read_weights
from ds_dflash.run.monitor import split_hint
from ds_dflash.run.resolve import resolve_run
from ds_dflash.run.through_launcher import launched_config
from ds_dflash.run_folder import RunFolder
from ds_dflash.training import defaults
from ds_dflash.training.checkpoints.folder import Checkpoints
from ds_dflash.training.checkpoints.storage import Reader, read_manifest
from ds_dflash.training.defaults import Recipe
from ds_dflash.training.features import channel_sizes
from tests.jobs import REPOSITORY, Job, distance, final_weights, rewind

pytestmark = pytest.mark.slow
TUNED = "recipe=tuned", "drafter.variant=dflash2", "checkpoint.every_steps=1", "checkpoint.keep=12"
BARE = {"target": {"model": "m"}, "data": {"train": "d"}}


@pytest.fixture
def bare_config(run_config, tmp_path):
    """It gives nothing that a recipe decides."""
    tree = yaml.safe_load(run_config.read_text()) | {"output_dir": str(tmp_path / "out")}
    del tree["recipe"]
    tree["train"] = {"max_steps": 2, "precision": "fp32"}
    del tree["data"]["anchors_per_row"]
    (tmp_path / "bare.yaml").write_text(yaml.safe_dump(tree))
    return tmp_path / "bare.yaml"


def test_tuned_fills_in_only_what_is_left_out(bare_config):
    def settings(*overrides):
        return resolve_run(load_config(bare_config, overrides), [0]).resolved.settings

    paper, tuned = settings("recipe=paper", "data.anchors_per_row=16"), settings()
    filled = {key for key in tuned if tuned[key] != paper[key]} - {"recipe"}
    assert {"train.lr", "train.optimizer", "train.rows_per_step", "loss.kl", "data.anchors_per_row"} < filled
    # The reference gives these keys' defaults from their marks.
    marked = {key for key, field in RunConfig.dotted_fields() if any(type(mark) is Tuned for mark in field.metadata)}
    assert filled - marked == {"train.lr_warmup_steps"}
    # A value that is given stays, also where it is the schema's default.
    for key in filled - {"train.lr_warmup_steps", "loss.kl"}:
        assert settings(f"{key}={json.dumps(paper[key])}")[key] == paper[key]
    assert settings("loss.ce=1")["loss.kl"] == settings("drafter.variant=dspark")["loss.kl"] == 0


def test_what_is_left_out_stays_so_on_the_way_to_the_ranks(bare_config):
    config = load_config(bare_config, ["recipe=paper"]).model_copy(update={"recipe": "tuned"})
    assert "muon at" in ds_dflash.check(config, ranks=1)
    sent = validate_config(yaml.safe_load(launched_config(config)))
    assert resolve_run(sent, [0]).resolved.train.scale_features


def test_more_data_gets_larger_steps_and_a_wider_drafter_a_lower_rate():
    def chosen(rows, width, drafters=1):
        return Recipe(validate_config(BARE), {}).train(rows, drafters, width)

    few, many = chosen(500, 4096), chosen(400_000, 4096)
    assert (few.rows_per_step, many.rows_per_step, chosen(400_000, 4096, 8).rows_per_step) == (2, 59, 64)
    assert chosen(500, 1024).lr == pytest.approx(2 * few.lr, rel=0.05)
    assert many.lr < few.lr
    assert few.momentum < many.momentum < 1


def test_check_says_when_a_step_is_too_large_for_the_data(bare_config):
    def shown(ranks, *overrides):
        return " ".join(ds_dflash.check(load_config(bare_config, ["data.row_tokens=512", *overrides]), ranks).split())

    assert "suit so little data" not in shown(1)
    crowded = shown(8, "topology.colocate=true")
    assert "A step has 4,096 tokens" in crowded
    assert "or train.rows_per_step" in crowded
    assert "A step has 4,096 tokens" in shown(1, "train.rows_per_step=8")
    assert "suit so little data" not in shown(8, "topology.colocate=true", "data.row_tokens=96")
    assert "suit so little data" not in shown(8, "topology.colocate=true", "recipe=paper", "train.rows_per_step=8")


def test_neither_plan_nor_the_hint_advises_a_step_that_is_too_large(bare_config, capsys):
    def advised(recipe):
        settings = [f"recipe={recipe}", "data.row_tokens=256", "data.anchors_per_row=16", "train.rows_per_step=3"]
        assert cli.main(["plan", "--config", str(bare_config), "--ranks", "8", "--gpu", "h100", *settings]) == 0
        plan, _, best = capsys.readouterr().out.partition("Best: ")
        run = resolve_run(load_config(bare_config, settings), [0] * 8)
        hint = split_hint(run.resolved, run.topology, run.stats.rows, 10, 0.8, 0)
        return "weaker" in plan, load_config(bare_config, best.split()).train.rows_per_step > 4, hint or ""

    warned, larger, hint = advised("paper")
    assert (warned, larger, "train.rows_per_step=6" in hint) == (False, True, True)
    warned, larger, hint = advised("tuned")
    assert (warned, larger, "train.rows_per_step=6" in hint) == (True, False, False)


def test_the_gsm8k_config_takes_the_same_steps_on_one_gpu_and_on_eight():
    config = load_config(REPOSITORY / "ds_configs/gsm8k.yaml")
    rows = 1_800_000 // config.data.row_tokens
    one, eight = (Recipe(config, {}).train(rows, drafters, 576) for drafters in (1, 3))
    assert one.rows_per_step == eight.rows_per_step
    assert eight.rows_per_step <= defaults.max_harmless_rows_per_step(config.recipe, rows, config.data.row_tokens)


def test_a_resumed_run_keeps_the_values_that_it_began_with(bare_config, monkeypatch):
    config = load_config(bare_config)
    ds_dflash.fit(config)
    began = Checkpoints(config.folder).newest().settings
    monkeypatch.setattr(LossConfig.model_fields["weights"], "metadata", [Tuned("decay")])
    monkeypatch.setattr(defaults, "_MIN_STEPS_PER_EPOCH", 1000)
    longer = load_config(bare_config, ["train.max_steps=1000"])
    now = resolve_run(longer, [0]).checkpoint_settings
    assert {key for key in now if now[key] != began[key]} == {"train.max_steps", "steps"}
    afresh = resolve_run(
        longer.model_copy(update={"output_dir": config.output_dir.with_name("new")}), [0]
    ).checkpoint_settings
    assert {"loss.weights", "train.lr", "train.lr_warmup_steps"} < {key for key in now if now[key] != afresh[key]}


def test_a_run_under_way_keeps_the_loss_that_it_began_with(bare_config):
    earlier = {"ce": 1, "kl": 2, "top_k": 8, "features": 6, "labels": "data"}
    began = resolve_run(load_config(bare_config, [f"loss.{key}={value}" for key, value in earlier.items()]), [0])
    config, shape = load_config(bare_config), began.resolved.shape
    assert Recipe(config, began.checkpoint_settings).loss(shape) == began.resolved.loss
    afresh = Recipe(config, {}).loss(shape)
    assert (afresh.ce, afresh.kl, afresh.top_k, afresh.features, afresh.labels) == (0.5, 4, 32, 16, "target")


def test_a_run_that_began_before_a_key_existed_keeps_its_default(bare_config):
    config = load_config(bare_config)
    run = resolve_run(config, [0])
    stored = {key: value for key, value in run.checkpoint_settings.items() if key != "loss.features"}
    saved = migrations.upgrade_settings(stored, flatten(validate_config(BARE)))
    assert run.resolved.loss.features > 0 == Recipe(config, saved).loss(run.resolved.shape).features


@pytest.mark.parametrize("more", ["loss.kl=1", "drafter.variant=dflash2"])
def test_soft_labels_need_a_selector_and_the_targets_probabilities(run_config, more):
    with pytest.raises(ds_dflash.UserError, match=r"loss\.selector_soft needs"):
        resolve_run(load_config(run_config, ["loss.selector_soft=0.5", more]), [0])


def test_the_first_logits_are_small_and_the_first_step_is_gentle_on_the_convolutions(bare_config):
    def after_a_step(*overrides):
        with ds_dflash.open_trainer(load_config(bare_config, ["drafter.variant=dflash2", *overrides])) as trainer:
            drafter, head = trainer._role.drafter, trainer._role.objective.head.weight
            spread = (drafter.norm(torch.randn(99, head.shape[1])) @ head.T).std().item()
            trainer.step()
            return spread, drafter.layers[0].mlp_conv.kernel_projection.weight.norm().item()

    spread, moved = after_a_step()
    assert spread == pytest.approx(0.6, rel=0.1)
    assert moved == pytest.approx(0.3 * after_a_step("train.conv_lr_share=1")[1], rel=1e-3)


def test_a_run_on_answered_chats_is_tuned_and_proven_by_default(bare_config):
    tree = yaml.safe_load(bare_config.read_text()) | {"generate": {"max_new_tokens": 4}}
    del tree["proof"]
    result = ds_dflash.fit(tree)
    assert "| `recipe` | tuned |" in (result.drafter / "README.md").read_text()
    assert result.decoded_accepted_length >= 1


def test_a_run_of_the_papers_recipe_goes_on_with_it_though_its_config_names_none(train, run_config, tmp_path):
    whole = train(1, "checkpoint.every_steps=3").folder
    tree = yaml.safe_load(run_config.read_text()) | {"output_dir": rewind(whole, tmp_path / "out", 3)}
    del tree["recipe"]
    assert "adamw at 0.003" in ds_dflash.check(tree, ranks=1)
    named = tree | {"recipe": "paper"}
    assert ds_dflash.plan(tree, ranks=1, gpu="h100") == ds_dflash.plan(named, ranks=1, gpu="h100")
    with pytest.raises(ds_dflash.UserError, match="recipe was 'paper', now 'tuned'"):
        ds_dflash.check(tree | {"recipe": "tuned"}, ranks=1)
    ds_dflash.fit(tree)
    assert distance(final_weights(tmp_path / "out"), final_weights(whole)) == 0


def test_muon_takes_the_convolutions_matrices_but_not_the_tables(train):
    stored = Reader(Checkpoints(RunFolder(train(1, *TUNED).folder)).path(6))._pieces
    with_muon = {name for kind, name in stored if kind == "momentum"}
    assert {"fc.weight", "layers.0.mlp_conv.kernel_projection.weight", "feature_head.weight"} < with_muon
    assert not any("feature_head" in name for name in read_weights(str(train(1, *TUNED).folder / "drafter")))
    assert not any("codebook" in name or "base_kernel" in name for name in with_muon)


def test_a_channels_size_ignores_outliers_and_has_a_floor():
    features = torch.tensor([0.0, 1.1, -3.7, 4.2, 300]).repeat(1, 9, 1)
    features[0, 0] = 1e4
    assert channel_sizes(features).tolist() == [[[0.25, 1, 4, 4, 256]]]


@pytest.mark.parametrize("precision", ["fp32", "bf16"])
def test_the_export_computes_from_raw_states_exactly_what_training_did_from_scaled_ones(bare_config, precision):
    config = load_config(bare_config, [f"train.precision={precision}"])
    with ds_dflash.open_trainer(config) as trainer:
        trainer.train()
        raw = trainer._features._source.fetch(Item(3)).features.transpose(0, 1).flatten(1).clone()
        scaled = trainer._features.fetch(Item(3)).features.transpose(0, 1).flatten(1)
        trained = trainer._role.drafter.fc(scaled)
    assert 0.7 < scaled.abs().median() < 1.4 and not torch.equal(raw, scaled)
    folder = ds_dflash.export(Checkpoints(config.folder).path(2), config.output_dir / "drafter")
    assert torch.equal(load_drafter(folder, dtype=raw.dtype).fc(raw), trained)


def test_states_that_cannot_be_measured_are_refused(bare_config):
    with ds_dflash.open_trainer(bare_config) as trainer:
        trainer._features._source.target.compute = lambda item, incoming, payload: payload.features.fill_(torch.nan)
        with pytest.raises(ds_dflash.UserError, match="cannot measure the target's hidden states"):
            trainer.step()


def test_scaled_features_do_not_depend_on_the_split_and_resume_on_another(train, run_config, tmp_path):
    whole, split = train(1, *TUNED).folder, train(3, *TUNED, "topology.drafter_ranks=2").folder
    assert distance(final_weights(split), final_weights(whole)) < 0.01
    moved = Job(run_config, rewind(split, tmp_path / "moved", 3), 1, TUNED).start().wait().folder
    assert distance(final_weights(moved), final_weights(whole)) < 0.01


def test_a_tuned_warm_start_begins_with_the_exports_function(train):
    source = train(1).folder / "drafter"
    start = "recipe=tuned", f"drafter.init_from={source}", "topology.drafter_ranks=2"
    job = train(3, *start, "train.lr=1e-12", "train.max_steps=1")
    assert distance(final_weights(job.folder), read_weights(str(source))) < 1e-6
    assert job.metric("eval/loss")[1] == pytest.approx(job.metric("eval/loss")[0], rel=1e-5)


def test_a_run_made_longer_before_its_fall_is_the_longer_run(train, run_config, tmp_path):
    longer = *TUNED, "train.max_steps=9"
    job = Job(run_config, rewind(train(1, *TUNED).folder, tmp_path / "out", 3), 1, longer).start().wait()
    assert distance(final_weights(job.folder), final_weights(train(1, *longer).folder)) == 0


def test_a_finished_run_goes_on_with_its_optimizer(bare_config):
    first = ds_dflash.fit(bare_config)
    before = read_weights(str(first.drafter))
    second = ds_dflash.fit(load_config(bare_config, ["train.max_steps=null", "train.epochs=1"]))
    manifest = read_manifest(Checkpoints(RunFolder(second.drafter.parent)).path(second.steps))
    assert manifest.updates == second.steps > first.steps
    assert second.mlflow_run_id == first.mlflow_run_id
    assert distance(read_weights(str(second.drafter)), before) > 0.01
