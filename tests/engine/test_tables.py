"""A CSV file gives its true values, or a message that names the cause."""

import tracemalloc
from pathlib import Path

import numpy as np
import pytest

from nodewise.engine.errors import InputError
from nodewise.engine.feeds.batches import read_batches
from nodewise.engine.report.remarks import collected_remarks
from nodewise.engine.request import Source
from tests.support.models import model_of, noise, parse

MIXED = "float[n, 1] age, int64[n] id, string[n, 1] city, bool[n, 1] member"


@pytest.fixture
def read(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)

    def read(text, inputs="double[n, m] a", name="given.csv"):
        Path(name.rpartition("=")[2]).write_bytes(text.encode() if isinstance(text, str) else text)
        model = model_of(parse(f"({inputs}) => (float y) {{ y = Constant <value_float = 1.0> () }}"))
        (sample,) = read_batches(model, [Source.local(Path(name))])
        return {name: array.tolist() for name, array in sample.items()}

    return read


@pytest.mark.parametrize(
    ("text", "values"),
    [
        ("v\n\u22121.5\n\u22122.5\n3.5\n", [[-1.5], [-2.5], [3.5]]),
        ("\u22121.5\n3.5\n", [[-1.5], [3.5]]),
        ("wert\n1,5\n2,25\n", [[1.5], [2.25]]),
        ("Wert in mm\r\n1,5\r\n2\r\n\r\n", [[1.5], [2]]),
        ("1,5\n2,25\n", [[1, 5], [2, 25]]),
        ('"1,5","2"\n"3","4,125"\n', [[1.5, 2], [3, 4.125]]),
        ('"a;b",c\n1,2\n', [[1, 2]]),
        ("a, mm;b\n1,5;2\n", [[1.5, 2]]),
        ("0.0\n0.5\n", [[0], [0.5]]),
        ("0,1,2", [[0, 1, 2]]),
        (",0\n0,0.5\n1,7\n", [[0.5], [7]]),
        ('"","x"\n"first",0.5\n', [[0.5]]),
        ("Report\nof May,,\n,,\nx,y,\n\n1,2,\n\n3,4\n,,\n", [[1, 2], [3, 4]]),
        ("sep=;\n1;2\n", [[1, 2]]),
        ("sep=;\n1,5\n2,25\n", [[1.5], [2.25]]),
        ('# x,"y\n1 2\n# more\n  3   4 \n# end', [[1, 2], [3, 4]]),
        ("x y\r1 2\r", [[1, 2]]),
        ('1, "2"\n', [[1, 2]]),
        ("TRUE\nFalse\n", [[1], [0]]),
        ("inf\n1\n", [[np.inf], [1]]),
        ("Größe\t2nd\n1\t2\n".encode("cp1252"), [[1, 2]]),
    ],
)
def test_a_table_gives_its_true_values(read, text, values):
    assert read(text) == {"a": values}


@pytest.mark.parametrize(
    ("text", "cause"),
    [
        ('v\n1.5\n""\n2.5\n', "line 3, '' is not a number. Write nan"),
        ('v\n""\n2.5\n', "line 2, '' is not a number"),
        ('""\n2.5\n', "line 1, '' is not a number"),
        ('v\n2.5\n""\n', "line 3, '' is not a number"),
        ("v\n1.5\n\n2.5\n", "line 3 is a row with no values"),
        ("v\n\n2.5\n", "line 2 is a row with no values"),
        ("a,b\n1,2\n,\n3,4\n", "line 3 is a row with no values"),
        ("a,b\n1,2\n,\n", "line 3 is a row with no values"),
        ("a,b\n# 1,2\n3,4\n", "line 2 may be a comment or a row"),
        ("a,b\n,\n3,4\n", "line 2 is a row with no values"),
        ("a;b\n#NV;2\n3;4\n", "line 2, '#NV' is not a number"),
        ("1,2\n#¡DIV/0!,4\n", "line 2, '#¡DIV/0!' is not a number"),
        ("####\n1\n", "line 1, '####' is not a number"),
        ("#NV\n1\n", "line 1, '#NV' is not a number. A comment begins with '# '"),
        ("NA\n1\n", "line 1, 'NA' is not a number"),
        ("5%\n1\n", "line 1, '5%' is not a number"),
        ("v\nmissing\n1\n", "line 2, 'missing' is not a number"),
        ("a,b\nmm,kg\n1,2\n", "line 2, 'mm' is not a number"),
        ("Report\n1,2,3\n", "line 2, '1,2,3' is not a number"),
        ("0\n0.5\n1.5\n", "line 1, '0', may be values or pandas' numbering"),
        ("0,1\n0.5,0.5\n", "pandas' numbering"),
        ("0,1,2\n101,7,102\n", "pandas' numbering"),
        ("v\n1,234\n", "'1,234' on line 2 may mark thousands"),
        ("1.234;2,5\n", "may mark thousands"),
        ("v\n1 234\n", "'1 234' is not a number"),
        ("1,2\n3,4,5\n", "line 2 has 3 values, where the first row has 2"),
        ('1,2\n3,"4\n5,6\n', "quote"),
        ("1_0", "not a number"),
        ("1e999", "too large"),
        ("a,b\n", "no row of numbers"),
    ],
)
def test_a_table_that_could_be_misread_is_refused_with_the_cause(read, text, cause):
    with pytest.raises(InputError, match=f"given.csv.*{cause}"):
        read(text)


