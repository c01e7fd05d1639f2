"""The model card's commands and warnings."""

import json
import re
import shlex
import shutil
import subprocess
from pathlib import Path

import pytest
from huggingface_hub import ModelCard
from markdown_it import MarkdownIt
from transformers import CONFIG_MAPPING

import ds_dflash
from ds_dflash.exports.advice import Advice
from ds_dflash.exports.card import model_card
from ds_dflash.exports.engines import (
    FAMILIES,
    SGLANG,
    VLLM,
    engine_warnings,
    image_support,
    scale_mismatches,
    serve_command,
)
from ds_dflash.exports.files import trained_for
from ds_dflash.training.checkpoints.export import export, how_to_serve
from ds_dflash.training.checkpoints.storage import Reader
from tests.jobs import REPOSITORY
from tests.saved_drafters import make_shape

COMMIT = "0123456789abcdef" * 2 + "01234567"
RELEASED = REPOSITORY / "tests/fixtures/released"


def shell_words(card, folder="/", target=""):
    """What bash, in the drafter's folder, gives the programs of each block after the one that sets the variable."""
    first, *blocks = [token.content for token in MarkdownIt().parse(card) if token.info == "sh"]
    programs = "ds-dflash", "vllm", "python", "hf", "llama-server"
    stand_ins = "".join(f"""{name}() {{ printf '%s\\0' {name} "$@"; }}\n""" for name in programs)
    script = stand_ins + first + "printf '\\1'\n".join(blocks)
    options = {"cwd": folder, "env": {"TARGET": target}, "stdout": subprocess.PIPE, "text": True}
    said = subprocess.run([shutil.which("bash"), "--norc", "-euc", script], check=True, **options).stdout
    return [block.split("\0")[:-1] for block in said.split("\1")]


def value_of(flag, words):
    return words[words.index(flag) + 1]


@pytest.mark.parametrize(
    ("variant", "method", "tokens"), [("dflash", "dflash", 3), ("dflash2", "dflash", 3), ("dspark", "dspark", 4)]
)
def test_each_engine_is_told_the_variant_and_the_trained_block(variant, method, tokens, tmp_path):
    shape, folder = make_shape(variant), tmp_path
    card = model_card(shape, "owner/model", {"Accepted length": 3.14159, "Steps": 12000})
    _, vllm, sglang, llama = shell_words(card, folder)
    assert vllm == shlex.split(serve_command(shape, "owner/model", folder))
    assert json.loads(vllm[-1]) == {"method": method, "model": str(folder), "num_speculative_tokens": tokens}
    assert value_of("--speculative-algorithm", sglang) == method.upper()
    assert value_of("--speculative-num-draft-tokens", sglang) == str(tokens + 1)
    assert (value_of("--spec-type", llama), value_of("--spec-draft-n-max", llama)) == (f"draft-{method}", str(tokens))
    assert ("speculation_type" in card) == (variant == "dflash")
    assert "| Accepted length | 3.142 |\n| Steps | 12,000 |" in card


def test_every_command_gives_images_the_sizes_of_training(tmp_path):
    shape = make_shape()
    arguments = {"size": {"longest_edge": 512}, "note": "it's $HOME `id`\n```"}
    evaluate, vllm, sglang, _ = shell_words(model_card(shape, "owner/model", {}, image_args=arguments), tmp_path)
    assert vllm == shlex.split(serve_command(shape, "owner/model", tmp_path, image_args=arguments))
    assert json.loads(value_of("--mm-processor-kwargs", vllm)) == arguments
    assert json.loads(value_of("--image-args", evaluate)) == arguments
    assert json.loads(value_of("--mm-process-config", sglang)) == {"image": arguments}


def served(batch_size, tokens, speedup):
    figures = {"batch_size": batch_size, "draft_tokens": tokens, "proposed_tokens": 3, "speedup": speedup}
    figures["context_limit"] = None
    figures |= {"draft_sampling": "probabilistic", "recommended_draft_tokens": tokens if speedup > 1 else 0}
    return figures | {"accepted_length": 2, "accepted_length_interval": [1.9, 2.1], "speedup_interval": [0.5, 3]}


def proven(*serving, temperature=0.0):
    """A report of the proof."""
    settings = {"temperature": temperature, "top_p": 1.0, "top_k": None, "device": "cpu", "precision": "fp32"}
    report = {"prompts": 9, "accepted_length": 2, "accepted_length_interval": [1.9, 2.1], "serving": list(serving)}
    return report | {"greedy_accepted_length": None, "by_depth": [], "settings": settings}


