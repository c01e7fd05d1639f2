"""What each try is to be like: some real examples, or without those a task and a topic."""

import json
import random
from collections import defaultdict
from dataclasses import dataclass, field
from typing import Any

from ds_dflash.data.conversations.conversation import Message
from ds_dflash.data.real_prompts import Example
from ds_dflash.generation.synthetic.faults import main_script

_EXAMPLES_SHOWN = 3
_MAX_FOLLOW_UPS = 3
_BROAD_FOLLOW_UPS = (0, 0, 0, 0, 0, 0, 1, 2)
"""Without examples, a try's number of follow-up turns is drawn from these."""
_TASKS = (
    "a factual question about {}",
    "a request to explain an idea in {}",
    "a request for practical advice on {}",
    "a request for step-by-step instructions related to {}",
    "a request to compare two things in {}",
    "a request for a list of ideas related to {}",
    "a request for a plan related to {}",
    "a request for a story or a poem about {}",
    "a request to draft an email or an article about {}",
    "a request to rewrite or summarize a short text about {}, with that text",
    "a request to translate a few sentences about {}, with those sentences",
    "a math word problem about {}",
    "a logic puzzle about {}",
    "a request for Python code related to {}",
    "a request for JavaScript, SQL or shell code related to {}",
    "a request to find the bug in a short program related to {}, with its code",
    "a request for a table or JSON about {}",
    "a request to play a role in a scene about {}",
)
_TOPICS = (
    "agriculture, algebra, algorithms, ancient history, animals, architecture, art, astronomy, "
    "biology, books, business, careers, cars, chemistry, climate, computer networks, cooking, "
    "customer service, data analysis, databases, economics, education, electronics, energy, "
    "engineering, ethics, family life, fashion, films, fitness, friendship, games, gardening, "
    "geography, geometry, government, health, home repair, languages, law, machine learning, "
    "marketing, medicine, modern history, music, mythology, office work, operating systems, "
    "personal finance, philosophy, photography, physics, probability, psychology, religion, "
    "shopping, social media, sports, statistics, travel, weather, web development"
)


@dataclass(frozen=True)
class Brief:
    """What one try is shown, and what its prompt keeps."""

    shown: list[str] = field(default_factory=list)
    """Real first turns. The prompt keeps the system messages, tools and arguments of the last."""
    wish: str = ""
    """Without examples, the kind of message to write."""
    follow_ups: int = 0
    system: list[Message] = field(default_factory=list)
    tools: list[dict[str, Any]] | None = None
    template_args: dict[str, Any] = field(default_factory=dict)

    def record(self, turns: list[str]) -> dict[str, Any]:
        """The line of prompts.jsonl for these user turns."""
        users = [{"role": "user", "content": turn} for turn in turns]
        record: dict[str, Any] = {"messages": [*self.system, *users]}
        if self.tools:
            record["tools"] = self.tools
        if self.template_args:
            record["chat_template_kwargs"] = self.template_args
        return record


class Briefs:
    """Gives each try its brief, by its number. ``system`` is ``data.system``."""

    def __init__(self, examples: list[Example], system: str | None, seed: int) -> None:
        self._examples = examples
        self._system = [{"role": "system", "content": system}] if system else []
        self._seed = seed
        self._scripts = [main_script(example.turns[0]) for example in examples]
        self._settings = [
            json.dumps([example.system, example.tools, example.template_args], default=str)
            for example in examples
        ]
        self._by_script = defaultdict[str, list[int]](list)
        self._by_kind = defaultdict[tuple[str, str], list[int]](list)
        for index, script in enumerate(self._scripts):
            self._by_script[script].append(index)
            self._by_kind[script, self._settings[index]].append(index)

    def __getitem__(self, number: int) -> Brief:
        rng = random.Random(f"{self._seed} {number}")
        return self._like_examples(number, rng) if self._examples else self._broad(rng)

    def _like_examples(self, number: int, rng: random.Random) -> Brief:
        # The examples take turns, so that each kind keeps its share.
        index = number % len(self._examples)
        example = self._examples[index]
        script = self._scripts[index]
        alike = self._by_kind[script, self._settings[index]]
        if len(alike) == 1:
            # A model that is shown one example alone tends to copy it.
            alike = self._by_script[script]
        drawn = rng.sample(alike, min(_EXAMPLES_SHOWN, len(alike)))
        others = [other for other in drawn if other != index][: _EXAMPLES_SHOWN - 1]
        return Brief(
            shown=[self._examples[each].turns[0] for each in (*others, index)],
            follow_ups=min(len(example.turns) - 1, _MAX_FOLLOW_UPS),
            system=example.system,
            tools=example.tools,
            template_args=example.template_args,
        )

    def _broad(self, rng: random.Random) -> Brief:
        topic = rng.choice(_TOPICS.split(", "))
        if self._system:
            topic = "the assistant's own field"
        return Brief(
            wish=rng.choice(_TASKS).format(topic),
            follow_ups=rng.choice(_BROAD_FOLLOW_UPS),
            system=self._system,
        )
