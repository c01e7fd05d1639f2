"""LiLiCorr from its config to its export. tests/target/test_quantised.py compares its scores with ModelOpt's."""

import copy
import json
from pathlib import Path

import numpy as np
import pytest
import torch
import yaml
from safetensors.torch import load_file

import ds_dflash
from ds_dflash.compiler import Compiler
from ds_dflash.config.load import validate_config
from ds_dflash.data.rows.row import Row
from ds_dflash.decoding.engine import Engine
from ds_dflash.drafter import slots as slots_module
from ds_dflash.drafter.model import Drafter
from ds_dflash.errors import UserError
from ds_dflash.exports.files import load_drafter
from ds_dflash.kernels.paged import PAGE
from ds_dflash.kernels.tiles import NARROWEST_HEAD
from ds_dflash.planning.memory import DecodingMemory
from ds_dflash.target.model import Target
from ds_dflash.training.checkpoints.storage import SERVED_LENGTH
from ds_dflash.training.resolved import Resolver
from tests.drafters import Case, relative_error
from tests.saved_drafters import (
    LILICORR,
    PROMPT,
    export,
    make_drafter,
    make_shape,
    propose,
    propose_with,
    random_features,
)
from tests.scripted import alone, script_drafts
from tests.target.checkpoints import edit_json

SOFT = {"ce": 1, "kl": 2, "selector_soft": 0.67, "top_k": 30}


def small_case(loss=None, top_k=4, head_dim=12, **options):
    """Its head's weights are far enough from a new one's that it does not always take the first candidate."""
    shape = make_shape("lilicorr", vocab_size=96, mask_token_id=95, lilicorr_candidate_topk=top_k, head_dim=head_dim)
    case = Case(shape, loss, **options)
    for weight in case.drafter.lilicorr.parameters():
        weight.data += torch.randn(weight.shape, dtype=torch.float64).to(weight) / 2
    return case


def steer(case, anchor, ranks):
    """Make the tokens after ``anchor`` the candidates of these ranks. A rank may be too low for a candidate."""
    states = case.objective.slot_states(case.features, case.batch(anchors=[anchor]))[:3, :32]
    order = (states @ case.head.T).argsort(1, descending=True)
    case.row.tokens[anchor + 1 : anchor + 4] = order[range(3), ranks].numpy()


def test_training_judges_the_tokens_that_a_decoder_drafts():
    case = small_case(blocks=1)
    case.row = Row(case.row.tokens, np.append(np.arange(20), np.arange(28)), np.ones(48, bool))
    for anchor in range(21, 44, 4):
        features = case.features[:, 20:anchor]
        draft, _ = propose_with(case.drafter, case.embedding, case.head, features, case.row.tokens[anchor])
        case.row.tokens[anchor + 1 : anchor + 4] = draft.numpy()
        assert case.objective(case.features, None, case.batch(anchors=[anchor])).correct.all()
        case.row.tokens[anchor + 2] ^= 1
        correct = case.objective(case.features, None, case.batch(anchors=[anchor])).correct
        assert correct[0, :2].tolist() == [True, False]


def test_a_block_reads_nothing_of_the_conversation_before():
    case = small_case(blocks=1)
    case.row = Row(case.row.tokens, np.append(np.arange(20), np.arange(28)), np.ones(48, bool))
    before = case.objective.slot_states(case.features, case.batch(anchors=[20]))
    case.features.normal_()
    torch.testing.assert_close(case.objective.slot_states(case.features, case.batch(anchors=[20])), before)


