"""Jobs that leave files for `inspect` and `export`. Each also writes `config`, and one process's `logits.pt`."""

import torch
import torch.distributed as dist
import torch.distributed.checkpoint as dcp
from torch.distributed.fsdp import FullyShardedDataParallel as FSDP
from torch.distributed.fsdp import StateDictType

from fsdp_compat import rig
from fsdp_compat.scenarios import jobs, reference, saving, toys
from fsdp_compat.scenarios.checkpoints.failed_save import full_disk


def describe(flags, steps):
    if rig.rank() == 0:
        model, folder = saving.build(flags), rig.scratch()
        if hasattr(model, "peft_config"):
            saving.base(flags).save_pretrained(folder / "base")
            model.peft_config["default"].save_pretrained(folder / "config")
        model.config.save_pretrained(folder / "config")
        batch = {"input_ids": toys.tokens(2)}
        logits = reference.adam(model, saving.batch(flags), steps)(**batch).logits
        torch.save((batch, logits.detach()), folder / "logits.pt")
    dist.barrier()


def save_own(name, value):
    """Each rank writes a file of its own."""
    file = rig.scratch() / name.format(rig.rank())
    file.parent.mkdir(parents=True, exist_ok=True)
    torch.save(value, file)


def trainer(fsdp, flags):
    """A checkpoint, and what `save_model` writes."""
    saving.launch(fsdp, flags)
    run = saving.trainer(flags, max_steps=2, save_strategy="steps", save_steps=2)
    run.train()
    if "unfrozen" not in flags:  # peft's file leaves such a layer out on one process too
        run.save_model(str(rig.scratch() / "final"))
    describe(flags, 2)


def local_state():
    """accelerate writes a file of weights for each rank, and one distributed checkpoint of the optimizer."""
    jobs.launch(1, state_dict_type="LOCAL_STATE_DICT")
    run = saving.Loop("")
    run.train(2)
    run.accelerator.save_state(str(rig.scratch() / "state"))
    describe("", 2)


def loop(fsdp, flags):
    """An accelerate state, and the ways in which scripts save by hand."""
    saving.launch(fsdp, flags)
    run, folder = saving.Loop(flags), rig.scratch()
    run.train(2)
    run.accelerator.save_state(str(folder / "state"))
    save_own("parameters/model_rank{}.pt", {name: p.detach() for name, p in run.model.named_parameters()})
    if fsdp == 2:
        state = run.model.state_dict()
        save_own("rows/rank{}/model.pt", {name: value.to_local().clone() for name, value in state.items()})
    else:
        with FSDP.state_dict_type(run.model, StateDictType.SHARDED_STATE_DICT):
            state = run.model.state_dict()
    if fsdp == 1 and "hybrid" not in flags:  # torch cannot save that
        with FSDP.state_dict_type(run.model, StateDictType.LOCAL_STATE_DICT):
            save_own("local/model_rank{}.pt", run.model.state_dict())
    save_own("shards/model_{}.pt", {"model": state, "step": 2})
    dcp.save({"app": {"model": state}}, checkpoint_id=folder / "distributed")
    describe(flags, 2)


def unwrapped(flags):
    """`save_pretrained` on the model inside FSDP1's wrapper."""
    rig.start()
    model = saving.build(flags)
    jobs.shard(1, model, use_orig_params="flat" not in flags)
    model.save_pretrained(rig.scratch() / "final", is_main_process=rig.rank() == 0)
    describe(flags, 0)


def wrapped():
    """State dicts with the names of DDP and of torch.compile in them."""
    rig.start()
    model = saving.build("tied")
    ddp, compiled = torch.nn.parallel.DistributedDataParallel(model), torch.compile(model, backend="eager")
    if rig.rank() == 0:
        save_own("ddp.pt", ddp.state_dict())
        model.config.save_pretrained(rig.scratch() / "compiled")
        save_own("compiled/pytorch_model.bin", compiled.state_dict())
    describe("tied", 0)


def split_tie():
    """The head and the embedding in units of their own."""
    rig.start()
    model = saving.build("tied")
    sharded = jobs.shard(1, model, torch.nn.Embedding, type(model.model.layers[0]))
    optimizer = torch.optim.SGD(sharded.parameters(), lr=0.1)
    sharded(**toys.mine(saving.batch(""))).loss.backward()
    optimizer.step()
    state = sharded.state_dict()
    if rig.rank() == 0:
        model.save_pretrained(rig.scratch() / "final", state_dict=state)
    describe("tied", 0)


def empty_adapter():
    """peft is given a state dict that it has picked the adapter from already."""
    import peft

    saving.launch(1, "lora")
    run = saving.Loop("lora")
    model = run.accelerator.unwrap_model(run.model)
    state = peft.get_peft_model_state_dict(model, run.model.state_dict())
    model.save_pretrained(rig.scratch() / "final", state_dict=state, is_main_process=rig.rank() == 0)
    describe("lora", 0)


def resumed(fsdp, flags):
    """Checkpoints of steps 2 and 4, with a resume between them."""
    saving.launch(fsdp, flags)
    checkpoint = saving.checkpointed(flags)
    saving.trainer(flags, save_strategy="steps", save_steps=2).train(resume_from_checkpoint=str(checkpoint))
    describe(flags, 4)


def diverged():
    saving.launch(1, "")
    saving.checkpointed("", learning_rate=1e30)
    describe("", 0)


def failed():
    """The disk is full at the second checkpoint."""
    saving.launch(1, "")
    checkpoint = saving.checkpointed("")
    describe("", 4)
    with full_disk(0, "optimizer"):
        saving.trainer("", save_strategy="steps", save_steps=2).train(resume_from_checkpoint=str(checkpoint))
