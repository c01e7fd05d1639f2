"""``ds-dflash eval --endpoint`` on requests with images."""

import json
from contextlib import ExitStack
from dataclasses import dataclass

import pytest

from ds_dflash.cli import main
from ds_dflash.config.data import DataConfig
from ds_dflash.config.models import TargetConfig
from ds_dflash.drafter.model import Drafter
from ds_dflash.evaluation.image_chats import ImageChatFinder
from ds_dflash.evaluation.prompts import Prompt, PromptReader, PromptSet
from ds_dflash.evaluation.server.runner import _sendable
from ds_dflash.target.model import Target
from tests import tiny_vision
from tests.evaluation.stand_in import QUESTION, StandIn, serving
from tests.image_server import SMALL, UNTRUSTED, Renderer, urls_in, write_prompts
from tests.saved_drafters import export, make_shape
from tests.tiny_vision import picture, user

IMAGE_ARGS = ("--image-args", json.dumps(SMALL))


@dataclass
class SeeingStandIn(StandIn):
    """It accepts every draft behind an image, and none otherwise."""

    renderer: object = None
    refuses: object = None

    def refusal(self, body):
        return self.refuses and self.refuses(body)

    def render(self, body):
        if "messages" not in body:
            assert max(body["prompt"]) < tiny_vision.VOCAB
            return body["prompt"]
        return self.renderer(body)

    def _next(self, last, body):
        return super()._next(last, body) if urls_in(body) else QUESTION


@pytest.fixture(scope="module")
def target(tmp_path_factory):
    return tiny_vision.save_target(tmp_path_factory.mktemp("target"), "qwen3_vl", num_hidden_layers=2)


@pytest.fixture
def start(target):
    with ExitStack() as stack:
        yield lambda own_args=None, **settings: stack.enter_context(
            serving(SeeingStandIn(renderer=Renderer(target, own_args), **settings))
        )


@pytest.fixture
def run(target, tmp_path, capsys):
    def run(server, *flags, count=3):
        prompts = write_prompts(tmp_path / "prompts.jsonl", count)
        words = ["eval", "--target", target, "--endpoint", server.url, "--prompts", prompts, "--max-new-tokens", 5]
        status = main([str(word) for word in [*words, "--device", "cpu", "--batch-size", 1, *flags]])
        out, err = capsys.readouterr()
        assert "base64" not in out + err
        return (json.loads(out) if "--json" in flags else out) if status == 0 else err

    return run


def codes(report):
    return [cause["code"] for cause in report["causes"]]


@pytest.mark.parametrize("kind", [{"per_request": True}, {}, {"engine": "sglang"}], ids=str)
def test_images_are_sent_with_their_sizes_and_reported_apart(start, run, kind):
    server = start(**kind)
    report = run(server, "--json", *IMAGE_ARGS)
    figures = {name: (part["prompts"], part["accepted_length"]) for name, part in report["by_images"].items()}
    assert figures == {"with images": (2, 4), "without images": (1, 1)} and not report["causes"]
    sent = {(*urls_in(body), body.get("mm_processor_kwargs") == SMALL) for _, body, _ in server.log}
    assert sent == {(False,), (picture(32, 32, 1), True), (picture(32, 32, 2), True)}


def test_llama_cpp_gets_images_only_in_messages(start, run):
    shown = run(start(engine="llamacpp"))
    assert "with images" in shown and "does not tell the ids of 2 of the 3 prompts" in shown


@pytest.mark.parametrize(("own_args", "expected"), [(SMALL, []), (None, ["image_size"])])
def test_a_server_that_refuses_image_settings_must_have_them_itself(start, run, own_args, expected):
    server = start(own_args, per_request=True, refuses=lambda body: "mm_processor_kwargs" in body and UNTRUSTED)
    report = run(server, "--json", *IMAGE_ARGS)
    assert codes(report) == expected and any("takes no image settings" in note for note in report["notes"])
    assert all("have 16 tokens there and 4 here" in cause["where"] for cause in report["causes"])


def test_an_image_that_a_server_quotes_is_not_shown(start, run):
    assert "HTTP 400" in run(start(refuses=lambda body: urls_in(body) and f"Cannot load {urls_in(body)}"))


def test_our_decoder_sees_the_images_of_the_servers_prompts(start, run, tmp_path):
    shape = make_shape(target_layer_ids=(0,), num_target_layers=2, num_layers=1, vocab_size=tiny_vision.VOCAB)
    drafter = export(Drafter(shape), tmp_path / "drafter")
    report = run(start(per_request=True), "--json", "--drafter", drafter, count=12)
    # Telling this takes our target's logits for the server's responses.
    assert codes(report) == ["other_target"] and "would not write" in report["causes"][0]["text"]


def test_held_out_prompts_get_their_messages_back_or_are_left_out(target):
    loaded = Target(TargetConfig(model=str(target)))
    data = DataConfig(train="chats.jsonl")
    reader = PromptReader(data, loaded.tokenizer, tiny_vision.VOCAB, 1000, loaded.image_processor)
    finder = ImageChatFinder(loaded.tokenizer, data, loaded.image_processor)
    one, other = picture(32, 32), picture(16, 40, 1)
    messages = [user(one, "and", other), {"role": "assistant", "content": "Noise."}, user("Again: ", one)]
    whole = reader.with_messages(Prompt([], "row 1"), messages)
    assert finder.with_messages(Prompt(whole.ids, "row 1", images=whole.images[:2])) == whole

    unreadable = finder.with_messages(Prompt(whole.ids[:-3], "row 2", images=whole.images))
    sendable = _sendable(PromptSet([whole, unreadable], [], "held out"))
    assert sendable.prompts == [whole] and "Left out 1 request with images" in sendable.notes[0]
