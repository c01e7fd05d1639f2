"""Each request is trained once, behind its own prompt, and a conversation stays on one side of the split."""

import random
import re
from collections import Counter
from itertools import chain

import pytest

from ds_dflash.data.prepare import prepare
from ds_dflash.data.template.chat_template import Template
from ds_dflash.errors import UserError
from tests.data.helpers import KINDS, assistant, chat, run_config, segments_in, template_tokenizer, user, write_lines
from tests.data.simulated_server import Server

pytestmark = pytest.mark.slow
PLAIN, THINKER = template_tokenizer("plain"), template_tokenizer("open_reasoning")


@pytest.fixture
def run(tmp_path):
    def run(train, tokenizer=PLAIN, **data):
        if isinstance(train, list) and "path" not in train[0]:
            train = write_lines(tmp_path / "train.jsonl", train)
        config = run_config(train, **{"row_tokens": 2048, "cache_dir": tmp_path / "cache", **data})
        return prepare(config.data, tokenizer, len(tokenizer))

    return run


def requests_in(rows):
    """The prompt and the reply of each supervised run."""
    runs = ((ids, re.finditer(b"\1+", bytes(flags))) for ids, flags in segments_in(rows))
    return [(ids[: run.start()], ids[run.start() : run.end()]) for ids, found in runs for run in found]


def replies_in(rows, tokenizer=PLAIN):
    return sorted(tokenizer.decode(list(reply)).removesuffix("<|over|>") for _, reply in requests_in(rows))


def turns(name, count):
    pairs = ((user(f"{name} asks {turn}"), assistant(f"{name}/{turn}")) for turn in range(count))
    return [message for pair in pairs for message in pair]


def log(messages):
    """A line for each answer."""
    ends = [index for index, message in enumerate(messages) if message["role"] == "assistant"]
    return [{"messages": messages[:end], "response": messages[end]} for end in ends]


def names_in(rows, tokenizer=PLAIN):
    return {re.search(r"(\w+)/\d", reply)[1] for reply in replies_in(rows, tokenizer) if re.search(r"\w/\d", reply)}


@pytest.mark.parametrize("seed", range(3))
@pytest.mark.parametrize("kind", KINDS)
def test_a_shuffled_log_gives_exactly_what_the_server_wrote(run, tmp_path, kind, seed):
    rng, tokenizer = random.Random(f"{kind} {seed}"), template_tokenizer(kind)
    server = Server(kind, tokenizer, rng)
    questions = [server.text() for _ in range(40)]
    for number in range(30):
        server.converse(number, rng.choice(questions), rng.randint(1, 5))
    lines = [each.line for each in server.served] + [each.line for each in rng.sample(server.served, 9)]
    rng.shuffle(lines)
    (tmp_path / "logs").mkdir()
    for number in range(3):
        write_lines(tmp_path / "logs" / f"{number}.jsonl", lines[number::3])

    prepared = run(tmp_path / "logs", tokenizer, eval_share=0.3, split_seed=seed)
    train, held = requests_in(prepared.train), requests_in(prepared.eval)
    conversations = {(each.given, each.written): each.conversation for each in server.served}
    assert Counter(train + held) == Counter(conversations.keys())
    assert train and held
    assert not {conversations[each] for each in train} & {conversations[each] for each in held}
    assert not {prompt for prompt, _ in train} & {prompt for prompt, _ in held}
    stats = prepared.stats
    assert (stats.requests, stats.duplicates, stats.skipped) == (len(conversations), 9, 0)
    assert stats.supervised_tokens == sum(len(written) for _, written in conversations)

    reordered = run(lines[::-1], tokenizer, eval_share=0.3, split_seed=seed)
    assert sorted(segments_in(reordered.eval)) == sorted(segments_in(prepared.eval))


def test_a_log_costs_the_tokens_of_its_chats(run):
    chats = [turns(f"boat{number}", 6) for number in range(5)]
    whole = run([{"messages": messages} for messages in chats], eval_share=0)
    logged = run([line for messages in chats for line in log(messages)][::-1], eval_share=0)
    assert sorted(segments_in(logged.train)) == sorted(segments_in(whole.train))
    assert (logged.stats.conversations, logged.stats.segments, logged.stats.requests) == (5, 5, 30)


def test_a_log_of_ids_is_joined_too(run):
    lines = [
        {"input_ids": [first, *range(10, 10 + 6 * count)], "loss_mask": [0] * (6 * count - 2) + [1] * 3}
        for first in range(4)
        for count in (3, 1, 2)
    ]
    prepared = run(lines, eval_share=0.25)
    expected = [((first, *range(10, 28)), (False, *([False] * 3 + [True] * 3) * 3)) for first in range(4)]
    assert sorted(segments_in([*prepared.train, *prepared.eval])) == expected


def test_history_that_no_line_logged_is_context(run):
    assert replies_in(run(log(turns("a", 4))[1::2], eval_share=0).train) == ["a/1", "a/3"]


