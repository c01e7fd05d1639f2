"""Reading safetensors files with Python's own I/O, which lets other threads run while it waits.

The safetensors library holds the GIL while it opens and reads a file, so on slow storage a rank's
heartbeat thread would stop.
"""

import json
import os
import weakref
from dataclasses import dataclass
from math import prod
from pathlib import Path
from typing import Any

import torch
from safetensors import SafetensorError
from torch import Tensor

_LENGTH_BYTES = 8
"""A file starts with the length of its JSON header, as an integer of this many bytes."""
_LONGEST_HEADER = 100_000_000
_DTYPES = {
    "BOOL": torch.bool,
    "U8": torch.uint8,
    "U16": torch.uint16,
    "U32": torch.uint32,
    "U64": torch.uint64,
    "I8": torch.int8,
    "I16": torch.int16,
    "I32": torch.int32,
    "I64": torch.int64,
    "F8_E4M3": torch.float8_e4m3fn,
    "F8_E4M3FNUZ": torch.float8_e4m3fnuz,
    "F8_E5M2": torch.float8_e5m2,
    "F8_E5M2FNUZ": torch.float8_e5m2fnuz,
    "F8_E8M0": torch.float8_e8m0fnu,
    "F16": torch.float16,
    "BF16": torch.bfloat16,
    "F32": torch.float32,
    "F64": torch.float64,
    "C64": torch.complex64,
}


@dataclass(frozen=True)
class TensorInfo:
    """One tensor's entry in the header. ``start`` and ``end`` count bytes from the header's end."""

    shape: tuple[int, ...]
    dtype: str
    """The name that safetensors uses, such as ``BF16``."""
    start: int
    end: int


class TensorFile:
    """A safetensors file that any thread may read. It is closed when it is garbage-collected.

    A damaged file raises ``SafetensorError``.
    """

    def __init__(self, path: Path) -> None:
        self._descriptor = os.open(path, os.O_RDONLY)
        weakref.finalize(self, os.close, self._descriptor)
        length = int.from_bytes(self._read_bytes(0, _LENGTH_BYTES), "little")
        if length > _LONGEST_HEADER:
            raise SafetensorError("it does not start with a safetensors header")
        self._data_start = _LENGTH_BYTES + length
        try:
            header = dict(json.loads(self._read_bytes(_LENGTH_BYTES, length)))
            self.metadata: dict[str, str] = dict(header.pop("__metadata__", None) or {})
            self.tensors = {name: _parse_entry(entry) for name, entry in header.items()}
        except (ValueError, TypeError, KeyError, RecursionError):
            raise SafetensorError("its header is damaged") from None
        self._check_offsets()

    def read(self, name: str) -> Tensor:
        """Read a whole tensor into host memory."""
        shape = self._info(name).shape
        return self.read_flat(name, 0, prod(shape)).view(shape)

    def read_flat(self, name: str, start: int, stop: int) -> Tensor:
        """Read elements ``start`` to ``stop`` of the flattened tensor."""
        info = self._info(name)
        assert 0 <= start <= stop <= prod(info.shape)
        if info.dtype not in _DTYPES:
            raise SafetensorError(f"{name} has the type {info.dtype}, which cannot be read")
        values = torch.empty(stop - start, dtype=_DTYPES[info.dtype], device="cpu")
        offset = self._data_start + info.start + start * values.itemsize
        self._fill(values.view(torch.uint8).numpy().data, offset)
        return values

    def _info(self, name: str) -> TensorInfo:
        if name not in self.tensors:
            raise SafetensorError(f"it has no tensor {name}")
        return self.tensors[name]

    def _check_offsets(self) -> None:
        """Require that the tensors follow one another and fill the file."""
        in_order = sorted(self.tensors.items(), key=lambda item: (item[1].start, item[1].end))
        end = 0
        for name, info in in_order:
            dtype = _DTYPES.get(info.dtype)
            wrong_size = dtype and info.end - info.start != prod(info.shape) * dtype.itemsize
            if info.start != end or wrong_size:
                raise SafetensorError(f"its header gives {name} a wrong place or size")
            end = info.end
        size = os.fstat(self._descriptor).st_size
        if size != self._data_start + end:
            raise SafetensorError(
                f"it has {size:,} bytes, and its header describes {self._data_start + end:,}"
            )

    def _read_bytes(self, offset: int, count: int) -> bytearray:
        content = bytearray(count)
        self._fill(memoryview(content), offset)
        return content

    def _fill(self, buffer: memoryview, offset: int) -> None:
        # One call reads at most 2 GB.
        while len(buffer):
            count = os.preadv(self._descriptor, [buffer], offset)
            if not count:
                raise SafetensorError("it is cut short")
            buffer = buffer[count:]
            offset += count


def _parse_entry(entry: Any) -> TensorInfo:
    shape = tuple(entry["shape"])
    start, end = entry["data_offsets"]
    if not all(type(number) is int and number >= 0 for number in (*shape, start, end)):
        raise ValueError
    return TensorInfo(shape, str(entry["dtype"]), start, end)
