"""``ds-dflash init``: a first config for a target and its data."""
