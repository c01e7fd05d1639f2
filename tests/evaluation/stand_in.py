"""A server on loopback with the forms of vLLM 0.36, SGLang 0.5.17 or llama.cpp b9222.

Its model is simple enough to work out: the next letter is one of ``LETTERS``, whatever came before, except that a
question mark is followed by another. ``save_models`` writes a real target and drafter that compute the same, so the
stand-in and our decoder agree without sharing any code.
"""

import json
import math
import random
import threading
from collections import Counter
from contextlib import contextmanager, suppress
from dataclasses import dataclass, field
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

import torch
from transformers import AutoConfig, AutoModelForCausalLM

from ds_dflash.drafter.model import Drafter
from tests import tiny
from tests.saved_drafters import export, make_shape

TOKENIZER = tiny.byte_tokenizer()
LETTERS = dict(zip(TOKENIZER.encode("abcd"), (0.4, 0.3, 0.2, 0.1), strict=True))
A, B, QUESTION, END = *TOKENIZER.encode("ab?"), TOKENIZER.eos_token_id
DRAFT_TOKENS = 3
ENGINES = ("vllm", "sglang", "llamacpp")


def save_models(folder):
    """Returns the folders of the target and the drafter. The embedding drowns all that the layers add to it."""
    torch.manual_seed(0)
    model = AutoModelForCausalLM.from_config(AutoConfig.for_model("qwen3", **tiny.SIZES | {"num_hidden_layers": 2}))
    embedding = model.get_input_embeddings().weight.data.zero_()
    embedding[:, 0] = 1e5
    embedding[QUESTION, :2] = torch.tensor([0, 1e5])
    logits = torch.full((tiny.VOCAB, 2), -20.0)
    logits[list(LETTERS), 0] = torch.tensor(list(LETTERS.values())).log()
    logits[QUESTION, 1] = 0
    model.lm_head.weight.data.zero_()[:, :2] = (logits + 10) / math.sqrt(embedding.shape[1])
    model.save_pretrained(folder / "target")
    TOKENIZER.save_pretrained(folder / "target")
    drafter = Drafter(make_shape(target_layer_ids=(0,), num_target_layers=2, num_layers=1))
    return str(folder / "target"), export(drafter, folder / "drafter")


@dataclass
class Written:
    prompt: list[int]
    tokens: list[int]
    drafts: list[tuple[int, int]]
    """The verified and the accepted tokens of each round with a draft. A server counts past the response's end."""
    rounds: int

    @property
    def verified(self):
        return sum(verified for verified, _ in self.drafts)

    @property
    def accepted(self):
        return sum(accepted for _, accepted in self.drafts)

    @property
    def finish_reason(self):
        return "stop" if self.tokens[-1] == END else "length"

    @property
    def text(self):
        return TOKENIZER.decode(self.tokens, skip_special_tokens=True)

    @property
    def usage(self):
        counts = {"prompt_tokens": len(self.prompt), "completion_tokens": len(self.tokens)}
        return counts | {"total_tokens": sum(counts.values())}


