"""An interrupted run ends exactly where an unbroken one does. Start reading here."""

import pytest

from harness import assert_identical, column, launch, launch_many, skip_where_it_cannot_launch, summary


def test_ten_steps_and_a_new_process_and_ten_more_equal_twenty(world):
    recipe = [world.sft, f"model.name={world.with_dropout}", "train.steps=20", "optim.decay_steps=12"]

    launch("one", *recipe, "out=unbroken")
    launch("one", *recipe, "out=resumed", "train.stop_at=10")
    assert summary("resumed")["step"] == 10
    output = launch("one", *recipe, "out=resumed")

    assert "Resuming from resumed/checkpoints/step-00000010" in output
    assert_identical("unbroken", "resumed")


FP16 = ["train.precision=fp16", "train.loss_scale=2097152"]  # so large that the first step overflows
CASES = {
    "adapter": ["distill_hidden"],
    "adapter_live_bf16": ["distill_hidden", "adapter.cache_features=false", "train.precision=bf16"],
    "student_lora": [
        "distill_hidden",
        "model.lora={rank: 2, dropout: 0.1}",
        "adapter.attention_blocks=1",
        "teacher.storage=int8",
    ],
    "student_full_padded": ["distill_hidden", "adapter.train_student=true", "teacher.padding=masked"],
    "logits": ["distill_logits", "distill.ce_weight=0.3"],
    "sft_second_epoch": ["sft", "data.limit=10", "train.micro_batch_tokens=128"],
    "sft_bf16": ["sft", "train.precision=bf16", "train.gradient_checkpointing=true"],
    "sft_fp16": ["sft", *FP16],
    "lora_fp16": ["sft", "model.lora={rank: 2, dropout: 0.1}", "train.packing=false", *FP16],
    "pretrain": ["pretrain"],
    "muon": ["pretrain", "optim.name=muon"],
    "adamw_8bit": ["pretrain", "optim.name=adamw_8bit"],
}
# One process has every case. The others have those in which ranks or the back end could make a difference.
PLAN = {
    "one": list(CASES),
    "ddp2": ["student_lora", "lora_fp16", "sft_bf16"],
    "ddp3": ["logits", "sft_second_epoch", "muon"],
    "zero1": ["adapter", "sft_fp16"],
    "zero2": ["adapter_live_bf16", "student_full_padded", "logits", "sft_bf16", "lora_fp16"],
}


@pytest.fixture(scope="module")
def runs(world, tmp_path_factory):
    """Each case unbroken, and again with stops at steps 7 and 10, of which the first comes before the decay."""
    done = {}

    def command(case, out, *more):
        task, *settings = CASES[case]
        dropout = "model.config.attention_dropout=0.1" if task == "pretrain" else f"model.name={world.with_dropout}"
        return [
            getattr(world, task),
            dropout,
            "train.steps=12",
            "optim.decay_steps=4",
            *settings,
            f"out={case}/{out}",
            *more,
        ]

    def as_often(case):
        """These tiny encoders soon overfit, and only runs that validate the same steps can find the same best one."""
        return ["train.eval_every=3"] if CASES[case][0] == "distill_hidden" else []

    def results(config):
        skip_where_it_cannot_launch(config)
        if config not in done:
            folder, cases = tmp_path_factory.mktemp(config), PLAN[config]
            first = {f"{case} whole": command(case, "unbroken", *as_often(case)) for case in cases}
            first |= {
                f"{case} begun": command(case, "resumed", "train.stop_at=7", "train.eval_every=3") for case in cases
            }
            second = {f"{case} again": command(case, "resumed", "train.stop_at=10", *as_often(case)) for case in cases}
            second |= {f"{case} ended": command(case, "resumed", "train.eval_every=0") for case in cases}
            done[config] = None  # if a launch fails, the other cases do not repeat it
            done[config] = folder, launch_many(config, first, folder) | launch_many(config, second, folder)
        return done[config]

    return results


@pytest.mark.parametrize(("config", "case"), [(config, case) for config, cases in PLAN.items() for case in cases])
def test_a_run_resumed_twice_equals_an_unbroken_one(runs, config, case):
    folder, outputs = runs(config)
    assert "step-00000007" in outputs[f"{case} again"], outputs[f"{case} again"]
    assert "step-00000010" in outputs[f"{case} ended"]
    assert "not bit-exact" not in outputs[f"{case} again"]
    assert_identical(folder / case / "unbroken", folder / case / "resumed")

    assert not any(column(folder / case / "resumed", "skipped"))
    if "fp16" in case:
        assert 1 < column(folder / case / "resumed", "loss_scale")[0] < 2097152
    if case == "sft_second_epoch":
        assert 1 < column(folder / case / "resumed", "epoch")[6] < 2
