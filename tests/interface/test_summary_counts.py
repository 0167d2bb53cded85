import numpy as np
from builders import build, gaussian, quantized


def test_tables_are_counted_apart_from_layers(tmp_path):
    text = """(int64[n,4] ids, int64[n,4] kinds) => (float[n,4,8] y) {
        a = Gather(words, ids)  b = Gather(types, kinds)  sum = Add(a, b)  y = MatMul(sum, w) }"""
    model = build(text, words=gaussian(0, 64, 128), types=gaussian(1, 2, 128), w=gaussian(2, 128, 8))
    ids = np.arange(64).reshape(16, 4)
    result = quantized(model, {"ids": ids, "kinds": ids % 2}, tmp_path, fast=True)
    summary = " ".join(result.summary.split())
    assert "Layers 1 in INT8; embedding tables: 1 in " in summary
    assert "Gather_1: the table is stored in FP32" in summary and not result.report["warnings"]
