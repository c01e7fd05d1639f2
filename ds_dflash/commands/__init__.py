"""One module for each ``ds-dflash`` command."""
