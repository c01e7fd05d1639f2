import json
import shutil
import subprocess
import sys
import threading
import zlib
from unittest.mock import Mock

import pytest
import xxhash

from ds_dflash.config.load import load_config
from ds_dflash.decoding.sampling import GREEDY
from ds_dflash.generation.backend import Request, Response
from ds_dflash.generation.endpoint import EndpointBackend
from tests.chat_server import KEY, completion
from tests.data.helpers import assistant, read, template_tokenizer, user
from tests.generation.conftest import chat
from tests.jobs import REPOSITORY
from tests.target.checkpoints import edit_json


def test_settings_and_history_go_out_and_ids_come_back(job, server):
    job.write(chat("a", "b"))
    settings = ["temperature=0.6", "top_k=20", "served_model=served", "extra_body={seed: null, min_p: 0.1}"]
    assert job.run(*server.settings, "data.template_args={think: true}", *(f"generate.{s}" for s in settings)) == 0
    answer = {"role": "assistant", "content": "A", "reasoning_content": "hm"}
    assert job.rows()[0]["messages"][1] == {**answer, "token_ids": [7, 257]}
    assert server.requests[-1] == (
        "/v1/chat/completions",
        f"Bearer {KEY}",
        {
            "model": "served",
            "messages": [{"role": "user", "content": "a"}, answer, {"role": "user", "content": "b"}],
            "max_tokens": 10,
            "temperature": 0.6,
            "top_p": 1.0,
            "top_k": 20,
            "min_p": 0.1,
            "repetition_penalty": 1.0,
            "chat_template_kwargs": {"think": True},
            "return_token_ids": True,
        },
    )
    assert not any(KEY in path.read_text() for path in job.out.parent.rglob("*") if path.is_file())


@pytest.mark.parametrize(
    "reply",
    [
        lambda body: (200, {"choices": [{"message": {"content": "x"}}]}),
        lambda body: completion(body, prompt_token_ids=[1]),
    ],
    ids=["no ids", "ids after another prompt"],
)
def test_it_says_when_ids_are_not_exact(job, server, capsys, reply):
    server.reply = reply
    assert job.run(*server.settings) == 0
    assert not any("token_ids" in row["messages"][1] for row in job.rows())
    output = capsys.readouterr()
    assert "no token ids" in output.err and "tokenised again: 7" in output.out


@pytest.mark.parametrize(("listed", "with_ids"), [(False, True), (False, False), (True, True)])
def test_a_server_is_told_an_unlisted_end_of_turn_and_cut_if_it_writes_past(
    job, server, shallow_target, listed, with_ids
):
    tokenizer, folder = template_tokenizer("qwen2_5"), shutil.copytree(shallow_target, job.out.parent / "target")
    tokenizer.save_pretrained(folder)
    end, text = tokenizer.convert_tokens_to_ids("<|im_end|>"), "Yes<|im_end|>\n<|im_start|>user\nMore"
    (folder / "generation_config.json").unlink()
    if listed:
        (folder / "generation_config.json").write_text(json.dumps({"eos_token_id": [257, end]}))
    choice = {"message": {"content": text}, "finish_reason": "length", "token_ids": tokenizer.encode(text) * with_ids}
    server.reply = lambda body: (200, {"choices": [choice]})
    job.write(chat("a", "b"))
    assert job.run(*server.settings, f"target.model={folder}") == 0
    body, answer = server.requests[-1][2], job.rows()[0]["messages"][1]
    assert body.get("stop_token_ids") == (None if listed else [end])
    assert body["messages"][1] == {"role": "assistant", "content": "Yes"}
    assert answer.get("token_ids") == (tokenizer.encode("Yes<|im_end|>") if with_ids else None)


@pytest.mark.parametrize(
    ("ending", "stored"),
    [
        ({"finish_reason": "length"}, {"finish_reason": "length"}),
        ({"finish_reason": "stop", "stop_reason": "###"}, {"finish_reason": "length"}),
        ({"finish_reason": "stop", "stop_reason": 257}, {}),
    ],
)
def test_a_cut_reply_without_ids_is_stored_as_cut_and_no_mark_is_sent(job, server, ending, stored):
    server.reply = lambda body: (200, {"choices": [{"message": {"content": "x"}, **ending}]})
    job.write(chat("a", "b"))
    assert job.run(*server.settings) == 0
    assert job.rows()[0]["messages"][1::2] == [assistant("x", **stored)] * 2
    assert server.requests[-1][2]["messages"][1] == assistant("x")
    assert [message.get("stopped", True) for message in read(job.out)[0].messages[1::2]] == [not stored] * 2


