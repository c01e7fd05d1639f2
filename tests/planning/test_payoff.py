"""What ``plan`` says that a drafter would gain in vLLM."""

import functools
import json
import random
import re
from itertools import pairwise

import pytest
from transformers import AutoConfig

import ds_dflash
from ds_dflash import cli
from ds_dflash.config.load import validate_config
from ds_dflash.decoding.sampling import Sampling
from ds_dflash.exports.advice import draft_lengths
from ds_dflash.planning.acceptance import acceptance_rates
from ds_dflash.planning.gpus import GPUS, gpu_of_device
from ds_dflash.planning.payoff import Payoff, break_even, contexts_for, describe_payoff
from ds_dflash.planning.report import _show_payoff
from ds_dflash.planning.serving_cost import ServingCost
from ds_dflash.planning.throughput import Costs
from ds_dflash.training.resolved import Resolver
from tests.jobs import REPOSITORY
from tests.planning.shapes import DRAFTERS, SHAPES, target_named

SLIDING = {"use_sliding_window": True, "sliding_window": 1024, "max_window_layers": 0}
GREEDY = Sampling()


@pytest.fixture(scope="module")
def models(tmp_path_factory):
    root = tmp_path_factory.mktemp("served")
    windowed = {"sliding": SHAPES["qwen3-8b"] | SLIDING, "mistral": {"model_type": "mistral", "sliding_window": 1024}}
    for name, sizes in (SHAPES | windowed).items():
        AutoConfig.for_model(**sizes, max_position_embeddings=32768).save_pretrained(root / name)
    return root


@pytest.fixture(scope="module")
def served(models):
    @functools.cache
    def cost(name, *overrides, gpu="h100", sampling=GREEDY):
        tree = {"target": {"model": models / name}, "drafter": DRAFTERS.get(name, {}), "output_dir": models / "out"}
        config = validate_config(tree, overrides)
        target = target_named(config.target.model)
        shape = Resolver(config, target).resolve(1000, drafters=1).shape
        return ServingCost(config, target, shape, sampling, GPUS[gpu], context=512)

    return cost


def steps_per_round(cost, requests, context=512):
    return cost.seconds(15, 15, requests, context) / cost.seconds(0, 0, requests, context)


def test_the_rates_of_the_slots_fall_and_add_up_to_the_accepted_length():
    rng = random.Random(0)
    for _ in range(100):
        most = rng.randint(1, 31)
        length = rng.uniform(1, most + 1)
        rates = acceptance_rates(length, most)
        assert len(rates) == most
        assert 1 + sum(rates) == pytest.approx(length, abs=1e-3)
        assert all(1 >= earlier >= later >= 0 for earlier, later in pairwise(rates))


def test_shorter_drafts_are_accepted_as_a_real_drafters_were():
    """The constant was fitted to these figures, of SmolLM2-135M-Instruct on GSM8K."""
    rates = acceptance_rates(3.41, 7)
    assert [1 + sum(rates[:tokens]) for tokens in (3, 1)] == pytest.approx([2.76, 1.81], rel=0.03)


@pytest.mark.parametrize(("variant", "steps"), [("dflash", 1.29), ("dflash2", 1.37), ("dspark", 1.45)])
def test_a_round_for_one_request_costs_about_what_it_does_in_our_own_decoder(served, variant, steps):
    assert steps_per_round(served("qwen3-8b", f"drafter.variant={variant}"), 1) == pytest.approx(steps, rel=0.1)


def test_what_makes_a_round_dearer_or_cheaper(served):
    dense = served("qwen3-8b")
    assert steps_per_round(dense, 128) > 3 * steps_per_round(dense, 1)
    assert steps_per_round(dense, 32, context=8192) < steps_per_round(dense, 32)
    assert steps_per_round(served("qwen3-30b-a3b"), 1) > 1.5 * steps_per_round(dense, 1)
    assert steps_per_round(served("qwen3-8b", sampling=Sampling(0.7, 0.8)), 32) > steps_per_round(dense, 32)
    assert served("qwen3-8b", "target.precision=fp8").seconds(0, 0, 1, 512) < 0.7 * dense.seconds(0, 0, 1, 512)
    # A long block is paid for even if little of it is verified, and is skipped if none is.
    assert dense.seconds(15, 3, 128, 512) > dense.seconds(3, 3, 128, 512)
    assert 1 < dense.seconds(15, 0, 128, 512) / dense.seconds(0, 0, 128, 512) < 1.05


