"""A real engine accepts as many tokens from an export as ``eval`` does.

benchmarks/README.md says how to run these.
"""

import functools
import json
import shutil
from itertools import product
from typing import NamedTuple

import pytest
import torch
from huggingface_hub import snapshot_download
from safetensors.torch import load_file, save_file
from transformers import AutoTokenizer

import ds_dflash
from tests.exports.llama_server import CHECKOUT, card_commands, complete, convert, llama_server
from tests.saved_drafters import VARIANTS

pytestmark = [
    pytest.mark.skipif(not CHECKOUT, reason="needs DS_DFLASH_LLAMA_CPP, a llama.cpp checkout with a build"),
    pytest.mark.timeout(3600),
]

TARGET, NEW_TOKENS, TOLERANCE = "HuggingFaceTB/SmolLM2-135M-Instruct", 40, 0.02
QUESTIONS = [
    form.format(topic)
    for form, topic in product(
        ["Explain how {} work.", "Why are {} important?", "Write a short story about {}.", "List five facts about {}."],
        ["magnets", "vaccines", "rivers", "computers", "bees", "volcanoes", "bridges", "telescopes"],
    )
]
SIZES = {"dflash": {}, "dflash2": {"selector_rank": 32}, "dspark": {"markov_rank": 32}}


class Answer(NamedTuple):
    response: str
    tokens: int
    rounds: int


def write_rows(path, rows):
    path.write_text("".join(f"{json.dumps(row)}\n" for row in rows))
    return str(path)


class Bench:
    """One folder, in which the card's commands run."""

    def __init__(self, folder):
        self.folder = folder
        (folder / "target").symlink_to(snapshot_download(TARGET, allow_patterns=["*.json", "*.txt", "*.safetensors"]))
        self.tokenizer = AutoTokenizer.from_pretrained(folder / "target")
        chats = [[{"role": "user", "content": question}] for question in QUESTIONS]
        self.prompts = self.tokenizer.apply_chat_template(chats, add_generation_prompt=True)["input_ids"]
        self.prompt_file = write_rows(folder / "prompts.jsonl", [{"input_ids": ids} for ids in self.prompts])
        self.responses = ds_dflash.generate(
            {"target": {"model": TARGET, "precision": "fp32"}, "generate": {"max_new_tokens": NEW_TOKENS}},
            write_rows(folder / "chats.jsonl", [{"messages": chat} for chat in chats]),
            folder / "responses.jsonl",
        )

    def train(self, variant):
        """It half learns the responses by heart, so that any change to its function changes what is accepted."""
        sizes = {"num_layers": 2, "intermediate_size": 256, "block_size": 6, "target_layer_ids": [0, 2]}
        config = {
            "output_dir": self.folder / variant,
            "proof": {"max_prompts": 0},
            "target": {"model": TARGET, "check_responses": False},
            "data": {"train": str(self.responses), "row_tokens": 512, "anchors_per_row": 64, "eval_share": 0},
            "drafter": {"variant": variant, **sizes, **SIZES[variant]},
            "loss": {"ce": 1, "features": 0},
            "train": {"max_steps": 50, "rows_per_step": 1, "precision": "fp32"},
            "compile": {"backend": "none"},
            "mlflow": {"tracking_uri": f"sqlite:///{self.folder}/mlflow.db"},
        }
        return ds_dflash.fit(config).drafter

    def ours(self, export):
        file = export.with_name("per-prompt.jsonl")
        ds_dflash.evaluate(TARGET, export, self.prompt_file, max_new_tokens=NEW_TOKENS, device="cpu", per_prompt=file)
        rows = map(json.loads, file.read_text().splitlines())
        return [Answer(row["response"], row["tokens"], row["rounds"]) for row in rows]

    def theirs(self, export):
        target, drafter, server = card_commands(export)
        if not (self.folder / "target.gguf").exists():
            convert(target, self.folder)
        convert(drafter, self.folder)
        with llama_server(server, self.folder) as client:
            replies = [complete(client, ids, NEW_TOKENS) for ids in self.prompts]
        return [Answer(self.tokenizer.decode(tokens), len(tokens), rounds) for tokens, rounds in replies]


@pytest.fixture(scope="module")
def bench(tmp_path_factory):
    return Bench(tmp_path_factory.mktemp("llama_cpp"))


@pytest.fixture(scope="module")
def measured(bench):
    """Gives a variant's export, and ``eval``'s answers with it."""
    return functools.cache(lambda variant: (export := bench.train(variant), bench.ours(export)))


def accepted_length(answers):
    return sum(one.tokens - 1 for one in answers) / sum(one.rounds for one in answers)


def ratio(ours, theirs):
    """Of llama.cpp's accepted length to ours, on the responses that both give.

    In bf16 it breaks some near ties differently, and the text that follows is not the one that was learned.
    """
    same = [(one, other) for one, other in zip(ours, theirs, strict=True) if one.response == other.response]
    assert len(same) > len(ours) / 2
    our_length, their_length = map(accepted_length, zip(*same, strict=True))
    rounds = sum(one.rounds for one, _ in same)
    print(f"{len(same)} equal responses, {rounds} rounds: eval {our_length:.3f}, llama.cpp {their_length:.3f}")
    print(f"All {len(ours)} responses: eval {accepted_length(ours):.3f}, llama.cpp {accepted_length(theirs):.3f}")
    assert our_length > 2 and rounds > 200
    return their_length / our_length


@pytest.mark.parametrize("variant", VARIANTS)
def test_llama_cpp_accepts_as_many_tokens_as_eval(bench, measured, variant):
    export, ours = measured(variant)
    assert ratio(ours, bench.theirs(export)) == pytest.approx(1, abs=TOLERANCE)


@pytest.mark.parametrize(
    ("variant", "part", "damage"),
    [
        ("dflash", "fc.weight", lambda weight: weight.roll(weight.shape[1] // 2, 1)),  # the taps change places
        ("dflash2", "kernel_projection.weight", torch.zeros_like),
        ("dflash2", "successor_codebook", torch.zeros_like),
        ("dspark", "markov_w2.weight", torch.zeros_like),
    ],
    ids=["taps", "convolutions", "selector", "markov_head"],
)
def test_the_comparison_catches_a_damaged_export(bench, measured, tmp_path, variant, part, damage):
    export, ours = measured(variant)
    damaged = shutil.copytree(export, tmp_path / "damaged")
    weights = load_file(export / "model.safetensors")
    weights |= {name: damage(weight) for name, weight in weights.items() if name.endswith(part)}
    save_file(weights, damaged / "model.safetensors")
    assert ratio(ours, bench.theirs(damaged)) < 1 - TOLERANCE
