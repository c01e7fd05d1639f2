"""The sampling with which the target is served.

As in vLLM and SGLang, each value is the request's, or else that of the model's
``generation_config.json``, whose ``do_sample: false`` changes nothing. Where neither says anything
about sampling, those servers sample at a temperature of 1, and we decode greedily.
"""

from collections import Counter
from collections.abc import Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass
from typing import Any

from ds_dflash.config.data import Source
from ds_dflash.config.generation import SAMPLING_KEYS, GenerateConfig
from ds_dflash.config.schema import RunConfig
from ds_dflash.data.conversations.sampling import checked_value
from ds_dflash.data.conversations.sampling_counts import SamplingCounts, count_samplings
from ds_dflash.decoding.sampling import GREEDY, Sampling
from ds_dflash.errors import UserError
from ds_dflash.target.location import GENERATION_CONFIG, target_error
from ds_dflash.target.model import Target
from ds_dflash.terminal import plural

_UNSUPPORTED = {"repetition_penalty": 1, "presence_penalty": 0, "frequency_penalty": 0, "min_p": 0}
"""The settings that our decoder lacks, each with the value that turns it off."""
_SHARES_SHOWN = 3
_FILE = f"the target's {GENERATION_CONFIG}"
_NOTHING_STATED = (
    f"since neither the requests nor {GENERATION_CONFIG} give a temperature. A server samples at "
    "1 unless its requests say otherwise: set generate.temperature as you will serve"
)


@dataclass(frozen=True)
class ServedSampling:
    """The one sampling of a run or of ``generate``, with what the user should be told of it."""

    sampling: Sampling
    origin: str
    """Where it comes from, in words that follow it after a comma."""
    notes: tuple[str, ...] = ()
    """Warnings on what was stated and is not applied."""

    def describe(self) -> str:
        return f"{self.sampling.describe()}, {self.origin}"


def request_sampling(stated: Mapping[str, Any], target: Target) -> Sampling:
    """Return the sampling of a request that states these values, as in ``Conversation.sampling``.

    A value of None is not stated, and a ``top_k`` of 0 or -1 means all tokens.
    """
    values = {name: stated[name] for name in SAMPLING_KEYS if stated.get(name) is not None}
    for name in SAMPLING_KEYS:
        is_needed = name not in values and values.get("temperature") != 0
        if is_needed and name in target.generation_settings:
            values[name] = _file_value(name, target)
    if not values and target.generation_settings.get("do_sample") is not True:
        return GREEDY
    return _sampling(values)


def served_sampling(
    config: RunConfig,
    target: Target,
    stored: Mapping[str, Any] | None = None,
    prompts: str | None = None,
) -> ServedSampling:
    """Choose the sampling for a run's data, or for ``prompts`` alone if they are given.

    It is the commonest among the requests, with the config's keys in place of their own values.
    ``stored`` are the settings of a checkpoint or of a journal. Work that is under way keeps their
    sampling, unless the config's keys contradict it.
    """
    given = config.generate.given_sampling
    begun = stored_sampling(stored) if stored else None
    if begun is None or _sampling(_values(begun) | given) != begun:
        return _choose(config, target, prompts)
    with suppress(UserError):
        chosen = _choose(config, target, prompts)
        if chosen.sampling == begun:
            return chosen
    return ServedSampling(begun, "as when this work began")


def as_request(sampling: Sampling) -> dict[str, float]:
    """The fields with which a request gets this sampling, whatever the server's defaults are."""
    fields = {"temperature": sampling.temperature, "top_p": sampling.top_p}
    if sampling.temperature:
        fields["top_k"] = sampling.top_k or -1  # To vLLM and SGLang, -1 means all tokens.
    return fields


def sampling_settings(sampling: Sampling) -> dict[str, Any]:
    """The settings that checkpoints and journals store. There, a ``top_k`` of None means all."""
    return {f"generate.{name}": value for name, value in _values(sampling).items()}


def stored_sampling(settings: Mapping[str, Any]) -> Sampling:
    """Read the sampling in the settings of a checkpoint, a journal or a run's ``config.yaml``."""
    values = {name: settings.get(f"generate.{name}") for name in SAMPLING_KEYS}
    return _sampling(values) if values["temperature"] else GREEDY


def unsupported_settings(stated: Mapping[str, Any], target: Target) -> list[str]:
    """List what a server would apply to such a request and our decoder cannot, as "name value"."""
    values = {**target.generation_settings, **stated}
    names = [name for name, off in _UNSUPPORTED.items() if values.get(name, off) != off]
    if "min_p" in names and request_sampling(stated, target) == GREEDY:
        names.remove("min_p")
    return [f"{name} {values[name]!r:.20}" for name in names]


