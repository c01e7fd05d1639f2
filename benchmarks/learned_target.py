"""Pre-train a small target on the installed Python sources, and have it write responses to train drafters on.

It takes a minute or two on a GPU and downloads nothing. OUT gets the model, the data and a run config.
"""

import argparse
import json
import math
import random
import sysconfig
from itertools import chain
from pathlib import Path
from typing import Any

import numpy as np
import torch
import yaml
from tokenizers import Tokenizer, decoders, models, pre_tokenizers, trainers
from transformers import PreTrainedTokenizerFast, Qwen3Config, Qwen3ForCausalLM

from ds_dflash.pipeline.device import pick_device

_VOCAB, _CONTEXT, _PROMPT = 8192, 512, 64
_PEAK_RATE, _FILE_CHARACTERS, _SAMPLING_BATCH = 2e-3, 40_000, 4096


def read_sources(megabytes: float) -> list[str]:
    """A seeded sample of the files of the standard library and of the installed packages."""
    paths = sorted({path for root in ("stdlib", "purelib") for path in Path(sysconfig.get_path(root)).rglob("*.py")})
    random.Random(0).shuffle(paths)
    texts, size = [], 0
    for path in paths:
        texts.append(path.read_text(errors="replace")[:_FILE_CHARACTERS])
        if (size := size + len(texts[-1])) > megabytes * 1e6:
            break
    return texts


def train_tokenizer(texts: list[str]) -> Tokenizer:
    """Byte-level BPE."""
    tokenizer = Tokenizer(models.BPE())
    tokenizer.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False)
    tokenizer.decoder = decoders.ByteLevel()
    options: Any = {"special_tokens": ["<|end|>", "<|mask|>"], "initial_alphabet": pre_tokenizers.ByteLevel.alphabet()}
    tokenizer.train_from_iterator(texts, trainers.BpeTrainer(vocab_size=_VOCAB, show_progress=False, **options))
    return tokenizer


def windows(tokens: torch.Tensor, count: int, length: int) -> torch.Tensor:
    """Random runs of the text."""
    starts = torch.randint(len(tokens) - length, (count, 1), device=tokens.device)
    return tokens[starts + torch.arange(length, device=tokens.device)]


def pretrain(tokens: torch.Tensor, steps: int, batch: int) -> Any:
    """A Qwen3 of 29M parameters."""
    sizes = {"hidden_size": 512, "intermediate_size": 1536, "num_hidden_layers": 8, "vocab_size": _VOCAB}
    heads = {"num_attention_heads": 8, "num_key_value_heads": 4, "head_dim": 64, "max_position_embeddings": _CONTEXT}
    with tokens.device:
        model = Qwen3ForCausalLM(
            Qwen3Config(**sizes, **heads, tie_word_embeddings=True, eos_token_id=0, pad_token_id=0)
        )
    for layer in model.model.layers if tokens.is_cuda else ():
        layer.compile()
    optimizer = torch.optim.AdamW(model.parameters(), betas=(0.9, 0.95), weight_decay=0.1, fused=True)
    for step in range(steps):
        optimizer.param_groups[0]["lr"] = _PEAK_RATE * min((step + 1) / 50, (1 + math.cos(math.pi * step / steps)) / 2)
        text = windows(tokens, batch, _CONTEXT)
        with torch.autocast(tokens.device.type, torch.bfloat16):
            model(text, labels=text, use_cache=False).loss.backward()
        torch.nn.utils.clip_grad_norm_(model.parameters(), 1.0)
        optimizer.step()
        optimizer.zero_grad()
    return model.eval()


def write_responses(path: Path, model: Any, prompts: torch.Tensor, length: int, temperature: float) -> None:
    """As token ids with a loss mask."""
    sampling = {"do_sample": True, "temperature": temperature, "top_k": 0} if temperature else {"do_sample": False}
    with path.open("w") as file:
        for part in prompts.split(_SAMPLING_BATCH):
            for ids in model.generate(
                part, attention_mask=torch.ones_like(part), max_new_tokens=length, **sampling
            ).tolist():
                mask = [0] * _PROMPT + [1] * (len(ids) - _PROMPT)
                file.write(json.dumps({"input_ids": ids, "loss_mask": mask}) + "\n")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("out", type=Path, metavar="OUT")
    parser.add_argument("--megabytes", type=float, default=100)
    parser.add_argument("--steps", type=int, default=1000)
    parser.add_argument("--batch", type=int, default=64)
    parser.add_argument("--responses", type=int, default=16384)
    args = parser.parse_args()
    out, device = args.out.absolute(), pick_device()
    torch.manual_seed(0)
    texts = read_sources(args.megabytes)
    tokenizer = train_tokenizer(texts[: len(texts) // 8 + 1])
    ids = np.fromiter(chain.from_iterable(text.ids for text in tokenizer.encode_batch_fast(texts)), np.int64)
    seen, unseen = torch.from_numpy(ids).to(device).tensor_split([len(ids) * 95 // 100])

    pretrain(seen, args.steps, args.batch).bfloat16().save_pretrained(out / "target")
    special = {"eos_token": "<|end|>", "mask_token": "<|mask|>"}
    PreTrainedTokenizerFast(tokenizer_object=tokenizer, **special).save_pretrained(out / "target")
    model = Qwen3ForCausalLM.from_pretrained(out / "target").to(device)
    with torch.no_grad():
        text = windows(unseen, args.batch, _CONTEXT)
        print(f"{len(seen):,} tokens; loss on unseen files {model(text, labels=text).loss:.3f}")
    # Held-out responses are greedy, so that their accepted length is a decoder's; and short, as so small a model loops.
    # cuDNN's attention would plan afresh for every length of the cache.
    torch.backends.cuda.enable_cudnn_sdp(False)
    write_responses(out / "train.jsonl", model, windows(seen, args.responses, _PROMPT), 192, 0.7)
    write_responses(out / "eval.jsonl", model, windows(unseen, args.responses // 32, _PROMPT), 64, 0)
    config = {
        "target": {"model": str(out / "target"), "check_responses": False},
        "data": {"train": str(out / "train.jsonl"), "eval": str(out / "eval.jsonl"), "cache_dir": str(out / "data")},
        "drafter": {"num_layers": 2, "target_layer_ids": [1, 3, 5]},
        "train": {"rows_per_step": 1, "max_steps": 500},
    }
    (out / "run.yaml").write_text(yaml.safe_dump(config))


if __name__ == "__main__":
    main()