def test_windows_bound_the_cache_and_recurrent_states_grow_with_the_draft(served):
    sliding = served("sliding")
    assert sliding.seconds(0, 0, 128, 16384) == sliding.seconds(0, 0, 128, 1024) > sliding.seconds(0, 0, 128, 512)
    assert sliding.fits(0, 128, 16384) and not served("qwen3-8b").fits(0, 128, 16384)
    recurrent = served("qwen3.6-27b")
    assert recurrent.fits(1, 32, 512) and not recurrent.fits(15, 32, 512)


def test_a_window_counts_where_the_config_lists_no_layer_types(served):
    mistral = served("mistral")
    assert mistral.cache_bytes(0, 1, 16384) == mistral.cache_bytes(0, 1, 1024) == 2 * mistral.cache_bytes(0, 1, 512)


def test_vllm_pads_the_cache_of_a_drafters_sliding_layers(served):
    windowed, full = served("qwen3-8b"), served("qwen3-8b", "drafter.sliding_window=null")
    # In vLLM 0.36, 128 requests that reach about 480 tokens overflowed a cache of 13.3 GB, and fitted in 22 GB.
    assert full.cache_bytes(3, 128, 480) < 13.3e9 < windowed.cache_bytes(3, 128, 480) < 22e9
    assert windowed.cache_bytes(3, 1, 32768) < full.cache_bytes(3, 1, 32768)


def test_a_target_that_is_too_large_for_one_gpu_is_served_on_several(served):
    assert [served("qwen3-30b-a3b", gpu=gpu).gpus for gpu in ("h100", "l40s", "l4")] == [1, 2, 4]


def test_the_break_even_is_where_the_best_draft_matches_plain_decoding(served):
    rng = random.Random(0)
    for _ in range(20):
        cost = served(rng.choice(["qwen3-8b", "qwen3-30b-a3b", "smollm"]))
        requests = rng.randint(1, 64)
        context = rng.randint(16, 1024)
        length = break_even(cost, requests, context)
        below, at = (
            max(Payoff(cost, context, each).speedup(tokens, tokens, requests) for tokens in draft_lengths(15))
            for each in (length - 0.01, length)
        )
        assert below < 1 <= at


def test_a_drafter_that_never_pays_is_not_advised(served):
    (cell,) = describe_payoff(served("qwen3-8b"), [16], [2048])["cells"]
    assert cell["break_even"] is None
    assert {(each["draft_tokens"], each["speedup"], each["shared_speedup"]) for each in cell["likely"]} == {(0, 1, 1)}


def test_one_command_for_all_batch_sizes_is_never_better_than_one_for_each(served):
    cells = describe_payoff(served("qwen3-8b"), [384], [1, 8, 32, 128])["cells"]
    shares = [each["shared_speedup"] / each["speedup"] for cell in cells for each in cell["likely"]]
    assert min(shares) < 0.95 and max(shares) == pytest.approx(1)


def test_the_contexts_are_the_datas_and_unlike_ones_that_the_target_has():
    assert contexts_for(600.4, 40960) == [600, 2048, 16384]
    assert contexts_for(1800, 8192) == [1800]
    assert contexts_for(5000, 4096) == [4096, 2048]


