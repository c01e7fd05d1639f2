"""The model card's commands and warnings."""

import json
import re
import shlex
from pathlib import Path

import pytest
from markdown_it import MarkdownIt
from transformers import CONFIG_MAPPING

from ds_dflash.drafter.export.card import engine_warnings, model_card, serve_command
from ds_dflash.drafter.export.engines import family_table
from tests.exports import make_shape
from tests.jobs import REPOSITORY


def shell_words(card):
    blocks = [token.content for token in MarkdownIt().parse(card) if token.info == "sh"]
    return [shlex.split(block.replace("\\\n", " ")) for block in blocks]


def value_of(flag, words):
    return words[words.index(flag) + 1]


@pytest.mark.parametrize(
    ("variant", "method", "tokens"), [("dflash", "dflash", 3), ("dflash2", "dflash", 3), ("dspark", "dspark", 4)]
)
def test_each_engine_is_told_the_variant_and_the_trained_block(variant, method, tokens):
    shape, folder = make_shape(variant), Path("/runs/drafter")
    card = model_card(shape, "owner/model", folder, {"Accepted length": 3.14159, "Steps": 12000})
    _, vllm, sglang, llama = shell_words(card)
    assert vllm == shlex.split(serve_command(shape, "owner/model", folder))
    assert json.loads(vllm[-1]) == {"method": method, "model": "/runs/drafter", "num_speculative_tokens": tokens}
    assert value_of("--speculative-algorithm", sglang) == method.upper()
    assert value_of("--speculative-num-draft-tokens", sglang) == str(tokens + 1)
    assert (value_of("--spec-type", llama), value_of("--spec-draft-n-max", llama)) == (f"draft-{method}", str(tokens))
    assert ("speculation_type" in card) == (variant == "dflash")
    assert "| Accepted length | 3.142 |\n| Steps | 12,000 |" in card


def test_the_users_text_stays_text():
    odd = 'it\'s "$(x)" <b>[a](b)</b> | *c*\n```\n# d'
    card = model_card(make_shape(), odd, Path("/runs", odd), {odd: odd})
    measure, vllm, sglang, llama = shell_words(card)
    assert value_of("--target", measure) == vllm[2] == value_of("--model-path", sglang) == llama[2] == odd
    assert json.loads(vllm[-1])["model"] == value_of("--speculative-draft-model-path", sglang) == f"/runs/{odd}"
    page = MarkdownIt().enable("table").render(card)
    assert [page.count(tag) for tag in ("<h1>", "<td><code>", "<b>", "<a ", "<em>")] == [1, 2, 0, 0, 0]


@pytest.mark.parametrize(
    ("variant", "changes", "warning"),
    [
        ("dflash2", {}, "transformers cannot serve DFlash2"),
        ("dspark", {}, "dflash package cannot serve DSpark"),
        ("dflash", {"embedding_scale": 48.0}, "embedding scale of 48"),
        ("dflash", {"sliding_window": 6, "sliding_layers": (0, 1)}, "one position more"),
        ("dflash", {"sliding_window": 6, "sliding_layers": (0,)}, "V2 model runner"),
        ("dflash", {"sliding_window": 6, "sliding_layers": (0,), "causal_layers": (0,)}, "causal"),
    ],
)
def test_the_card_warns_where_an_engine_differs(variant, changes, warning):
    assert warning in model_card(make_shape(variant, **changes), "owner/model", Path("drafter"), {})


def test_the_default_drafter_suits_every_engine():
    assert engine_warnings(make_shape(), "qwen3") == []


@pytest.mark.parametrize(
    ("family", "said", "commands"),
    [
        ("qwen3", "vLLM 0.35: yes; SGLang 1.0.1: yes", ["vllm", "python"]),
        ("qwen2", "SGLang 1.0.1 cannot tap a qwen2 target", ["vllm"]),
        ("granite", "vLLM 0.35: yes; SGLang 1.0.1: no", ["vllm"]),
        ("mixtral", "vLLM 0.35 and SGLang 1.0.1 cannot tap a mixtral target", []),
        ("glm4_moe", "vLLM 0.35: no; SGLang 1.0.1: no", []),
        ("stablelm", "vLLM 0.35: not known; SGLang 1.0.1: not known (for a stablelm", ["vllm", "python"]),
        (None, "family was not recorded", ["vllm", "python"]),
    ],
)
def test_the_card_gives_no_command_for_an_engine_that_cannot_tap_the_target(family, said, commands):
    card = model_card(make_shape(), "owner/model", Path("drafter"), {}, family)
    assert said in card
    assert [words[0] for words in shell_words(card)[1:-1]] == commands


def test_the_docs_have_the_codes_table_of_families_each_once_and_rightly_spelt():
    assert family_table() in (REPOSITORY / "docs/serving.md").read_text()
    names = re.findall(r"`(\w+)`", family_table())[1:]
    assert len(set(names)) == len(names) > 40
    assert [name for name in names if name not in CONFIG_MAPPING] == []


def test_every_command_pins_the_targets_revision():
    card = model_card(make_shape(), "org/model", Path("/d"), {}, "qwen3", "v2; rm")
    commands = shell_words(card)
    assert len(commands) == 4 and all("--revision=v2; rm" in words for words in commands)
    assert card.count("from_pretrained(name, revision='v2; rm'") == 2


def test_no_transformers_snippet_is_given_for_a_target_that_it_could_not_load():
    cards = [model_card(make_shape(), "org/model", Path("/d"), {}, family) for family in ("qwen3", "qwen3_vl")]
    assert ["AutoModelForCausalLM" in card for card in cards] == [True, False]