@pytest.mark.parametrize("loss", [{"ce": 1}, SOFT], ids=["hard", "soft"])
def test_the_loss_follows_the_true_path_until_it_leaves_the_candidates(monkeypatch, loss):
    monkeypatch.setattr(slots_module, "CHUNK_SLOTS", 6)
    case = small_case(loss, blocks=3)
    case.row = Row(case.row.tokens, np.arange(48), np.ones(48, bool))
    paths = {5: [2, 3, 1], 15: [1, 9, 0], 25: [9, 0, 0]}
    for anchor, ranks in paths.items():
        steer(case, anchor, ranks)
    case.anchors = np.array(list(paths))
    value, gradient = case.fast()

    # The plain loss of ``Case`` has no term for this head.
    batch = case.batch()
    hidden = case.hidden(batch)
    top = (hidden @ case.head.T).log_softmax(2).topk(4)
    context = case.drafter.hidden_norm(case.drafter.fc(torch.cat(list(case.features), 1)))[case.anchors - 1]
    steps = case.drafter.lilicorr(case.embedding[top.indices], top.values.detach(), hidden, context)
    added = 0
    for block, (anchor, ranks) in enumerate(paths.items()):
        for slot, (before, rank) in enumerate(zip([0, *ranks], ranks, strict=False)):
            if before >= 4:
                break
            wanted = (torch.arange(4) == rank) * (1.0 - case.loss.selector_soft)
            if case.teacher:
                probs = torch.zeros(96).double()
                probs[case.teacher.ids[anchor + slot]] = case.teacher.probs[anchor + slot]
                wanted = wanted + case.loss.selector_soft * probs[top.indices[block, slot]]
            added -= 0.25 * np.exp(-slot / 3) * wanted @ steps[block, slot, before].log_softmax(0).to(wanted)
    plain_value, plain_gradient = case.plain(added)
    assert value == pytest.approx(plain_value, rel=1e-6)
    assert relative_error(gradient, plain_gradient) < 1e-6


def test_a_row_without_anchors_gives_every_weight_a_zero_gradient():
    value, gradient = small_case(SOFT).fast(anchors=[])
    assert value == 0
    assert not gradient.any()


@pytest.mark.slow
def test_the_head_compiles_whole_and_once():
    case = small_case(SOFT)
    expected = case.fast()[1]
    compiler = Compiler("aot_eager", case.device)
    case.drafter.variant.compile_parts(compiler)
    try:
        assert relative_error(case.fast()[1], expected) < 1e-9
        with torch.compiler.set_stance("fail_on_recompile"):
            case.fast(anchors=[3, 4])
    finally:
        compiler.forget()


@pytest.mark.gpu
def test_a_gpu_trains_it_as_a_cpu_does():
    torch.compiler.reset()
    value, gradient = small_case(SOFT, head_dim=NARROWEST_HEAD).fast()
    case = small_case(SOFT, head_dim=NARROWEST_HEAD, dtype=torch.float32, device=torch.device("cuda"))
    case.drafter.compile_parts(Compiler("inductor", case.device))
    found_value, found_gradient = case.fast(sparse=True)
    assert relative_error(found_value, value) < 1e-3
    assert relative_error(found_gradient, gradient) < 1e-2


@pytest.mark.gpu
def test_cuda_graphs_draft_what_a_cpu_does(target_model):
    def rounds(device):
        model, drafter = copy.deepcopy(target_model()).to(device), make_drafter("lilicorr").to(device)
        engine = Engine(model, batch_size=2, context_tokens=64, drafter=drafter)
        assert engine.notes == []
        engine.submit(0, PROMPT, 12)
        return [request.rounds for request in engine.drain()]

    assert rounds("cuda") == rounds("cpu")


@pytest.mark.parametrize("slots", [1, 3])
def test_choosing_a_path_reads_no_tensor_on_the_host(slots):
    """Meta tensors have no values, so whatever a CUDA graph could not capture for that reason fails on them."""
    drafter = make_drafter("lilicorr").to("meta")
    with torch.device("meta"):
        drafter.variant.use_embedding(torch.empty(288, 32))
        inputs = torch.empty(5, slots, 288), torch.empty(5, slots, 64), torch.empty(5, dtype=torch.long)
    draft, scores = drafter.variant.propose(*inputs, lambda scores, _: scores.argmax(1))
    assert (draft.shape, scores.shape) == ((5, slots), (5, slots, 288))


