import csv
import gzip
import io
import json
import tracemalloc

import pyarrow
import pyarrow.parquet
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from llmctl.recipes.errors import InputError
from llmctl.runtime.data import json_records
from llmctl.runtime.data.record import Record
from llmctl.runtime.data.records import read_records

ROWS = [
    {"Prompt": 'Grüße, "world"; 你好', "Output Tokens": 3},
    {"Prompt": "two\nlines\u2028", "Output Tokens": 12},
]
EXPECTED = [tuple(row.values()) for row in ROWS]


def table(rows, delimiter=","):
    out = io.StringIO()
    writer = csv.writer(out, delimiter=delimiter, lineterminator="\n")
    writer.writerows([rows[0], *(row.values() for row in rows)])
    return out.getvalue()


def json_lines(rows):
    return "\n\n".join(json.dumps(row, ensure_ascii=False) for row in rows)


FORMS = {
    "a.jsonl": json_lines(ROWS),
    "lines.json": json_lines(ROWS),
    "lines.txt": "\n" + json_lines(ROWS),
    "array.JSON": json.dumps(ROWS, indent=2, ensure_ascii=False),
    "array.jsonl": json.dumps(ROWS),
    "wrapped.json": json.dumps({"data": ROWS}, indent=1),
    "a.csv": table(ROWS) + ",\n\n",
    "semicolons.csv": "\n" + table(ROWS, ";"),
    "excel.csv": "sep=|\n" + table(ROWS, "|"),
    "typed.csv": table(ROWS).replace(",O", ", O").replace('",', '", '),
    "a.tsv": table(ROWS, "\t"),
}


def requests(path):
    return [(record.text("prompt"), record.count("output_tokens")) for record in read_records(path)]


@pytest.mark.parametrize("name", FORMS)
def test_every_form_in_every_encoding_gives_the_same(tmp_path, name):
    for encoding in ("utf-8", "utf-8-sig", "utf-16", "utf-16-le", "utf-16-be", "utf-32"):
        for newline in ("\n", "\r\n", "\r"):
            (tmp_path / name).write_text(FORMS[name], encoding, newline=newline)
            assert requests(tmp_path / name) == EXPECTED, (encoding, newline)


def test_parquet_gzip_and_the_home_folder(tmp_path, monkeypatch):
    monkeypatch.setenv("HOME", str(tmp_path))
    pyarrow.parquet.write_table(pyarrow.Table.from_pylist(ROWS), tmp_path / "a.parquet")
    (tmp_path / "a.csv.gz").write_bytes(gzip.compress(table(ROWS).encode()))
    assert requests("~/a.parquet") == requests("~/a.csv.gz") == EXPECTED


def test_text_is_a_record_a_line_but_a_record_a_file_in_a_folder(tmp_path):
    (tmp_path / "b.txt").write_text("{not json\n\n  two \n")
    assert [(each.where[-7:], each.text("text")) for each in read_records(tmp_path / "b.txt")] == [
        ("b.txt:1", "{not json"),
        ("b.txt:3", "  two "),
    ]
    for name in ("a.json", "._b.txt", "README.md", "image.png"):
        (tmp_path / name).write_text('["first"]')
    assert [each.text("text") for each in read_records(tmp_path)] == ["first", "{not json\n\n  two "]


