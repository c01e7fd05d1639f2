"""Checking that the endpoint has a drafter, and that the baseline is the same without one."""

from collections.abc import Sequence
from dataclasses import replace
from pathlib import PurePosixPath

from ds_dflash.evaluation.server.engines import Request, Server, as_text_ids
from ds_dflash.evaluation.server.load import each

_PROBES = 8
_PROBE_TOKENS = 8
"""So few that rounding seldom makes two servers' greedy responses part."""


def check_endpoint(server: Server) -> list[str]:
    """Refuse a server without a drafter, and return notes on it."""
    if not server.has_drafter:
        raise server.client.error(
            f"has no drafter: this {server.engine} decodes plainly. Start it with the command on "
            "the drafter's card. A plain server goes in --baseline-endpoint."
        )
    return _notes_on_counters(server)


async def check_baseline(server: Server, baseline: Server, probes: Sequence[Request]) -> list[str]:
    """Refuse a baseline with a drafter or another model, and return notes on it.

    ``probes`` are greedy requests.
    """
    if baseline.has_drafter:
        raise baseline.client.error(
            "has a drafter, so it is no baseline. Start it as --endpoint, but without the drafter."
        )
    probes = [replace(probe, max_tokens=_PROBE_TOKENS) for probe in probes[:_PROBES]]
    if not await _is_same_model(server, baseline, probes):
        theirs = baseline.client.excerpt(f"{baseline.weights} as {baseline.model}")
        ours = server.client.excerpt(f"{server.weights} as {server.model}")
        raise baseline.client.error(
            f"serves another model: {theirs}, where --endpoint serves {ours}. If the weights are "
            "the same, serve them under the same name."
        )
    notes = _notes_on_counters(baseline)
    if baseline.engine != server.engine:
        notes.append(f"The baseline is {baseline.engine}, so the speed-up also compares engines.")
    chats = [probe for probe in probes if probe.prompt.messages]
    if await each(server.prompt_ids, chats, 1) != await each(baseline.prompt_ids, chats, 1):
        notes.append(
            "The baseline renders other prompts than the endpoint, so the two do not write the "
            "same responses. Give both the same chat template and thinking mode."
        )
    return notes


async def _is_same_model(server: Server, baseline: Server, probes: Sequence[Request]) -> bool:
    """Go by the names, and if only a part of them agrees, by greedy responses to the same ids."""
    if server.weights == baseline.weights:
        return True
    file_names = {PurePosixPath(each_one.weights).name for each_one in (server, baseline)}
    if server.model != baseline.model and len(file_names) > 1:
        return False
    as_ids = [replace(probe, prompt=as_text_ids(probe.prompt)) for probe in probes]
    ours = await each(server.complete, as_ids, _PROBES)
    theirs = await each(baseline.complete, as_ids, _PROBES)
    same = sum(one.text == other.text for one, other in zip(ours, theirs, strict=True))
    return 2 * same >= len(probes)


def _notes_on_counters(server: Server) -> list[str]:
    if server.counters.exist:
        return []
    return [
        f"{server.client.name} has no counters, so other traffic would have gone unnoticed and "
        f"slowed it. To have that checked, start it {server.metrics_flag}."
    ]
