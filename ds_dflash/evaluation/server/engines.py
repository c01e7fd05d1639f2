"""What vLLM, SGLang and llama.cpp are sent, and what their answers say."""

import math
import uuid
from collections import Counter
from dataclasses import dataclass, field, replace
from itertools import pairwise
from typing import Any, ClassVar, NamedTuple

from ds_dflash.data.conversations.conversation import (
    Message,
    with_parts_as_content,
    with_text_arguments,
)
from ds_dflash.decoding.sampling import Sampling
from ds_dflash.errors import UserError
from ds_dflash.evaluation.prompts import Prompt
from ds_dflash.evaluation.server.client import Answer, Client
from ds_dflash.evaluation.server.counters import Counters, restarted
from ds_dflash.generation.endpoint import IMAGE_ARGS_FIELD
from ds_dflash.images.table import FIRST_IMAGE_ID

_CHAT = "/v1/chat/completions"
_COMPLETION = "/v1/completions"
_WHOLE_FINISH_REASONS = ("stop", "length", "tool_calls", "function_call")
_CLOSING_EVENTS = 5
"""A stream's finish reason, usage and any error are among this many of its last events."""
_PROBE_TOKENS = 32


@dataclass(frozen=True)
class Request:
    """A prompt, and how the server is to answer it."""

    prompt: Prompt
    sampling: Sampling
    max_tokens: int
    cache_salt: str = field(default_factory=lambda: uuid.uuid4().hex)
    """Only requests with the same salt share the server's prefix cache."""
    no_defaults: bool = False
    """Whether to turn off the penalties that a server may apply to requests that state none."""


class Rounds(NamedTuple):
    """The target's passes after the prefill, for one response or several."""

    total: int
    drafted: int
    """Those that had a draft."""
    verified: int
    """The tokens of those drafts."""

    @classmethod
    def of(cls, tokens: int, drafts: int, accepted: int, verified: int) -> "Rounds":
        """Make rounds of a server's counts. ``tokens`` are those after each response's first.

        What the drafts do not account for came from rounds of one token. They can also account for
        too much, since a server counts the accepted tokens past a response's end.
        """
        return cls(drafts + max(tokens - drafts - accepted, 0), drafts, verified)


@dataclass(frozen=True)
class Reply:
    """A response. Its times are of use only if it was streamed, and its text and ids if not."""

    tokens: int
    rounds: Rounds | None
    """None if the server does not count them for each request."""
    first_token_s: float
    seconds: float
    text: str = ""
    ids: list[int] | None = None
    prompt_ids: list[int] | None = None


