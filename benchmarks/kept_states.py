"""Computing each row's hidden states once and keeping them on disk, to compare recipes where the target is slow."""

import os
from pathlib import Path

import xxhash
from safetensors.torch import load_file, save_file

from ds_dflash.pipeline.schedule import Item
from ds_dflash.training.target_role import TargetRole


def fill_payload(target: TargetRole, item: Item, folder: Path) -> None:
    """Processes may share ``folder``, if they have the same model and tapped layers."""
    row, tensors = target.setup.row(item), target.payload.tensors()
    name = f"{xxhash.xxh3_64_hexdigest(row.tokens.tobytes())}-{target.setup.config.target.precision}"
    paths = {folder / f"{name}-{index}-{tensor.shape[-1]}": tensor for index, tensor in enumerate(tensors)}
    if all(path.exists() for path in paths):
        for path, tensor in paths.items():
            tensor.copy_(load_file(path)["values"])
        return
    target.compute(item, None, target.payload)
    for path, tensor in paths.items():
        draft = path.with_suffix(f".{os.getpid()}")
        save_file({"values": tensor}, draft)
        draft.replace(path)
