"""What the user may have meant by a word that we do not know."""

from collections.abc import Iterable
from difflib import get_close_matches

SIMILARITY = 0.72  # below this, a hint misleads more often than it helps
# Our keys, and what transformers, TRL, Axolotl and LLaMA-Factory call them.
OTHER_NAMES = {
    "optim.lr": "learning_rate",
    "optim.name": "optimizer",
    "optim.schedule": "lr_scheduler lr_scheduler_type scheduler",
    "optim.clip": "max_grad_norm grad_clip gradient_clipping clip_grad_norm",
    "optim.warmup_steps": "warmup warmup_ratio num_warmup_steps",
    "optim.betas": "adam_beta1 adam_beta2 beta1 beta2",
    "optim.eps": "adam_epsilon epsilon",
    "train.batch_tokens": "batch_size train_batch_size global_batch_size gradient_accumulation_steps grad_accum",
    "train.micro_batch_tokens": "micro_batch_size per_device_train_batch_size per_device_batch_size",
    "train.steps": "max_steps num_steps max_iters iterations",
    "train.epochs": "num_epochs num_train_epochs max_epochs",
    "train.precision": "bf16 fp16 mixed_precision dtype torch_dtype",
    "train.eval_every": "eval_steps eval_interval eval_strategy",
    "train.packing": "sample_packing",
    "data.sources": "dataset datasets dataset_name train_file data_files",
    "data.validation": "eval_dataset validation_file test_datasets",
    "data.val_size": "val_set_size test_size validation_split",
    "data.max_len": "max_length max_seq_length max_seq_len seq_len sequence_len cutoff_len block_size",
    "data.limit": "max_samples max_train_samples",
    "model.name": "base_model model_name model_id model_name_or_path student",
    "model.quantize": "load_in_4bit load_in_8bit quantization quantization_bit",
    "model.lora.rank": "r lora_r lora_rank",
    "model.lora.alpha": "lora_alpha",
    "model.lora.dropout": "lora_dropout",
    "model.lora.targets": "target_modules lora_target_modules lora_target",
    "teacher.name": "teacher_model teacher_model_name_or_path",
    "answers.max_tokens": "max_new_tokens max_completion_length",
    "checkpoint.every": "save_steps save_interval save_strategy",
    "checkpoint.keep": "save_total_limit",
    "checkpoint.resume_from": "resume_from_checkpoint",
    "log.every": "logging_steps log_interval",
    "log.wandb.project": "wandb_project",
    "out": "output_dir out_dir output save_dir",
}
OUR_KEYS = {word: ours for ours, words in OTHER_NAMES.items() for word in words.split()}
# Words that mean something else inside these sections.
IN_A_SECTION = {
    "teacher.model": "teacher.name",
    "teacher.path": "teacher.name",
    "model.path": "model.name",
    "answers.max_length": "answers.max_tokens",
    "answers.max_len": "answers.max_tokens",
    "distill.alpha": "distill.ce_weight",
    "distill.beta": "distill.divergence",
}


def nearest(word: str, known: Iterable[str]) -> str | None:
    return next(iter(get_close_matches(word, list(known), 1, SIMILARITY)), None)


def did_you_mean(guess: str | None) -> str:
    """The end of a message."""
    return f"; did you mean {guess}?" if guess else ""


def meant_key(name: str, known: list[str]) -> str | None:
    """`name` and `known` are dotted keys."""
    section, _, word = name.lower().replace("-", "_").rpartition(".")
    siblings = {key.rpartition(".")[2]: key for key in known if key.rpartition(".")[0] == section}
    if (special := IN_A_SECTION.get(f"{section}.{word}")) in known:
        return special
    if OUR_KEYS.get(word) in known:
        ours = OUR_KEYS[word]
        in_this_section = siblings.get(ours.rpartition(".")[2]) if section else None
        return in_this_section or ours
    if word in known and word not in {key.partition(".")[0] for key in known if "." in key}:
        return word
    if same_word := [key for key in known if key.rpartition(".")[2] == word]:
        return get_close_matches(name, same_word, 1, 0)[0]
    if sibling := nearest(word, siblings):
        return siblings[sibling]
    elsewhere = {key.rpartition(".")[2]: key for key in reversed(known)} | OUR_KEYS
    guess = elsewhere.get(nearest(word, elsewhere) or "")
    return guess if guess in known else None
