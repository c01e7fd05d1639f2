"""The kinds of drafter, one in each file. docs/variants.md says how to add one."""

from pkgutil import resolve_name

from ds_dflash.config.models import VARIANTS
from ds_dflash.drafter.variants.dflash import DFlash


def variant_class(name: str) -> type[DFlash]:
    """Import the class that is registered under ``name``."""
    return resolve_name(VARIANTS[name])
