"""Turn a checkpoint into a drafter that engines can serve."""

import argparse
from pathlib import Path

from ds_dflash.errors import UserError


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("checkpoint", type=Path, metavar="CHECKPOINT", help="a folder OUTPUT_DIR/checkpoints/step-N")
    parser.add_argument("--out", type=Path, required=True, metavar="DIR", help="where the drafter goes")


def run(args: argparse.Namespace) -> None:
    from ds_dflash.drafter.export.card import engine_warnings, serve_command
    from ds_dflash.training.checkpoints.storage import MANIFEST, verify
    from ds_dflash.training.checkpoints.to_drafter import export

    folder = args.checkpoint
    if not (folder / MANIFEST).exists() and not any(folder.glob("drafter-*.safetensors")):
        found = [str(path) for pattern in ("step-*", "checkpoints/step-*") for path in sorted(folder.glob(pattern))]
        hint = f"Name one of {', '.join(found)}." if found else "Name a folder OUTPUT_DIR/checkpoints/step-N."
        raise UserError(f"{folder} is not a checkpoint. {hint}")
    verify(folder)
    manifest = export(folder, args.out)
    for warning in engine_warnings(manifest.shape):
        print(f"warning: {warning}")
    print(f"The drafter of step {manifest.step} is in {args.out}. Its README.md has each engine's command; for vLLM:")
    print(f"  {serve_command(manifest.shape, manifest.settings['target.model'], args.out)}")
