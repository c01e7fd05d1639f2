"""Work that each rank would repeat, done once by the process that ranks are forked from."""

import gc
from importlib import import_module
from pathlib import Path
from tempfile import TemporaryDirectory

gc.disable()
for module in (
    "ds_dflash.train",
    "ds_dflash.run.launched",
    "ds_dflash.run.phases",
    "deepspeed.module_inject.auto_ep_layer",
    "deepspeed.runtime.zero.muon.muon_optimizer",
    "torch._inductor.compile_fx",
    "alembic.command",
    "alembic.config",
    "sqlalchemy.dialects.sqlite",
    "mlflow.store.tracking.sqlalchemy_store",
    "mlflow.store.tracking.sqlalchemy_workspace_store",
    "transformers.models.qwen3.modeling_qwen3",
    "tests.jobs",
):
    import_module(module)


def load_a_target():
    """The first load fills transformers' tables, and compiles its patterns."""
    from ds_dflash.config.models import TargetConfig
    from ds_dflash.target.model import Target
    from tests import tiny

    with TemporaryDirectory() as folder:
        target = Target(TargetConfig(model=str(tiny.save_target(Path(folder)))))
        target.check_weights()
        target.check_vocabulary()


import_module("tests.meta_tensors").skip_random_draws()
load_a_target()
import_module("sqlalchemy.orm").configure_mappers()
# The first reading runs a compiler and times the CPU.
_ = import_module("deepspeed.ops").__compatible_ops__
import_module("tests.short_timings").shorten()
# A collection in a rank would copy each page that it visits.
gc.freeze()
gc.enable()
