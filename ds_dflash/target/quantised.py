"""Dequantising weights as they load.

The stored tensors show a weight's format, and the config gives its bits and its block size. A
tensor that is not understood keeps its own name, so that loading reports it as unread.

A *block* here is a rectangle of a weight whose values share one scale. compressed-tensors
(llm-compressor's format) and ModelOpt (NVIDIA's) define most of the config keys and tensor names
below.
"""

import re
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from math import ceil, prod
from typing import Any

import torch
from torch import Tensor

from ds_dflash.target.location import Location, target_error
from ds_dflash.target.shards import Derived, RowReader, Stored, Unreadable, Weight

_METHODS = ("fp8", "fbgemm_fp8", "mxfp4", "compressed-tensors", "modelopt")
_FP8_DTYPES = ("F8_E4M3", "F8_E5M2")
_QUANTISED_DTYPES = (*_FP8_DTYPES, "I8", "U8", "I32")
_ACTIVATION_SCALES = re.compile(
    r"\.((input|output|[qkv])_(global_scale|scale|zero_point)"
    r"|(activation|kv|prob)_scale|input_scale_ub|[kv]_proj\.[kv]_bias)$"
)
"""These tensors say how an engine quantises activations and its KV cache. We quantise neither."""
_MODELOPT_BLOCK = 128

_Block = tuple[int, int]
"""How many rows and columns of a weight share one scale."""


@dataclass(frozen=True)
class Quantisation:
    """What a checkpoint's config says of its quantisation. Both fields are empty if it has none."""

    method: str
    settings: dict[str, Any]

    def weight_settings(self, module: str) -> dict[str, Any]:
        """How ``module``'s weight is quantised, in a compressed-tensors config.

        That config has groups of settings, each with ``targets``: patterns for the modules that it
        applies to. The group with the most specific match is used.
        """

        def best_match(group: dict[str, Any]) -> int:
            return max(
                (_specificity(each, module) for each in group.get("targets") or ()), default=0
            )

        groups = [
            group
            for group in (self.settings.get("config_groups") or {}).values()
            if isinstance(group, dict) and group.get("weights")
        ]
        return max(groups, key=best_match)["weights"] if groups else {}

    def blocks(self, module: str) -> Iterator[_Block]:
        """The block sizes that the config allows for ``module``."""
        settings = self.weight_settings(module)
        for block in (self.settings.get("weight_block_size"), settings.get("block_structure")):
            if block:
                yield block[0], block[1]
        if (settings.get("group_size") or 0) > 0:
            yield 1, settings["group_size"]
        if self.method == "modelopt":
            side = self.settings.get("group_size") or _MODELOPT_BLOCK
            yield side, side


def _specificity(pattern: str, module: str) -> int:
    """Score how a pattern matches the module: 3 by name, 2 by regex, 1 as any class, else 0."""
    if pattern.startswith("re:"):
        return 2 if re.match(pattern.removeprefix("re:"), module) else 0
    if pattern == module:
        return 3
    is_class_name = pattern.isidentifier() and pattern[0].isupper()
    return 1 if is_class_name else 0


def pop_quantisation(location: Location, hf_config: Any) -> Quantisation:
    """Take the quantisation settings out of ``hf_config``, and return them.

    transformers must not see them, since it gets dequantised weights.
    """
    declarations = [
        vars(part).pop(key, None)
        for part in (hf_config, hf_config.get_text_config())
        for key in ("quantization_config", "compression_config")
    ]
    declarations.append(location.read_json("hf_quant_config.json"))
    settings = next(filter(None, declarations), None)
    if settings is None:
        return Quantisation("", {})
    settings = settings | settings.get("quantization", {})
    method = "modelopt" if "quant_algo" in settings else settings.get("quant_method")
    return Quantisation(method or "a method that it does not name", settings)


def require_supported(location: Location, quantisation: Quantisation) -> None:
    """Refuse a quantisation method that we cannot read.

    Also refuse compressed-tensors' *transforms*, such as rotations, unless they are already folded
    into the weights.
    """
    if quantisation.method not in ("", *_METHODS):
        raise target_error(
            f"'{location.name}' is quantised with {quantisation.method}, which cannot be loaded; "
            f"name the unquantised model, or one in {', '.join(_METHODS)}."
        )
    transforms = quantisation.settings.get("transform_config") or {}
    for group in (transforms.get("config_groups") or {}).values():
        if not all(use["location"].startswith("weight_") for use in group.get("apply", ())):
            raise target_error(
                f"'{location.name}' transforms its activations as it runs (transform_config), "
                "which is not supported; name the unquantised model."
            )