def test_a_prefill_is_not_kept_as_an_answer(job, server):
    job.write({"messages": [user("a"), assistant("It is", prefix=True)], "continue_final_message": True})
    assert job.run(*server.settings) == 0
    assert [message["content"] for message in job.rows()[0]["messages"]] == ["a", "A"]


def test_without_ids_the_rate_comes_from_the_servers_count(job, server, monkeypatch, capsys):
    server.reply = lambda body: (200, {"choices": [{"message": {"content": "x"}}], "usage": {"completion_tokens": 9}})
    monkeypatch.setattr("ds_dflash.generation.job.time", Mock(perf_counter=Mock(side_effect=[0, 1, 4])))
    assert job.run(*server.settings) == 0
    assert capsys.readouterr().out.endswith("3.0 s for 7 prompts: 21 tokens/s.\n")


def test_requests_overlap_and_the_output_keeps_its_order(job, server):
    last_arrived = threading.Event()

    def hold_the_first(body):
        question = body["messages"][0]["content"]
        if question == "question 6":
            last_arrived.set()
        return completion(body) if question != "question 0" or last_arrived.wait(20) else (400, "alone")

    server.reply = hold_the_first
    assert job.run(*server.settings, "generate.batch_size=2") == 0
    assert [row["messages"][1]["content"] for row in job.rows()] == [f"QUESTION {index}" for index in range(7)]


def test_passing_faults_are_retried_and_a_refused_prompt_is_skipped(job, server, capsys):
    faults = {"question 1": [429, 503, None], "question 2": [400]}

    def flaky(body):
        statuses = faults.get(body["messages"][0]["content"])
        return (statuses.pop(), "not this one") if statuses else completion(body)

    server.reply = flaky
    assert job.run(*server.settings, "generate.retries=3") == 0
    assert [row["messages"][0]["content"][-1] for row in job.rows()] == list("013456")
    assert f'{job.prompts}, line 3: the endpoint answered HTTP 400 "not this one"' in capsys.readouterr().out


def refusing(*questions):
    return lambda body: (400, "no") if body["messages"][-1]["content"] in questions else completion(body)


def asked(server):
    """The questions since the last call, without the trials."""
    questions = [body["messages"][-1]["content"] for *_, body in server.requests]
    server.requests.clear()
    return sorted(question for question in questions if question != "Hi")


@pytest.mark.parametrize(("total", "good"), [(200, 20), (7, 2)], ids=["many", "few"])
def test_a_server_that_starts_to_refuse_all_stops_the_job_which_resumes(job, server, capsys, total, good):
    job.write(*(chat(f"q{index}") for index in range(total)))
    answers = iter(range(good + 1))
    server.reply = lambda body: (400, "gone") if next(answers, None) is None else completion(body)
    assert job.run(*server.settings, "generate.batch_size=1") == 2
    assert "the same command resumes" in capsys.readouterr().err and not job.out.exists()
    assert len(asked(server)) < 50
    server.reply = completion
    assert job.run(*server.settings) == 0
    assert [row["messages"][1]["content"] for row in job.rows()] == [f"Q{index}" for index in range(total)]
    assert f"Resuming: {good} of {total} prompts are done" in capsys.readouterr().err


@pytest.mark.parametrize("refused", [4, 11])
def test_many_refused_rows_need_a_higher_share(job, server, capsys, refused):
    job.write(chat("short"), *[chat("long")] * refused)
    server.reply = refusing("long")
    assert job.run(*server.settings) == 2 and "data.max_bad_share" in capsys.readouterr().err
    assert job.run(*server.settings, "data.max_bad_share=1") == 0 and len(job.rows()) == 1


