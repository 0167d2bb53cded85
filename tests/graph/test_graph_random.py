"""Random graphs of the ops that the passes touch, to catch passes that disturb one another."""

import re

import numpy as np
import pytest
from builders import build
from cleaning import cleaned, f32, i64

# Each maps [n,4,6,6] tensors A and B to one of that shape, O. K is a scalar or per-channel constant,
# S and V are vectors, W and P are 3x3 and 1x1 kernels, M is a matrix, and T and U are temporaries.
STEPS = (
    "O = Conv<pads=[1,1,1,1]>(A, W, V)",
    "O = Conv(A, P)",
    "O = Conv(A, shared)",
    "O = ConvTranspose<pads=[1,1,1,1]>(A, W)",
    "T = Pad(A, border) O = Conv(T, W, V)",
    "O = MatMul(A, M)",
    "T = MatMul(A, B) O = Mul(T, tenth)",
    "T = Reshape(A, rows) U = MatMul(T, M) O = Reshape(U, size)",
    "T = Reshape(A, rows) U = Gemm<alpha=0.5>(T, M, tenth) O = Reshape(U, size)",
    "O = BatchNormalization(A, S, V, V, S)",
    "O = Mul(A, K)",
    "O = Mul(tenth, A)",
    "O = Div(A, K)",
    "O = Add(K, A)",
    "O = Sub(K, A)",
    "O = Add(A, B)",
    "T = Tanh(B) O = Mul(A, T)",
    "T = ReduceMean<axes=[2,3]>(A) U = Conv(T, P) O = Mul(B, U)",
    "O = AveragePool<kernel_shape=[3,3], pads=[1,1,1,1]>(A)",
    "O = HardSwish(A)",
    "O = Identity(A)",
    "O = Transpose<perm=[0,1,3,2]>(A)",
    "T = Shape(B) O = Reshape(A, T)",
    "T = Reshape(A, planes) U = Transpose<perm=[0,2,1]>(T) O = Reshape(U, size)",
    "O = If(flag) <then_branch = t () => (float[n,4,6,6] T) {T = Conv(A, P)}, "
    "else_branch = e () => (float[n,4,6,6] U) {U = Mul(B, K)}>",
)


def random_model(seed):
    rng = np.random.default_rng(seed)

    def normal(*shape):
        return rng.normal(0, 0.3, shape).astype(np.float32)

    constants = {"shared": normal(4, 4, 1, 1), "tenth": f32(0.1), "border": i64(0, 0, 1, 1, 0, 0, 1, 1)}
    constants |= {"rows": i64(-1, 6), "planes": i64(-1, 6, 6), "flag": np.array(seed % 2 == 0)}
    tensors, lines = ["x"], ["size = Shape(x)"]
    for index in range(12):
        own = {"W": normal(4, 4, 3, 3), "P": normal(4, 4, 1, 1), "M": normal(6, 6), "V": normal(4)}
        own |= {"S": np.exp(normal(4)), "K": np.exp(normal(*[(1,), (4, 1, 1), (6,)][rng.integers(3)]))}
        constants |= {f"{letter}{index}": array for letter, array in own.items()}
        names = {letter: f"{letter}{index}" for letter in (*own, "O", "T", "U")}
        names |= {"A": tensors[-1], "B": tensors[rng.integers(len(tensors))]}
        words = re.split(r"\b", STEPS[rng.integers(len(STEPS))])
        lines.append("".join(names.get(word, word) for word in words))
        tensors.append(names["O"])
    outputs = ", ".join(f"float[n,4,6,6] {name}" for name in (tensors[rng.integers(1, 12)], tensors[-1]))
    return build(f"(float[n,4,6,6] x) => ({outputs}) {{{' '.join(lines)}}}", **constants)


@pytest.mark.parametrize("seed", range(40))
def test_a_random_graph_keeps_its_values(tmp_path, seed):
    assert "HardSwish" not in cleaned(random_model(seed), tmp_path).ops
