"""From the many spellings of chat messages and tools to the one that chat templates take."""

import json
from copy import deepcopy
from typing import Any

from ds_dflash.data.conversations.cells import as_json, one_or_many
from ds_dflash.data.conversations.conversation import Message
from ds_dflash.data.conversations.entries import read_entries
from ds_dflash.data.conversations.other_apis import declared_tools
from ds_dflash.data.conversations.turns import link_results, listed_turns


def normalise_messages(value: Any) -> list[Message]:
    """Messages in the form that ``Conversation.messages`` describes, one for each that is listed."""
    return link_results(listed_turns(read_entries(value)))


def normalise_tools(value: Any) -> list[dict[str, Any]] | None:
    """Tool schemas, each inside the wrapper that an OpenAI-compatible server hands to the template."""
    entries = (as_json(entry, "a tool") for entry in one_or_many(value, "the tools"))
    return [_tool(tool) for entry in entries for tool in declared_tools(entry)] or None


def with_text_arguments(message: Message) -> Message:
    """The message with the arguments of its tool calls as JSON text, as the OpenAI API has them."""
    message = deepcopy(message)
    for call in message.get("tool_calls", ()):
        call["function"]["arguments"] = json.dumps(
            call["function"]["arguments"], ensure_ascii=False
        )
    return message


def _tool(tool: dict[str, Any]) -> dict[str, Any]:
    if "input_schema" in tool:
        tool = {key: tool[key] for key in ("name", "description") if key in tool} | {
            "parameters": tool["input_schema"]
        }
    return (
        {"type": "function", "function": tool}
        if "name" in tool and "function" not in tool
        else tool
    )
