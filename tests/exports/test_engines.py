"""What each engine's users are told about a drafter's window."""

import pytest

from ds_dflash.exports.engines import LLAMA_CPP, SGLANG, TRANSFORMERS, VLLM, window_notes
from tests.saved_drafters import make_shape


@pytest.mark.parametrize(
    ("sliding", "causal", "told"),
    [
        ((), (), []),
        ((0, 1), (), [SGLANG, TRANSFORMERS]),
        ((0,), (), [VLLM, SGLANG, TRANSFORMERS]),
        ((0,), (0,), [VLLM, TRANSFORMERS]),
        ((0, 1), (0, 1), [TRANSFORMERS]),
    ],
)
def test_only_the_engines_that_a_window_concerns_get_a_note(sliding, causal, told):
    shape = make_shape(sliding_window=6 if sliding else None, sliding_layers=sliding, causal_layers=causal)
    assert [engine for engine in (VLLM, SGLANG, LLAMA_CPP, TRANSFORMERS) if window_notes(shape, engine)] == told
