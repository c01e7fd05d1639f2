"""Train DFlash drafters for speculative decoding."""

import sys

from ds_dflash.old_paths import OldPaths

sys.meta_path.insert(0, OldPaths())
