"""Quantizes one model with another tool, set up as an expert would.

    python benchmarks/peers.py PEER MODEL.onnx DATA_FOLDER OUT.onnx

ort-static   pre-processed; 7-bit weights for each channel; uint8 activations; in a transformer, only the
             MatMuls that have weights, with float outputs
ort-dynamic  the same weights, with activations quantized at run time
nncf         the mixed preset with its overflow fix, told when the model is a transformer
"""

import os
import sys
import tempfile
from collections.abc import Iterator
from pathlib import Path

os.environ.update(ORT_DISABLE_TELEMETRY="1", NNCF_CI="1")

import numpy as np
import onnx

PEERS = ("ort-static", "ort-dynamic", "nncf")


def feeds(folder: Path) -> Iterator[dict[str, np.ndarray]]:
    return (dict(np.load(path)) for path in sorted(folder.glob("*.npz")))


def is_transformer(model: onnx.ModelProto) -> bool:
    ops = [node.op_type for node in model.graph.node]
    return "Softmax" in ops and ops.count("MatMul") + ops.count("Gemm") > ops.count("Conv")


def upgraded(path: Path) -> onnx.ModelProto:
    """Neither peer can write a scale for each channel below opset 13."""
    model = onnx.load(path)
    if max(opset.version for opset in model.opset_import if opset.domain == "") >= 13:
        return model
    model = onnx.version_converter.convert_version(model, 13)
    constants = {tensor.name for tensor in model.graph.initializer}
    for value in [value for value in model.graph.input if value.name in constants]:
        model.graph.input.remove(value)
    model.ir_version = max(7, model.ir_version)
    return model


def with_onnxruntime(source: Path, data: Path, out: Path, *, dynamic: bool) -> None:
    from onnxruntime import quantization

    class Reader(quantization.CalibrationDataReader):
        remaining = feeds(data)

        def get_next(self) -> dict[str, np.ndarray] | None:
            return next(self.remaining, None)

    with tempfile.TemporaryDirectory() as folder:
        prepared, model = Path(folder, "prepared.onnx"), upgraded(source)
        transformer = is_transformer(model)
        onnx.save(model, prepared)
        del model
        quantization.quant_pre_process(prepared, prepared, skip_symbolic_shape=True)
        if dynamic:
            quantization.quantize_dynamic(prepared, out, per_channel=True, reduce_range=True)
            return
        products = ["Gemm", "MatMul"]
        quantization.quantize_static(
            prepared,
            out,
            Reader(),
            per_channel=True,
            reduce_range=True,
            activation_type=quantization.QuantType.QUInt8,
            op_types_to_quantize=products if transformer else None,
            extra_options={"MatMulConstBOnly": True, "OpTypesToExcludeOutputQuantization": products}
            if transformer
            else None,
        )


def with_nncf(source: Path, data: Path, out: Path) -> None:
    import nncf

    model, samples = upgraded(source), list(feeds(data))
    result = nncf.quantize(
        model,
        nncf.Dataset(samples),
        preset=nncf.QuantizationPreset.MIXED,
        subset_size=len(samples),
        model_type=nncf.ModelType.TRANSFORMER if is_transformer(model) else None,
        advanced_parameters=nncf.AdvancedQuantizationParameters(overflow_fix=nncf.OverflowFix.ENABLE),
    )
    onnx.save(result, out)


if __name__ == "__main__":
    if len(sys.argv) != 5 or sys.argv[1] not in PEERS:
        sys.exit(__doc__)
    paths = [Path(word) for word in sys.argv[2:]]
    if sys.argv[1] == "nncf":
        with_nncf(*paths)
    else:
        with_onnxruntime(*paths, dynamic=sys.argv[1] == "ort-dynamic")
