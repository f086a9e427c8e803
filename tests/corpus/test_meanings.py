"""A file is read as its author meant it, or the reader says what is in doubt and which key decides it."""

import gzip
import json
import math
import time
import tracemalloc
from pathlib import Path

import pyarrow
import pyarrow.parquet
import pytest

from harness import refusal
from stillhouse.corpus import prompts
from stillhouse.corpus.chat.chats import parse_prompt, parse_record
from stillhouse.corpus.readers import json_files
from stillhouse.corpus.readers.filters import Filter
from stillhouse.corpus.readers.formats import MAX_RECORD
from stillhouse.corpus.readers.records import Reader, only_text
from stillhouse.corpus.text import spool
from stillhouse.errors import BadRecord, UserError
from stillhouse.recipe.data import Data


def open_reader(name, content=None, documents=False, bad_records="error", **source):
    if content is not None:
        Path(name).write_bytes(content if isinstance(content, bytes) else content.encode())
    return Reader(Data(sources=[{"path": name, **source}], bad_records=bad_records), documents)


def texts_of(reader):
    usual = spool.COLUMNS if reader.documents else prompts.COLUMNS
    return [text for _, text in reader.read(0, lambda record, source: only_text(record, source, usual))]


def read(*arguments, **settings):
    return texts_of(open_reader(*arguments, **settings))


def told(*arguments, **settings):
    """The lines that the tokens stage would print."""
    reader = open_reader(*arguments, **settings)
    texts_of(reader)
    return "\n".join(f"{count} {reason}" for reason, count in reader.counts.items())


def jsonl(*records):
    return "\n".join(map(json.dumps, records))


@pytest.mark.parametrize(
    ("content", "expected"),
    [
        ("prompt\na red fox, in snow,  4k\n", ["a red fox, in snow,  4k"]),
        (
            'prompt\n"a fox, red"\na sign, "OPEN", red\n"OPEN" sign\n',
            ["a fox, red", 'a sign, "OPEN", red', '"OPEN" sign'],
        ),
        ("text\n    return a, b\n  pass\n", ["    return a, b", "  pass"]),
        ("Prompts, May 2026;;\nID;PROMPT\n1;a fox\n", ["a fox"]),
        ("Prompts, May 2026\nExported by Ann\n\nid\tprompt\n1\ta fox\n", ["a fox"]),
        ("# prompt, id\nid,prompt\n1,a fox\n", ["a fox"]),
        ("My list\nprompt\na fox\n", ["a fox"]),
        ("My list\ntext\na fox\n", ["a fox"]),
        ("Image prompt\na fox\ntext\n", ["a fox", "text"]),
        ("#,prompt\n1,a fox\n2,text\n", ["a fox", "text"]),
        ("id,prompt\n1,a fox\n\ufeffid,prompt\n2,a cat\n", ["a fox", "a cat"]),
        ("ID,Prompts\n1,a fox\n", ["a fox"]),
        ("Prompts\na fox\n", ["a fox"]),
        ("Prompts\nneon, text, logo\ntext\n", ["neon, text, logo", "text"]),
        ("Image description\na fox\n", ["a fox"]),
        ("Beschreibung\nein Fuchs\n", ["ein Fuchs"]),
        ("提示词\n雪地里的一只红狐狸\n", ["雪地里的一只红狐狸"]),
        ('id, prompt\n1, a fox\n2, "a cat, grey"\n', ["a fox", "a cat, grey"]),
        ('id,prompt\n1,    return 1\n2, "a cat, grey"\n', ["    return 1", "a cat, grey"]),
        ('id,prompt\n1,"a fox,\n\n  red"\n', ["a fox,\n\n  red"]),
        ("note,prompt,note,,\na,a fox,b,,\n", ["a fox"]),
        ('id,prompt\n1,NaN\n2,"NaN"\n3,nan bread\n', ["", "NaN", "nan bread"]),
    ],
)
def test_a_table_gives_its_texts_as_written(content, expected):
    assert read("a.csv", content) == expected


