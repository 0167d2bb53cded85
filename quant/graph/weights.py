"""The tensors stored in a model file: where they are, whether they are whole, and moving them out."""

import math
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path

import numpy as np
import onnx
import onnx_ir as ir

from quant.errors import InputError
from quant.graph.workspace import LARGE_TENSOR, Workspace

MAX_SPARSE_BYTES = 2 << 30  # of all sparse tensors together, once dense
_CHUNK = 16 << 20
_DATA_FIELDS = ("raw_data", "float_data", "int32_data", "int64_data", "uint64_data", "double_data")


@dataclass(frozen=True)
class Extent:
    """The bytes of one external tensor."""

    file: Path
    offset: int
    length: int

    def chunks(self) -> Iterator[bytes]:
        with self.file.open("rb") as file:
            file.seek(self.offset)
            for start in range(0, self.length, _CHUNK):
                yield file.read(min(_CHUNK, self.length - start))


def walk(scope: onnx.GraphProto | onnx.FunctionProto, depth: int = 0) -> Iterator[tuple[onnx.NodeProto, int]]:
    """Every node of a graph and its bodies, in file order, with how deep it is nested."""
    for node in scope.node:
        yield node, depth
        for body in body_protos(node):
            yield from walk(body, depth + 1)


def body_protos(node: onnx.NodeProto) -> list[onnx.GraphProto]:
    return [attr.g for attr in node.attribute if attr.HasField("g")]


def all_nodes(proto: onnx.ModelProto) -> list[onnx.NodeProto]:
    return [node for scope in (proto.graph, *proto.functions) for node, _ in walk(scope)]


def _graphs(proto: onnx.ModelProto) -> list[onnx.GraphProto]:
    return [proto.graph, *(body for node in all_nodes(proto) for body in body_protos(node))]


def stored_tensors(proto: onnx.ModelProto) -> Iterator[onnx.TensorProto]:
    """Initializers and tensor attributes, and the two parts of each sparse tensor."""
    sparse: list[onnx.SparseTensorProto] = []
    for graph in _graphs(proto):
        yield from graph.initializer
        sparse += graph.sparse_initializer
    attributes = [attr for node in all_nodes(proto) for attr in node.attribute]
    for attr in attributes + [attr for function in proto.functions for attr in function.attribute_proto]:
        yield from [attr.t] if attr.HasField("t") else attr.tensors
        sparse += [attr.sparse_tensor] if attr.HasField("sparse_tensor") else []
    yield from (part for tensor in sparse for part in (tensor.values, tensor.indices))


def locate(tensor: onnx.TensorProto, model: Path) -> Extent | None:
    """Where an external tensor's bytes are, or None for one inside the model file."""
    if tensor.data_location != onnx.TensorProto.EXTERNAL:
        return None
    entries = {entry.key: entry.value for entry in tensor.external_data}
    location, offset = entries.get("location", ""), entries.get("offset", "0")
    if not offset.isdecimal() or "\0" in location:
        raise InputError(f"{model}: the external data entry of {tensor.name!r} is damaged")
    file = (model.parent / location).resolve()
    # A model that is itself a link, as in a Hugging Face cache, has its weights beside its target.
    if not (file.is_relative_to(model.parent.resolve()) or file.parent == model.resolve().parent):
        raise InputError(f"{model}: external data {location!r} lies outside the model's folder")
    if not file.is_file():
        raise InputError(f"{model}: external data file {location!r} is missing; it belongs beside the model")
    extent = Extent(file, int(offset), _byte_count(tensor, model))
    if extent.offset + extent.length > file.stat().st_size:
        raise InputError(
            f"{model}: external data file {location!r} is truncated: it ends inside {tensor.name!r}"
        )
    return extent


def point_at(tensor: onnx.TensorProto, extent: Extent) -> None:
    """Make a tensor without data external, in a file that lies beside the model."""
    tensor.data_location = onnx.TensorProto.EXTERNAL
    for key, entry in (("location", extent.file.name), ("offset", extent.offset), ("length", extent.length)):
        tensor.external_data.add(key=key, value=str(entry))


def move_to_workspace(proto: onnx.ModelProto, model: Path, workspace: Workspace) -> None:
    """Put large tensors in the scratch folder and small ones inside `proto`. Sparse ones become dense."""
    stored = [(tensor, locate(tensor, model)) for tensor in stored_tensors(proto)]
    for tensor, extent in stored:
        if tensor.data_type == onnx.TensorProto.STRING:
            continue
        length = _byte_count(tensor, model)
        chunks = extent.chunks() if extent else iter([_inline_bytes(tensor, model)])
        for field in (*_DATA_FIELDS, "external_data", "data_location"):
            tensor.ClearField(field)
        if length < LARGE_TENSOR:
            tensor.raw_data = b"".join(chunks)
            continue
        path = workspace.new_file(".weight")
        with path.open("wb") as file:
            file.writelines(chunks)
        point_at(tensor, Extent(path, 0, length))
    _densify(proto, model, workspace)


def _byte_count(tensor: onnx.TensorProto, model: Path) -> int:
    try:
        bits = ir.DataType(tensor.data_type).bitwidth
    except (TypeError, ValueError) as error:
        raise InputError(f"{model}: tensor {tensor.name!r} has unknown type {tensor.data_type}") from error
    if any(size < 0 for size in tensor.dims):
        raise InputError(f"{model}: tensor {tensor.name!r} has a negative size")
    return (math.prod(tensor.dims) * bits + 7) // 8


def _inline_bytes(tensor: onnx.TensorProto, model: Path) -> bytes:
    data = tensor.raw_data or ir.serde.TensorProtoTensor(tensor).tobytes()
    if len(data) != _byte_count(tensor, model):
        raise InputError(f"{model}: the data of tensor {tensor.name!r} does not fit its shape {tensor.dims}")
    return data


def _densify(proto: onnx.ModelProto, model: Path, workspace: Workspace) -> None:
    targets: list[tuple[onnx.SparseTensorProto, onnx.TensorProto]] = []
    graphs = _graphs(proto)
    attributes = [a for node in all_nodes(proto) for a in node.attribute if a.HasField("sparse_tensor")]
    for graph in graphs:
        targets += [(sparse, graph.initializer.add()) for sparse in graph.sparse_initializer]
    targets += [(attr.sparse_tensor, attr.t) for attr in attributes]
    itemsizes = [ir.DataType(sparse.values.data_type).itemsize for sparse, _ in targets]
    if (
        sum(size * math.prod(s.dims) for size, (s, _) in zip(itemsizes, targets, strict=True))
        > MAX_SPARSE_BYTES
    ):
        raise InputError(f"{model}: its sparse tensors expand past the limit of {MAX_SPARSE_BYTES >> 30} GiB")
    for sparse, target in targets:
        values, indices = (
            onnx.numpy_helper.to_array(part, str(workspace.folder))
            for part in (sparse.values, sparse.indices)
        )
        try:
            dense = np.zeros(tuple(sparse.dims), values.dtype)
            dense.put(
                np.ravel_multi_index(tuple(indices.T), dense.shape) if indices.ndim == 2 else indices, values
            )
        except (IndexError, TypeError, ValueError) as error:
            raise InputError(f"{model}: sparse tensor {sparse.values.name!r} is damaged: {error}") from error
        ir.serde.serialize_tensor_into(target, workspace.store(dense, sparse.values.name))
    for graph in graphs:
        graph.ClearField("sparse_initializer")
    for attr in attributes:
        attr.ClearField("sparse_tensor")
        attr.name, attr.type = "value", onnx.AttributeProto.TENSOR
