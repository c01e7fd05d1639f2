"""Every older stored format, turned into today's as it is read.

There is a section for each kind of stored file. The functions take and return plain values, and
leave what is already in today's form as it is. Version 0.1.0 is commit 53fb72a, and 0.2.0 is commit
878186c.

*The user's text* is private text in the config, such as a system prompt; see redaction.py.
"""

import json
import re
import shlex
from collections.abc import Callable, Collection, Hashable, Mapping, Sequence
from pathlib import Path
from typing import Any, NamedTuple

import xxhash

from ds_dflash.redaction import comparable, shown_config, shown_setting, texts_in, without_text

# A run's settings, by dotted key, as checkpoints and metrics.jsonl hold them

_GREEDY = {"generate.temperature": 0.0, "generate.top_p": 1.0, "generate.top_k": None}
_OLD_LIMITS = {"generate.max_new_tokens": 2048, "generate.stop_loops": False}


def upgrade_settings(stored: Mapping[str, Any], defaults: Mapping[str, Any]) -> dict[str, Any]:
    """Return the settings with every key of today's schema, whose ``defaults`` are given.

    A key that did not exist yet gets the value that such a run had. Versions 0.1.0 and 0.2.0
    stored the user's text as it was given, where later ones store its hash.
    """
    settings = _implied_settings(defaults) | without_text(dict(stored))
    if "data.context_tokens" not in stored:
        # Conversations were cut at the end of a row, even beyond the target's limit.
        settings["data.context_tokens"] = settings["data.row_tokens"]
    return settings


def _implied_settings(defaults: Mapping[str, Any]) -> dict[str, Any]:
    """Return the value that a run had for each key that it did not store."""
    # Until 0.3.0, a drafter had no window by default.
    defaults = {**defaults, "drafter.sliding_window": None}
    # 0.1.0 had only the paper's recipe, and decoded greedily by default.
    return {**defaults, "recipe": "paper", **_GREEDY, **_OLD_LIMITS}


# A target's fingerprint, as checkpoints and journals hold it

_SAMPLES = 256
_SAMPLE_BYTES = 4096