@pytest.mark.parametrize(
    "lines",
    [
        ["a red fox", "a cat"],
        ["fox", "cat"],
        ["雪地里的一只红狐狸", "一只猫"],
        ["雪地里的一只红狐狸", "a cat"],
        ["red fox", "blue cat", "neon sign, text, logo", "old mill", "kite, sky, blue"],
        ["red fox", "neon sign, text, logo", "kite, sky, blue"],
        ["neon sign, text, logo", "old mill", "kite, sky, blue"],
        ["red fox", "blue cat", "text", "old mill"],
        ["a fox, in snow", "a cat, on a mat"],
    ],
)
def test_a_table_with_no_header_is_refused_until_the_source_says_so(lines):
    with pytest.raises(UserError, match="header: false"):
        read("a.csv", "\n".join(lines))
    assert read("a.csv", header=False) == lines


def test_the_source_can_place_the_header_and_number_the_columns():
    assert read("a.csv", "a,b\nwhat to draw\na fox\n", header=2) == ["a fox"]
    assert read("a.csv", "a red fox\na cat\n", header=True) == ["a cat"]
    assert read("a.csv", "7;a fox\n8;a cat\n", header=False, columns={"prompt": 2}) == ["a fox", "a cat"]


def test_a_header_beyond_the_end_is_refused():
    with pytest.raises(UserError, match="ends before that line"):
        read("a.csv", "prompt\na fox\n", header=9)


def test_lines_that_are_taken_for_a_header_or_a_title_are_told():
    assert "'sunset', is taken as a header; if not, set `header: false`" in told("a.csv", "sunset\na red fox\n")
    assert "2 lines above the header" in told("a.csv", "My list\nMay\nid,prompt\n1,a fox\n")
    assert told("a.csv", "prompt\na fox\n") == ""


@pytest.mark.parametrize(
    ("name", "content"),
    [
        ("a.csv", "prompt,prompt\nfirst,second\n"),
        ("a.csv", "Prompt,prompt \nfirst,second\n"),
        ("a.jsonl", '{"prompt": "first", "prompt": "second"}'),
        ("a.json", '[{"prompt": "first", "PROMPT": "second"}]'),
    ],
)
def test_a_repeated_key_is_refused(name, content):
    with pytest.raises(UserError, match="'prompt' appears twice"):
        read(name, content)


def test_a_quote_that_joins_rows_is_left_to_the_source_to_decide():
    with pytest.raises(UserError, match=r"a\.tsv:2: a quote joins .*`quotes: false`"):
        read("a.tsv", 'prompt\tk\n"open sign\tA\na cat\tB\na TV of 50"\tC\n')
    assert read("a.tsv", quotes=False) == ['"open sign', "a cat", 'a TV of 50"']
    assert read("a.tsv", quotes=True) == ["open sign\tA\na cat\tB\na TV of 50"]
    assert "`quotes: false`" in told("a.csv", 'prompt,k\n"open sign,A\na TV of 50",C\n')
    assert "`quotes: false`" in told("a.csv", 'prompt\n"open sign\na cat\na TV of 50"\n')


@pytest.mark.parametrize("encoding", ["utf-16-le", "utf-16-be"])
def test_utf_16_with_no_mark_is_read_or_refused(encoding):
    assert read("a.txt", "a fox\na cat".encode(encoding)) == ["a fox", "a cat"]
    assert read("a.txt", "“open” on a sign".encode(encoding)) == ["“open” on a sign"]
    for text in ("рыжая лиса\nмышь и лиса\n", "一只猫\n一只狗\n"):
        with pytest.raises(UserError, match="as UTF-8"):
            read("a.txt", text.encode(encoding))


@pytest.mark.parametrize("place", [0, 1, 2])
def test_a_record_without_its_prompt_is_bad_wherever_it_stands(place):
    records = [{"id": 2}, {"error": "rate limit"}]
    records.insert(place, {"id": 1, "prompt": "a fox"})
    reader = open_reader("a.jsonl", jsonl(*records), bad_records="skip")
    assert texts_of(reader) == ["a fox"]
    assert reader.counts["bad records skipped"] == 2


def test_a_files_only_column_is_read_whatever_its_name():
    content = jsonl({"error": "busy"}, {"scene": "a fox"}, {"scene": "a cat"})
    assert read("a.jsonl", content, bad_records="skip") == ["a fox", "a cat"]
    assert "2 records are read from their only key, 'scene'" in told("a.jsonl", bad_records="skip")
    content = jsonl({"error": "busy"}, {"error": "busy"}, {"prompt": "a fox"})
    assert read("a.jsonl", content, bad_records="skip") == ["a fox"]


