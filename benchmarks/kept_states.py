"""Computing each row's hidden states once and keeping them on disk, for runs that are not timed."""

import os
from pathlib import Path

import xxhash
from safetensors.torch import load_file, save_file

from ds_dflash.distributed.schedule import Item
from ds_dflash.training.features import LocalFeatures
from ds_dflash.training.payload import Payload


class KeptRows:
    """A source of rows. Processes may share ``folder``, if they have the same model and tapped layers."""

    def __init__(self, rows: LocalFeatures, folder: Path) -> None:
        self.buffer, self._rows, self._folder = rows.buffer, rows, folder

    def fetch(self, item: Item) -> Payload:
        target = self._rows.target
        tensors = self.buffer.tensors()
        row_hash = xxhash.xxh3_64_hexdigest(target.read_row(item).tokens.tobytes())
        name = f"{row_hash}-{target.config.target_precision}"
        paths = {
            self._folder / f"{name}-{index}-{tensor.numel()}": tensor
            for index, tensor in enumerate(tensors)
        }
        if all(path.exists() for path in paths):
            for path, tensor in paths.items():
                tensor.copy_(load_file(path)["values"])
            return self.buffer
        self._rows.fetch(item)
        for path, tensor in paths.items():
            draft = path.with_suffix(f".{os.getpid()}")
            save_file({"values": tensor}, draft)
            draft.replace(path)
        return self.buffer