@pytest.mark.parametrize("ranks", [1, 2])
def test_the_rows_that_a_server_failed_are_asked_again_and_no_others(job, server, monkeypatch, capsys, ranks):
    def run(*overrides):
        monkeypatch.setenv("WORLD_SIZE", str(ranks))
        for rank in range(ranks):
            monkeypatch.setenv("RANK", str(rank))
            assert job.run(*server.settings, "data.max_bad_share=1", *overrides) == 0
        return [[message["content"] for message in row["messages"][1::2]] for row in job.rows()]

    job.write(chat("a"), chat("b"), chat("c", "d"))
    server.reply = refusing("b", "d")
    assert run() == [["A"], ["C"]] and "The same command asks for them again" in capsys.readouterr().out
    first, server.reply = job.out.read_bytes(), refusing("b", "c")
    assert run() == [["A"], ["C"]] and not list(job.out.parent.glob(".*/earlier-*"))
    server.reply = lambda body: (503, "down")
    assert run("generate.retries=0") == [["A"], ["C"]] and "keeps the gaps" in capsys.readouterr().err
    server.reply, _ = completion, asked(server)
    assert run() == [["A"], ["B"], ["C", "D"]] and asked(server) == ["b", "c", "d"]
    assert next(job.out.parent.glob(".*/earlier-1.jsonl")).read_bytes() == first
    assert run() and "already complete" in capsys.readouterr().err and not server.requests
    assert not list(job.out.parent.glob(".*/*.log"))


def test_an_answer_that_was_broken_off_is_asked_again_and_never_kept(job, server, capsys):
    endings = {"a": ["abort"], "b": ["error", "abort"], "c": ["content_filter"], "d": ["repetition"]}

    def reply(body):
        if left := endings.get(body["messages"][0]["content"]):
            return 200, {"choices": [{"message": {"content": "half"}, "finish_reason": left.pop()}]}
        return completion(body)

    job.write(*map(chat, "abcd"))
    server.reply = reply
    assert job.run(*server.settings, "generate.retries=1") == 0
    assert [row["messages"][1]["content"] for row in job.rows()] == ["A", "half"]
    told = capsys.readouterr().out
    assert "line 2: the endpoint broke off" in told and "content filter" in told and "context's end: 1" in told


def test_sglangs_ids_are_kept(job, server):
    server.reply = lambda body: (200, {"choices": [{"message": {"content": "x"}, "response_token_ids": [87, 257]}]})
    assert job.run(*server.settings) == 0
    assert job.rows()[0]["messages"][1]["token_ids"] == [87, 257]


@pytest.mark.parametrize("strict", [False, True])
def test_the_models_own_penalties_are_turned_off_unless_the_server_knows_none(job, server, capsys, strict):
    server.reply = lambda body: (400, "unknown: min_p") if strict and "min_p" in body else completion(body)
    assert job.run(*server.settings, "generate.temperature=1") == 0
    body = server.requests[-1][2]
    assert (body.get("repetition_penalty"), body.get("min_p")) == ((None, None) if strict else (1, 0))
    assert ("refuses repetition_penalty or min_p" in capsys.readouterr().err) == strict


def test_a_key_in_the_body_may_be_renewed_but_another_text_may_not_change(job, server, capsys):
    def run(key, effort):
        return job.run(*server.settings, f"generate.extra_body={{api_key: {key}, reasoning_effort: {effort}}}")

    server.reply = refusing("question 3")
    assert run("first", "high") == 0
    server.reply = completion
    assert run("first", "low") == 2 and "generate.extra_body: was" in capsys.readouterr().err
    assert run("second", "high") == 0 and len(job.rows()) == 7


def as_begun_by_an_earlier_release(job, changes):
    """From a job whose server has failed a record."""
    folder = job.out.with_name(".chats.jsonl.progress")
    then = json.loads((folder / "settings").read_text()) | changes
    del then["job"], then["the chat template"]
    (folder / "settings").write_text(json.dumps(then))
    name = xxhash.xxh64_hexdigest(json.dumps(then, sort_keys=True).encode())
    log = next(folder.glob("*.log")).rename(folder / f"{name}-0.log")
    # Only the words of its note said that the server had failed a record.
    text = log.read_bytes()
    assert b'"server_failed": 1' in text
    bodies = [line[9:].replace(b', "server_failed": 1', b"") for line in text.splitlines()]
    log.write_bytes(b"".join(b"%08x %s\n" % (zlib.crc32(body), body) for body in bodies))
    for path in job.out, folder / "gaps", folder / "written":
        path.unlink()
    return folder


