"""The seconds of the work around training and decoding: loading, compiling, preparing, exporting.

benchmarks/README.md says which measurement gave each constant.
"""

from ds_dflash.config.schema import RunConfig
from ds_dflash.drafter.model import count_parameters
from ds_dflash.drafter.shape import DrafterShape
from ds_dflash.planning.memory import DecodingMemory
from ds_dflash.planning.throughput import Split

LAUNCH_S = 35.0
USEFUL_CORES = 12
"""More do not prepare data faster."""

_COMPILE_ENGINE_S = 19
_COMPILE_DRAFTING_S = 25
"""What a drafter adds to that, for its own layers and the rounds of each draft length."""
_FIRST_WARMUP_TURNS_S = 5.5 + 18.5
"""The warm-up turns of the first target rank and the first drafter rank.

They fill the compile cache for the later turns.
"""
_CACHED_TARGET_TURN_S = 1.4
_CACHED_DRAFTER_TURN_S = 3.7
_DISK_BYTES_PER_S = 1.33e9
_PREPARED_TOKENS_PER_CORE_S = 225_000
_CHECKPOINT_BYTES_PER_PARAMETER = 12


def load_seconds(memory: DecodingMemory) -> float:
    """To read the whole target from disk."""
    return memory.loaded_weights / _DISK_BYTES_PER_S


def _compiles_engine(config: RunConfig, on_gpu: bool) -> bool:
    return on_gpu and config.compile.backend == "inductor"


def engine_start_seconds(
    config: RunConfig, memory: DecodingMemory, on_gpu: bool = True, drafts: bool = False
) -> float:
    """To load the target into the decoding engine, and to compile that."""
    seconds = load_seconds(memory)
    if _compiles_engine(config, on_gpu):
        seconds += _COMPILE_ENGINE_S
        if drafts:
            seconds += _COMPILE_DRAFTING_S
    return seconds


def warmup_seconds(config: RunConfig, split: Split, is_cached: bool = False) -> float:
    """To compile training. With ``is_cached``, an earlier training has filled the compile cache."""
    if config.compile.backend != "inductor":
        return 0.0
    seconds = _FIRST_WARMUP_TURNS_S
    if is_cached:
        seconds = _CACHED_TARGET_TURN_S + _CACHED_DRAFTER_TURN_S
    later_targets = (split.targets or split.drafters) - 1
    later_drafters = split.drafters - 1
    if config.warmup.order == "ranks":
        seconds += later_targets * _CACHED_TARGET_TURN_S + later_drafters * _CACHED_DRAFTER_TURN_S
    elif later_targets or later_drafters:
        seconds += _CACHED_DRAFTER_TURN_S
    return seconds


def preparing_seconds(tokens: float, cores: int = USEFUL_CORES) -> float:
    return tokens / (_PREPARED_TOKENS_PER_CORE_S * cores)


def export_seconds(shape: DrafterShape) -> float:
    # The last checkpoint is written, and then it and the best one are read.
    return 3 * _CHECKPOINT_BYTES_PER_PARAMETER * count_parameters(shape) / _DISK_BYTES_PER_S


def first_drafter_seconds(
    config: RunConfig,
    memory: DecodingMemory,
    shape: DrafterShape,
    split: Split,
    on_gpu: bool = True,
) -> float:
    """What a first drafter adds to a job, however little it is trained on."""
    return (
        2 * load_seconds(memory)
        # The job has to compile training once anyway. The second time reads the cache.
        + warmup_seconds(config, split, is_cached=True)
        + export_seconds(shape)
        # The second engine finds the target's layers compiled.
        + (_COMPILE_DRAFTING_S if _compiles_engine(config, on_gpu) else 0)
    )
