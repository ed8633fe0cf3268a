"""These tests need CuPy and a device for it. They need no Jupyter, and no installed package."""

import pytest

import workbench as wb
from workbench.engine.devices import open_device


@pytest.fixture(scope="session", autouse=True)
def cupy(request):
    if reason := wb.devices().reason:
        (pytest.fail if request.config.getoption("--need-gpu") else pytest.skip)(reason)
    return open_device("gpu")