@pytest.mark.parametrize("inline", [False, True])
def test_a_chat_for_each_generation_trains_each_answer_with_its_reasoning(run, inline):
    def reasoned(text):
        return assistant(f"<think>\nWhy\n</think>\n\n{text}") if inline else assistant(text, reasoning_content="Why")

    lines = [{"messages": [*line["messages"], reasoned(line["response"]["content"])]} for line in log(turns("a", 3))]
    prepared = run(lines[::-1], THINKER)
    assert replies_in(prepared.train, THINKER) == [f"Why\n</think>\n\na/{turn}" for turn in range(3)]
    assert prepared.stats.conversations == 1


def test_reasoning_that_only_the_longer_chat_has_is_not_lost(run):
    longer = turns("a", 2)
    longer[1]["reasoning_content"] = "Why"
    found = replies_in(run([{"messages": turns("a", 1)}, {"messages": longer}], THINKER).train, THINKER)
    assert "Why\n</think>\n\na/0" in found


def test_an_answer_that_the_shorter_chat_masks_is_trained_from_the_longer(run):
    masked = chat("a asks 0", "a/0", weight=0)
    assert replies_in(run([masked, {"messages": turns("a", 2)}]).train) == ["a/0", "a/1"]


@pytest.mark.parametrize("form", ["log", "chats"])
def test_longer_conversations_cost_no_more_for_each_byte(run, monkeypatch, form):
    rendered, render = [], Template.render
    monkeypatch.setattr(Template, "render", lambda *a, **k: rendered.append(len(a[1])) or render(*a, **k))
    work = []
    for count in (10, 40):
        lines = log(turns("a", count))
        if form == "chats":
            lines = [{"messages": [*line["messages"], line["response"]]} for line in lines]
        assert run(lines, THINKER, row_tokens=4096).stats.requests == count
        work.append(sum(rendered) / sum(len(line["messages"]) for line in lines))
        rendered.clear()
    assert work[1] <= 1.2 * work[0]


def test_duplicates_are_trained_once_and_counted(run):
    prepared = run([chat("Ping", "Pong")] * 400 + [chat(f"q{number}", "Yes") for number in range(100)], eval_share=0)
    assert Counter(replies_in(prepared.train)) == {"Pong": 1, "Yes": 100}
    assert prepared.stats.duplicates == 399
    assert [note for note in prepared.notes if "399 duplicates" in note and "weight" in note]


def test_a_conversation_in_two_sources_takes_the_higher_weight(run, tmp_path):
    first, second = log(turns("a", 2))
    files = {1: [first, chat("Same", "light")], 3: [second, chat("Same", "heavy")]}
    sources = [
        {"path": str(write_lines(tmp_path / f"{key}.jsonl", rows)), "weight": key} for key, rows in files.items()
    ]
    assert Counter(replies_in(run(sources, eval_share=0).train)) == {"a/0": 3, "a/1": 3, "heavy": 3, "light": 1}


@pytest.mark.parametrize("change", ["window", "gap", "ids"])
def test_a_conversation_stays_whole_where_its_ids_do_not_show_it(run, change):
    lines = []
    for number in range(12):
        messages = turns(f"boat{number}", 4)
        for message in messages:
            message["content"] += " and so on" * 12
        own = log(messages)
        if change == "window":
            own = [line | {"messages": line["messages"][-3:]} for line in own]
        elif change == "ids":
            own = [
                line | {"input_ids": [number, turn, 7, 8], "loss_mask": [0, 0, 1, 1]} for turn, line in enumerate(own)
            ]
        else:
            own[1]["response"] = own[1]["response"] | {"token_ids": [10**6]}
        lines += own
    prepared = run(lines, THINKER, eval_share=0.4, max_bad_share=0.3)
    assert prepared.stats.conversations == 12
    train, held = (
        {prompt[0] for prompt, _ in requests_in(side)} if change == "ids" else names_in(side, THINKER)
        for side in (prepared.train, prepared.eval)
    )
    assert held and len(train) + len(held) == 12


@pytest.mark.parametrize("given", [False, True])
def test_a_fixed_opening_is_trained_once_and_joins_nothing(run, tmp_path, given):
    examples = [user("Example 1"), assistant("One"), user("Example 2"), assistant("Two")]
    chats = [{"messages": examples + turns(f"boat{number}", 2)} for number in range(50)]
    data = {"eval": str(write_lines(tmp_path / "eval.jsonl", chats[40:]))} if given else {"eval_share": 0.21}
    prepared = run(chats[:40] if given else chats, **data)
    assert [reply for reply in replies_in(prepared.train) if "/" not in reply] == ["One", "Two"]
    assert len(replies_in(prepared.eval)) == 20
    assert (len(names_in(prepared.train)), len(names_in(prepared.eval))) == (40, 10)


