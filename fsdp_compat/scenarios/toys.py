"""Tiny random models and data. Every call gives the same values on every rank."""

from typing import Any

import torch
import transformers as tf

from fsdp_compat import rig

VOCAB = 128
Batch = dict[str, torch.Tensor]


def llama(tied: bool = False, layers: int = 2, width: int = 32, **config: Any) -> Any:
    torch.manual_seed(0)
    shape = {
        "hidden_size": width,
        "intermediate_size": 2 * width,
        "num_hidden_layers": layers,
        "num_attention_heads": 4,
    }
    settings = {"vocab_size": VOCAB, "tie_word_embeddings": tied, "pad_token_id": 0, **shape, **config}
    return tf.LlamaForCausalLM(tf.LlamaConfig(**settings))


def t5(layers: int = 2, width: int = 32, **config: Any) -> Any:
    torch.manual_seed(0)
    shape = {"d_model": width, "d_kv": width // 4, "d_ff": 2 * width, "num_layers": layers, "num_heads": 4}
    settings = {"vocab_size": VOCAB, "dropout_rate": 0.0, "decoder_start_token_id": 0, **shape, **config}
    return tf.T5ForConditionalGeneration(tf.T5Config(**settings))


def whisper() -> Any:
    torch.manual_seed(0)
    half = {"layers": 2, "attention_heads": 4, "ffn_dim": 64}
    halves = {f"{side}_{key}": size for side in ("encoder", "decoder") for key, size in half.items()}
    ids = {"pad_token_id": 0, "bos_token_id": 1, "eos_token_id": 1, "decoder_start_token_id": 2}
    sizes = {"num_mel_bins": 8, "d_model": 32, "max_source_positions": 8, "max_target_positions": 32}
    config = tf.WhisperConfig(vocab_size=VOCAB, begin_suppress_tokens=None, **halves, **ids, **sizes)
    return tf.WhisperForConditionalGeneration(config)


def lora(model: Any, **config: Any) -> Any:
    import peft

    torch.manual_seed(1)
    return peft.get_peft_model(model, peft.LoraConfig(**{"r": 4, "task_type": "CAUSAL_LM", **config}))


def blocks(model: Any) -> set[type]:
    """The classes that a transformers model names as its layers."""
    names = {name for module in model.modules() for name in getattr(module, "_no_split_modules", None) or ()}
    return {type(module) for module in model.modules() if type(module).__name__ in names}


def tokenizer() -> Any:
    import tokenizers

    words = ["<pad>", "<s>", "</s>", *(f"w{number}" for number in range(3, VOCAB))]
    core = tokenizers.Tokenizer(tokenizers.models.WordLevel({word: i for i, word in enumerate(words)}, "<pad>"))
    core.pre_tokenizer = tokenizers.pre_tokenizers.WhitespaceSplit()
    special = {"pad_token": "<pad>", "bos_token": "<s>", "eos_token": "</s>"}
    return tf.PreTrainedTokenizerFast(
        tokenizer_object=core, model_input_names=["input_ids", "attention_mask"], **special
    )


def speech(rows: int) -> torch.Tensor:
    return torch.randn(rows, 8, 16, generator=torch.Generator().manual_seed(0))


def tokens(rows: int, length: int = 12, seed: int = 1) -> torch.Tensor:
    return torch.randint(3, VOCAB, (rows, length), generator=torch.Generator().manual_seed(seed))


def lm_batch(rows: int) -> Batch:
    """The first label is masked: some Trainer versions count it in the loss's divisor and others don't."""
    labels = tokens(rows)
    labels[:, 0] = -100
    return {"input_ids": tokens(rows), "labels": labels}


def on_device(batch: Batch) -> Batch:
    return {key: value.to(rig.device()) if torch.is_tensor(value) else value for key, value in batch.items()}


def mine(batch: Batch) -> Batch:
    """This rank's rows, on its device."""
    return on_device({key: value.chunk(rig.world())[rig.rank()] for key, value in batch.items()})


def rows_of(batch: Batch) -> list[Batch]:
    return [dict(zip(batch, row, strict=True)) for row in zip(*batch.values(), strict=True)]
