"""CNTK text format, held to the rules of CNTK's own reader."""

import contextlib
import random

import numpy as np
import pytest

from nodewise.engine.errors import InputError, Unsupported
from nodewise.engine.feeds.samples import read_samples
from nodewise.engine.formats.model import Model
from nodewise.engine.ir.graph import Graph, Port, lengths_key
from nodewise.engine.request import Source
from tests.support.models import SHARED

TEXT = """\
7 |words 1:1 3:-2.5e+001 |# a |# bar\t|pair 1 2
7\t|words |# an empty step
|words 0:4
|# Only a comment.

9|pair 3 4|words 2:1
"""
WORDS = [[[0, 1, 0, -25], [0, 0, 0, 0], [4, 0, 0, 0]], [[0, 0, 1, 0], [0] * 4, [0] * 4]]


def model_with(timed=True, **shapes):
    axes = ("batch", "time")[: 1 + timed]
    ports = [Port(name, np.dtype("float32"), (*axes, *shape)) for name, shape in shapes.items()]
    lengths = {name: lengths_key(name) for name in shapes if timed}
    ports += [Port(key, np.dtype("int64"), ("batch",)) for key in lengths.values()]
    graph = Graph((), tuple(ports), (), {}, dynamic_ranks=dict.fromkeys(shapes, len(axes)), lengths=lengths)
    return Model("m.cntk", "cntk-v2", "", graph)


@pytest.fixture
def read(tmp_path):
    def read(text, timed=True, **shapes):
        (tmp_path / "data.txt").write_bytes(text.encode())
        (sample,) = read_samples(model_with(timed, **shapes), [Source.local(tmp_path / "data.txt")])
        return {name: array.tolist() for name, array in sample.items()}

    return read


@pytest.mark.parametrize("text", [TEXT, "\ufeff" + TEXT.replace("\n", "\r\n").rstrip()])
def test_sparse_and_dense_sequences_are_read_past_comments(read, text):
    assert read(text, words=[4], pair=[2]) == {
        **{"words": WORDS, "words.lengths": [3, 1]},
        **{"pair": [[[1, 2]], [[3, 4]]], "pair.lengths": [1, 1]},
    }


def test_with_no_id_on_the_first_line_each_line_is_a_sample(read):
    assert read("|x 1 2 3 4\n5 |x 5 6 7 8\n5 |x 0 0 0 0", False, x=[2, 2])["x"][:2] == [
        [[1, 2], [3, 4]],
        [[5, 6], [7, 8]],
    ]


def test_a_stream_of_another_name_is_linked_only_where_its_width_leaves_no_doubt(read):
    assert read("|labels 0 1 |features 1 2 3", False, Input3=[3]) == {"Input3": [[1, 2, 3]]}
    with pytest.raises(InputError, match='needs the input "Input3"'):
        read("|labels 0 1 0 |features 1 2 3", False, Input3=[3])


@pytest.mark.parametrize(
    ("text", "cause"),
    [
        ("|x 1 2\n|x 1", 'line 2 .*"x" has 1 values'),
        ("|x 2:1", "line 1 .*the index 2"),
        ("|x 1 two", "Line 1 .*'two' is not a number"),
        ("|x 0:1 5", "'5' is not index:value"),
        ("|x 0:1 0:2", "one index twice"),
        ("|x 1 2 |x 3 4", '"x" twice'),
        ("1 |x 1 2\n2 |x 1 2\n1 |x 1 2", "Line 3 .*sequence 1 goes on"),
        ("1 |x 1 2\n2 |y 1", 'sequence 2 of 2 has no "x"'),
        ("1 |x 1 2\n1 |x 1 2", "holds sequences"),
        ("|x 1 1e99", "do not fit"),
    ],
)
def test_a_fault_is_named_with_its_line(read, text, cause):
    with pytest.raises(InputError, match=cause):
        read(text, False, x=[2])


def test_damaged_text_gives_only_our_own_errors(read):
    draw, refused = random.Random(0), 2000
    pieces = [*"|#:.-+e_ \t\n\r\0\x1c09x²٣", "", "nan", "1e999", "9" * 30, "|words", "|pair"]
    for _ in range(refused):
        text = list(TEXT)
        for _ in range(draw.choice([1, 2, 5])):
            text[draw.randrange(len(text))] = draw.choice(pieces)
        with contextlib.suppress(InputError, Unsupported):
            read("".join(text), words=[4], pair=[2])
            refused -= 1
    assert 0 < refused < 2000


@pytest.mark.parametrize("path", sorted((SHARED / "cntk/ctf").glob("*.ctf")), ids=lambda path: path.stem)
def test_real_files_read_as_cntk_read_them(read, path):
    want = dict(np.load(path.with_suffix(".npz")))
    shapes = {name: array.shape[2:] for name, array in want.items() if array.ndim == 3}
    assert read(path.read_text(), **shapes) == {name: array.tolist() for name, array in want.items()}