@pytest.mark.parametrize("given", [False, True])
def test_a_greeting_that_all_conversations_share_is_a_fixed_opening(run, tmp_path, given):
    chats = [[user("Hi"), assistant(f"Hello, {number:02}"), *turns(f"boat{number:02}", 2)] for number in range(50)]
    logs = [log(messages) for messages in chats]
    held = write_lines(tmp_path / "eval.jsonl", chain(*logs[40:]))
    prepared = run([*chain(*logs[:40])], eval=str(held)) if given else run([*chain(*logs)], eval_share=0.15)
    assert names_in(prepared.eval) and len(names_in(prepared.train)) + len(names_in(prepared.eval)) == 50
    assert not {prompt for prompt, _ in requests_in(prepared.train)} & {each[0] for each in requests_in(prepared.eval)}


def test_chats_that_differ_only_in_their_system_prompts_stay_on_one_side(run):
    rows = [
        {"messages": [{"role": "system", "content": f"It is {time}."}, user(f"q{order}"), assistant(reply)]}
        for order in range(20)
        for time in range(5)
        for reply in [f"Order {order} is on its way to you."]
    ]
    prepared = run(rows, eval_share=0.15)
    assert len(replies_in(prepared.eval)) >= 10
    assert not set(replies_in(prepared.train)) & set(replies_in(prepared.eval))


def test_a_stock_reply_joins_no_conversations(run):
    stock = [user("Thanks"), assistant("You are welcome. " * 20)]
    chats = [[*turns(f"boat{number}", 1), *stock, *turns(f"ship{number}", 1)] for number in range(9)]
    assert run([line for messages in chats for line in log(messages)]).stats.conversations == 9


@pytest.mark.parametrize("seed", range(6))
def test_a_prompt_with_most_of_the_answers_stays_in_training(run, seed):
    rows = [chat("Again", f"Sample {number}") for number in range(60)] + [chat("a", "Yes"), chat("b", "Yes")]
    assert replies_in(run(rows, split_seed=seed).eval) == ["Yes"]


def test_documents_are_no_repeats_of_a_prompt(run):
    prepared = run([{"text": f"Chapter {number:03}"} for number in range(100)], eval_share=0.105)
    assert (len(segments_in(prepared.train)), len(segments_in(prepared.eval))) == (90, 10)


def test_training_gives_up_all_that_given_held_out_data_touches(run, tmp_path):
    lines = [line for number in range(9) for line in log(turns(f"boat{number}", 3))]
    other_reply = chat("boat1 asks 0", "Otherwise")
    held = write_lines(tmp_path / "eval.jsonl", [lines.pop(1), other_reply])
    prepared = run(lines, THINKER, eval=str(held))
    assert [reply.split()[-1] for reply in replies_in(prepared.eval, THINKER)] == ["Otherwise", "boat0/1"]
    assert names_in(prepared.train, THINKER) == {f"boat{number}" for number in range(2, 9)}
    for cause in ("being in data.eval too", "a prompt in common with data.eval"):
        assert f"Left 1 conversation out of training for {cause}" in " ".join(prepared.notes)


def test_a_log_that_was_split_by_lines_is_refused(run, tmp_path):
    lines = [line for number in range(9) for line in log(turns(f"boat{number}", 4))]
    held = write_lines(tmp_path / "eval.jsonl", lines[::5])
    with pytest.raises(UserError, match=r"24 of the 28 requests of data\.train would be left out, as data\.eval"):
        run([line for number, line in enumerate(lines) if number % 5], eval=str(held))


@pytest.mark.parametrize(
    ("lost", "cause"),
    [
        (lambda number: chat(f"{number}" + "q" * 200, "Yes"), r"no room for the answer.*data\.row_tokens"),
        (lambda number: chat(f"{number}", "a" * 900), r"Cut 95 of 103.*data\.row_tokens"),
        (lambda number: {"messages": turns(f"boat{number}", 9)}, r"Cut 95 of 103.*data\.row_tokens"),
        (lambda number: chat(f"{number}", ""), "the answer is empty"),
    ],
    ids=["long prompts", "long answers", "many turns", "empty answers"],
)
def test_losing_most_of_the_data_is_a_stop(run, lost, cause):
    rows = [*map(lost, range(95)), *(chat(f"q{number}", "Yes") for number in range(8))]
    with pytest.raises(UserError, match=rf"(?s)answers of .* would be lost.*max_bad_share.*{cause}"):
        run(rows, row_tokens=128)
    assert run(rows, row_tokens=128, max_bad_share=0.95).stats.conversations >= 8


def test_answers_that_their_label_rejects_are_skipped_and_counted(run):
    rows = [{"prompt": f"q{number}", "completion": f"a{number}", "label": number < 5} for number in range(40)]
    prepared = run(rows, eval_share=0)
    assert replies_in(prepared.train) == [f"a{number}" for number in range(5)]
    assert prepared.stats.skipped == 35
    assert [note for note in prepared.notes if "Skipped 35 records" in note and "label" in note]
