"""Compare a tiny model of every causal-LM type in transformers with transformers itself, on a CPU in fp32.

Each must match or get a one-line refusal, in training and in decoding. It prints the table of docs/targets.md.
"""

import argparse
import sys
import tempfile
import traceback
from collections import defaultdict
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
import torch
import transformers
from transformers import AutoConfig, AutoModelForCausalLM, AutoModelForImageTextToText
from transformers.models.auto.modeling_auto import MODEL_FOR_CAUSAL_LM_MAPPING_NAMES

from ds_dflash.compiler import Compiler
from ds_dflash.config.models import TargetConfig
from ds_dflash.decoding.engine import Engine
from ds_dflash.drafter.model import Drafter
from ds_dflash.drafter.shape import DrafterShape
from ds_dflash.errors import UserError
from ds_dflash.evaluation.speed import bytes_per_token
from ds_dflash.target.model import Target
from tests.target.miniatures import REACH, VOCAB, save_tiny
from tests.target.trees import random_walk

TEXT_PATHS = ("mistral3", "qwen2_vl", "qwen2_5_vl", "qwen3_vl", "qwen3_vl_moe")
"""Multimodal types that transformers does not list among its causal LMs."""
MATCHES = "matches"
_CPU = torch.device("cpu")
_LENGTHS = (19, 1, REACH + 30, 12)
_ROW_TOKENS = 32
_NEW_TOKENS = 6
_TOKENS = np.random.default_rng(0).integers(3, VOCAB - 8, sum(_LENGTHS))
_CONVERSATIONS = torch.from_numpy(_TOKENS).split(_LENGTHS)


def their_model(folder: Path) -> Any:
    """The model as transformers loads it."""
    is_causal_lm = type(AutoConfig.from_pretrained(folder)) in AutoModelForCausalLM._model_mapping
    auto = AutoModelForCausalLM if is_causal_lm else AutoModelForImageTextToText
    return auto.from_pretrained(folder, dtype=torch.float32, attn_implementation="eager", use_kernels=False)


@torch.no_grad()
def compare_training(target: Target, reference: Callable[[], Any]) -> None:
    """A packed row through three stages gives the hidden states and predictions of each conversation alone.

    So do conversations with branches, in passes of chunks.
    """
    count = target.facts.num_layers
    target.check_weights()
    compiler = Compiler("none", _CPU)
    positions = np.concatenate([np.arange(length) for length in _LENGTHS])
    stream = None
    found = []
    stages = []
    for layers in (range(1), range(1, 2), range(2, count)):
        head = layers.stop == count
        stage = target.load_stage(layers, range(count - 1), head, "fp32", _CPU, compiler)
        stages.append(stage)
        found.append(torch.empty(len(stage.taps), len(_TOKENS), target.facts.hidden_size))
        stream = stage.run(_TOKENS, positions, stream, found[-1])
    ids = torch.empty(len(_TOKENS), 5, dtype=torch.long)
    probs = torch.empty(len(_TOKENS), 5)
    assert stream is not None
    stage.predict(stream, ids, probs)
    model = reference()
    alone = [model(part[None], output_hidden_states=True, use_cache=False) for part in _CONVERSATIONS]
    features = torch.cat([torch.cat(output.hidden_states[1:count]) for output in alone], 1)
    _require_close(torch.cat(found), features)
    theirs = torch.cat([output.logits[0] for output in alone]).softmax(-1)
    _require_close(probs, theirs.gather(1, ids))
    _require_close(probs, theirs.topk(5).values)

    target.require_long_conversations()
    walk = random_walk(0, _LENGTHS, _ROW_TOKENS, leaves=3)
    stream = None
    found = []
    for stage in stages:
        stage.reserve_past(max(_LENGTHS), _ROW_TOKENS)
        features, stream = walk.run(stage, target.facts.hidden_size, stream)
        found.append(features)
    _require_close(torch.cat(found), walk.alone(model, range(count - 1)))


@torch.no_grad()
def compare_decoding(target: Target, reference: Callable[[], Any]) -> None:
    """Each token of a batch's greedy responses, plain or drafted, is the one that the model's forward puts first."""
    target.require_decodable()
    context = min(target.max_context_tokens() or 128, 128)
    prompts = [part[: context - _NEW_TOKENS].tolist() for part in _CONVERSATIONS]
    ours = target.load(_CPU, "fp32")
    model = reference()
    engine = partial(Engine, ours, context_tokens=context, cache_tokens=1024)
    responses = engine().generate(prompts, _NEW_TOKENS)
    for prompt, response in zip(prompts, responses, strict=True):
        logits = model(torch.tensor([prompt + response[:-1]]), use_cache=False).logits[0, len(prompt) - 1 :]
        assert response == logits.argmax(-1).tolist(), f"after {len(prompt)} tokens, the responses differ"
    drafter = _random_drafter(target.hf_config.get_text_config())
    drafted = engine(drafter=drafter).generate(prompts, _NEW_TOKENS)
    assert drafted == responses, "a drafter changes the responses"
    assert bytes_per_token(ours) > 0


def judge(folder: Path, reference: Path | None = None) -> tuple[str, str]:
    """For training and for decoding: ``MATCHES``, or the refusal. Anything else is raised."""
    verdicts = []
    for compare in (compare_training, compare_decoding):
        try:
            compare(Target(TargetConfig(model=str(folder))), lambda: their_model(reference or folder))
            verdicts.append(MATCHES)
        except UserError as refusal:
            assert "\n" not in str(refusal), refusal
            verdicts.append(str(refusal))
    return verdicts[0], verdicts[1]


def _random_drafter(text_config: Any) -> Drafter:
    shape = {
        "num_layers": 1,
        "block_size": 4,
        "intermediate_size": 16,
        "head_dim": 16,
        "num_heads": 2,
        "num_kv_heads": 2,
        "mask_token_id": 0,
        "target_layer_ids": (0, 1),
        "max_positions": 128,
        "vocab_size": text_config.vocab_size,
        "hidden_size": text_config.hidden_size,
        "num_target_layers": None,
        "rope_parameters": {"rope_type": "default", "rope_theta": 1e4},
    }
    return Drafter(DrafterShape.model_validate(shape))


def _require_close(ours: torch.Tensor, theirs: torch.Tensor) -> None:
    error = ((ours - theirs).norm(dim=-1) / theirs.norm(dim=-1)).max()
    assert error < 1e-3, f"off by {error:.2%}"


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("types", nargs="*", default=sorted([*MODEL_FOR_CAUSAL_LM_MAPPING_NAMES, *TEXT_PATHS]))
    transformers.logging.set_verbosity_error()
    transformers.logging.disable_progress_bar()
    groups = defaultdict(list)
    failed = []
    for model_type in parser.parse_args().types:
        try:
            with tempfile.TemporaryDirectory() as folder:
                save_tiny(Path(folder), model_type)
                verdicts = judge(Path(folder))
            groups[tuple(verdict == MATCHES for verdict in verdicts)].append(model_type)
            print(model_type, *verdicts, sep=" | ", file=sys.stderr, flush=True)
        except Exception:
            failed.append(model_type)
            print(model_type, "FAILED", traceback.format_exc(), file=sys.stderr, flush=True)
    print(f"transformers {transformers.__version__}\n\n| Trains | Decodes | Types |\n|---|---|---|")
    for key, types in sorted(groups.items(), reverse=True):
        words = " | ".join("yes" if matches else "refused" for matches in key)
        print(f"| {words} | {len(types)}: {', '.join(types)} |")
    if failed:
        sys.exit(f"Crashed or differed: {' '.join(failed)}")


if __name__ == "__main__":
    main()
