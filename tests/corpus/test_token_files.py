import json
from contextlib import suppress
from pathlib import Path

import numpy as np
import pyarrow
import pyarrow.parquet
import pytest
import yaml
from tokenizers import Tokenizer, models, pre_tokenizers
from transformers import PreTrainedTokenizerFast

import tiny
from harness import column, folder_from, inspected, launch, refusal, run, summary
from stillhouse.corpus.text import spool
from stillhouse.corpus.text.documents import DocumentEncoder
from stillhouse.corpus.text.windows import open_token_files
from stillhouse.errors import UserError
from stillhouse.files import bundled
from stillhouse.recipe.data import Data


@pytest.fixture
def prepare(world):
    texts = {
        "short": "A fox, number {}.",
        "long": "The mill, number {}, stood where the river turned, and the village stood behind it.",
    }
    for name, text in texts.items():
        Path(f"{name}.jsonl").write_text(
            "".join(json.dumps({"text": text.format(i) if i % 50 else " "}) + "\n" for i in range(1500))
        )
    sources = "data.sources=[{path: short.jsonl, weight: 3}, {path: long.jsonl, weight: 1}]"
    return lambda *more, command=folder_from: command("prepare", world.pretrain, "cache_dir=cache", sources, *more)


def ids_of(folder, split):
    return np.fromfile(folder / f"{split}.bin", "<u2").tolist()


def documents(folder, split):
    return tiny.tokenizer().decode(ids_of(folder, split)).split("<|endoftext|>")[1:]


def test_the_budget_and_the_mix_hold_and_no_document_is_shared(prepare):
    folder = prepare("data.train_tokens=12_000", "data.val_tokens=2000")
    train, val = documents(folder, "train"), documents(folder, "val")
    assert len(ids_of(folder, "train")) == 12_000
    assert len(ids_of(folder, "val")) == 2000
    assert not {text for text in train if text.endswith("<|im_end|>")} & set(val)
    assert " <|im_end|>" not in train
    for texts, total in ((train, 12_000), (val, 2000)):
        assert sum(
            1 + len(tiny.tokenizer()(text).input_ids) for text in texts if text.startswith("A")
        ) / total == pytest.approx(0.75, abs=0.01)


def test_weights_can_be_shares_of_documents(prepare):
    train = documents(prepare("data.train_tokens=12000", "data.mix_by=documents"), "train")
    assert sum(text.startswith("A") for text in train) / len(train) == pytest.approx(0.75, abs=0.01)


def test_sources_that_run_out_warn_and_still_split(prepare):
    output = prepare("data.train_tokens=20_000_000", "data.val_tokens=1_000_000", command=run)
    folder = Path(output.splitlines()[-1])
    assert "short.jsonl ran out" in output
    assert len(ids_of(folder, "val")) / len(ids_of(folder, "train")) == pytest.approx(0.05, abs=0.005)


def test_unused_text_and_repeats_across_the_split_are_told(prepare):
    assert "tokens unused" in prepare(command=run)
    Path("twice.jsonl").write_text(Path("short.jsonl").read_text("utf-8") * 2, "utf-8")
    output = prepare("data.sources=twice.jsonl", command=run)
    assert f"{len(documents(Path(output.splitlines()[-1]), 'val'))} validation documents are repeats" in output


def test_a_lone_document_is_split_and_wrapped_once(world):
    Path("book.txt").write_text(text := world.text.read_text("utf-8") * 20, "utf-8")
    tiny.tokenizer(adds_bos=True).backend_tokenizer.save("tokenizer.json")
    named = "model.special_tokens={bos: <|endoftext|>, eos: <|im_end|>}"
    folder = folder_from("prepare", world.pretrain, "data.sources=book.txt", "model.tokenizer=tokenizer.json", named)
    assert ids_of(folder, "val")
    assert ids_of(folder, "train") + ids_of(folder, "val") == [0, *tiny.tokenizer()(text).input_ids, 2]


def test_interruptions_give_the_same_bytes_without_tokenising_again(prepare, monkeypatch):
    whole = prepare("cache_dir=unbroken")
    monkeypatch.setattr(spool, "BATCH_RECORDS", 100)
    grow, encode, calls, encoded = spool.Spool.grow, DocumentEncoder.encode, [], []

    def flaky(self):
        grow(self)
        calls.append(1)
        if len(calls) % 12 == 0:
            with self.ids_path.open("ab") as file:
                file.write(b"torn")
            raise InterruptedError

    monkeypatch.setattr(spool.Spool, "grow", flaky)
    monkeypatch.setattr(DocumentEncoder, "encode", lambda self, batch: encoded.extend(batch) or encode(self, batch))
    for _ in range(2):
        with suppress(InterruptedError):
            prepare()
    folder = prepare()
    assert len(calls) > 24
    assert len(encoded) <= 3000 + 2 * 100  # each interruption loses the one batch that was being read ahead
    assert all(ids_of(folder, split) == ids_of(whole, split) for split in ("train", "val"))


