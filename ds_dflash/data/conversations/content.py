"""Reading a message's content, its tool calls, and a request's tool definitions.

Content is text or a list of *parts*, such as a text, an image or a tool call (unrelated to a
source's parts). OpenAI's and Anthropic's parts have a ``type``. Gemini's and Bedrock's show their
kind by the name of a key, and are first converted to parts with a ``type``.
"""

import json
from dataclasses import dataclass, field
from typing import Any

from ds_dflash.data.conversations.conversation import Message, text_part
from ds_dflash.data.conversations.image_parts import IMAGE_TYPES, read_image_part, unsupported_part
from ds_dflash.data.conversations.values import (
    as_json,
    as_list,
    as_object,
    as_text,
    first_of,
    normalise_keys,
    one_or_many,
    parse_cell,
)
from ds_dflash.data.files.records import RecordError, column_key

REASONING_KEYS = ("reasoning_content", "reasoning", "thinking")
_TEXT_KEYS = ("text", "value", "content")
_MEDIA_PART_KEYS = (
    "audio",
    "video",
    "document",
    "executablecode",
    "codeexecutionresult",
)
# A part with only these has no text: Bedrock's marker for prompt caching, and Gemini's marks on
# reasoning.
_EMPTY_PART_KEYS = {"cachepoint", "thoughtsignature", "thought"}


@dataclass
class Content:
    """The parts of one message, sorted by their kind."""

    texts: list[str] = field(default_factory=list)
    reasoning: str = ""
    calls: list[dict[str, Any]] = field(default_factory=list)
    results: list[Message] = field(default_factory=list)
    """The results of tools, which Anthropic puts inside the user's message."""
    images: list[tuple[int, dict[str, Any]]] = field(default_factory=list)
    """The reference to each image, after the number of texts that are before it."""

    @property
    def text(self) -> str:
        """The text parts, joined as vLLM joins those of a request's message."""
        return "\n".join(self.texts)

    def as_message(self, role: str) -> Message:
        """Make a message of the texts and images."""
        message: Message = {"role": role, "content": self.text}
        if self.images:
            parts = list(map(text_part, self.texts))
            for texts_before, image in reversed(self.images):
                parts.insert(texts_before, image)
            message["parts"] = parts
        return message


def read_content(value: Any, inside_result: bool = False) -> Content:
    """Read text or a list of parts. Raises ``MediaError`` for audio or any other unknown part.

    ``inside_result`` says that this is the content of a tool's result, which cannot hold another.
    """
    if not isinstance(value, list):
        return Content([] if value is None else [as_text(value, "a message's content")])
    content = Content()
    thoughts = []
    for given in as_list(value, "a message's content"):
        part = _typed_part(given)
        kind = as_text(part["type"], "a part's type").lower()
        if part.get("train") is False or part.get("weight") == 0:
            raise RecordError("a part of a message is masked, and only whole messages can be")
        if kind in ("text", "input_text", "output_text", "refusal"):
            content.texts.append(as_text(first_of(part, (*_TEXT_KEYS, "refusal")), "a text part"))
        elif kind in (*REASONING_KEYS, "reasoning_text"):
            thoughts.append(read_reasoning(first_of(part, (kind, *_TEXT_KEYS))))
        elif kind in IMAGE_TYPES:
            content.images.append((len(content.texts), read_image_part(part)))
        elif kind in ("tool_use", "tool_call"):
            content.calls += read_calls(part.get("value", part))
        elif kind == "tool_result" and not inside_result:
            # Only Gemini's results, which have no type of their own, name their tool.
            content.results.append(_tool_message(part, has_name="type" not in given))
        # Redacted thinking is encrypted, so it holds no text.
        elif kind not in ("redacted_thinking", "empty"):
            raise unsupported_part(kind)
    content.reasoning = "".join(thoughts)
    return content


def _tool_message(part: dict[str, Any], has_name: bool) -> Message:
    message = read_tool_result(first_of(part, _TEXT_KEYS)).as_message("tool")
    if "tool_use_id" in part:
        message["tool_call_id"] = as_text(part["tool_use_id"], "'tool_use_id'")
    if has_name and "name" in part:
        message["name"] = as_text(part["name"], "a tool result's name")
    return message


