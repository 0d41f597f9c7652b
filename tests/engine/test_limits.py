"""A small file that declares something vast is refused before memory is spent on it."""

import contextlib
import copy
import io
import itertools
import random
import struct
import tracemalloc
import zipfile

import numpy as np
import onnx
import pytest
from onnx import helper

from nodewise.engine.cntk.v2 import dictionary as cntk_dictionary
from nodewise.engine.cntk.v2 import reader as cntk_v2
from nodewise.engine.errors import InputError, Unsupported
from nodewise.engine.formats.limits import MAX_NESTING, OverLimit
from nodewise.engine.formats.tensors import load_sets
from nodewise.engine.models.loading import load_model
from nodewise.engine.request import Source
from tests.support.models import CNTK, TINY, TINY_INPUTS, parse, report_on

NEGATE = "(float[n, m] x) => (float[n, m] y) { y = Neg (x) }"
ROUNDS = 100


@contextlib.contextmanager
def refused(cause, kind=OverLimit):
    tracemalloc.start()
    try:
        with pytest.raises(kind, match=cause):
            yield
        assert tracemalloc.get_traced_memory()[1] < 20 * 2**20
    finally:
        tracemalloc.stop()


@pytest.fixture
def file(tmp_path):
    def file(data, name="given"):
        (tmp_path / name).write_bytes(data if isinstance(data, bytes) else data.SerializeToString())
        return Source.local(tmp_path / name)

    return file


def zip_declaring(size, names, content=b"\x08"):
    with zipfile.ZipFile(buffer := io.BytesIO(), "w", zipfile.ZIP_DEFLATED) as archive:
        for name in names:
            archive.writestr(name, content)
    return buffer.getvalue().replace(
        struct.pack("<IH", len(content), len(names[0])), struct.pack("<IH", size, len(names[0]))
    )


@pytest.mark.parametrize("load", [load_model, load_sets])
def test_a_zip_that_would_unpack_to_too_much_is_refused(file, load):
    source = file(zip_declaring(2**32 - 2, ["m.onnx", "aa.npy", "bb.npy"]))
    with refused("Unpacked, given would take 12,287 MiB, and the limit is 8,192 MiB"):
        load(source)


def test_a_zip_that_understates_its_size_is_not_inflated(file):
    source = file(zip_declaring(100, ["m.onnx"], bytes(50 * 2**20)))
    with refused("damaged", InputError):
        load_model(source)


@pytest.mark.parametrize(("size", "kind", "cause"), [(2**40, OverLimit, "limit"), (2**29, InputError, "cut off")])
def test_an_npy_header_cannot_claim_memory(file, size, kind, cause):
    np.lib.format.write_array_header_1_0(
        buffer := io.BytesIO(), {"descr": "<f4", "fortran_order": False, "shape": (size,)}
    )
    with refused(cause, kind):
        load_sets(file(buffer.getvalue()))


def test_too_many_files_and_too_much_text_are_refused(file, monkeypatch):
    monkeypatch.setattr("nodewise.engine.formats.folder.MAX_MEMBERS", 2)
    monkeypatch.setattr("nodewise.engine.formats.tensors.MAX_TEXT_BYTES", 2**20)
    with refused("3 files"):
        load_model(file(zip_declaring(1, ["m.onnx", "aa.npy", "bb.npy"])))
    with refused("The text of given"):
        load_sets(file(b"1,2\n" * 2**19))


def test_a_sparse_weight_of_vast_shape_is_refused(file):
    proto = parse(NEGATE)
    values, indices = helper.make_tensor("w", 1, [1], [1]), helper.make_tensor("", 7, [1], [0])
    proto.graph.sparse_initializer.append(helper.make_sparse_tensor(values, indices, [2**20, 2**20]))
    with refused("the sparse weights of given"):
        load_model(file(proto))


