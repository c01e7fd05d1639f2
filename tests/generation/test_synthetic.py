"""The prompts that the target writes for data.synthetic_prompts."""

import json
import re
import shutil
import stat
import weakref

import pytest

import ds_dflash
from ds_dflash.config.load import validate_config
from ds_dflash.data.real_prompts import held_out_count
from ds_dflash.decoding.engine import Engine
from ds_dflash.distributed.launch import Launch
from ds_dflash.errors import UserError
from ds_dflash.generation.synthetic.faults import Fault, find_fault
from ds_dflash.generation.synthetic.job import PromptJob
from ds_dflash.target.model import Target
from ds_dflash.terminal import Terminal
from tests import tiny
from tests.generation.writer import Script, new_text, save_babbler

TOOLS = [{"type": "function", "function": {"name": "weather", "parameters": {"type": "object"}}}]
REAL = [f"real {number} ." for number in range(40)]


class Run:
    def __init__(self, folder, target):
        self.folder = folder
        self.out = folder / "out" / "prompts.jsonl"
        self.tree = {
            "output_dir": str(folder / "out"),
            "target": {"model": str(target), "precision": "fp32"},
            "data": {"synthetic_prompts": 30, "row_tokens": 256},
            "drafter": {"num_layers": 1, "block_size": 4, "target_layer_ids": [0]},
        }

    def give(self, key, records):
        path = self.folder / f"real-{key}.jsonl"
        lines = (json.dumps({"prompt": each} if isinstance(each, str) else each) for each in records)
        path.write_text("\n".join(lines) + "\n")
        self.tree["data"][key] = str(path)
        return path

    def config(self, *overrides):
        return validate_config(self.tree, overrides)

    def write(self, *overrides, rank=0, ranks=1, on_step=lambda: None):
        config = self.config(*overrides)
        launch = Launch(rank=rank, ranks=ranks)
        return PromptJob(config, Target(config.target), None, launch, Terminal()).write(on_step)

    def records(self):
        return [json.loads(line) for line in self.out.read_text().splitlines()]

    def turns(self):
        chats = (record["messages"] for record in self.records())
        return [[message["content"] for message in chat if message["role"] == "user"] for chat in chats]


@pytest.fixture
def run(tmp_path, shallow_target, job):
    return Run(tmp_path, shallow_target)


@pytest.fixture
def script(monkeypatch):
    return Script(monkeypatch)


def chat(*texts, system=None, **more):
    roles = ["user", "assistant"] * len(texts)
    messages = [{"role": role, "content": text} for role, text in zip(roles, texts, strict=False)]
    return {"messages": [{"role": "system", "content": system}] * bool(system) + messages, **more}


def killed_after(steps):
    left = iter(range(steps))

    def on_step():
        if next(left, None) is None:
            raise KeyboardInterrupt

    return on_step


def test_without_data_there_is_a_broad_mix_with_follow_ups_from_a_full_batch(run, script):
    run.write("data.synthetic_prompts=200")
    turns = run.turns()
    assert len({each[0] for each in turns}) == len(turns) == 200
    assert {len(each) for each in turns} == {1, 2, 3}
    assert len({request.messages[0]["content"] for request in script.seen if len(request.messages) == 1}) > 150
    # What steered the target is no part of the prompts.
    assert {message["role"] for record in run.records() for message in record["messages"]} == {"user"}
    assert min(script.batches[: -4 * script.batch_size]) >= script.batch_size
    assert len(script.seen) < 1.15 * sum(2 * len(each) - 1 for each in turns)


def test_prompts_keep_the_system_prompt_tools_arguments_script_and_turns_of_their_examples(run, script):
    template = "data.chat_template=" + json.dumps("{{ tone }}" + tiny.TEMPLATE)
    extras = {"tools": TOOLS, "chat_template_kwargs": {"tone": "dry"}}
    english = [chat(f"hot {n}", "yes", f"cold {n}", "no", system="Be brief.", **extras) for n in range(8)]
    run.give("train", english + [chat(f"вопрос {n}", "да") for n in range(8)])

    def reply(request):
        is_russian = "вопрос" in script.text(request) and request.seed % 4
        return f"задача {request.seed}" if is_russian else new_text(request)

    script.reply = reply
    assert "in another language" in run.write(template)
    assert not any("hot" in script.text(each) and "вопрос" in script.text(each) for each in script.seen)
    kinds = set()
    for record, turns in zip(run.records(), run.turns(), strict=True):
        kinds.add(turns[0].split()[0])
        if turns[0].startswith("задача"):
            assert record == chat(turns[0])
        else:
            assert record["messages"][0] == {"role": "system", "content": "Be brief."}
            assert len(turns) == 2 and extras.items() <= record.items()
    assert kinds == {"задача", "question"}


