"""What the run's ``proof.json`` says of a checkpoint, for its card."""

import json
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from ds_dflash import migrations
from ds_dflash.terminal import plural
from ds_dflash.training.checkpoints.storage import Manifest

PROOF = "proof.json"


def card_figures(report: Mapping[str, Any]) -> dict[str, float | int | str]:
    """Of one of its reports."""
    way = report["settings"]
    sampling = f"temperature {way['temperature']:g}" if way["temperature"] else "greedy"
    prompts = plural(report["prompts"], "held-out prompt")
    return {
        f"Accepted length in decoding {prompts}, {sampling}": report["accepted_length"],
        "Speed-up there for one sequence, in ds-dflash's own engine": report["speedup"],
        "Measured on": f"{way['device']}, {way['precision']}",
    }


def proven_figures(output_dir: Path, manifest: Manifest) -> dict[str, float | int | str]:
    """None, unless the record is sound, and is of this run and step."""
    try:
        record = migrations.upgrade_proof(json.loads((output_dir / PROOF).read_bytes()))
        is_ours = record["measured"]["run"] == manifest.run_id
        return card_figures(record["steps"][str(manifest.step)]) if is_ours else {}
    except (FileNotFoundError, ValueError, KeyError, TypeError):
        return {}
