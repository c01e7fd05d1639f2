import pytest

from tests.data.helpers import read, write_lines


@pytest.fixture
def one(tmp_path):
    """Reads a file of one row."""
    return lambda row, **data: read(write_lines(tmp_path / "a.jsonl", [row]), **data)[0]
