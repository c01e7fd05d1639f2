"""A drafter that ``eval`` is given: where its files are, whether it suits, how it is served."""

import json
import shlex
from collections.abc import Sequence
from contextlib import ExitStack
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

from huggingface_hub import hf_hub_download

from ds_dflash import migrations
from ds_dflash.config.evaluation import EvalOptions
from ds_dflash.config.places import is_url
from ds_dflash.decoding.drafting import check_draft_tokens, check_fit
from ds_dflash.drafter.model import Drafter
from ds_dflash.errors import UserError, explained
from ds_dflash.evaluation.workload import target_of
from ds_dflash.exports.advice import Advice
from ds_dflash.exports.engines import VLLM, can_serve, scale_mismatches, serve_command
from ds_dflash.exports.files import (
    CONFIG,
    load_drafter_for,
    read_image_args,
    read_shape,
    trained_for,
)
from ds_dflash.storage.downloads import download_model
from ds_dflash.target.file_hashes import sampled_hash
from ds_dflash.target.location import locate
from ds_dflash.target.model import Target
from ds_dflash.terminal import Terminal
from ds_dflash.training.checkpoints.export import export
from ds_dflash.training.checkpoints.storage import MANIFEST, verify


class GivenDrafter:
    """An export, a Hub repository or a checkpoint, which is checked against the target.

    A checkpoint is exported to a folder that lasts until ``cleanup`` closes.
    """

    def __init__(self, name: str, options: EvalOptions, target: Target, cleanup: ExitStack) -> None:
        self.name = name
        self._target = target
        self._path = download_model(name) if is_url(name) else Path(name)
        self._is_checkpoint = (self._path / MANIFEST).is_file()
        self._source = name
        if self._is_checkpoint:
            verify(self._path)
            self._source = cleanup.enter_context(TemporaryDirectory())
            export(self._path, Path(self._source))
        self.shape = read_shape(self._source)
        self.image_args = read_image_args(self._source)
        """Those that it was trained with, if it records any."""
        with explained(f"The drafter {name}", UserError):
            check_fit(self.shape, target.hf_config)
            lengths = [check_draft_tokens(self.shape, each) for each in options.draft_tokens]
        self.draft_lengths = lengths or [self.shape.draft_tokens]
        """The draft lengths to measure."""

    def load(self, model: Any) -> Drafter:
        """Load it beside the loaded target ``model``."""
        return load_drafter_for(self._source, model)

    def other_weights_notes(self) -> list[str]:
        """Warn if it was trained for other weights. The target's must be downloaded by now.

        Only the fingerprint's first part is compared, which samples a megabyte of each file. The
        rest takes minutes for a large target, and changes with generation_config.json too.
        """
        stored = trained_for(self._source)
        if stored is None:
            return []
        current = sampled_hash(locate(self._target.config), random_weights=False)
        if migrations.is_same_target(current, stored):
            return []
        return [
            f"{self.name} was trained for other weights than those of {self._target.config.model}, "
            "or for another config.json. The output stays the target's own, but fewer tokens may "
            "be accepted. To adapt it, start a run from it with drafter.init_from."
        ]

    def why_not_servable(self) -> str | None:
        """Say why no vLLM command serves it with the target as that was given."""
        family = self._target.hf_config.model_type
        if can_serve(family)[VLLM] is False:
            return f"{VLLM} cannot serve a drafter for {family} targets, so there is no command."
        if VLLM in scale_mismatches(self.shape, family):
            return (
                f"{VLLM} would not apply this drafter's embedding scale, so there is no command. "
                "Export its checkpoint again, or start a run from it with drafter.init_from."
            )
        if locate(self._target.config).adapter:
            return (
                "The target is a LoRA adapter, so there is no command. Merge it with "
                "ds_dflash.merge_target, and give the result as --target."
            )
        return None

    def serve_command(self, advice: Advice, image_args: dict[str, Any] | None) -> str | None:
        """Return the shell command that serves it as advised, or None if it should not be."""
        if not advice.pays or self.why_not_servable():
            return None
        config = self._target.config
        folder = self._folder_to_serve()
        command = serve_command(
            self.shape, config.model, folder, config.revision, advice, image_args
        )
        if not self._is_checkpoint:
            return command
        checkpoint = self.name if is_url(self.name) else str(self._path.absolute())
        exporting = shlex.join(["ds-dflash", "export", checkpoint, "--out", str(folder)])
        return f"{exporting} && {command}"

    def _folder_to_serve(self) -> Path:
        path = self._path
        if self._is_checkpoint:
            return Path(f"drafter-{path.resolve().name}").absolute()
        if path.is_dir():
            return path
        # The downloaded revision is the one that was measured.
        return Path(hf_hub_download(self.name, CONFIG, local_files_only=True)).parent


def with_trained_image_args(
    options: EvalOptions, target: Target, drafters: Sequence[GivenDrafter]
) -> tuple[EvalOptions, Target]:
    """Take ``image_args`` from the drafters that record any, unless a flag or a config decides."""
    if options.image_args is not None or options.is_from_config("image_args"):
        return options, target
    recorded = {drafter.name: drafter.image_args for drafter in drafters if drafter.image_args}
    if not recorded:
        return options, target
    first, arguments = next(iter(recorded.items()))
    for name, others in recorded.items():
        if others != arguments:
            raise UserError(
                f"{first} was trained with the image settings {json.dumps(arguments)}, and {name} "
                f"with {json.dumps(others)}. Give those to compare them at as --image-args."
            )
    Terminal(stderr=True).say(f"Image settings: {json.dumps(arguments)}, as {first} was trained.")
    options = options.model_copy(update={"image_args": arguments})
    return options, target_of(options)
