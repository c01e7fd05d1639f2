"""A row or cell past a limit is refused by name. tests/stress/data_limits.py measures how quickly."""

import pytest

from tests.data.helpers import assistant, user
from tests.stress.data_limits import CASES, refusal


@pytest.mark.parametrize("name", [name for name, case in CASES.items() if case.quick])
def test_the_limit_is_named(tmp_path, name):
    case = CASES[name]
    case.write(tmp_path / case.file)
    assert case.refusal in refusal(tmp_path / case.file)


def test_long_text_in_a_python_literal_is_within_the_limit(one):
    messages = [user('It\'s [1, 2], "quoted" \\ \n' * 50_000), assistant("")]
    assert one({"messages": repr(messages)}).messages == messages
