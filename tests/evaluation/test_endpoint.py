"""``ds-dflash eval --endpoint`` as a user runs it, against a stand-in for each engine."""

import asyncio
import itertools
import json
from contextlib import ExitStack
from pathlib import Path

import pytest
from mlflow import MlflowClient

import ds_dflash
from ds_dflash.cli import main
from ds_dflash.config.evaluation import validate_options
from ds_dflash.evaluation.comparison import Comparison
from ds_dflash.evaluation.server import counters, decoder
from ds_dflash.evaluation.server import report as report_module
from ds_dflash.evaluation.server.runner import ServerEvaluation
from tests import tiny
from tests.evaluation.stand_in import DRAFT_TOKENS, ENGINES, QUESTION, B, StandIn, save_models, serving

SERVERS = [{"engine": "vllm", "per_request": True}, *({"engine": engine} for engine in ENGINES)]
PROMPTS = 6
KEY = "sk-stand-in-4711"
every_server = pytest.mark.parametrize("kind", SERVERS, ids=["vllm-per-request", *ENGINES])


@pytest.fixture(scope="module")
def models(tmp_path_factory):
    return save_models(tmp_path_factory.mktemp("letters"))


@pytest.fixture
def start():
    with ExitStack() as stack:
        yield lambda **settings: stack.enter_context(serving(StandIn(**settings)))


@pytest.fixture
def prompts(tmp_path):
    return write_records(tmp_path / "prompts.jsonl", *({"prompt": f"question {index}"} for index in range(PROMPTS)))


@pytest.fixture
def run(models, prompts, capsys):
    def run(server, *flags):
        words = ["eval", "--target", models[0], "--endpoint", server.url, "--max-new-tokens", 13, "--device", "cpu"]
        words += [] if "--prompts" in flags else ["--prompts", prompts]
        capsys.readouterr()
        return main([str(word) for word in [*words, *flags]]), *capsys.readouterr()

    return run


@pytest.fixture
def report(run):
    def report(server, *flags):
        status, out, err = run(server, "--json", *flags)
        assert status == 0, err
        return json.loads(out)

    return report


@pytest.fixture
def error(run):
    def error(server, *flags):
        status, out, err = run(server, *flags)
        assert (status, out) == (2, "")
        return err

    return error


def write_records(path, *records):
    path.write_text("".join(json.dumps(record) + "\n" for record in records))
    return path


def codes(report):
    return [cause["code"] for cause in report["causes"]]


def from_request(number, act):
    """A hook that acts on that request of the stand-in, and on all later ones."""
    numbers = itertools.count()
    return lambda server: act(server) if next(numbers) >= number else None


def serve_another(server):
    server.counts.update(tokens=50, drafts=49, verified=147)


@every_server
def test_a_healthy_server_has_our_figure_and_no_cause(start, report, models, kind):
    baseline = start(engine=kind["engine"], draft_tokens=0)
    found = report(start(**kind, lag=1), "--drafter", models[1], "--baseline-endpoint", baseline.url, "--batch-size", 3)
    assert (found["accepted_length"], found["decoder_accepted_length"], found["causes"]) == (4, 4, [])
    assert (found["prompts"], found["tokens"], found["rounds"], found["draft_tokens"]) == (6, 6 * 13, 6 * 3, 3)
    assert found["counted_by"] == ("counters" if kind == {"engine": "vllm"} else "requests")
    assert found["speedup"] == pytest.approx(found["tokens_per_s"] / found["plain_tokens_per_s"])
    for name in ("accepted_length", "speedup", "tokens_per_s", "plain_tokens_per_s", "decoder_ratio"):
        assert found[f"{name}_interval"][0] <= found[name] <= found[f"{name}_interval"][1]
    for latency in (found["latency"], found["plain_latency"]):
        assert 0 < latency["time_to_first_token_s"]["median"] <= latency["request_s"]["median"]
        assert latency["time_per_output_token_s"]["median"] <= latency["time_per_output_token_s"]["p95"]


