"""Train a DFlash drafter. Start it with the launcher: deepspeed --module ds_dflash.train --config RUN.yaml"""

import argparse
import sys
import time
from collections.abc import Sequence
from typing import NoReturn

from ds_dflash.config.arguments import add_config_arguments
from ds_dflash.config.load import load_config
from ds_dflash.errors import UserError
from ds_dflash.pipeline.launch import Launch, claim_gpu


class _Parser(argparse.ArgumentParser):
    def error(self, message: str) -> NoReturn:
        raise UserError(f"{message}. Usage: deepspeed launch/train.py --config RUN.yaml [section.key=value ...]")


def main(argv: Sequence[str] | None = None) -> NoReturn:
    """Run one rank of the job."""
    launch = Launch.from_environment()
    parser = _Parser(description=__doc__)
    add_config_arguments(parser)
    parser.add_argument("--local_rank", help=argparse.SUPPRESS)
    try:
        args = parser.parse_intermixed_args(argv)
        config = load_config(args.config, args.overrides)
        claim_gpu(launch, config.topology.share_gpu)
        # A mistake in the config has been reported by now, without the wait for torch.
        from ds_dflash.training.guard import run_rank

        run_rank(config, launch)
    except UserError as error:
        # Every rank has met the same error. The others stay until the first has spoken, or the launcher would kill it.
        if launch.local_rank > 0:
            time.sleep(30)
        print(f"error: {error}", file=sys.stderr)
        sys.exit(2)


if __name__ == "__main__":
    main()
