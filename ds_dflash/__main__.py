"""``python -m ds_dflash`` is the ``ds-dflash`` command."""

import sys

from ds_dflash.cli import main

if __name__ == "__main__":
    sys.exit(main())