@every_server
def test_rounds_are_exact_although_servers_count_past_a_responses_end(start, report, tmp_path, kind):
    server = start(**kind, miss_share=0.3, end_share=0.1)
    records = [{"prompt": f"chat {index}"} for index in range(8)] + [{"text": f"text {index}"} for index in range(8)]
    found = report(server, "--prompts", write_records(tmp_path / "mixed.jsonl", *records), "--max-new-tokens", 200)
    whole = [(body.get("stream", False), written) for _, body, written in server.log if body.get("max_tokens") != 1]
    # Where the timed streams tell the rounds, they are those of two halves, each after one request to warm up.
    is_streamed = kind.get("per_request") or kind["engine"] == "llamacpp"
    counted = whole[-17:-9] + whole[-8:] if is_streamed else whole[-16:]
    assert len({tuple(written.prompt) for _, written in counted}) == 16
    assert found["tokens"] == sum(len(written.tokens) for _, written in counted)
    assert found["rounds"] == sum(written.rounds for _, written in counted)
    assert any(written.accepted + written.rounds >= len(written.tokens) for _, written in counted)
    assert found["accepted_length"] == (found["tokens"] - 16) / found["rounds"]


@pytest.mark.parametrize(("flags", "measured"), [((), 32), (("--waves", 9), 9), (("--waves", 50), 40)])
def test_waves_bound_the_requests_that_are_measured(start, report, tmp_path, flags, measured):
    many = write_records(tmp_path / "many.jsonl", *({"prompt": f"question {index}"} for index in range(40)))
    found = report(start(per_request=True), "--prompts", many, *flags)
    assert (found["prompts"], found["tokens"]) == (measured, 13 * measured)
    assert any("A higher --waves" in note for note in found["notes"]) == (measured < 40)


def test_waves_need_a_server(models, prompts, capsys):
    words = ["eval", "--target", models[0], "--drafter", models[1], "--prompts", prompts, "--waves", 32]
    assert main(list(map(str, words))) == 2
    assert "--waves does nothing without an --endpoint" in capsys.readouterr().err


def test_requests_are_sent_as_a_client_sends_them(start, report, tmp_path):
    call = {"id": "1", "type": "function", "function": {"name": "f", "arguments": '{"x": 1}'}}
    tools = [{"type": "function", "function": {"name": "f", "parameters": {}}}]
    agent = [
        {"role": "user", "content": "go"},
        {"role": "assistant", "content": "", "tool_calls": [call]},
        {"role": "tool", "content": "done", "tool_call_id": "1", "name": "f"},
    ]
    records = [{"messages": agent, "tools": tools, "temperature": 0.5, "top_p": 0.9}, {"turns": ["one", "two"]}]
    server = start()
    report(server, "--prompts", write_records(tmp_path / "log.jsonl", *records), "--template-args", '{"tag": 1}')
    bodies = {body["messages"][-1]["content"]: body for _, body, _ in server.log if body.get("stream")}
    sent = bodies["done"]
    assert (sent["messages"], sent["tools"], sent["chat_template_kwargs"]) == (agent, tools, {"tag": 1})
    assert (sent["temperature"], sent["top_p"], sent["top_k"]) == (0.5, 0.9, -1)
    assert not {"seed", "repetition_penalty"} & sent.keys()
    assert [message["content"] for message in bodies["two"]["messages"]] == ["one", "a" * 13, "two"]


def test_both_servers_get_the_same_work_in_turns_and_nothing_from_the_cache(start, report):
    log = []
    server = start(log=log, per_request=True)
    baseline = start(log=log, draft_tokens=0)
    report(server, "--baseline-endpoint", baseline.url)
    timed = [(each, body) for each, body, _ in log if body.get("stream")][2:]
    assert [url for url, _ in itertools.groupby(each.url for each, _ in timed)] == [
        server.url,
        baseline.url,
        server.url,
    ]
    sent = {each.url: [body for to, body in timed if to is each] for each in (server, baseline)}
    assert [body["messages"] for body in sent[server.url]] == [body["messages"] for body in sent[baseline.url]]
    for bodies in sent.values():
        assert len({(str(body["messages"]), body["cache_salt"]) for body in bodies}) == len(bodies)


