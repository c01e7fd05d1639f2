"""Following symbolic links, other than those of which the Hub's cache is made.

There, ``REPOSITORY/snapshots/REVISION/NAME`` is a link into ``REPOSITORY/blobs``, which may lead on
into ``blobs`` beside the repositories.
"""

import os
from pathlib import Path


def real_place(path: Path) -> Path:
    """Resolve a path's links. A file of a snapshot counts as being where its name is."""
    real = Path(os.path.realpath(path))
    if "blobs" not in real.parts:
        return real
    named = Path(os.path.realpath(path.parent)) / path.name
    for folder in named.parents[1:]:
        repository = folder.parent
        if folder.name == "snapshots" and repository.name.startswith(("datasets--", "models--")):
            blobs = (repository / "blobs", repository.parent / "blobs")
            return named if any(map(real.is_relative_to, blobs)) else real
    return real
