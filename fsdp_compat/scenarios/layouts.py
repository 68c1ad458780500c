"""Trainer's tasks in each way to lay a model out over four ranks. Each is compared with one process."""

import copy
import os
from typing import Any

import safetensors
import torch
import transformers as tf

from fsdp_compat import rig
from fsdp_compat.engine.versions import Range
from fsdp_compat.scenarios import jobs, reference, toys
from fsdp_compat.scenarios.case import FSDP2_TRAINER

RANKS, ROWS = 4, 8
# Values for `Case.needs`.
LOADED_SHARDED = {"transformers": Range("5.15.0"), "torch": Range("2.8")}
WITH_TENSORS = LOADED_SHARDED | {"transformers": Range("5.19.0"), "peft": Range("0.22")}
LAUNCHED_TENSORS = {"transformers": Range("4.56.0", "5.0.0"), "accelerate": Range("1.10"), "torch": Range("2.7")}
NEEDS = {
    "launched": FSDP2_TRAINER,
    "launched-tensors": LAUNCHED_TENSORS,
    "fsdp": LOADED_SHARDED,
    "tensors": WITH_TENSORS,
    **dict.fromkeys(("replicas", "experts"), WITH_TENSORS | {"transformers": Range("5.27.0")}),
}

# What `DistributedConfig` gets, beside an `fsdp_size` that takes the other ranks.
CONFIGS: dict[str, dict[str, Any]] = {
    "fsdp": {},
    "replicas": {"dp_replicate_size": 2},
    "tensors": {"tp_size": 2},
    "experts": {"ep_size": 2},
}


def base_model(layout: str, *flags: str) -> Any:
    if layout != "experts" and "mixture" not in flags:
        return toys.llama(tied="tied" in flags)
    torch.manual_seed(0)
    sizes = {"hidden_size": 32, "moe_intermediate_size": 16, "num_hidden_layers": 2, "num_attention_heads": 4}
    routing = {"num_experts": 4, "num_experts_per_tok": 2, "router_aux_loss_coef": 0.1}
    return tf.Qwen3MoeForCausalLM(
        tf.Qwen3MoeConfig(vocab_size=toys.VOCAB, head_dim=8, pad_token_id=0, **sizes, **routing)
    )


def sharing(layout: str) -> int:
    """How many ranks get the same batch."""
    return 2 if layout.endswith("tensors") else 1


