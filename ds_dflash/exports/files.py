"""Writing the folder that serving engines load, and reading such folders, whoever wrote them.

Such a folder is an export. ``format.py`` describes what is in its config and its weights.
"""

import hashlib
import json
import shutil
from collections.abc import Collection, Iterable, Mapping
from contextlib import AbstractContextManager
from pathlib import Path
from typing import Any

import torch
from huggingface_hub import hf_hub_download
from huggingface_hub.errors import EntryNotFoundError, HFValidationError
from safetensors import SafetensorError
from safetensors.torch import save_file
from torch import Tensor

from ds_dflash import migrations
from ds_dflash.config.places import is_url, path_or_url
from ds_dflash.disk import publish, sync, unused_path, usual_mode
from ds_dflash.drafter.model import Drafter, blank_drafter
from ds_dflash.drafter.shape import DrafterShape
from ds_dflash.errors import UserError, explained, hiding_url_passwords, reason
from ds_dflash.exports.by_depth import PLOT
from ds_dflash.exports.format import (
    TARGET_COPIES,
    draft_vocabulary,
    from_config,
    from_served,
    standard_name,
    to_config,
    to_served,
)
from ds_dflash.run_folder import RunFolder
from ds_dflash.storage.downloads import download
from ds_dflash.tensor_file import TensorFile

WEIGHTS = "model.safetensors"
CONFIG = "config.json"
CARD = "README.md"
_STAGING = ".ds-dflash-partial"
"""The subfolder in which new files are written, before they are renamed into place."""
# These are keys in the metadata of the weights. The digests of the config and the card mark an
# export as ours, and show whether the user has edited either. The other keys hold the run's ID
# and the fingerprint of its target.
_DIGESTS = "ds_dflash_digests"
_RUN = "ds_dflash_run"
_TARGET = "ds_dflash_target"
_IMAGE_ARGS = "ds_dflash_image_args"
"""The key in the config for the run's ``target.image_args``, if it had any. No engine reads it."""

# Writing


def save_drafter(
    folder: Path,
    shape: DrafterShape,
    weights: Mapping[str, Tensor],
    dtype: torch.dtype,
    card: str,
    run: str | None = None,
    reproducible: Iterable[Mapping[str, Tensor]] = (),
    target_fingerprint: str | None = None,
    plot: bytes | None = None,
    image_args: Mapping[str, Any] | None = None,
) -> Path | None:
    """Write an export from ``Drafter``'s state dict, with the ``plot`` that its card shows, if any.

    An earlier export is touched only once the new files are whole. Other files in the folder stay,
    and a config, card or plot that the user has edited is kept under another name.

    Given the ID of a ``run``, it refuses to replace another run's export. It also backs up an
    export whose weights are neither the new ones nor among the ``reproducible`` state dicts (those
    that could be exported again), and then returns the backup's folder.
    """
    sizes = {name: tensor.shape for name, tensor in weights.items()}
    expected = {name: tensor.shape for name, tensor in blank_drafter(shape).state_dict().items()}
    assert sizes == expected, "the weights are not of this shape"

    keys = to_config(shape, str(dtype).removeprefix("torch."))
    if image_args:
        keys[_IMAGE_ARGS] = image_args
    config = json.dumps(keys, indent=2) + "\n"
    texts = {CARD: card.encode(errors="backslashreplace"), CONFIG: config.encode()}
    if plot:
        texts[PLOT] = plot
    tensors = _served_tensors(weights, dtype)
    digests = {name: digest(text) for name, text in texts.items()}
    metadata = {"format": "pt", _DIGESTS: json.dumps(digests)}
    if run:
        metadata[_RUN] = run
    if target_fingerprint:
        metadata[_TARGET] = target_fingerprint

    earlier_digests = check_export_folder(folder, run)
    staging = folder / _STAGING
    try:
        with explained(f"The drafter cannot be written to '{folder}'", OSError, SafetensorError):
            staging.mkdir(parents=True, exist_ok=True)
            with usual_mode(staging / WEIGHTS):
                save_file(tensors, staging / WEIGHTS, metadata)
            for name, text in texts.items():
                (staging / name).write_bytes(text)
            backup = None
            if earlier_digests and run and not _has_weights(folder, tensors):
                others = (_served_tensors(each, dtype) for each in reproducible)
                if not any(_has_weights(folder, each) for each in others):
                    backup = _back_up(folder)
            _replace_export(staging, folder, earlier_digests)
            return backup
    finally:
        shutil.rmtree(staging, ignore_errors=True)


