"""Outputs appear whole or not at all, and never in place of an input."""

import errno
import os
import shutil
import signal
import subprocess
import sys
from pathlib import Path

import pytest

from quant.errors import InputError
from quant.files import Staging, sidecar


def contents(folder):
    return {path.name: path.read_text() for path in folder.iterdir()}


@pytest.fixture
def outputs(tmp_path):
    """A model and its report from an earlier run."""
    (tmp_path / "out").mkdir()
    paths = [tmp_path / "out" / "model.onnx", tmp_path / "out" / "report.json"]
    for path in paths:
        path.write_text("old")
    return paths


def stage_all(staging, outputs):
    for path in outputs:
        staging.path(path).write_text("new")


def test_outputs_appear_together_with_their_weights(outputs):
    with Staging(outputs, []) as staging:
        stage_all(staging, outputs)
        sidecar(staging.path(outputs[0])).write_text("weights")
        assert contents(outputs[0].parent) == {"model.onnx": "old", "report.json": "old"}
        staging.publish()
    assert contents(outputs[0].parent) == {
        "model.onnx": "new",
        "model.onnx.data": "weights",
        "report.json": "new",
    }


def test_ctrl_c_spares_the_earlier_outputs(outputs):
    with pytest.raises(KeyboardInterrupt), Staging(outputs, []) as staging:
        stage_all(staging, outputs)
        raise KeyboardInterrupt
    assert contents(outputs[0].parent) == {"model.onnx": "old", "report.json": "old"}


def test_ctrl_c_between_two_renames_waits(outputs, monkeypatch):
    replace = Path.replace

    def interrupted(source, target):
        replace(source, target)
        signal.raise_signal(signal.SIGINT)

    monkeypatch.setattr(Path, "replace", interrupted)
    previous = signal.signal(signal.SIGINT, signal.default_int_handler)
    with pytest.raises(KeyboardInterrupt), Staging(outputs, []) as staging:
        stage_all(staging, outputs)
        staging.publish()
    signal.signal(signal.SIGINT, previous)
    assert contents(outputs[0].parent) == {"model.onnx": "new", "report.json": "new"}


def test_a_kill_leaves_nothing_beside_the_outputs(outputs, tmp_path):
    script = """import os, sys
from quant.files import Staging
with Staging([sys.argv[1]], []) as staging:
    staging.path(sys.argv[1]).write_text("half")
    os._exit(9)"""
    done = subprocess.run(
        [sys.executable, "-c", script, outputs[0]], env={**os.environ, "TMPDIR": str(tmp_path)}
    )
    assert done.returncode == 9
    assert contents(outputs[0].parent) == {"model.onnx": "old", "report.json": "old"}


def test_a_disk_that_fills_on_the_last_file_spares_all_earlier_outputs(outputs, monkeypatch):
    move = shutil.move

    def filling(source, folder):
        moved = move(source, folder)
        if source.suffix == ".json":
            raise OSError(errno.ENOSPC, "No space left on device")
        return moved

    monkeypatch.setattr(shutil, "move", filling)
    with pytest.raises(InputError, match=r"report\.json: No space left"), Staging(outputs, []) as staging:
        stage_all(staging, outputs)
        staging.publish()
    assert contents(outputs[0].parent) == {"model.onnx": "old", "report.json": "old"}


@pytest.mark.parametrize("route", ["same", "dots", "symbolic link", "hard link", "linked folder"])
def test_an_input_cannot_be_overwritten(outputs, tmp_path, route):
    source, link = outputs[0], tmp_path / "link"
    if route == "hard link":
        link.hardlink_to(source)
    else:
        link.symlink_to(source.parent if route == "linked folder" else source)
    routes = {
        "same": source,
        "dots": source.parent / "../out/model.onnx",
        "linked folder": link / source.name,
    }
    with pytest.raises(InputError, match="overwrite the input"):
        Staging([routes.get(route, link)], [source])


def test_new_weights_cannot_overwrite_the_inputs(outputs):
    weights = sidecar(outputs[0])
    weights.write_text("input")
    with pytest.raises(InputError, match="overwrite the input"), Staging(outputs, [weights]) as staging:
        stage_all(staging, outputs)
        sidecar(staging.path(outputs[0])).write_text("weights")
        staging.publish()
    assert (weights.read_text(), outputs[0].read_text()) == ("input", "old")


def test_a_data_folder_takes_outputs_but_keeps_its_samples(outputs):
    folder = outputs[0].parent
    (folder / "00.npz").write_text("sample")
    with Staging(outputs, [folder]), pytest.raises(InputError, match="overwrite the input"):
        Staging([folder / "00.npz"], [folder])


@pytest.mark.parametrize(
    ("names", "message"),
    [
        (["absent/a.onnx"], "no folder"),
        (["out"], "is a folder"),
        (["a", "out/../a"], "two outputs"),
        (["x" * 300], "too long"),
    ],
)
def test_an_unusable_path_is_refused_at_once(outputs, tmp_path, names, message):
    with pytest.raises(InputError, match=message):
        Staging([tmp_path / name for name in names], [])


def test_an_output_that_is_a_link_is_written_through(outputs, tmp_path):
    link = tmp_path / "latest.onnx"
    link.symlink_to(outputs[0])
    with Staging([link], []) as staging:
        stage_all(staging, [link])
        staging.publish()
    assert link.is_symlink() and outputs[0].read_text() == "new"
