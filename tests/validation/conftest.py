import pytest

from quant.graph.workspace import Workspace


@pytest.fixture
def workspace():
    with Workspace(threads=1) as scratch:
        yield scratch
