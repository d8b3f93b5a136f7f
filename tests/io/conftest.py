import pytest

from calkit.io import load_inputs


@pytest.fixture
def load(tmp_path):
    """`load_inputs`, given the text of the files in place of their paths."""

    def run(suffix=".csv", **arguments):
        for role, content in arguments.items():
            if isinstance(content, str | bytes):
                arguments[role] = tmp_path / f"{role}{suffix}"
                arguments[role].write_bytes(content.encode() if isinstance(content, str) else content)
        return load_inputs(**arguments)

    return run
