"""``check`` and ``plan`` as a user runs them."""

import json

import pytest

import ds_dflash
from ds_dflash import cli
from ds_dflash.config.load import load_config
from ds_dflash.drafter.model import count_parameters
from ds_dflash.planning.memory import GIB, DecodingMemory, TrainingMemory
from ds_dflash.planning.throughput import Costs
from ds_dflash.planning.timing import measure_decoding
from ds_dflash.run.resolve import resolve_run
from ds_dflash.target.model import Target

EIGHT = [0] * 8


def memory_of(run):
    return TrainingMemory(run.resolved, run.target, run.stats.mix)


def test_check_prints_the_split_and_the_warm_up_order(run_config, capsys):
    assert cli.main(["check", "warmup.order=leaders", "--config", str(run_config), "--ranks", "8", "seed=1"]) == 0
    shown = capsys.readouterr().out
    assert "5 target + 3 drafter ranks" in shown
    assert "0 > 3 > 1+2+4+5+6+7" in shown
    assert "GiB for a target" in shown
    assert "1 ce, decay weights, labels from the data, sampled slots, 1 draw of" in shown
    assert "cannot run it" not in shown

    assert cli.main(["check", "--config", str(run_config), "deepspeed={zero_optimization: {overlap: 1}}"]) == 2
    assert "deepspeed: zero_optimization.overlap:" in capsys.readouterr().err


def test_check_says_which_engines_can_serve_the_family(run_config, tiny_target, capsys):
    assert cli.main(["check", "--config", str(run_config), f"target.model={tiny_target('qwen2')}"]) == 0
    shown = capsys.readouterr().out
    assert "vLLM 0.36: yes; SGLang 1.0.1: no (for qwen2 targets, as read in their source)" in shown
    assert "SGLang 1.0.1 cannot tap the layers of qwen2 targets" in shown


def test_check_shows_the_loss_and_notes_a_precision_that_this_machine_lacks(run_config, capsys, monkeypatch):
    monkeypatch.setenv("DS_ACCELERATOR", "cpu")
    settings = ["loss={kl: 1, tv: 0.5, slot_sampling: false}", "train.draws_per_row=2", "train.precision=fp8"]
    assert cli.main(["check", "--config", str(run_config), "--ranks", "2", *settings]) == 0
    shown = capsys.readouterr().out
    assert "1 kl + 0.5 tv, decay weights, labels from the data, all slots, 2 draws of" in shown
    assert "This machine cannot run it: train.precision=fp8 needs a GPU" in shown


def test_plans_advice_keeps_the_length_of_the_run(run_config, capsys, monkeypatch):
    monkeypatch.setattr("ds_dflash.planning.timing.measure_costs", lambda *_: Costs(1.0, 1.0))
    assert cli.main(["plan", "--config", str(run_config), "--ranks", "8", "train.max_steps=8"]) == 0
    shown = capsys.readouterr().out
    assert "The run trains on 48 rows" in shown
    assert "a step must have 8 rows, so the next line is for a new run" in shown
    assert "topology.drafter_ranks=4 topology.target_stages=1 train.rows_per_step=8 train.max_steps=6\n" in shown


def test_plan_advises_both_roles_on_every_rank_only_if_they_fit_and_the_links_allow(run_config, capsys, monkeypatch):
    monkeypatch.setattr("ds_dflash.planning.timing.measure_costs", lambda *_: Costs(1.0, 1.3))
    monkeypatch.setattr("torch.cuda.is_available", lambda: False)
    both = ["topology.colocate=true", "train.rows_per_step=24"]
    gib = memory_of(resolve_run(load_config(run_config, both), EIGHT)).colocated(8) / 0.92 / 2**30

    def run(command, *more):
        return cli.main([command, "--config", str(run_config), "--ranks", "8", *map(str, more)])

    def advice(*more):
        assert run("plan", "train.rows_per_step=24", *more) == 0
        settings = capsys.readouterr().out.partition("Best: ")[2].split()
        return resolve_run(load_config(run_config, [*(word for word in more if "=" in str(word)), *settings]), EIGHT)

    assert advice("--gpu-gib", 1.01 * gib, "topology.drafter_ranks=2").topology.role(0) == "both"
    assert advice("--gpu-gib", 0.99 * gib, "topology.colocate=true").topology.role(0) == "drafter"
    heavy = "--gpu-gib", 80, "drafter.intermediate_size=40000"
    assert advice(*heavy).topology.role(0) == "both"
    assert advice(*heavy, "--link-gb-per-s", 1e-3).topology.role(0) == "drafter"
    assert run("plan", "train.rows_per_step=24") == 0
    assert "\nFaster, if it fits: topology.colocate=true" in capsys.readouterr().out
    for flag, value in (("--link-gb-per-s", 0), ("--gpu-gib", 0), ("--gpu-gib", "nan")):
        assert run("plan", flag, value) == 2
        assert f"{flag} must be a number above 0" in capsys.readouterr().err
    assert run("check", *both, "--gpu-gib", 1.01 * gib) == 0
    assert run("check", *both, "--gpu-gib", 0.99 * gib) == 2
    assert "do not fit one GPU together" in capsys.readouterr().err