def check_export_folder(folder: Path, run: str | None = None) -> dict[str, str]:
    """Refuse a folder in which an export would overwrite something else.

    If it holds an earlier export, return the digests that its text files were written with.
    """
    try:
        if not folder.exists() or all(path.name == _STAGING for path in folder.iterdir()):
            return {}
        metadata = migrations.upgrade_export_metadata(TensorFile(folder / WEIGHTS).metadata, run)
        digests = json.loads(metadata[_DIGESTS])
    except (OSError, SafetensorError, KeyError):
        raise UserError(
            f"'{folder}' is neither an empty folder nor a drafter that ds-dflash exported, so it is"
            " left alone; move it, or export to another folder."
        ) from None
    if run and metadata[_RUN] != run:
        raise UserError(
            f"'{folder}' holds another run's drafter, so it is left alone; move it, or name"
            " another."
        )
    return digests


def digest(text: bytes) -> str:
    """Hash a config, a card or a plot, as an export's metadata holds it."""
    return hashlib.sha256(text).hexdigest()


def _served_tensors(weights: Mapping[str, Tensor], dtype: torch.dtype) -> dict[str, Tensor]:
    """Copy a state dict to the CPU, with the names and the dtype that an export stores."""
    return {
        name: tensor.detach().to("cpu", dtype, copy=True).contiguous()
        for name, tensor in to_served(weights).items()
    }


def _has_weights(folder: Path, tensors: Mapping[str, Tensor]) -> bool:
    file = TensorFile(folder / WEIGHTS)
    if set(file.tensors) != set(tensors):
        return False
    return all(file.read(name).equal(tensor) for name, tensor in tensors.items())


def _back_up(folder: Path) -> Path:
    """Copy the export in ``folder`` to a new subfolder, and return that."""
    staged_backup = folder / _STAGING / "earlier"
    staged_backup.mkdir(exist_ok=True)
    for name in (WEIGHTS, PLOT, CARD, CONFIG):
        if (folder / name).exists():
            shutil.copy2(folder / name, staged_backup / name)
            sync(staged_backup / name)
    backup = unused_path(folder / "earlier")
    publish(staged_backup, backup)
    return backup


def _replace_export(staging: Path, folder: Path, earlier_digests: Mapping[str, str]) -> None:
    for path in staging.iterdir():
        sync(path)
    names = [name for name in (PLOT, CARD, CONFIG) if (staging / name).exists()]
    for name in (PLOT, CARD, CONFIG):
        path = folder / name
        if not path.exists():
            continue
        is_ours = digest(path.read_bytes()) == earlier_digests.get(name)
        if is_ours and name not in names:
            path.unlink()
        elif not is_ours and name in names:
            path.rename(unused_path(folder / f"{name}.edited"))
    # A kill between two renames must not leave new weights under a config of another shape.
    old_config = folder / CONFIG
    if old_config.exists() and old_config.read_bytes() != (staging / CONFIG).read_bytes():
        old_config.unlink()
    for name in (WEIGHTS, *names):
        publish(staging / name, folder / name)


# Reading. A ``source`` is a folder, a URL or a Hub repository, in the standard format (which we
# write) or in that of the speculators library. A drafter from another trainer may have a *draft
# vocabulary*: a subset of the target's tokens, outside which it proposes none. Its tensor ``d2t``
# gives them.


def read_shape(source: str) -> DrafterShape:
    """Read a drafter's shape from its config alone."""
    with _explaining_errors(source):
        return from_config(_read_json(_require(source, CONFIG)))


def read_image_args(source: str) -> dict[str, Any] | None:
    """Return the ``target.image_args`` that a drafter was trained with, if it records any."""
    with _explaining_errors(source):
        arguments = _read_json(_require(source, CONFIG)).get(_IMAGE_ARGS)
        if arguments is not None and not isinstance(arguments, dict):
            raise UserError(f"{_IMAGE_ARGS} in {CONFIG} is not a JSON object")
        return arguments


def trained_for(source: Path | str) -> str | None:
    """Return the fingerprint of the target that a drafter was trained for, if it records one."""
    with _explaining_errors(str(source)):
        return TensorFile(_weight_files(str(source))[0]).metadata.get(_TARGET)


def read_weights(source: str) -> dict[str, Tensor]:
    """Return a state dict for ``Drafter(read_shape(source))``, on the CPU, in the stored dtypes.

    A reduced draft vocabulary is widened to the target's, which is what further training needs.
    """
    shape = read_shape(source)
    with _explaining_errors(source):
        return from_served(shape, _read_tensors(source))


def load_drafter(
    source: Path | str, device: torch.device | str = "cpu", dtype: torch.dtype = torch.float32
) -> Drafter:
    """Load a drafter as engines run it: frozen, and held to its draft vocabulary if it has one."""
    source = str(source)
    shape = read_shape(source)
    with _explaining_errors(source):
        stored = _read_tensors(source)
        drafter = blank_drafter(shape)
        drafter.load_state_dict(from_served(shape, stored), assign=True)
        vocabulary = draft_vocabulary(stored, shape.vocab_size)
    if vocabulary is not None:
        every_token = torch.ones(shape.vocab_size, dtype=torch.bool)
        drafter.never_proposed = every_token.index_fill(0, vocabulary, False)
    return drafter.to(device, dtype).eval().requires_grad_(False)


