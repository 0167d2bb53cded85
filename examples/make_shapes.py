"""Make the example: draw shapes, train a small CNN on them in NumPy, and save it with labelled samples.

python examples/make_shapes.py [FOLDER]
"""

import sys
from pathlib import Path

import numpy as np
import onnx
from numpy.lib.stride_tricks import sliding_window_view
from onnx import helper, numpy_helper

CLASSES = ("disc", "square", "triangle", "ring", "frame", "cross")
SIDE = 24
LAYERS = ((16, 2), (32, 1), (64, 2), (96, 2))  # channels and stride of each 3x3 convolution
STEPS, BATCH, LEARNING_RATE = 1200, 48, 4e-3
SAVED_SAMPLES = 512


def draw(rng, count):
    """Noisy images [count, SIDE, SIDE, 1] from 0 to 1, each of one shape at any place, size and angle."""
    labels = rng.integers(len(CLASSES), size=count)

    def uniform(low, high):
        return rng.uniform(low, high, (count, 1, 1))

    y, x = np.mgrid[:SIDE, :SIDE] - (SIDE - 1) / 2
    radius = uniform(5, 8.5)
    point = (x - uniform(-3, 3) + 1j * (y - uniform(-3, 3))) * np.exp(1j * uniform(0, 2 * np.pi)) / radius
    u, v = np.abs(point.real), np.abs(point.imag)
    disc, square = np.abs(point) - 1, np.maximum(u, v) - 0.85
    triangle = np.maximum(0.866 * u + 0.5 * point.imag, -point.imag) - 0.6
    cross = np.maximum(np.minimum(u, v) - 0.3, np.maximum(u, v) - 1.05)
    outside = np.stack([disc, square, triangle, np.abs(disc + 0.2) - 0.2, np.abs(square + 0.2) - 0.2, cross])
    ink = np.clip(0.5 - outside[labels, np.arange(count)] * radius, 0, 1)
    images = uniform(0.05, 0.3) + ink * uniform(0.35, 0.65) + rng.normal(0, 0.07, ink.shape)
    return (np.round(images.clip(0, 1) * 64) / 64).astype(np.float32)[..., None], labels


def forward(parameters, images):
    """The logits, and each convolution's patches [n, height, width, 9 * inputs] and output."""
    trace, maps = [], images
    for (weight, bias), (_, stride) in zip(parameters[:-1], LAYERS, strict=True):
        padded = np.pad(maps, ((0, 0), (1, 1), (1, 1), (0, 0)))
        windows = sliding_window_view(padded, (3, 3), (1, 2))[:, ::stride, ::stride]
        patches = windows.transpose(0, 1, 2, 4, 5, 3).reshape(-1, len(weight))
        maps = np.maximum(patches @ weight + bias, 0).reshape(*windows.shape[:3], -1)
        trace.append((patches, maps))
    weight, bias = parameters[-1]
    return maps.mean((1, 2)) @ weight + bias, trace


def gradients(parameters, images, labels):
    """Of the mean cross-entropy, in the order of `parameters`."""
    logits, trace = forward(parameters, images)
    odds = np.exp(logits - logits.max(1, keepdims=True))
    error = (odds / odds.sum(1, keepdims=True) - np.eye(len(CLASSES), dtype=np.float32)[labels]) / len(labels)
    last = trace[-1][1]
    found = [(last.mean((1, 2)).T @ error, error.sum(0))]
    error = (error @ parameters[-1][0].T)[:, None, None] / last.shape[1] ** 2
    for layer in reversed(range(len(LAYERS))):
        (patches, maps), (channels, stride) = trace[layer], LAYERS[layer]
        rows = (error * (maps > 0)).reshape(-1, channels)
        found.append((patches.T @ rows, rows.sum(0)))
        taps = (rows @ parameters[layer][0].T).reshape(*maps.shape[:3], 3, 3, -1)
        side = maps.shape[1] * stride
        padded = np.zeros((len(maps), side + 2, side + 2, taps.shape[-1]), np.float32)
        for row, column in np.ndindex(3, 3):
            padded[:, row : row + side : stride, column : column + side : stride] += taps[..., row, column, :]
        error = padded[:, 1:-1, 1:-1]
    return found[::-1]


