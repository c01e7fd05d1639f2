"""Speculative and plain decoding of one prompt, from token ids to token ids."""

import time
from collections.abc import Collection, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor
from torch.nn.attention import SDPBackend, sdpa_kernel

from ds_dflash.drafter.model import Drafter
from ds_dflash.drafter.propose import Proposer
from ds_dflash.drafter.shape import DrafterShape
from ds_dflash.errors import UserError
from ds_dflash.evaluation.acceptance import Chooser
from ds_dflash.evaluation.cached_target import CachedTarget
from ds_dflash.generation.sampling import Sampling

GREEDY = Sampling()


@dataclass(frozen=True)
class Round:
    """One draft and its verification."""

    draft: list[int]
    accepted: int
    """The leading draft tokens that went into the response."""
    produced: int
    """Those and the target's own next token, unless the response ended first."""


@dataclass(frozen=True)
class Response:
    """What one prompt was answered with."""

    tokens: list[int]
    """Without the prompt; with the stop token, if there was one."""
    seconds: float
    """From the first token to the last. The target's pass over the prompt is the same with and without a drafter."""
    rounds: Sequence[Round] = ()


def speculate(
    target: Any,
    drafter: Drafter,
    prompt: Sequence[int],
    max_new_tokens: int,
    stop: Collection[int] = (),
    sampling: Sampling = GREEDY,
    seed: int = 0,
) -> Response:
    """Decode with drafts. ``target`` is a transformers causal LM, on the drafter's device and in its dtype."""
    check_fit(drafter.shape, target.config)
    chooser = Chooser(sampling, seed, target.device)
    proposer = Proposer(drafter, target.get_input_embeddings().weight, target.get_output_embeddings().weight)
    rounds = []
    with _decoding(), CachedTarget(target, drafter.shape.target_layer_ids) as cached:
        anchor = chooser.choose(cached.prefill(_as_tensor(prompt, target)))
        tokens, features = anchor.tolist(), cached.features()
        started = time.perf_counter()
        while len(tokens) < max_new_tokens and tokens[-1] not in stop:
            draft, scores = proposer.propose(features, anchor, chooser.choose)
            accepted, anchor = chooser.judge(draft, scores, cached.verify(torch.cat([anchor, draft])))
            cached.keep(accepted + 1)
            features = cached.features()[:, : accepted + 1]
            *drafted, own = torch.cat([draft, anchor]).tolist()
            new = _until_stop([*drafted[:accepted], own][: max_new_tokens - len(tokens)], stop)
            tokens += new
            rounds.append(Round(drafted, min(accepted, len(new)), len(new)))
        return Response(tokens, time.perf_counter() - started, rounds)


def decode_plainly(
    target: Any,
    prompt: Sequence[int],
    max_new_tokens: int,
    stop: Collection[int] = (),
    sampling: Sampling = GREEDY,
    seed: int = 0,
) -> Response:
    """Decode one token at a time, with a cache: what speculation is measured against."""
    chooser = Chooser(sampling, seed, target.device)
    with _decoding(), CachedTarget(target) as cached:
        token = chooser.choose(cached.prefill(_as_tensor(prompt, target)))
        tokens = token.tolist()
        started = time.perf_counter()
        while len(tokens) < max_new_tokens and tokens[-1] not in stop:
            token = chooser.choose(cached.step(token))
            tokens += token.tolist()
        return Response(tokens, time.perf_counter() - started)


def next_logits(target: Any, prompt: Sequence[int]) -> Tensor:
    """The target's logits after ``prompt``, [vocabulary]."""
    with _decoding(), CachedTarget(target) as cached:
        return cached.prefill(_as_tensor(prompt, target))[0]


def check_fit(shape: DrafterShape, target_config: Any) -> None:
    """Refuse a drafter that was made for a target of other sizes."""
    text = target_config.get_text_config()
    sizes = {
        "hidden size": (shape.hidden_size, text.hidden_size),
        "vocabulary size": (shape.vocab_size, text.vocab_size),
        "number of layers": (shape.num_target_layers or text.num_hidden_layers, text.num_hidden_layers),
    }
    clashes = [f"{name} {ours}, not {theirs}" for name, (ours, theirs) in sizes.items() if ours != theirs]
    if clashes:
        raise UserError(
            f"The drafter was made for another target, with {'; '.join(clashes)}."
            " Name the target that it was trained for: its README.md should say which."
        )
    if max(shape.target_layer_ids) >= text.num_hidden_layers - 1:
        raise UserError(
            f"The drafter reads target layer {max(shape.target_layer_ids)}, but of this target's"
            f" {text.num_hidden_layers} layers only 0 to {text.num_hidden_layers - 2} can be read, since engines"
            " disagree on the last one's output. Name the target that it was trained for."
        )


@contextmanager
def _decoding() -> Iterator[None]:
    # cuDNN's attention builds a plan for each new key length, which in decoding is every step.
    kernels = [SDPBackend.FLASH_ATTENTION, SDPBackend.EFFICIENT_ATTENTION, SDPBackend.MATH]
    with torch.inference_mode(), sdpa_kernel(kernels):
        yield


def _as_tensor(prompt: Sequence[int], target: Any) -> Tensor:
    if len(prompt) == 0:
        raise UserError("A prompt has no tokens; decoding needs at least one.")
    return torch.as_tensor(prompt, dtype=torch.long, device=target.device)


def _until_stop(tokens: list[int], stop: Collection[int]) -> list[int]:
    return next((tokens[: index + 1] for index, token in enumerate(tokens) if token in stop), tokens)