@pytest.mark.parametrize(
    ("name", "content", "message"),
    [
        ("a.jsonl", b'{"a": 1}\n\n{"a": 2\n{"a": 3}\n', "a.jsonl:3: not valid JSON"),
        ("a.jsonl", b'{"a": 1}\n{"a": "cut', "a.jsonl:2: not valid JSON"),
        ("a.json", b'[\n{"a": 1},\n{"a": 2}', "a.json:3: not valid JSON"),
        ("a.jsonl", b'\n{"a": 1, "a": 2}', "a.jsonl:2: the field 'a' appears twice"),
        ("a.jsonl", b'{"a": 1, "A": 2}', "appears twice"),
        ("a.jsonl", b"12", "a.jsonl:1: expected an object"),
        ("a.jsonl", b'"a"\n{"n": ' + b"9" * 5000 + b"}", "a.jsonl:2: a number has too many digits"),
        ("a.txt", b'{"n": ' + b"9" * 5000 + b"}", "a.txt:1: a number has too many digits"),
        ("a.jsonl", b"[" * 100_000, "nested too deeply"),
        ("a.csv", b'prompt\n"one\ntwo"\nHello, world\n', "a.csv:4: 2 cells, but the header has 1"),
        ("a.csv", b'a,b\n1,"open\n2,3\n', "a.csv:2: not valid CSV"),
        ("a.csv", b"My prompts,\nid,prompt\n1,Hi\n", "a.csv:2: .*the first row must name the columns"),
        ("a.csv", b"a,A\n1,2\n", "a.csv:1: the field 'a' appears twice"),
        ("a.txt", "one\ncafé".encode("cp1252"), "a.txt:2: this is not UTF-8"),
        ("a.parquet", b"PAR1 cut", "not a readable Parquet"),
        ("a.parquet", b"version https://git-lfs.github.com/spec/v1", "git lfs pull"),
        ("a.xlsx", b"PK\3\4", "save it as CSV"),
        ("a.txt.gz", gzip.compress(b"text")[:-6], "can't be read"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_errors_name_the_file_the_line_and_the_cause(tmp_path, name, content, message):
    (tmp_path / name).write_bytes(content)
    with pytest.raises(InputError, match=message):
        list(read_records(tmp_path / name))


def test_numbers_as_spreadsheets_write_them():
    assert [Record("", {"n": value}).count("n") for value in (128, 128.0, " 128 ", "128.0", "1.28e2")] == [
        128
    ] * 5
    assert [Record("", {"i": value}).token_ids("i") for value in ([1, 2], "[1, 2]", "1 2")] == [[1, 2]] * 3
    for value in (0, 1.5, True, "1,000", "1.000", "nan", [1]):
        with pytest.raises(InputError, match="positive integer"):
            Record("", {"n": value}).count("n")
    for value in ([], [-1], [1.5], [True], [[1]], 7, "a b"):
        with pytest.raises(InputError, match="token ids"):
            Record("", {"i": value}).token_ids("i")


@pytest.mark.parametrize(("name", "line"), [("a.txt", "%d"), ("a.jsonl", '{"text": "%d"}'), ("a.csv", "%d")])
def test_a_long_file_streams_in_flat_memory(tmp_path, name, line):
    (tmp_path / name).write_text("".join(line.replace("%d", f"{n:01000}") + "\n" for n in range(4000)))
    tracemalloc.start()
    count = sum(1 for _ in read_records(tmp_path / name))
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert count >= 3999
    assert peak < 1_000_000


texts = st.text(st.characters(codec="utf-8", exclude_characters="\0\r\ufeff"), min_size=1).filter(str.strip)


@settings(max_examples=60)
@given(prompts=st.lists(texts, min_size=1, max_size=5), chunk=st.integers(1, 40))
def test_any_text_comes_back_wherever_the_reads_end(tmp_path_factory, prompts, chunk):
    folder = tmp_path_factory.mktemp("records")
    rows = [{"prompt": prompt, "output_tokens": 1} for prompt in prompts]
    forms = {"a.jsonl": json_lines(rows), "a.json": json.dumps(rows, indent=1), "a.csv": table(rows)}
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(json_records, "_CHUNK", chunk)
        for name, content in forms.items():
            (folder / name).write_text(content, "utf-8")
            assert requests(folder / name) == [(prompt, 1) for prompt in prompts]


@settings(max_examples=150)
@given(content=st.binary(max_size=30) | st.text('[]{}",:;\n a1\\', max_size=30).map(str.encode))
def test_any_bytes_are_read_or_refused(tmp_path_factory, content):
    folder = tmp_path_factory.mktemp("records")
    for name in ("a.txt", "a.json", "a.csv"):
        (folder / name).write_bytes(content)
        try:
            places = [record.where for record in read_records(folder / name)]
        except InputError as error:
            places = [str(error)]
        assert all(place.startswith(str(folder / name)) for place in places)


def fields(path, content):
    path.write_text(content)
    return [record.fields for record in read_records(path)]


def test_only_a_files_one_object_wraps_records_and_never_under_a_fields_name(tmp_path):
    file = tmp_path / "a.json"
    assert fields(file, '{"prompts": ["a", "b"]}') == [{"text": "a"}, {"text": "b"}]
    for rows in (
        [{"prompt": ["a", "b"]}],
        [{"text": "a"}, {"tags": ["a", "b"]}],
        [{"tags": ["a"]}, {"text": "a"}],
        [{"tools": [{"name": "f"}], "text": "a"}],
        [{}, {"a": {}}],
    ):
        assert fields(file, json_lines(rows)) == rows


odd_texts = st.lists(st.sampled_from(["\\", '"', "NaN", "ud83d", "\ud83d", "\ude00", ", ", "\0", "9" * 1000]))
json_values = st.recursive(
    st.none() | st.booleans() | st.integers() | st.floats(allow_nan=False) | odd_texts.map("".join),
    lambda inner: st.lists(inner) | st.dictionaries(st.text(max_size=3), inner),
    max_leaves=8,
)


@given(values=st.lists(json_values, max_size=3), indent=st.sampled_from([None, 1]))
def test_json_means_what_it_does_to_python(tmp_path_factory, values, indent):
    content = json.dumps([{"a": [value], "missing": float("nan")} for value in values], indent=indent)
    expected = [{"a": row["a"]} for row in json.loads(content)]
    assert fields(tmp_path_factory.mktemp("json") / "a.json", content) == expected


@pytest.fixture
def small_limits(monkeypatch):
    for module in ("lines", "json_records", "arrow_records"):
        monkeypatch.setattr(f"llmctl.runtime.data.{module}.MAX_CHARACTERS", 1000)
    monkeypatch.setattr(json_records, "MAX_VALUES", 100)
    monkeypatch.setattr(json_records, "_CHUNK", 64)


@pytest.mark.parametrize(
    ("name", "content"),
    [
        ("a.txt", "a\n" + "b" * 2000),
        ("a.csv", "text\n" + "b" * 2000),
        ("a.csv", 'text\n"' + "b\n" * 2000),
        ("a.jsonl", '"a"\n{"text": "' + "b" * 2000),
        ("a.json", '[\n{"text": [\n' + '"bbbbbbbbbbbbbbbbbbbbbbbbb",\n' * 90),
        ("a.jsonl", '"a"\n{"input_ids": [' + "1," * 200),
    ],
    ids=lambda value: value[:12],
)
def test_a_record_beyond_the_limits_is_refused_before_its_end(tmp_path, small_limits, name, content):
    with pytest.raises(InputError, match=f"{name}:2: this record has more than"):
        fields(tmp_path / name, content)


def test_a_parquet_row_beyond_the_limit_is_refused(tmp_path, small_limits):
    pyarrow.parquet.write_table(pyarrow.table({"text": [*"abcdefgh", "b" * 2000]}), tmp_path / "a.parquet")
    with pytest.raises(InputError, match="row 9: this record has more than"):
        list(read_records(tmp_path / "a.parquet"))


@pytest.mark.parametrize("form", ["%s", '{"data": %s}'])
def test_the_limit_is_on_a_record_and_not_on_a_line_of_many(tmp_path, small_limits, form):
    rows = [{"text": f'{n}, "😀, NaN, \\'} for n in range(500)]
    content = json.dumps([{**row, "score": float("nan")} for row in rows])
    assert fields(tmp_path / "a.json", form % content) == rows
