import pytest

from calkit.io import load_inputs


@pytest.fixture
def load(tmp_path):
    """`load_inputs`, given files' text in place of their paths. A pair adds settings after `::`."""

    def run(suffix=".csv", **arguments):
        for role, content in arguments.items():
            content, *settings = content if isinstance(content, tuple) else (content,)
            if isinstance(content, str | bytes) and role != "node_type":
                arguments[role] = tmp_path / f"{role}{suffix}"
                arguments[role].write_bytes(content.encode() if isinstance(content, str) else content)
                arguments[role] = "::".join([str(arguments[role]), *settings])
        return load_inputs(**arguments)

    return run
