"""Model and tensor files: good ones as people save them, and bad ones."""

import gzip
import os
import pickle
import shutil
import zipfile
from pathlib import Path

import ml_dtypes
import numpy as np
import onnx
import pytest
from hypothesis import given
from hypothesis import strategies as st

from nodewise.engine.cntk.convert.model import convert
from nodewise.engine.errors import InputError, Unsupported
from nodewise.engine.feeds.samples import read_samples
from nodewise.engine.formats.tensors import load_sets, save_tensors
from nodewise.engine.models.loading import load_model
from nodewise.engine.report.remarks import collected_remarks
from nodewise.engine.request import Source
from tests.support.models import CNTK, TINY, TINY_INPUTS, model_of, noise, parse, report_on, write_case

CONVNET = CNTK / "convnet/model.cntk"
IMAGE = np.load(TINY_INPUTS)["image"]


def test_the_bytes_tell_the_format_and_not_the_name(tmp_path):
    assert load_model(Source.local(shutil.copy(CONVNET, tmp_path / "a.onnx"))).format == "cntk-v2"
    assert load_model(Source.local(shutil.copy(TINY, tmp_path / "Größe 1.MODEL"))).format == "onnx"


@pytest.mark.parametrize(
    ("data", "cause"),
    [
        (b"", "the file is empty"),
        (b"<!DOCTYPE html><html>", "an HTML page"),
        (TINY.read_bytes()[:900], "cut off"),
        (CONVNET.read_bytes()[:900], "cut off"),
        (TINY_INPUTS.read_bytes(), "a file of tensors"),
        (TINY_INPUTS.read_bytes()[:900], "cut off"),
        (b"version https://git-lfs.github.com/spec/v1\noid sha256:0\nsize 9\n", "a Git LFS pointer"),
        (pickle.dumps(0x1950A86A20F9469CFC6C, 2), "a PyTorch file"),
        (pickle.dumps({"weights": [1]}), "a Python pickle"),
        (b"\x0a\x10\x0a\x01x\x12\x0bPlaceholder", "a TensorFlow"),
        (b"\x08\x01\x12\x09\x0a\x07\x22\x05serve", "a TensorFlow"),
        (b"\x89HDF\r\n\x1a\n", "an HDF5 file"),
        (b"\x1c\0\0\0TFL3", "TensorFlow Lite"),
        (gzip.compress(TINY.read_bytes(), mtime=0), "Unpack it first"),
        (b"hello", "it begins with b'hello'"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_a_file_that_is_no_model_is_named(tmp_path, data, cause):
    (tmp_path / "m.bin").write_bytes(data)
    with pytest.raises(InputError, match=f"m.bin .*{cause}"):
        load_model(Source.local(tmp_path / "m.bin"))


@pytest.mark.skipif(not Path("/dev/fd").is_dir(), reason="a pipe has no path")
@pytest.mark.parametrize("load", [load_model, load_sets])
def test_a_pipe_is_refused_as_one(load):
    reading, writing = os.pipe()
    os.close(writing)
    with pytest.raises(InputError, match="it is a pipe"):
        load(Source.local(Path(f"/dev/fd/{reading}")))
    os.close(reading)


@given(st.sampled_from([TINY, CONVNET]), st.randoms(use_true_random=False))
def test_a_damaged_model_gives_only_our_own_errors(tmp_path_factory, path, random):
    damaged = tmp_path_factory.getbasetemp() / "damaged"
    outcomes = set()
    for _ in range(25):
        data = bytearray(path.read_bytes())
        data[random.randrange(len(data))] = random.randrange(256)
        damaged.write_bytes(data)
        try:
            model = load_model(Source.local(damaged))
            outcomes.add(model.proto.graph.name if model.proto else convert(model).proto.graph.name)
        except (InputError, Unsupported) as error:
            assert "damaged" in str(error) or isinstance(error, Unsupported)  # noqa: PT017


@pytest.mark.parametrize(
    ("body", "cause"),
    [
        ("y = Neg (z)", '"z", which nothing produces'),
        ("a = Neg (y)  y = Neg (a)", "depends on that node"),
        ("y = Neg (x)  y = Abs (x)", "defined 2 times"),
        ("a = Neg (x)", 'nothing produces the output "y"'),
    ],
)
def test_a_graph_that_is_not_wired_is_refused(tmp_path, body, cause):
    with pytest.raises(InputError, match=cause):
        report_on(*write_case(tmp_path, parse(f"(float[2] x) => (float[2] y) {{ {body} }}"), x=noise(2)))


def test_nodes_out_of_order_and_weights_listed_as_inputs_are_fine(tmp_path):
    proto = parse("(float[2] x, float[2] w) => (float[2] y) { y = Neg (a)  a = Add (x, w) }", w=noise(2))
    report = report_on(*write_case(tmp_path, proto, x=noise(2)))
    assert (report.verdict, [node.name for node in report.nodes]) == ("pass", ["a", "y"])


@pytest.fixture
def external(tmp_path):
    (tmp_path / "model").mkdir()
    path = tmp_path / "model/m.onnx"
    onnx.save(onnx.load(TINY), path, save_as_external_data=True, location="m.data", size_threshold=0)
    return path


def test_external_weights_are_read_from_beside_the_model(external):
    assert report_on(external, TINY_INPUTS).nodes == report_on(TINY, TINY_INPUTS).nodes
    external.with_name("m.data").unlink()
    with pytest.raises(InputError, match=r'"m\.data", which is missing'):
        report_on(external, TINY_INPUTS)


def test_an_upload_cannot_refer_to_files_beside_it(external):
    with pytest.raises(InputError, match="not uploaded with it"):
        load_model(Source(external, "m.onnx"))


def test_no_tensor_reaches_a_file_outside_the_models_folder(external):
    external.with_name("m.data").rename(external.parent.parent / "m.data")
    proto = onnx.load(external, load_external_data=False)
    tensor = proto.graph.initializer[0]
    tensor.external_data[0].value = "../m.data"
    hidden = parse("(float[2] x) => (float[2] y) { y = Neg (x) }")
    hidden.functions.add(name="f").node.append(onnx.helper.make_node("Constant", [], ["c"], value=tensor))
    for model in (proto, hidden):
        external.write_bytes(model.SerializeToString())
        with pytest.raises(InputError, match="outside the model's folder"):
            load_model(Source.local(external))


@pytest.mark.parametrize(
    "save",
    [
        lambda path: np.savez_compressed(path, image=IMAGE),
        lambda path: np.savez(path, image=np.asfortranarray(IMAGE)),
        lambda path: np.savez(path, image=IMAGE.astype(">f4")),
        lambda path: np.savez(path, image=IMAGE.astype("float64")),
        lambda path: np.savez(path, image=IMAGE, labels=[1, 2]),
        lambda path: np.savez(path, IMAGE),
        lambda path: np.save(path, IMAGE),
    ],
)
def test_tensors_as_people_save_them_read_like_clean_ones(tmp_path, save):
    with (tmp_path / "x").open("wb") as file:
        save(file)
    assert report_on(TINY, tmp_path / "x").nodes == report_on(TINY, TINY_INPUTS).nodes


@pytest.mark.parametrize(
    ("tensors", "code", "message"),
    [
        ({"imag": IMAGE}, "missing_input", r'needs the input "image", float32\[batch, 3, 16, 16\].* x\.npz.*imag'),
        (
            {"image": IMAGE[0, 0]},
            "wrong_shape",
            r"is float32\[16, 16\], but tiny.onnx takes float32\[batch, 3, 16, 16\]",
        ),
        ({"imgae": IMAGE}, "missing_input", 'Did you mean "image"'),
        ({"image": np.moveaxis(IMAGE, 1, -1)}, "wrong_shape", r"data is channels-last.*moveaxis\(x, -1, 1\)"),
        ({"image": np.moveaxis(IMAGE[0], 0, -1)}, "wrong_shape", r"data is channels-last.*moveaxis\(x, -1, 0\)"),
        ({"image": IMAGE.astype("uint8")}, "wrong_type", r"is uint8\[2, 3, 16, 16\].*the type is wrong"),
        ({"image": IMAGE.astype("float64") * 1e300}, "wrong_type", "do not fit"),
        ({"image": np.array([{}])}, "not_tensors", "pickled objects"),
    ],
)
def test_inputs_that_do_not_suit_the_model_are_refused(tmp_path, tensors, code, message):
    np.savez(tmp_path / "x.npz", **tensors)
    with pytest.raises(InputError, match=message) as raised:
        report_on(TINY, tmp_path / "x.npz")
    assert raised.value.code == code


def test_other_files_are_not_tensors(tmp_path):
    (tmp_path / "cut.npz").write_bytes(TINY_INPUTS.read_bytes()[:500])
    with zipfile.ZipFile(tmp_path / "other.zip", "w") as archive:
        archive.writestr("notes.txt", "hello")
    for path in (TINY, tmp_path / "cut.npz", tmp_path / "other.zip", tmp_path / "absent.npz"):
        with pytest.raises(InputError, match=path.name):
            load_sets(Source.local(path))


def test_files_that_fill_different_inputs_are_one_sample(tmp_path):
    model, a = write_case(tmp_path, parse("(float[2] a, float[2] b) => (float[2] y) { y = Add (a, b) }"), a=noise(2))
    np.savez(b := tmp_path / "b.npz", b=noise(2))
    assert report_on(model, a, b).verdict == "pass"
    with pytest.raises(InputError, match='both hold the input "b"'):
        report_on(model, a, b, b)


def test_generated_inputs_follow_the_shapes_and_the_seed_and_are_owned_up_to(tmp_path):
    model, _ = write_case(tmp_path, parse("(float[n, m] a, float[n, m] b) => (float[n, m] y) { y = Div (a, b) }"))
    first, again, other = (report_on(model, shapes={"a": (2, 5)}, seed=seed) for seed in (1, 1, 2))
    assert 'generated with seed 1: "a", "b" float32[2, 5]' in first.remarks[0]
    assert first.nodes == again.nodes != other.nodes


def test_any_tensor_name_can_be_saved(tmp_path):
    tensors = {name: noise(2) for name in ("file", "/a/b:0", "größe", "allow_pickle")}
    save_tensors(tmp_path / "out", tensors)
    assert set(np.load(tmp_path / "out")) == set(tensors)


def fitted(tmp_path, signature, array):
    np.save(tmp_path / "x.npy", array)
    model = model_of(parse(f"({signature} x) => ({signature} y) {{ y = Identity (x) }}"))
    with collected_remarks() as remarks:
        return read_samples(model, [Source.local(tmp_path / "x.npy")])[0]["x"], remarks


@pytest.mark.parametrize(
    ("kind", "array"),
    [
        ("int64", np.int32([-3, 7])),
        ("int64", np.float64([-3, 2**53])),
        ("int32", np.int64([-(2**31), 0])),
        ("float", np.int32([-3, 2**24])),
        ("bool", np.int64([0, 1])),
    ],
)
def test_a_type_is_converted_with_a_remark_where_no_value_changes(tmp_path, kind, array):
    got, remarks = fitted(tmp_path, f"{kind}[2]", array)
    assert got.tolist() == array.tolist()
    assert remarks == [f'The input "x" was converted from {array.dtype} to {got.dtype}.']


@pytest.mark.parametrize(
    ("kind", "array"),
    [
        ("int64", np.float64([1.5])),
        ("int64", np.float64([np.nan])),
        ("int64", np.uint64([2**63])),
        ("uint64", np.int64([-1])),
        ("int32", np.int64([2**31])),
        ("float", np.int32([2**24 + 1])),
        ("double", np.int64([2**53 + 1])),
        ("float16", np.float32([1e5])),
        ("bool", np.int64([2])),
    ],
)
def test_a_value_that_would_overflow_or_lose_its_integer_is_refused(tmp_path, kind, array):
    with pytest.raises(InputError, match="do not fit that type"):
        fitted(tmp_path, f"{kind}[1]", array)


def test_bfloat16_survives_numpy_save(tmp_path):
    assert fitted(tmp_path, "bfloat16[2]", np.array([1.5, -3], ml_dtypes.bfloat16))[0].tolist() == [1.5, -3]


def test_a_missing_batch_axis_is_added_only_where_that_is_the_one_reading(tmp_path):
    got, remarks = fitted(tmp_path, "float[n, 3, h, w]", noise(3, 4, 5))
    assert (got.shape, remarks) == ((1, 3, 4, 5), ['The input "x" had no batch axis, so one of size 1 was added.'])
    with pytest.raises(InputError, match=r"Save it as \[1, 5\] or \[5, 1\]"):
        fitted(tmp_path, "float[n, m]", noise(5))


@pytest.mark.parametrize("original", [False, True])
def test_an_opset_too_new_for_onnxruntime_is_checked_where_no_operator_changed(tmp_path, original):
    proto = parse("(float[2] x) => (float[2] y) { y = Neg (x) }", onnx.defs.onnx_opset_version())
    proto.ir_version = onnx.IR_VERSION
    model, inputs = write_case(tmp_path, proto, x=noise(2))
    report = report_on(model, inputs, against=model if original else None)
    assert report.verdict == "pass"
    assert "None of its operators has changed" in report.remarks[0]


@pytest.mark.parametrize(("ahead", "cause"), [(0, "It uses Gemm, changed since"), (1, "does not know what changed")])
def test_an_opset_too_new_for_onnxruntime_is_otherwise_named(tmp_path, ahead, cause):
    proto = parse("(float[2, 2] x) => (float[2, 2] y) { y = Gemm (x, x) }", onnx.defs.onnx_opset_version() + ahead)
    with pytest.raises(Unsupported, match=f"accepts up to .*{cause}"):
        report_on(*write_case(tmp_path, proto, x=noise(2, 2)))


def test_a_cntk_file_that_opens_with_a_placeholder_is_not_taken_for_tensorflow(tmp_path):
    entry = b"\x0a\x04name\x12\x0d\x42\x0bPlaceholder"
    data = CONVNET.read_bytes()
    (tmp_path / "m").write_bytes(data[:2] + bytes([0x12, len(entry)]) + entry + data[2:])
    assert load_model(Source.local(tmp_path / "m")).format == "cntk-v2"
