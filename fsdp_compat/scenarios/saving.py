"""Models, runs and checks for jobs that save and resume. A job's variants are named by flags, joined with "+"."""

import json
import os
from collections.abc import Callable
from pathlib import Path
from typing import Any

import torch
import torch.distributed as dist
import transformers as tf
from safetensors.torch import load_file

from fsdp_compat import rig
from fsdp_compat.scenarios import jobs, reference, toys, variants

ROWS = 12  # splits evenly over one to four ranks
_ADAPTERS: dict[str, dict[str, Any]] = {
    "lora": {},
    "head": {"modules_to_save": ["lm_head"]},
    "norms": {"modules_to_save": ["input_layernorm"]},
    "embedding": {"target_modules": ["q_proj", "embed_tokens"]},
    "classifier": {"task_type": "SEQ_CLS"},
    "unfrozen": {},
}


class ScaledLlama(tf.LlamaForCausalLM):
    """Has a parameter without dimensions, as CLIP has."""

    def __init__(self, config: Any) -> None:
        super().__init__(config)
        self.scale = torch.nn.Parameter(torch.tensor(1.5))
        self.lm_head.register_forward_hook(self._scaled)

    def _scaled(self, module: Any, inputs: Any, logits: Any) -> Any:
        return logits * self.scale


def launch(fsdp: int, flags: str, **settings: object) -> None:
    chosen = flags.split("+")
    if "bf16" in chosen:
        os.environ["ACCELERATE_MIXED_PRECISION"] = "bf16"
    (jobs.launch_hybrid if "hybrid" in chosen else jobs.launch)(
        fsdp,
        state_dict_type="SHARDED_STATE_DICT" if "sharded" in chosen else "FULL_STATE_DICT",
        activation_checkpointing="checkpointing" in chosen,
        use_orig_params="flat" not in chosen,
        **settings,
    )


def base(flags: str) -> Any:
    chosen = flags.split("+")
    model = toys.llama(tied="tied" in chosen, use_cache=False, attention_dropout=0.2 * ("dropout" in chosen))
    if "classifier" in chosen:
        model = tf.LlamaForSequenceClassification(model.config)
    if "scalar" in chosen:
        model = ScaledLlama(model.config)
    if "unused" in chosen:  # trainable and never called, like a vision tower on text
        model.model.spare = torch.nn.Linear(8, 8)
    return model


def build(flags: str) -> Any:
    chosen = flags.split("+")
    adapter = next((_ADAPTERS[flag] for flag in chosen if flag in _ADAPTERS), None)
    model = base(flags) if adapter is None else toys.lora(base(flags), **adapter)
    if "unfrozen" in chosen:
        model.get_base_model().model.norm.requires_grad_(True)
    return model


def batch(flags: str) -> toys.Batch:
    if "classifier" in flags:
        return {"input_ids": toys.tokens(ROWS), "labels": torch.arange(ROWS) % 2}
    return toys.lm_batch(ROWS)


def trainer(flags: str, **options: Any) -> Any:
    if "compile" in flags:
        torch._dynamo.config.disable = True  # the wrapper and its names matter here, and tracing is slow
        options |= {"torch_compile": True, "torch_compile_backend": "eager"}
    if hasattr(tf.TrainingArguments, "average_tokens_across_devices") and "classifier" in flags:
        options["average_tokens_across_devices"] = False
    return jobs.trainer(build(flags), batch(flags), bf16="bf16" in flags, **options)


def checkpointed(flags: str, **options: Any) -> Path:
    """Train for two of the four steps, and return the checkpoint."""
    trainer(flags, **{"max_steps": 2, "save_strategy": "steps", "save_steps": 2, **options}).train()
    dist.barrier()
    return rig.scratch() / "out" / "checkpoint-2"


def expect_resumed(flags: str, checkpoint: Any) -> str:
    """Resume for the last two steps, and compare with four steps on one process."""
    resumed = trainer(flags)
    resumed.train(resume_from_checkpoint=str(checkpoint) if isinstance(checkpoint, Path) else checkpoint)
    return reference.expect_weights(resumed.model, reference.adam(build(flags), batch(flags)), "resumed weights")


def resume(fsdp: int, flags: str) -> str:
    launch(fsdp, flags)
    return expect_resumed(flags, checkpointed(flags))


class Loop:
    """A plain accelerate loop with AdamW."""

    def __init__(self, flags: str, **options: Any) -> None:
        from accelerate import Accelerator

        self.accelerator, self.flags = Accelerator(**options), flags
        model = build(flags)
        if getattr(self.accelerator, "is_fsdp2", False):
            self.model, self.optimizer = self.accelerator.prepare(model, self._adam(model))
        else:
            self.model = self.accelerator.prepare(model)
            self.optimizer = self.accelerator.prepare(self._adam(self.model))

    def train(self, steps: int) -> None:
        for _ in range(steps):
            self.accelerator.backward(self.model(**toys.mine(batch(self.flags))).loss)
            self.optimizer.step()
            self.optimizer.zero_grad()

    def expect_steps(self, steps: int) -> str:
        return reference.expect_weights(self.model, reference.adam(build(self.flags), batch(self.flags), steps))

    @staticmethod
    def _adam(model: Any) -> Any:
        return torch.optim.AdamW([p for p in model.parameters() if p.requires_grad], **reference.ADAM)


def tensors_in(folder: Path) -> reference.Weights:
    return {name: value for file in folder.glob("*.safetensors") for name, value in load_file(file).items()}


def expect_saved(folder: Path, want: Any, tolerance: float = 1e-4) -> str:
    """Raise Wrong unless the folder holds what `save_pretrained` writes for the unsharded model `want`."""
    dist.barrier()
    if rig.rank():
        return ""
    want.save_pretrained(rig.scratch() / "alone")
    limit = variants.tolerance(tolerance)
    got, expected = tensors_in(folder), tensors_in(rig.scratch() / "alone")
    rig.expect(got, "nothing was written")
    wrong = [name for name in expected if reference.max_diff(got, {name: expected[name]}) > limit]
    rig.expect(not wrong, f"{len(wrong)} of {len(expected)} saved tensors missing or wrong {wrong[:2]}")
    rig.expect(set(got) == set(expected), f"the file has extra tensors {sorted(set(got) - set(expected))[:2]}")
    for file in (rig.scratch() / "alone").glob("*config.json"):
        ours, theirs = (json.loads(path.read_text()) for path in (folder / file.name, file))
        for key in ("architectures", "auto_mapping", "dtype", "torch_dtype"):
            rig.expect(ours.get(key) == theirs.get(key), f"{file.name} has {key} {ours.get(key)}")
    return f"all {len(expected)} saved tensors are one process's"


def error_of(call: Callable[[], object]) -> str:
    """The message with which the call fails. Raises Wrong if it returns."""
    try:
        call()
    except Exception as error:
        if "Timed out" in str(error):
            raise
        return f"{type(error).__name__}: {error}"
    raise rig.Wrong(f"rank {rig.rank()}: the call returned without an error")


def on_rank_0(change: Callable[[], object]) -> None:
    dist.barrier()
    if rig.rank() == 0:
        change()
    dist.barrier()


def files_in(folder: Path) -> dict[str, bytes]:
    return {str(file.relative_to(folder)): file.read_bytes() for file in folder.rglob("*") if file.is_file()}