def test_a_second_choice_of_column_is_told():
    assert "1 records have an empty 'prompt', so their 'caption' is read" in told("a.csv", "prompt,caption\n,a fox\n")


@pytest.mark.parametrize("name", ["a.jsonl", "a.json", "a.csv", "a.parquet"])
def test_nan_is_a_missing_value(name):
    record = {"instruction": "Hi", "input": math.nan, "output": "Hello."}
    Path("a.jsonl").write_text(json.dumps(record), "utf-8")
    Path("a.json").write_text(json.dumps({"data": [record]}), "utf-8")
    Path("a.csv").write_text("instruction,input,output\nHi,NaN,Hello.\n")
    pyarrow.parquet.write_table(pyarrow.Table.from_pylist([record]), "a.parquet")
    ((_, chat),) = open_reader(name, documents=True).read(0, parse_record)
    assert [message["content"] for message in chat.messages] == ["Hi", "Hello."]


def test_json_as_a_chat_model_writes_it_is_read_or_its_fault_is_shown():
    assert read("a.jsonl", '```jsonl\n{"prompt": "a"},\n{"prompt": "b"}\n```\n') == ["a", "b"]
    with pytest.raises(UserError, match="1: not valid JSON: Expecting value at '```json'"):
        read("a.json", '```json\n["a"]\n```\n')


def test_an_empty_file_is_not_blamed_on_the_filter():
    assert read("a.csv", "prompt,keep\n", filter="keep") == []


def test_infinity_is_no_text():
    with pytest.raises(UserError, match="should be text"):
        read("a.jsonl", '{"prompt": Infinity}')


@pytest.mark.parametrize("media", ["{}.mp4", "{}.MOV", "{}.JPG", "{}.avif", "{}.bmp", "{}.wav"])
@pytest.mark.parametrize("count", [1, 3])
def test_a_caption_beside_its_media_is_one_prompt(media, count):
    captions = [f"Barn {i}.\n\n  The camera pans." for i in range(count)]
    Path("clips").mkdir()
    for i, caption in enumerate(captions):
        Path("clips", media.format(i)).touch()
        Path("clips", f"{i}.txt").write_text(caption + "\n", "utf-8")
    assert read("clips") == captions
    assert len(read("clips", txt="lines")) == 2 * count


def test_a_caption_may_be_named_after_the_whole_name_of_its_picture():
    Path("clips").mkdir()
    Path("clips/fox.png").touch()
    Path("clips/fox.png.txt").write_text("a fox\nin snow")
    assert read("clips") == ["a fox\nin snow"]


def test_splitting_several_files_by_line_is_told():
    Path("lists").mkdir()
    for name in "ab":
        Path("lists", f"{name}.txt").write_text("a fox\na cat\n")
    assert "2 .txt files are read as one prompt a line; `txt: files`" in told("lists")
    assert told("lists", txt="lines") == ""


@pytest.mark.parametrize(
    ("text", "kept", "dropped"),
    [
        (
            "x",
            ["1", 1, "true", "Yes", "0.5", "a fox", "1" * 10**5 + "x"],
            ["0", 0, "0.0", "0,0", "FALSE", "no", " ", "N/A", None],
        ),
        ("not x", ["0", None], ["1"]),
        ("x and 1 < 2", ["1"], ["0"]),
        ("x != None", [0, "0", False, "a"], [None, ""]),
        ("x is not null", [0], [None]),
        ("x == None", [None, ""], [0, "a"]),
        ("x != ''", ["a"], [None, ""]),
        ("x == 'true'", ["true", "TRUE", True], ["false", False, "maybe", None]),
        ("x == true", ["True", "1", 1, "yes"], ["0", "false", None]),
        ("not x == false", ["1", None], ["0", False]),
        ("x > 2", ["3,5", "3.5", " 3", 3], ["1,5", "0,125", "", None]),
        ("x > 1000", ["1,250.5", "1.250,5", "1\u00a0250", "1,000,001", "\uff12000"], ["1.250", "N/A", "-"]),
        ("x != 1", ["2"], ["1", "N/A", "", None]),
        ("x > '9'", ["10"], ["8"]),
        ("x == '007'", ["007"], ["7"]),
        ("x == 9007199254740993", ["9007199254740993"], ["9007199254740992"]),
        ("x in [1, None]", ["1", None], ["2"]),
        ("x not in ('en', 'de')", ["fr"], ["en", None]),
        ("'fox' in x", ["a fox", ["fox"]], ["a cat", "true", None]),
    ],
)
def test_a_filter_reads_values_as_they_are_meant(text, kept, dropped):
    assert [value for value in kept + dropped if Filter(text).keeps({"x": value})] == kept


