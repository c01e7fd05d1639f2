"""With real chat templates: where a turn ends, and the history that the next turn gets."""

import random

import pytest

from ds_dflash.generation.backend import Response, ResponseParser
from ds_dflash.generation.conversations import ConversationLoop, RequestBuilder
from ds_dflash.generation.local import LocalBackend
from tests.data.helpers import assistant, run_config, template_tokenizer, to_conversation, user
from tests.data.test_templates import FAMILIES, served, tokenise, trained

MORE = ["mistral_v2", "gemma4", "inkling", "laguna", "muse_glimmer", "nemotron_3_nano", "olmo3_think", "lfm2_2_5"]


class Scripted:
    """An engine whose target writes the given answers, and would go on if no stop token ended them."""

    def __init__(self, answers, stop_ids):
        self.answers, self.stop_ids, self.prompts = iter(answers), stop_ids, []

    def submit(self, key, prompt, *_, **__):
        self.prompts.append(prompt)

    def advance(self):
        ids = [*next(self.answers), 1, 2, 3]
        return {0: ids[: next((at + 1 for at, token in enumerate(ids) if token in self.stop_ids), None)]}


@pytest.mark.parametrize("name", [*FAMILIES, *MORE])
def test_each_turn_ends_as_trained_and_gets_the_history_that_a_server_builds(name):
    rng, tokenizer, args = random.Random(name), template_tokenizer(name), {"enable_thinking": True, "thinking": True}
    messages = []
    for thinks in [*rng.sample([True, False], 2), False]:
        why, text = (" ".join(rng.choices(["so", "Two", "x=1", "é", "a\nb"], k=3)) for _ in range(2))
        reasoning = dict.fromkeys(("reasoning_content", "reasoning", "thinking") * thinks, why)
        messages += [user(f"Question {len(messages)}"), assistant(text, **reasoning)]
    written = trained(tokenizer, tokenise(tokenizer, {"messages": messages}, template_args=args))
    answers = [tokenizer.encode(text) for _, text in written]

    config = run_config(template_args=args)
    parser = ResponseParser(tokenizer, config.data)
    stop_ids = parser.stop_ids(frozenset())
    engine = Scripted(answers, stop_ids)
    requests = RequestBuilder(config, tokenizer, 4096, len(tokenizer))
    loop = ConversationLoop(requests, parser, LocalBackend(engine, parser, stop_ids))
    prompts = [(0, to_conversation({"messages": messages[::2]}))]
    (result,) = loop.run(prompts, 1, lambda: None)
    found = result.output["messages"][1::2]
    assert [(each["content"], each["token_ids"]) for each in found] == [
        (each["content"], ids) for each, ids in zip(messages[1::2], answers, strict=True)
    ]
    assert engine.prompts == served(tokenizer, messages, **args)


def test_a_chats_history_is_not_tokenised_again_for_each_turn(monkeypatch):
    tokenizer, config, encoded = template_tokenizer("qwen2_5"), run_config(), []
    parser = ResponseParser(tokenizer, config.data)
    stop_ids = parser.stop_ids(frozenset())
    engine = Scripted([[*tokenizer.encode(f"Answer {turn}"), *stop_ids] for turn in range(40)], stop_ids)
    requests = RequestBuilder(config, tokenizer, 100_000, len(tokenizer))
    encode = requests._encoder._encode
    monkeypatch.setattr(requests._encoder, "_encode", lambda text: encoded.append(text) or encode(text))
    chat = to_conversation({"messages": [user(f"Question {turn}") for turn in range(40)]})
    loop = ConversationLoop(requests, parser, LocalBackend(engine, parser, stop_ids))
    (result,) = loop.run([(0, chat)], 1, lambda: None)
    assert result.counts["responses"] == 40
    assert 0 < len("".join(encoded)) < 2 * len(tokenizer.decode(engine.prompts[-1]))


@pytest.mark.parametrize("name", FAMILIES)
def test_only_the_ends_of_an_answer_and_of_a_call_are_stop_tokens(name):
    tokenizer = template_tokenizer(name)
    stop_ids = ResponseParser(tokenizer, run_config().data).stop_ids(frozenset())
    assert set(tokenizer.convert_ids_to_tokens(list(stop_ids))) == set(FAMILIES[name][:2]) - {None}


@pytest.mark.parametrize(("name", "content"), [("cohere2", "Yes<|END_RESPONSE|>"), ("mistral", " Yes")])
def test_marks_that_a_server_leaves_in_its_reply_are_not_doubled_either(name, content):
    parser = ResponseParser(template_tokenizer(name), run_config().data)
    assert parser.trim(Response(assistant(content), stopped=True), []).message == assistant("Yes")


def test_a_template_that_cannot_be_tried_is_pointed_out():
    parser = ResponseParser(template_tokenizer("llava_next"), run_config().data)
    (note,) = parser.stop_notes(frozenset({7}))
    assert "Only the listed EOS tokens end a turn" in note and parser.stop_ids(frozenset({7})) == {7}