def test_one_at_a_time_measures_a_sample_of_a_large_set(start, report, tmp_path):
    path = write_records(tmp_path / "many.jsonl", *({"prompt": str(index)} for index in range(500)))
    server = start(per_request=True)
    found = report(server, "--prompts", path)
    assert found["prompts"] == 32 and len(server.log) < 80
    assert "32 of the 500" in str(found["notes"])


@pytest.mark.parametrize("per_request", [False, True])
@pytest.mark.parametrize(("tokens", "length"), [(0, 1), (1, 2)])
def test_a_shorter_draft_in_a_full_batch_is_a_result(start, report, models, per_request, tokens, length):
    server = start(per_request=per_request, streamed_lengths=(tokens,))
    found = report(server, "--batch-size", 4, "--drafter", models[1])
    assert (found["draft_tokens"], found["causes"]) == (tokens, [])
    assert found["accepted_length"] == pytest.approx(length, rel=0.05)
    assert found["decoder_accepted_length"] == (length if tokens else None)


ASKING = tiny.TEMPLATE + "?"
THINKING = tiny.TEMPLATE + "<think>\n"


@pytest.mark.parametrize(
    ("settings", "flags", "expected", "words"),
    [
        ({"template": ASKING}, [], ["template"], "6 of 6 prompts differ"),
        ({"template": ASKING, "engine": "sglang"}, [], ["template"], r"the server has 'nt\\n?' where we have 'nt\\n'"),
        ({"template": "Be brief." + tiny.TEMPLATE, "engine": "llamacpp"}, [], ["template"], "At token 0"),
        ({"template": THINKING}, [], ["thinking_mode"], "<think>"),
        ({"template": THINKING, "drafted": B}, [], ["thinking_mode", "other_drafter"], "1.00 to our 4.00"),
        ({"template": "<|start|>"}, [], ["other_target"], "our tokenizer"),
        ({"drafted": B, "engine": "sglang"}, [], ["other_drafter"], "another drafter"),
        (
            {"drafted": QUESTION, "engine": "llamacpp"},
            ["--temperature", 1, "--max-new-tokens", 40],
            ["other_drafter"],
            "another drafter",
        ),
        ({"favourite": B}, [], ["other_target"], "100% of its tokens"),
        ({"favourite": B, "engine": "llamacpp"}, [], ["other_target"], "100% of its tokens"),
        ({"penalty": True}, [], ["sampling"], "repetition_penalty"),
        ({}, ["--temperature", 1], ["sampling"], "draft_sample_method"),
        ({"sampled_drafts": True}, ["--temperature", 1], [], ""),
        ({"engine": "sglang"}, ["--temperature", 1], [], ""),
        ({"draft_tokens": 1}, [], ["draft_length"], f"is 1, not {DRAFT_TOKENS}"),
        ({"per_request": True, "streamed_lengths": (1, 1, 3)}, ["--batch-size", 2], [], ""),
        ({"per_request": True, "streamed_lengths": (1, 1, 3), "drafted": B}, [], ["other_drafter"], "1.00 to our 4.00"),
        ({"draft_tokens": 5}, [], ["draft_length"], f"trained for {DRAFT_TOKENS}"),
        (
            {"template": ASKING, "drafted": QUESTION, "engine": "sglang"},
            ["--temperature", 1],
            ["template", "other_drafter"],
            "4.00 to our 1.00",
        ),
        ({"draft_tokens": 1}, ["--draft-tokens", 1], [], ""),
        ({"engine": "llamacpp", "cut_drafts": True}, [], ["draft_length"], "--spec-draft-p-min"),
    ],
)
def test_the_cause_is_named(start, report, models, settings, flags, expected, words):
    found = report(start(**settings), "--drafter", models[1], *flags)
    assert codes(found) == expected
    assert words in json.dumps(found["causes"])