def test_a_vast_input_is_neither_generated_nor_filled_in(file):
    model = file(parse(f"(float[n, {2**40}] x) => (float[n, m] y) {{ y = Neg (x) }}")).path
    for inputs in ([], [file(b"|x 5:1", "x.ctf").path]):
        with refused('"x".* the limit is 4,096 MiB'):
            report_on(model, *inputs)


def calling(depth, calls):
    """Each function calls the one before it, `calls` times."""
    proto = parse(NEGATE)
    proto.opset_import.add(domain="own", version=1)
    names = ["x", *(f"t{n}" for n in range(1, calls)), "y"]
    for level in range(depth):
        op, domain = (f"F{level - 1}", "own") if level else ("Neg", "")
        nodes = [helper.make_node(op, [a], [b], domain=domain) for a, b in itertools.pairwise(names)]
        proto.functions.append(helper.make_function("own", f"F{level}", ["x"], ["y"], nodes, proto.opset_import))
    proto.graph.node[0].op_type, proto.graph.node[0].domain = f"F{depth - 1}", "own"
    return proto


def test_functions_that_multiply_into_too_many_nodes_are_refused(file):
    assert len(load_model(file(calling(5, 10))).graph.nodes) == 1
    with refused("more nodes than the limit"):
        load_model(file(calling(9, 10)))


def test_functions_nested_too_deeply_are_refused(file):
    assert len(load_model(file(calling(MAX_NESTING, 1))).graph.nodes) == 1
    with refused("deeper than the limit"):
        load_model(file(calling(MAX_NESTING + 1, 1)))


@pytest.mark.parametrize("depth", [MAX_NESTING + 1, 200])
def test_subgraphs_nested_too_deeply_are_refused(file, depth):
    proto = parse(NEGATE)
    graph = proto.graph
    for _ in range(depth):
        graph = graph.node.add(op_type="If").attribute.add(name="then_branch", type=onnx.AttributeProto.GRAPH).g
        graph.name = "inner"
    with refused("deeper than the limit"):
        load_model(file(proto))


def test_a_damaged_zip_gives_only_our_own_errors(file):
    with zipfile.ZipFile(buffer := io.BytesIO(), "w", zipfile.ZIP_DEFLATED) as archive:
        archive.write(TINY, "m/tiny.onnx")
        archive.write(TINY_INPUTS, "m/tiny.npz")
    whole, draw, refusals = buffer.getvalue(), random.Random(0), 0
    for load in (load_model, load_sets) * 300:
        data = bytearray(whole)
        data[draw.randrange(-150, 50)] = draw.choice([0, 255, draw.randrange(256)])
        try:
            load(file(bytes(data)))
        except (InputError, Unsupported):
            refusals += 1
    assert 0 < refusals < 600


def slots(value):
    """Every place in nested lists and dictionaries."""
    for key in value if isinstance(value, dict) else range(len(value)) if isinstance(value, list) else ():
        yield value, key
        yield from slots(value[key])


@pytest.mark.parametrize("path", sorted(CNTK.glob("*/model.cntk")), ids=lambda path: path.parent.name)
def test_a_cntk_v2_graph_with_fields_changed_gives_only_our_own_errors(path):
    model, draw, refusals = cntk_dictionary.parse(path.read_bytes(), "m"), random.Random(path.parent.name), 0
    places = list(slots(model))
    absurd = [None, -1, 0, 2**62, 1e300, "", "x_Output_99999999999", [], {}, (), (-1,), (2**40, 2**40), [[]]]
    for _ in range(ROUNDS):
        holder, key = draw.choice(places)
        kept = holder[key]
        alike = [h[k] for h, k in draw.sample(places, 40) if type(h[k]) is type(kept)]
        holder[key] = copy.copy(draw.choice(draw.choice([absurd, alike or absurd])))
        try:
            cntk_v2.read_graph(model, "m")
        except (InputError, Unsupported):
            refusals += 1
        holder[key] = kept
    assert 0 < refusals < ROUNDS