def dequantise(stored: dict[str, Stored], quantisation: Quantisation) -> dict[str, Weight]:
    """Return the unquantised model's weights, by the names in its checkpoint. Nothing is read
    yet."""
    unused = {name: each for name, each in stored.items() if not _ACTIVATION_SCALES.search(name)}
    quantised = [name for name, each in unused.items() if each.dtype in _QUANTISED_DTYPES]
    weights: dict[str, Weight] = {}
    # A scale may have such a dtype too. Its weight has a shorter name, and so claims it first.
    for name in sorted(quantised, key=len):
        if name not in unused:
            continue
        stem = name.removesuffix("_blocks")
        if name.endswith("_blocks") and f"{stem}_scales" in unused:
            weights[stem] = _dequantise_mxfp4(unused.pop(name), unused.pop(f"{stem}_scales"))
        elif len(unused[name].shape) > 1 and name.endswith(("weight", "weight_packed", "_proj")):
            weight = _dequantise_weight(unused.pop(name), unused, quantisation)
            weights[name.removesuffix("_packed")] = weight
    return {**unused, **weights}


@dataclass(frozen=True)
class _Unpacked:
    """A weight's values before they are scaled."""

    shape: tuple[int, ...]
    open: Callable[[], RowReader]
    blocks: Sequence[_Block] = ()
    """The block sizes that the format itself implies."""


