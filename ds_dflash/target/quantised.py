"""Expanding quantised weights. The stored tensors say what a weight is; the config gives its bits and its blocks.

Whatever is not understood stays under its own name, so that loading finds it unread.
"""

import re
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from math import prod
from typing import Any

import torch
from torch import Tensor

from ds_dflash.errors import UserError
from ds_dflash.target.location import Location
from ds_dflash.target.shards import Derived, Rows, Stored, Unreadable, Weight

_METHODS = ("fp8", "fbgemm_fp8", "mxfp4", "compressed-tensors", "modelopt")
_FP8 = ("F8_E4M3", "F8_E5M2")
_NARROW = (*_FP8, "I8", "U8", "I32")
_OF_ACTIVATIONS = re.compile(
    r"\.((input|output|[qkv])_(global_scale|scale|zero_point)|(activation|kv|prob)_scale|input_scale_ub"
    r"|[kv]_proj\.[kv]_bias)$"
)
"""These say how an engine rounds activations and its cache. They are no part of a weight, and we round neither."""
_MODELOPT_BLOCK = 128


@dataclass(frozen=True)
class Quantisation:
    """What a checkpoint declares. Both fields are empty if it declares nothing."""

    method: str
    settings: dict[str, Any]

    def weight_settings(self, module: str) -> dict[str, Any]:
        """Those of the compressed-tensors group that names ``module`` most exactly."""

        def closeness(target: str) -> int:
            if target.startswith("re:"):
                return 2 if re.match(target[3:], module) else 0
            return 3 if target == module else int(target.isidentifier() and target[0].isupper())

        groups = [
            group
            for group in (self.settings.get("config_groups") or {}).values()
            if isinstance(group, dict)
        ]
        ranked = sorted(
            groups, key=lambda group: -max(map(closeness, group.get("targets") or ()), default=0)
        )
        return next((group["weights"] for group in ranked if group.get("weights")), {})

    def blocks(self, module: str) -> Iterator[tuple[int, int]]:
        """The rows and columns that may share a scale."""
        own = self.weight_settings(module)
        for block in filter(
            None, (self.settings.get("weight_block_size"), own.get("block_structure"))
        ):
            yield block[0], block[1]
        if (own.get("group_size") or 0) > 0:
            yield 1, own["group_size"]
        if self.method == "modelopt":
            yield (side := self.settings.get("group_size") or _MODELOPT_BLOCK), side


def take_quantisation(location: Location, config: Any) -> Quantisation:
    """Takes the declaration out of ``config``, since transformers is given expanded weights."""
    keys, parts = ("quantization_config", "compression_config"), (config, config.get_text_config())
    found = [vars(part).pop(key, None) for part in parts for key in keys]
    settings = next(filter(None, [*found, location.read_json("hf_quant_config.json")]), {})
    settings = settings | settings.get("quantization", {})
    method = "modelopt" if "quant_algo" in settings else settings.get("quant_method")
    return Quantisation(method or ("a method that it does not name" if settings else ""), settings)


def require_expandable(location: Location, quantisation: Quantisation) -> None:
    """Refuse another method, and what compressed-tensors can declare beyond a weight's values."""
    if quantisation.method not in ("", *_METHODS):
        raise UserError(
            f"target.model: '{location.name}' is quantised with {quantisation.method}, which cannot be loaded; "
            f"name the unquantised model, or one in {', '.join(_METHODS)}."
        )
    groups = (
        (quantisation.settings.get("transform_config") or {}).get("config_groups") or {}
    ).values()
    if any(
        not use["location"].startswith("weight_")
        for group in groups
        for use in group.get("apply", ())
    ):
        raise UserError(
            f"target.model: '{location.name}' transforms its activations as it runs (transform_config), which is not "
            "supported; name the unquantised model."
        )


