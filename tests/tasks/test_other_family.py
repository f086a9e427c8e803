"""`distill_logits` into a student with another tokenizer."""

import json
import math
from pathlib import Path

import pytest
import torch
import torch.nn.functional as F
from transformers import AutoModelForCausalLM, AutoTokenizer

import tiny
from harness import assert_identical, folder_from, opened_task, refusal, run, summary
from stillhouse.corpus.examples import iterate, read_all
from stillhouse.models.vocab.token_bytes import token_bytes
from stillhouse.tasks.distill_logits.alignment import END, align

TEMPLATE = "{% for m in messages %}<{{ m.role }}>\n{{ m.content }}{{ eos_token }}{% endfor %}"
TEMPLATE += "{% if add_generation_prompt %}<assistant>\n{% endif %}"
ANSWERS = ["The mill stood by the river.", "Ça va: 48 狐 🦊,\n\nand so on", "A fox in the snow"]


def other_student(words=None, **settings):
    words = words or tiny.tokenizer(TEMPLATE, specials=("<s>", "<pad>", "</s>"), files=("text.txt",))
    tiny.save(Path("other"), tiny.model(vocab_size=len(words), **settings), words)
    return "model.name=other"


def few_chats():
    chats = [{"prompt": "Why?", "completion": answer} for answer in ANSWERS]
    Path("a.jsonl").write_text("".join(json.dumps(chat) + "\n" for chat in chats), "utf-8")
    return ["data.sources=a.jsonl", "data.val_size=0", "teacher.precision=fp32"]


@pytest.mark.parametrize(
    ("theirs", "ours", "pairs"),
    [
        ("a| 4|8|$", "a| 48|$", {0: 0, 1: 1, 2: 3}),
        ("ab|c", "a|bc", {0: 0}),
        ("Hi|!|$", " Hi|!|$", {1: 1, 2: 2}),  # the first tokens differ by a space that the template gave
        ("So|<|call|$", "So|[|call|$", {0: 0}),
        ("a|b", "a|b|$", {0: 0, 1: 1}),
        ("", "a", {}),
    ],
)
def test_tokens_are_matched_where_both_start(theirs, ours, pairs):
    pieces = [[END if p == "$" else p.encode() for p in side.split("|") if p] for side in (theirs, ours)]
    assert align(*pieces) == pairs


@pytest.mark.parametrize("words", [tiny.tokenizer, tiny.byte_fallback_tokenizer])
def test_a_texts_tokens_spell_its_bytes(words):
    words = words()
    spelling, ids = token_bytes(words), words(ANSWERS[1], add_special_tokens=False).input_ids
    assert b"".join(spelling[i] for i in ids).decode().lstrip() == ANSWERS[1]


def by_class(words, logits, shared):
    """Probabilities of the shared tokens, the end and the rest."""
    p = logits.softmax(1)
    known = p[:, words.convert_tokens_to_ids([*shared, words.eos_token])]
    return torch.cat([known, 1 - known.sum(1, keepdim=True)], 1)


@pytest.mark.parametrize(
    ("divergence", "temperature", "mix", "storage"),
    [("forward_kl", 1, 0, "bf16"), ("reverse_kl", 2, 0.5, "bf16"), ("forward_kl", 2, 0.25, "sampled")],
)
def test_loss_and_gradients_equal_a_live_teachers(world, divergence, temperature, mix, storage):
    settings = f"distill={{divergence: {divergence}, temperature: {temperature}, ce_weight: {mix}}}"
    scored = [*few_chats(), "data.validation=a.jsonl", f"data.sources={world.chats}", f"teacher.storage={storage}"]
    task = opened_task(world.distill_logits, other_student(), settings, *scored)
    task.build()
    loss = task.module(task.collate(read_all(task.corpus.splits["val"]))).loss
    loss.backward()

    models = [AutoModelForCausalLM.from_pretrained(folder) for folder in (world.teacher, "other")]
    words = [AutoTokenizer.from_pretrained(folder) for folder in (world.teacher, "other")]
    shared = sorted(words[0].get_vocab().keys() & words[1].get_vocab().keys())
    expected, matched, tokens = 0, 0, 0
    for answer in ANSWERS:
        sides = []
        for model, own in zip(models, words, strict=True):
            prompt = own.apply_chat_template([{"role": "user", "content": "Why?"}], add_generation_prompt=True)
            ids = [*own(answer).input_ids, own.eos_token_id]
            logits = model(torch.tensor([prompt["input_ids"] + ids])).logits[0, -len(ids) - 1 : -1].double()
            starts = [len("".join(own.convert_ids_to_tokens(ids[:n]))) for n in range(len(ids))]
            sides.append((dict(zip(starts, by_class(own, logits / temperature, shared), strict=True)), logits, ids))
        (theirs, _, _), (ours, logits, ids) = sides
        for (start, q), entropy in zip(
            ours.items(), F.cross_entropy(logits, torch.tensor(ids), reduction="none"), strict=True
        ):
            tokens += 1
            if start in theirs:
                a, b = (theirs[start].detach(), q)[:: 1 if divergence == "forward_kl" else -1]
                expected += (1 - mix) * temperature**2 * (a * (a / b).log()).sum() + mix * entropy
                matched += 1
            else:
                expected += entropy
    expected.backward()
    assert 0.5 * tokens < matched < tokens
    assert loss.item() == pytest.approx(expected.item(), rel=0.002)
    for ours, theirs in zip(task.module.model.parameters(), models[1].parameters(), strict=True):
        assert (ours.grad - theirs.grad).norm() <= 0.01 * theirs.grad.norm()