def test_a_gap_that_may_be_chance_gets_a_note_and_no_cause(start, report, models):
    found = report(start(miss_share=0.2), "--drafter", models[1], "--limit", 1, "--max-new-tokens", 21)
    assert found["decoder_ratio"] < 0.97 < found["decoder_ratio_interval"][1]
    assert found["causes"] == [] and "may be chance" in str(found["notes"])


def test_a_template_that_ignores_the_thinking_argument_is_named_without_a_drafter(start, report, tmp_path):
    ours = tmp_path / "chat.jinja"
    ours.write_text(tiny.TEMPLATE + "{% if enable_thinking %}Ponder.{% endif %}")
    found = report(start(template=tiny.TEMPLATE + "Ponder."), "--chat-template", ours)
    assert (codes(found), found["decoder_accepted_length"]) == (["thinking_mode"], None)


def test_the_server_is_measured_although_the_target_is_too_large_here(start, report, models, monkeypatch):
    memory = decoder.psutil.virtual_memory()._replace(available=1)
    monkeypatch.setattr(decoder.psutil, "virtual_memory", lambda: memory)
    found = report(start(), "--drafter", models[1])
    assert (found["accepted_length"], found["decoder_accepted_length"]) == (4, None)
    assert "cannot run here" in str(found["notes"])


def test_our_decoders_results_serve_for_several_servers(start, models, prompts, monkeypatch):
    healthy, other = start(), start(drafted=B)
    given = {"target": models[0], "drafter": models[1], "prompts": prompts, "max_new_tokens": 9, "device": "cpu"}
    with ExitStack() as cleanup:
        evaluation = ServerEvaluation(validate_options(given | {"endpoint": healthy.url}), cleanup)
        assert evaluation.measure(healthy.url)[0].causes == []
        monkeypatch.delattr(Comparison, "decode")
        assert evaluation.measure(other.url)[0].causes[0].code == "other_drafter"


def test_other_traffic_never_passes_for_ours(start, error):
    assert "has other traffic" in error(start(hook=serve_another))
    assert "has other traffic" in error(start(hook=serve_another), "--batch-size", 2)


@pytest.mark.parametrize("kind", [SERVERS[0], *SERVERS[2:]])
def test_other_traffic_spoils_the_times_but_not_each_requests_counts(start, run, kind):
    baseline = start(engine=kind["engine"], draft_tokens=0)
    flags = ["--baseline-endpoint", baseline.url, "--json", "--min-speedup", 0.01]
    status, out, err = run(start(**kind, hook=serve_another), *flags)
    found = json.loads(out)
    assert (status, found["accepted_length"]) == (1, 4) and "is unknown" in err
    assert [found[name] for name in ("tokens_per_s", "latency", "speedup")] == [None] * 3
    assert found["plain_tokens_per_s"] and "other traffic" in str(found["notes"])


def test_a_server_without_counters(start, report, error):
    assert "--enable-metrics" in str(report(start(engine="sglang", has_metrics=False))["notes"])
    assert "--disable-log-stats" in error(start(has_metrics=False))


def test_counters_that_never_catch_up_give_no_figure(start, error, monkeypatch):
    monkeypatch.setattr(counters, "LAG_S", 0)
    assert "counted only 0 of" in error(start(lag=10**6))


@every_server
def test_the_only_model_at_metrics_is_the_served_one_whatever_its_label(start, report, kind):
    """With HF_HUB_OFFLINE, vLLM serves a model under its name and counts it under its folder."""
    offline = {"label": "/hub/models--owner--model/snapshots/31b7", "has_neighbour": False}
    baseline = start(engine=kind["engine"], draft_tokens=0, **offline)
    found = report(start(**kind, **offline), "--baseline-endpoint", baseline.url)
    assert (found["accepted_length"], found["draft_tokens"]) == (4, 3) and found["speedup"] > 0