@pytest.mark.parametrize(
    ("speedup", "lowest", "temperature", "expected"),
    [
        (2.0, 1.5, 0.7, ["faster engine"]),
        (2.0, 1.5, 0.0, ["faster engine", "may slow it down"]),
        (2.0, 0.4, 0.7, ["faster engine", "too little evidence"]),
        (0.5, 0.4, 0.0, []),
    ],
)
def test_the_verdict_comes_with_what_could_reverse_it(tmp_path, speedup, lowest, temperature, expected):
    report = proven(served(1, 3, speedup) | {"speedup_interval": [lowest, 3]}, temperature=temperature)
    manifest = export(RELEASED / "stopped/checkpoints/step-2", tmp_path, report=report)
    card, ending = (tmp_path / "README.md").read_text(), how_to_serve(manifest, tmp_path, report)
    caveats = "faster engine", "may slow it down", "too little evidence"
    assert [each for each in caveats if each in card] == expected
    assert [each for each in caveats if each in ending] == expected[1:]


@pytest.mark.parametrize(("requests", "size"), [(128, None), (129, 528), (256, 1024), (4096, 2048)])
def test_the_widest_advised_round_gets_a_cuda_graph(requests, size):
    serving = [served(1, 3, 2.0), served(requests, 1, 1.2), served(5000, 1, 0.9)]
    _, vllm, *_ = shell_words(model_card(make_shape(), "owner/model", {}, serving=serving))
    assert vllm == shlex.split(serve_command(make_shape(), "owner/model", Path("/"), None, Advice.of(serving)))
    assert vllm[3:-2] == ([f"--max-cudagraph-capture-size={size}"] if size else [])


def test_the_cards_commands_are_those_that_were_measured():
    shape, serving = make_shape(block_size=8), [served(1, 3, 2.0), served(8, 1, 1.2), served(32, 1, 0.9)]
    card = model_card(shape, "owner/model", {"Steps": 1}, serving=serving)
    _, vllm, sglang, llama = shell_words(card)
    assert json.loads(vllm[-1]) == {
        "method": "dflash",
        "model": "/",
        "num_speculative_tokens": 3,
        "draft_sample_method": "probabilistic",
        "num_speculative_tokens_per_batch_size": [[1, 1, 3], [2, 8, 1], [9, 33, 0]],
    }
    assert (value_of("--speculative-num-draft-tokens", sglang), value_of("--spec-draft-n-max", llama)) == ("4", "3")
    assert "| 32 | 1 | 2.00 (1.90 to 2.10) | 0.90x (0.50 to 3.00) | no |" in card
    assert "did not pay" not in card
    assert "Serve the model without it" in model_card(shape, "owner/model", {"Steps": 1}, serving=serving[2:])


@pytest.mark.parametrize(
    ("variant", "scale", "family", "engines"),
    [
        ("dflash", 1, "qwen3", []),
        ("dflash", 1, "gemma4", ["transformers"]),
        ("dflash2", 1, "gemma4", []),
        ("dspark", 1, "gemma4", [SGLANG]),
        ("dspark", 1, "gemma", []),
        ("dflash", 48, "gemma4", [VLLM, SGLANG]),
        ("dflash2", 48, "gemma4", [SGLANG]),
        ("dspark", 48, "gemma4", [VLLM]),
    ],
)
def test_an_engine_that_scales_embeddings_unlike_training_is_named_and_gets_no_command(variant, scale, family, engines):
    shape = make_shape(variant, embedding_scale=scale)
    card = model_card(shape, "owner/model", {}, family)
    assert scale_mismatches(shape, family) == engines
    assert ("accepts far fewer tokens" in card) == bool(engines)
    assert [engine for engine in engines if f"### {engine.split()[0]}" in card] == []


def test_the_users_text_stays_text(tmp_path):
    odd = 'it\'s "$(x)" <b>[a](b)</b> | *c*\n```\n# d'
    (folder := tmp_path / "it's $(x) *").mkdir()
    card = model_card(make_shape(), odd, {odd: odd}, settings={"key": odd})
    measure, vllm, sglang, llama = shell_words(card, folder, odd)
    assert value_of("--target", measure) == vllm[2] == value_of("--model-path", sglang) == llama[2] == odd
    assert json.loads(vllm[-1])["model"] == value_of("--speculative-draft-model-path", sglang) == str(folder)
    assert json.loads(shlex.split(serve_command(make_shape(), odd, Path("/", odd)))[-1])["model"] == f"/{odd}"
    page = MarkdownIt().enable("table").render(card)
    assert [page.count(tag) for tag in ("<h1>", "<td><code>", "<b>", "<a ", "<em>")] == [1, 4, 0, 0, 0]


