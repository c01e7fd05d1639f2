"""Why a turn that the target has written for the user is of no use."""

import re
import unicodedata
from collections import Counter
from collections.abc import Sequence
from enum import StrEnum

_ANSWER_OPENING = re.compile(
    r"\W*(?:(?:sure|certainly|of course|absolutely)[,.!]|here(?:\Ws| is| are) (?:the|an?|some) "
    r"(?:\w+ )?(?:answer|solution|step|example|way|tip)|the (?:final |correct )?answer is|"
    r"answer:|solution:|step 1|to (?:solve|find|determine|calculate|answer) |as an ai|"
    r"i(?:\Wm| am) sorry, but|i(?:\Wd| would) be (?:happy|glad) to|great question|"
    r"i(?:\Wm| am) here to help|<think>|<tool_call>|"
    r"(?:hello|hi)\W+how (?:can|may) i (?:help|assist))",
    re.IGNORECASE,
)
"""How assistants begin in English. ``_echoes`` and ``_asks_nothing`` suit other languages."""
# Chinese, Japanese and Thai have no spaces, so there each pair of characters counts as a word.
_UNSPACED = "\u0e00-\u0e7f\u3040-\u30ff\u4e00-\u9fff"
_WORD = re.compile(rf"[{_UNSPACED}]{{1,2}}|[^\W{_UNSPACED}]+")
_QUESTION_MARK = re.compile("[?\N{FULLWIDTH QUESTION MARK}\N{ARABIC QUESTION MARK}]")
_LOOP_WORDS = 4
_MIN_LOOP_WORDS = 16
_MAX_REPEATED_SHARE = 0.5
_MIN_OWN_WORDS = 6
_MAX_ECHOED_SHARE = 0.7
_LETTERS_SAMPLED = 200


class Fault(StrEnum):
    """The values are stored with the tries, and follow a count in messages."""

    DUPLICATE = "duplicates"
    EMPTY = "empty"
    ENDLESS = "never ended"
    LOOP = "loops"
    ANSWER = "answers or copies"
    LANGUAGE = "in another language"
    MARKUP = "with special tokens or broken characters"
    REFUSED = "refused"


def find_fault(text: str, shown: Sequence[str]) -> Fault | None:
    """Judge a turn that has ended. ``shown`` are the real ones that it was written from."""
    words = _words(text)
    if not words:
        return Fault.EMPTY
    if "\N{REPLACEMENT CHARACTER}" in text:
        return Fault.MARKUP
    # What the user's own prompts do is no fault.
    if _loops(words) and not any(_loops(_words(each)) for each in shown):
        return Fault.LOOP
    if _ANSWER_OPENING.match(text) and not any(map(_ANSWER_OPENING.match, shown)):
        return Fault.ANSWER
    if _echoes(words, shown) or _asks_nothing(text, shown):
        return Fault.ANSWER
    if shown and main_script(text) not in map(main_script, shown):
        return Fault.LANGUAGE
    return None


def main_script(text: str) -> str:
    """The script of most letters, by the first word of their names in Unicode, such as LATIN."""
    letters = [each for each in text[:_LETTERS_SAMPLED] if each.isalpha()]
    if text.isascii() or not letters:
        return "LATIN"
    scripts = Counter(unicodedata.name(each, "").partition(" ")[0] for each in letters)
    # Japanese mixes these with Chinese characters, in any proportion.
    if scripts["HIRAGANA"] or scripts["KATAKANA"]:
        return "KANA"
    return scripts.most_common(1)[0][0]


def _words(text: str) -> list[str]:
    return _WORD.findall(text.casefold())


def _loops(words: list[str]) -> bool:
    """Whether most runs of a few words have occurred before."""
    if len(words) < _MIN_LOOP_WORDS:
        return False
    starts = range(len(words) - _LOOP_WORDS + 1)
    distinct = {tuple(words[start : start + _LOOP_WORDS]) for start in starts}
    return 1 - len(distinct) / len(starts) > _MAX_REPEATED_SHARE


def _asks_nothing(text: str, shown: Sequence[str]) -> bool:
    """Whether the examples are all questions, and the turn has none."""
    are_questions = len(shown) > 1 and all(map(_QUESTION_MARK.search, shown))
    return are_questions and not _QUESTION_MARK.search(text)


def _echoes(words: list[str], shown: Sequence[str]) -> bool:
    """Whether the turn has most of the words that set one example apart from the others.

    An answer to that example has them, and so has a copy of it. A form that all share does not.
    """
    if len(shown) < 2:
        return False
    vocabularies = [set(_words(each)) for each in shown]
    examples_with = Counter(word for vocabulary in vocabularies for word in vocabulary)
    for vocabulary in vocabularies:
        own = {word for word in vocabulary if examples_with[word] == 1}
        echoed = own.intersection(words)
        if len(own) >= _MIN_OWN_WORDS and len(echoed) > _MAX_ECHOED_SHARE * len(own):
            return True
    return False
