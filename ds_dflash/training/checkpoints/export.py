"""Exporting a checkpoint as a drafter that engines can serve, with no GPU and no target."""

import json
import os
from collections.abc import Callable, Iterable, Iterator, Mapping
from pathlib import Path
from typing import Any

from torch import Tensor

from ds_dflash import migrations
from ds_dflash.decoding.sampling import Sampling
from ds_dflash.device import DTYPES
from ds_dflash.errors import UserError
from ds_dflash.exports.advice import (
    Advice,
    DraftSampling,
    better_draft_sampling,
    evidence_caveats,
    with_interval,
)
from ds_dflash.exports.by_depth import depth_plot
from ds_dflash.exports.card import STARTED_FROM, model_card, publishable_drafter_name
from ds_dflash.exports.embedding_scale import exported_shape, exported_weights
from ds_dflash.exports.engines import VLLM, can_serve, engine_warnings, serve_command
from ds_dflash.exports.files import WEIGHTS, check_export_folder, save_drafter
from ds_dflash.run_folder import RunFolder
from ds_dflash.terminal import plural, show
from ds_dflash.training.checkpoints.folder import Checkpoints
from ds_dflash.training.checkpoints.storage import (
    ACCEPTED_LENGTH,
    INITIAL_ACCEPTED_LENGTH,
    INITIAL_SERVED_LENGTH,
    SERVED_LENGTH,
    DamagedCheckpoint,
    Manifest,
    Reader,
    is_checkpoint,
    verify,
)

_CARD_METRICS = {
    SERVED_LENGTH: "Accepted length on held-out data, estimated for the served sampling",
    INITIAL_SERVED_LENGTH: "That estimate for the drafter that it started from",
    ACCEPTED_LENGTH: "Accepted length on held-out data, of greedy drafts",
    INITIAL_ACCEPTED_LENGTH: "Accepted length there of the drafter that it started from",
    "eval/loss": "Loss on held-out data",
    "data/target_agreement": "Share of response tokens that are the target's greedy choice",
}
# The card is published, so it shows only keys that cannot hold a path or a secret.
_CARD_SETTINGS = (
    "recipe",
    "train.optimizer",
    "train.lr",
    "train.lr_schedule",
    "train.precision",
    "target.precision",
    "train.rows_per_step",
    "data.row_tokens",
    "data.anchors_per_row",
    "loss.ce",
    "loss.kl",
    "loss.tv",
    "loss.features",
    "loss.weights",
    "seed",
)
_SAMPLING_SETTINGS = (
    "generate.temperature",
    "generate.top_p",
    "generate.top_k",
    "generate.max_new_tokens",
)
_ONLY_GREEDY = (
    "The speed-up was measured with greedy decoding. A server samples, at temperature 1, unless "
    "the request or the model's generation_config.json says otherwise. It then accepts fewer draft "
    "tokens, and the drafter may slow it down: check with `ds-dflash eval --temperature T`."
)


def export(
    checkpoint: Path,
    folder: Path,
    say: Callable[[str], None] = show,
    report: Mapping[str, Any] | None = None,
    mark: str = "",
    reproducible: Iterable[Mapping[str, Tensor]] = (),
) -> Manifest:
    """Write a checkpoint's drafter to ``folder``, in the training precision, or in bf16 for FP8.

    ``report`` is the proof's, which gives the model card its figures and commands. An export in
    ``folder`` already is replaced only if it was made of the same run with the same ``mark``, a
    suffix to the run's ID. It is backed up first, unless its weights are among the ``reproducible``
    state dicts, which can be exported again.
    """
    reader = Reader(checkpoint)
    manifest = reader.manifest
    backup = save_drafter(
        folder,
        exported_shape(manifest.shape, manifest.family),
        exported_weights(manifest.shape, manifest.family, reader.weights()),
        DTYPES[manifest.settings["train.precision"]],
        _card(checkpoint, manifest, report),
        manifest.run_id + mark,
        reproducible,
        manifest.settings["target_fingerprint"],
        depth_plot(report["by_depth"]) if report else None,
        manifest.settings["target.image_args"],
    )
    if backup:
        say(f"The drafter that was in {folder} could not be exported again. It is now in {backup}.")
    return manifest


