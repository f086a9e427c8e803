"""Tiny random models, and tokenizers trained on the bundled samples."""

import json
from functools import cache

import torch
import transformers
from tokenizers import Tokenizer, decoders, models, normalizers, pre_tokenizers, processors, trainers

from stillhouse.corpus.chat.template import CHATML
from stillhouse.files import bundled

DATA = bundled.ROOT / "data"
VOCABULARY = 448
COMMON = {"vocab_size": VOCABULARY, "bos_token_id": 0, "eos_token_id": 2, "pad_token_id": None}
DECODER = {
    "hidden_size": 32,
    "intermediate_size": 48,
    "num_hidden_layers": 2,
    "num_attention_heads": 4,
    "num_key_value_heads": 2,
    "head_dim": 8,
    "max_position_embeddings": 512,
    "initializer_range": 0.1,
}
LINEAR_ATTENTION = {
    "linear_key_head_dim": 8,
    "linear_value_head_dim": 8,
    "linear_num_key_heads": 2,
    "linear_num_value_heads": 4,
}
STATE = {"hidden_size": 32, "num_hidden_layers": 2, "state_size": 4, "initializer_range": 0.3}
RECURRENT = {
    "mamba": STATE,
    "falcon_mamba": STATE,
    "mamba2": STATE | {"num_heads": 4, "head_dim": 16, "n_groups": 1, "chunk_size": 8},
    "rwkv": STATE,
    "recurrent_gemma": DECODER | {"num_hidden_layers": 3, "lru_width": 32, "pad_token_id": 0},
}
FAMILIES = {
    "llama": DECODER | {"tie_word_embeddings": True},
    "gpt2": {
        "n_embd": 32,
        "n_layer": 2,
        "n_head": 4,
        "n_positions": 512,
        "resid_pdrop": 0,
        "embd_pdrop": 0,
        "attn_pdrop": 0,
    },
    "qwen3": DECODER,
    "mistral": DECODER | {"sliding_window": 4},
    "gemma2": DECODER
    | {"sliding_window": 4, "attn_logit_softcapping": 0.5, "final_logit_softcapping": 2.0, "query_pre_attn_scalar": 8},
    "gemma3_text": DECODER | {"sliding_window": 4, "layer_types": ["sliding_attention", "full_attention"]},
    "granite": DECODER | {"logits_scaling": 4.0},
    "phi": DECODER,
    "qwen3_5_text": DECODER | LINEAR_ATTENTION | {"layer_types": ["linear_attention", "full_attention"]},
    "qwen3_moe": DECODER | {"num_experts": 4, "num_experts_per_tok": 2, "moe_intermediate_size": 16},
    "glm4_moe": DECODER
    | {"n_routed_experts": 4, "num_experts_per_tok": 2, "moe_intermediate_size": 16, "first_k_dense_replace": 0},
    "t5": {"d_model": 32, "d_kv": 8, "d_ff": 48, "num_layers": 2, "num_heads": 4, "pad_token_id": 0},
    "bert": {"hidden_size": 32, "intermediate_size": 48, "num_hidden_layers": 2, "num_attention_heads": 4},
}


def config(family, **settings):
    return transformers.AutoConfig.for_model(family, **(COMMON | (FAMILIES | RECURRENT)[family] | settings))


def model(family="llama", seed=0, **settings):
    torch.manual_seed(seed)
    kind = transformers.AutoModel if family in ("t5", "bert") else transformers.AutoModelForCausalLM
    return kind.from_config(
        config(family, **settings), attn_implementation="eager" if family == "gemma2" else None
    ).eval()


def sequence_to_sequence():
    torch.manual_seed(1)
    return transformers.T5ForConditionalGeneration(config("t5", decoder_start_token_id=0, dropout_rate=0.0))


def loud(network):
    """Makes a decoder's states too large for fp16, as Gemma 3's are."""
    mlp = network.base_model.layers[0].mlp
    for layer in (mlp.up_proj, mlp.down_proj):
        layer.weight.data *= 1e3
    return network


def loud_t5():
    """Its feed-forward outputs are too large for fp16, as a real T5's are."""
    network = model("t5")
    block = network.encoder.block[0].layer[-1].DenseReluDense
    block.wi.weight.data *= 300
    block.wo.weight.data *= 1e4
    return network