def load_drafter_for(source: str, model: Any) -> Drafter:
    """Load a drafter beside the loaded target ``model``."""
    drafter = load_drafter(source, model.device, model.dtype)
    embedding = model.get_input_embeddings().weight
    check_embedding_and_head(source, embedding, model.get_output_embeddings().weight)
    return drafter


def check_embedding_and_head(source: str, embedding: Tensor, head: Tensor) -> None:
    """Refuse a drafter that brings an embedding or a head other than the target's.

    Engines would draft with the drafter's own. Both tensors are [vocabulary, hidden].
    """
    with _explaining_errors(source):
        stored = _read_tensors(source, only=(*TARGET_COPIES, "d2t"))
        vocabulary = draft_vocabulary(stored, len(head))
        if vocabulary is not None:
            head = head[vocabulary.to(head.device)]
        for name, target_tensor in zip(TARGET_COPIES, (embedding, head), strict=True):
            if name in stored and not stored[name].bfloat16().equal(target_tensor.bfloat16().cpu()):
                raise UserError(
                    f"its own {name} differs from the target's; name the target that it was"
                    " trained for"
                )


def _explaining_errors(source: str) -> AbstractContextManager[None]:
    return explained(f"The drafter '{source}' cannot be used", UserError, OSError, SafetensorError)


def _find(source: str, name: str) -> Path | None:
    """Return the path of one of a drafter's files, if it has it. One on the Hub is downloaded."""
    if is_url(path_or_url(source)):
        found = download(source).require_folder()
        return found.fetch([name]) / name if name in found.names else None
    folder = Path(source).expanduser()
    if folder.is_dir():
        return folder / name if (folder / name).is_file() else None
    if folder.exists():
        raise UserError("it is a file; name the folder that holds config.json")
    try:
        with hiding_url_passwords():
            return Path(hf_hub_download(source, name))
    except EntryNotFoundError:
        return None
    except HFValidationError:
        raise UserError(
            "there is no such folder, and it is not the name of a Hub repository"
        ) from None
    except OSError as error:
        raise UserError(f"there is no such folder, and the Hub says: {reason(error)}") from None


def _require(source: str, name: str) -> Path:
    path = _find(source, name)
    if path:
        return path
    if is_url(source):
        raise UserError(f"it has no {name}; name a folder such as OUTPUT_DIR/drafter")
    if not Path(source).expanduser().is_dir():
        raise UserError(
            f"there is no such folder, and the Hub has no {name} under that name or cannot be"
            " reached"
        )
    export_of_run = RunFolder(Path(source)).drafter
    if (export_of_run / name).exists():
        raise UserError(f"it has no {name}; the run's drafter is '{export_of_run}'")
    raise UserError(
        f"it has no {name}; name the drafter folder of a run, or what ds-dflash export wrote"
    )


def _read_json(path: Path) -> dict[str, Any]:
    with explained(f"{path.name} is not JSON", ValueError, RecursionError):
        content = json.loads(path.read_bytes())
    if not isinstance(content, dict):
        raise UserError(f"{path.name} is not a JSON object")
    return content


def _weight_files(source: str) -> list[Path]:
    single_file = _find(source, WEIGHTS)
    if single_file:
        return [single_file]
    index = _find(source, f"{WEIGHTS}.index.json")
    if index is None:
        raise UserError(
            f"it has no {WEIGHTS}; pickled weights can run code, so convert them to safetensors"
            " first"
        )
    weight_map = _read_json(index).get("weight_map")
    if not isinstance(weight_map, dict) or not all(map(_is_file_name, weight_map.values())):
        raise UserError(f"the weight_map of {index.name} must name files beside it")
    shards = []
    for name in sorted(set(weight_map.values())):
        shard = _find(source, name)
        if shard is None:
            raise UserError(f"the shard {name} is missing; download it again")
        shards.append(shard)
    return shards


def _is_file_name(value: Any) -> bool:
    return isinstance(value, str) and Path(value).name == value


def _read_tensors(source: str, only: Collection[str] | None = None) -> dict[str, Tensor]:
    """Read the stored tensors, all or ``only`` some, under their standard names."""
    if _find(source, "mask_embedding.pt"):
        raise UserError(
            "it brings its own mask_embedding.pt, but here the mask is a row of the target's"
            " embedding"
        )
    tensors = {}
    for path in _weight_files(source):
        file = TensorFile(path)
        for stored_name in file.tensors:
            name = standard_name(stored_name)
            if only is None or name in only:
                tensors[name] = file.read(stored_name)
    return tensors