def verify_and_export(checkpoint: Path, folder: Path) -> None:
    """Export a checkpoint that the user has named, and tell them how to serve it."""
    if not is_checkpoint(checkpoint):
        # The user may have named the folder of checkpoints, or the run's.
        places = checkpoint, RunFolder(checkpoint).checkpoints
        found = [str(path) for place in places for path in sorted(place.glob("step-*"))]
        choice = f"one of {', '.join(found)}" if found else "a folder OUTPUT_DIR/checkpoints/step-N"
        raise UserError(f"{checkpoint} is not a checkpoint. Name {choice}.")
    manifest = verify(checkpoint)
    run = RunFolder.of_checkpoint(checkpoint)
    report = _stored_report(run, manifest)
    export(checkpoint, folder, report=report, reproducible=_lasting_weights(run))
    for warning in engine_warnings(
        exported_shape(manifest.shape, manifest.family), manifest.family
    ):
        show(f"warning: {warning}")
    show(f"The drafter of step {manifest.step} {how_to_serve(manifest, folder, report)}")


def check_place_for_export(run: RunFolder) -> None:
    """Refuse, before a run spends any time, a folder in which it would replace another drafter."""
    checkpoints = Checkpoints(run)
    newest = checkpoints.newest()
    check_export_folder(run.drafter, newest.run_id if newest else None)
    if (run.drafter / WEIGHTS).exists() and not checkpoints.steps():
        raise UserError(
            f"output_dir: {run.drafter} holds the drafter of a run whose checkpoints are gone, and "
            "a new run would replace it. Move it, or choose another folder."
        )


def how_to_serve(manifest: Manifest, folder: Path, report: Mapping[str, Any] | None = None) -> str:
    """Complete a sentence that begins with "The drafter". ``report`` is the proof's."""
    place = f"is in {folder}."
    serving = report["serving"] if report else []
    advice = Advice.fixed(manifest.shape.draft_tokens, _logged_draft_sampling(manifest))
    if serving:
        advice = Advice.of(serving)
    if not advice.pays:
        place += (
            " It does not pay: no speed-up was clear at the sampling and concurrency that were"
            " measured. Serve the model without it. More prompts or steps train a better one."
        )
    place = " ".join([place, *_caveats(report)])
    if not advice.pays:
        return place
    if can_serve(manifest.family)[VLLM] is False:
        return f"{place} {VLLM} cannot serve it; its README.md has the other engines' commands."
    if manifest.adapter_base:
        return f"{place} Its README.md says how to serve it with the adapter merged."
    target = manifest.settings["target.model"]
    revision = manifest.settings["target.revision"]
    image_args = manifest.settings["target.image_args"]
    command = serve_command(manifest.shape, target, folder, revision, advice, image_args)
    if not serving:
        place += (
            " Whether it pays was not measured, and many requests at a time need shorter drafts:"
            " `ds-dflash plan` estimates both, and `ds-dflash eval --endpoint` measures a server."
        )
    return f"{place} Its README.md has each engine's command; for vLLM:\n  {command}"


def _caveats(report: Mapping[str, Any] | None) -> list[str]:
    """Say what could reverse the verdict of the proof's ``report``."""
    if not report:
        return []
    caveats = evidence_caveats(report["serving"])
    if Advice.of(report["serving"]).pays and not report["settings"]["temperature"]:
        caveats.append(_ONLY_GREEDY)
    return caveats


def _logged_draft_sampling(manifest: Manifest) -> DraftSampling:
    """Choose the drafts' sampling by training's held-out figures, where there is no proof."""
    metrics = manifest.metrics
    return better_draft_sampling(metrics.get(SERVED_LENGTH, 1), metrics.get(ACCEPTED_LENGTH, 1))


def _proof_figures(report: Mapping[str, Any]) -> dict[str, float | int | str]:
    """Return the figures that a model card shows of one step's report in ``proof.json``."""
    settings = report["settings"]
    sampling = Sampling(settings["temperature"], settings["top_p"], settings["top_k"])
    label = f"Accepted length in decoding {plural(report['prompts'], 'held-out prompt')}"
    length = with_interval(report["accepted_length"], report["accepted_length_interval"])
    figures: dict[str, float | int | str] = {f"{label}, {sampling.describe()}": length}
    if report["greedy_accepted_length"]:
        figures[f"{label}, greedy"] = report["greedy_accepted_length"]
    return figures | {"Measured on": f"{settings['device']}, {settings['precision']}"}