def multimodal():
    torch.manual_seed(0)
    vision = {"depth": 1, "hidden_size": 16, "intermediate_size": 16, "num_heads": 2, "out_hidden_size": 32}
    both = transformers.Qwen3_5Config(text_config=config("qwen3_5_text").to_dict(), vision_config=vision)
    return transformers.Qwen3_5ForConditionalGeneration(both).eval()


def save(folder, network, words=None):
    network.save_pretrained(folder)
    (words or tokenizer()).save_pretrained(folder)
    return folder


@cache
def _byte_level(size, specials, files):
    bpe = Tokenizer(models.BPE())
    bpe.pre_tokenizer, bpe.decoder = pre_tokenizers.ByteLevel(add_prefix_space=False), decoders.ByteLevel()
    trainer = trainers.BpeTrainer(
        vocab_size=size,
        special_tokens=list(specials),
        initial_alphabet=pre_tokenizers.ByteLevel.alphabet(),
        show_progress=False,
    )
    bpe.train([str(DATA / name) for name in files], trainer)
    return bpe.to_str()


def tokenizer(
    template=CHATML,
    adds_bos=False,
    specials=("<|endoftext|>", "<|im_start|>", "<|im_end|>"),
    files=("prompts.txt", "text.txt"),
):
    """Byte-level BPE whose BOS id is 0, and whose padding token is its EOS."""
    bpe = Tokenizer.from_str(_byte_level(VOCABULARY, specials, files))
    if adds_bos:
        bpe.post_processor = processors.TemplateProcessing(f"{specials[0]} $A", special_tokens=[(specials[0], 0)])
    return transformers.PreTrainedTokenizerFast(
        tokenizer_object=bpe,
        bos_token=specials[0],
        eos_token=specials[2],
        pad_token=specials[2],
        chat_template=template,
    )


def byte_fallback_tokenizer():
    """Built as Gemma's is."""
    draft = Tokenizer(models.BPE())
    draft.pre_tokenizer = pre_tokenizers.Metaspace(prepend_scheme="never")
    specials = ["<bos>", "<unk>", "<eos>"]
    reserved = specials + [f"<0x{byte:02X}>" for byte in range(256)]
    draft.train(
        [str(DATA / "prompts.txt")],
        trainers.BpeTrainer(vocab_size=VOCABULARY, special_tokens=reserved, show_progress=False),
    )
    merges = [tuple(pair) for pair in json.loads(draft.to_str())["model"]["merges"]]
    bpe = Tokenizer(models.BPE(draft.get_vocab(), merges, unk_token="<unk>", byte_fallback=True))
    bpe.normalizer = normalizers.Replace(" ", "▁")
    bpe.decoder = decoders.Sequence([decoders.Replace("▁", " "), decoders.ByteFallback(), decoders.Fuse()])
    bpe.post_processor = processors.TemplateProcessing("<bos> $A", special_tokens=[("<bos>", 0)])
    return transformers.PreTrainedTokenizerFast(
        tokenizer_object=bpe, bos_token="<bos>", eos_token="<eos>", unk_token="<unk>"
    )


@cache
def word_piece_tokenizer():
    """Built as BERT's is: it lower-cases, and has an unknown token. Its pieces are letters and a few words."""
    letters = "abcdefghijklmnopqrstuvwxyz0123456789,."
    words = ["the", "of", "in", "and", "with", "red", "fox", "on"]
    tokens = ["[PAD]", "[UNK]", "[CLS]", "[SEP]", *letters, *(f"##{letter}" for letter in letters), *words]
    return transformers.BertTokenizer(vocab={token: i for i, token in enumerate(tokens)})


def scripted(words, prompt, script):
    """A real GPT-2 that writes the ids of `script` after a prompt of that length: it reads only positions."""
    width = len(script) + 2
    sizes = {"n_embd": width, "n_head": 1, "n_layer": 1, "n_positions": 4096}
    network = model("gpt2", vocab_size=len(words), eos_token_id=words.eos_token_id, tie_word_embeddings=False, **sizes)
    with torch.no_grad():
        for name, weight in network.named_parameters():
            weight.fill_(name == "transformer.ln_f.weight")
        for place, token in enumerate(script):
            network.transformer.wpe.weight[len(prompt) - 1 + place, place] = 1
            network.lm_head.weight[token, place] = 9
    return network