class Server:
    """One model on a running server. A subclass has the forms of one engine."""

    engine: ClassVar[str]
    metrics_flag: ClassVar[str]
    """How to start the engine so that it has counters."""
    can_sample_drafts: ClassVar[bool] = False
    shortens_last_drafts: ClassVar[bool] = False
    """Whether it drafts no further than a response's limit."""
    tokens_metric: ClassVar[str]
    _uncounted: ClassVar[int] = 0
    _detail_fields: ClassVar[dict[str, Any]] = {}
    """These ask for the ids and counts of a response that is not streamed."""
    _neutral_fields: ClassVar[dict[str, Any]] = {"repetition_penalty": 1.0}

    def __init__(self, client: Client, card: dict[str, Any], first_name: str) -> None:
        self.client = client
        self.model: str = card["id"]
        self.weights: str = card.get("root") or self.model
        """The folder, file or Hub name that it loaded."""
        self.context_tokens: int | None = card.get("max_model_len")
        self.has_drafter = False
        self.counts_only_in_total = False
        """Whether its rounds are only in the server-wide counters."""
        self.proposed_tokens: int | None = None
        """The length of its drafter's block, of which the target may verify fewer."""
        self._image_args: dict[str, Any] | None = None
        # An alias or an adapter is counted under the first name of its base model.
        self.counters = Counters(
            client, [self.model, first_name], self.tokens_metric, self._uncounted
        )
        self._process: Any = None

    async def start(self, probe: Request) -> None:
        """Find out how the server was started."""
        await self.counters.start()
        self._process = await self._process_mark()
        if probe.prompt.images:
            # Their sizes are not agreed yet, and not every probe is sent as messages.
            probe = replace(probe, prompt=as_text_ids(probe.prompt))
        await self._inspect(replace(probe, max_tokens=min(probe.max_tokens, _PROBE_TOKENS)))

    async def offer_image_args(self, probe: Request, arguments: dict[str, Any]) -> bool:
        """Send these with every image from now on, if the server takes them with ``probe``'s."""
        self._image_args = arguments
        try:
            await self.complete(replace(probe, max_tokens=1))
        except UserError as refusal:
            if IMAGE_ARGS_FIELD not in str(refusal):
                raise
            self._image_args = None
        return self._image_args is not None

    async def require_same_process(self) -> None:
        await self.counters.settle()
        if await self._process_mark() != self._process:
            raise restarted(self.client)

    async def stream(self, request: Request) -> Reply:
        """Send a request as an interactive client would."""
        path = _path(request)
        streaming = {"stream": True, "stream_options": {"include_usage": True}}
        answer = await self.client.post(path, self._body(request) | streaming)
        with self.client.reading(path):
            closing: dict[str, Any] = {}
            choice: dict[str, Any] = {}
            for event in answer.events(_CLOSING_EVENTS):
                closing |= {name: value for name, value in event.items() if value}
                for each in event.get("choices") or ():
                    choice = each if each.get("finish_reason") else choice
            return self._reply(answer, closing, choice)

    async def complete(self, request: Request) -> Reply:
        """Send a request, and ask for all that the server can tell of its response."""
        path = _path(request)
        answer = await self.client.post(path, self._body(request) | self._detail_fields)
        with self.client.reading(path):
            whole = answer.json()
            return self._reply(answer, whole, (whole.get("choices") or [{}])[0])

    async def prompt_ids(self, request: Request) -> list[int] | None:
        """The ids that the server's own template makes of a chat, if it tells them."""
        return (await self.complete(replace(request, max_tokens=1))).prompt_ids

    def draft_tokens(self, rounds: Rounds) -> int:
        """The draft length of these rounds, which is 0 if most had no draft."""
        if 2 * rounds.drafted <= rounds.total:
            return 0
        return round(rounds.verified / rounds.drafted)

    def counted_rounds(self, increases: Counter[str], tokens: int) -> Rounds:
        """The rounds by the server-wide counters, if ``counts_only_in_total``."""
        raise NotImplementedError

    def _body(self, request: Request) -> dict[str, Any]:
        prompt = request.prompt
        body = {"model": self.model, "max_tokens": request.max_tokens}
        body |= self._sampling_fields(request) | self._cache_fields(request)
        if not prompt.messages:
            return body | {"prompt": prompt.ids}
        return body | {
            "messages": [_as_sent(message) for message in prompt.messages],
            "tools": prompt.tools or None,
            "chat_template_kwargs": prompt.template_args or None,
            IMAGE_ARGS_FIELD: self._image_args if prompt.images else None,
        }

    def _sampling_fields(self, request: Request) -> dict[str, Any]:
        sampling = request.sampling
        fields: dict[str, Any] = {"temperature": sampling.temperature}
        if sampling.temperature:
            # To all three engines, -1 means all tokens.
            fields |= {"top_p": sampling.top_p, "top_k": sampling.top_k or -1}
        if request.no_defaults:
            fields |= {"presence_penalty": 0.0, "frequency_penalty": 0.0, **self._neutral_fields}
        return fields

    def _cache_fields(self, request: Request) -> dict[str, Any]:
        return {"cache_salt": request.cache_salt}

    def _reply(self, answer: Answer, whole: dict[str, Any], choice: dict[str, Any]) -> Reply:
        finish_reason = choice.get("finish_reason")
        if whole.get("error") or finish_reason not in _WHOLE_FINISH_REASONS:
            cause = self.client.excerpt(whole.get("error") or finish_reason or "it has no end")
            raise self.client.error(
                f"broke off a response ({cause}), so there is no figure. It may have crashed or "
                "restarted: see its log."
            )
        tokens = int(whole["usage"]["completion_tokens"])
        self.counters.add(tokens)
        return Reply(
            tokens,
            self._rounds(whole, choice, max(tokens - 1, 0)),
            answer.first_event_s,
            answer.seconds,
            text=choice.get("text") or (choice.get("message") or {}).get("content") or "",
            # The second name is that of SGLang's later releases.
            ids=choice.get("token_ids") or choice.get("response_token_ids"),
            prompt_ids=whole.get("prompt_token_ids") or choice.get("prompt_token_ids"),
        )

    async def _process_mark(self) -> Any:
        """Something that differs each time that the server starts, apart from its counters."""
        return None

    async def _inspect(self, probe: Request) -> None:
        """Set ``has_drafter`` and ``proposed_tokens``."""
        raise NotImplementedError

    def _rounds(self, whole: dict[str, Any], choice: dict[str, Any], tokens: int) -> Rounds | None:
        raise NotImplementedError