def read_reasoning(value: Any) -> str:
    """Read reasoning that is text or, as Mistral's is, a list of text parts."""
    parts = as_list(value, "the reasoning") if isinstance(value, list) else [value]
    texts = (
        first_of(part, (*_TEXT_KEYS, "thinking")) if isinstance(part, dict) else part
        for part in parts
    )
    return "".join(as_text(text, "the reasoning") for text in texts)


def read_tool_result(value: Any) -> Content:
    """Read a tool's result, which is text, parts with texts and images, or any other JSON value."""
    is_parts = isinstance(value, list) and all(
        isinstance(part, dict) and "type" in part for part in value
    )
    if isinstance(value, dict | bool | list) and not is_parts:
        # This only checks the value: it raises if JSON cannot hold it, or if it is too deep.
        as_json({"result": value}, "a tool result")
        return Content([json.dumps(value, ensure_ascii=False)])
    content = read_content(value, inside_result=True)
    return Content(content.texts, images=content.images)


def read_calls(value: Any) -> list[dict[str, Any]]:
    """Read one tool call or a list of them into OpenAI's form, with the arguments as an object."""
    calls = []
    for item in one_or_many(value, "a tool call"):
        call = normalise_keys(as_object(item, "a tool call"))
        given = normalise_keys(as_object(call.get("function", call), "a tool call"))
        name = as_text(given.get("name"), "a tool call's name")
        what = "a tool call's 'arguments'"
        arguments = first_of(given, ("arguments", "parameters", "input", "args"))
        # The API gives the arguments as JSON text, which some loggers encode a second time. So they
        # are parsed twice: here, and in as_json.
        arguments = parse_cell(arguments or {}, what)
        function = {"name": name, "arguments": as_json(arguments or {}, what)}
        call_id = as_text(call.get("call_id", call.get("id", "")), "a tool call's id")
        calls.append({"id": call_id, "type": "function", "function": function})
    return calls


def _by_column_key(mapping: dict[Any, Any]) -> dict[str, Any]:
    """Unify the keys of an object: REST APIs write ``functionCall`` and SDKs ``function_call``."""
    return {column_key(name): value for name, value in normalise_keys(mapping).items()}


def _typed_part(given: Any) -> dict[str, Any]:
    """Convert a part of any API to one with a ``type``."""
    if not isinstance(given, dict):
        return {"type": "text", "text": given}
    part = normalise_keys(given)
    if "type" in part:
        return part
    keyed = _by_column_key(part)
    call = keyed.get("tooluse") or keyed.get("functioncall")
    if call:
        call = _by_column_key(as_object(call, "a tool call"))
        return {**call, "type": "tool_use", "id": call.get("tooluseid", call.get("id", ""))}
    result = keyed.get("toolresult") or keyed.get("functionresponse")
    if result:
        return _typed_result(_by_column_key(as_object(result, "a tool result")))
    return _typed_content(part)


def _typed_result(result: dict[str, Any]) -> dict[str, Any]:
    """Convert Gemini's ``functionResponse`` or Bedrock's ``toolResult``."""
    content = result.get("response")
    if "content" in result:
        content = [
            _typed_content(normalise_keys(as_object(block, "a tool result")))
            for block in as_list(result["content"], "a tool result")
        ]
    elif result.get("parts"):
        # Gemini has the images of a result beside it.
        texts = [] if content is None else [text_part(read_tool_result(content).text)]
        content = [*texts, *map(_typed_media, as_list(result["parts"], "a tool result"))]
    part = {
        "type": "tool_result",
        "content": content,
        "name": result.get("name"),
        "tool_use_id": result.get("tooluseid", result.get("id")),
    }
    return normalise_keys(part)


