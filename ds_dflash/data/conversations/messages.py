"""From the many spellings of chat messages and tools to the one that chat templates take."""

from typing import Any

from ds_dflash.data.conversations.cells import as_json, one_or_many
from ds_dflash.data.conversations.other_apis import declared_tools


def normalise_tools(value: Any) -> list[dict[str, Any]] | None:
    """Tool schemas, each inside the wrapper that an OpenAI-compatible server hands to the template."""
    entries = (as_json(entry, "a tool") for entry in one_or_many(value, "the tools"))
    return [_tool(tool) for entry in entries for tool in declared_tools(entry)] or None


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