def test_check_and_plan_say_how_many_stages_a_target_needs(run_config, capsys):
    run = resolve_run(load_config(run_config), EIGHT)
    gib = str(max(memory_of(run).stages(2)) / 0.92 / 2**30 * 1.001)
    arguments = ["--config", str(run_config), "--ranks", "8", "--gpu-gib", gib]
    assert cli.main(["check", *arguments]) == 2
    assert "Set topology.target_stages=2" in capsys.readouterr().err
    assert cli.main(["check", *arguments, "topology.target_stages=2"]) == 0
    assert "GiB in 2 stages." in capsys.readouterr().out

    assert cli.main(["plan", *arguments, "--json", "warmup.order=[[0, 1, 2, 3], [4, 5, 6, 7]]"]) == 0
    plan = json.loads(capsys.readouterr().out)
    assert (plan["target_stages"], plan["colocated"]) == (2, None)
    assert sorted((split["targets"], split["drafters"]) for split in plan["splits"]) == [(2, 6), (4, 4), (6, 2)]
    best = plan["splits"][0]
    assert best["tokens_per_s"] == max(split["tokens_per_s"] for split in plan["splits"])
    assert best["hours"] == pytest.approx(6 * 6 * 128 / best["tokens_per_s"] / 3600)


def test_the_optimizers_share_of_memory_stays_with_many_drafters(run_config):
    run = resolve_run(load_config(run_config), [0])
    assert memory_of(run).drafter(32) - memory_of(run).drafter(64) == count_parameters(run.resolved.shape) // 4


def test_check_notes_a_key_that_has_no_effect(run_config):
    note = "train.momentum has no effect without train.optimizer=muon"
    assert note in ds_dflash.check(load_config(run_config, ["train.momentum=0.5"]))
    assert note not in ds_dflash.check(load_config(run_config, ["train.momentum=0.5", "train.optimizer=muon"]))


