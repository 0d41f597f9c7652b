"""Each form of tensor file gives what a clean .npz gives, or a message that names the cause."""

import base64
import contextlib
import io
import json
import random
import shutil
from pathlib import Path

import numpy as np
import onnx
import pytest
import safetensors.numpy

from nodewise.engine.errors import InputError, Unsupported
from nodewise.engine.feeds.samples import read_samples
from nodewise.engine.models.packing import single_file
from nodewise.engine.request import Source
from tests.support.models import blamed, model_of, noise, parse, report_on

A, B = noise(2, 3), noise(2, 3, seed=1)
SUBTRACT = "(float[n, 3] a, float[n, 3] b) => (float[n, 3] y) { y = Sub (a, b) }"
NEGATE = "(float[n, 3] a) => (float[n, 3] y) { y = Neg (a) }"


@pytest.fixture(autouse=True)
def _in_scratch(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    onnx.save(parse(SUBTRACT), "subtract.onnx")


def read(text, *names):
    return read_samples(model_of(parse(text)), [Source.local(Path(name)) for name in names])


def assert_samples(got, want):
    assert [sorted(sample) for sample in got] == [sorted(sample) for sample in want]
    for one, other in zip(got, want, strict=True):
        for name in other:
            np.testing.assert_array_equal(one[name], other[name], strict=True)


def write(name, data):
    Path(name).parent.mkdir(parents=True, exist_ok=True)
    Path(name).write_bytes(data.encode() if isinstance(data, str) else data)
    return name


def saved(save, *arrays, **named):
    save(buffer := io.BytesIO(), *arrays, **named)
    return buffer.getvalue()


def proto(array, name=None):
    return onnx.numpy_helper.from_array(array, name).SerializeToString()


def polygraphy(array):
    return {"array": base64.b64encode(saved(np.save, array)).decode(), "polygraphy_class": "ndarray"}


def results(*runners):
    lazy = [
        [{"outputs": {"y": {"values": polygraphy(y), "polygraphy_class": "LazyArray"}}} for y in r] for r in runners
    ]
    return json.dumps({"lst": [[f"r{n}", runs] for n, runs in enumerate(lazy)], "polygraphy_class": "RunResults"})


def table(rows=A, delimiter=",", end="\n"):
    return "".join(delimiter.join(map(str, row)) + end for row in rows)


BOTH = {
    "npz by position": saved(np.savez, A, B),
    "safetensors": safetensors.numpy.save({"a": A, "b": B}),
    "json": json.dumps({"a": A.tolist(), "b": B.tolist()}).encode(),
    "json in utf-16": json.dumps({"a": A.tolist(), "b": B.tolist()}).encode("utf-16"),
    "polygraphy": json.dumps([{"a": polygraphy(A), "b": polygraphy(B)}]).encode(),
    "ctf": "".join(f"|b {table([b], ' ', '')} |a {table([a], ' ')}" for a, b in zip(A, B, strict=True)).encode(),
}
LONE = {
    "npy": saved(np.save, A),
    "pb": proto(A),
    "json": json.dumps(A.tolist()),
    "csv": table(),
    "trailing commas": table(end=",\n"),
    "excel": "\ufeffx,y,z\r\n" + table(end="\r\n") + "\r\n",
    "decimal commas": table(delimiter=";").replace(".", ","),
    "savetxt": saved(lambda file: np.savetxt(file, A, header="made by 1 script")),
    "pandas": "0,1,2\n" + table(),
    "pandas with its index": ",0,1,2\n" + table([[n, *row] for n, row in enumerate(A)]),
}


@pytest.mark.parametrize("form", BOTH)
def test_a_file_of_named_tensors_is_told_by_its_content(form):
    assert_samples(read(SUBTRACT, write("file", BOTH[form])), [{"a": A, "b": B}])


@pytest.mark.parametrize("form", LONE)
def test_a_lone_tensor_fills_the_only_input_or_the_one_it_is_given_for(form):
    assert_samples(read(NEGATE, write("file", LONE[form])), [{"a": A}])
    assert_samples(read(SUBTRACT, write("b.npy", saved(np.save, B)), "a=file"), [{"a": A, "b": B}])


def test_a_lone_tensor_is_not_guessed_at():
    with pytest.raises(InputError, match="NAME=FILE"):
        read(SUBTRACT, write("one.npy", LONE["npy"]), write("two.npy", LONE["npy"]))
    with pytest.raises(InputError, match=r'Not used: aa\. Did you mean "a"'):
        read(NEGATE, "aa=one.npy")


def test_a_sample_and_its_expected_output_may_both_lack_the_batch_axis():
    inputs, expected = write("x.npz", saved(np.savez, a=A[0], b=B[0])), write("y.json", str((A - B)[0].tolist()))
    report = report_on(Path("subtract.onnx"), Path(inputs), expected=Path(expected))
    assert (report.verdict, len(report.expected)) == ("pass", 1)


def test_skipped_headings_are_owned_up_to():
    report = report_on(Path("subtract.onnx"), Path(write("a.csv", LONE["pandas"])), Path(write("b.csv", table(B))))
    assert report.remarks == ["a.csv has headings, so it was read from line 2."]


def test_text_keeps_large_integers_and_the_sign_of_zero():
    for text in (f"[[{2**62 + 1}, -1]]", f"{2**62 + 1},-1"):
        (sample,) = read("(int64[1, 2] a) => (int64[1, 2] y) { y = Neg (a) }", write("f", text))
        assert sample["a"].tolist() == [[2**62 + 1, -1]]
    with pytest.raises(InputError, match="lose digits among floats"):
        read("(int64[2] a) => (int64[2] y) { y = Neg (a) }", write("f", f"[{2**53 + 1}, 1.0]"))
    assert np.signbit(read(NEGATE, write("f", "-0,0,1"))[0]["a"]).tolist() == [[True, False, False]]


def test_a_row_of_a_table_is_a_flattened_sample():
    got = read("(float[n, 1, 2, 3] a) => (float[n, 1, 2, 3] y) { y = Neg (a) }", write("f", table([A.flat, B.flat])))
    assert_samples(got, [{"a": np.stack([A, B])[:, None]}])


@pytest.mark.parametrize(
    ("data", "cause"),
    [
        ("1,2,3\n4,5\n", "line 2 has 2 values"),
        ("1,2,3\n4,,6\n", "line 2, '' is not a number"),
        ("1,2,N/A\n", "line 1, 'N/A' is not a number"),
        ("#DIV/0!,2,3\n4,5,6\n", "line 1, '#DIV/0!' is not a number"),
        ("a,b,c,d\n1,2,3,\n", "line 2, '' is not a number"),
        ("1,234;2;3", "may mark thousands"),
        ("1,2\n3,4\n5,6\n", r"is \[3, 2\]"),
        ("[[1, 2, 3], [4]]", "differ in length"),
        ("[[1, null, 3]]", "holds null"),
        ('[[1, "2", 3]]', "holds text"),
        ('{"a": [1], "a": [2]}', '"a" twice'),
        ("[[1, 2", "not valid JSON.*cut off"),
        ("[[1, 2, 3]] // mm", "line 1, column 13 has a comment"),
        ("// mm\n[[1, 2, 3]]", "line 1, column 1 has a comment"),
        ("/* in\nmm */ [[1, 2, 3]]", "has a comment"),
        ('{\n# mm\n"a": [[1, 2, 3]]}', "line 2, column 1 has a comment"),
        ("[[1, 2, 3], ]", "a comma after the last item"),
        ("{'a': [[1, 2, 3]]}", "quotes other than"),
        ("[[1, nan, 3]]", "a word of Python's"),
        ('{"a": [[1, 2, 3]]}\n{"a": [[1, 2, 3]]}', "line 2, column 1 has a second document"),
        ('[["1.5", "2", "3"]]', 'text, such as "1.5". Write numbers without quotes'),
        ("[[1, 2, 1e999]]", "too large a number"),
        ('{"größe": [1]}'.encode("cp1252"), "not saved as UTF-8"),
        ("[" * 100_000, "nested too deeply"),
        ('[{"a": {"tensor": "", "polygraphy_class": "Tensor"}}]', "pickled PyTorch"),
        (results([A], [B]), "2 runners"),
        ("<html>", "an HTML page"),
        ("version https://git-lfs.github.com/spec/v1", "Git LFS pointer"),
        (LONE["npy"][:-1], "cut off"),
        (LONE["pb"][:-1], "cut off"),
        (BOTH["safetensors"][:-1], "cut off"),
        (parse(NEGATE).SerializeToString(), "an ONNX model"),
        (onnx.TensorProto(dims=[1], data_type=1, data_location=1).SerializeToString(), "in another file"),
    ],
    ids=lambda value: value[:24] if isinstance(value, str) else "",
)
def test_a_file_that_cannot_be_read_is_named_with_the_cause(data, cause):
    with pytest.raises(InputError, match=f"given.*{cause}"):
        read(NEGATE, write("given", data))


@pytest.mark.parametrize("data", [*BOTH.values(), *LONE.values()], ids=[*BOTH, *LONE])
def test_a_damaged_file_gives_only_our_own_errors(data):
    whole, draw, refused = data.encode() if isinstance(data, str) else data, random.Random(0), 200
    for _ in range(refused):
        damaged = bytearray(whole[: draw.choice([None, None, draw.randrange(1, len(whole))])])
        for _ in range(draw.choice([1, 3])):
            damaged[draw.randrange(len(damaged))] = draw.choice([0, 255, draw.choice(whole), draw.randrange(256)])
        with contextlib.suppress(InputError, Unsupported):
            read(NEGATE, write("file", bytes(damaged)))
            refused -= 1
    assert refused


def write_test_data(folder, samples, names=(None, None, None)):
    for number, (a, b, y) in enumerate(samples):
        for file, array, name in zip(("input_0", "input_1", "output_0"), (a, b, y), names, strict=True):
            write(f"{folder}/test_data_set_{number}/{file}.pb", proto(array, name))
    return Path(folder)


@pytest.mark.parametrize("form", ["folder", "zip", "packed", "with the model"])
@pytest.mark.parametrize("wrong", [None, 0, 2])
def test_the_outputs_of_test_data_count_as_expected_for_each_sample(form, wrong):
    folder = write_test_data("data", [(A * n, B, A * n - B + (n == wrong)) for n in range(3)])
    files = [Path("subtract.onnx"), folder]
    if form == "packed":
        files[1] = single_file(Source.local(folder), Path()).path
    elif form != "folder":
        shutil.copy(files[0], folder)
        files = [*files[: form == "zip"], Path(shutil.make_archive("all", "zip", ".", "data"))]
    report = report_on(*files)
    assert blamed(report) == ([] if wrong is None else [("expected", ["y"])])
    assert [recorded.name for recorded in report.expected] == ["y"]
    assert all(f"test_data_set_{wrong}" in finding.message for finding in report.findings)


@pytest.mark.parametrize(("names", "y"), [(("b", "a", "y"), B - A), (("old", "older", "oldest"), A - B)])
def test_test_data_is_linked_by_name_and_else_by_position(names, y):
    folder = write_test_data("data", [(A, B, y)], names) / "test_data_set_0"
    for inputs in ([folder], sorted(folder.iterdir())):
        report = report_on(Path("subtract.onnx"), *inputs)
        assert (report.verdict, len(report.expected)) == ("pass", 1)


def test_test_data_follows_the_order_of_the_model_and_not_of_its_original():
    onnx.save(parse("(float[n, 3] b, float[n, 3] a) => (float[n, 3] y) { y = Sub (a, b) }"), "original.onnx")
    report = report_on(Path("subtract.onnx"), write_test_data("data", [(A, B, A - B)]), against=Path("original.onnx"))
    assert (report.verdict, len(report.expected)) == ("pass", 1)


def test_a_folder_of_npy_files_is_one_sample_and_of_npz_files_several():
    write("one/a.npy", saved(np.save, A)), write("one/b.npy", saved(np.save, B)), write("one/.DS_Store", "")
    write("two/10.npz", saved(np.savez, a=B, b=A)), write("two/9.npz", saved(np.savez, a=A, b=B))
    for folder, want in {"one": [{"a": A, "b": B}], "two": [{"a": A, "b": B}, {"a": B, "b": A}]}.items():
        for name in (folder, shutil.make_archive(folder, "zip", ".", folder)):
            assert_samples(read(SUBTRACT, name), want)


@pytest.mark.parametrize(("last", "verdict"), [(B - A, "pass"), (A - B, "fail")])
def test_polygraphys_outputs_are_expected_iteration_by_iteration(last, verdict):
    write("in.json", json.dumps([{"a": polygraphy(a), "b": polygraphy(b)} for a, b in ((A, B), (B, A))]))
    expected = Path(write("out.json", results([A - B, last])))
    assert report_on(Path("subtract.onnx"), Path("in.json"), expected=expected).verdict == verdict


@pytest.mark.parametrize(("words", "verdict"), [(["größe", "b"], "pass"), (["größe", "c"], "fail")])
def test_a_string_output_is_held_to_expected_strings(words, verdict):
    onnx.save(parse("(string[2] x) => (string[2] y) { y = Identity (x) }"), "text.onnx")
    inputs, expected = write("x.json", '["größe", "b"]'), write("y.npy", saved(np.save, np.array(words)))
    assert report_on(Path("text.onnx"), Path(inputs), expected=Path(expected)).verdict == verdict