def _stored_report(run: RunFolder, manifest: Manifest) -> Mapping[str, Any] | None:
    """Return the report in ``proof.json``, if that can be read and has this run and step."""
    try:
        proof = migrations.upgrade_proof(json.loads(run.proof.read_bytes()))
        if proof["measured"]["run"] != manifest.run_id:
            return None
        return proof["steps"][str(manifest.step)]
    except (FileNotFoundError, ValueError, KeyError, TypeError):
        return None


def _lasting_weights(run: RunFolder) -> Iterator[dict[str, Tensor]]:
    """Yield the weights of each undamaged checkpoint of a finished run.

    A run that has not finished yields none, as it will delete its checkpoints when it goes on.
    """
    checkpoints = Checkpoints(run)
    newest = checkpoints.newest()
    if newest is None or newest.step < newest.settings["steps"]:
        return
    for step in reversed(checkpoints.steps()):
        try:
            verify(checkpoints.path(step))
        except DamagedCheckpoint:
            continue
        yield exported_weights(
            newest.shape, newest.family, Reader(checkpoints.path(step)).weights()
        )


def _card(checkpoint: Path, manifest: Manifest, report: Mapping[str, Any] | None) -> str:
    settings = manifest.settings
    figures = _proof_figures(report) if report else {}
    for key, label in _CARD_METRICS.items():
        if key in manifest.metrics:
            figures[label] = manifest.metrics[key]
    tokens = manifest.step * settings["train.rows_per_step"] * settings["data.row_tokens"]
    figures["Training steps"] = f"{manifest.step} of {settings['steps']}"
    figures["Tokens trained on, with repeats and padding"] = tokens
    if settings["drafter.init_from"]:
        source = _as_the_run_saw_it(settings["drafter.init_from"], checkpoint)
        figures[STARTED_FROM] = publishable_drafter_name(source)
    base = manifest.adapter_base
    return model_card(
        exported_shape(manifest.shape, manifest.family),
        _as_the_run_saw_it(settings["target.model"], checkpoint),
        figures,
        family=manifest.family,
        revision=settings["target.revision"],
        adapter_base=_as_the_run_saw_it(base, checkpoint) if base else None,
        settings=_card_settings(settings),
        serving=report["serving"] if report else [],
        draft_sampling=_logged_draft_sampling(manifest),
        caveats=_caveats(report),
        by_depth=report["by_depth"] if report else [],
        data_origin=_data_origin(settings),
        image_args=settings["target.image_args"],
    )


def _data_origin(settings: Mapping[str, Any]) -> str | None:
    """Say which of the data was model-generated, if some prompts were."""
    if not settings["data.synthetic_prompts"]:
        return None
    prompts = plural(settings["data.synthetic_prompts"], "model-generated prompt")
    has_real_data = settings["data.prompts"] or settings["data.train"]
    if has_real_data:
        trained = (
            f"Beside the given data, it was trained on {prompts}, which the target wrote like it"
        )
    else:
        trained = f"Its data is {prompts}, which the target wrote without examples"
    if has_real_data or settings["data.eval"]:
        measured = "Only given prompts were held out, and those served as no example."
    else:
        measured = "The held-out prompts are among them, so no figure here is of real prompts."
    return f"{trained} and then answered. {measured}"


def _as_the_run_saw_it(model: str, checkpoint: Path) -> str:
    """Return the folder that a relative name meant in the run, or else the name as it is.

    From another working folder, ``models/qwen`` would pass for a Hub name and be published. The
    run's working folder is most often one of those above the checkpoint.
    """
    candidates = (str(parent / model) for parent in checkpoint.resolve().parents)
    # Unlike Path.is_dir, os.path.isdir does not raise for a folder that may not be entered.
    return next(filter(os.path.isdir, candidates), model)


def _card_settings(settings: Mapping[str, Any]) -> dict[str, Any]:
    """Return the settings that the model card publishes."""
    keys = list(_CARD_SETTINGS)
    # The sampling settings describe only responses that the run wrote itself. Those in data.train
    # may have been sampled in any way.
    if settings["data.prompts"] or settings["data.synthetic_prompts"]:
        keys += _SAMPLING_SETTINGS
    published = {key: settings[key] for key in keys if settings[key] is not None}
    if settings["data.system"]:
        published["data.system"] = "set, and not shown"
    arguments = settings["data.template_args"]
    switches = {name: value for name, value in arguments.items() if isinstance(value, bool)}
    if switches:
        published["data.template_args"] = switches
    if settings["target.random_weights"]:
        published["target.random_weights"] = True
    return published