def test_the_file_is_the_same_after_kills_on_any_ranks_and_no_try_is_made_twice(run, script):
    run.give("prompts", REAL)
    script.reply = lambda request: f"question {request.seed % 60}"
    assert "duplicates" in run.write()
    whole = run.out.read_bytes()
    shutil.rmtree(run.out.parent)

    ended = []
    script.reply = lambda request: ended.append(request.seed) or f"question {request.seed % 60}"
    for rank in (2, 0):
        with pytest.raises(KeyboardInterrupt):
            run.write(rank=rank, ranks=3, on_step=killed_after(6))
    with next(run.out.parent.glob("*/*.log")).open("a") as log:
        log.write('0badf00d 1 {"half a li')
    # Rank 0 of these two never comes.
    run.write(rank=1, ranks=2)
    assert run.out.read_bytes() == whole
    assert len(set(ended)) == len(ended)
    assert run.write(rank=0, ranks=2) is None


@pytest.mark.parametrize(
    ("reply", "fault"),
    [
        ("", "empty"),
        (None, "never ended"),
        ("Always the same", "duplicates"),
        ("tell me about it " * 12, "loops"),
        ("Sure, here is how.", "answers or copies"),
        ("a <|start|> b", "with special tokens"),
    ],
)
def test_degenerate_output_stops_soon_and_is_named(run, script, reply, fault):
    script.reply = lambda request: reply
    with pytest.raises(UserError, match=f"(?s)degenerate.*Continuing.* 6. {fault}.*Asking.* 6. {fault}"):
        run.write("data.synthetic_prompts=100000")
    assert len(script.seen) < 400
    assert not run.out.exists()


def test_when_the_target_runs_out_of_ideas_the_advised_number_keeps_its_prompts(run, script):
    run.give("prompts", REAL)
    script.reply = lambda request: f"question {request.seed % 12}"
    with pytest.raises(UserError, match="Set it to 12, which keeps those"):
        run.write()
    script.seen.clear()
    run.write("data.synthetic_prompts=12")
    assert len(run.turns()) == 12 and not script.seen


def test_a_target_that_answers_in_the_users_turn_is_asked_instead(run, script, capsys):
    run.give("prompts", REAL)

    def reply(request):
        if not script.is_continuation(request):
            return f'Sure! Here is a new message:\n\n"{new_text(request)}"'
        return "The answer is 4." if request.seed % 5 else f"so it is {request.seed}"

    script.reply = reply
    run.write()
    assert all(re.fullmatch(r"question \d+", turn) for (turn,) in run.turns())
    assert "asked for prompts instead" in "".join(capsys.readouterr())


def test_a_template_with_strict_roles_and_no_stop_after_the_user_is_continued(run, script):
    template = (
        "{% for m in messages %}{% if (m.role == 'user') != (loop.index0 % 2 == 0) %}{{ raise_exception('no') }}"
        "{% elif m.role == 'user' %}[INST] {{ m.content }} [/INST]{% else %}{{ m.content }}<|end|>{% endif %}"
        "{% endfor %}"
    )
    run.give("prompts", REAL)
    script.reply = lambda request: f" {new_text(request)} [/INST] Its answer."
    run.write(f"data.chat_template={json.dumps(template)}")
    assert all(script.text(request).endswith("<|end|>[INST]") for request in script.seen)
    assert all(re.fullmatch(r"question \d+", turn) for (turn,) in run.turns())