class Vllm(Server):
    """It counts each request's rounds only if started with --per-request-spec-decode-metrics."""

    engine = "vLLM"
    metrics_flag = "without --disable-log-stats"
    can_sample_drafts = True
    tokens_metric = "vllm:generation_tokens_total"
    _detail_fields: ClassVar = {"return_token_ids": True}
    _DRAFTS = "vllm:spec_decode_num_drafts_total"

    def counted_rounds(self, increases: Counter[str], tokens: int) -> Rounds:
        # Before the verified tokens had a counter, the drafted ones were all verified.
        verified = (
            increases["vllm:spec_decode_num_verified_tokens_total"]
            or increases["vllm:spec_decode_num_draft_tokens_total"]
        )
        accepted = increases["vllm:spec_decode_num_accepted_tokens_total"]
        return Rounds.of(tokens, increases[self._DRAFTS], accepted, verified)

    async def _inspect(self, probe: Request) -> None:
        reply = await self.stream(probe)
        self.counts_only_in_total = reply.rounds is None
        if self.counts_only_in_total and not self.counters.exist:
            raise self.client.error(
                "does not tell whether it has a drafter, since it has no counters at /metrics. "
                f"Start it {self.metrics_flag}."
            )
        page = self.counters.page
        self.has_drafter = reply.rounds is not None or self._DRAFTS in page.values
        self.proposed_tokens = self.proposed_tokens or page.positions or None

    def _rounds(self, whole: dict[str, Any], choice: dict[str, Any], tokens: int) -> Rounds | None:
        counts = (whole.get("metrics") or {}).get("speculative_decoding")
        if not counts:
            return None
        self.proposed_tokens = counts["num_spec_tokens"]
        verified = counts.get("num_verified_draft_tokens", counts["num_draft_tokens"])
        accepted = counts["num_accepted_draft_tokens"]
        return Rounds.of(tokens, counts["num_spec_steps"], accepted, verified)


class Sglang(Server):
    """It counts each request's rounds, but tells them only if the response is not streamed."""

    engine = "SGLang"
    metrics_flag = "with --enable-metrics"
    tokens_metric = "sglang:generation_tokens_total"
    _detail_fields: ClassVar = {"return_token_ids": True, "return_meta_info": True}

    async def complete(self, request: Request) -> Reply:
        if request.prompt.messages:
            return await super().complete(request)
        # Its /v1/completions has no meta_info.
        parameters = self._sampling_fields(request) | {"max_new_tokens": request.max_tokens}
        body = {"input_ids": request.prompt.ids, "sampling_params": parameters}
        answer = await self.client.post("/generate", body)
        with self.client.reading("/generate"):
            whole = answer.json()
            meta = whole["meta_info"]
            choice = {"finish_reason": meta["finish_reason"]["type"], "meta_info": meta}
            choice |= {"text": whole["text"], "token_ids": whole.get("output_ids")}
            return self._reply(answer, {"usage": meta}, choice)

    async def _settings(self) -> dict[str, Any]:
        page = await self.client.page("/server_info") or await self.client.page("/get_server_info")
        if page is None:
            raise self.client.error("has no /server_info. Give the address of SGLang itself.")
        with self.client.reading("/server_info"):
            return dict(page.json())

    async def _process_mark(self) -> Any:
        settings = await self._settings()
        return settings.get("startup_time"), settings.get("random_seed")

    async def _inspect(self, probe: Request) -> None:
        settings = await self._settings()
        self.weights = settings.get("model_path") or self.weights
        self.has_drafter = bool(settings.get("speculative_algorithm"))

    def _rounds(self, whole: dict[str, Any], choice: dict[str, Any], tokens: int) -> Rounds | None:
        meta = choice.get("meta_info")
        if meta is None:
            return None
        drafts = meta.get("spec_verify_ct", 0)
        return Rounds(drafts or tokens, drafts, meta.get("spec_num_proposed_drafts", 0))