@pytest.mark.parametrize(
    ("variant", "changes", "warning"),
    [
        ("dflash2", {}, "transformers cannot serve DFlash2"),
        ("dspark", {}, "dflash package cannot serve DSpark"),
        ("dflash", {"embedding_scale": 48.0}, "embedding scale of 48"),
        ("dflash", {"sliding_window": 6, "sliding_layers": (0,), "causal_layers": (0,)}, "transformers or llama.cpp,"),
        ("dflash2", {"sliding_window": 6, "sliding_layers": (0,), "causal_layers": (0,)}, "With llama.cpp,"),
        ("dflash", {"causal_layers": (0, 1)}, "With transformers,"),
        ("dflash", {"sliding_window": 6, "sliding_layers": (0, 1)}, "SGLang 0.5.18 or later"),
        ("dflash", {"sliding_window": 6, "sliding_layers": (0, 1)}, "one position wider"),
        ("dflash", {"sliding_window": 6, "sliding_layers": (0,)}, "VLLM_USE_V2_MODEL_RUNNER"),
    ],
)
def test_the_card_warns_where_an_engine_differs(variant, changes, warning):
    assert warning in model_card(make_shape(variant, **changes), "owner/model", {})


@pytest.mark.parametrize("layers", [(), (0,), (0, 1)])
def test_a_plain_drafter_suits_every_engine_with_or_without_a_window(layers):
    shape = make_shape(sliding_window=6 if layers else None, sliding_layers=layers)
    assert engine_warnings(shape, "qwen3") == []


@pytest.mark.parametrize(("family", "sglang"), [("qwen3_vl_moe", "not known"), ("qwen3_vl", "no")])
def test_sglang_is_not_promised_for_a_variant_that_only_vllm_is_known_to_serve(family, sglang):
    shape = make_shape("lilicorr")
    assert f"vLLM 0.36: yes; SGLang 1.0.1: {sglang} (" in model_card(shape, "org/model", {}, family)
    assert image_support(shape, family) == "behind images, vLLM 0.36, with the positions of training"


@pytest.mark.parametrize(
    ("family", "said", "commands"),
    [
        ("qwen3", "vLLM 0.36: yes; SGLang 1.0.1: yes", ["vllm", "python"]),
        ("qwen2", "SGLang 1.0.1 cannot tap the layers of qwen2 targets", ["vllm"]),
        ("granite", "vLLM 0.36: yes; SGLang 1.0.1: no", ["vllm"]),
        ("mixtral", "vLLM 0.36 and SGLang 1.0.1 cannot tap the layers of mixtral targets", []),
        ("glm4_moe", "vLLM 0.36: no; SGLang 1.0.1: no", []),
        ("stablelm", "vLLM 0.36: not known; SGLang 1.0.1: not known (for stablelm", ["vllm", "python"]),
        (None, "family was not recorded", ["vllm", "python"]),
    ],
)
def test_the_card_gives_no_command_for_an_engine_that_cannot_tap_the_target(family, said, commands):
    card = model_card(make_shape(), "owner/model", {}, family)
    assert said in card
    assert [words[0] for words in shell_words(card)[1:-1]] == commands


def family_table():
    words = {True: "yes", False: "no", None: "not known"}
    lines = [f"| The target's `model_type` | {VLLM} | {SGLANG} |", "|---|---|---|"]
    for (vllm, sglang), families in FAMILIES.items():
        names = ", ".join(f"`{name}`" for name in families.split())
        lines.append(f"| {names} | {words[vllm]} | {words[sglang]} |")
    return "\n".join([*lines, "| Others | not known | not known |"])


def test_the_docs_have_the_codes_table_of_families_each_once_and_rightly_spelt():
    assert family_table() in (REPOSITORY / "docs/serving.md").read_text()
    names = re.findall(r"`(\w+)`", family_table())[1:]
    assert len(set(names)) == len(names) > 40
    assert [name for name in names if name not in CONFIG_MAPPING] == []


def test_every_command_pins_the_targets_revision():
    card = model_card(make_shape(), "org/model", {}, "qwen3", "v2; rm")
    commands = shell_words(card)
    assert len(commands) == 4 and all("--revision=v2; rm" in words for words in commands)
    assert card.count("from_pretrained(name, revision='v2; rm'") == 2


def test_no_transformers_snippet_is_given_for_a_target_that_it_could_not_load():
    cards = [model_card(make_shape(), "org/model", {}, family) for family in ("qwen3", "qwen3_vl")]
    assert ["AutoModelForCausalLM" in card for card in cards] == [True, False]


