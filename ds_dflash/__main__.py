"""The start of the ``ds-dflash`` command, and of ``python -m ds_dflash``."""

import os
import signal
import sys


def main() -> int:
    # A container's first process gets only the signals that it handles, and imports take a while.
    if os.getpid() == 1:
        signal.signal(signal.SIGTERM, lambda number, _: os._exit(128 + number))
    from ds_dflash import cli

    return cli.main()


if __name__ == "__main__":
    sys.exit(main())
