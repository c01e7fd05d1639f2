"""From a checkpoint to a drafter that engines can serve. It needs neither a GPU nor the target."""

from collections.abc import Callable
from pathlib import Path

from ds_dflash.drafter.export.card import engine_warnings, model_card, serve_command
from ds_dflash.drafter.export.engines import VLLM, can_serve
from ds_dflash.drafter.export.served_files import WEIGHTS, check_export_folder, save_drafter
from ds_dflash.errors import UserError
from ds_dflash.kernels.precision import DTYPES
from ds_dflash.reporting.text import show
from ds_dflash.training.checkpoints.history import Checkpoints
from ds_dflash.training.checkpoints.storage import INHERITED_LENGTH, Manifest, Reader, is_checkpoint, verify

_FIGURES = {
    "eval/accepted_length": "Accepted length on held-out data, greedy",
    INHERITED_LENGTH: "Accepted length there of the drafter that it started from",
    "eval/loss": "Loss on held-out data",
    "data/target_agreement": "Share of response tokens that are the target's greedy choice",
}


def export(checkpoint: Path, folder: Path, say: Callable[[str], None] = show) -> Manifest:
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
    about = manifest.family, settings.get("target.revision"), manifest.adapter_base
    card = model_card(manifest.shape, settings["target.model"], folder, figures, *about)
    kept = save_drafter(
        folder, manifest.shape, reader.weights(), DTYPES[settings["train.precision"]], card, manifest.run_id
    )
    if kept:
        say(f"warning: the drafter that was in {folder} may be another run's. It is now in {kept}.")
    return manifest


def check_place_for_export(output_dir: Path) -> None:
    """Before a run spends any time: its drafter must replace none but its own."""
    checkpoints, folder = Checkpoints(output_dir), output_dir / "drafter"
    check_export_folder(folder, begun.run_id if (begun := checkpoints.newest()) else None)
    if (folder / WEIGHTS).exists() and not checkpoints.steps():
        raise UserError(
            f"output_dir: {folder} holds the drafter of a run whose checkpoints are gone, and a new run would replace "
            "it. Move it, or choose another folder."
        )


def export_checked(checkpoint: Path, folder: Path) -> None:
    """For a folder that the user has named."""
    if not is_checkpoint(checkpoint):
        found = [str(path) for pattern in ("step-*", "checkpoints/step-*") for path in sorted(checkpoint.glob(pattern))]
        hint = f"Name one of {', '.join(found)}." if found else "Name a folder OUTPUT_DIR/checkpoints/step-N."
        raise UserError(f"{checkpoint} is not a checkpoint. {hint}")
    verify(checkpoint)
    manifest = export(checkpoint, folder)
    for warning in engine_warnings(manifest.shape, manifest.family):
        show(f"warning: {warning}")
    show(f"The drafter of step {manifest.step} {how_to_serve(manifest, folder)}")


def how_to_serve(manifest: Manifest, folder: Path) -> str:
    if can_serve(manifest.family)[VLLM] is False:
        return f"is in {folder}. {VLLM} cannot serve it; its README.md has the other engines' commands."
    target, revision = manifest.settings["target.model"], manifest.settings.get("target.revision")
    if manifest.adapter_base:
        return f"is in {folder}. Its README.md says how to serve it with the adapter merged."
    command = serve_command(manifest.shape, target, folder, revision)
    return f"is in {folder}. Its README.md has each engine's command; for vLLM:\n  {command}"
