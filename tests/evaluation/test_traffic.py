"""``ds-dflash eval`` on what a deployment has: its sampling, its run, its rivals and its thresholds."""

import json
import shlex
import shutil

import numpy as np
import pytest
import torch
from safetensors.torch import load_file, save_file

import ds_dflash
from ds_dflash.cli import main
from ds_dflash.config.evaluation import validate_options
from ds_dflash.evaluation.comparison import Comparison
from ds_dflash.evaluation.speed import Pace
from ds_dflash.evaluation.verdicts import compare
from ds_dflash.evaluation.workload import HELD_OUT, Workload, target_of
from tests.evaluation.test_command import run, write_rows  # noqa: F401
from tests.saved_drafters import PROMPT, export, make_drafter
from tests.scripted import alone, script_drafts

pytestmark = pytest.mark.slow


def workload(**given):
    options = validate_options(given)
    return Workload(options, target_of(options))


@pytest.fixture
def paces(monkeypatch):
    """Fixes the rounds per second, so that no test depends on a timing. Drafts pay only for one sequence."""

    def pace(_, drafter, drafts, batch_size):
        rate = {1: 2, 4: 0.1}[batch_size] if drafter else 1
        return Pace.of([(rate * seconds * 10, seconds) for seconds in range(1, 30)])

    monkeypatch.setattr(Comparison, "_timer", pace)


def test_sampling_comes_from_flags_then_the_config_then_requests_then_the_target(tiny_target, tmp_path):
    target = shutil.copytree(tiny_target(), tmp_path / "target")
    (target / "generation_config.json").write_text(json.dumps({"do_sample": True, "temperature": 0.6, "top_k": 20}))
    request = {"messages": [{"role": "user", "content": "a"}]}
    log = write_rows(tmp_path / "log.jsonl", request | {"temperature": 0.9}, request | {"temperature": 0}, request)
    config = tmp_path / "run.yaml"
    config.write_text(json.dumps({"target": {"model": str(target)}, "generate": {"temperature": 0.3, "top_p": 0.5}}))

    def sampled(**given):
        work = workload(**{"target": target, "drafter": "unused", "prompts": log} | given)
        prompts = work.prompt_sets[str(log)].prompts
        return [each.describe() for each in work.comparison(None, prompts).samplings], work.sampling_summary(prompts)

    own, summary = sampled()
    assert own == ["temperature 0.9, top_k 20", "greedy", "temperature 0.6, top_k 20"]
    assert summary.origin == "the requests and the target's generation_config.json"
    assert summary.description == "3 different samplings" and len(summary.notes) == 1
    assert "temperature 0.9, top_k 20 for 1; greedy for 1; temperature 0.6, top_k 20 for 1" in summary.notes[0]
    given, summary = sampled(config=config, top_k=0)
    assert given == ["temperature 0.3, top_p 0.5"] * 3
    assert summary.origin == "generate.temperature and generate.top_p and --top-k"
    assert sampled(config=config, temperature=0)[0] == ["greedy"] * 3
    own, summary = sampled(target=tiny_target())
    assert own == ["temperature 0.9", "greedy", "greedy"]
    assert summary.origin == "the requests and the default"
    assert summary.notes[1].startswith("For 1 of 3 requests, neither the request nor")


@pytest.mark.usefixtures("paces")
def test_the_last_line_is_the_command_that_was_measured(run):  # noqa: F811
    flags = "--temperature", 0.8, "--draft-sampling", "probabilistic", "--draft-tokens", 2
    words = shlex.split(run(*flags, "--batch-size", 1, 4)[1].splitlines()[-1])
    config = json.loads(words[words.index("--speculative-config") + 1])
    assert words[:2] == ["vllm", "serve"]
    assert (config["num_speculative_tokens"], config["draft_sample_method"]) == (2, "probabilistic")
    assert [(first, tokens) for first, _, tokens in config["num_speculative_tokens_per_batch_size"]] == [(1, 2), (2, 0)]
    shown = run(*flags, "--batch-size", 4)[1]
    assert "vllm serve" not in shown and shown.splitlines()[-1].startswith("No drafter is clearly faster")


@pytest.mark.usefixtures("paces")
def test_a_threshold_fails_after_all_is_reported(run, tmp_path, tiny_target, chats):  # noqa: F811
    flags = "--min-speedup", 1.5, "--min-accepted-length", 1
    assert run(*flags)[0] == 0
    status, out, err = run(*flags, "--batch-size", 1, 4, "--json", "--per-prompt", tmp_path / "each.jsonl")
    passed, failed = (report["shortfalls"] for report in json.loads(out)["results"])
    assert (status, passed, err.splitlines()[-1]) == (1, [], f"error: {failed[0]}")
    assert "4 at a time" in failed[0] and "below --min-speedup 1.5" in failed[0]
    assert (tmp_path / "each.jsonl").exists()
    with pytest.raises(ds_dflash.UserError, match="below --min-accepted-length 5") as raised:
        ds_dflash.evaluate(tiny_target(), tmp_path / "drafter", chats, limit=1, max_new_tokens=4, min_accepted_length=5)
    assert raised.value.reports[0].prompts == 1


