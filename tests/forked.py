"""Work that each rank would repeat, done once by the process that ranks are forked from."""

import gc
from importlib import import_module

gc.disable()
for module in (
    "ds_dflash.train",
    "ds_dflash.run.launched",
    "ds_dflash.run.phases",
    "deepspeed.module_inject.auto_ep_layer",
    "deepspeed.runtime.zero.muon.muon_optimizer",
    "torch._inductor.compile_fx",
    "alembic.command",
    "sqlalchemy.dialects.sqlite",
    "mlflow.store.tracking.sqlalchemy_store",
    "transformers.models.qwen3.modeling_qwen3",
    "tests.jobs",
):
    import_module(module)

# The first reading runs a compiler and times the CPU.
_ = import_module("deepspeed.ops").__compatible_ops__
import_module("transformers.conversion_mapping").get_checkpoint_conversion_mapping("qwen3")
# A collection in a rank would copy each page that it visits.
gc.freeze()
gc.enable()