def _choose(config: RunConfig, target: Target, prompts: str | None) -> ServedSampling:
    given = config.generate.given_sampling
    counts = count_samplings(_sources(config, prompts), config.data)
    samplings = Counter[Sampling]()
    unsupported: dict[str, None] = {}
    # Without logs, there is one request that states nothing.
    for items, count in counts.requests.items() or [((), 1)]:
        stated = dict(items) | given
        samplings[request_sampling(stated, target)] += count
        unsupported |= dict.fromkeys(unsupported_settings(stated, target))
    # Of two that are as common, this gives the one that was read first.
    sampling = samplings.most_common(1)[0][0]
    origin = _origin(samplings, counts, given, target)
    return ServedSampling(
        sampling, origin, _notes(sampling, counts, config.generate, list(unsupported))
    )


def _sources(config: RunConfig, prompts: str | None) -> list[Source]:
    if prompts:
        return [Source(path=prompts)]
    data = config.data
    return [*data.sources, *(Source(path=path) for path in (data.prompts, data.eval) if path)]


def _origin(
    samplings: Counter[Sampling], counts: SamplingCounts, given: Mapping[str, Any], target: Target
) -> str:
    """Name all that has contributed a value to the commonest of the ``samplings``."""
    sampling = samplings.most_common(1)[0][0]
    # The values after the temperature do not matter in greedy decoding.
    missing = {"temperature"} if sampling == GREEDY else set(SAMPLING_KEYS)
    origins = [f"generate.{name}" for name in given if name in missing]
    missing -= given.keys()
    requests = (dict(items) for items, _ in counts.requests.most_common())
    typical = next(
        (each for each in requests if request_sampling({**each, **given}, target) == sampling), {}
    )
    if missing & typical.keys():
        origins.append("the requests")
    missing -= typical.keys()
    if missing & target.generation_settings.keys() or (not origins and sampling != GREEDY):
        origins.append(_FILE)
    shares = f" ({_shares(samplings)})" if len(samplings) > 1 else ""
    if origins:
        return f"from {' and '.join(origins)}{shares}"
    return _NOTHING_STATED + shares


def _shares(samplings: Counter[Sampling]) -> str:
    total = samplings.total()
    shares = [
        f"{100 * count / total:.3g}% {sampling.describe()}"
        for sampling, count in samplings.most_common(_SHARES_SHOWN)
    ]
    if len(samplings) > _SHARES_SHOWN:
        shares.append(f"{len(samplings) - _SHARES_SHOWN:,} more")
    return f"the commonest in {total:,} requests: {'; '.join(shares)}"


def _notes(
    sampling: Sampling, counts: SamplingCounts, settings: GenerateConfig, unsupported: Sequence[str]
) -> tuple[str, ...]:
    given = settings.given_sampling
    notes = []
    if sampling == GREEDY and (given.get("top_k", 0) > 0 or given.get("top_p", 1) < 1):
        notes.append("generate.top_p and generate.top_k have no effect while the temperature is 0.")
    replaced = [name for name in SAMPLING_KEYS if settings.extra_body.get(name) is not None]
    if settings.endpoint and replaced:
        notes.append(
            f"{replaced[0]} in generate.extra_body changes only the responses, and not what is "
            f"recorded or measured. Set generate.{replaced[0]} instead."
        )
    if unsupported:
        notes.append(
            f"The requests or {_FILE} set {', '.join(unsupported[:5])}, which ds_dflash does not "
            "apply. A server that does will write other text, and may accept fewer draft tokens."
        )
    if counts.faults:
        notes.append(
            f"The sampling of {plural(len(counts.faults), 'record')} is not valid, and was not "
            f"counted. The first is {counts.faults[0]}."
        )
    return tuple(notes)


def _file_value(name: str, target: Target) -> float:
    try:
        return checked_value(name, target.generation_settings[name])
    except ValueError as error:
        raise target_error(
            f"{name} in {GENERATION_CONFIG} of '{target.config.model}' {error}. "
            f"Correct it, or give {name} yourself."
        ) from None


def _sampling(values: Mapping[str, Any]) -> Sampling:
    """Fill in a server's own defaults."""
    temperature = values.get("temperature", 1.0)
    if temperature == 0:
        return GREEDY
    top_k = values.get("top_k") or 0
    return Sampling(temperature, values.get("top_p") or 1.0, top_k if top_k > 0 else None)


def _values(sampling: Sampling) -> dict[str, Any]:
    return {name: getattr(sampling, name) for name in SAMPLING_KEYS}