def test_plan_answers_for_a_70b_config_alone_and_never_loads_it_unasked(tmp_path, capsys, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("DS_ACCELERATOR", "cpu")
    sizes = {"hidden_size": 8192, "intermediate_size": 28672, "num_hidden_layers": 80, "vocab_size": 128256}
    sizes |= {"num_attention_heads": 64, "num_key_value_heads": 8, "max_position_embeddings": 8192}
    (tmp_path / "config.json").write_text(json.dumps({"model_type": "llama", **sizes}))
    (tmp_path / "run.yaml").write_text(f"target: {{model: {tmp_path}}}")

    assert cli.main(["plan", "--config", "run.yaml", "--gpu", "h100"]) == 0
    shown = capsys.readouterr().out
    assert "Generation needs a server, whose URL goes in generate.endpoint" in shown
    assert "topology.target_stages=2" in shown
    for flag in ("--conversations", "--prompt-tokens", "--response-tokens"):
        assert flag in shown
    given = ["--conversations", "1000", "--prompt-tokens", "100", "--response-tokens", "400"]
    assert cli.main(["plan", "--config", "run.yaml", "--gpu", "b200", "--json", *given]) == 0
    plan = json.loads(capsys.readouterr().out)
    assert (plan["target_stages"], plan["generation"]["needs_server"], plan["calibrated"]) == (1, None, False)
    assert (plan["data"]["tokens"], plan["assumptions"]) == (500_000, [])
    assert plan["gpu_hours"] == pytest.approx(8 * plan["hours"])
    assert sorted(path.name for path in tmp_path.iterdir()) == ["config.json", "run.yaml"]

    assert cli.main(["plan", "--config", "run.yaml", *given]) == 2
    assert "69.5 billion parameters onto the CPU" in capsys.readouterr().err


@pytest.mark.parametrize(
    ("words", "told"),
    [
        ("--gpu tpu", "--gpu must be one of a100,"),
        ("--gpu a100 train.precision=fp8", "has no FP8 units"),
        ("--gpu h100 --conversations 0", "--conversations must be a whole number"),
        ("--gpu h100 --prompt-tokens 1024", "1024 leaves no room for a response in the target's context (1,024"),
        ("--gpu h100 --prompt-tokens 300 data.context_tokens=300", "data.context_tokens (300 tokens). Raise"),
        ("--gpu h100 --prompt-tokens 128 drafter.sliding_window=null", "data.row_tokens (128 tokens). Raise"),
        ("--gpu h100 --on-cpu", "Give one of them"),
    ],
)
def test_plan_refuses_what_it_cannot_estimate(run_config, capsys, words, told):
    assert cli.main(["plan", "--config", str(run_config), *words.split()]) == 2
    assert told in capsys.readouterr().err


def test_the_bill_is_for_the_configured_layout(run_config):
    def layout(ranks, *settings):
        found = ds_dflash.plan(load_config(run_config, settings), ranks, gpu="h100")["layout"]
        return found["targets"], found["drafters"], found["configured"]

    assert layout(8) == (5, 3, True)
    assert layout(8, "topology.colocate=true") == (0, 8, True)
    assert layout(2, "topology.drafter_ranks=4") == (1, 1, False)


@pytest.fixture
def large_cache_config(tmp_path):
    shapes = {"hidden_size": 2048, "num_hidden_layers": 24, "num_attention_heads": 32, "max_position_embeddings": 8192}
    (tmp_path / "config.json").write_text(json.dumps({"model_type": "llama", **shapes}))
    config = tmp_path / "run.yaml"
    settings = {"target": {"model": str(tmp_path)}, "data": {"synthetic_prompts": 9000}, "generate": {"drafter": None}}
    # With so few prompts, the proof's cache does not fill the GPU.
    config.write_text(json.dumps(settings | {"output_dir": str(tmp_path / "run"), "proof": {"max_prompts": 8}}))
    return config


def bytes_with_and_without_fp8_cache(config):
    target = Target(config.target)
    return [DecodingMemory.of(each, target).minimum for each in (config, config.without_fp8_cache())]


def test_the_proof_is_left_out_where_only_an_fp8_cache_fits(large_cache_config):
    config = load_config(large_cache_config, ["generate.fp8_cache=always"])
    narrow, wide = bytes_with_and_without_fp8_cache(config)
    plan = ds_dflash.plan(config, 64, gpu="h100", gpu_gib=(narrow + wide) / 2 / 0.92 / GIB)
    assert plan["generation"]["needs_server"] is None
    assert (plan["phases"][-1]["name"], plan["phases"][-1]["basis"]) == ("proof", "left out")


@pytest.mark.parametrize(("room", "caches"), [(1, [True, False]), (0, [True])], ids=["both", "only-fp8"])
def test_a_measured_plan_times_the_proof_without_an_fp8_cache_if_that_fits(run_config, monkeypatch, room, caches):
    timed = []

    def measure(config, *rest):
        timed.append(config.wants_fp8_cache)
        return measure_decoding(config.without_fp8_cache(), *rest)  # A CPU has no FP8 units.

    config = load_config(run_config, ["generate.fp8_cache=always", "proof.max_prompts=2", "data.eval_share=0.2"])
    narrow, wide = bytes_with_and_without_fp8_cache(config)
    monkeypatch.setattr("ds_dflash.planning.plan.has_fp8", lambda _: True)
    monkeypatch.setattr("ds_dflash.planning.plan.gpu_capacity", lambda: (narrow + wide) / 2 / 0.92 + room * wide)
    monkeypatch.setattr("ds_dflash.planning.timing.measure_decoding", measure)
    proof = ds_dflash.plan(config, 1)["phases"][-1]
    assert (timed, proof["name"], proof["basis"]) == (caches, "proof", "estimated" if room else "unknown")


@pytest.mark.parametrize(("gpu", "is_faster"), [("h100", True), ("a100", False)])
def test_an_fp8_cache_counts_only_for_writing_and_on_a_gpu_that_has_fp8(large_cache_config, capsys, gpu, is_faster):
    def phases(setting):
        command = ["plan", "--config", str(large_cache_config), "--gpu", gpu, "--json"]
        assert cli.main([*command, f"generate.fp8_cache={setting}"]) == 0
        return {phase["name"]: phase for phase in json.loads(capsys.readouterr().out)["phases"]}

    narrow, wide = phases("always"), phases("false")
    assert narrow["proof"] == wide["proof"] and wide["proof"]["hours"] > 0
    assert narrow["responses"]["hours"] < 0.8 * wide["responses"]["hours"] if is_faster else narrow == wide