def test_ready_made_token_files_train_without_a_tokenizer_and_predict_each_token_once(world):
    Path("bins").mkdir()
    ids = np.arange(1000, dtype="<u2") % 65
    ids.tofile("bins/train.bin")
    ids[:100].tofile("bins/val.bin")
    recipe = [world.pretrain, "data.sources=bins", "model.tokenizer=null"]
    windows = [example for example in inspected(*recipe) if "train.bin" in example["source"]]
    assert [
        i for window in windows for i, weight in zip(window["ids"], window["weights"], strict=True) if weight
    ] == ids[1:].tolist()
    run(*recipe)
    assert json.loads(Path("run/model/config.json").read_text("utf-8"))["vocab_size"] == 65
    assert "bits_per_byte" not in summary("run")["val"]
    assert "beyond the 60 rows" in refusal(*recipe, "out=small", "model.config.vocab_size=60")


def test_the_fineweb_recipe_streams_parquet_through_datasets_and_exits_cleanly(world):
    recipe = yaml.safe_load((bundled.ROOT / "launch/recipes/fineweb_dclm.yaml").read_text("utf-8"))
    paragraphs = (tiny.DATA / "prompts.txt").read_text("utf-8").splitlines() * 30
    scores = [2 + i % 2 for i in range(len(paragraphs))]
    tables = {
        "fineweb": {"text": paragraphs, "int_score": scores},
        "dclm": {
            "text": [text if score > 2 else "REJECTED" for text, score in zip(paragraphs, scores, strict=True)],
            "edu_int_score": scores,
        },
    }
    for source, (name, table) in zip(recipe["data"]["sources"], tables.items(), strict=True):
        Path(name).mkdir()
        pyarrow.parquet.write_table(pyarrow.table(table), f"{name}/train.parquet", row_group_size=500)
        source.update(path=name, split="train")
    Path("mix.yaml").write_text(yaml.safe_dump(recipe))

    output = launch("one", "mix.yaml", "data.train_tokens=20000", "data.val_tokens=1000")
    assert "Training 9,896 parameters" in output
    assert "dclm: 50.0% of the tokens" in output
    (folder,) = Path("cache").glob("text-*")
    words = tiny.transformers.AutoTokenizer.from_pretrained("runs/mix/model")
    assert len(words) == 1024
    assert "REJECTED" not in words.decode(ids_of(folder, "train"))


def test_ids_above_65535_reach_the_model_whole(world):
    words = Tokenizer(models.WordLevel({f"w{i}": i for i in range(70_000)}, "w0"))
    words.pre_tokenizer = pre_tokenizers.WhitespaceSplit()
    PreTrainedTokenizerFast(tokenizer_object=words).save_pretrained("wide")
    ids = list(range(65_500, 65_600))
    Path("wide.txt").write_text(" ".join(f"w{i}" for i in ids))
    recipe = [world.pretrain, "model.tokenizer=wide", "data.sources=wide.txt", "data.val_tokens=0", "data.max_len=128"]
    folder = folder_from("prepare", *recipe)
    assert np.fromfile(folder / "train.bin", "<u4").tolist() == ids
    assert [row["ids"] for row in inspected(*recipe, f"data.sources={folder}")] == [ids]
    run(*recipe, "train.steps=2")
    first, second = column("run", "loss")
    assert second < first


def test_two_books_give_validation_of_the_size_that_was_asked_for(world):
    Path("books").mkdir()
    for book in "ab":
        Path("books", f"{book}.txt").write_text("".join(f"Book {book}, line {i}.\n" for i in range(1000)))
    recipe = ["prepare", world.pretrain, "data.sources=books", "cache_dir=cache"]
    assert len(ids_of(folder_from(*recipe, "data.val_tokens=500"), "val")) == 500
    folder = folder_from(*recipe)
    train, val = len(ids_of(folder, "train")), len(ids_of(folder, "val"))
    assert val / (train + val) == pytest.approx(0.05, abs=0.001)


def foreign_ids(ids, written_as, vocabulary, **source):
    """Writes token files as another tool would, and reads them back."""
    Path("bins").mkdir(exist_ok=True)
    for split in ("train", "val"):
        np.array(ids, written_as).tofile(f"bins/{split}.bin")
    data = Data(sources=[{"path": "bins", **source}], max_len=len(ids))
    return open_token_files(Path("bins"), data, vocabulary).splits["train"][0].ids.tolist()


@pytest.mark.parametrize("dtype", ["uint16", "uint32", "int64"])
@pytest.mark.parametrize(("largest", "vocabulary"), [(4, None), (4, 4), (65, None), (49_152, 49_152), (49_152, None)])
def test_the_width_of_another_tools_ids_is_found(dtype, largest, vocabulary):
    ids = np.random.default_rng(0).integers(largest, size=140).tolist()
    assert foreign_ids(ids, dtype, vocabulary) == ids


@pytest.mark.parametrize("vocabulary", [None, 150_000])
def test_ids_above_65535_are_found_without_a_tokenizer_too(vocabulary):
    ids = np.random.default_rng(0).integers(150_000, size=141).tolist()
    assert foreign_ids(ids, "uint32", vocabulary) == ids


def test_the_source_can_name_the_width_of_its_ids():
    assert foreign_ids([7, 0] * 20, "uint16", 100, dtype="uint16") == [7, 0] * 20
    with pytest.raises(UserError, match="`dtype: uint16`"):
        foreign_ids(list(range(300, 400)), "uint16", 150_000)
