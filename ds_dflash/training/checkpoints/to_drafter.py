"""From a checkpoint to a drafter that engines can serve. It needs neither a GPU nor the target."""

import os
from collections.abc import Callable, Iterable, Iterator, Mapping
from pathlib import Path
from typing import Any

from torch import Tensor

from ds_dflash.errors import UserError
from ds_dflash.exports.card import engine_warnings, model_card, serve_command
from ds_dflash.exports.engines import VLLM, can_serve
from ds_dflash.exports.hub_names import hub_name
from ds_dflash.exports.served_files import WEIGHTS, check_export_folder, save_drafter
from ds_dflash.kernels.precision import DTYPES
from ds_dflash.terminal import show
from ds_dflash.training.checkpoints.history import Checkpoints
from ds_dflash.training.checkpoints.proof_record import proven_figures
from ds_dflash.training.checkpoints.storage import (
    INHERITED_LENGTH,
    Damaged,
    Manifest,
    Reader,
    is_checkpoint,
    verify,
)

_FIGURES = {
    "eval/accepted_length": "Accepted length on held-out data, greedy",
    INHERITED_LENGTH: "Accepted length there of the drafter that it started from",
    "eval/loss": "Loss on held-out data",
    "data/target_agreement": "Share of response tokens that are the target's greedy choice",
}
# The card is published, so it shows only keys that cannot hold a path or a secret.
_SHOWN = (
    *(
        "train.optimizer",
        "train.lr",
        "train.lr_schedule",
        "train.precision",
        "target.precision",
        "train.rows_per_step",
    ),
    *(
        "data.row_tokens",
        "data.anchors_per_row",
        "loss.ce",
        "loss.kl",
        "loss.tv",
        "loss.features",
        "loss.weights",
    ),
    "seed",
)
_SAMPLING = "generate.temperature", "generate.top_p", "generate.top_k", "generate.max_new_tokens"


def export(
    checkpoint: Path,
    folder: Path,
    say: Callable[[str], None] = show,
    measured: Mapping[str, float | int | str] = {},
    mark: str = "",
    reproducible: Iterable[Mapping[str, Tensor]] = (),
) -> Manifest:
    """Write the drafter in the training precision, or bf16 for FP8.

    What has been ``measured`` heads the card's figures. An export replaces only one of its run with the same ``mark``,
    and keeps a copy of that unless its weights are ``reproducible``.
    """
    reader = Reader(checkpoint)
    manifest, settings = reader.manifest, reader.manifest.settings
    figures = {
        **measured,
        **{
            label: manifest.metrics[key]
            for key, label in _FIGURES.items()
            if key in manifest.metrics
        },
    }
    tokens = manifest.step * settings["train.rows_per_step"] * settings["data.row_tokens"]
    figures["Training steps"] = f"{manifest.step} of {settings['steps']}"
    figures["Tokens trained on, with repeats and padding"] = tokens
    if source := settings.get("drafter.init_from"):
        figures["Started from"] = (
            found[0] if (found := hub_name(_in_run(source, checkpoint))) else "a local drafter"
        )
    target, base = _in_run(settings["target.model"], checkpoint), manifest.adapter_base
    about = manifest.family, settings.get("target.revision"), base and _in_run(base, checkpoint)
    card = model_card(manifest.shape, target, folder, figures, *about, _card_settings(settings))
    dtype = DTYPES[settings["train.precision"]]
    kept = save_drafter(
        folder, manifest.shape, reader.weights(), dtype, card, manifest.run_id + mark, reproducible
    )
    if kept:
        say(
            f"The drafter that was in {folder} has no checkpoint that will last. It is now in {kept}."
        )
    return manifest


def _in_run(name: str, checkpoint: Path) -> str:
    """Away from the run's working folder, most often one above it, ``models/qwen`` would pass for a Hub name."""
    # Unlike Path.is_dir, it takes a folder that may not be entered for none.
    places = (str(above / name) for above in checkpoint.resolve().parents)
    return next(filter(os.path.isdir, places), name)


def _card_settings(settings: Mapping[str, Any]) -> dict[str, Any]:
    # Responses from data.train may have been sampled in any way.
    keys = (*_SHOWN, *(_SAMPLING if settings.get("data.prompts") else ()))
    shown = {"recipe": settings["recipe"]}
    shown |= {key: settings[key] for key in keys if settings.get(key) is not None}
    if settings.get("data.system"):
        shown["data.system"] = "set, and not shown"
    if switches := {
        name: value
        for name, value in settings["data.template_args"].items()
        if isinstance(value, bool)
    }:
        shown["data.template_args"] = switches
    return shown | ({"target.random_weights": True} if settings["target.random_weights"] else {})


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
        found = [
            str(path)
            for pattern in ("step-*", "checkpoints/step-*")
            for path in sorted(checkpoint.glob(pattern))
        ]
        hint = (
            f"Name one of {', '.join(found)}."
            if found
            else "Name a folder OUTPUT_DIR/checkpoints/step-N."
        )
        raise UserError(f"{checkpoint} is not a checkpoint. {hint}")
    manifest = verify(checkpoint)
    proven = proven_figures(checkpoint.absolute().parent.parent, manifest)
    export(checkpoint, folder, measured=proven, reproducible=_lasting_weights(checkpoint))
    for warning in engine_warnings(manifest.shape, manifest.family):
        show(f"warning: {warning}")
    show(f"The drafter of step {manifest.step} {how_to_serve(manifest, folder)}")


def _lasting_weights(checkpoint: Path) -> Iterator[dict[str, Tensor]]:
    """Those of the whole checkpoints of its run, if that has finished. A run that goes on will remove them."""
    checkpoints = Checkpoints(checkpoint.absolute().parent.parent)
    newest = checkpoints.newest()
    if newest is None or newest.step < newest.settings["steps"]:
        return
    for step in reversed(checkpoints.steps()):
        try:
            verify(checkpoints.path(step))
        except Damaged:
            continue
        yield Reader(checkpoints.path(step)).weights()


def how_to_serve(manifest: Manifest, folder: Path) -> str:
    if can_serve(manifest.family)[VLLM] is False:
        return f"is in {folder}. {VLLM} cannot serve it; its README.md has the other engines' commands."
    target, revision = manifest.settings["target.model"], manifest.settings.get("target.revision")
    if manifest.adapter_base:
        return f"is in {folder}. Its README.md says how to serve it with the adapter merged."
    command = serve_command(manifest.shape, target, folder, revision)
    return f"is in {folder}. Its README.md has each engine's command; for vLLM:\n  {command}"