@pytest.mark.parametrize(
    ("target", "name", "revision"),
    [
        ("owner/model-1.5", "owner/model-1.5", None),
        (f"/private/hub/models--owner--model-1.5/snapshots/{COMMIT}/", "owner/model-1.5", COMMIT),
        ("private-link", "owner/linked", COMMIT),
        (f"/hub/models--owner--model/snapshots/{COMMIT}/private", None, None),
        *((folder, None, None) for folder in ("private/model", "/private/gone", "private-gone", "../private")),
    ],
)
def test_the_front_matter_has_the_targets_hub_name_and_no_folder_is_named(
    target, name, revision, tmp_path, monkeypatch
):
    monkeypatch.chdir(tmp_path)
    Path("private/model").mkdir(parents=True)
    Path("private-link").symlink_to(f"models--owner--linked/snapshots/{COMMIT}")
    card = model_card(make_shape(), target, {})
    about = ModelCard(card).data
    assert (about.base_model, about.tags) == (name, ["speculative-decoding", "dflash", "ds_dflash"])
    assert "private" not in card and tmp_path.name not in card
    pinned = [f"--revision={revision}"] if revision else []
    assert shell_words(card, target="/given")[1][2:-2] == [name or "/given", *pinned]
    assert ("Export `TARGET`" in card) == (name is None)


@pytest.mark.parametrize(("base", "shown"), [("owner/base", "`owner/base`"), ("/private/base", "a local model")])
def test_an_adapters_base_is_named_only_if_it_is_on_the_hub(base, shown):
    card = model_card(make_shape(), "/private/lora", {}, "qwen3", None, base)
    assert f"adapter of {shown}." in card and "private" not in card


def test_a_runs_card_has_its_recipe_settings_and_figures_but_no_path(train, tmp_path, tiny_target):
    manifest = export(train(1).folder / "checkpoints/step-6", tmp_path)
    card = (tmp_path / "README.md").read_text()
    rows = (
        "| Training steps | 6 of 6 |",
        "| `recipe` | paper |",
        "| `train.lr` | 0.003 |",
        "| `data.row_tokens` | 128 |",
    )
    assert all(row in card for row in rows) and f"ds_dflash {ds_dflash.__version__}." in card
    assert tiny_target().parent.name not in card and "generate.temperature" not in card
    assert all(str(path) in how_to_serve(manifest, tmp_path) for path in (tiny_target(), tmp_path))
    assert "Whether it pays was not measured" in how_to_serve(manifest, tmp_path)
    sampled = manifest.with_metrics({"eval/accepted_length": 2, "eval/served_accepted_length": 2.3})
    assert ["probabilistic" in how_to_serve(each, tmp_path) for each in (manifest, sampled)] == [False, True]
    assert trained_for(tmp_path) == manifest.settings["target_fingerprint"]
    paying = how_to_serve(manifest, tmp_path, proven(served(1, 3, 1.5), served(8, 3, 0.8)))
    assert "[[1, 1, 3], [2, 9, 0]]" in paying and "not measured" not in paying
    losing = how_to_serve(manifest, tmp_path, proven(served(1, 3, 0.58)))
    assert "does not pay" in losing and "vllm" not in losing


def test_an_export_from_another_folder_shows_none_of_the_runs_paths_or_secrets(tmp_path, monkeypatch):
    checkpoint = shutil.copytree(RELEASED / "stopped/checkpoints/step-2", tmp_path / "runs/a/checkpoints/step-2")
    folders = {"target.model": "private/target", "drafter.init_from": "private/first"}
    for name in [*folders.values(), "private/base"]:
        (tmp_path / name).mkdir(parents=True)
    reader = Reader(checkpoint)
    settings = reader.manifest.settings | folders | {"data.prompts": "private.jsonl", "data.system": "private"}
    settings["data.template_args"] = {"enable_thinking": False, "key": "private"}
    reader.manifest = reader.manifest.model_copy(update={"settings": settings, "adapter_base": "private/base"})
    monkeypatch.setattr("ds_dflash.training.checkpoints.export.Reader", lambda _: reader)
    export(checkpoint, tmp_path / "out")
    card = (tmp_path / "out/README.md").read_text()
    assert "private" not in card and ModelCard(card).data.base_model is None
    assert "| `data.system` | set, and not shown |" in card and "may be slower than no drafter" in card
    assert '`{"enable_thinking": false}`' in card and "| `generate.max_new_tokens` | 6 |" in card
