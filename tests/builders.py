"""Small graphs and data for tests."""

import numpy as np
import onnx
import onnxruntime as ort


def build(signature_and_body, opset=17, **initializers):
    """A model from ONNX's text syntax, with keyword arrays as its initializers."""
    header = f'<ir_version: 10, opset_import: ["": {opset}, "com.microsoft": 1]> test '
    model = onnx.parser.parse_model(header + signature_and_body)
    if "com.microsoft" not in signature_and_body:
        del model.opset_import[1]
    model.graph.initializer.extend(
        onnx.numpy_helper.from_array(np.asarray(array), name) for name, array in initializers.items()
    )
    return model


def saved(model, path):
    onnx.save(model, path)
    return path


def gaussian(seed, *shape, scale=1.0):
    return np.random.default_rng(seed).normal(0, scale, shape).astype(np.float32)


def run_in_onnxruntime(model, feed):
    source = model.SerializeToString() if isinstance(model, onnx.ModelProto) else str(model)
    options = ort.SessionOptions()
    options.log_severity_level = 3
    return ort.InferenceSession(source, options).run(None, feed)


def snr_db(expected, actual):
    expected, actual = np.asarray(expected, float), np.asarray(actual, float)
    return 10 * np.log10(np.square(expected).sum() / (np.square(expected - actual).sum() + 1e-30))