def test_a_comma_that_may_mark_thousands_is_a_decimal_point_only_between_semicolons():
    assert read("a.csv", "prompt;score\na fox;3,500\na cat;1,500\n", filter="score > 2") == ["a fox"]
    with pytest.raises(BadRecord, match="thousands or decimals"):
        Filter("x > 2").keeps({"x": "1,500"})


@pytest.mark.parametrize("text", ["{[1]}", "{[1]: 2}", "not " * 5000 + "x", "(" * 500, "x\0"], ids=range(5))
def test_a_filter_that_makes_no_sense_gets_a_message(text):
    with pytest.raises(UserError, match="cannot read the filter"):
        Filter(text)


@pytest.mark.parametrize(
    ("more", "message"),
    [
        ({"label": False}, "labelled false"),
        ({"train": False}, "filter: not train == false"),
        ({"weight": 0}, "weight: 0"),
        ({"images": ["door.png"]}, "only text"),
        ({"role": "prompter", "parent_id": None}, "one turn of a chat"),
        ({"chosen": "Pear."}, "'chosen' answer"),
    ],
)
def test_a_key_that_changes_what_a_text_means_is_refused_unless_the_column_is_named(more, message):
    with pytest.raises(UserError, match=message):
        read("a.jsonl", jsonl({"text": "a door"} | more), documents=True)
    assert read("a.jsonl", documents=True, columns={"text": "text"}) == ["a door"]


def test_a_prompt_may_have_a_picture_and_a_text_may_have_a_class():
    assert read("a.jsonl", jsonl({"caption": "a door", "image": "door.png", "label": False})) == ["a door"]
    assert read("a.jsonl", jsonl({"text": "Dull.", "label": 0, "images": []}), documents=True) == ["Dull."]


def test_the_filter_that_a_refusal_suggests_works():
    content = jsonl({"prompt": "a", "train": False}, {"prompt": "b", "train": True}, {"prompt": "c"})
    assert read("a.jsonl", content, filter="not train == false") == ["b", "c"]


def test_unread_keys_are_named_once_with_their_count():
    content = jsonl({"prompt": "a", "id": 1, "n": 1}, {"prompt": "b", "id": 2, "n": 1, "style": None})
    assert told("a.jsonl", content, filter="n > 0") == "2 records have the key 'id', which is not read"


def test_endless_unread_keys_are_not_all_named():
    content = jsonl(*({"prompt": "a", f"key{i}": 1} for i in range(100)))
    assert told("a.jsonl", content).splitlines()[20:] == ["80 records have further keys that are not read"]


def test_a_wrapped_array_may_be_larger_than_a_record():
    records = [{"prompt": f"{i} " + "fox " * 1000} for i in range(4500)]
    content = json.dumps({"version": 1, "data": records, "count": 4500}, indent=0)
    assert len(content) > MAX_RECORD
    assert read("a.json", content) == [record["prompt"] for record in records]


def test_the_keys_beside_a_wrapped_array_are_named():
    assert told("a.json", '{"system": "Be brief.", "data": ["a"], "n": 1}').endswith("not read: system, n")


def test_a_wrapped_record_is_reported_by_its_own_line():
    with pytest.raises(UserError, match=r"a\.json:3: no column"):
        read("a.json", '{"data": [\n{"prompt": "a"},\n{"a": 1, "b": 2}\n]}')


@pytest.mark.parametrize("chunk", range(1, 24))
def test_json_is_read_the_same_wherever_the_buffer_ends(monkeypatch, chunk):
    monkeypatch.setattr(json_files, "CHUNK", chunk)
    content = '{"n": 12345.5e3, "data": [{"prompt": "a\nfox", "x": NaN}, "\\ud83e\\udd8a"]} {"prompt": "b"} ["c",]'
    assert read("a.json", content) == ["a\nfox", "🦊", "b", "c"]


