"""A server and its clients, which know what the target was given and what it wrote without any of our code."""

import json
from dataclasses import dataclass

from tests.data.helpers import assistant, user
from tests.data.random_chats import TOOLS

WORDS = ("tide", "harbour", "Zoë", "42", "noon", "世界", "a < b", "yes,", "north", "rope", "line\nbreak", "sails.")


def _called(calls):
    return "".join(f"<call>{json.dumps(call, ensure_ascii=False)}</call>" for call in calls)


def _plain(why, text, calls):
    return "", "", "", f"{_called(calls)}<|over|>"


def _open_reasoning(why, text, calls):
    return "", "\n</think>\n\n", "", f"{_called(calls)}<|over|>"


def _channels(why, text, calls):
    notes = ("<|on|>notes<|says|>", "<|sent|><|from|>assistant") if why else ("", "")
    if calls:
        arguments = json.dumps(calls[0]["arguments"], ensure_ascii=False)
        return *notes, "", f"<|on|>tool {calls[0]['name']}<|says|>{arguments}<|wait|>"
    return *notes, "<|on|>reply<|says|>", "<|done|>"


def _wrapped(why, text, calls):
    body = ("<|BODY|>", "<|BODY_END|>") if text else ("", "")
    acts = f"<|ACT|>{json.dumps(calls, ensure_ascii=False)}<|ACT_END|>" if calls else ""
    return "", "<|PLAN_END|>", body[0], f"{body[1]}{acts}<|YIELD|>"


def _reasoning_part(why, text, calls):
    acts = "".join(f"[CALL]{call['name']}[WITH]{json.dumps(call['arguments'], ensure_ascii=False)}" for call in calls)
    return *(("[MUSE]", "[/MUSE]") if why else ("", "")), "", f"{acts}[STOP]"


MARKS = {
    "plain": _plain,
    "open_reasoning": _open_reasoning,
    "channels": _channels,
    "wrapped": _wrapped,
    "reasoning_part": _reasoning_part,
}
"""For each kind of template, what its model writes before and after the reasoning, and before and after the text."""


@dataclass(frozen=True)
class Served:
    conversation: int
    given: tuple
    written: tuple
    line: dict


class Server:
    def __init__(self, kind, tokenizer, rng):
        self.kind, self.tokenizer, self.rng = kind, tokenizer, rng
        self.served = []

    def converse(self, number, question, turns):
        """One client. It may ask again, and its system prompt may change with each request."""
        rng, history = self.rng, [user(question)]
        tools = TOOLS if rng.random() < 0.5 else None
        clock = rng.random() < 0.2
        for turn in range(turns):
            system = [{"role": "system", "content": f"It is {turn} o'clock."}] if clock else []
            for _ in range(rng.choice([1, 1, 1, 2])):
                reply = self._answer(number, system + history, tools)
            if not reply["content"] and "tool_calls" not in reply:
                return
            history.append({key: value for key, value in reply.items() if key != "reasoning_content"})
            results = [
                {"role": "tool", "tool_call_id": call["id"], "content": self.text()}
                for call in reply.get("tool_calls", ())
            ]
            history += results or [user(self.text())]

    def text(self):
        return " ".join([*self.rng.choices(WORDS, k=self.rng.randint(1, 5)), str(self.rng.randrange(10**6))])

    def _answer(self, number, messages, tools):
        rng = self.rng
        why = self.text() if self.kind != "plain" and rng.random() < 0.7 else ""
        count = rng.choice([0, 1, 1 if self.kind == "channels" else 2]) if tools else 0
        calls = [{"name": rng.choice(["weather", "clock"]), "arguments": {"city": self.text()}} for _ in range(count)]
        text = "" if calls and (self.kind == "channels" or rng.random() < 0.5) else self.text()
        before_why, after_why, before_text, ending = MARKS[self.kind](why, text, calls)
        finish, written = "stop", before_why + why + after_why + before_text + text + ending
        if not calls and rng.random() < 0.25:
            finish = "length"
            if why and rng.random() < 0.3:
                why, text = why[:-1], ""
                written = before_why + why
            else:
                text = text[:-1]
                written = before_why + why + after_why + before_text + text
        reply = assistant(text, **({"reasoning_content": why} if why else {}))
        if calls:
            reply["tool_calls"] = [
                {"id": f"call{rng.randrange(10**5):05}", "type": "function", "function": call} for call in calls
            ]
        given = self.tokenizer.apply_chat_template(messages, tools=tools, add_generation_prompt=True)["input_ids"]
        response = {"object": "chat.completion", "choices": [{"message": reply, "finish_reason": finish}]}
        line = {"request": {"model": "m", "messages": messages, "tools": tools}, "response": response}
        ids = self.tokenizer.encode(written, add_special_tokens=False)
        self.served.append(Served(number, tuple(given), tuple(ids), line))
        return reply
