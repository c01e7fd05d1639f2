"""Running ``ds-dflash eval --endpoint``: every prompt set at every concurrency.

The servers are measured first. Our own decoder loads only afterwards, since it may share their GPU.
"""

from collections.abc import Iterator, Sequence
from contextlib import ExitStack, closing
from dataclasses import replace
from functools import partial
from typing import Any

import torch

from ds_dflash.config.evaluation import EvalOptions
from ds_dflash.data.conversations.conversation import Message
from ds_dflash.decoding.cache_sizing import NoRoomForCache
from ds_dflash.decoding.sampling import GREEDY
from ds_dflash.errors import UserError, explained
from ds_dflash.evaluation.deepening import Deepener
from ds_dflash.evaluation.drafters import GivenDrafter, with_trained_image_args
from ds_dflash.evaluation.intervals import paired_ratio, ratio
from ds_dflash.evaluation.prompts import Prompt, PromptSet, sample
from ds_dflash.evaluation.server.causes import HEALTHY_RATIO, Diagnosis
from ds_dflash.evaluation.server.client import Client, run
from ds_dflash.evaluation.server.decoder import CannotDecode, OwnDecoder
from ds_dflash.evaluation.server.engines import Request, Server, connect
from ds_dflash.evaluation.server.load import (
    Acceptance,
    Timed,
    acceptance_of,
    each,
    time_requests,
    timed_halves,
)
from ds_dflash.evaluation.server.pair import check_baseline, check_endpoint
from ds_dflash.evaluation.server.report import (
    ServerReport,
    describe_requests,
    exceeds_accepted_length,
    report_of,
    without_speedup,
)
from ds_dflash.evaluation.server.templates import (
    as_served,
    prompt_cause,
    tokenizer_notes,
    with_servers_ids,
)
from ds_dflash.evaluation.verdicts import shortfalls
from ds_dflash.evaluation.workload import Workload, target_of
from ds_dflash.generation.endpoint import read_key
from ds_dflash.redaction import without_text
from ds_dflash.terminal import Terminal, plural

_UNTIMED_CONCURRENCY = 8
_INCOMPARABLE = ("other_target", "image_size")
"""With these causes, our decoder cannot be given the server's prompts."""

Rendered = dict[tuple[int, ...], list[int]]
"""The prompt ids that a server makes of each chat, by those that we make of it."""


