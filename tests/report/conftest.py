import numpy as np
import pytest
from judged_models import detector, quantized_pair, samples

from quant.validation.command import validate
from quant.validation.goal import Goal

HOSTILE = '<img src=x onerror="alert(1)">\x1b[31m{{7*7}}"&'


@pytest.fixture(scope="session")
def hostile():
    return HOSTILE


@pytest.fixture(scope="session")
def report(tmp_path_factory):
    """A failing report on two devices, whose worst node and samples have names that try to be markup."""
    folder = tmp_path_factory.mktemp("report")
    model = detector()
    model.graph.node[-1].name = HOSTILE
    (folder / "data").mkdir()
    for index, feed in enumerate(samples(model, 4)):
        np.savez(folder / "data" / f"<b>{index}.npz", **feed)
    quantized, reference = quantized_pair(model, folder)
    goal = Goal(max_drop=1, metric=lambda sample: float(sample.outputs[0][..., 4:].mean()))
    return validate(quantized, reference, folder / "data", devices="cpu,tensorrt", goal=goal, command=HOSTILE)
