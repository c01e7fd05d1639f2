"""Responses that loop, or that reach the end of a server's context or of the memory."""

import itertools
import json
import shutil
from unittest.mock import Mock

import pytest

from ds_dflash.decoding import cache_sizing, loops
from ds_dflash.generation.streaming import read_stream
from tests.chat_server import completion
from tests.data.helpers import read
from tests.generation.conftest import chat
from tests.target.checkpoints import edit_json

EOS = 257


@pytest.fixture
def long_job(job, shallow_target):
    """A job with the default limits, for a target whose context is 40,960."""
    folder = shutil.copytree(shallow_target, job.out.parent / "target")
    edit_json(folder / "config.json", max_position_embeddings=40960)
    job.config.write_text(json.dumps({"target": {"model": str(folder), "precision": "fp32"}}))
    return job


@pytest.fixture
def encode(shallow_target):
    from transformers import AutoTokenizer

    tokenizer = AutoTokenizer.from_pretrained(shallow_target)
    return lambda text: tokenizer.encode(text, add_special_tokens=False)


def answers(job):
    return [row["messages"][1::2] for row in job.rows()]


def whole(text, ids, finish_reason="length", key="content"):
    return 200, {"choices": [{"message": {key: text}, "token_ids": ids, "finish_reason": finish_reason}]}


def chunk(delta, ids=None, finish_reason=None):
    return {"choices": [{"index": 0, "delta": delta, "token_ids": ids, "finish_reason": finish_reason}]}


def events(*chunks):
    return b"".join(f"data: {json.dumps(each, ensure_ascii=False)}\r\n\r\n".encode() for each in chunks)


@pytest.mark.parametrize("with_ids", [True, False])
def test_an_endless_stream_is_broken_off_and_its_conversation_ends(long_job, server, encode, capsys, with_ids):
    ids = {character: encode(character) if with_ids else None for character in "Look:again,Yes "}

    def reply(body):
        if body["messages"][-1]["content"] == "loop":
            text = itertools.chain("Look:", itertools.cycle("again, "))
        else:
            text = "Yes"
        pieces = (chunk({"content": character}, ids[character]) for character in text)
        chunks = itertools.chain(pieces, [chunk({}, [EOS] * with_ids, "stop")])
        return (200, chunks) if body.get("stream") else whole("Yes", None)

    server.reply = reply
    long_job.write(chat("a", "loop", "c"), chat("d"))
    assert long_job.run(*server.settings) == 0
    (first, looped), (other,) = answers(long_job)
    assert (first["content"], other["content"], looped["content"]) == ("Yes", "Yes", "Look:again, ")
    assert looped.get("token_ids") == (encode("Look:again, ") if with_ids else None)
    assert first.get("token_ids") == ([*encode("Yes"), EOS] if with_ids else None)
    assert [message.get("stopped", True) for message in read(long_job.out)[0].messages[1::2]] == [True, False]
    output = capsys.readouterr()
    assert "fell into a loop, kept up to where the repeats begin: 1" in output.out
    assert "turn 3: the answer before it fell into a loop" in output.out
    assert "cannot stream" not in output.err


@pytest.mark.parametrize("streamed", [(400, "no ids with streaming"), None], ids=["refused", "without ids"])
def test_a_server_that_streams_no_ids_gives_whole_replies_which_are_cut_alike(
    long_job, server, encode, capsys, streamed
):
    text = "Look:" + "again, " * 400 + "Done."

    def reply(body):
        if body.get("stream"):
            return streamed or (200, iter([chunk({"content": "x"}, None, "stop")]))
        return whole(text, [*encode(text), EOS], "stop")

    server.reply = reply
    long_job.write(chat("a"))
    assert long_job.run(*server.settings) == 0
    assert answers(long_job)[0][0]["token_ids"] == encode("Look:again, ")
    assert "cannot stream" in capsys.readouterr().err

    long_job.out.unlink()
    assert long_job.run(*server.settings, "generate.stop_loops=false") == 0
    assert answers(long_job)[0][0]["content"] == text


def test_a_loop_in_reasoning_without_ids_loses_the_answer_after_it(long_job, server):
    message = {"reasoning": "So. " + "Wait! " * 400, "content": "42"}
    server.reply = lambda body: (200, {"choices": [{"message": message, "finish_reason": "stop"}]})
    assert long_job.run(*server.settings) == 0
    cut = {"role": "assistant", "content": "", "reasoning_content": "So. Wait!", "finish_reason": "repetition"}
    assert answers(long_job)[0] == [cut]


