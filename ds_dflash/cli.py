"""The ``ds-dflash`` command."""

import argparse
import errno
import importlib
import os
import sys
from collections.abc import Sequence
from typing import NoReturn

import ds_dflash
from ds_dflash.completion import add_completion
from ds_dflash.config.arguments import refuse_secrets
from ds_dflash.errors import UserError
from ds_dflash.redaction import redact, without_values
from ds_dflash.terminal import printable_lines, write_error

# Each is a module of ds_dflash.commands with add_arguments(parser) and run(args). They import torch only in run.
COMMANDS = ("init", "check", "prepare", "generate", "plan", "eval", "export", "push", "sync")
_TRAINING = "To train, use the launcher: deepspeed --module ds_dflash.train --config RUN.yaml"


class _Parser(argparse.ArgumentParser):
    def error(self, message: str) -> NoReturn:
        """It quotes the user's words."""
        super().error(printable_lines(redact(message)))


def main(argv: Sequence[str] | None = None) -> int:
    """Run one command and return the exit status."""
    argv = sys.argv[1:] if argv is None else argv
    parser = _Parser(
        prog="ds-dflash", description="Tools around training a DFlash drafter.", epilog=_TRAINING
    )
    parser.add_argument("--version", action="version", version=f"ds-dflash {ds_dflash.__version__}")
    parser.add_argument("--local_rank", help=argparse.SUPPRESS)
    commands = parser.add_subparsers(required=True, metavar="COMMAND")
    for name in COMMANDS:
        module = importlib.import_module(f"ds_dflash.commands.{name}")
        command = commands.add_parser(name, help=module.__doc__, description=module.__doc__)
        module.add_arguments(command)
        command.set_defaults(run=module.run)
    add_completion(parser, commands.choices.values())
    if argv and argv[0] == "train":
        parser.error(_TRAINING)
    args, rest = parser.parse_known_args(argv)
    # argparse takes only the first run of positional arguments, but overrides may stand on both sides of a flag.
    if rest and (not hasattr(args, "overrides") or any(word.startswith("-") for word in rest)):
        remedy = (
            "; write a setting as section.key=value, without dashes"
            if hasattr(args, "overrides")
            else ""
        )
        parser.error(f"unrecognized arguments: {without_values(rest)}{remedy}")
    if rest:
        args.overrides += rest
    try:
        if "LOCAL_RANK" in os.environ:
            refuse_secrets(getattr(args, "overrides", ()))
        args.run(args)
    except UserError as error:
        write_error(sys.stderr, error)
        return 2
    except OSError as error:
        if error.errno not in (errno.ENOSPC, errno.EDQUOT):
            raise
        write_error(sys.stderr, f"The disk is full: {error}. Make room, then run the same command.")
        return 2
    except KeyboardInterrupt:
        return 130
    return 0


if __name__ == "__main__":
    sys.exit(main())