@dataclass
class StandIn:
    engine: str = "vllm"
    model: str = "owner/model"
    weights: str = "owner/model"
    draft_tokens: int = DRAFT_TOKENS
    """0 for a server without a drafter."""
    streamed_lengths: tuple[int, ...] = ()
    """The draft lengths of a full batch, in turn. Only the timed requests fill one, and only they are streamed."""
    cut_drafts: bool = False
    per_request: bool = False
    has_metrics: bool = True
    label: str | None = None
    """The model's name at /metrics, if that is not the served one."""
    has_neighbour: bool = True
    """Whether vLLM's page also counts another model."""
    template: str = tiny.TEMPLATE
    favourite: int = A
    """What the target writes when greedy."""
    drafted: int = A
    sampled_drafts: bool = False
    penalty: bool = False
    """A default with which no letter comes twice running."""
    miss_share: float = 0.0
    """The share of draft tokens that is wrong anyway."""
    end_share: float = 0.0
    lag: int = 0
    """So many readings of the counters show them as they were."""
    context: int = 1024
    key: str | None = None
    hook: object = None
    """Is called with the stand-in before each response. It may return "drop", "abort" or "fail"."""
    log: list = field(default_factory=list)
    """Each request for a response: the stand-in, the body and what was written."""
    counts: Counter = field(default_factory=Counter)
    started: float = 1.7e9
    url: str = ""

    def __post_init__(self):
        self._rng = random.Random(0)
        self._lock = threading.Lock()
        self._shown = Counter()
        self._stale_readings = 0

    def restart(self):
        self.counts.clear()
        self.started += 60

    def refusal(self, body):
        """Why it does not take this request, if it does not."""

    def render(self, body):
        if "messages" not in body:
            return body.get("prompt") or body["input_ids"]
        arguments = {"chat_template": self.template, "add_generation_prompt": True, "tokenize": False}
        arguments |= body.get("chat_template_kwargs", {})
        return TOKENIZER.encode(TOKENIZER.apply_chat_template(body["messages"], body.get("tools"), **arguments))

    def write(self, body):
        body = body | body.get("sampling_params", {})
        limit = body.get("max_tokens") or body.get("max_new_tokens") or body["n_predict"]
        prompt = self.render(body)
        lengths = (body.get("stream") and self.streamed_lengths) or [self.draft_tokens]
        tokens = [self._next(prompt[-1], body)]
        drafts = []
        rounds = 0
        while len(tokens) < limit and END not in tokens:
            length = lengths[rounds % len(lengths)]
            verified = min(length, limit - len(tokens) - 1) if self.engine == "llamacpp" else length
            if self.cut_drafts and rounds:
                verified = min(verified, 1)
            accepted = 0
            tokens.append(self._next(tokens[-1], body))
            while accepted < verified and self._was_drafted(tokens[-1], body):
                accepted += 1
                tokens.append(self._next(tokens[-1], body))
            drafts += [(verified, accepted)] if verified else []
            rounds += 1
        end = min(limit, tokens.index(END) + 1) if END in tokens else limit
        written = Written(prompt, tokens[:end], drafts, rounds)
        self.counts.update(tokens=end, drafts=len(drafts), verified=written.verified, accepted=written.accepted)
        self._stale_readings = self.lag
        self.log.append((self, body, written))
        return written

    def _next(self, last, body):
        if last == QUESTION:
            return QUESTION
        if not body.get("ignore_eos") and self._rng.random() < self.end_share:
            return END
        if self.penalty and not {"repetition_penalty", "repeat_penalty"} & body.keys():
            return B if last == A else A
        if body["temperature"] == 0:
            return self.favourite
        return self._rng.choices(list(LETTERS), [share ** (1 / body["temperature"]) for share in LETTERS.values()])[0]

    def _was_drafted(self, token, body):
        if self._rng.random() < self.miss_share:
            return False
        # A drafter with the target's own distribution is always accepted.
        is_exact = self.sampled_drafts and body["temperature"] and token in LETTERS and not self.penalty
        return is_exact or token in (self.drafted, END)

    def get(self, path):
        if path == "/v1/models":
            card = {"id": self.model, "object": "model", "created": 1, "owned_by": self.engine}
            if self.engine == "llamacpp":
                card |= {"aliases": [], "meta": {"n_vocab": tiny.VOCAB, "n_ctx": self.context}}
            else:
                root = self.weights if self.engine == "vllm" else self.model
                card |= {"root": root, "parent": None, "max_model_len": self.context}
            return {"object": "list", "data": [card]}
        if path == "/metrics" and (self.has_metrics or self.engine == "vllm"):
            return self._metrics()
        if (self.engine, path) == ("sglang", "/server_info"):
            return {
                "model_path": self.weights,
                "api_key": self.key,
                "speculative_algorithm": "DFLASH" if self.draft_tokens else None,
                "speculative_num_draft_tokens": self.draft_tokens + 1 if self.draft_tokens else None,
                "startup_time": {"tokenizer_e2e": self.started},
            }
        if (self.engine, path) == ("llamacpp", "/props"):
            return {"model_path": self.weights, "total_slots": 4, "media_marker": f"<__media_{self.started}__>"}
        if (self.engine, path) == ("llamacpp", "/slots"):
            return [{"id": 0, "n_ctx": self.context, "speculative": bool(self.draft_tokens), "is_processing": False}]
        return None

    def _metrics(self):
        if self._stale_readings:
            self._stale_readings -= 1
        else:
            self._shown = self.counts.copy()
        counts, label = self._shown, self.label or self.model
        if self.engine == "llamacpp":
            name = "llamacpp:tokens_predicted_total"
            return f"# TYPE {name} counter\n{name} {counts['tokens']}\n"
        if self.engine == "sglang":
            labels = f'engine_type="unified",model_name="{label}"'
            page = f'sglang:num_running_reqs{{{labels},tp_rank="0"}} 0.0\n'
            if counts["tokens"]:
                page += f'sglang:generation_tokens_total{{is_streaming="true",{labels}}} {counts["tokens"]}.0\n'
            return page
        lines = ["# TYPE process_start_time_seconds gauge", f"process_start_time_seconds {self.started:.8e}"]
        totals = {"generation_tokens": counts["tokens"]} if self.has_metrics else {}
        if self.draft_tokens and self.has_metrics:
            totals |= {
                "spec_decode_num_drafts": counts["drafts"],
                "spec_decode_num_draft_tokens": counts["drafts"] * self.draft_tokens,
                "spec_decode_num_verified_tokens": counts["verified"],
                "spec_decode_num_accepted_tokens": counts["accepted"],
            }
            for position in range(self.draft_tokens):
                labels = f'engine="0",model_name="{label}",position="{position}"'
                lines.append(f"vllm:spec_decode_num_accepted_tokens_per_pos_total{{{labels}}} 0.0")
        for name, total in totals.items():
            lines.append(f"# TYPE vllm:{name}_total counter")
            # Two engines share the work.
            for engine, part in enumerate((total // 3, total - total // 3)):
                lines.append(f'vllm:{name}_total{{engine="{engine}",model_name="{label}"}} {part}.0')
            if self.has_neighbour:
                lines.append(f'vllm:{name}_total{{engine="0",model_name="neighbour"}} {7 * len(self.log)}.0')
            lines.append(f'vllm:{name}_created{{engine="0",model_name="{label}"}} {self.started}')
        return "\n".join(lines) + "\n"

    def post(self, path, body, fault):
        """Returns an object, a tuple of events, or None for a path that this engine lacks."""
        if (self.engine, path) == ("llamacpp", "/apply-template"):
            return {"prompt": TOKENIZER.decode(self.render(body))}
        if (self.engine, path) == ("llamacpp", "/tokenize"):
            return {"tokens": TOKENIZER.encode(body["content"])}
        if (self.engine, path) == ("llamacpp", "/completion"):
            return self._running_counts(self.write(body))
        if (self.engine, path) == ("sglang", "/generate"):
            written = self.write(body)
            return {"text": written.text, "output_ids": written.tokens, "meta_info": self._meta_info(written)}
        if path not in ("/v1/chat/completions", "/v1/completions"):
            return None
        assert body["model"] == self.model and ("messages" in body) == ("chat" in path)
        written = self.write(body)
        closing = {"usage": written.usage} | self._per_request_counts(written)
        finish_reason = "abort" if fault == "abort" else written.finish_reason
        is_chat = "messages" in body
        if not body.get("stream"):
            choice = {"message": {"role": "assistant", "content": written.text}} if is_chat else {"text": written.text}
            choice |= {"index": 0, "finish_reason": finish_reason}
            if body.get("return_token_ids") and self.engine != "llamacpp":
                choice["token_ids"] = written.tokens
                (closing if is_chat and self.engine == "vllm" else choice)["prompt_token_ids"] = written.prompt
            if body.get("return_meta_info") and is_chat and self.engine == "sglang":
                choice["meta_info"] = self._meta_info(written)
            return {"model": self.model, "choices": [choice], **closing}
        assert not {"return_token_ids", "return_meta_info"} & body.keys(), "SGLang refuses these in a stream"
        assert body["stream_options"] == {"include_usage": True}
        pieces = [{"delta": {"content": letter}} if is_chat else {"text": letter} for letter in ["", *written.text, ""]]
        choices = [{"index": 0, "finish_reason": None, **piece} for piece in pieces]
        choices[-1]["finish_reason"] = finish_reason
        events = [{"model": self.model, "choices": [choice]} for choice in choices]
        if self.engine == "llamacpp" and not is_chat:
            return *events[:-1], events[-1] | closing, "[DONE]"
        return *events, {"model": self.model, "choices": [], **closing}, "[DONE]"

    def _per_request_counts(self, written):
        if self.engine == "llamacpp":
            drafts = {"draft_n": written.verified, "draft_n_accepted": written.accepted} if written.verified else {}
            return {"timings": {"cache_n": 0, "predicted_n": len(written.tokens), **drafts}}
        if not (self.engine == "vllm" and self.per_request):
            return {}
        steps = len(written.drafts)
        histogram = Counter(accepted for _, accepted in written.drafts)
        counts = {
            "mean_acceptance_length": 1 + written.accepted / max(steps, 1),
            "draft_acceptance_rate": written.accepted / max(steps * self.draft_tokens, 1),
            "acceptance_histogram": [histogram[accepted] for accepted in range(self.draft_tokens + 1)],
            "num_spec_steps": steps,
            "num_accepted_draft_tokens": written.accepted,
            "num_draft_tokens": steps * self.draft_tokens,
            "num_spec_tokens": self.draft_tokens,
            "num_verified_draft_tokens": written.verified,
        }
        return {"metrics": {"speculative_decoding": counts}}

    def _meta_info(self, written):
        meta = {"finish_reason": {"type": written.finish_reason}, **written.usage}
        if written.drafts:
            meta |= {
                "spec_accept_length": len(written.tokens) / len(written.drafts),
                "spec_num_correct_drafts": written.accepted,
                "spec_num_proposed_drafts": written.verified,
                "spec_verify_ct": len(written.drafts),
            }
        return meta

    def _running_counts(self, written):
        timings = [{"predicted_n": 1}]
        for number in range(1, len(written.drafts) + 1):
            drafted = sum(verified for verified, _ in written.drafts[:number])
            timings.append({"predicted_n": number + 1, "draft_n": drafted})
        timings.append(timings[-1] | {"predicted_n": len(written.tokens)})
        return tuple({"content": "a", "stop": each is timings[-1], "timings": each} for each in timings)


class _Handler(BaseHTTPRequestHandler):
    def do_GET(self):
        self._answer(lambda stand_in: stand_in.get(self.path))

    def do_POST(self):
        body = json.loads(self.rfile.read(int(self.headers["Content-Length"])))
        stand_in = self.server.stand_in
        with stand_in._lock:
            fault = stand_in.hook(stand_in) if stand_in.hook else None
        refusal = stand_in.refusal(body)
        if refusal:
            self._send(400, json.dumps({"error": {"message": refusal, "code": 400}}))
        elif fault == "fail":
            self._send(500, json.dumps({"error": {"message": "EngineCore encountered an issue.", "code": 500}}))
        elif fault != "drop":
            self._answer(lambda stand_in: stand_in.post(self.path, body, fault))

    def _answer(self, make):
        stand_in = self.server.stand_in
        sent_key = self.headers.get("Authorization")
        if stand_in.key and sent_key != f"Bearer {stand_in.key}":
            return self._send(401, json.dumps({"error": f"Unauthorized: {sent_key}"}))
        with stand_in._lock:
            answer = make(stand_in)
        if answer is None:
            return self._send(501 if stand_in.engine == "llamacpp" else 404, '{"detail":"Not Found"}')
        if isinstance(answer, tuple):
            answer = "".join(f"data: {each if each == '[DONE]' else json.dumps(each)}\n\n" for each in answer)
        return self._send(200, answer if isinstance(answer, str) else json.dumps(answer))

    def _send(self, status, text):
        self.send_response(status)
        self.send_header("Content-Length", str(len(text.encode())))
        with suppress(ConnectionError):  # After one failure, the client drops its other requests.
            self.end_headers()
            self.wfile.write(text.encode())

    def log_message(self, *_):
        pass


class _Server(ThreadingHTTPServer):
    request_queue_size = 256


@contextmanager
def serving(stand_in):
    with _Server(("127.0.0.1", 0), _Handler) as server:
        server.stand_in = stand_in
        stand_in.url = f"http://127.0.0.1:{server.server_port}/v1"
        threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
        try:
            yield stand_in
        finally:
            server.shutdown()