def loaded(layout: str, base: Any, **config: Any) -> Any:
    """`base` as `from_pretrained` gives it for this layout. "launched" and "launched-tensors" are accelerate's."""
    options: dict[str, Any] = {}
    if layout == "launched-tensors":
        os.environ.update(ACCELERATE_USE_PARALLELISM_CONFIG="true", PARALLELISM_CONFIG_TP_SIZE="2")
        os.environ.update(PARALLELISM_CONFIG_DP_SHARD_SIZE=str(rig.world() // 2))
    if layout.startswith("launched"):
        jobs.launch(2)
    else:
        from transformers.distributed import DistributedConfig

        rig.start()
        others = 2 if layout in ("replicas", "tensors") else 1
        options["distributed_config"] = DistributedConfig(fsdp_size=rig.world() // others, **CONFIGS[layout], **config)
    if layout == "launched-tensors":
        from torch.distributed.device_mesh import init_device_mesh

        if rig.is_on_cpu():  # transformers 4 takes the rank's number for that of a card
            tf.modeling_utils.safe_open = lambda path, framework, **_: safetensors.safe_open(path, framework)
        mesh = init_device_mesh(rig.device().type, (rig.world() // 2, 2), mesh_dim_names=("dp_shard", "tp"))
        options = {"tp_plan": "auto", "tp_size": 2, "device_mesh": mesh}
    folder = rig.scratch() / "base"
    if rig.rank() == 0 and not folder.exists():  # with a mixture's experts under separate keys, as on the Hub
        base.save_pretrained(folder)
    torch.distributed.barrier()
    return type(base).from_pretrained(folder, **options)


def trainer_of(layout: str, model: Any, batch: toys.Batch, **options: Any) -> Any:
    rows = ROWS * sharing(layout) // rig.world() // options.get("gradient_accumulation_steps", 1)
    sizes = {"per_device_train_batch_size": rows, "per_device_eval_batch_size": rows}
    return jobs.trainer(model, batch, **{"max_steps": 2, **sizes, **options})


def loss(layout: str, *flags: str) -> str:
    """A classifier's loss is a mean, and a mixture adds its router's. Every rank gets the same rows."""
    base, batch, options = base_model(layout), toys.lm_batch(2), {}
    if layout == "experts":
        base.config.output_router_logits = True
    elif "causal" not in flags:
        base, batch["labels"] = tf.LlamaForSequenceClassification(base.config), torch.tensor([0, 1])
    if "unaveraged" in flags:
        options["average_tokens_across_devices"] = False
    want = base(**batch).loss.item()
    trainer = trainer_of(layout, loaded(layout, base), toys.lm_batch(ROWS), max_steps=1, **options)
    trainer.data_collator = lambda rows: dict(batch)
    got = trainer.train().training_loss
    return rig.expect(abs(got - want) < 1e-4, f"the loss is {got:.4f}, and {want:.4f} on one process")


def with_lora(model: Any, start: Any = None) -> Any:
    """Given a `start`, the adapter takes its values, however peft draws them for a split layer."""
    from torch.distributed.tensor import DTensor, distribute_tensor

    model = toys.lora(model, target_modules=["q_proj", "v_proj", "o_proj"])
    for name, parameter in model.named_parameters():
        if start is not None and parameter.requires_grad and parameter.shape == start.get_parameter(name).shape:
            value = start.get_parameter(name).detach().to(rig.device())
            if isinstance(parameter, DTensor):
                value = distribute_tensor(value, parameter.device_mesh, parameter.placements)
            parameter.detach().copy_(value)
    return model


def lora(layout: str, *flags: str) -> str:
    base, batch = base_model(layout), toys.lm_batch(ROWS)
    start = with_lora(copy.deepcopy(base))
    model = with_lora(loaded(layout, base), start)
    trainer = trainer_of(layout, model, batch, gradient_accumulation_steps=1 + ("accumulating" in flags))
    trainer.train()
    return reference.expect_weights(trainer.model, reference.adam(start, batch, 2))


def clipping(layout: str, *flags: str) -> str:
    base, batch = base_model(layout, *flags), toys.lm_batch(ROWS)
    want = copy.deepcopy(base)
    want(**batch).loss.backward()
    norm = torch.nn.utils.clip_grad_norm_(want.parameters(), 0.1).item()
    torch.optim.SGD(want.parameters(), lr=1).step()
    settings = {"optim": "sgd", "learning_rate": 1, "max_grad_norm": 0.1, "logging_strategy": "steps"}
    trainer = trainer_of(layout, loaded(layout, base), batch, max_steps=1, logging_steps=1, **settings)
    trainer.train()
    got = float(trainer.state.log_history[0]["grad_norm"])
    rig.expect(abs(got - norm) < 1e-4, f"the gradient's norm is {got:.4f}, and {norm:.4f} on one process")
    return reference.expect_weights(trainer.model, want, tolerance=1e-5)


def predict(layout: str, *flags: str) -> str:
    """Before any training, and with a last batch that is short."""
    base, batch = base_model(layout).eval(), toys.lm_batch(ROWS + 2)
    want = base(**batch).logits.detach()
    options = {"eval_use_gather_object": "objects" in flags, "eval_do_concat_batches": False}
    batches = trainer_of(layout, loaded(layout, base), batch, **options).predict(toys.rows_of(batch)).predictions
    got = torch.stack([torch.as_tensor(row) for rows in batches for row in rows])
    rig.expect(len(got) == len(want), f"there are {len(got)} predictions for {len(want)} rows")
    gap = (got - want).abs().max()
    return rig.expect(gap < 1e-4, f"the predictions differ from one process by {gap:.1e}")


def best_model(layout: str, *flags: str) -> str:
    base, batch = base_model(layout, *flags), toys.lm_batch(ROWS)
    often = {"eval_strategy": "steps", "eval_steps": 1, "save_strategy": "steps", "save_steps": 1}
    first_wins = {"load_best_model_at_end": True, "metric_for_best_model": "eval_loss", "greater_is_better": True}
    only_model = not layout.startswith("launched")  # Trainer demands the one, and refuses the other
    trainer = trainer_of(layout, loaded(layout, base), batch, save_only_model=only_model, **often, **first_wins)
    trainer.train()
    return reference.expect_weights(trainer.model, reference.adam(base, batch, 1), "the best weights")


def save(layout: str, *flags: str) -> str:
    base, batch = base_model(layout, *flags), toys.lm_batch(ROWS)
    trainer = trainer_of(layout, loaded(layout, base), batch, max_steps=1)
    trainer.train()
    trainer.save_model(str(rig.scratch() / "saved"))
    torch.distributed.barrier()
    with jobs.alone():
        saved = type(base).from_pretrained(rig.scratch() / "saved")
    return reference.expect_weights(saved, reference.adam(base, batch, 1), "the saved weights")


def resume(layout: str, *flags: str) -> str:
    """A flag that names a layout has the second run take that one."""
    base, batch = base_model(layout, *flags), toys.lm_batch(ROWS)
    start = with_lora(copy.deepcopy(base)) if "lora" in flags else base

    def build(layout: str, **options: Any) -> Any:
        model = loaded(layout, base)
        return trainer_of(layout, with_lora(model, start) if "lora" in flags else model, batch, **options)

    build(layout, max_steps=1, save_strategy="steps", save_steps=1).train()
    trainer = build(next((flag for flag in flags if flag in CONFIGS), layout))
    trainer.train(resume_from_checkpoint=str(rig.scratch() / "out" / "checkpoint-1"))
    return reference.expect_weights(trainer.model, reference.adam(start, batch, 2), "the resumed weights")