def test_an_endpoint_is_asked_with_a_varied_sampling_and_answers_greedily(run, server):
    run.give("prompts", [chat(text, system="Be brief.", tools=TOOLS) for text in REAL[:5]])

    def reply(body):
        message = {"content": f"<prompt>\nquestion {body['seed']}\n</prompt>"}
        return 200, {"choices": [{"message": message, "finish_reason": "stop"}]}

    server.reply = reply
    ds_dflash.generate(run.config(*server.settings, "data.synthetic_prompts=6"))
    assert all(re.fullmatch(r"question \d+", turn) for (turn,) in run.turns())
    bodies = [body for _, _, body in server.requests if body["max_tokens"] > 1]
    asking = [body["messages"][0]["content"] for body in bodies if body["temperature"] == 0.9]
    assert len(asking) >= 6
    assert all("Be brief." in text and "weather" in text and "real " in text for text in asking)
    assert sum(body["temperature"] == 0 and body["tools"] == TOOLS for body in bodies) == 5 + 6


def test_the_prompts_engine_is_freed_before_the_responses_one_is_made(run, monkeypatch):
    engines = []
    construct = Engine.__init__

    def construct_alone(engine, *arguments, **options):
        assert not any(earlier() for earlier in engines)
        engines.append(weakref.ref(engine))
        construct(engine, *arguments, **options)

    monkeypatch.setattr(Engine, "__init__", construct_alone)
    run.give("prompts", REAL[:5])
    run.tree["target"]["model"] = str(save_babbler(run.folder / "target"))
    ds_dflash.generate(run.config("data.synthetic_prompts=3", "generate.max_new_tokens=2"))
    assert len(engines) == 2


def test_the_responses_drafter_is_not_used_for_prompts(run):
    run.give("prompts", REAL[:5])
    run.tree["target"]["model"] = str(save_babbler(run.folder / "target"))
    assert run.write("data.synthetic_prompts=2", f"generate.drafter={run.folder / 'missing'}")


def user_turns(rows):
    text = "".join(tiny.byte_tokenizer().decode(row.tokens.tolist()) for _, _, row in rows.whole_segments())
    return set(re.findall(r"user\n(.*?)<\|end", text))


@pytest.mark.parametrize("key", ["prompts", "train"])
@pytest.mark.parametrize("has_eval", [False, True])
def test_only_real_prompts_are_held_out_and_none_is_shown_or_written(run, script, key, has_eval):
    def records(texts):
        return [{"ask": text, "reply": "Yes."} for text in texts]

    run.tree["data"] |= {"columns": {"prompt": "ask", "response": "reply"}, "synthetic_prompts": 100}
    run.give(key, records(REAL))
    if has_eval:
        run.give("eval", records([*REAL[:7], "other"]))
    script.reply = lambda request: REAL[request.seed % 40].upper() if request.seed % 7 == 0 else new_text(request)
    ds_dflash.generate(run.config())
    prepared = ds_dflash.prepare(run.config())

    held = user_turns(prepared.eval)
    written = {turn for (turn,) in run.turns()}
    shown = {each["content"] for request in script.seen if script.is_continuation(request) for each in request.messages}
    assert len(held) == 8 and held < {*REAL, "other"}
    assert shown == set(REAL) - held
    assert len(written) == 100 and all(turn.startswith("question") for turn in written)
    assert user_turns(prepared.train) == written | shown


def test_a_log_is_held_out_by_conversation_behind_its_fixed_opening(run, script):
    opening = ["shot", "its answer"]
    log = [chat(*opening, text, "Yes.") for text in REAL]
    log += [chat(*opening, text, "Yes.", f"more {text}", "No.") for text in REAL]
    for record in log:
        record["messages"][1]["weight"] = 0
    run.give("train", log)
    ds_dflash.generate(run.config("data.synthetic_prompts=40"))
    held = user_turns(ds_dflash.prepare(run.config("data.synthetic_prompts=40")).eval) & set(REAL)
    seen = "".join(map(script.text, script.seen))
    assert len(held) == 8
    assert {text for text in REAL if text not in seen} == held


def test_enough_real_prompts_are_held_out_for_a_proof():
    counts = [held_out_count(prompts, 0.02) for prompts in (1, 3, 500, 5000, 100_000)]
    assert counts == [0, 1, 100, 400, 2000]
    assert held_out_count(500, 0) == 0


