import csv
import io
import json

import pytest

from xnnconfigs.errors import InputError
from xnnconfigs.hub.data.calibration_data import CalibrationData, passages

pytestmark = pytest.mark.unit
LINES = [
    "Le café était fermé, et j'ai dû rentrer.",
    'Elle dit: "où est; la crème?"',
    "Ça coûte | très cher",
]
ROWS = [{"id": f"a{n}", "review": line, "mood": "very good indeed"} for n, line in enumerate(LINES)]


def read(tmp_path, name, contents, column=""):
    (tmp_path / name).write_bytes(contents if isinstance(contents, bytes) else contents.encode())
    return passages(CalibrationData.of(f"{tmp_path / name}{column}").texts)


def table(rows, **dialect):
    csv.writer(text := io.StringIO(), **dialect).writerows(rows)
    return text.getvalue()


@pytest.mark.parametrize("delimiter", ",;\t|")
@pytest.mark.parametrize("quoting", [csv.QUOTE_MINIMAL, csv.QUOTE_ALL])
@pytest.mark.parametrize("header", [["ID", "Text", "Label"], ["nr", "review", "mood"], None])
def test_the_dialect_and_the_header_change_nothing(tmp_path, delimiter, quoting, header):
    rows = [header] * bool(header) + [row.values() for row in ROWS]
    assert read(tmp_path, "a.CSV", table(rows, delimiter=delimiter, quoting=quoting)) == LINES


def test_single_quotes_and_a_single_column(tmp_path):
    assert (
        read(
            tmp_path,
            "a.csv",
            table([row.values() for row in ROWS], quotechar="'", quoting=csv.QUOTE_ALL),
        )
        == LINES
    )
    assert read(tmp_path, "a.csv", table([["text"], *([line] for line in LINES)])) == LINES
    assert read(tmp_path, "a.csv", "\n".join(["text", *LINES])) == LINES


@pytest.mark.parametrize(
    "document",
    [
        ROWS,
        LINES,
        {"version": "1 of 2", "data": ROWS},
        {"id": [1, 2, 3], "TEXT": LINES},
        [{"id": 1, "messages": [{"role": "user", "content": line} for line in LINES]}],
        [{"conversations": [{"from": "human", "value": line}]} for line in LINES],
        [{"messages": [{"role": "user", "content": [{"type": "text", "text": x} for x in LINES]}]}],
    ],
)
def test_json_gives_its_text_alone(tmp_path, document):
    assert read(tmp_path, "a.json", json.dumps(document, indent=1)) == LINES
    if isinstance(document, list):
        assert read(tmp_path, "a.jsonl", "\n".join(map(json.dumps, document))) == LINES


def test_several_columns_of_text_need_a_choice(tmp_path):
    contents = table(
        [["id", "Question", "answer"], *([n, x, x.upper()] for n, x in enumerate(LINES))]
    )
    with pytest.raises(InputError, match=r"question, answer.*a\.csv:question"):
        read(tmp_path, "a.csv", contents)
    assert read(tmp_path, "a.csv", contents, ":Question") == LINES
    assert len(read(tmp_path, "a.csv", contents, ":question,answer")) == 6
    with pytest.raises(InputError, match="no column 'reply'"):
        read(tmp_path, "a.csv", contents, ":reply")


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16", "utf-16-be", "utf-16-le"])
def test_unicode_is_read(tmp_path, encoding):
    assert read(tmp_path, "a.txt", "\r\n".join(LINES).encode(encoding)) == LINES


def test_another_encoding_is_refused(tmp_path):
    with pytest.raises(InputError, match="save it as UTF-8"):
        read(tmp_path, "a.txt", LINES[0].encode("cp1252"))


@pytest.mark.parametrize(
    "above", ["sep=;\n", "Our reviews of May\n\n", "Our reviews of May;;\n;;\n"]
)
def test_lines_above_the_table_are_left_out(tmp_path, above):
    rows = [["id", "text", "label"], *(row.values() for row in ROWS)]
    assert read(tmp_path, "a.csv", above + table(rows, delimiter=";")) == LINES