def expand(stored: dict[str, Stored], quantisation: Quantisation) -> dict[str, Weight]:
    """The weights of the plain model, by the names that its own checkpoint would give them."""
    left = {name: tensor for name, tensor in stored.items() if not _OF_ACTIVATIONS.search(name)}
    weights: dict[str, Weight] = {}
    # A scale may be narrow too, so it must have been taken by its weight before its own turn comes.
    for name in sorted((name for name in left if left[name].dtype in _NARROW), key=len):
        if name.endswith("_blocks") and (scales := left.pop(f"{name[:-7]}_scales", None)):
            weights[name[:-7]] = _expand_mxfp4(left.pop(name), scales)
        elif (
            name in left
            and len(left[name].shape) > 1
            and name.endswith(("weight", "weight_packed", "_proj"))
        ):
            weights[name.removesuffix("_packed")] = _expand(left.pop(name), left, quantisation)
    return {**left, **weights}


def _expand(values: Stored, left: dict[str, Stored], quantisation: Quantisation) -> Weight:
    """Takes from ``left`` the tensors that it uses."""
    name = values.name.removesuffix("_packed")
    module = name.rpartition(".")[0]
    scale = next(
        (left.pop(key) for key in (f"{name}_scale_inv", f"{name}_scale") if key in left), None
    )
    if scale is None:
        plain = values.dtype in _FP8 and not quantisation.method
        return (
            values
            if plain
            else Unreadable(f"{values.name} is stored as {values.dtype}, but has no scale")
        )
    try:
        shape, codes, implied = _codes(
            values, scale, quantisation.weight_settings(module), quantisation.method
        )
    except NotImplementedError:
        return Unreadable(f"{values.name} is packed as {values.dtype} in a way that is not known")
    *lead, height, width = shape
    blocks = [(height, width), (1, width), *implied, *quantisation.blocks(module)]
    grids = {
        (rows, columns): (*lead, -(-height // rows), -(-width // columns))
        for rows, columns in blocks
    }
    block = next(
        (block for block, grid in grids.items() if _squeezed(grid) == _squeezed(scale.shape)), None
    )
    if block is None:
        return Unreadable(
            f"{scale.name} has the shape {list(scale.shape)}, which is not one scale for a weight of {list(shape)}, "
            "for each of its rows, or for each block or group of the size that its config declares"
        )
    keys = (
        f"{name}_zero_point",
        f"{name}_g_idx",
        f"{name}_global_scale",
        f"{name}_scale_2",
        f"{module}.pre_quant_scale",
    )
    zero, order, divisor, factor, smoothing = (left.pop(key, None) for key in keys)
    true_shape, (*_, down, across) = left.pop(f"{name}_shape", None), grids[block]
    bits = 32 * values.shape[-1] // width

    def open_rows() -> Rows:
        if true_shape and true_shape.read().tolist() != list(shape):
            raise UserError(
                f"target.model: {true_shape.name} is not {list(shape)}, as {bits} bits a value would give."
            )
        read, scales = codes(), _scales(scale).reshape(-1, across)
        # In ModelOpt's INT4, the second scale is only for a kernel's FP8 products.
        scales = (
            scales * factor.read().float() if factor and shape[-2] == values.shape[-2] else scales
        )
        scales = scales / divisor.read().float() if divisor else scales
        zeros = _zero_points(zero.read(), bits, scales.shape) if zero else None
        row_blocks = (
            torch.arange(height) // block[0] + down * torch.arange(prod(lead))[:, None]
        ).flatten()
        groups = order.read().long() if order else None
        columns = smoothing.read().float() if smoothing else None

        def spread(grid: Tensor, rows: slice) -> Tensor:
            if groups is not None and groups.min() >= 0:
                return grid[row_blocks[rows]][:, groups]
            return grid[row_blocks[rows]].repeat_interleave(block[1], 1)[:, :width]

        def expanded(rows: slice) -> Tensor:
            result = read(rows) if zeros is None else read(rows) - spread(zeros, rows)
            result = result * spread(scales, rows)
            return result if columns is None else result * columns

        return expanded

    return Derived(shape, open_rows)


def _codes(
    values: Stored, scale: Stored, own: dict[str, Any], method: str
) -> tuple[tuple[int, ...], Callable[[], Rows], list[tuple[int, int]]]:
    """The weight's shape, its values before scaling, and the blocks that the packing itself implies."""
    *lead, height, width = values.shape
    if values.dtype in (*_FP8, "I8"):
        return values.shape, values.open, []
    # Imported here, since it takes a second.
    from compressed_tensors.compressors.nvfp4.helpers import unpack_fp4_from_uint8
    from compressed_tensors.compressors.pack_quantized.helpers import unpack_from_int32

    def unpacking(unpack: Callable[[Tensor], Tensor]) -> Callable[[], Rows]:
        def open_rows() -> Rows:
            matrix = values.read().flatten(0, -2)
            return lambda rows: unpack(matrix[rows]).float()

        return open_rows

    if values.dtype == "I32" and own.get("type") == "int" and (bits := own.get("num_bits")):
        whole = width * 32 // bits
        return (
            (*lead, height, whole),
            unpacking(lambda part: unpack_from_int32(part, bits, (len(part), whole))),
            [],
        )
    if values.dtype == "U8" and scale.dtype in ("F8_E4M3", "U8"):
        fp4 = unpacking(
            lambda part: unpack_fp4_from_uint8(part, len(part), 2 * width, torch.float32)
        )
        return (*lead, height, 2 * width), fp4, [(1, 32 if scale.dtype == "U8" else 16)]
    if values.dtype == "U8" and method == "modelopt" and scale.shape[:-1] == (2 * height,):
        return (
            (2 * height, width),
            lambda: _paired_rows(values.read()),
            [(1, -(-width // scale.shape[-1]))],
        )
    raise NotImplementedError


def _paired_rows(packed: Tensor) -> Rows:
    """ModelOpt's INT4: each byte has a signed value of an even row in its low half, and of the next in its high."""
    signed = packed.view(torch.int8)
    whole = torch.stack([signed << 4 >> 4, signed >> 4], 1).flatten(0, 1)
    return lambda rows: whole[rows].float()


def _scales(scale: Stored) -> Tensor:
    """In the MX formats, a byte is an exponent."""
    return torch.exp2(scale.read().float() - 127) if scale.dtype == "U8" else scale.read().float()


def _zero_points(stored: Tensor, bits: int, shape: torch.Size) -> Tensor:
    from compressed_tensors.compressors.pack_quantized.helpers import unpack_from_int32

    unpacked = (
        unpack_from_int32(stored, bits, shape, packed_dim=0)
        if stored.dtype == torch.int32
        else stored
    )
    return unpacked.float().reshape(shape)


def _expand_mxfp4(blocks: Stored, scales: Stored) -> Weight:
    """gpt-oss's experts, [experts, outputs, groups, 16] bytes, become [experts, inputs, outputs]."""
    from transformers.integrations.mxfp4 import convert_moe_packed_tensors

    if len(blocks.shape) != 4 or blocks.shape[:-1] != scales.shape:
        return Unreadable(
            f"{blocks.name} of {list(blocks.shape)} does not suit its scales of {list(scales.shape)}"
        )
    experts, outputs, groups, size = blocks.shape

    def open_rows() -> Rows:
        pairs = zip(blocks.read().split(1), scales.read().split(1), strict=True)
        # bf16 holds these values exactly.
        whole = torch.cat(
            [convert_moe_packed_tensors(*pair, dtype=torch.bfloat16)[0] for pair in pairs]
        )
        return lambda rows: whole[rows].float()

    return Derived((experts, groups * size * 2, outputs), open_rows)


def _squeezed(shape: tuple[int, ...]) -> list[int]:
    return [size for size in shape if size != 1]
