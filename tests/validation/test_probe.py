import numpy as np
import onnx_ir as ir
import pytest
from builders import build, gaussian, run_in_onnxruntime
from judged_models import classifier, detector, samples

from quant.validation.probe import Probe


def damage_by_editing(model, feed, tensors, factor):
    """The same disturbance, written into a copy of the graph."""
    edited = ir.from_proto(model)
    values = ir.convenience.create_value_mapping(edited.graph)
    gain = ir.val("gain", const_value=ir.tensor(np.float32(factor)))
    edited.graph.register_initializer(gain)
    for name in tensors:
        uses, node = list(values[name].uses()), ir.node("Mul", [values[name], gain])
        edited.graph.append(node)
        for reader, place in uses:
            reader.replace_input_with(place, node.outputs[0])
    edited.graph.sort()
    [clean], [disturbed] = run_in_onnxruntime(model, feed), run_in_onnxruntime(ir.to_proto(edited), feed)
    return np.square(disturbed - clean).sum() / np.square(clean).sum()


def test_damage_equals_a_full_run_with_the_tensors_changed(workspace):
    model, groups = classifier(), [["x"], ["ar"], ["b"], ["c", "ar"], ["flat"], []]
    probe = Probe(ir.from_proto(model), ["x", "ar", "b", "c", "flat"], workspace)
    for feed in samples(model, 2):
        found = probe.damage(feed, groups, lambda _, value: value * 1.1)
        assert found == pytest.approx([damage_by_editing(model, feed, group, 1.1) for group in groups], 1e-3)


def test_damage_is_the_same_through_whole_stretches_of_a_deep_model(workspace):
    """Each layer also reads the tensor of 19 layers before, which crosses from one stretch to the next."""
    names = ["x", *(f"t{layer}" for layer in range(50))]
    steps = (
        f"m{k} = MatMul({names[k]}, w) {names[k + 1]} = Add(m{k}, {names[max(k - 19, 0)]})" for k in range(50)
    )
    text = f"(float[2,8] x) => (float[2,8] y) {{ {' '.join(steps)} y = Relu(t49) }}"
    model, feed = build(text, w=gaussian(0, 8, 8, scale=0.3)), {"x": gaussian(1, 2, 8)}
    groups = [["x"], ["t0"], ["t15"], ["t16"], ["t3", "t40"], ["t49"]]
    found = Probe(ir.from_proto(model), names, workspace).damage(feed, groups, lambda _, value: value * 1.1)
    assert found == pytest.approx([damage_by_editing(model, feed, group, 1.1) for group in groups], 1e-2)


def test_slices_weigh_equally(workspace):
    model = detector()
    probe = Probe(ir.from_proto(model), ["boxes", "scores", "y"], workspace)
    found = probe.damage(samples(model)[0], [["boxes"], ["scores"], ["y"]], lambda _, value: value * 0)
    assert found == pytest.approx([0.5, 0.5, 1])


def test_bodies_constants_and_sequences_cross_the_cuts(workspace):
    text = """(float[2,8] x, bool flag) => (float[2,8] y) {
        two = Constant<value = float {2}>()  wt = Transpose(w)  pieces = SplitToSequence(x)
        a = MatMul(x, wt)  b = Mul(a, two)  again = ConcatFromSequence<axis=0>(pieces)
        c = If(flag) <then_branch = t () => (float[2,8] u) { u = Mul(a, two) },
                      else_branch = e () => (float[2,8] v) { v = MatMul(b, wt) }>
        y = Add(c, again) }"""
    model = build(text, w=gaussian(0, 8, 8))
    probe = Probe(ir.from_proto(model), ["a", "b"], workspace)
    feed = {"x": gaussian(1, 2, 8), "flag": np.array(True)}
    found = probe.damage(feed, [["a"], ["b"]], lambda _, value: value * 1.5)
    assert found == pytest.approx([damage_by_editing(model, feed, ["a"], 1.5), 0], 1e-3)
