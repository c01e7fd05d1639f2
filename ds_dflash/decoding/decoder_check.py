"""Before a model decodes, its pass through our cache is held against its own forward pass."""

from itertools import pairwise
from typing import Any
from weakref import WeakKeyDictionary

import torch
import torch.nn.functional as F
from torch import Tensor

from ds_dflash.compiler import Compiler
from ds_dflash.decoding.borrowing import borrow
from ds_dflash.decoding.cache import Cache, Pass
from ds_dflash.decoding.target_pass import TargetPass
from ds_dflash.kernels.paged import PAGE, Packing
from ds_dflash.target.outline import USE_A_SERVER, layer_list, require_decodable
from ds_dflash.target.self_check import LENGTHS, OwnPass, refusing, trial_tokens

_CHECKED: WeakKeyDictionary[Any, dict[int, int | None]] = WeakKeyDictionary()
assert max(LENGTHS) <= PAGE


def checked_windows(model: Any) -> dict[int, int | None]:
    """Refuse a model that we would decode differently. Returns the window of each layer with attention."""
    if model not in _CHECKED:
        require_decodable(model)
        config, device = model.config.get_text_config(), model.device
        with (
            refusing(config.model_type, "decoded here", USE_A_SERVER),
            torch.cuda.device(device if device.type == "cuda" else -1),
        ):
            _CHECKED[model] = _check(borrow(model).eval(), trial_tokens(config.vocab_size, device))
    return _CHECKED[model]


def _check(model: Any, tokens: Tensor) -> dict[int, int | None]:
    """All conversations go through three passes: their starts, several tokens as in a draft, and one token."""
    own = OwnPass(model, dict(enumerate(layer_list(model))), {"input_ids": tokens})
    ours = TargetPass(model, own.windows, (), Compiler("none", tokens.device))
    own.layers = dict(enumerate(ours.layers))
    lengths = torch.tensor(LENGTHS, device=tokens.device)
    # Each has the page and the seat of its number.
    seats = torch.arange(1, len(LENGTHS) + 1, device=tokens.device)
    cache, owners = Cache(len(LENGTHS) + 1, len(LENGTHS) + 1), seats.repeat_interleave(lengths)
    positions = torch.cat([torch.arange(length) for length in LENGTHS]).to(tokens.device)
    for first, ends in pairwise([0 * lengths, lengths // 4, lengths - 1, lengths]):
        numbers = ((first[owners - 1] <= positions) & (positions < ends[owners - 1])).nonzero()[
            :, 0
        ]
        starts, places = (
            F.pad((ends - first).cumsum(0), (1, 0)),
            (owners * PAGE + positions)[numbers],
        )
        packing = Packing(
            seats[:, None].clone(),
            starts,
            ends,
            positions[numbers],
            places,
            int((ends - first).max()),
        )
        wanted = torch.arange(len(numbers), device=tokens.device).flip(0)
        with own.following(numbers):
            logits, _ = ours(tokens[numbers], Pass(cache, "target", packing, seats), wanted)
        own.compare("the head", logits, own.logits[numbers[wanted]])
    return own.windows
