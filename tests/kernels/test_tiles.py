"""Each GPU gets tiles that fit it. ``tests/stress/other_gpus.py`` compiles all kernels for all GPUs."""

import os
import subprocess
import sys
from importlib.util import find_spec
from pathlib import Path

import pytest
import torch

from ds_dflash.kernels import tiles
from ds_dflash.kernels.attention import attend, make_mask
from tests.drafters import relative_error
from tests.jobs import REPOSITORY
from tests.kernels.test_twins import random_blocks

TRITON = Path(sys.prefix, "triton")
"""Where launch/test.sh installs it, if torch came without."""
TIGHTEST_CASES = """
from unittest import mock
from tests.stress.other_gpus import main

assert main(["l40s (drafter bf16 256|others fp8)|a100 decoding bf16 256"]) == 0
with mock.patch("ds_dflash.kernels.tiles._inductors_tiles_fit", lambda *_: True):
    assert main(["l40s target bf16 256"]) == 1
"""


@pytest.mark.skipif(not (find_spec("triton") or TRITON.exists()), reason="needs Triton, which launch/test.sh installs")
def test_heads_of_256_fit_99_kb_with_our_tiles_and_not_with_inductors(tmp_path):
    caches = {"TORCHINDUCTOR_CACHE_DIR": str(tmp_path), "TRITON_CACHE_DIR": str(tmp_path / "triton")}
    path = os.pathsep.join([*sys.path, str(TRITON)])
    result = subprocess.run(
        [sys.executable, "-c", TIGHTEST_CASES],
        cwd=REPOSITORY,
        env=os.environ | caches | {"CUDA_VISIBLE_DEVICES": "", "PYTHONPATH": path},
        capture_output=True,
        text=True,
    )
    assert result.returncode == 0, result.stdout + result.stderr[-3000:]
    assert "3 of 3 cases fit" in result.stdout
    assert "TOO LARGE l40s target bf16 256" in result.stdout


@pytest.mark.parametrize(
    ("dtype", "head_dims", "expected"),
    [
        (torch.bfloat16, [128], [64, 64, 3, 4, 32, 64, 64, 32, 3, 4]),
        (torch.bfloat16, [16, 64, 80, 96, 192, 256], []),
        (torch.float32, [16, 64, 96, 128, 256], []),
        (torch.bfloat16, [288, 512], [32, 32, 1, 4]),
    ],
)
def test_hopper_keeps_the_tiles_that_were_measured_on_it(monkeypatch, dtype, head_dims, expected):
    monkeypatch.setattr(tiles, "on_hopper", lambda: True)
    monkeypatch.setattr(tiles, "shared_memory_bytes", lambda: 232_448)
    for head_dim in head_dims:
        assert list(tiles.flex_tiles(torch.empty(1, head_dim, dtype=dtype)).values()) == expected


@pytest.mark.gpu
@pytest.mark.parametrize(("dtype", "head_dim"), [(torch.bfloat16, 128), (torch.bfloat16, 256), (torch.float32, 128)])
def test_the_tiles_for_99_kb_give_what_plain_attention_gives(monkeypatch, dtype, head_dim):
    monkeypatch.setattr(tiles, "on_hopper", lambda: False)
    monkeypatch.setattr(tiles, "shared_memory_bytes", lambda: 99 * 1024)
    torch.manual_seed(0)
    torch.compiler.reset()
    *_, spans, keys = random_blocks(1)
    device = torch.device("cuda")
    sizes = (8, spans.shape[-1]), (2, keys), (2, keys)
    inputs = [torch.randn(1, *size, head_dim, device=device, dtype=dtype, requires_grad=True) for size in sizes]
    assert tiles.flex_tiles(inputs[0])["fwd_num_stages"] == 2
    fast = torch.compile(attend, fullgraph=True)(*inputs, make_mask(spans, keys, device, True))
    plain = attend(*(part.double() for part in inputs), make_mask(spans, keys, device, False))
    upstream = torch.randn_like(fast)
    results = ((out, *torch.autograd.grad(out, inputs, upstream.to(out.dtype))) for out in (fast, plain))
    for found, expected in zip(*results, strict=True):
        assert relative_error(found, expected) < (0.02 if dtype == torch.bfloat16 else 1e-3)