def test_a_threshold_is_missed_where_the_command_drafts_nothing(run, monkeypatch):  # noqa: F811
    def pace(_, drafter, drafts, batch_size):
        return Pace(14, margin={1: 0, 4: 0.5}[batch_size]) if drafter else Pace(10)

    monkeypatch.setattr(Comparison, "_timer", pace)
    status, out, err = run("--batch-size", 1, 4, "--min-speedup", 1.1, "--max-new-tokens", 2)
    # Two rounds leave open any accepted length from 1 to 4, so the upper end is 1.4 * exp(hypot(log(4), 0.5)).
    deciding = "drafts of 3 gave 1.40x (0.85 to 6.11), which may be chance"
    assert f"4 at a time: no drafter, as {deciding}" in out and f"4 at a time: no drafts, as {deciding}" in out
    assert status == 1 and err.endswith(f"with 4 at a time, so --min-speedup 1.1 is not met: {deciding}.\n")
    assert "Decoding with drafts of 3: response 2/2" in err


def test_a_command_from_one_prompt_comes_with_a_warning(run, target_model, tmp_path, monkeypatch):  # noqa: F811
    script_drafts(monkeypatch, [PROMPT], [alone(target_model(), PROMPT, 16)])
    monkeypatch.setattr(Comparison, "_timer", lambda _, drafter, *__: Pace(8 if drafter else 10))
    record = {"input_ids": [*PROMPT, 1], "loss_mask": [0] * len(PROMPT) + [1]}

    def ending(count):
        prompts = write_rows(tmp_path / "ids.jsonl", *[record] * count)
        return run("--prompts", prompts, "--limit", count)[1].splitlines()[-5:]

    warning, *_, command = ending(1)
    assert "too little evidence" in warning and "more conversations" in warning and command.startswith("vllm serve")
    assert ending(2)[0] == warning
    assert "too little evidence" not in str(ending(30))


@pytest.mark.usefixtures("paces")
def test_drafters_meet_the_same_requests_and_seeds(run, tmp_path):  # noqa: F811
    twin = export(make_drafter(), tmp_path / "twin")
    turns = write_rows(tmp_path / "turns.jsonl", {"turns": ["a", "b"]}, {"turns": ["c", "d"]})
    flags = "--drafter", tmp_path / "drafter", twin, "--prompts", turns, "--limit", 4, "--temperature", 2
    first, second = json.loads(run(*flags, "--json")[1])["results"]
    assert (first["prompts"], first["versus_first"]) == (4, None)
    assert second["versus_first"]["accepted_length_ratio_interval"] == [1, 1]
    shown = run(*flags)[1]
    assert "no clear difference" in shown and "…" not in shown


def test_a_verdict_needs_more_than_chance():
    rng = np.random.default_rng(0)
    first = np.stack([rng.uniform(20, 80, 30), np.full(30, 10.0)], 1)
    noise = np.stack([np.resize([0.98, 1.02], 30), np.ones(30)], 1)
    verdicts = [compare(first * noise * [gain, 1], first, "first")["verdict"] for gain in (0.95, 1, 1.05)]
    assert verdicts == ["worse", "no clear difference", "better"]


def test_a_run_is_measured_on_what_its_proof_had_and_never_on_other_data(train, run_config, tmp_path, capsys):
    folder = train(1).folder
    work = workload(config=folder / "config.yaml")
    prompts = work.prompt_sets[HELD_OUT].prompts
    config = ds_dflash.load_config(folder / "config.yaml")
    prepared = ds_dflash.prepare(config)
    divided = min(config.train.eval_every_steps, config.checkpoint.every_steps) < config.train.max_steps
    of_proof = prepared.held_out(divided and config.proof_prompts > 0).proof_prompts(1000, 1000, 0)
    assert sorted(prompt.ids for prompt in prompts) == sorted(of_proof)
    assert all(prompt.messages[-1]["content"].startswith("q") for prompt in prompts)
    assert work.sampling_summary(prompts).origin in ("the run", "generate.temperature")

    changed = tmp_path / "run.yaml"
    changed.write_text((folder / "config.yaml").read_text().replace("split_seed: 0", "split_seed: 1"))
    mistakes = {
        (changed,): "are not those that the run was trained with",
        (run_config, "--drafter", folder / "drafter"): "has no checkpoint",
        (folder / "config.yaml", "--system", "Be brief."): "--system cannot change",
    }
    for flags, message in mistakes.items():
        assert main(["eval", "--config", *map(str, flags)]) == 2
        assert message in capsys.readouterr().err


@pytest.mark.usefixtures("paces")
def test_other_weights_get_a_notice_and_a_copy_gets_none(run, train, tiny_target, tmp_path):  # noqa: F811
    folder = train(1).folder
    target = shutil.copytree(tiny_target(), tmp_path / "copy")
    (target / "generation_config.json").write_text(json.dumps({"eos_token_id": 257, "max_new_tokens": 9}))
    flags = "--target", target, "--drafter", folder / "drafter", folder / "checkpoints/step-6", "--json"

    def reports():
        return json.loads(run(*flags)[1])["results"]

    exported, checkpoint = reports()
    assert "other weights" not in str(exported["notes"] + checkpoint["notes"])
    assert checkpoint["serve_command"].startswith(f"ds-dflash export {folder}/checkpoints/step-6 --out ")
    shard = max(target.glob("*.safetensors"))
    torch.manual_seed(0)
    weights = {name: each + 1e-3 * torch.randn_like(each) for name, each in load_file(shard).items()}
    save_file(weights, shard, {"format": "pt"})
    assert all("trained for other weights" in str(report["notes"]) for report in reports())