def sampled_target_hash(
    folder: Path, listed_shards: Sequence[str], adapter_files: Sequence[Path], random_weights: bool
) -> str:
    """Hash evenly spaced samples of the config and the weights of the target in ``folder``.

    This was the whole fingerprint in versions 0.1.0 and 0.2.0, so it must not change. Today's
    fingerprint begins with it. ``listed_shards`` are the weight files that the model's index names.
    """
    paths = [folder / "config.json"]
    if not random_weights:
        shards = sorted(folder.glob("model*.safetensors"))
        paths += shards or [folder / name for name in listed_shards]
        paths += adapter_files
    digest = xxhash.xxh3_64()
    for path in filter(Path.is_file, paths):
        size = path.stat().st_size
        with path.open("rb") as file:
            for offset in range(0, size, max(size // _SAMPLES, _SAMPLE_BYTES)):
                file.seek(offset)
                digest.update(file.read(_SAMPLE_BYTES))
    return digest.hexdigest()


def is_same_target(stored: str | None, current: str | None) -> bool:
    """Compare a target's stored fingerprint with the one that it has now.

    Versions 0.1.0 and 0.2.0 stored only the sampled hash, which is the part before the hyphen. The
    rest cannot be made up afterwards, so for such a fingerprint only that part is compared.
    """
    return stored == current or (current is not None and stored == current.partition("-")[0])


# Checkpoints


def upgrade_manifest(
    stored: Mapping[str, Any], defaults: Mapping[str, Any], may_change: Callable[[str], bool]
) -> dict[str, Any]:
    """Return a checkpoint's description, its *manifest*, with today's settings and its run's ID.

    Version 0.1.0 stored no ID. ``may_change`` says whether a key may change when a run resumes.
    """
    settings = upgrade_settings(stored["settings"], defaults)
    run_id = stored.get("run") or _run_id_from_settings(settings, defaults, may_change)
    return {**stored, "settings": settings, "run": run_id}


def _run_id_from_settings(
    settings: Mapping[str, Any], defaults: Mapping[str, Any], may_change: Callable[[str], bool]
) -> str:
    """Hash the settings that are the same in all of a run's checkpoints, however it was resumed.

    Exports and later checkpoints hold these IDs, so the result must not change. Values that a run
    has without storing them are left out, so that a new key changes nothing.
    """
    # init_from is a path and so may change, but it is all that tells two warm starts apart.
    keys = {key for key in settings if not may_change(key) or key == "drafter.init_from"}
    if settings["train.lr_schedule"] == "flat":
        keys.discard("steps")
    implied = _implied_settings(defaults)
    fixed = {key: settings[key] for key in keys if settings[key] != implied.get(key)}
    return xxhash.xxh3_128_hexdigest(json.dumps(fixed, sort_keys=True).encode())


# The run folder

_START_OF_OLD_RUN_FILE = {
    "metrics.jsonl": rb'\{"(settings": \{"output_dir"|step": \d+, "time_ms"|status": "[A-Z]+"\})',
    "lock": rb"([0-9a-f]{32}|sync)\Z",
}


def is_earlier_run_file(name: str, start: bytes) -> bool:
    """Say by its first bytes whether version 0.1.0 wrote a file in ``output_dir``.

    Its metrics had no ``launch`` record first, and its lock file named its holder.
    """
    return name in _START_OF_OLD_RUN_FILE and bool(re.match(_START_OF_OLD_RUN_FILE[name], start))


# proof.json


def upgrade_proof(stored: Mapping[str, Any]) -> dict[str, Any]:
    """Return the content of proof.json, without its results if version 0.2.0 measured them.

    ``measured`` holds the proof's settings, and ``steps`` its results by training step. Version
    0.2.0 named no batch sizes among the settings, and its prompts were no fair sample, so its
    results should not be quoted. Later ones may have no figures by depth, and cut no timed context.
    """
    if "batch_sizes" not in stored["measured"]:
        return {**stored, "steps": {}}
    steps = {}
    for step, report in dict(stored["steps"]).items():
        serving = [{"context_limit": None, **figures} for figures in report["serving"]]
        steps[step] = {"by_depth": [], **report, "serving": serving}
    return {**stored, "steps": steps}


# Exports


def upgrade_export_metadata(stored: Mapping[str, str], run_id: str | None) -> dict[str, Any]:
    """Return the metadata of an export's weights, as the run ``run_id`` should read it.

    Version 0.1.0 did not name the run that wrote an export, so any run may take it for its own.
    """
    return {"ds_dflash_run": run_id, **stored}


# Each place in which a model card of 0.1.0 had an absolute path.
_LOCAL_PATH_IN_CARD = re.compile(
    r"(drafter for|Started from \||adapter of|--target|--drafter|-model-path|-model-dir"
    r"""|vllm serve|"model":|gguf\.py|name, folder =(.*,)?) ['"`]*/"""
)


class OldCard(NamedTuple):
    """What a model card of 0.1.0 says, from which today's card can be written."""

    target: str
    revision: str | None
    figures: dict[str, str]
    """The rows of the card's table: each value by its label."""
    family: str | None
    """The target's ``model_type`` in transformers."""
    adapter_base: str | None
    """The base model's name, if the target is a LoRA adapter."""


def line_with_local_path(card: str) -> int | None:
    """Return the number of the first line that names a local folder, as cards of 0.1.0 did."""
    found = _LOCAL_PATH_IN_CARD.search(card)
    return card.count("\n", 0, found.start()) + 1 if found else None


def parse_old_card(card: str) -> OldCard:
    """Read a model card of 0.1.0, which must not have been edited."""
    command = r"^ds-dflash eval (.*?) --prompts FILE$"
    arguments = re.findall(command, card, re.MULTILINE | re.DOTALL)[0]
    _, target, next_flag, *_ = shlex.split(arguments)
    _heading, *figures = re.findall(r"^\| (.+?) \| `?(.+?)`? \|$", card, re.MULTILINE) or [()]
    family = re.search(r"\(for a (\w+) target; ", card)
    adapter_base = re.search(r"is a LoRA adapter of `(.+)`\. ", card)
    return OldCard(
        target=target,
        revision=None if next_flag == "--drafter" else next_flag.removeprefix("--revision="),
        figures=dict(figures),
        family=family[1] if family else None,
        adapter_base=adapter_base[1] if adapter_base else None,
    )


# metrics.jsonl and mlflow.json


def upgrade_metrics_record(stored: Mapping[str, Any]) -> dict[str, Any]:
    """Return a line of metrics.jsonl without secrets and without the user's text.

    Version 0.1.0 left secrets in the logged settings and config, and 0.2.0 left the user's text.
    """
    if "settings" not in stored or "config" not in stored:
        return dict(stored)
    settings = shown_setting("", stored["settings"])
    return {**stored, "settings": settings, "config": shown_config(stored["config"])}


def begins_launch(record: Mapping[str, Any]) -> bool:
    """Say whether a launch may begin with this record of metrics.jsonl.

    Version 0.1.0 wrote no ``launch`` record, so its launches begin with their settings.
    """
    return "launch" in record or "settings" in record


def upgrade_mlflow_state(stored: Mapping[str, Any]) -> dict[str, Any]:
    """Return mlflow.json with a queue of artifacts that holds none of the user's text.

    Version 0.2.0 queued the config with that text in it.
    """
    if "unsent" not in stored:
        return dict(stored)
    unsent = {
        name: {"text": shown_config(source["text"])} if "text" in source else source
        for name, source in stored["unsent"].items()
    }
    return {**stored, "unsent": unsent}


# The data cache. An *entry* is a folder of packed rows, named by its *key*: a hash of all that
# decides the rows. A *reader* is one version of the code that reads the user's files (see
# READER_VERSION in data/cache.py). data/rows/legacy.py builds an older release's rows again.


def stable_cache_key_fields(fields: Mapping[str, Any], thought_marker: str) -> dict[str, Any]:
    """Return the fields to hash into an entry's key, such that older entries keep their keys.

    A setting that was added later than the cache enters the key only if it is set.
    ``thought_marker`` is the text with which Gemma 4 closes its reasoning. Early entries for a
    template with that marker lack the reasoning, so only such templates get new keys. Raising the
    cache's format version instead would have cost all other stopped runs their entries.
    """
    settings = dict(fields["settings"])
    for name in ("system", "encoding", "synthetic_prompts"):
        if settings[name] is None:
            del settings[name]
    for name in ("image_folders", "fetch_images"):
        if not settings[name]:
            del settings[name]
    # Older entries were cut at the end of a row.
    if settings["context_tokens"] in (None, settings["row_tokens"]):
        del settings["context_tokens"]
    stable = {**fields, "settings": settings}
    if thought_marker in str(fields["template"]):
        stable["thoughts"] = True
    return stable


def older_cache_entry_names(key: str, reader_version: int) -> list[str]:
    """Return the names of the entries that may hold the rows of readers before this version.

    The first reader named its entries by the key alone.
    """
    numbered = [f"{key}-{version}" for version in range(2, reader_version)]
    return [key, *numbered, rebuilt_cache_entry_name(key)]


def rebuilt_cache_entry_name(key: str) -> str:
    """Return the name of the entry whose rows were built again as older releases built them."""
    return f"{key}-earlier"


def was_always_read(file_format: str) -> bool:
    """Whether every reader took a folder's files of this format. The first skipped Excel files."""
    return file_format != "xlsx"


def is_cache_checksum_valid(stored: str | None, current: str) -> bool:
    """Compare the checksum in an entry's ``meta.json`` with its content's. 0.1.0 stored none."""
    return not stored or stored == current


def upgrade_cache_metadata(stored: Mapping[str, Any]) -> dict[str, Any]:
    """Return an entry's ``meta.json`` with all of today's keys, where None means not known.

    ``Metadata`` in data/rows/build.py describes the keys.
    """
    unknown: dict[str, Any] = {"accounts": [], "repeated_tokens": None, "eval_uses": None}
    none: dict[str, Any] = {"train_chains": [], "eval_chains": [], "images": []}
    return {**unknown, **none, "image_processor": None, "image_files": [], **stored}


# The journals and responses of `generate`

_Messages = Sequence[Mapping[str, Any]]
_PREVIOUS_RESPONSE_ID = re.compile("previous_?response_?id", re.IGNORECASE)


def upgrade_journal_settings(stored: dict[str, Any], current: Mapping[str, Any]) -> dict[str, Any]:
    """Bring a journal's settings file to today's form.

    What an earlier release did not record is taken from the ``current`` settings. The key ``job``
    holds a hash that identifies the generation, and ``reading`` the version of the code that read
    its prompts. Some keys are phrases, not config keys.
    """
    upgraded = dict(stored)
    unrecorded = ["the target's config or EOS tokens"]
    if stored.get("reading", 0) < 3:
        # No image was shown to a target.
        unrecorded.append("the settings of the target's image processor")
    if "job" not in stored:
        # 0.1.0 recorded no job ID and no template, and extra_body as it was given.
        upgraded["job"] = xxhash.xxh64_hexdigest(json.dumps(stored, sort_keys=True).encode())
        upgraded["reading"] = 0
        unrecorded.append("the chat template")
        if "generate.extra_body" in stored:
            upgraded["generate.extra_body"] = comparable(stored["generate.extra_body"])
    # 0.2.0 did not record the version of its reader of prompts.
    upgraded.setdefault("reading", 1)
    # 0.1.0 and 0.2.0 recorded top_p and top_k even where they had no effect.
    if stored.get("generate.temperature") == 0:
        upgraded |= _GREEDY
    assumed = {key: current[key] for key in unrecorded if key in current}
    return assumed | upgrade_response_limits(upgraded)


def upgrade_response_limits(stored: Mapping[str, Any]) -> dict[str, Any]:
    """Return the settings of a journal or of a run's config.yaml with all of today's limits.

    Versions 0.1.0 and 0.2.0 stopped no loops, and their context was a row unless the user set one.
    """
    if not stored:
        return {}
    upgraded = _OLD_LIMITS | dict(stored)
    if "data.row_tokens" in stored:
        upgraded.setdefault("data.context_tokens", stored["data.row_tokens"])
    return upgraded


def journal_note_blames_server(note: str) -> bool:
    """Whether a server caused a record's problem, which earlier journals say only in words."""
    return ": the endpoint" in note


# Earlier releases read some records of the prompts differently. Their responses are therefore
# compared with a record as it is read now, allowing for what they made of it then.
# Below, ``then`` is what was stored with the response, ``now`` is today's reading of the record,
# and ``raw_record`` is the record as its file has it. ``verbatim`` holds the texts that a message
# can have without being joined from parts: the record's own strings, and ``data.system``.


def lost_its_tools(output: Mapping[str, Any], raw_record: Any) -> bool:
    """Whether an earlier release may have missed the record's tool definitions.

    That happened where they are not under ``tools``, as in Amazon Bedrock's ``toolConfig``.
    ``output`` is the answered conversation that the release stored.
    """
    return not output.get("tools") and "tools" not in raw_record


def lost_its_history(then: list[str], now: list[str], raw_record: Any) -> bool:
    """Whether the user turns ``then`` lack only the history that the record refers to by an ID.

    In OpenAI's Responses API, a request names the one that it continues by
    ``previous_response_id``.
    """
    if len(now) <= len(then) or then != now[-len(then) :]:
        return False
    return bool(_PREVIOUS_RESPONSE_ID.search(repr(raw_record)))


def same_user_text(then: str, now: str, verbatim: Collection[str | None]) -> bool:
    """Whether an earlier release may have read the message ``now`` as ``then``.

    Every release read a ``verbatim`` text alike, but parts of text were joined without a newline.
    """
    if then == now:
        return True
    return now not in verbatim and _without_newlines(then) == _without_newlines(now)


def same_text_beside_images(then: str, now: str) -> bool:
    """The same for a message whose images are in a column, which 0.1.0 and 0.2.0 ignored."""
    return _without_newlines(then).replace("<image>", "") == _without_newlines(now)


def same_system_messages(then: _Messages, now: _Messages, verbatim: Collection[str | None]) -> bool:
    """Whether an earlier release may have read the system messages of ``now`` as in ``then``."""
    old = [message["content"] for message in then if message["role"] == "system"]
    new = [message["content"] for message in now if message["role"] == "system"]
    if all(text in verbatim for text in new):
        same_start = (then[0]["role"] == "system") == (now[0]["role"] == "system")
        # System messages after the last answer are not stored.
        return same_start and old == new[: len(old)]
    # Earlier releases kept a message of OpenAI's "developer" role apart from the system prompt, or
    # left one of the two out.
    return all(_without_newlines(text) in _without_newlines("".join(new)) for text in old)


def may_be_read_from(message: str, raw_record: Any) -> bool:
    """Whether an earlier release may have made the message from a record that is refused today.

    Half of the words suffice, since words were joined where the record's parts meet, and escapes
    in its cells were decoded.
    """
    words = message.split()
    text = " ".join(texts_in(raw_record))
    return bool(text) and sum(word in text for word in words) >= len(words) // 2


def record_structure(value: Any, key: str = "") -> Hashable:
    """A record's keys, roles and types without its text: what decided if a release refused it."""
    if isinstance(value, dict):
        return frozenset((name, record_structure(item, name)) for name, item in value.items())
    if isinstance(value, list):
        return tuple(record_structure(item) for item in value)
    if key in ("role", "from", "type") and isinstance(value, str):
        return value
    return type(value).__name__


def _without_newlines(text: str) -> str:
    return text.replace("\n", "")
