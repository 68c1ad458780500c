"""A loop on torch's own FSDP, written for GPUs."""

import contextlib
import os

import torch
import torch.distributed as dist
import torch.distributed.checkpoint as dcp
from common import block_classes, build, has, rows
from torch.distributed.algorithms._checkpoint.checkpoint_wrapper import apply_activation_checkpointing
from torch.distributed.checkpoint.state_dict import StateDictOptions, get_model_state_dict, get_state_dict
from torch.distributed.fsdp import CPUOffload, MixedPrecision, ShardingStrategy
from torch.distributed.fsdp import FullyShardedDataParallel as FSDP
from torch.distributed.fsdp.sharded_grad_scaler import ShardedGradScaler
from torch.distributed.fsdp.wrap import ModuleWrapPolicy
from torch.utils.data import DataLoader, DistributedSampler


def shard(model):
    blocks = block_classes(model)
    dtype = torch.bfloat16 if has("bf16") else torch.float16 if has("fp16") else None
    if has("checkpointing"):
        apply_activation_checkpointing(model, check_fn=lambda module: type(module) in blocks)
    if has("fsdp1"):
        return FSDP(
            model,
            auto_wrap_policy=ModuleWrapPolicy(blocks),
            mixed_precision=MixedPrecision(dtype, dtype),
            sharding_strategy=ShardingStrategy.NO_SHARD if has("no-shard") else ShardingStrategy.FULL_SHARD,
            cpu_offload=CPUOffload(has("offload")),
            use_orig_params=not has("flat"),
            ignored_modules=[model.head] if has("ignores-head") else None,
            sync_module_states=has("sync"),
            param_init_fn=(lambda module: module.to_empty(device="cuda", recurse=False)) if has("sync") else None,
            device_id=torch.cuda.current_device(),
        )
    from torch.distributed.fsdp import CPUOffloadPolicy, MixedPrecisionPolicy, fully_shard  # torch 2.6

    options = {"mp_policy": MixedPrecisionPolicy(dtype)} | (
        {"offload_policy": CPUOffloadPolicy()} if has("offload") else {}
    )
    for module in reversed(list(model.modules())):
        if type(module) in blocks:
            fully_shard(module, **options)
    return model.cuda() if has("no-root") else fully_shard(model, **options)


def make_optimizer(model):
    if has("sgd"):
        return torch.optim.SGD(model.parameters(), lr=0.1, momentum=0.9)
    if has("adafactor"):
        return torch.optim.Adafactor(model.parameters(), lr=0.01)
    if has("decay-by-ndim"):
        matrices, others = ([p for p in model.parameters() if (p.ndim > 1) is wanted] for wanted in (True, False))
        return torch.optim.AdamW([{"params": matrices, "weight_decay": 0.1}, {"params": others}], weight_decay=0)
    return torch.optim.AdamW(model.parameters(), lr=1e-3, weight_decay=0.1)


def local(tensor):
    return tensor.to_local() if hasattr(tensor, "to_local") else tensor


def clip(model):
    gradients = [local(p.grad) for p in model.parameters() if p.grad is not None]
    if has("shard-norm") or has("summed-norm"):
        squares = sum(gradient.square().sum() for gradient in gradients)
        if has("summed-norm"):
            dist.all_reduce(squares)
        for gradient in gradients:
            gradient.mul_((0.1 / squares.sqrt()).clamp(max=1))
    elif has("centres"):
        for gradient in gradients:
            gradient.sub_(gradient.mean())
    elif has("clips"):
        model.clip_grad_norm_(0.1) if has("fsdp1") else torch.nn.utils.clip_grad_norm_(model.parameters(), 0.1)
    elif has("clips-by-torch"):
        torch.nn.utils.clip_grad_norm_(model.parameters(), 0.1)


@contextlib.contextmanager
def unsynced(model):
    if has("fsdp1"):
        with model.no_sync():
            yield
    else:
        model.set_requires_gradient_sync(False)
        yield
        model.set_requires_gradient_sync(not has("never-syncs"))


def save(model, optimizer, rank):
    os.makedirs("out", exist_ok=True)
    if has("saves-whole"):
        state = get_model_state_dict(model, options=StateDictOptions(full_state_dict=True, cpu_offload=True))
    elif has("saves-as-it-is") or (has("saves-alone") and rank == 0):
        state = model.state_dict()
    else:
        state = None
    if state and rank == 0:
        torch.save(state, "out/model.pt")
    if has("saves-sharded"):
        dcp.save(dict(zip(("model", "optimizer"), get_state_dict(model, optimizer), strict=True)), checkpoint_id="out")
    if has("saves-pretrained"):
        model.save_pretrained("out")
    dist.barrier()


def start(rank):
    if not has("unseeded"):
        torch.manual_seed(0)
    with torch.device("meta" if has("meta") or (has("sync") and rank) else "cpu"):
        model = build()
    if has("loads-on-rank-0") and rank == 0:
        model.head.weight.data.copy_(torch.linspace(-1, 1, model.head.weight.numel()).view(-1, 32))
    early = make_optimizer(model) if has("early-optimizer") else None
    model = shard(model)
    if has("meta"):
        model.to_empty(device="cuda")
        for module in model.modules():
            getattr(module, "reset_parameters", dict)()
    return model, early or make_optimizer(model)


def main(rank, world):
    assert torch.cuda.is_available()
    dist.init_process_group("nccl", rank=rank, world_size=world)
    torch.cuda.set_device(rank)
    model, optimizer = start(rank)
    data, scaler = rows(), ShardedGradScaler(init_scale=64, enabled=has("fp16"))
    for step, batch in enumerate(DataLoader(data, 4, sampler=DistributedSampler(data), pin_memory=True), 1):
        batch = {"input_ids": batch["input_ids"].to(f"cuda:{rank}"), "labels": batch["labels"].cuda()}
        if has("fewer-batches") and step == 2 and rank == 1:
            break
        if has("accumulates"):
            with unsynced(model):
                model(**{name: rows[:2] for name, rows in batch.items()})["loss"].backward()
        loss = model(**batch)["loss"]
        if has("penalty"):
            loss = loss + 1e-3 * sum(local(p).square().sum() for p in model.parameters())
        scaler.scale(loss).backward()
        clip(model)
        scaler.step(optimizer)
        scaler.update()
        optimizer.zero_grad()
        dist.all_reduce(loss.detach())
        if has("evaluates") or (has("evaluates-alone") and rank == 0):
            with torch.no_grad():
                model.eval()(**batch)
            model.train()
        if has("generates") and step == 2:
            model.eval().generate(input_ids=batch["input_ids"], max_new_tokens=3 + 2 * rank, do_sample=has("samples"))
            model.train()
        if step == 2:
            save(model, optimizer, rank)
    dist.barrier()
    dist.destroy_process_group()


if __name__ == "__main__" and has("spawns"):
    torch.multiprocessing.spawn(main, (torch.cuda.device_count(),), nprocs=torch.cuda.device_count())
elif __name__ == "__main__":
    main(int(os.environ["LOCAL_RANK"]), int(os.environ["WORLD_SIZE"]))
