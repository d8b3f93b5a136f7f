import warnings

import pytest
import torch

import calkit


@pytest.fixture(autouse=True)
def native_backend():
    """A test here must not pass by falling back on plain torch."""
    with calkit.use_backend("native"):
        yield


@pytest.fixture
def count_waits():
    """Runs a function; returns its result, and how often it made the host wait for the GPU."""

    def count(function):
        with warnings.catch_warnings(record=True, action="always") as caught:
            torch.cuda.set_sync_debug_mode("warn")
            try:
                result = function()
            finally:
                torch.cuda.set_sync_debug_mode("default")
        return result, sum("called a synchronizing" in str(warning.message) for warning in caught)

    return count
