"""Writing the folder that serving engines load, and reading such folders, whoever wrote them."""

import hashlib
import json
import shutil
from collections.abc import Collection, Iterable, Mapping
from contextlib import AbstractContextManager
from itertools import chain
from pathlib import Path
from typing import Any

import torch
from huggingface_hub import hf_hub_download
from huggingface_hub.errors import EntryNotFoundError, HFValidationError
from safetensors import SafetensorError
from safetensors.torch import save_file
from torch import Tensor

from ds_dflash import migrations
from ds_dflash.config.places import not_a_url
from ds_dflash.disk import publish, sync, unused_path, usual_mode
from ds_dflash.drafter.model import Drafter, blank_drafter
from ds_dflash.drafter.shape import DrafterShape
from ds_dflash.errors import UserError, explained, reason
from ds_dflash.exports import served_names
from ds_dflash.exports.served_config import from_config, to_config
from ds_dflash.network import quoting_no_password
from ds_dflash.tensor_file import TensorFile

WEIGHTS, CONFIG, CARD = "model.safetensors", "config.json", "README.md"
_STAGING = ".ds-dflash-partial"
# In the weights' header: marks an export as ours, and holds the digests by which a user's edits are noticed.
_DIGESTS = "ds_dflash_digests"
_RUN = "ds_dflash_run"


def save_drafter(
    folder: Path,
    shape: DrafterShape,
    weights: Mapping[str, Tensor],
    dtype: torch.dtype,
    card: str,
    run: str | None = None,
    reproducible: Iterable[Mapping[str, Tensor]] = (),
) -> Path | None:
    """Write the export from ``Drafter``'s state dict. An earlier one is touched only once the new files are whole.

    Other files in the folder stay, and a config or card that the user has edited is kept under another name.
    With a ``run``, another run's export is refused, and any other with different weights is first copied to the folder
    that is returned, unless those are among the ``reproducible`` state dicts.
    """
    sizes = {name: like.shape for name, like in served_names.blank_weights(shape).items()}
    assert {name: tensor.shape for name, tensor in weights.items()} == sizes, (
        "the weights are not of this shape"
    )
    config = json.dumps(to_config(shape, str(dtype).removeprefix("torch.")), indent=2) + "\n"
    texts = {CARD: card.encode(errors="backslashreplace"), CONFIG: config.encode()}
    tensors = _served_tensors(weights, dtype)
    digests = json.dumps({name: _digest(text) for name, text in texts.items()})
    earlier, staging = check_export_folder(folder, run), folder / _STAGING
    try:
        with explained(f"The drafter cannot be written to '{folder}'", OSError, SafetensorError):
            staging.mkdir(parents=True, exist_ok=True)
            with usual_mode(staging / WEIGHTS):
                save_file(
                    tensors,
                    staging / WEIGHTS,
                    {"format": "pt", _DIGESTS: digests, **({_RUN: run} if run else {})},
                )
            for name, text in texts.items():
                (staging / name).write_bytes(text)
            safe = chain([tensors], (_served_tensors(each, dtype) for each in reproducible))
            kept = None
            if earlier and run and not any(_holds(folder, each) for each in safe):
                kept = _keep_copy(folder)
            _replace_export(staging, folder, earlier)
            return kept
    finally:
        shutil.rmtree(staging, ignore_errors=True)


def check_export_folder(folder: Path, run: str | None = None) -> dict[str, str]:
    """Refuse a place where an export would overwrite something else. Returns an earlier export's digests."""
    try:
        if not folder.exists() or all(path.name == _STAGING for path in folder.iterdir()):
            return {}
        marks = migrations.upgrade_export_metadata(_marks(folder), run)
        digests = json.loads(marks[_DIGESTS])
    except (OSError, SafetensorError, KeyError):
        raise UserError(
            f"'{folder}' is neither an empty folder nor a drafter that ds-dflash exported, so it is left alone;"
            " move it, or export to another folder."
        ) from None
    if run and marks[_RUN] != run:
        raise UserError(
            f"'{folder}' holds another run's drafter, so it is left alone; move it, or name another."
        )
    return digests


def _served_tensors(weights: Mapping[str, Tensor], dtype: torch.dtype) -> dict[str, Tensor]:
    return {
        name: tensor.detach().to("cpu", dtype, copy=True).contiguous()
        for name, tensor in served_names.to_served(weights).items()
    }


def _marks(folder: Path) -> dict[str, str]:
    return TensorFile(folder / WEIGHTS).metadata


def _holds(folder: Path, tensors: Mapping[str, Tensor]) -> bool:
    file = TensorFile(folder / WEIGHTS)
    return set(file.tensors) == set(tensors) and all(
        file.read(name).equal(tensors[name]) for name in tensors
    )


def _keep_copy(folder: Path) -> Path:
    (draft := folder / _STAGING / "earlier").mkdir(exist_ok=True)
    for name in (WEIGHTS, CARD, CONFIG):
        if (folder / name).exists():
            shutil.copy2(folder / name, draft / name)
            sync(draft / name)
    publish(draft, kept := unused_path(folder / "earlier"))
    return kept


def _digest(text: bytes) -> str:
    return hashlib.sha256(text).hexdigest()