@pytest.mark.parametrize("name", ["a.json", "a.jsonl"])
def test_an_endless_integer_gets_a_message(name):
    with pytest.raises(UserError, match="1: a number has over 4,300 digits"):
        read(name, '{"prompt": "a", "id": ' + "1" * 5000 + "}")


@pytest.mark.parametrize(
    ("name", "start", "filler"),
    [
        ("a.csv.gz", "prompt\n", ","),
        ("a.csv.gz", "prompt\n" + "a fox\n" * 30, ","),
        ("a.csv.gz", "prompt,k\n", '"' + "a" * 1020 + '\n",'),
        ("a.tsv.gz", "prompt\tk\n" + "a fox\t1\n" * 30, "\t"),
        ("a.json.gz", '{"data": ["', "a"),
        ("a.json.gz", '{"prompt": "', "a"),
        ("a.txt.gz", "", "a\n"),
    ],
    ids=range(7),
)
def test_a_record_over_the_limit_is_refused_without_reading_it_all(name, start, filler):
    block = gzip.compress(filler.encode() * (2**20 // len(filler)))
    content = gzip.compress(start.encode()) + block * 4096  # 4 GiB
    tracemalloc.start()
    started = time.process_time()
    try:
        with pytest.raises(UserError, match="over the limit of 16 MiB"):
            read(name, content, txt="files")
        peak = tracemalloc.get_traced_memory()[1]
    finally:
        tracemalloc.stop()
    assert peak < 16 * MAX_RECORD
    assert time.process_time() - started < 10


def test_a_parquet_row_has_the_same_limit():
    pyarrow.parquet.write_table(pyarrow.table({"prompt": ["a" * (MAX_RECORD + 1), "a fox"]}), "a.parquet")
    assert read("a.parquet", bad_records="skip") == ["a fox"]


@pytest.mark.parametrize("mark", [{"train": False}, {"weight": 0}, {"label": False}])
def test_fine_tuning_refuses_a_plain_text_that_is_switched_off(world, mark):
    Path("texts.jsonl").write_text(
        json.dumps({"text": "keep me"}) + "\n" + json.dumps({"text": "drop me"} | mark), "utf-8"
    )
    assert "texts.jsonl:2" in refusal("inspect", world.sft, "data.sources=texts.jsonl", "data.val_size=0")


@pytest.mark.parametrize("word", [False, 0, "false", "No", "n", "F", "0"])
@pytest.mark.parametrize("key", ["train", "trainable"])
def test_a_text_and_a_chat_are_switched_off_by_the_same_words(key, word):
    with pytest.raises(UserError, match=key):
        read("a.jsonl", jsonl({"text": "a door", key: word}), documents=True)
    reader = open_reader("b.jsonl", jsonl({"prompt": "Hi", "completion": "Hello.", key: word}), documents=True)
    with pytest.raises(UserError, match=key):
        list(reader.read(0, parse_record))


def test_a_trainers_sample_prompts_are_refused_until_the_source_takes_them_as_written():
    lines = ["a fox --ar 16:9 --s 250", "a cat --w 832 --h 1216"]
    with pytest.raises(UserError, match=r"a\.txt:2: .*`txt: lines`"):
        read("a.txt", "\n".join(lines))
    assert read("a.txt", txt="lines") == lines


def test_cells_between_tabs_with_no_header_must_be_named():
    with pytest.raises(UserError, match=r"2 cells.*columns: \{prompt: 1\}"):
        read("a.tsv", "a fox, red\t1\na cat\t2\n", header=False)
    assert read("a.tsv", header=False, columns={"prompt": 1}) == ["a fox, red", "a cat"]


def test_an_object_of_records_and_an_input_inside_a_list_are_named():
    with pytest.raises(UserError, match="values are the records"):
        read("a.json", json.dumps({"one": {"caption": "a fox"}, "two": {"caption": "a cat"}}))
    reader = open_reader("a.jsonl", jsonl({"instruction": "Sort.", "instances": [{"input": "b a", "output": "a b"}]}))
    with pytest.raises(UserError, match='input under "instances"'):
        list(reader.read(0, parse_prompt))
