"""Our target's forward pass beside transformers', on 4 x 2,048 tokens, without the LM head.

With --conversation: one long conversation in passes of a row, and its attention alone at depth.
"""

import argparse
import tempfile
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
import torch
import torch.nn.functional as F
from torch.nn.attention import SDPBackend, sdpa_kernel
from transformers import AutoConfig, AutoModel

from benchmarks.shapes import TARGETS, one_rank, target_role, write_run
from benchmarks.side_by_side import (
    Subject,
    compare,
    exit_if_failed,
    print_cells,
    print_header,
    show,
)
from ds_dflash.compiler import Compiler
from ds_dflash.device import check_run_precisions, has_fp8, pick_device
from ds_dflash.kernels import prefill
from ds_dflash.kernels.attention import attend_causally
from ds_dflash.kernels.paged import AttentionOptions
from ds_dflash.kernels.tiles import is_tuned
from ds_dflash.planning.timing import Workload, seconds, target_row
from ds_dflash.target.past import Chunk


def ours(config: Path, precision: str, device: torch.device) -> Workload:
    """Return the code that a target rank runs, for two rows."""
    run = one_rank(config, [f"target.precision={precision}"])
    check_run_precisions(run.config.train.precision, run.config.target.precision, device)
    row = target_row(target_role(run, device, Compiler(run.config.compile.backend, device)))
    return lambda: (row(), row())


def _transformers(config: Path, device: torch.device) -> Workload:
    hf_config = AutoConfig.from_pretrained(config.parent / "target")
    with device:
        model = AutoModel.from_config(hf_config, dtype=torch.bfloat16, attn_implementation="sdpa")
        tokens = torch.randint(hf_config.vocab_size, (4, 2048))
    model.eval()
    return torch.no_grad()(partial(model, tokens, output_hidden_states=True, use_cache=False))


def _conversation(config: Path, precision: str, tokens: int, device: torch.device) -> Workload:
    """Return the code that takes a target through one conversation, a row at a time."""
    run = one_rank(config, [f"target.precision={precision}"])
    role = target_role(run, device, Compiler(run.config.compile.backend, device))
    row_tokens = run.resolved.row_tokens
    role.stage.reserve_past(tokens, row_tokens)
    ids = np.random.default_rng(0).integers(run.target.facts.vocab_size, size=tokens)

    def workload() -> None:
        for start in range(0, tokens, row_tokens):
            positions = np.arange(start, start + row_tokens)
            chunks = [Chunk(start, row_tokens, False, tokens)]
            role.stage.run(ids[positions], positions, None, role.payload.features, chunks=chunks)

    return workload


def _attention_backends(
    shape: str, queries: int, tokens: int, device: torch.device
) -> dict[str, tuple[Workload, float]]:
    """For each backend that runs here: one layer's attention, and the query-key pairs it scores."""
    sizes = TARGETS[shape]
    head_dim = sizes["head_dim"]
    random = partial(torch.randn, device=device, dtype=torch.bfloat16)
    all_queries = random(1, tokens, sizes["num_attention_heads"], head_dim)
    query = all_queries[0, -queries:]
    keys, values = random(2, sizes["num_key_value_heads"], tokens, head_dim)
    options = AttentionOptions(head_dim**-0.5)
    inputs = (query, keys, values, tokens, options)
    pairs = queries * (tokens - queries / 2)
    backends: dict[str, tuple[Workload, float]] = {
        "as in training": (partial(prefill.prefill_attention, *inputs), pairs)
    }
    if device.type != "cuda":
        return backends
    backends["our paged kernel"] = (partial(prefill.paged_prefill_attention, *inputs), pairs)
    if prefill.suits_flash(query, keys, values, options):
        backends["FlashAttention"] = (partial(prefill.flash_prefill_attention, *inputs), pairs)

    heads_first = (query[None].transpose(1, 2), keys[None], values[None])

    def cudnn() -> None:
        with sdpa_kernel(SDPBackend.CUDNN_ATTENTION):
            F.scaled_dot_product_attention(*heads_first, enable_gqa=True)

    # torch gives cuDNN no causal mask that ends at the last key.
    params = torch.backends.cuda.SDPAParams(*heads_first, None, 0, False, True)
    if torch.backends.cuda.can_use_cudnn_attention(params):
        backends["cuDNN, without a mask"] = (cudnn, queries * tokens)
    if is_tuned(query):
        row = [part.transpose(0, 1).contiguous()[None].transpose(1, 2) for part in (keys, values)]
        first_keys = torch.zeros(tokens, dtype=torch.int32, device=device)
        causal = partial(attend_causally, all_queries.transpose(1, 2), row[0], row[1], first_keys)
        backends["our causal kernel, on all tokens as one row"] = (causal, tokens * tokens / 2)
    return backends


def _show_attention(shape: str, queries: int, tokens: int) -> None:
    device = pick_device()
    flops_per_pair = 4 * TARGETS[shape]["num_attention_heads"] * TARGETS[shape]["head_dim"]
    print(f"\nOne layer's attention, for the last {queries:,} of {tokens:,} tokens")
    print_header("", "ms", "TFLOP/s")
    for name, (workload, pairs) in _attention_backends(shape, queries, tokens, device).items():
        duration = seconds(workload, device)
        print_cells(
            name, f"{1000 * duration:.2f}", f"{pairs * flops_per_pair / duration / 1e12:.3g}"
        )


def _subjects(config: Path, conversation: int | None) -> dict[str, Subject]:
    if conversation:
        precisions = ["bf16", "fp8"] if has_fp8(pick_device()) else ["bf16"]
        return {name: partial(_conversation, config, name, conversation) for name in precisions}
    subjects: dict[str, Subject] = {"transformers": partial(_transformers, config)}
    return subjects | {name: partial(ours, config, name) for name in ("bf16", "fp8")}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--shape", choices=TARGETS, default="qwen3-8b")
    parser.add_argument(
        "--one-at-a-time",
        action="store_true",
        help="for a target of which the GPU holds only one copy",
    )
    parser.add_argument("--profile", action="store_true", help="list each subject's kernels")
    parser.add_argument(
        "--conversation", type=int, metavar="TOKENS", help="its length, a multiple of --row-tokens"
    )
    parser.add_argument("--row-tokens", type=int, default=4096, help="with --conversation")
    args = parser.parse_args()
    if args.conversation is None:
        if args.row_tokens != parser.get_default("row_tokens"):
            parser.error("--row-tokens needs --conversation")
    elif not 0 < args.row_tokens <= args.conversation or args.conversation % args.row_tokens:
        parser.error("--conversation must be a positive multiple of --row-tokens")
    with tempfile.TemporaryDirectory() as folder:
        config = write_run(Path(folder), args.shape, args.row_tokens)
        subjects = _subjects(config, args.conversation)
        groups = [subjects]
        if args.one_at_a_time:
            groups = [{name: subject} for name, subject in subjects.items()]
        results: dict[str, dict[str, Any]] = {}
        for group in groups:
            results |= compare(group, args.profile)
            show({name: results[name] for name in group})
    if args.conversation:
        _show_attention(args.shape, args.row_tokens, args.conversation)
    exit_if_failed(results)


if __name__ == "__main__":
    main()