def test_an_earlier_releases_journal_keeps_only_the_rows_that_it_read_rightly(job, server, capsys):
    rows = [{"prompt": f"question {index}"} for index in range(7)]
    job.write(*rows[:4], "unread then", *rows[5:])
    server.reply = refusing("question 3")
    assert job.run(*server.settings) == 0
    as_begun_by_an_earlier_release(job, {})
    server.reply, _ = completion, asked(server)
    job.write(*({**row, "System Prompt": "S"} for row in rows))
    assert job.run(*server.settings) == 2 and "may have misread" in capsys.readouterr().err
    rows[1]["System Prompt"], rows[5]["chat_template_kwargs"] = "S", {"think": False}
    job.write(*rows)
    assert job.run(*server.settings, "seed=1") == 2
    assert job.run(*server.settings) == 0
    assert asked(server) == [f"question {index}" for index in (1, 3, 4, 5)]
    assert [row["messages"][-2]["content"] for row in job.rows()] == [row["prompt"] for row in rows]
    assert job.rows()[1]["messages"][0]["content"] == "S"


def test_an_earlier_releases_journal_loses_its_key_and_has_its_failed_rows_asked_again(job, server, monkeypatch):
    settings = *server.settings, f"generate.extra_body={{api_key: {KEY}}}"
    server.reply = refusing("question 3")
    assert job.run(*settings) == 0
    folder = as_begun_by_an_earlier_release(job, {"generate.extra_body": {"api_key": KEY}})
    server.reply, _ = completion, asked(server)
    assert job.run(*settings) == 0
    assert asked(server) == ["question 3"] and len(job.rows()) == 7
    assert KEY not in (folder / "settings").read_text()


@pytest.mark.parametrize(
    ("status", "remedy", "requests"),
    [
        (401, "generate.api_key_env", 1),
        (404, "generate.served_model", 1),
        (302, "generate.endpoint", 1),
        (307, "generate.endpoint", 1),
        (400, "generate.extra_body", 1),
        (200, "did not send a chat completion", 1),
        (500, "generate.retries is 2", 3),
    ],
)
def test_a_failing_server_stops_the_job_without_showing_the_key(job, server, capsys, status, remedy, requests):
    server.reply = lambda body: (status, {"error": f"about {KEY}"})
    assert job.run(*server.settings, "generate.retries=2") == 2
    error = capsys.readouterr().err
    assert remedy in error and "about ***" in error and KEY not in error
    assert len(server.requests) == requests and not job.out.exists()


def test_a_misplaced_key_is_refused_without_being_shown(job, server, monkeypatch, capsys):
    assert job.run(f"generate.endpoint=http://me:{KEY}@127.0.0.1:{server.server_port}/v1") == 2
    assert job.run(*server.settings, f"generate.api_key_env={KEY}") == 2
    monkeypatch.setenv("MY_KEY", f"{KEY}\nmore")
    assert job.run(*server.settings) == 2
    error = capsys.readouterr().err
    assert error.count("generate.api_key_env") == 3 and KEY not in error and not server.requests


def test_a_tool_call_is_kept_and_sent_back_in_the_apis_form(job, server):
    call = {"id": "c1", "type": "function", "function": {"name": "look", "arguments": '{"at": 1}'}}
    server.reply = lambda body: (200, {"choices": [{"message": {"content": None, "tool_calls": [call]}}]})
    job.write(chat("a", "b"))
    assert job.run(*server.settings) == 0
    assert job.rows()[0]["messages"][1]["tool_calls"][0]["function"] == {"name": "look", "arguments": {"at": 1}}
    assert server.requests[-1][2]["messages"][1] == {"role": "assistant", "content": "", "tool_calls": [call]}