def test_integers_keep_every_digit_however_they_are_written(read):
    odd = 2**53 + 1
    assert read(f"{odd},1.0,-{odd}.0,2e3", "int64[4] a") == {"a": [odd, 1, -odd, 2000]}
    assert read(f"{2**64 - 1},1.0", "uint64[2] a") == {"a": [2**64 - 1, 1]}
    causes = {
        f"{odd}.5": "not an integer",
        "nan": "not an integer",
        f"{2**63}": "fit int64",
        f"1e-{2**70}": "fit int64",
    }
    for text, cause in causes.items():
        with pytest.raises(InputError, match=f"line 1, .*{cause}"):
            read(text, "int64[1] a")


def test_headings_link_columns_to_inputs_of_any_type(read):
    text = f',member,city,label,id,age\n0,True,"Köln, Süd",yes,{2**53 + 1},1.5\n1,False,007,no,2,nan\n'
    with collected_remarks() as remarks:
        sample = read(text, MIXED)
    np.testing.assert_array_equal(sample.pop("age"), [[1.5], [np.nan]])
    assert sample == {"id": [2**53 + 1, 2], "city": [["Köln, Süd"], ["007"]], "member": [[True], [False]]}
    assert "Not inputs of the model, and so not used: label." in remarks


@pytest.mark.parametrize(
    ("text", "inputs", "name", "sample"),
    [
        ("b,a\n1,2\n3,4", "float[1, 1] a, float[1, 1] b", "a.csv", {"a": [[2], [4]], "b": [[1], [3]]}),
        ("b,a\n1,2", "float a, float b", "t.csv", {"a": 2, "b": 1}),
        ('a, b\n1, "x, y"\n2, z', "int64[n] a, string[n] b", "t.csv", {"a": [1, 2], "b": ["x, y", "z"]}),
        ("x,label\n1,2\n3,4", "float[n] x", "t.csv", {"x": [1, 3]}),
        ('text\n"good, or not"\n1', "string[n] text", "text=t.csv", {"text": ["good, or not", "1"]}),
        ("x,y,z\n1,2,3\n4,5,6", "float[n, 3] x", "t.csv", {"x": [[1, 2, 3], [4, 5, 6]]}),
        ('x\n"a\n# b\n\nc"\nd', "string[n] x", "t.csv", {"x": ["a\n# b\n\nc", "d"]}),
        ("x,y,z\n1,2,3", "float[n] x", "t.csv", {"x": [1, 2, 3]}),
    ],
)
def test_a_table_is_split_only_for_inputs_that_take_a_column(read, text, inputs, name, sample):
    assert read(text, inputs, name) == sample


@pytest.mark.parametrize(
    ("text", "cause"),
    [
        ("Age,id,city,member\n1,2,x,1\n", 'Did you mean "age"'),
        ("AGE,ID,CITY,MEMBER\n1,2,x,1\n", "Not used: AGE, ID"),
        ("age,id,city,member,id\n1,2,x,1,3\n", '"id" twice'),
        ("age,id,city,member\n,2,x,1\n", "in the column \"age\" on line 2, '' is not a number"),
        ("age,id,city,member\n1,2,Köln,1\n".encode("cp1252"), "line 2, .* is not UTF-8"),
        ("city,age,id,member\n# 1,1,2,1\nx,1,2,1\n", "may be a comment or a row"),
    ],
)
def test_a_column_that_does_not_suit_its_input_is_named(read, text, cause):
    with pytest.raises(InputError, match=cause):
        read(text, MIXED)


def test_a_title_does_not_make_decimals_of_two_columns(read):
    with pytest.raises(InputError, match="two columns under a title"):
        read("Run A\n10,20\n30,40\n", "float[n, 2] x")


def test_a_table_takes_little_more_memory_than_its_text(tmp_path):
    np.savetxt(path := tmp_path / "a.csv", values := noise(1000, 30), "%.9g", ",")
    model = model_of(parse("(float[n, 30] a) => (float[n, 30] y) { y = Neg (a) }"))
    tracemalloc.start()
    (sample,) = read_batches(model, [Source.local(path)])
    _, peak = tracemalloc.get_traced_memory()
    tracemalloc.stop()
    np.testing.assert_array_equal(sample["a"], values)
    assert peak < 4 * path.stat().st_size
