import csv
import gzip
import io
import json
import lzma
import tempfile
from pathlib import Path

import pyarrow
import pyarrow.parquet
import pytest
import zstandard
from hypothesis import given
from hypothesis import strategies as st

from stillhouse.corpus.readers import formats, hub
from stillhouse.corpus.readers.filters import Filter
from stillhouse.corpus.readers.records import Reader, only_text
from stillhouse.errors import UserError
from stillhouse.recipe.data import Data
from stillhouse.recipe.source import Source


def read(path, documents=False, bad_records="error", **source):
    reader = Reader(Data(sources=[{"path": str(path), **source}], bad_records=bad_records), documents)
    return [text for _, text in reader.read(0, lambda record, source: only_text(record, source, ("prompt",)))]


def as_table(rows, delimiter):
    writer = csv.DictWriter(text := io.StringIO(), rows[0], delimiter=delimiter, lineterminator="\n")
    writer.writeheader()
    writer.writerows(rows)
    return text.getvalue()


WRITERS = {
    "a.jsonl": lambda rows: "\n\n".join(json.dumps(row, ensure_ascii=False) for row in rows),
    "a.json": lambda rows: json.dumps(rows, indent=2),
    "wrapped.json": lambda rows: json.dumps({"data": rows}),
    "a.csv": lambda rows: as_table(rows, ","),
    "semicolons.CSV": lambda rows: as_table(rows, ";"),
    "a.tsv": lambda rows: as_table(rows, "\t"),
}
COMPRESSORS = {"": bytes, ".gz": gzip.compress, ".xz": lzma.compress, ".zst": zstandard.compress}
TEXTS = st.lists(st.text("ab ,;\"'\n\t{}\\é猫🦊", min_size=1).map(str.strip).filter(bool), min_size=1, max_size=6)


@pytest.mark.parametrize("name", WRITERS)
@given(
    TEXTS,
    st.sampled_from(["utf-8", "utf-8-sig", "utf-16"]),
    st.sampled_from(["\n", "\r\n"]),
    st.sampled_from(list(COMPRESSORS)),
    st.sampled_from(["prompt", "Prompt"]),
)
def test_texts_survive_however_the_file_was_saved(name, texts, encoding, newline, compression, key):
    content = WRITERS[name]([{"id": i, key: text} for i, text in enumerate(texts)]).replace("\n", newline)
    with tempfile.TemporaryDirectory() as folder:
        path = Path(folder, name + compression)
        path.write_bytes(COMPRESSORS[compression](content.encode(encoding)))
        assert read(path) == texts


def test_folders_globs_captions_and_parquet():
    Path("lists").mkdir()
    Path("lists/a.txt").write_text("one\n\ntwo\n")
    pyarrow.parquet.write_table(pyarrow.table({"prompt": ["three"], "n": [1]}), "lists/b.parquet")
    Path("captions").mkdir()
    for name, text in {"1.txt": "a cat\non a mat", "1.png": "", "2.txt": "a dog"}.items():
        Path("captions", name).write_text(text, "utf-8")
    assert read("lists") == ["one", "two", "three"]
    assert read("lists/*.parquet") == ["three"]
    assert read("captions") == ["a cat\non a mat", "a dog"]


def test_a_tsv_without_quoting_keeps_its_quotes():
    Path("a.tsv").write_text('Prompt\tKind\n"OPEN" on a sign\tx\nthe word "no"\ty\n')
    assert read("a.tsv") == ['"OPEN" on a sign', 'the word "no"']


@pytest.mark.parametrize(
    ("above", "below"), [("# Source: a, b\n", ""), ("My prompts;\n\n", ""), ("```csv\n", "```\n"), ("sep=;\n", "")]
)
def test_lines_around_a_table_are_not_data(above, below):
    Path("a.csv").write_text(f"{above}id;Prompt\n1;a fox\n2;text\n{below}", "utf-8")
    assert read("a.csv") == ["a fox", "text"]


def test_a_table_without_a_header_does_not_lose_its_first_text():
    Path("a.csv").write_text("a fox in the snow\na dog\n")
    with pytest.raises(UserError, match="not a header"):
        read("a.csv")


def test_a_key_may_first_appear_on_line_50000():
    Path("a.jsonl").write_text('{"prompt": "early"}\n' * 49_999 + '{"prompt": "late", "score": 4}\n', "utf-8")
    assert read("a.jsonl", filter="score >= 3") == ["late"]


def test_a_long_document_is_read_whole_in_pieces():
    Path("a.txt").write_text(text := "A line of words, and more.\n" * 5000, "utf-8")
    assert len(pieces := read("a.txt", documents=True)) > 2
    assert "".join(pieces) == text


@pytest.mark.parametrize(
    ("line", "message"),
    [
        (b'{"prompt": ', "not valid JSON"),
        (b'{"prompt": "caf\xe9"}', "UTF-8"),
        (b'{"a": 1, "b": 2}', "no column"),
        (b"[" * 10**5, "nested deeper"),
        (b'"' + b"x" * formats.MAX_RECORD, "over the limit"),
    ],
    ids=["syntax", "encoding", "column", "depth", "size"],
)
def test_a_bad_record_is_reported_by_line_or_skipped(line, message):
    Path("a.jsonl").write_bytes(b'{"prompt": "one"}\n' + line + b'\n{"prompt": "two"}\n')
    with pytest.raises(UserError, match=f"a.jsonl:2: .*{message}"):
        read("a.jsonl")
    assert read("a.jsonl", bad_records="skip") == ["one", "two"]


@pytest.mark.parametrize(
    ("text", "kept"),
    [
        ("n >= 3", True),
        ("n > 3 or lang == 'en'", True),
        ("not lang in ['en', 'de']", False),
        ("1 < n < 3", False),
        ("absent == 1", False),
    ],
)
def test_filters_compare_columns(text, kept):
    assert Filter(text).keeps({"n": "3", "lang": "en"}) is kept


def test_a_filter_is_never_run_as_python():
    with pytest.raises(UserError, match="cannot read the filter"):
        Filter("open('made', 'w')")
    assert not Path("made").exists()


def test_a_dropped_stream_is_retried_without_loss_or_repeats(monkeypatch):
    drops = [2, 4]

    class Flaky:
        def __iter__(self):
            for i in range(6):
                if drops and i == drops[0]:
                    raise ConnectionError(drops.pop(0))
                yield i

    monkeypatch.setattr(hub, "_open", lambda _: Flaky())
    monkeypatch.setattr(hub, "RETRY_SECONDS", (0,))
    assert [row for _, row in hub.stream_rows(Source(path="some/set"))] == list(range(6))