def _replace_export(staging: Path, folder: Path, earlier: Mapping[str, str]) -> None:
    for path in staging.iterdir():
        sync(path)
    for name, digest in earlier.items():
        path = folder / name
        if name in (CARD, CONFIG) and path.exists() and _digest(path.read_bytes()) != digest:
            path.rename(unused_path(folder / f"{name}.edited"))
    # A kill between two renames must not leave new weights under a config of another shape.
    if (folder / CONFIG).exists() and (folder / CONFIG).read_bytes() != (
        staging / CONFIG
    ).read_bytes():
        (folder / CONFIG).unlink()
    for name in (WEIGHTS, CARD, CONFIG):
        publish(staging / name, folder / name)


def read_shape(source: str) -> DrafterShape:
    """From the config alone, of a folder or Hub repository in the standard format or speculators'."""
    with _blaming(source):
        return from_config(_read_json(_require(source, CONFIG)))


def read_weights(source: str) -> dict[str, Tensor]:
    """A state dict for ``Drafter(read_shape(source))``, on the CPU, as stored.

    A reduced draft vocabulary is widened to the target's, which is what further training needs.
    """
    shape = read_shape(source)
    with _blaming(source):
        return served_names.from_served(shape, _read_tensors(source))


def load_drafter(
    source: Path | str, device: torch.device | str = "cpu", dtype: torch.dtype = torch.float32
) -> Drafter:
    """The drafter as engines run it: frozen, and held to its draft vocabulary if it has one."""
    shape = read_shape(source := str(source))
    with _blaming(source):
        stored, drafter = _read_tensors(source), blank_drafter(shape)
        drafter.load_state_dict(served_names.from_served(shape, stored), assign=True)
        vocabulary = served_names.draft_vocabulary(stored, shape.vocab_size)
    if vocabulary is not None:
        drafter.never_proposed = torch.ones(shape.vocab_size, dtype=torch.bool).index_fill(
            0, vocabulary, False
        )
    return drafter.to(device, dtype).eval().requires_grad_(False)


def check_stored_ends(source: str, embedding: Tensor, head: Tensor) -> None:
    """Refuse a drafter that brings an embedding or head other than the target's: engines would draft with its own."""
    with _blaming(source):
        stored = _read_tensors(source, only=(*served_names.TARGET_COPIES, "d2t"))
        vocabulary = served_names.draft_vocabulary(stored, len(head))
        ends = embedding, head if vocabulary is None else head[vocabulary.to(head.device)]
        for name, ours in zip(served_names.TARGET_COPIES, ends, strict=True):
            if name in stored and not torch.equal(stored[name].bfloat16(), ours.bfloat16().cpu()):
                raise UserError(
                    f"its own {name} differs from the target's; name the target that it was trained for"
                )


def _blaming(source: str) -> AbstractContextManager[None]:
    return explained(f"The drafter '{source}' cannot be used", UserError, OSError, SafetensorError)


def _find(source: str, name: str) -> Path | None:
    folder = Path(not_a_url(source)).expanduser()
    if folder.is_dir():
        return folder / name if (folder / name).is_file() else None
    if folder.exists():
        raise UserError("it is a file; name the folder that holds config.json")
    try:
        with quoting_no_password():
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
    if path := _find(source, name):
        return path
    if not Path(source).expanduser().is_dir():
        raise UserError(
            f"there is no such folder, and the Hub has no {name} under that name or cannot be reached"
        )
    hint = (
        f"; the run's drafter is '{Path(source, 'drafter')}'"
        if Path(source, "drafter", name).exists()
        else ""
    )
    raise UserError(
        f"it has no {name}{hint or '; name the drafter folder of a run, or what ds-dflash export wrote'}"
    )


def _read_json(path: Path) -> dict[str, Any]:
    with explained(f"{path.name} is not JSON", ValueError, RecursionError):
        content = json.loads(path.read_bytes())
    if not isinstance(content, dict):
        raise UserError(f"{path.name} is not a JSON object")
    return content


def _shards(source: str) -> list[Path]:
    if whole := _find(source, WEIGHTS):
        return [whole]
    if (index := _find(source, f"{WEIGHTS}.index.json")) is None:
        raise UserError(
            f"it has no {WEIGHTS}; pickled weights can run code, so convert them to safetensors first"
        )
    places = _read_json(index).get("weight_map")
    if not isinstance(places, dict) or not all(
        isinstance(n, str) and Path(n).name == n for n in places.values()
    ):
        raise UserError(f"the weight_map of {index.name} must name files beside it")
    shards = {name: _find(source, name) for name in sorted(set(places.values()))}
    if missing := [name for name, path in shards.items() if path is None]:
        raise UserError(f"the shard {missing[0]} is missing; download it again")
    return [path for path in shards.values() if path]


def _read_tensors(source: str, only: Collection[str] | None = None) -> dict[str, Tensor]:
    if _find(source, "mask_embedding.pt"):
        raise UserError(
            "it brings its own mask_embedding.pt, but here the mask is a row of the target's embedding"
        )
    tensors: dict[str, Tensor] = {}
    for shard in _shards(source):
        file = TensorFile(shard)
        names = {served_names.standard_name(stored): stored for stored in file.tensors}
        tensors |= {name: file.read(names[name]) for name in names if only is None or name in only}
    return tensors