def test_the_same_tokens_under_other_ids_give_the_loss_of_one_family(world):
    words, model = tiny.tokenizer(), tiny.model()
    spec = json.loads(words.backend_tokenizer.to_str())
    new_ids = [0, 1, 2, *range(tiny.VOCABULARY - 1, 2, -1)]
    spec["model"]["vocab"] = {token: new_ids[i] for token, i in spec["model"]["vocab"].items()}
    spec["model"]["vocab"]["its own"] = spec["model"]["vocab"].pop("ÿ")  # or it would count as a trimmed vocabulary
    for weight in {model.lm_head.weight, model.model.embed_tokens.weight}:
        weight.data = weight.data[new_ids]
    tiny.save(Path("other"), model, words)
    Path("other/tokenizer.json").write_text(json.dumps(spec), "utf-8")
    run(world.distill_logits, "out=same")
    assert "100% of its trained tokens are matched" in run(world.distill_logits, "model.name=other", "out=permuted")
    same, permuted = summary("same")["val"], summary("permuted")["val"]
    assert permuted.pop("matched") == pytest.approx(1)
    assert permuted == pytest.approx(same, rel=1e-4)


@pytest.mark.parametrize("kind", ["own template", "spelled markers", "byte fallback"])
def test_the_export_has_its_own_tokenizer_and_the_bits_per_byte_that_we_report(world, kind):
    words = {
        "own template": None,
        "spelled markers": tiny.tokenizer(None, specials=("<s>", "<pad>", "</s>"), files=("text.txt",)),
        "byte fallback": tiny.byte_fallback_tokenizer(),
    }[kind]
    scored = [*few_chats(), "data.validation=a.jsonl", f"data.sources={world.chats}"]
    recipe = [world.distill_logits, other_student(words), *scored]
    run(*recipe)
    run(*recipe, "out=resumed", "train.stop_at=2")
    run(*recipe, "out=resumed")
    assert_identical("run", "resumed")
    val = summary("run")["val"]
    assert 0.3 < val["matched"] < 1
    assert val["loss"] < summary("run")["val_at_start"]["loss"]
    assert AutoTokenizer.from_pretrained("run/model").get_vocab() == AutoTokenizer.from_pretrained("other").get_vocab()

    # sft scores the export on the same answers, with no teacher.
    run(world.sft, "model.name=run/model", *scored[:2], *scored[3:], "out=again")
    assert summary("again")["val_at_start"]["bits_per_byte"] == pytest.approx(val["bits_per_byte"], rel=1e-5)
    if kind == "own template":
        words = AutoTokenizer.from_pretrained("other")
        tokens = sum(len(words(answer).input_ids) + 1 for answer in ANSWERS)
        bits = val["cross_entropy"] * tokens / math.log(2)
        assert val["bits_per_byte"] == pytest.approx(bits / len("".join(ANSWERS).encode()))


def test_plain_text_is_cut_and_framed_for_the_student(world):
    Path("a.jsonl").write_text(
        "".join(json.dumps({"text": f"{answer} {n}"}) + "\n" for n in range(9) for answer in ANSWERS), "utf-8"
    )
    text = ["distill.data=text", "data.sources=a.jsonl", "data.val_tokens=0", "data.max_len=16"]
    task = opened_task(world.distill_logits, other_student(), *text)
    theirs = opened_task(world.distill_logits, *text)
    for ours, window in zip(iterate(task.corpus.splits["train"]), iterate(theirs.corpus.splits["train"]), strict=True):
        wanted = theirs.tokenizer.decode(window.ids, skip_special_tokens=True).replace("\ufffd", "")
        assert task.tokenizer.decode(ours.ids, skip_special_tokens=True) == wanted
        assert len(ours.y) == len(ours.matched) == len(ours.ids) - 1
    examples = read_all(task.corpus.splits["train"])
    assert torch.cat([e.matched for e in examples]).mean() > 0.7
    ends = torch.cat([e.matched[e.ids[1:] == task.tokenizer.eos_token_id] for e in examples])
    assert ends.mean() > 0.8


def test_a_shorter_context_cuts_and_counts(world):
    output = run(world.distill_logits, other_student(max_position_embeddings=48))
    assert "examples cut to the student's context" in output
    Path("one.jsonl").write_text('{"prompt": "Who is there?", "completion": "A fox."}')
    recipe = [
        world.distill_logits,
        other_student(max_position_embeddings=4),
        "data.sources=one.jsonl",
        "data.val_size=0",
    ]
    assert "no example has a trained token" in refusal(*recipe, "out=other")


def test_a_low_share_gets_a_warning_before_the_teacher_runs(world):
    words = tiny.tokenizer(TEMPLATE.replace("m.content", "m.content | replace(' ', '_')"), files=("text.txt",))
    output = run(world.distill_logits, other_student(words), "cache_dir=cache")
    assert output.index("so few tokens are matched") < output.index("Caching")


def test_chats_are_needed_beside_the_cache(world):
    cache = f"teacher={{cache: {folder_from('cache', world.distill_logits)}}}"
    alone = [world.distill_logits, other_student(), cache, "teacher.name=null", "cache_dir=cache"]
    assert "set data.sources" in refusal(*alone, "data.sources=[]")
    run(*alone)
    assert summary("run")["val"]["matched"] > 0.5


def test_two_unrelated_models_do_not_agree_by_both_preferring_tokens_that_the_other_lacks(world):
    run(world.distill_logits, other_student(tiny.byte_fallback_tokenizer()), "train.steps=1")
    assert summary("run")["val_at_start"]["top1"] < 0.2
