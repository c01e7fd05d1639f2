"""The ``generate`` section of the run config."""

from ds_dflash.config.section import Section


class GenerateConfig(Section):
    """How `ds-dflash generate` has the target write responses."""
