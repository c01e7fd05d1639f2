"""What the names in a run's folder mean for copying it: which files go, and in what order.

A job can be killed between any two uploads, and the store must then hold a run that resumes.
"""

import re
from pathlib import Path, PurePosixPath

from ds_dflash.run_folder import RunFolder

MANIFEST = "manifest.json"
_RUN = RunFolder(Path())
_EXPORTS = (_RUN.drafter.name, _RUN.best.name)
_UNFINISHED = re.compile(r"(.*[.-])?partial(-\d+)?|merged|lock|\.tmp\w{6}|\.nfs[0-9a-f]+")
_SHARD = re.compile(r"(.*/)?checkpoints/step-\d+/drafter-\d+\.safetensors")
_NEW_SHARD = re.compile(r"(.*/)?checkpoints/partial-\d+/drafter-\d+\.safetensors")
_STEP = re.compile(r"(?:.*/)?checkpoints/step-(\d+)/[^/]+")
_APPENDED = re.compile(r"[^/]+\.progress/\w+-[0-9a-f]{32}\.log|logs/rank-\d+\.log")
_FIRST = ("settings", "written", "gaps", "share.json")
"""The records without which the files beside them would be taken for the user's."""
_BACKUP = re.compile(r"earlier-\d+\.jsonl|.+\.edited-\d+")
_LAST = (MANIFEST, "config.json", _RUN.mlflow_state.name)
"""The files that vouch for those beside them."""


def stays_local(name: str) -> bool:
    """Whether a file or folder is unfinished, or of use only on this machine."""
    path = PurePosixPath(name)
    is_cache = path.parts[0] in (_RUN.compile_cache.name, "wandb")
    return is_cache or any(map(_UNFINISHED.fullmatch, path.parts))


def is_of_run(name: str) -> bool:
    """Whether a launch may read the file. The user may keep others under the same URL."""
    top = name.partition("/")[0]
    return not stays_local(name) and (top in _RUN.names() or top.endswith(".progress"))


def is_shard(name: str) -> bool:
    return bool(_SHARD.fullmatch(name))


def is_appended(name: str) -> bool:
    """Whether it is a log, to which one rank appends."""
    return bool(_APPENDED.fullmatch(name))


def is_read_by_all_ranks(name: str) -> bool:
    """Whether it holds prompts, responses, a first drafter or a checkpoint's manifest."""
    top = name.partition("/")[0].removeprefix(".").removesuffix(".progress")
    if top == _RUN.checkpoints.name:
        return name.endswith(f"/{MANIFEST}")
    texts = (_RUN.prompts, _RUN.responses, _RUN.synthetic_responses, _RUN.eval_responses)
    return not is_shard(name) and Path(top) in (*texts, _RUN.first_drafter)


def is_sent_to_lead(name: str) -> bool:
    """Whether it is a log, or a shard of a checkpoint that is being written."""
    return is_appended(name) or bool(_NEW_SHARD.fullmatch(name))


def is_log_of_prompts(name: str) -> bool:
    return is_appended(name) and name.startswith(f"{_RUN.prompts}.progress/")


def manifest_of(shard: str) -> str:
    return str(PurePosixPath(shard).with_name(MANIFEST))


def step_of_manifest(name: str) -> int:
    """The step of the main run's checkpoint whose manifest this is. For any other file, 0."""
    found = re.fullmatch(rf"checkpoints/step-(\d+)/{MANIFEST}", name)
    return int(found[1]) if found else 0


def holds_hash_of(name: str, other: str) -> bool:
    """Whether a file records the hash of another, which passes for the user's if it differs."""
    path = PurePosixPath(name)
    if path.parent.name in _EXPORTS and path.suffix == ".safetensors":
        return other != name and PurePosixPath(other).parent == path.parent
    return name == f"{other}.progress/written"


def upload_order(name: str) -> tuple[int, int, bool, bool, str]:
    """The sort key. Checkpoints need their responses; exports and the proof, their checkpoints."""
    path = PurePosixPath(name)
    step = _STEP.fullmatch(name)
    if path.name in _FIRST or _BACKUP.fullmatch(path.name):
        stage = 0
    elif step:
        stage = 2
    elif path.parent.name in _EXPORTS or name == _RUN.proof.name:
        stage = 3
    else:
        stage = 1
    newest_first = -int(step[1]) if step else 0
    return stage, newest_first, path.name in _LAST, path.suffix != ".safetensors", name


def removal_order(name: str) -> tuple[bool, bool, bool, str]:
    """The sort key. A checkpoint loses its manifest first, and so is never there in part."""
    path = PurePosixPath(name)
    return path.name not in _LAST, is_appended(name), path.suffix == ".safetensors", name