@pytest.mark.parametrize("tokens", [1, 2, 3])
def test_the_engine_finds_the_last_accepted_tokens_context_in_shared_pages(target_model, monkeypatch, tokens):
    model = target_model()
    drafter = make_drafter("lilicorr")
    shared = (PROMPT * 9)[:PAGE]
    prompts = [[*shared, 5], [*shared, *PROMPT, 9]]
    responses = [alone(model, prompt, 12) for prompt in prompts]
    rounds = script_drafts(monkeypatch, prompts, responses)
    engine = Engine(model, context_tokens=PAGE + 64, drafter=drafter, draft_tokens=tokens)
    engine.generate(prompts, 12)
    monkeypatch.undo()
    assert engine.counts.prefilled == sum(map(len, prompts)) - PAGE
    compared = 0
    for lengths, scores in rounds[1:4]:
        for length, own in zip(lengths.tolist(), scores, strict=True):
            longer = length >= len(prompts[1])
            text = prompts[longer] + responses[longer]
            states = model(torch.tensor([text[:length]]), output_hidden_states=True).hidden_states
            fresh = propose(drafter, model, torch.cat([states[2], states[4]]), text[length], tokens)[1]
            torch.testing.assert_close(own, fresh, atol=1e-3, rtol=1e-3)
            compared += 1
    assert compared == 6


@pytest.mark.parametrize("width", [16, 32])
def test_a_new_head_keeps_a_plain_drafters_greedy_drafts(target_model, width):
    plain = make_drafter()
    drafter = Drafter(make_shape("lilicorr", lilicorr_hidden_size=width))
    drafter.load_state_dict(drafter.state_dict() | plain.state_dict())
    for anchor in PROMPT[:5]:
        inputs = target_model(), random_features(9), anchor
        assert torch.equal(propose(drafter, *inputs)[0], propose(plain, *inputs)[0])


def test_the_export_has_the_names_that_vllm_reads(tmp_path):
    drafter = make_drafter("lilicorr")
    folder = Path(export(drafter, tmp_path))
    linears = "token_proj pass_hidden_proj feature_norm feature_mlp.up_proj feature_mlp.down_proj context_proj"
    linears += " factor_input_proj in_head out_head anchor_out_head"
    linears += " layers.0.attn.out_proj layers.0.mlp.up_proj layers.0.mlp.down_proj"
    names = {f"{module}.{part}" for module in linears.split() for part in ("weight", "bias")}
    names |= {f"{norm}_norm.weight" for norm in ("output", "anchor", "layers.0.attn", "layers.0.mlp")}
    names |= {"layers.0.attn.in_proj_weight", "layers.0.attn.in_proj_bias"}
    names |= {"slot_embedding", "rank_embedding", "relative_slot_bias", "same_slot_bias"}
    stored = load_file(folder / "model.safetensors")
    assert {name.removeprefix("lilicorr.") for name in stored if name.startswith("lilicorr.")} == names

    config = json.loads((folder / "config.json").read_text())
    fixed = {"lilicorr_mlp_ratio": 2, "lilicorr_logit_scale": 8, "lilicorr_vector_eps": 1e-4, "lilicorr_enabled": True}
    assert config["architectures"] == ["LiLiCorrDraftModel"]
    assert config["dflash_config"].items() >= (LILICORR | fixed | {"block_size": 4}).items()
    card = (folder / "README.md").read_text()
    assert "serves LiLiCorr only on a GPU" in card
    assert "### vLLM" in card and "### SGLang" not in card and "### llama.cpp" not in card

    loaded = load_drafter(folder)
    assert loaded.shape == drafter.shape
    torch.testing.assert_close(loaded.state_dict(), drafter.state_dict(), atol=0, rtol=0)


