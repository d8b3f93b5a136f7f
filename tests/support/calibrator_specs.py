import pytest

import calkit

ENTRIES = {entry.name: entry for entry in calkit.Registry().entries("calibrator")}


@pytest.fixture(params=ENTRIES)
def spec(request):
    """Every registered calibrator, briefly fitted."""
    name = request.param
    return f"{name}:max_epochs=5" if hasattr(calkit.calibrator(name), "max_epochs") else name