@pytest.mark.parametrize("authorization", [None, f"Bearer {KEY}"], ids=["no key", "a key"])
def test_the_openai_variables_do_not_reach_the_server(job, server, monkeypatch, caplog, authorization):
    for name in ("API_KEY", "ADMIN_KEY", "ORG_ID", "PROJECT_ID", "WEBHOOK_SECRET"):
        monkeypatch.setenv(f"OPENAI_{name}", "ambient")
    monkeypatch.setenv("OPENAI_BASE_URL", f"http://127.0.0.1:{server.server_port}/ambient")
    monkeypatch.setenv("OPENAI_CUSTOM_HEADERS", "Authorization: ambient\nX-Team: ambient\nUser-Agent: ambient")
    caplog.set_level("DEBUG")
    assert job.run(*server.settings[: 2 if authorization else 1]) == 0
    assert {request[:2] for request in server.requests} == {("/v1/chat/completions", authorization)}
    assert "ambient" not in "".join(server.headers)
    assert "/chat/completions" in caplog.text and KEY not in caplog.text


def test_a_server_that_never_answers_times_out(job, server, capsys):
    finished = threading.Event()
    server.reply = lambda body: (None, finished.wait())
    assert job.run(*server.settings, "generate.timeout_s=0.05", "generate.retries=0") == 2
    finished.set()
    assert "timed out" in capsys.readouterr().err


@pytest.mark.parametrize("start", [f"ftp://me:{KEY}", f"http://me:{KEY}/a"])
def test_a_proxy_that_cannot_be_used_is_named_without_its_password(job, server, monkeypatch, capsys, start):
    monkeypatch.setenv("https_proxy", f"{start}@127.0.0.1:{server.server_port}")
    assert job.run(*server.settings) == 2
    assert "proxy variables" in (said := capsys.readouterr().err) and KEY not in said


def test_the_batch_is_not_capped_by_a_connection_pool(job, server):
    # The HTTP library's pool holds 100 by default.
    batch = 101
    everyone = threading.Barrier(batch, timeout=120)

    def wait_for_everyone(body):
        everyone.wait()
        return completion(body)

    server.reply = wait_for_everyone
    config = load_config(job.config, [*server.settings, "data.train=unused", "generate.retries=0"])
    backend = EndpointBackend(config.generate, GREEDY, config.target.model, batch, ())
    for key in range(batch):
        backend.submit(key, Request(chat("a")["messages"], None, {}, [], 1, 0))
    answers = {}
    while len(answers) < batch:
        answers |= backend.collect()
    assert all(isinstance(answer, Response) for answer in answers.values())


SUBMIT_AND_EXIT = """
import sys
from ds_dflash.config.load import load_config
from ds_dflash.decoding.sampling import GREEDY
from ds_dflash.generation.endpoint import EndpointBackend, Request

assert "openai" not in sys.modules
config = load_config(sys.argv[1], sys.argv[2:])
EndpointBackend(config.generate, GREEDY, config.target.model, 1, ()).submit(0, Request([], None, {}, [], 1, 0))
sys.stdin.read()
"""


def test_the_client_is_imported_late_and_a_waiting_request_does_not_hold_up_the_exit(job, server):
    asked, finished = threading.Event(), threading.Event()

    def never_answer(body):
        asked.set()
        return None, finished.wait()

    server.reply = never_answer
    command = [sys.executable, "-c", SUBMIT_AND_EXIT, job.config, *server.settings, "data.train=unused"]
    with subprocess.Popen(command, cwd=REPOSITORY, stdin=subprocess.PIPE) as process:
        try:
            assert asked.wait(100)
            process.stdin.close()
            assert process.wait(100) == 0
        finally:
            process.kill()
            finished.set()


def test_a_rows_template_arguments_go_out_over_the_runs(job, server):
    job.write({**chat("a"), "extra_body": {"chat_template_kwargs": {"think": False}}})
    assert job.run(*server.settings, "data.template_args={think: true, tone: dry}") == 0
    assert server.requests[-1][2]["chat_template_kwargs"] == {"think": False, "tone": "dry"}


def test_a_changed_eos_list_is_noticed_without_the_weights(job, server, shallow_target, tmp_path, capsys):
    folder = shutil.copytree(shallow_target, tmp_path / "target", ignore=shutil.ignore_patterns("model*"))
    settings = [*server.settings, f"target.model={folder}"]
    assert job.run(*settings) == job.run(*settings) == 0
    edit_json(folder / "generation_config.json", eos_token_id=[257, 7])
    assert job.run(*settings) == 2
    assert "  the target's config or EOS tokens: was" in capsys.readouterr().err