class ServerEvaluation:
    """Measures servers on the requests that the options name.

    Our decoder's results are kept, so ``measure`` is cheaper for each further server.
    """

    def __init__(self, options: EvalOptions, cleanup: ExitStack) -> None:
        self._key = _key_in(options.api_key_env)
        self._terminal = cleanup.enter_context(closing(Terminal(stderr=True)))
        target = target_of(options)
        drafters = [GivenDrafter(name, options, target, cleanup) for name in options.drafter]
        self._options, target = with_trained_image_args(options, target, drafters)
        self._workload = Workload(self._options, target)
        self._prompt_sets = {
            source: _sendable(prompt_set)
            for source, prompt_set in self._workload.prompt_sets.items()
        }
        self._decoder = OwnDecoder(self._options, self._workload, drafters[0]) if drafters else None
        self._prompt_notes: set[str] = set()
        for prompt_set in self._prompt_sets.values():
            self._terminal.say(f"Read {prompt_set.description}.")

    def measure(self, endpoint: str, baseline_endpoint: str | None = None) -> list[ServerReport]:
        """Return a report for each prompt set, depth and concurrency."""
        server = self._connect("--endpoint", endpoint)
        servers = [server]
        if baseline_endpoint:
            servers.append(self._connect("--baseline-endpoint", baseline_endpoint))
        prompt_sets = self._prompt_sets
        first_set = next(iter(prompt_sets.values()))
        probes = [
            replace(self._request(prompt), sampling=GREEDY)
            for prompt in self._fitting(first_set, servers).prompts
        ]
        for each_server in servers:
            run(each_server.start(probes[0]))
        notes = check_endpoint(server) + self._offer_image_args(servers)
        if baseline_endpoint:
            notes += run(check_baseline(server, servers[1], probes))

        # All are made first, so that one which is refused wastes no measurement of the others.
        chosen_sets = list(self._chosen_sets(servers))
        measured = []
        for source, depth, chosen in chosen_sets:
            rendered = self._rendered(server, chosen.prompts)
            settings = self._settings(source, chosen.prompts, servers)
            settings |= {"endpoint": endpoint, "baseline_endpoint": baseline_endpoint}
            settings["depth"] = depth
            for concurrency in self._options.batch_size:
                report, acceptance = self._measure(servers, chosen, rendered, concurrency)
                report.notes.extend(notes + self._notes(report, prompt_sets[source], chosen))
                report.settings.update(settings, batch_size=concurrency)
                measured.append((report, acceptance, rendered))
        for each_server in servers:
            run(each_server.require_same_process())
        return [self._judged(self._compared(server, *case)) for case in measured]

    def without_users_text(self, report: ServerReport) -> ServerReport:
        """Remove the text of template arguments, and all that may quote the prompts."""
        arguments = without_text(report.settings["template_args"], "data.template_args")
        return replace(
            report,
            notes=[note for note in report.notes if note not in self._prompt_notes],
            causes=[replace(cause, where="") for cause in report.causes],
            settings=report.settings | {"template_args": arguments},
        )

    def _connect(self, flag: str, url: str) -> Server:
        client = Client(flag, url, self._key)
        return run(connect(client, self._options.served_model, self._options.target))

    def _offer_image_args(self, servers: Sequence[Server]) -> list[str]:
        """Have --image-args sent with each image. Returns a note on any server that refuses."""
        arguments = self._options.image_args
        prompts = (prompt for each in self._prompt_sets.values() for prompt in each.prompts)
        with_images = [prompt for prompt in prompts if prompt.images]
        if not (arguments and with_images):
            return []
        probe = self._request(min(with_images, key=lambda prompt: len(prompt.ids)))
        return [
            f"{server.client.name} takes no image settings from a request, so its own applied."
            for server in servers
            if not run(server.offer_image_args(probe, arguments))
        ]

    def _request(self, prompt: Prompt) -> Request:
        return Request(prompt, self._workload.sampling_of(prompt), self._options.max_new_tokens)

    def _fitting(self, prompt_set: PromptSet, servers: Sequence[Server]) -> PromptSet:
        """Leave out the requests for which a server's context is too short."""
        for server in servers:
            if not server.context_tokens:
                continue
            room = server.context_tokens - self._options.max_new_tokens
            prompts = [prompt for prompt in prompt_set.prompts if len(prompt.ids) <= room]
            limit = f"--max-new-tokens in a context of {server.context_tokens:,}"
            if not prompts:
                raise server.client.error(f"has no room for any of the prompts and {limit}.")
            lost = len(prompt_set.prompts) - len(prompts)
            if lost:
                note = f"Left out {plural(lost, 'request')} without room for {limit}, the server's."
                prompt_set = replace(prompt_set, prompts=prompts, notes=[*prompt_set.notes, note])
        return prompt_set

    def _chosen_sets(
        self, servers: Sequence[Server]
    ) -> Iterator[tuple[str, int | None, PromptSet]]:
        """Yield each source's requests as they are, with a depth of None, and at each --depth."""
        workload = self._workload
        for source, prompt_set in self._prompt_sets.items():
            chosen = self._chosen(prompt_set, servers)
            yield source, None, chosen
            if not self._options.depth:
                continue
            answer = partial(self._answers, servers[0])
            deepener = Deepener(chosen, workload.reader, answer, self._options.seed)
            for depth in self._options.depth:
                deep = deepener.at(depth)
                with explained(f"--depth {depth}", UserError):
                    fitting = self._fitting(deep, servers)
                yield source, depth, fitting

    def _answers(self, server: Server, prompts: list[Prompt]) -> list[Message]:
        concurrency = max(*self._options.batch_size, _UNTIMED_CONCURRENCY)
        replies = run(each(server.complete, list(map(self._request, prompts)), concurrency))
        return [{"role": "assistant", "content": reply.text} for reply in replies]

    def _chosen(self, prompt_set: PromptSet, servers: Sequence[Server]) -> PromptSet:
        """The requests for the highest concurrency. The server writes any history they lack."""
        most = max(self._options.batch_size)
        answer = partial(self._answers, servers[0])
        fitting = self._fitting(prompt_set, servers)
        prompts = sample(fitting.prompts, self._options.waves * most, self._options.seed)
        written = self._workload.reader.write_history(replace(fitting, prompts=prompts), answer)
        self._prompt_notes.update(written.notes)
        return self._fitting(written, servers)

    def _rendered(self, server: Server, prompts: Sequence[Prompt]) -> Rendered:
        chats = [self._request(prompt) for prompt in prompts if prompt.messages]
        answers = run(each(server.prompt_ids, chats, _UNTIMED_CONCURRENCY))
        pairs = zip(chats, answers, strict=True)
        return {tuple(chat.prompt.ids): ids for chat, ids in pairs if ids}

    def _measure(
        self,
        servers: Sequence[Server],
        chosen: PromptSet,
        rendered: Rendered,
        concurrency: int,
    ) -> tuple[ServerReport, Acceptance]:
        server = servers[0]
        prompts = sample(chosen.prompts, self._options.waves * concurrency, self._options.seed)
        requests = list(map(self._request, prompts))
        report, acceptance = self._time(servers, requests, concurrency)
        # Another engine may well be slower by more than the drafter gains.
        if servers[-1].engine == server.engine and exceeds_accepted_length(report):
            self._terminal.say("The baseline was slower than a drafter can explain. Once more:")
            report, acceptance = self._time(servers, requests, concurrency)
            if exceeds_accepted_length(report):
                report = without_speedup(report)

        chats = [prompt for prompt in prompts if prompt.messages]
        processor = self._workload.target.image_processor
        pairs = [
            (as_served(chat, processor), rendered[tuple(chat.ids)])
            for chat in chats
            if tuple(chat.ids) in rendered
        ]
        tokenizer = self._workload.target.tokenizer
        cause = prompt_cause(pairs, tokenizer, self._workload.data, processor)
        if cause:
            report.causes.append(cause)
        report.notes.extend(tokenizer_notes(pairs, tokenizer))
        untold = len(chats) - len(pairs)
        if untold and pairs:
            report.notes.append(
                f"The server does not tell the ids of {untold:,} of the {len(chats):,} prompts, so "
                "those were not compared."
            )
        elif untold:
            report.notes.append("The server does not tell its prompt ids, so none was compared.")
        return report, acceptance

    def _time(
        self, servers: Sequence[Server], requests: list[Request], concurrency: int
    ) -> tuple[ServerReport, Acceptance]:
        server = servers[0]
        self._terminal.say(
            f"Measuring {server.engine} on {plural(len(requests), 'request')}, "
            f"{concurrency} at a time."
        )
        timed: dict[Server, list[Timed]] = {each_server: [] for each_server in servers}
        # Each server goes first once, so that a drift in the machine's speed favours neither.
        orders = [servers, servers[::-1]]
        for half, order in zip(timed_halves(requests, concurrency), orders, strict=True):
            for each_server in order:
                timed[each_server].append(run(time_requests(each_server, half, concurrency)))
        acceptance = run(acceptance_of(server, requests, concurrency, timed[server]))
        return report_of(timed, acceptance, len(requests), concurrency), acceptance

    def _compared(
        self,
        server: Server,
        report: ServerReport,
        acceptance: Acceptance,
        rendered: Rendered,
    ) -> ServerReport:
        """Add our decoder's figure, and the causes of a gap."""
        is_incomparable = any(cause.code in _INCOMPARABLE for cause in report.causes)
        if self._decoder is None or not report.draft_tokens or is_incomparable:
            return report

        def as_rendered(request: Request) -> Request:
            ids = rendered.get(tuple(request.prompt.ids), request.prompt.ids)
            processor = self._workload.target.image_processor
            return replace(request, prompt=with_servers_ids(request.prompt, ids, processor))

        self._terminal.say(f"Comparing {report.batch_size} at a time with our own decoder.")
        tokenizer = self._workload.target.tokenizer
        diagnosis = Diagnosis(
            server, acceptance, report.batch_size, self._decoder, tokenizer, as_rendered
        )
        try:
            ours = diagnosis.ours()
            causes = diagnosis.causes()
        except (CannotDecode, NoRoomForCache, torch.OutOfMemoryError) as error:
            problem = error if isinstance(error, CannotDecode) else "The device ran out of memory."
            note = f"Our own decoder cannot run here, so nothing was compared with it. {problem}"
            return replace(report, notes=[*report.notes, note])
        quotient, interval = paired_ratio(acceptance.samples, ours)
        if quotient < HEALTHY_RATIO <= interval[1] and not report.causes + causes:
            report.notes.append(
                f"With {report.batch_size} at a time the server is below our decoder, but that may "
                "be chance, so no cause was sought. More requests would tell."
            )
        return replace(
            report,
            decoder_accepted_length=ratio(ours),
            decoder_ratio=quotient,
            decoder_ratio_interval=interval,
            causes=report.causes + causes,
        )

    def _judged(self, report: ServerReport) -> ServerReport:
        """Add the thresholds that the report misses."""
        options = self._options
        case = f"the server on {describe_requests(report)}, {report.batch_size} at a time,"
        missed = shortfalls(options, case, report.accepted_length, report.speedup)
        if options.min_speedup is not None and report.speedup is None:
            missed.append(f"The speed-up of {case} is unknown, so it does not meet --min-speedup.")
        return replace(report, shortfalls=missed)

    def _notes(self, report: ServerReport, whole: PromptSet, chosen: PromptSet) -> list[str]:
        notes = [*chosen.notes, *self._workload.sampling_summary(chosen.prompts).notes]
        if report.prompts == self._options.waves * report.batch_size < len(whole.prompts):
            notes.append(
                f"With {report.batch_size} at a time, a sample of {report.prompts:,} of the "
                f"{len(whole.prompts):,} requests was measured. A higher --waves takes more."
            )
        return notes + self._workload.notes()

    def _settings(
        self, source: str, prompts: Sequence[Prompt], servers: Sequence[Server]
    ) -> dict[str, Any]:
        options = self._options
        sampling = self._workload.sampling_summary(prompts)
        settings = options.model_dump(include={"target", "max_new_tokens", "template_args", "seed"})
        settings |= sampling.settings()
        return settings | {
            "source": source,
            "drafter": next(iter(options.drafter), None),
            "engine": servers[0].engine,
            "served_model": servers[0].model,
        }


def _sendable(prompt_set: PromptSet) -> PromptSet:
    """Leave out the requests that have images but no messages, since ids cannot carry those."""
    prompts = [prompt for prompt in prompt_set.prompts if prompt.messages or not prompt.images]
    lost = len(prompt_set.prompts) - len(prompts)
    if not lost:
        return prompt_set
    note = (
        f"Left out {plural(lost, 'request')} with images: a server takes those only in messages, "
        "which could not be recovered from the run's rows. Give such requests as --prompts."
    )
    if not prompts:
        raise UserError(note)
    return replace(prompt_set, prompts=prompts, notes=[*prompt_set.notes, note])


def _key_in(variable: str | None) -> str:
    try:
        return read_key(variable)
    except UserError:
        raise UserError(
            "--api-key-env: the variable that it names must hold the key, as one line of ASCII."
        ) from None
