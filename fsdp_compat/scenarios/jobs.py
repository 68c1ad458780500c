"""Raw FSDP, accelerate and Trainer jobs, set up as users set them up."""

import contextlib
import os
from collections.abc import Iterator
from typing import Any

import torch
import transformers as tf
from torch.distributed.fsdp import FullyShardedDataParallel as FSDP
from torch.distributed.fsdp.wrap import ModuleWrapPolicy

from fsdp_compat import rig
from fsdp_compat.engine import versions
from fsdp_compat.scenarios import reference, toys, variants


def shard(fsdp: int, model: Any, *blocks: type, **options: Any) -> Any:
    """Raw FSDP1 or FSDP2, with a unit for each of these classes: by default, those that the model names."""
    rig.start()
    classes, options = set(blocks) or toys.blocks(model), variants.shard_options(fsdp, model, options)
    if fsdp == 1:
        policy = ModuleWrapPolicy(classes) if classes else None
        return FSDP(model, **{"auto_wrap_policy": policy, "device_id": rig.device(), **options})
    try:
        from torch.distributed.fsdp import fully_shard
    except ImportError:  # before torch 2.6
        from torch.distributed._composable.fsdp import fully_shard

    options.setdefault("mesh", rig.mesh())
    for module in reversed(list(model.modules())):
        if module is model or isinstance(module, tuple(classes)):
            fully_shard(module, **options)
    return model


def launch(fsdp: int, **settings: object) -> None:
    """Export what `accelerate launch` exports for an FSDP config file, then join the ranks."""
    defaults = {
        "version": fsdp,
        "auto_wrap_policy": "TRANSFORMER_BASED_WRAP",
        "state_dict_type": "FULL_STATE_DICT",
        "reshard_after_forward": "true" if fsdp == 2 else "FULL_SHARD",
        "offload_params": "false",
        "use_orig_params": "true",
        "sync_module_states": "true",
        "cpu_ram_efficient_loading": "false",
        "activation_checkpointing": "false",
    }
    if fsdp == 2 and versions.matches(accelerate=versions.Range(fixed="1.7.0")):  # it knows no other format
        defaults["state_dict_type"] = "SHARDED_STATE_DICT"
    os.environ["ACCELERATE_USE_FSDP"] = "true"
    for key, value in (defaults | variants.launch_settings() | settings).items():
        os.environ[f"FSDP_{key.upper()}"] = str(value).lower() if isinstance(value, bool) else str(value)
    rig.start()


def launch_hybrid(fsdp: int, **settings: object) -> None:
    """As `launch`, with one replica on each node."""
    shards = int(os.environ["LOCAL_WORLD_SIZE"])
    if fsdp == 1:
        settings |= {"sharding_strategy": "HYBRID_SHARD", "reshard_after_forward": "HYBRID_SHARD"}
    else:
        os.environ.update(
            ACCELERATE_USE_PARALLELISM_CONFIG="true",
            PARALLELISM_CONFIG_DP_REPLICATE_SIZE=str(rig.world() // shards),
            PARALLELISM_CONFIG_DP_SHARD_SIZE=str(shards),
        )
    launch(fsdp, **settings)


def prepare(model: Any, lr: float = 0.1, **options: Any) -> tuple[Any, Any, Any]:
    """A plain accelerate loop's accelerator, model and SGD optimizer."""
    from accelerate import Accelerator

    accelerator = Accelerator(**options)
    optimizer = torch.optim.SGD([p for p in model.parameters() if p.requires_grad], lr=lr)
    model, optimizer = accelerator.prepare(model, optimizer)
    return accelerator, model, optimizer


def arguments(rows: int, folder: str = "out", **options: Any) -> dict[str, Any]:
    """TrainingArguments for four steps of AdamW on a batch of `rows`, which `reference.adam` repeats."""
    return {
        "output_dir": str(rig.scratch() / folder),
        "use_cpu": rig.is_on_cpu(),
        "fp16": os.environ.get("ACCELERATE_MIXED_PRECISION") == "fp16",
        "per_device_train_batch_size": rows // rig.world(),
        "per_device_eval_batch_size": rows // rig.world(),
        "max_steps": 4,
        **({"optim": "adamw_torch"} if rig.is_on_cpu() else {}),  # a device takes the default, fused from torch 2.8 on
        "learning_rate": reference.ADAM["lr"],
        "adam_epsilon": reference.ADAM["eps"],
        "lr_scheduler_type": "constant",
        "max_grad_norm": 0.0,
        "label_names": ["labels"],
        "save_strategy": "no",
        "logging_strategy": "no",
        "report_to": [],
        "disable_tqdm": True,
        **options,
    }


def trainer(model: Any, batch: toys.Batch, folder: str = "out", seq2seq: bool = False, **options: Any) -> Any:
    """A Trainer on `arguments`. Call `launch` first, or `rig.start` and pass `fsdp=`."""
    rows = toys.rows_of(batch)
    kind, settings = (tf.Seq2SeqTrainer, tf.Seq2SeqTrainingArguments) if seq2seq else (tf.Trainer, tf.TrainingArguments)
    return kind(
        model=model, args=settings(**arguments(len(rows), folder, **options)), train_dataset=rows, eval_dataset=rows
    )


@contextlib.contextmanager
def alone() -> Iterator[None]:
    """Inside, `from_pretrained` loads as a later, single process would."""
    flag = os.environ.pop("ACCELERATE_USE_FSDP", None)
    try:
        yield
    finally:
        if flag is not None:
            os.environ["ACCELERATE_USE_FSDP"] = flag


def on_disk(model: Any) -> str:
    """A folder from which `from_pretrained` loads this unsharded model. A collective."""
    from safetensors.torch import save_file

    folder = rig.scratch() / "base"
    torch.distributed.barrier()  # a peer may still be reading what an earlier call wrote
    if rig.rank() == 0:
        model.config.save_pretrained(folder)
        unique = {tensor.data_ptr(): (name, tensor) for name, tensor in reversed(model.state_dict().items())}
        save_file(dict(unique.values()), folder / "model.safetensors", {"format": "pt"})
    torch.distributed.barrier()
    return str(folder)
