"""``ds-dflash export`` with URLs: fetching a checkpoint, and uploading a drafter."""

from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path, PurePosixPath

from ds_dflash.config.places import download_folder
from ds_dflash.errors import UserError
from ds_dflash.run_folder import RunFolder
from ds_dflash.storage.downloads import download, download_model
from ds_dflash.storage.local_copy import LocalCopy
from ds_dflash.storage.run_names import MANIFEST, stays_local, upload_order
from ds_dflash.storage.store import Store

_RUN = RunFolder(Path())
_WEIGHTS = "model.safetensors"


def download_checkpoint(url: str) -> Path:
    """The local copy of a checkpoint. The proof of its run comes too, for the model card."""
    names = download(url).names
    if MANIFEST not in names:
        manifests = (PurePosixPath(name) for name in names if name.endswith(f"/{MANIFEST}"))
        steps = ", ".join(f"{url}/{manifest.parent}" for manifest in manifests)
        choice = f"one of {steps}" if steps else "OUTPUT_DIR/checkpoints/step-N"
        raise UserError(f"{url} is not a checkpoint. Name {choice}.")
    run_url, inside, step = url.rpartition(f"/{_RUN.checkpoints}/")
    if not inside:
        return download_model(url)
    path = _RUN.checkpoints / step
    return download(run_url).fetch([str(_RUN.proof), *(str(path / name) for name in names)]) / path


@contextmanager
def export_folder(url: str) -> Iterator[Path]:
    """A local copy of the export at a URL, if it has one. What is written there is uploaded."""
    store = Store(url)
    stored = store.versions()
    if stored and _WEIGHTS not in stored:
        raise UserError(f"{url} holds other files than a drafter's, so it is left alone.")
    store.require_write_access()
    copy = LocalCopy(store, download_folder(url, "exports"), stays_local)
    with copy.locked():
        copy.drop_outdated(stored)
        copy.download(stored, stored)
        try:
            yield copy.root
        except UserError as error:
            raise UserError(str(error).replace(str(copy.root), url)) from None
        versions = copy.versions()
        before = {name: synced.local for name, synced in copy.synced.items()}
        changed = [name for name in versions if versions[name] != before.get(name)]
        # The backups of what is replaced go first.
        for name in sorted(changed, key=lambda name: (name in before, upload_order(name))):
            copy.upload(name, copy.root, versions[name])
        for name in before.keys() - versions.keys():
            copy.remove_from_store(name)