def _typed_content(part: dict[str, Any]) -> dict[str, Any]:
    """Convert a part of Gemini or Bedrock that is neither a tool's call nor its result."""
    keyed = _by_column_key(part)
    if "reasoningcontent" in keyed:
        reasoning = _by_column_key(as_object(keyed["reasoningcontent"], "a reasoning part"))
        if not reasoning.get("reasoningtext"):
            return {"type": "empty"}
        return {**as_object(reasoning["reasoningtext"], "a reasoning part"), "type": "thinking"}
    # Bedrock wraps a text or an image in `guardContent` to have its guardrails check it.
    if "guardcontent" in keyed:
        guarded = as_object(keyed["guardcontent"], "a guarded part")
        if "text" not in guarded:
            return {**guarded, "type": "image"}
        return {**as_object(guarded["text"], "a guarded part"), "type": "text"}
    if "json" in keyed:
        # This only checks the value: it raises if JSON cannot hold it, or if it is too deep.
        as_json(keyed, "a tool result")
        return {"type": "text", "text": json.dumps(keyed["json"], ensure_ascii=False)}
    if "image" in keyed or "imageurl" in keyed:
        return {**part, "type": "image"}
    if "inlinedata" in keyed or "filedata" in keyed:
        return _typed_media(part)
    for key in _MEDIA_PART_KEYS:
        if key in keyed:
            return {"type": key}
    if keyed and keyed.keys() <= _EMPTY_PART_KEYS:
        return {"type": "empty"}
    return {**part, "type": "thinking" if keyed.get("thought") is True else "text"}


def _typed_media(part: Any) -> dict[str, Any]:
    """Convert Gemini's ``inlineData`` or ``fileData``, whose MIME type says what it holds."""
    keyed = _by_column_key(as_object(part, "a part"))
    media = _by_column_key(as_object(keyed.get("inlinedata", keyed.get("filedata")), "a part"))
    mime_type = as_text(media.get("mimetype", "image/"), "a MIME type").lower()
    return {**media, "type": "image" if mime_type.startswith("image/") else mime_type}


def read_tools(value: Any) -> list[dict[str, Any]] | None:
    """Read a request's tools into the form that an OpenAI-compatible server gives the template."""
    tools = []
    for item in one_or_many(value, "the tools"):
        tools += [_openai_tool(tool) for tool in _declared_tools(as_json(item, "a tool"))]
    return tools or None


def _declared_tools(item: dict[str, Any]) -> list[dict[str, Any]]:
    """List the tools in one item of a request's tools.

    Gemini's item holds several. Bedrock's ``cachePoint``, a marker for prompt caching, holds none.
    """
    keyed = _by_column_key(item)
    if "functiondeclarations" in keyed:
        return [
            _function_definition(each)
            for each in as_list(keyed["functiondeclarations"], "the tools")
        ]
    if "toolspec" in keyed:
        return [_function_definition(keyed["toolspec"])]
    return [] if keyed.keys() == {"cachepoint"} else [item]


def _function_definition(declaration: Any) -> dict[str, Any]:
    """Convert Gemini's function declaration or Bedrock's ``toolSpec``."""
    keyed = _by_column_key(as_object(declaration, "a tool"))
    function: dict[str, Any] = {key: keyed[key] for key in ("name", "description") if key in keyed}
    if "inputschema" in keyed:
        function["parameters"] = as_object(keyed["inputschema"], "a tool's schema").get("json", {})
    elif "parametersjsonschema" in keyed:
        function["parameters"] = keyed["parametersjsonschema"]
    elif "parameters" in keyed:
        function["parameters"] = _json_schema(keyed["parameters"])
    return function


def _json_schema(schema: Any) -> Any:
    """Convert Gemini's schema, which has types in capitals and, from its SDK, nulls."""
    if isinstance(schema, list):
        return [_json_schema(item) for item in schema]
    if not isinstance(schema, dict):
        return schema
    converted = {key: _json_schema(item) for key, item in schema.items() if item is not None}
    if isinstance(converted.get("type"), str):
        converted["type"] = converted["type"].lower()
    return converted


def _openai_tool(tool: dict[str, Any]) -> dict[str, Any]:
    """Wrap a bare function, or Anthropic's tool, as OpenAI does."""
    if "input_schema" in tool:
        described = {key: tool[key] for key in ("name", "description") if key in tool}
        tool = described | {"parameters": tool["input_schema"]}
    if "name" in tool and "function" not in tool:
        return {"type": "function", "function": tool}
    return tool
