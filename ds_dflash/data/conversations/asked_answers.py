"""Which answers a chat asks for, where it is read as prompts."""

from collections.abc import Sequence

from ds_dflash.data.conversations.conversation import Message


def is_request_with_history(messages: Sequence[Message]) -> bool:
    """Whether it waits for an answer after earlier ones, as a line of a server's log does."""
    roles = [message["role"] for message in messages]
    return roles[-1] in ("user", "tool") and "assistant" in roles


def request_ends(messages: Sequence[Message]) -> list[int]:
    """The place of each request's last message: a user's turn, or the last of some tool results."""
    if is_request_with_history(messages):
        return [len(messages) - 1]
    roles = [message["role"] for message in messages]
    following = [*roles[1:], "assistant"]
    return [
        index
        for index in range(roles.index("user"), len(roles))
        if roles[index] == "user" or (roles[index] == "tool" and following[index] == "assistant")
    ]