@pytest.mark.parametrize(
    ("change", "message"),
    [({"lilicorr_logit_scale": 4.0}, "lilicorr_logit_scale = 4.0"), ({"conv_group_size": None}, "conv_group_size")],
)
def test_an_export_of_another_function_is_refused(tmp_path, change, message):
    path = Path(export(make_drafter("lilicorr"), tmp_path), "config.json")
    edit_json(path, dflash_config=json.loads(path.read_text())["dflash_config"] | change)
    with pytest.raises(UserError, match=message):
        load_drafter(tmp_path)


@pytest.fixture
def resolve(tiny_target, tmp_path):
    def resolve(*overrides):
        tree = {"target": {"model": str(tiny_target())}, "output_dir": str(tmp_path / "out")}
        config = validate_config(tree | {"drafter": {"variant": "lilicorr"}}, overrides)
        return Resolver(config, Target(config.target)).resolve(100, drafters=1)

    return resolve


@pytest.mark.parametrize("recipe", ["paper", "tuned"])
def test_every_recipe_scores_all_slots(resolve, recipe):
    assert not resolve(f"recipe={recipe}").loss.slot_sampling


@pytest.mark.parametrize(
    ("setting", "message"),
    [
        ("loss.slot_sampling=true", "loss.slot_sampling cannot be true"),
        ("drafter.lilicorr_candidate_topk=6", "vLLM serves no other"),
        ("drafter.lilicorr_num_heads=7", "must divide drafter.lilicorr_hidden_size"),
        ("drafter.conv_group_size=7", "must divide the hidden size"),
        ("drafter.selector_rank=8", "belongs to drafter.variant=dflash2"),
    ],
)
def test_what_cannot_be_trained_or_served_is_refused(resolve, setting, message):
    with pytest.raises(UserError, match=message):
        resolve(setting)


def test_a_warm_start_gains_convolutions_but_keeps_its_block(resolve, tmp_path):
    bare = export(make_drafter("lilicorr", conv_kernel_size=None, conv_group_size=None), tmp_path / "bare")
    shape = resolve(f"drafter.init_from={bare}").shape
    assert (shape.conv_kernel_size, shape.lilicorr_hidden_size) == (2, 16)
    with pytest.raises(UserError, match=r"drafter\.block_size is 8, but drafter\.init_from has 4"):
        resolve(f"drafter.init_from={bare}", "drafter.block_size=8")
    plain = export(make_drafter(), tmp_path / "plain")
    assert resolve(f"drafter.init_from={plain}", "drafter.block_size=8").shape.block_size == 8


def test_the_plan_counts_the_cached_context(tiny_target, target_model):
    drafter = make_drafter("lilicorr")
    engine = Engine(target_model(), context_tokens=64, drafter=drafter)
    engine.generate([PROMPT], 2)
    config = validate_config({"target": {"model": str(tiny_target())}, "train": {"precision": "fp32"}})
    memory = DecodingMemory.of(config, Target(config.target)).with_drafter(drafter.shape, 4)
    assert memory.per_token * PAGE == engine._runner.cache.page_bytes


@pytest.mark.slow
def test_a_tuned_run_for_sampled_traffic_trains_the_head(run_config, tmp_path):
    tree = yaml.safe_load(run_config.read_text()) | {"recipe": "tuned", "output_dir": str(tmp_path)}
    tree["drafter"] |= {"variant": "lilicorr", **LILICORR, "lilicorr_candidate_topk": 16}
    tree["train"] |= {"max_steps": 8, "rows_per_step": 2}
    tree["generate"] = {"temperature": 0.7}
    with ds_dflash.open_trainer(validate_config(tree)) as trainer:
        before = trainer.evaluate()
        trainer.train()
        after = trainer.evaluate()
        assert trainer._role.drafter.lilicorr.out_head.weight.any(), "it starts at zero"
    assert after["eval/loss"] < before["eval/loss"]
    assert after[SERVED_LENGTH] >= 1