@pytest.mark.parametrize("finish_reason", ["length", "stop"])
def test_counting_is_a_loop_only_if_it_never_ends(long_job, server, encode, finish_reason):
    text = "Steps:" + "".join(f"\nAdd {number}." for number in range(1, 400))
    server.reply = lambda body: whole(text, encode(text) + [EOS] * (finish_reason == "stop"), finish_reason)
    long_job.write(chat("a"))
    assert long_job.run(*server.settings) == 0
    assert answers(long_job)[0][0]["content"] == (text if finish_reason == "stop" else "Steps:\nAdd 1.")


def test_a_stream_that_breaks_off_is_asked_for_again(long_job, server):
    endings = iter(["length", None, "stop"])
    server.reply = lambda body: (200, iter([chunk({"content": "x"}, [7, EOS], next(endings))]))
    long_job.write(chat("a"))
    assert long_job.run(*server.settings) == 0
    assert len(server.requests) == 3
    assert answers(long_job)[0][0]["token_ids"] == [7, EOS]


@pytest.mark.parametrize("written", [3, 4], ids=["all ids", "ids are missing"])
def test_a_stream_gives_the_reply_that_would_come_in_one_piece(written):
    usage = {"completion_tokens": written}
    stream = events(
        chunk({"role": "assistant", "content": ""}) | {"prompt_token_ids": [5]},
        chunk({"reasoning": "a\u2028é"}, [1]),
        chunk({"tool_calls": [{"index": 0, "id": "c", "function": {"name": "f", "arguments": "{"}}]}, [2]),
        chunk({"tool_calls": [{"index": 0, "function": {"arguments": "}"}}]}, [3], "tool_calls"),
        {"choices": [], "usage": usage},
    )
    call = {"type": "function", "id": "c", "function": {"name": "f", "arguments": "{}"}}
    choice = {"index": 0, "message": {"reasoning": "a\u2028é", "tool_calls": [call]}, "finish_reason": "tool_calls"}
    if written == 3:
        choice["token_ids"] = [1, 2, 3]
    single_bytes = (bytes([byte]) for byte in b": ping\n\n" + stream)
    assert read_stream(single_bytes, lambda _: False) == {"choices": [choice], "prompt_token_ids": [5], "usage": usage}


@pytest.mark.parametrize("listed", [True, False])
def test_the_default_limit_works_with_a_server_of_a_short_context(long_job, server, capsys, listed):
    def reply(body):
        if body.get("max_tokens", 0) > 8192 - 20:
            return 400, {"message": "This model's maximum context length is 8192 tokens."}
        return completion(body)

    server.reply = reply
    server.models = [{"id": "other name", "max_model_len": 8192}] * listed
    long_job.write(chat("a long enough question"))
    assert long_job.run(*server.settings) == 0
    assert answers(long_job)[0][0]["content"] == "A LONG ENOUGH QUESTION"
    limits = [body.get("max_tokens") for *_, body in server.requests[1:]]
    if listed:
        assert len(limits) == 1 and limits[0] > 8100
        assert "context is 8,192 tokens" in capsys.readouterr().err
    else:
        assert limits == [32768, None]


@pytest.mark.slow
def test_responses_are_cut_and_counted_where_the_memory_ends(long_job, monkeypatch, capsys):
    monkeypatch.setattr(cache_sizing, "MIN_SEQUENCE_TOKENS", 16)
    monkeypatch.setattr(cache_sizing, "_profile_free_bytes", lambda runner, *_: 6 * runner.cache.page_bytes)
    long_job.write(chat("a"), chat("b" * 100), chat("c"))
    assert long_job.run() == 0
    output = capsys.readouterr()
    assert "no sequence of more than 79 tokens" in output.err
    assert "because the memory holds no longer sequence: 2" in output.out
    assert "line 2: its" in output.out and "fill the KV cache" in output.out


@pytest.mark.slow
def test_a_local_loop_is_stopped_and_left_out(long_job, monkeypatch, capsys):
    monkeypatch.setattr(loops, "MIN_REPEATED_TOKENS", 12)
    monkeypatch.setattr(loops, "CHECK_EVERY", 5)
    written = itertools.chain([1, 2], itertools.cycle([3, 4, 5]))
    steps = []

    def choose(_, logits, uniforms):
        steps.append(next(written))
        return logits.argmax(-1).fill_(steps[-1])

    monkeypatch.setattr("ds_dflash.decoding.sampling.Sampling.choose", choose)
    monkeypatch.setattr("ds_dflash.generation.job.time", Mock(perf_counter=Mock(side_effect=[0, 1, 2])))
    long_job.write(chat("a", "b"))
    assert long_job.run("generate.max_new_tokens=500") == 0
    # The engine's warm-up takes the first token.
    ((answer,),) = answers(long_job)
    assert (answer["token_ids"], answer["finish_reason"]) == ([2, 3, 4, 5], "repetition")
    assert len(steps) == 1 + 20
    told = capsys.readouterr().out
    assert "1 response, 4 tokens" in told and "20 tokens/s" in told
