"""Gemini's and Bedrock's forms of parts and tools, put into those of OpenAI and Anthropic, which the rest reads."""

import json
from typing import Any

from ds_dflash.data.conversations.cells import as_json, as_list, as_object, present
from ds_dflash.data.conversations.column_names import column_key

_NOT_TEXT = (
    *("image", "imageurl", "audio", "video", "document", "inlinedata", "filedata"),
    *("executablecode", "codeexecutionresult"),
)
_SAYS_NOTHING = {"cachepoint", "thoughtsignature", "thought"}


def is_gemini_chat(value: Any) -> bool:
    """``contents`` is a common name for a document's text too."""
    return (
        isinstance(value, list)
        and bool(value)
        and isinstance(value[0], dict)
        and "parts" in value[0]
    )


def typed_part(part: dict[str, Any]) -> dict[str, Any]:
    """A part with a ``type``. These APIs show the type by the name of a key instead."""
    if "type" in part:
        return part
    fields = _by_key(part)
    if call := fields.get("tooluse") or fields.get("functioncall"):
        call = _by_key(as_object(call, "a tool call"))
        return {**call, "type": "tool_use", "id": call.get("tooluseid", call.get("id", ""))}
    if result := fields.get("toolresult") or fields.get("functionresponse"):
        return _result(_by_key(as_object(result, "a tool result")))
    return _said_part(part)


def _said_part(part: dict[str, Any]) -> dict[str, Any]:
    """Any but a call or a result."""
    fields = _by_key(part)
    if "reasoningcontent" in fields:
        thought = _by_key(as_object(fields["reasoningcontent"], "a reasoning part")).get(
            "reasoningtext"
        )
        return (
            {**as_object(thought, "a reasoning part"), "type": "thinking"}
            if thought
            else {"type": "empty"}
        )
    if "guardcontent" in fields:
        guarded = as_object(fields["guardcontent"], "a guarded part")
        return (
            {**as_object(guarded["text"], "a guarded part"), "type": "text"}
            if "text" in guarded
            else {"type": "image"}
        )
    if "json" in fields:
        return {
            "type": "text",
            "text": json.dumps(as_json(fields, "a tool result")["json"], ensure_ascii=False),
        }
    if kind := next((key for key in _NOT_TEXT if key in fields), None):
        return {"type": kind}
    if fields and fields.keys() <= _SAYS_NOTHING:
        return {"type": "empty"}
    return {**part, "type": "thinking" if fields.get("thought") is True else "text"}


def declared_tools(tool: dict[str, Any]) -> list[dict[str, Any]]:
    """The tools in one entry of a request's list."""
    fields = _by_key(tool)
    if "functiondeclarations" in fields:
        return [
            _function(declared) for declared in as_list(fields["functiondeclarations"], "the tools")
        ]
    if "toolspec" in fields:
        return [_function(fields["toolspec"])]
    return [] if fields.keys() == {"cachepoint"} else [tool]


def _by_key(mapping: dict[Any, Any]) -> dict[str, Any]:
    """The REST APIs write ``functionCall``, and their SDKs ``function_call``."""
    return {column_key(name): value for name, value in present(mapping).items()}


def _result(result: dict[str, Any]) -> dict[str, Any]:
    content = result.get("response")
    if "content" in result:
        blocks = (
            present(as_object(block, "a tool result"))
            for block in as_list(result["content"], "a tool result")
        )
        content = [_said_part(block) for block in blocks]
    part = {"type": "tool_result", "content": content, "name": result.get("name")}
    return present({**part, "tool_use_id": result.get("tooluseid", result.get("id"))})


def _function(declared: Any) -> dict[str, Any]:
    fields = _by_key(as_object(declared, "a tool"))
    function: dict[str, Any] = {
        key: fields[key] for key in ("name", "description") if key in fields
    }
    if "inputschema" in fields:
        function["parameters"] = as_object(fields["inputschema"], "a tool's schema").get("json", {})
    elif "parametersjsonschema" in fields:
        function["parameters"] = fields["parametersjsonschema"]
    elif "parameters" in fields:
        function["parameters"] = _json_schema(fields["parameters"])
    return function


def _json_schema(schema: Any) -> Any:
    """Gemini writes the types in capitals, and its SDK every absent key as null."""
    if isinstance(schema, list):
        return [_json_schema(item) for item in schema]
    if not isinstance(schema, dict):
        return schema
    return {
        key: item.lower() if key == "type" and isinstance(item, str) else _json_schema(item)
        for key, item in schema.items()
        if item is not None
    }
