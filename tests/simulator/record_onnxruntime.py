"""Records what ONNX Runtime computes on another CPU, for test_against_onnxruntime.py.

    python tests/simulator/record_onnxruntime.py x86-avx2 qemu-x86_64 -cpu Haswell "$(which python)"
    python tests/simulator/record_onnxruntime.py arm64 qemu-aarch64 -cpu neoverse-n1 ARM_PYTHON

The words after the profile start a Python on that CPU. It needs only numpy and onnxruntime.
"""

import os
import subprocess
import sys
import tempfile
from pathlib import Path

os.environ["ORT_DISABLE_TELEMETRY"] = "1"

import numpy as np
import onnxruntime as ort

HERE = Path(__file__).resolve().parent


def record(profile, command):
    sys.path.append(str(HERE.parent))
    from qdq_cases import ARITHMETIC

    with tempfile.TemporaryDirectory() as folder:
        for name, case in ARITHMETIC.items():
            Path(folder, f"{name}.onnx").write_bytes(case.model().SerializeToString())
            np.savez(Path(folder, name), **case.feed())
        subprocess.run([*command, __file__, "--run", folder, HERE / "recorded" / profile], check=True)


def run_models(folder, target):
    outputs = {"onnxruntime_version": np.array(ort.__version__)}
    for path in sorted(Path(folder).glob("*.onnx")):
        (outputs[path.stem],) = ort.InferenceSession(path).run(None, dict(np.load(path.with_suffix(".npz"))))
    np.savez_compressed(target, **outputs)


if __name__ == "__main__":
    if sys.argv[1] == "--run":
        run_models(*sys.argv[2:])
    else:
        record(sys.argv[1], sys.argv[2:])
