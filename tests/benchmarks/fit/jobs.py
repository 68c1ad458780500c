"""Small jobs that span `fit`'s settings. Some peak in the weights and the optimizer, and others in the activations."""

import argparse
import json
from pathlib import Path
from typing import NamedTuple

from fsdp_compat.tools.commands import fit

_BODY = {"hidden_size": 128, "intermediate_size": 352, "num_hidden_layers": 3, "num_attention_heads": 4}
_DECODER = _BODY | {"num_key_value_heads": 2, "head_dim": 32, "vocab_size": 1000}
_EXPERTS = {"num_experts_per_tok": 2, "intermediate_size": 96}
_BART = {"d_model": 96, "encoder_layers": 2, "decoder_layers": 2, "encoder_ffn_dim": 256, "decoder_ffn_dim": 256}
MODELS = {
    "llama": _DECODER | {"model_type": "llama"},
    "llama-bf16": _DECODER | {"model_type": "llama", "torch_dtype": "bfloat16"},
    "llama-deep": _DECODER | {"model_type": "llama", "num_hidden_layers": 16, "vocab_size": 200},
    "qwen2-tied": _DECODER | {"model_type": "qwen2", "tie_word_embeddings": True, "vocab_size": 4000},
    "llama-70b": {"model_type": "llama", "hidden_size": 8192, "intermediate_size": 28672, "num_hidden_layers": 80}
    | {"num_attention_heads": 64, "num_key_value_heads": 8, "vocab_size": 128256, "torch_dtype": "bfloat16"},
    "gemma2": _DECODER | {"model_type": "gemma2", "sliding_window": 32},
    "gpt2": {"model_type": "gpt2", "n_embd": 128, "n_layer": 3, "n_head": 4, "vocab_size": 1001},
    "bert": _BODY | {"model_type": "bert", "vocab_size": 1000},
    "bert-classifier": _BODY
    | {"model_type": "bert", "vocab_size": 1000, "architectures": ["BertForSequenceClassification"]},
    "t5": {"model_type": "t5", "d_model": 96, "d_kv": 24, "d_ff": 256, "num_layers": 2, "num_heads": 4}
    | {"vocab_size": 1000, "decoder_start_token_id": 0},
    "bart": _BART
    | {"model_type": "bart", "encoder_attention_heads": 4, "decoder_attention_heads": 4, "vocab_size": 1000},
    "mixtral": _DECODER | _EXPERTS | {"model_type": "mixtral", "num_local_experts": 4},
    "qwen3-moe": _DECODER | _EXPERTS | {"model_type": "qwen3_moe", "num_experts": 8, "moe_intermediate_size": 64},
}

_FSDP1 = {"fsdp_version": 1, "fsdp_sharding_strategy": "FULL_SHARD", "fsdp_use_orig_params": True}
_FSDP2 = {"fsdp_version": 2, "fsdp_reshard_after_forward": True}
_LOADS_ALL = {"fsdp_auto_wrap_policy": "TRANSFORMER_BASED_WRAP", "fsdp_cpu_ram_efficient_loading": False}
_MESH = {"parallelism_config_dp_replicate_size": 2, "parallelism_config_dp_shard_size": 2}


def _config(fsdp: dict[str, object], precision: str = "bf16", **others: object) -> dict[str, object]:
    common = {"compute_environment": "LOCAL_MACHINE", "distributed_type": "FSDP", "mixed_precision": precision}
    return common | {"fsdp_config": _LOADS_ALL | fsdp, **others}


CONFIGS = {
    "fsdp1": _config(_FSDP1),
    "fsdp1-fp32": _config(_FSDP1, "no"),
    "fsdp1-fp16": _config(_FSDP1, "fp16"),
    "fsdp1-flat": _config(_FSDP1 | {"fsdp_use_orig_params": False}),
    "fsdp1-prefetch": _config(_FSDP1 | {"fsdp_backward_prefetch": "BACKWARD_PRE", "fsdp_forward_prefetch": True}),
    "fsdp1-grad-op": _config(_FSDP1 | {"fsdp_sharding_strategy": "SHARD_GRAD_OP"}),
    "fsdp1-hybrid": _config(_FSDP1 | {"fsdp_sharding_strategy": "HYBRID_SHARD"}),
    "fsdp2": _config(_FSDP2),
    "fsdp2-fp32": _config(_FSDP2, "no"),
    "fsdp2-no-reshard": _config(_FSDP2 | {"fsdp_reshard_after_forward": False}),
    "fsdp2-rank-0-loads": _config(_FSDP2 | {"fsdp_cpu_ram_efficient_loading": True}),
    "fsdp2-hybrid": _config(_FSDP2, parallelism_config=_MESH),
}