def test_counters_of_several_other_models_are_refused_before_any_request(start, error):
    server = start(label="folder")
    assert "counts folder, neighbour at /metrics, and none of them is owner/model" in error(server)
    assert not server.log


def test_a_server_that_is_down(error):
    with serving(StandIn()) as server:
        pass
    assert f"--endpoint {server.url} cannot be reached" in error(server)


@pytest.mark.parametrize("engine", ENGINES)
def test_a_server_without_a_drafter_and_baselines_that_are_none(start, error, engine):
    server = start(engine=engine)
    assert "has no drafter" in error(start(engine=engine, draft_tokens=0))
    assert "has a drafter, so it is no baseline" in error(server, "--baseline-endpoint", server.url)
    for changes in ({"model": "other", "weights": "other"}, {"weights": "tuned", "favourite": B}):
        baseline = start(engine=engine, draft_tokens=0, **changes)
        assert "serves another model" in error(server, "--baseline-endpoint", baseline.url)


def test_the_baseline_may_keep_the_same_weights_elsewhere(start, report):
    baseline = start(draft_tokens=0, model="/models/model", weights="/models/model")
    assert report(start(), "--baseline-endpoint", baseline.url)["speedup"]


@every_server
@pytest.mark.parametrize("has_metrics", [True, False])
def test_a_restart_midway_gives_no_figure_even_if_no_request_fails(start, error, monkeypatch, kind, has_metrics):
    monkeypatch.setattr(counters, "LAG_S", 0)
    numbers = itertools.count()
    server = start(**kind, has_metrics=has_metrics, hook=lambda server: next(numbers) == 16 and server.restart())
    is_blind = kind == {"engine": "vllm"} and not has_metrics
    assert ("no counters" if is_blind else "restarted") in error(server)


@pytest.mark.parametrize(
    ("fault", "words"), [("drop", "stopped answering midway"), ("abort", "broke off"), ("fail", "HTTP 500")]
)
def test_failed_requests_give_no_figure(start, error, fault, words):
    assert words in error(start(hook=from_request(12, lambda _: fault)), "--batch-size", 3)


def test_the_key_comes_from_the_environment_and_reaches_no_output(start, run, error, monkeypatch):
    server = start(engine="sglang", key=KEY)
    assert "--api-key-env" in error(server)
    assert "--api-key-env: the variable" in error(server, "--api-key-env", "SERVER_KEY")
    monkeypatch.setenv("SERVER_KEY", KEY)
    status, *outputs = run(server, "--api-key-env", "SERVER_KEY", "--json")
    assert status == 0 and KEY not in str(outputs)
    server.key = "another"
    refusal = error(server, "--api-key-env", "SERVER_KEY")
    assert "Unauthorized" in refusal and KEY not in refusal
    assert KEY not in error(server, "--api-key-env", KEY)
    assert KEY not in error(server, "--baseline-endpoint", server.url.replace("//", f"//me:{KEY}@"))


@pytest.mark.parametrize(
    ("flags", "words"),
    [
        (["--min-speedup", 1], "needs a --baseline-endpoint"),
        (["--drafter", "one", "two"], "one --drafter"),
        (["--per-prompt", "new.jsonl"], "--per-prompt"),
        (["--baseline-endpoint", "host:8000"], "must be a URL"),
        (["--served-model", "absent"], "serves owner/model"),
        (["--max-new-tokens", 500], "no room"),
    ],
)
def test_mistakes_in_the_options(start, error, flags, words):
    assert words in error(start(context=500), *flags)


def test_the_table_comes_before_a_missed_threshold(start, run, monkeypatch):
    monkeypatch.setattr(report_module, "paired_ratio", lambda *_: (0.9, [0.8, 1.0]))
    flags = ["--baseline-endpoint", start(draft_tokens=0).url, "--batch-size", 1, 2, "--min-accepted-length", 2]
    status, out, err = run(start(template=ASKING + "{{ '\x1b[red]' }}?"), *flags)
    assert status == 1 and "is 1.000, below --min-accepted-length 2" in err
    assert out.count("Speed-up") == out.count("Likely cause (template)") == 2
    assert "Baseline" in out and "[red]" in out and "\x1b" not in out


