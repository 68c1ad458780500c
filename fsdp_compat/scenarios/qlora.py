"""LoRA on a bitsandbytes base, from loading to merging, beside the same on one process."""

from typing import Any

import torch
import transformers as tf

from fsdp_compat import rig
from fsdp_compat.engine.versions import Range
from fsdp_compat.scenarios import jobs, reference, toys
from fsdp_compat.scenarios.case import FSDP2_TRAINER, PEFT

NEEDS = {"bitsandbytes": Range()} | PEFT | FSDP2_TRAINER


def load(folder: str, storage: str, dtype: torch.dtype = torch.float32, nested: bool = False) -> Any:
    """`storage` is int8, or the dtype in which 4-bit values are packed."""
    bits: dict[str, Any] = {"load_in_8bit": True, "llm_int8_threshold": 0.0}
    if storage != "int8":
        bits = {"load_in_4bit": True, "bnb_4bit_quant_type": "nf4", "bnb_4bit_use_double_quant": nested}
        bits |= {"bnb_4bit_compute_dtype": dtype, "bnb_4bit_quant_storage": getattr(torch, storage)}
    config = tf.BitsAndBytesConfig(**bits)
    return unpacked(tf.LlamaForCausalLM.from_pretrained(folder, dtype=dtype, quantization_config=config))


def unpacked(model: Any) -> Any:
    for module in model.modules():  # some CPUs would repack the weights for evaluation, which no GPU does
        module.support_avx512bf16_for_cpu = False
    return model


def held_bytes(model: Any) -> int:
    return sum(getattr(parameter, "_local_tensor", parameter).nbytes for parameter in model.parameters())


def job(fsdp: int, storage: str, *flags: str) -> str:
    """Flags: trainer, bf16, flat, zero2, ram, sharded, nested, bias, dora, checkpointing; resume, generate, merge."""
    files = "SHARDED_STATE_DICT" if "sharded" in flags else "FULL_STATE_DICT"
    zero2 = dict.fromkeys(["sharding_strategy", "reshard_after_forward"] * ("zero2" in flags), "SHARD_GRAD_OP")
    jobs.launch(
        fsdp,
        use_orig_params="flat" not in flags,
        cpu_ram_efficient_loading="ram" in flags,
        state_dict_type=files,
        **zero2,
    )
    base = toys.llama(width=64, initializer_range=0.1, use_cache=False, attention_bias="bias" in flags)
    folder, batch = jobs.on_disk(base), toys.lm_batch(2 * rig.world())
    dtype = torch.bfloat16 if "bf16" in flags else torch.float32

    def build() -> Any:
        model = load(folder, storage, dtype, "nested" in flags)
        if "checkpointing" in flags:
            model.gradient_checkpointing_enable({"use_reentrant": False})
        return toys.lora(model, use_dora="dora" in flags).train()

    with jobs.alone():
        alone = build()
    start, whole = _adapters(alone), held_bytes(alone)
    _train(alone, torch.optim.SGD(_trainable(alone), lr=0.5), toys.on_device(batch), 2)
    model = (_by_trainer if "trainer" in flags else _in_loop)(build, batch, flags)
    want, limit = _adapters(alone), 0.15 if "bf16" in flags or storage == "int8" else 1e-3
    error = (_adapters(model) - want).norm() / (want - start).norm()
    rig.expect(error < limit, f"the update is off by {error:.1%}")
    share = held_bytes(model) / whole
    rig.expect(share < 1.1 / rig.world(), f"a rank holds {share:.0%} of the weights")
    if "generate" in flags:
        ask = {"input_ids": toys.tokens(1, seed=rig.rank()).to(rig.device()), "max_new_tokens": 3 + rig.rank()}
        rig.expect(torch.equal(model.eval().generate(**ask), alone.eval().generate(**ask)), "other tokens")
    if "merge" in flags:
        _expect_merged(model, alone, build, toys.on_device(batch))
    return f"the update is off by {error:.1%}, and a rank holds {share:.0%} of the weights"


def _trainable(model: Any) -> list[Any]:
    return [parameter for parameter in model.parameters() if parameter.requires_grad]


def _adapters(model: Any) -> torch.Tensor:
    return torch.cat([v.flatten().float() for name, v in sorted(reference.weights(model).items()) if "lora_" in name])


def _train(model: Any, optimizer: Any, batch: toys.Batch, steps: int) -> None:
    for _ in range(steps):
        model.train()(**batch).loss.backward()
        optimizer.step()
        optimizer.zero_grad()


def _in_loop(build: Any, batch: toys.Batch, flags: tuple[str, ...]) -> Any:
    options: dict[str, Any] = {"lr": 0.5, "mixed_precision": "bf16" if "bf16" in flags else "no"}
    accelerator, model, optimizer = jobs.prepare(build(), **options)
    _train(model, optimizer, toys.mine(batch), 1)
    with torch.no_grad():
        model.eval()(**toys.mine(batch))
    if "resume" in flags:
        accelerator.save_state(str(rig.scratch() / "state"))
        accelerator, model, optimizer = jobs.prepare(build(), **options)
        accelerator.load_state(str(rig.scratch() / "state"))
    _train(model, optimizer, toys.mine(batch), 1)
    return model


def _by_trainer(build: Any, batch: toys.Batch, flags: tuple[str, ...]) -> Any:
    options: dict[str, Any] = {"optim": "sgd", "learning_rate": 0.5, "bf16": "bf16" in flags}
    if "resume" in flags:
        jobs.trainer(build(), batch, max_steps=1, save_strategy="steps", save_steps=1, **options).train()
        torch.distributed.barrier()
    trainer = jobs.trainer(build(), batch, max_steps=2, eval_strategy="steps", eval_steps=1, **options)
    trainer.train(resume_from_checkpoint="resume" in flags or None)
    return trainer.model


def _expect_merged(model: Any, alone: Any, build: Any, batch: toys.Batch) -> None:
    """Quantizing again rounds, so the merged models are compared by what the adapter has changed."""
    model.merge_and_unload().save_pretrained(rig.scratch() / "merged")
    torch.distributed.barrier()
    with jobs.alone():
        reloaded = unpacked(tf.LlamaForCausalLM.from_pretrained(rig.scratch() / "merged"))
        got, want, start = (
            one.train()(**batch).logits.float() for one in (reloaded, alone.merge_and_unload(), build())
        )
    error = (got - want).norm() / (want - start).norm()
    rig.expect(error < 0.2, f"the merged model is off by {error:.0%}")