class Case(NamedTuple):
    model: str
    config: str | None
    length: int
    options: str = ""
    ranks: int = 2
    batch_size: int = 2

    def __str__(self) -> str:
        size = f"{self.ranks} x {self.batch_size} x {self.length}"
        return f"{self.model}, {self.config or 'default'}, {size} {self.options}".strip()

    def words(self, folder: Path) -> list[str]:
        """Write the model's config and accelerate's into the folder, and return the arguments of `fit`."""
        (model := folder / self.model).mkdir(exist_ok=True)
        (model / "config.json").write_text(json.dumps(MODELS[self.model]))
        sizes = f"--ranks {self.ranks} --batch-size {self.batch_size} --sequence-length {self.length}"
        words = [*sizes.split(), *self.options.split(), str(model)]
        if not self.config:
            return words
        (config := folder / f"{self.config}.json").write_text(json.dumps(CONFIGS[self.config]))
        return ["--config", str(config), *words]

    def parsed(self, folder: Path) -> argparse.Namespace:
        fit.configure(parser := argparse.ArgumentParser())
        return parser.parse_args(self.words(folder))


CASES = [
    Case("llama", None, 128),
    Case("llama-bf16", None, 8, ranks=3),
    Case("llama", None, 128, "--gradient-checkpointing"),
    Case("llama", "fsdp1", 128),
    Case("llama", "fsdp1-fp32", 8, "--optimizer adamw_torch"),
    Case("llama", "fsdp1-fp16", 64, "--optimizer adamw_torch"),
    Case("llama", "fsdp1-flat", 8, "--optimizer adamw_torch"),
    Case("llama", "fsdp1-prefetch", 16),
    Case("llama", "fsdp1-grad-op", 32),
    Case("llama", "fsdp1-hybrid", 16, "--ranks-per-node 2", ranks=4),
    Case("llama", "fsdp1", 128, "--activation-checkpointing"),
    Case("llama", "fsdp1", 16, "--offload"),
    Case("llama", "fsdp1", 16, "--accumulation 4"),
    Case("llama", "fsdp1", 32, "--lora-rank 8"),
    Case("llama", "fsdp2-fp32", 8, "--optimizer adamw_torch"),
    Case("llama", "fsdp2-no-reshard", 32),
    Case("llama", "fsdp2-hybrid", 16, ranks=4),
    Case("llama-bf16", "fsdp2-rank-0-loads", 16),
    Case("llama", "fsdp2", 128, "--activation-checkpointing"),
    Case("llama", "fsdp2", 16, "--offload"),
    Case("llama", "fsdp2", 16, "--accumulation 4"),
    Case("llama-bf16", "fsdp2", 32, "--lora-rank 8 --lora-targets all-linear"),
    Case("llama", "fsdp2", 8, "--optimizer sgd"),
    Case("llama", "fsdp2", 8, "--optimizer adafactor"),
    Case("llama", "fsdp1", 8, "--optimizer adamw_bnb_8bit"),
    Case("llama", "fsdp1", 16, "--lora-rank 8 --load-in-4bit"),
    Case("llama", "fsdp2", 64, "--lora-rank 8 --load-in-4bit"),
    Case("qwen2-tied", "fsdp2", 128),
    Case("gemma2", "fsdp1", 128),
    Case("gpt2", "fsdp2", 128),
    Case("bert", "fsdp1", 128),
    Case("bert-classifier", "fsdp2", 128),
    Case("t5", "fsdp2", 64),
    Case("t5", "fsdp1", 32, "--lora-rank 4"),
    Case("bart", "fsdp1", 64, "--activation-checkpointing"),
    Case("mixtral", "fsdp2", 64),
    Case("qwen3-moe", "fsdp1", 64),
]
