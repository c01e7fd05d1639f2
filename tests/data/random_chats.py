"""Seeded chats with all that a template may treat in its own way."""

from tests.data.helpers import assistant, user

WORDS = ("a", "the", "rows", "Zoë", "42", ".", " ", "  ", "\n", "\n\n", "<", ">", "|", "世界", "/think", "/no_think")
PARAMETERS = {"type": "object", "properties": {"city": {"type": "string", "description": "Where."}}}
TOOLS = [
    {"type": "function", "function": {"name": name, "description": "Looks it up.", "parameters": PARAMETERS}}
    for name in ("weather", "clock")
]


def random_chat(rng, tokenizer, turns):
    """Each oddity is absent from most chats and rare in the rest, so that it also comes first late in a long one."""
    controls = sorted(tokenizer.get_added_vocab())
    odd = ("control", "field", "tags", "call", "weight", "ids", "system", "twice", "empty")
    rates = {name: rng.choice([0, 0, 0, 0.15, 0.7]) for name in odd}

    def happens(name):
        return rng.random() < rates[name]

    def text():
        words = rng.choices(WORDS, k=rng.randint(1, 6))
        if happens("control"):
            words.insert(rng.randint(0, len(words)), rng.choice(controls))
        return rng.choice(["", " "]).join(words)

    def answer(**more):
        content = "" if happens("empty") else text()
        if happens("field"):
            more["reasoning_content"] = text()
        elif happens("tags"):
            content = f"<think>\n{text()}\n</think>\n\n{content}"
        if happens("weight"):
            more["weight"] = 0
        if happens("ids"):
            more["token_ids"] = tokenizer.encode(content + rng.choice(controls), add_special_tokens=False)
        return assistant(content, **more)

    messages = [{"role": "system", "content": text()}] * (rng.random() < 0.5) + [assistant("Hi")] * (rng.random() < 0.1)
    for _ in range(turns):
        if happens("system") and rng.random() < 0.3:
            messages.append({"role": "system", "content": text()})
        messages.append(user(text()))
        while happens("call"):
            name, key = rng.choice(["weather", "clock"]), f"call{len(messages):05}"
            call = {"id": key, "type": "function", "function": {"name": name, "arguments": {"city": text()}}}
            messages += [
                answer(tool_calls=[call]),
                {"role": "tool", "name": name, "tool_call_id": key, "content": text()},
            ]
        messages += [answer() for _ in range(1 + (happens("twice") and rng.random() < 0.3))]
    return {"messages": messages, "tools": TOOLS if rates["call"] and rng.random() < 0.7 else None}