def test_a_users_own_file_is_never_overwritten(run, script):
    run.out.parent.mkdir()
    run.out.write_text('{"prompt": "mine"}\n')
    for command in (ds_dflash.generate, ds_dflash.check):
        with pytest.raises(UserError, match="would overwrite your"):
            command(run.config())
    assert run.out.read_text() == '{"prompt": "mine"}\n'
    run.out.unlink()
    run.write()
    run.out.write_text(run.out.read_text().replace("question", "edited"))
    with pytest.raises(UserError, match="would overwrite your"):
        run.write("data.synthetic_prompts=31")


def test_before_any_response_a_change_gives_new_prompts_and_keeps_the_old(run, script):
    run.give("prompts", REAL).chmod(0o600)
    run.write()
    first = run.out.read_text()
    script.seen.clear()
    assert "earlier-1.jsonl" in run.write("data.synthetic_prompts=50")
    assert run.out.read_text().startswith(first) and len(run.turns()) == 50
    assert len(script.seen) < 30
    assert (run.out.parent / "prompts.jsonl.progress" / "earlier-1.jsonl").read_text() == first
    assert {stat.S_IMODE(path.stat().st_mode) & 0o077 for path in run.out.parent.iterdir()} == {0}

    now_held_out = run.turns()[0][0]
    run.write("data.eval_share=0")
    run.give("eval", [now_held_out])
    assert run.write()
    assert [now_held_out] not in run.turns() and len(run.turns()) == 30


def test_answered_prompts_stay_as_they_are_and_deleted_files_come_back(run, script):
    run.give("prompts", REAL)
    assert "prompts (written by the target) > responses" in ds_dflash.check(run.config())
    with pytest.raises(UserError, match="ds-dflash generate"):
        ds_dflash.prepare(run.config())
    assert not run.out.parent.exists()
    ds_dflash.generate(run.config())
    whole = run.out.read_bytes()
    script.seen.clear()
    assert "prompts (done) > responses (done)" in ds_dflash.check(run.config())

    for change, named in [("data.synthetic_prompts=31", "was 30, is 31"), ("data.split_seed=1", "the real prompts")]:
        for command in (ds_dflash.generate, ds_dflash.check):
            with pytest.raises(UserError, match=f"(?s){named}.*synthetic_responses.jsonl"):
                command(run.config(change))
    run.out.unlink()
    assert "prompts (written by the target) > responses (done)" in ds_dflash.check(run.config())
    ds_dflash.generate(run.config())
    shutil.rmtree(run.out.with_name("prompts.jsonl.progress"))
    ds_dflash.generate(run.config())
    assert run.out.read_bytes() == whole and not script.seen


def test_real_data_without_user_turns_is_refused(run):
    run.give("train", [{"text": f"A document, number {number}."} for number in range(9)])
    with pytest.raises(UserError, match="no user turn"):
        ds_dflash.check(run.config())


FARM = "Un fermier vend douze poules au marché pour trois euros chacune. Combien gagne-t-il ?"
TRAIN = "Un train roule pendant deux heures vers Lyon sans arrêt. Combien de minutes dure le trajet ?"
FORM = "Classify the sentiment of the following customer review as positive or negative: "


@pytest.mark.parametrize(
    ("text", "shown", "fault"),
    [
        ("Le fermier vend douze poules au marché pour trois euros chacune , non ?", [TRAIN, FARM], Fault.ANSWER),
        ("Cela fait 120.", [FARM, TRAIN], Fault.ANSWER),
        ("Un boulanger vend six pains pour deux euros. Combien gagne-t-il ?", [TRAIN, FARM], None),
        (FORM + "Great shoes.", [FORM + "It broke.", FORM + "Never again."], None),
        ("To find the area, what must I know?", ["To solve this, which law do I need?"], None),
        ("请告诉我" * 20, ["今天天气怎么样"], Fault.LOOP),
        ("東京の天気は", ["あしたは雨ですか"], None),
    ],
)
def test_faults_are_judged_in_any_language_and_against_the_examples(text, shown, fault):
    assert find_fault(text, shown) is fault
