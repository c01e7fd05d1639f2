"""From a checkpoint to a drafter that engines can serve. It needs neither a GPU nor the target."""

from pathlib import Path

import torch

from ds_dflash.drafter.export.card import model_card
from ds_dflash.drafter.export.served_files import save_drafter
from ds_dflash.training.checkpoints.storage import INHERITED_LENGTH, Manifest, Reader

_FIGURES = {
    "eval/accepted_length": "Accepted length on held-out data, greedy",
    INHERITED_LENGTH: "Accepted length there of the drafter that it started from",
    "eval/loss": "Loss on held-out data",
    "data/target_agreement": "Share of response tokens that are the target's greedy choice",
}


def export(checkpoint: Path, folder: Path) -> Manifest:
    """Write the drafter in the training precision, or bf16 for FP8."""
    reader = Reader(checkpoint)
    manifest, settings = reader.manifest, reader.manifest.settings
    figures: dict[str, float | int | str] = {
        label: manifest.metrics[key] for key, label in _FIGURES.items() if key in manifest.metrics
    }
    tokens = manifest.step * settings["train.rows_per_step"] * settings["data.row_tokens"]
    figures |= {"Training steps": f"{manifest.step} of {settings['steps']}", "Tokens trained on": tokens}
    if source := settings.get("drafter.init_from"):
        figures["Started from"] = source
    card = model_card(manifest.shape, settings["target.model"], folder, figures)
    dtype = torch.float32 if settings["train.precision"] == "fp32" else torch.bfloat16
    save_drafter(folder, manifest.shape, reader.weights(), dtype, card)
    return manifest