def test_plan_prints_the_payoff_that_its_json_has(models, tmp_path, capsys):
    config = tmp_path / "run.yaml"
    config.write_text(f"target: {{model: {models / 'qwen3-8b'}}}\noutput_dir: {tmp_path / 'out'}")
    command = ["plan", "--config", str(config), "--gpu", "h100", "--ranks", "1", "--prompt-tokens", "100"]
    command += ["--response-tokens", "200", "proof.batch_sizes=[64, 2]", "generate.temperature=0.7"]
    command += ["drafter.sliding_window=null"]
    assert cli.main([*command, "--json"]) == 0
    payoff = json.loads(capsys.readouterr().out)["payoff"]
    assert 200 < payoff["data_context"] < 300
    cells = {(cell["context"], cell["batch_size"]): cell for cell in payoff["cells"]}
    assert list(cells) == [(context, size) for context in (payoff["data_context"], 2048, 16384) for size in (2, 64)]
    assert [place for place, cell in cells.items() if not cell["fits"]] == [(16384, 64)]
    few, many = cells[2048, 2], cells[2048, 64]
    assert 1 < few["break_even"] < many["break_even"]
    assert many["likely"][-1]["draft_tokens"] < few["likely"][-1]["draft_tokens"]

    assert cli.main(command) == 0
    shown = " ".join(capsys.readouterr().out.split())
    assert "on 1 x H100 SXM (bf16, temperature 0.7)" in shown
    gains = " ".join(f"{each['speedup']:.2f}x ({each['draft_tokens']})" for each in few["likely"])
    assert f"2,048 2 {few['plain_tokens_per_s']:,.0f} {few['break_even']:.2f} {gains}" in shown
    assert f"16,384 64 the KV cache does not fit: 164 GiB, with room for {payoff['room_gib']:.3g}" in shown


def test_the_docs_show_what_plan_prints(models, tmp_path, capsys):
    page = (REPOSITORY / "docs/speculative-decoding.md").read_text()
    example = re.search(r"Estimated speed-up of decoding[^`]+", page)[0].splitlines()
    config = tmp_path / "run.yaml"
    config.write_text(f"target: {{model: {models / 'qwen3-8b'}}}\noutput_dir: {tmp_path / 'out'}")
    assert cli.main(["plan", "--config", str(config), "--gpu", "h100"]) == 0
    assert len(example) > 2 and set(example) <= set(capsys.readouterr().out.splitlines())


def test_a_cache_that_does_not_fit_says_what_the_window_takes(served, capsys):
    payoff = describe_payoff(served("qwen3-8b"), [2048], [256])
    (cell,) = payoff["cells"]
    # vLLM pads the drafter's layers to the target's 36, and each keeps 1,024 tokens of 4 KiB.
    assert (cell["fits"], cell["cache_gib"], cell["window_gib"]) == (False, 108, 36)
    _show_payoff(payoff, "H100")
    assert "does not fit: 108 GiB (36 for the drafter's window), with room" in capsys.readouterr().out


def test_a_measured_plan_has_a_payoff_only_on_a_known_gpu(run_config, monkeypatch, capsys):
    monkeypatch.setattr("ds_dflash.planning.timing.measure_costs", lambda *_: Costs(1.0, 1.0))
    command = ["plan", "--config", str(run_config), "proof.max_prompts=0"]
    assert cli.main(command) == 0
    assert "name the GPU that serves: --gpu h100" in capsys.readouterr().out
    monkeypatch.setattr("ds_dflash.planning.plan.device_name", lambda _: "NVIDIA H200")
    assert cli.main(command) == 0
    assert "in vLLM on 1 x NVIDIA H200" in capsys.readouterr().out
    assert gpu_of_device("NVIDIA H200 MIG 1g.18gb") is None


def test_the_proof_counts_each_request_of_a_held_out_chat(run_config, tmp_path):
    def chat(number):
        roles = ("user", "assistant") * 3
        return {"messages": [{"role": role, "content": f"{number} {turn}"} for turn, role in enumerate(roles)]}

    for name, numbers in (("train", range(20)), ("held", range(20, 24))):
        (tmp_path / f"{name}.jsonl").write_text("\n".join(json.dumps(chat(number)) for number in numbers))
    own = [f"data.train={tmp_path}/train.jsonl", f"data.eval={tmp_path}/held.jsonl", f"data.cache_dir={tmp_path}"]
    plan = ds_dflash.plan(ds_dflash.load_config(run_config, [*own, "proof.max_prompts=null"]), gpu="h100")
    assert plan["phases"][-1]["note"].startswith("12 requests")


def test_lilicorrs_head_costs_most_with_many_requests(served):
    lilicorr, dflash2 = (served("qwen3-8b", f"drafter.variant={name}") for name in ("lilicorr", "dflash2"))
    few, many = (lilicorr.seconds(15, 15, count, 512) - dflash2.seconds(15, 15, count, 512) for count in (1, 128))
    assert many > max(few, 0)
