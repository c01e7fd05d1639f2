"""Logs of a served model, with a line for each request."""

import json
from pathlib import Path

CALL = {"type": "function", "function": {"name": "look", "arguments": {"at": "sky"}}}


def write_records(path, records):
    Path(path).write_text("".join(json.dumps(record) + "\n" for record in records))
    return path


def agent_chat(number, calls=3):
    messages = [{"role": "user", "content": f"Task {number}"}]
    for step in range(calls):
        messages.append({"role": "assistant", "content": f"Step {step}", "tool_calls": [CALL]})
        messages.append({"role": "tool", "content": f"Result {number}.{step}"})
    return [*messages, {"role": "assistant", "content": "All done."}]


def user_chat(number, turns, letters=10):
    messages = []
    for turn in range(turns):
        messages.append({"role": "user", "content": f"{number}.{turn} ".ljust(letters, "q")})
        messages.append({"role": "assistant", "content": f"{number}.{turn} ".ljust(letters, "a")})
    return messages


def as_requests(chats):
    """In the order of a server that had them all under way at once, so the shortest come first."""
    records = [
        {"messages": chat[:index], "response": {"choices": [{"message": message}]}}
        for chat in chats
        for index, message in enumerate(chat)
        if message["role"] == "assistant"
    ]
    return sorted(records, key=lambda record: len(record["messages"]))
