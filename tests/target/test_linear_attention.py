"""An installed GPU kernel gets no CPU tensors, also under a transformers that would give it them."""

import functools
from types import ModuleType

import torch

from ds_dflash.target import linear_attention


def test_only_tensors_off_the_cpu_reach_the_installed_kernel(monkeypatch):
    def plain(query, scale=1):
        return query * scale

    @functools.wraps(plain)
    def installed(query, **options):
        assert query.device.type != "cpu"
        return options

    modeling = ModuleType("modeling")
    modeling.torch_chunk_gated_delta_rule = installed
    monkeypatch.setattr(linear_attention, "_CHOOSES_BY_DEVICE", False)
    linear_attention.allow_cpu_in(modeling)
    rule = modeling.torch_chunk_gated_delta_rule
    assert rule(torch.ones(2), scale=3, cu_seqlens=None).tolist() == [3, 3]
    assert rule(torch.ones(2, device="meta"), cu_seqlens=None) == {"cu_seqlens": None}
