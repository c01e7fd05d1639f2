"""Train a DFlash drafter. Start it with: deepspeed --module ds_dflash.train --config RUN.yaml"""

import argparse
import signal
import sys
import time
from collections.abc import Sequence
from typing import NoReturn

from ds_dflash.config.arguments import add_config_arguments, refuse_secrets
from ds_dflash.config.load import load_config
from ds_dflash.distributed.launch import (
    Launch,
    claim_gpu,
    record_outcome,
    refuse_other_launchers,
    undo_torchrun_defaults,
)
from ds_dflash.distributed.stop_requests import deepspeed_leads_container, exit_on_sigterm
from ds_dflash.errors import UserError
from ds_dflash.garbage import avoid_full_collections
from ds_dflash.redaction import without_values
from ds_dflash.terminal import Terminal, plural, write_error


class _Parser(argparse.ArgumentParser):
    def error(self, message: str) -> NoReturn:
        raise UserError(
            f"{message}. Usage: deepspeed launch/train.py --config RUN.yaml [section.key=value ...]"
        )


def main(argv: Sequence[str] | None = None) -> NoReturn:
    # Until the watchdog starts there is nothing to save, and no use in a traceback from each rank.
    signal.signal(signal.SIGINT, signal.SIG_DFL)
    exit_on_sigterm()
    avoid_full_collections()
    launch = Launch.from_environment()
    started = time.monotonic()
    parser = _Parser(description=__doc__)
    add_config_arguments(parser)
    parser.add_argument("--local_rank", help=argparse.SUPPRESS)
    try:
        refuse_other_launchers()
        args, rest = parser.parse_known_intermixed_args(argv)
        if rest:
            parser.error(f"unrecognized arguments: {without_values(rest)}")
        config = load_config(args.config, args.overrides)
        config.data.require()
        refuse_secrets(args.overrides)
    except UserError as error:
        _report(error, launch)
        if not launch.single_host:
            from ds_dflash.distributed.rendezvous import abandon

            # Tell the other hosts not to wait for this one.
            abandon(launch, str(error))
        sys.exit(2)
    claim_gpu(launch, config.topology.share_gpu)
    undo_torchrun_defaults(launch)
    if launch.local_rank == 0:
        if deepspeed_leads_container():
            Terminal().warn(
                "deepspeed does not pass this container's SIGTERM on, so a pre-emption will save "
                "nothing. Make `ds-dflash train` the container's command."
            )
        elsewhere = "; the first host shows the progress" if launch.rank else ""
        print(
            f"start-up  importing torch on {plural(launch.local_ranks, 'rank')}{elsewhere}",
            flush=True,
        )
    # A mistake in the config has been reported by now, without the wait for torch.
    from ds_dflash.run.launched import run_rank

    try:
        run_rank(config, launch, started)
    except UserError as error:
        _report(error, launch)
        sys.exit(2)


def _report(error: UserError, launch: Launch) -> None:
    """Print an error that all ranks of a host meet, and record it for ``fit``.

    The launcher kills all ranks as soon as one exits. So all but the host's first rank sleep until
    they are killed, and the error is printed once. srun kills none unless asked to.
    """
    if launch.local_rank > 0 and launch.launcher != "srun":
        time.sleep(60)
    # "mistake" makes ``fit`` raise the message as a UserError.
    record_outcome({"state": "failed", "message": str(error), "mistake": True})
    write_error(sys.stderr, error)


if __name__ == "__main__":
    main()