class LlamaCpp(Server):
    """It tells each request's drafted and accepted tokens, from which the rounds follow."""

    engine = "llama.cpp"
    metrics_flag = "with --metrics"
    tokens_metric = "llamacpp:tokens_predicted_total"
    shortens_last_drafts = True
    _uncounted = 1
    _neutral_fields: ClassVar = {"repeat_penalty": 1.0, "dry_multiplier": 0.0}

    def __init__(self, client: Client, card: dict[str, Any], first_name: str) -> None:
        super().__init__(client, card, first_name)
        self.context_tokens = (card.get("meta") or {}).get("n_ctx")

    async def prompt_ids(self, request: Request) -> list[int] | None:
        if request.prompt.images:
            return None  # Its template leaves only a marker for an image.
        rendered = await self.client.post("/apply-template", self._body(request))
        with self.client.reading("/apply-template"):
            text = rendered.json()["prompt"]
        tokenised = await self.client.post("/tokenize", {"content": text, "add_special": True})
        with self.client.reading("/tokenize"):
            return list(tokenised.json()["tokens"])

    def draft_tokens(self, rounds: Rounds) -> int:
        # It shortens drafts near a response's limit, and where the drafter is unsure.
        if not rounds.verified:
            return 0
        return self.proposed_tokens or math.ceil(rounds.verified / rounds.total)

    async def _properties(self) -> dict[str, Any]:
        page = await self.client.page("/props")
        with self.client.reading("/props"):
            return dict(page.json()) if page else {}

    async def _process_mark(self) -> Any:
        return (await self._properties()).get("media_marker")

    async def _inspect(self, probe: Request) -> None:
        self.weights = (await self._properties()).get("model_path") or self.weights
        # No page tells the draft length, but a running count of drafted tokens shows it.
        body = {"prompt": probe.prompt.ids, "n_predict": _PROBE_TOKENS, "temperature": 0}
        body |= {"stream": True, "timings_per_token": True, "ignore_eos": True}
        answer = await self.client.post("/completion", body | self._cache_fields(probe))
        slots = await self.client.page("/slots")
        with self.client.reading("/completion or /slots"):
            timings = [event["timings"] for event in answer.events() if "timings" in event]
            self.counters.add(timings[-1]["predicted_n"])
            drafted = [each.get("draft_n", 0) for each in timings]
            self.has_drafter = any(drafted)
            if slots:
                self.has_drafter |= any(slot.get("speculative") for slot in slots.json())
        lengths = [after - before for before, after in pairwise(drafted)]
        self.proposed_tokens = max(lengths, default=0) or None

    def _cache_fields(self, request: Request) -> dict[str, Any]:
        return {"cache_prompt": False}

    def _rounds(self, whole: dict[str, Any], choice: dict[str, Any], tokens: int) -> Rounds | None:
        timings = whole["timings"]
        verified = timings.get("draft_n", 0)
        rounds = max(tokens - timings.get("draft_n_accepted", 0), min(tokens, 1))
        if self.proposed_tokens:
            # Tokens that were accepted past the response's end would hide rounds.
            rounds = max(rounds, min(math.ceil(verified / self.proposed_tokens), tokens))
        return Rounds(rounds, rounds if verified else 0, verified)


_ENGINES = {"vllm": Vllm, "sglang": Sglang, "llamacpp": LlamaCpp}


async def connect(client: Client, served_model: str | None, target: str) -> Server:
    """Find the engine, and its model: ``served_model``, else ``target``, else its only one."""
    page = await client.page("/v1/models")
    if page is None:
        raise client.error("has no /v1/models. Give an address such as http://host:8000/v1.")
    with client.reading("/v1/models"):
        cards = {card["id"]: card for card in page.json()["data"]}
        first = next(iter(cards), None)
        name = served_model or (target if target in cards else first)
        are_aliases = len({card.get("root") or key for key, card in cards.items()}) == 1
        if name not in cards or not (served_model or name == target or are_aliases):
            listed = client.excerpt(", ".join(cards) or "no model")
            raise client.error(f"serves {listed}. Name the one to measure with --served-model.")
        engine = _ENGINES.get(cards[name].get("owned_by"))
        if engine is None:
            raise client.error(
                "is not vLLM, SGLang or llama.cpp, by its /v1/models. Give the address of the "
                "engine itself, not that of a gateway."
            )
        return engine(client, cards[name], str(first))


def as_text_ids(prompt: Prompt) -> Prompt:
    """The prompt as bare ids. Those cannot carry images, which are left out."""
    ids = [token for token in prompt.ids if token < FIRST_IMAGE_ID]
    return replace(prompt, ids=ids, messages=[], images=())


def _path(request: Request) -> str:
    return _CHAT if request.prompt.messages else _COMPLETION


def _as_sent(message: Message) -> Message:
    """Put a message in the form of OpenAI's API, which has no empty lists."""
    sent = {name: value for name, value in message.items() if value != []}
    return with_text_arguments(with_parts_as_content(sent))