def _dequantise_weight(
    values: Stored, unused: dict[str, Stored], quantisation: Quantisation
) -> Weight:
    """Combine ``values`` with its scales and zero points, which are removed from ``unused``."""
    name = values.name.removesuffix("_packed")
    module = name.rpartition(".")[0]
    scale = unused.pop(f"{name}_scale_inv", None) or unused.pop(f"{name}_scale", None)
    if scale is None:
        if values.dtype in _FP8_DTYPES and not quantisation.method:
            return values
        return Unreadable(f"{values.name} is stored as {values.dtype}, but has no scale")
    unpacked = _unpack(values, scale, quantisation.weight_settings(module), quantisation.method)
    if unpacked is None:
        return Unreadable(f"{values.name} is packed as {values.dtype} in a way that is not known")
    shape = unpacked.shape
    block = _find_block(shape, scale.shape, [*unpacked.blocks, *quantisation.blocks(module)])
    if block is None:
        return Unreadable(
            f"{scale.name} has the shape {list(scale.shape)}, which is not one scale for a weight "
            f"of {list(shape)}, for each of its rows, or for each block or group of the size that "
            "its config declares"
        )
    *experts, height, width = shape
    block_height, block_width = block
    bits = 32 * values.shape[-1] // width
    zero_point = unused.pop(f"{name}_zero_point", None)
    # Each column's group of scales, where GPTQ has reordered the columns.
    group_index = unused.pop(f"{name}_g_idx", None)
    global_scale = unused.pop(f"{name}_global_scale", None)
    second_scale = unused.pop(f"{name}_scale_2", None)
    # ModelOpt multiplies a layer's inputs by this. We fold it into the weight's columns.
    smoothing_scale = unused.pop(f"{module}.pre_quant_scale", None)
    declared_shape = unused.pop(f"{name}_shape", None)

    def open_rows() -> RowReader:
        if declared_shape and declared_shape.read().tolist() != list(shape):
            raise target_error(
                f"{declared_shape.name} is not {list(shape)}, as {bits} bits a value would give."
            )
        read_values = unpacked.open()
        scales = _read_scales(scale).reshape(-1, ceil(width / block_width))
        # ModelOpt's INT4, which stores half as many rows as the weight has, is skipped here: its
        # second scale is only for a kernel's FP8 products.
        if second_scale and height == values.shape[-2]:
            scales = scales * second_scale.read().float()
        if global_scale:
            scales = scales / global_scale.read().float()
        zeros = _read_zero_points(zero_point, bits, scales.shape) if zero_point else None
        groups = group_index.read().long() if group_index else None
        column_scales = smoothing_scale.read().float() if smoothing_scale else None
        # For each row of the weight, the row of ``scales`` that applies to it.
        expert_starts = ceil(height / block_height) * torch.arange(prod(experts))
        scale_rows = (expert_starts[:, None] + torch.arange(height) // block_height).flatten()

        def per_value(per_block: Tensor, rows: slice) -> Tensor:
            per_row = per_block[scale_rows[rows]]
            if groups is not None and groups.min() >= 0:
                return per_row[:, groups]
            return per_row.repeat_interleave(block_width, 1)[:, :width]

        def read_rows(rows: slice) -> Tensor:
            result = read_values(rows)
            if zeros is not None:
                result = result - per_value(zeros, rows)
            result = result * per_value(scales, rows)
            if column_scales is not None:
                result = result * column_scales
            return result

        return read_rows

    return Derived(shape, open_rows)


def _find_block(
    shape: tuple[int, ...], scale_shape: tuple[int, ...], declared: Sequence[_Block]
) -> _Block | None:
    """Find the block size for which a weight has scales of this shape, or None if there is none.

    A block may be the whole matrix, one row, or one of the ``declared`` sizes.
    """
    *experts, height, width = shape
    for rows, columns in [(height, width), (1, width), *declared]:
        grid = (*experts, ceil(height / rows), ceil(width / columns))
        if _squeezed(grid) == _squeezed(scale_shape):
            return rows, columns
    return None


def _unpack(
    values: Stored, scale: Stored, settings: dict[str, Any], method: str
) -> _Unpacked | None:
    """Recognise how ``values`` is packed. None if it is in no format that we know."""
    if values.dtype in (*_FP8_DTYPES, "I8"):
        return _Unpacked(values.shape, values.open)
    # Imported here, since it takes a second.
    from compressed_tensors.compressors.nvfp4.helpers import unpack_fp4_from_uint8
    from compressed_tensors.compressors.pack_quantized.helpers import unpack_from_int32

    *experts, height, packed_width = values.shape
    bits = settings.get("num_bits")
    if values.dtype == "I32" and settings.get("type") == "int" and bits:
        width = packed_width * 32 // bits

        def unpack_integers(rows: Tensor) -> Tensor:
            return unpack_from_int32(rows, bits, (len(rows), width))

        return _Unpacked((*experts, height, width), lambda: _open_packed(values, unpack_integers))
    if values.dtype == "U8" and scale.dtype in ("F8_E4M3", "U8"):
        width = 2 * packed_width
        # MXFP4 has a power of two for every 32 values, and NVFP4 an FP8 scale for every 16.
        group_size = 32 if scale.dtype == "U8" else 16

        def unpack_fp4(rows: Tensor) -> Tensor:
            return unpack_fp4_from_uint8(rows, len(rows), width, torch.float32)

        shape = (*experts, height, width)
        return _Unpacked(shape, lambda: _open_packed(values, unpack_fp4), [(1, group_size)])
    if values.dtype == "U8" and method == "modelopt" and scale.shape[:-1] == (2 * height,):
        group_size = ceil(packed_width / scale.shape[-1])
        shape = (2 * height, packed_width)
        return _Unpacked(shape, lambda: _open_modelopt_int4(values), [(1, group_size)])
    return None


def _open_packed(values: Stored, unpack: Callable[[Tensor], Tensor]) -> RowReader:
    matrix = values.read().flatten(0, -2)
    return lambda rows: unpack(matrix[rows]).float()


def _open_modelopt_int4(values: Stored) -> RowReader:
    # A byte has a signed value of an even row in its low half, and of the next row in its high.
    signed = values.read().view(torch.int8)
    matrix = torch.stack([signed << 4 >> 4, signed >> 4], 1).flatten(0, 1)
    return lambda rows: matrix[rows].float()


def _read_scales(scale: Stored) -> Tensor:
    values = scale.read().float()
    # In the MX formats, a byte is a biased exponent.
    return torch.exp2(values - 127) if scale.dtype == "U8" else values


def _read_zero_points(zero_point: Stored, bits: int, shape: torch.Size) -> Tensor:
    from compressed_tensors.compressors.pack_quantized.helpers import unpack_from_int32

    values = zero_point.read()
    if values.dtype == torch.int32:
        values = unpack_from_int32(values, bits, shape, packed_dim=0)
    return values.float().reshape(shape)


def _dequantise_mxfp4(blocks: Stored, scales: Stored) -> Weight:
    """Turn gpt-oss's [experts, outputs, groups, 16] bytes into [experts, inputs, outputs]."""
    from transformers.integrations.mxfp4 import convert_moe_packed_tensors

    if len(blocks.shape) != 4 or blocks.shape[:-1] != scales.shape:
        return Unreadable(
            f"{blocks.name} of {list(blocks.shape)} does not suit its scales of "
            f"{list(scales.shape)}"
        )
    experts, outputs, groups, group_bytes = blocks.shape

    def open_rows() -> RowReader:
        by_expert = zip(blocks.read().split(1), scales.read().split(1), strict=True)
        # bf16 holds these values exactly.
        matrix = torch.cat(
            [convert_moe_packed_tensors(*each, dtype=torch.bfloat16)[0] for each in by_expert]
        )
        return lambda rows: matrix[rows].float()

    return Derived((experts, groups * group_bytes * 2, outputs), open_rows)


def _squeezed(shape: tuple[int, ...]) -> list[int]:
    return [size for size in shape if size != 1]