def train(rng):
    """Adam with a cosine schedule, on fresh drawings at every step."""
    widths = [1, *(channels for channels, _ in LAYERS)]
    shapes = [(9 * widths[layer], widths[layer + 1]) for layer in range(len(LAYERS))]
    parameters = [
        (rng.normal(0, np.sqrt(2 / rows), (rows, columns)).astype(np.float32), np.zeros(columns, np.float32))
        for rows, columns in [*shapes, (widths[-1], len(CLASSES))]
    ]
    arrays = [array for pair in parameters for array in pair]
    moments = [(np.zeros_like(array), np.zeros_like(array)) for array in arrays]
    for step in range(1, STEPS + 1):
        rate = LEARNING_RATE * min(step / 50, 1) * (1 + np.cos(np.pi * step / STEPS)) / 2
        slopes = [slope for pair in gradients(parameters, *draw(rng, BATCH)) for slope in pair]
        for array, slope, (mean, square) in zip(arrays, slopes, moments, strict=True):
            mean += 0.1 * (slope - mean)
            square += 0.01 * (slope**2 - square)
            array -= float(rate) * mean / (np.sqrt(square / (1 - 0.99**step)) + 1e-8)
    return parameters


def to_onnx(parameters):
    nodes, weights, source = [], {}, "image"
    for number, ((weight, bias), (channels, stride)) in enumerate(
        zip(parameters[:-1], LAYERS, strict=True), 1
    ):
        conv, relu = f"conv{number}", f"relu{number}"
        weights[f"{conv}.weight"] = weight.reshape(3, 3, -1, channels).transpose(3, 2, 0, 1)
        weights[f"{conv}.bias"] = bias
        inputs = [source, f"{conv}.weight", f"{conv}.bias"]
        nodes.append(helper.make_node("Conv", inputs, [conv], conv, pads=[1] * 4, strides=[stride] * 2))
        nodes.append(helper.make_node("Relu", [conv], [relu], relu))
        source = relu
    weights["classify.weight"], weights["classify.bias"] = parameters[-1]
    nodes += [
        helper.make_node("GlobalAveragePool", [source], ["pool"], "pool"),
        helper.make_node("Flatten", ["pool"], ["features"], "flatten"),
        helper.make_node("Gemm", ["features", "classify.weight", "classify.bias"], ["logits"], "classify"),
    ]
    graph = helper.make_graph(
        nodes,
        "shapes",
        [helper.make_tensor_value_info("image", onnx.TensorProto.FLOAT, ["batch", 1, SIDE, SIDE])],
        [helper.make_tensor_value_info("logits", onnx.TensorProto.FLOAT, ["batch", len(CLASSES)])],
        [numpy_helper.from_array(array, name) for name, array in weights.items()],
    )
    model = helper.make_model(graph, opset_imports=[helper.make_opsetid("", 17)], ir_version=8)
    helper.set_model_props(model, {"classes": ",".join(CLASSES)})
    return model


def main():
    folder = Path(sys.argv[1]) if len(sys.argv) > 1 else Path(__file__).parent
    rng = np.random.default_rng(0)
    parameters = train(rng)
    images, labels = draw(rng, SAVED_SAMPLES)
    onnx.save(to_onnx(parameters), folder / "shapes.onnx")
    np.savez_compressed(folder / "shapes.npz", image=images.transpose(0, 3, 1, 2))
    np.save(folder / "shapes_labels.npy", labels)
    accuracy = np.mean(forward(parameters, images)[0].argmax(1) == labels)
    print(f"top-1 on the {SAVED_SAMPLES} saved samples, none of them trained on: {accuracy:.1%}")


if __name__ == "__main__":
    main()