@pytest.mark.parametrize(
    ("speedup", "interval", "verdict"),
    [
        (0.08, [0.001, 8], "The drafter does not pay with 1 at a time: the server is 0.08x"),
        (1.02, [1.01, 1.03], "The drafter does not pay"),
        (1.2, [0.9, 1.6], "It is unclear"),
        (1.2, [1.1, 1.3], "The drafter pays"),
    ],
)
def test_a_baseline_brings_a_verdict(start, run, monkeypatch, speedup, interval, verdict):
    monkeypatch.setattr(report_module, "paired_ratio", lambda *_: (speedup, interval))
    assert run(start(), "--baseline-endpoint", start(draft_tokens=0).url)[1].splitlines()[-1].startswith(verdict)


@pytest.mark.parametrize("kind", SERVERS[:2], ids=["requests", "counters"])
@pytest.mark.parametrize(
    ("baseline", "timings", "speedup"),
    [("vllm", [3.9], 3.9), ("vllm", [5, 2], 2), ("vllm", [5, 6], None), ("sglang", [5], 5)],
    ids=["possible", "slowed for a while", "always slower", "another engine"],
)
def test_no_drafter_is_credited_with_more_than_its_accepted_length(
    start, run, monkeypatch, kind, baseline, timings, speedup
):
    left = iter(timings)
    monkeypatch.setattr(report_module, "paired_ratio", lambda *_: (next(left), [1.5, 9]))
    flags = ["--baseline-endpoint", start(engine=baseline, draft_tokens=0).url, "--json", "--min-speedup", 1.5]
    status, out, _ = run(start(**kind), *flags)
    found = json.loads(out)
    assert (found["accepted_length"], found["speedup"], list(left)) == (4, speedup, [])
    expected = (0, "pays", False) if speedup else (1, None, True)
    assert (status, found["verdict"], "cannot explain" in str(found["notes"])) == expected
    assert found["tokens_per_s"] and bool(found["plain_tokens_per_s"]) == bool(speedup)


def test_each_depth_gets_a_report_with_the_servers_own_answers_as_history(start, report):
    server = start()
    shallow, deep = report(server, "--depth", 200)["results"]
    assert [(each["settings"]["depth"], each["prompts"]) for each in (shallow, deep)] == [(None, 6), (200, 6)]
    _, body, written = server.log[-1]
    assert len(written.prompt) >= 200 and len(body["messages"][1]["content"]) == 13


def test_a_depth_beyond_the_servers_context_is_refused_before_anything_is_measured(start, error):
    told = error(start(context=400), "--depth", 200, 500)
    assert "--depth 500" in told and "no room" in told
    assert "Measuring" not in told


def test_evaluate_works_inside_an_event_loop(start, models, prompts):
    async def cell():
        return ds_dflash.evaluate(models[0], prompts=prompts, endpoint=start().url, max_new_tokens=5)

    assert asyncio.run(cell()).accepted_length == 4


@pytest.mark.slow
def test_mlflow_gets_the_figures_but_no_prompt(start, run, store):
    assert run(start(template=ASKING), "--mlflow", store, "--experiment", "endpoint")[0] == 0
    client = MlflowClient(store)
    (logged,) = client.search_runs([client.get_experiment_by_name("endpoint").experiment_id])
    assert logged.data.metrics["eval/accepted_length"] == 1 and logged.data.params["engine"] == "vLLM"
    assert {"eval/tokens_per_s_low", "eval/time_to_first_token_s_p95"} <= logged.data.metrics.keys()
    (cause,) = json.loads(Path(client.download_artifacts(logged.info.run_id, "report.json")).read_text())["causes"]
    assert (cause["code"], cause["where"]) == ("template", "")
