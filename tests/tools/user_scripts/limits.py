"""Jobs that docs/limits.md marks "No error". Run `limits.py JOB`, with `cured` for the same job put right."""

import ctypes
import io
import os
import pickle
import sys
import threading
from pathlib import Path

import accelerate
import torch
import torch.distributed as dist
import transformers as tf
from torch import nn
from torch.distributed.algorithms._checkpoint.checkpoint_wrapper import checkpoint_wrapper
from torch.distributed.algorithms._comm_hooks.default_hooks import DefaultState, allreduce_hook
from torch.distributed.checkpoint.state_dict import (
    StateDictOptions,
    get_model_state_dict,
)
from torch.distributed.fsdp import FullyShardedDataParallel as FSDP
from torch.distributed.fsdp import MixedPrecisionPolicy, ShardingStrategy, fully_shard
from torch.distributed.fsdp.wrap import ModuleWrapPolicy
from torch.distributed.optim import _apply_optimizer_in_backward

CURED = "cured" in sys.argv
RANK = int(os.environ["RANK"])


class Block(nn.Module):
    """A job sets `habit` to what the block does with its input first."""

    def __init__(self):
        super().__init__()
        self.linear, self.habit = nn.Linear(8, 8), lambda hidden: hidden

    def forward(self, hidden, shift=0):
        return self.linear(self.habit(hidden) + shift).tanh()


class Net(nn.Module):
    _no_split_modules = ["Block"]

    def __init__(self):
        super().__init__()
        self.table, self.block, self.head = nn.Embedding(16, 8), Block(), nn.Linear(8, 4)

    def forward(self, ids):
        return self.head(self.block(self.table(ids))).float().sub(1).square().mean()


def fsdp1(model, **options):
    return FSDP(model.cuda(), auto_wrap_policy=ModuleWrapPolicy({Block}), use_orig_params=True, **options)


def fsdp2(model, **options):
    fully_shard(model.block, **options)
    return fully_shard(model, **options)


def in_bf16(model):
    return fsdp2(model, mp_policy=MixedPrecisionPolicy(torch.bfloat16))


def accelerator_for(version, mixed_precision="no", **settings):
    os.environ.update(ACCELERATE_USE_FSDP="true", FSDP_VERSION=str(version))
    defaults = {"auto_wrap_policy": "TRANSFORMER_BASED_WRAP", "use_orig_params": True}
    defaults |= {"state_dict_type": "FULL_STATE_DICT", "cpu_ram_efficient_loading": False}
    os.environ.update({f"FSDP_{name.upper()}": str(value) for name, value in (defaults | settings).items()})
    return accelerate.Accelerator(mixed_precision=mixed_precision)


def sgd(model):
    return torch.optim.SGD(model.parameters(), lr=0.1)


def batch(step=0):
    return torch.randint(16, (6,), generator=torch.Generator().manual_seed(2 * step + RANK)).cuda()


def train(model, optimizer=None, steps=2, loss_of=None):
    optimizer = optimizer or sgd(model)
    for step in range(steps):
        (loss_of or model)(batch(step)).backward()
        optimizer.step()
        optimizer.zero_grad()
    return model


def prepared(accelerator, model):
    return accelerator.prepare(model, sgd(model))


def whole(model):
    return get_model_state_dict(model, options=StateDictOptions(full_state_dict=True))


# Wrapping


class Sorting(Net):
    """It shifts the input of what it takes for a `Block`."""

    def __init__(self, is_block):
        super().__init__()
        self.is_block = is_block

    def forward(self, ids):
        shift = float(self.is_block(self))
        return self.head(self.block(self.table(ids), shift)).sub(1).square().mean()


def is_block(model):
    return isinstance(getattr(model.block, "module", model.block) if CURED else model.block, Block)


def with_own_unit(model):
    model.block = FSDP(model.block.cuda())
    return FSDP(model.cuda())


def class_behind_own_unit():
    train(with_own_unit(Sorting(is_block)))


def class_behind_own_checkpointing():
    model = Sorting(lambda model: hasattr(model.block, "habit") if CURED else isinstance(model.block, Block))
    model.block = checkpoint_wrapper(model.block)
    train(fsdp2(model))


def class_behind_accelerates_checkpointing():
    def sort(*_):
        block.habit = torch.relu if isinstance(model.block, Block) else torch.tanh

    model = Net()
    block = model.block
    model.register_forward_pre_hook(sort)
    train(*prepared(accelerator_for(2, activation_checkpointing=not CURED), model))


def reaches_into_its_own_unit():
    """This and the next two are right."""
    train(with_own_unit(Sorting(lambda model: isinstance(model.block.module, Block))))


def counts_its_blocks():
    train(with_own_unit(Sorting(lambda model: sum(isinstance(module, Block) for module in model.modules()))))


def keeps_a_setting_on_its_own_unit():
    model = Sorting(lambda model: model.block.shift)
    model.block.shift = 0
    model = with_own_unit(model)
    model.block.shift = 1
    train(model)


class Noting(Net):
    def forward(self, ids, notes):
        notes["penalty"] = self.table(ids).square().mean()
        return super().forward(ids), notes


def root_edits_a_dict():
    def loss_of(ids):
        loss, returned = model(ids, notes := {"penalty": 0})
        return loss + (returned if CURED else notes)["penalty"]

    train(model := fsdp1(Noting()), loss_of=loss_of)


class Popping(Net):
    def forward(self, ids, notes):
        notes.pop("penalty")
        return super().forward(ids), notes


def root_removes_a_key():
    def loss_of(ids):
        loss, returned = model(ids, notes := {"penalty": torch.tensor(3.0).cuda()})
        return loss * (returned if CURED else notes).get("penalty", 1)

    train(model := in_bf16(Popping()), loss_of=loss_of)


def teacher_tied_to_its_student():
    def loss_of(ids):
        with torch.no_grad():
            target = teacher(ids)
        return model(ids) * target

    model, teacher = Net(), Net()
    if not CURED:
        teacher.head.weight = model.head.weight
    model, teacher = fsdp2(model), fsdp2(teacher)
    train(model, loss_of=loss_of)


# Loading


def with_phases(model, values, persistent=True):
    block = model.block
    block.register_buffer("phases", values, persistent=persistent)
    block.habit = lambda hidden: hidden + block.phases
    return model


def seed_each_rank():
    torch.manual_seed(0 if CURED else 1 + RANK)


def buffers_drawn_apart(persistent=True):
    seed_each_rank()
    train(fsdp2(with_phases(Net(), torch.randn(8), persistent)))


def unsaved_buffers_drawn_apart():
    buffers_drawn_apart(persistent=False)


def frozen_replicas_drawn_apart():
    model = Net()
    seed_each_rank()
    model.table = nn.Embedding(16, 8).requires_grad_(False)
    train(fsdp1(model, sharding_strategy=ShardingStrategy.NO_SHARD))


def hooked_replicas_drawn_apart():
    seed_each_rank()
    model = fsdp1(Net(), sharding_strategy=ShardingStrategy.NO_SHARD)
    model.register_comm_hook(DefaultState(dist.group.WORLD), allreduce_hook)
    train(model)


def buffer_loaded_on_rank_0():
    accelerator = accelerator_for(2, cpu_ram_efficient_loading=True)
    phases = torch.arange(8.0) if RANK == 0 else torch.full((8,), 0.0 if CURED else 1.0)
    train(*prepared(accelerator, with_phases(Net(), phases, persistent=False)))


def emptied_before_the_plugin():
    model = with_phases(Net(), torch.arange(8.0), persistent=False)
    if CURED:
        accelerator_for(2, cpu_ram_efficient_loading=True)
    if RANK:
        model.to_empty(device="cpu")
    train(*prepared(accelerator_for(2, cpu_ram_efficient_loading=True), model))


def rows_written_in_inference_mode():
    model = fsdp2(Net())
    with torch.no_grad() if CURED else torch.inference_mode():
        model.table.weight.data[12:] = 0
    train(model)


def rows_written_through_a_view():
    model = fsdp2(Net())
    with torch.no_grad():
        (model.table.weight[12:] if CURED else model.table.weight.tensor_split(4)[3]).zero_()
    train(model)


# Training


class Late(Net):
    """Its gain is unused in the first step."""

    def __init__(self):
        super().__init__()
        self.gain = nn.Linear(1, 8)

    def forward(self, ids):
        is_late = not torch.equal(ids, batch(0))
        return super().forward(ids) + (self.gain(ids[:, None].float()).square().mean() if is_late else 0)


def flat_step_count_after_a_resume():
    model = Late()
    accelerator = accelerator_for(1, use_orig_params=CURED)
    train(*accelerator.prepare(model, torch.optim.Adam(model.parameters(), lr=0.01)), steps=3)


def ignored_weights_drawn_apart():
    seed_each_rank()
    model = Net()
    train(fsdp1(model, ignored_modules=None if CURED else [model.head]))


def clipping_beside_an_ignored_head():
    model = Net()
    model = fsdp1(model, ignored_modules=None if CURED else [model.head])
    optimizer = sgd(model)
    for step in range(2):
        model(batch(step)).backward()
        model.clip_grad_norm_(0.1)
        optimizer.step()
        optimizer.zero_grad()


class Exact(tf.PreTrainedModel):
    config_class, _no_split_modules, _keep_in_fp32_modules_strict = tf.PretrainedConfig, ["Block"], ["angles"]

    def __init__(self):
        super().__init__(tf.PretrainedConfig())
        self.block, self.angles = Block(), nn.Parameter(900 + 64 * torch.rand(16, 8))

    def forward(self, ids):
        return self.block(self.angles[ids].float() % 1).float().square().mean()


def declared_fp32_weights():
    train(*prepared(accelerator_for(2 if CURED else 1, "bf16"), Exact()))


def average_that_16_bits_hold_still():
    def follow(hidden):
        block.level.lerp_(hidden.detach().abs().mean().to(block.level.dtype), 1e-3)
        return hidden * block.level

    accelerator, model = accelerator_for(2 if CURED else 1, "bf16"), Net()
    block, model.block.habit = model.block, follow
    block.register_buffer("level", torch.full((1,), 2.0))
    train(*prepared(accelerator, model), steps=3)


def cache_that_the_model_overwrites():
    def recur(hidden):
        before, cache[0] = cache[0], hidden.detach()
        return hidden + before

    model, cache = Net(), [torch.ones(6, 8).cuda()]
    model.block.habit = recur
    train(*prepared(accelerator_for(1, activation_checkpointing=not CURED), model))


# Optimizers


class Normalized(torch.optim.Optimizer):
    needs_whole_parameters = CURED

    def __init__(self, parameters):
        super().__init__(parameters, {})

    @torch.no_grad()
    def step(self, closure=None):
        for parameter in self.param_groups[0]["params"]:
            if parameter.grad is not None:
                parameter.sub_(parameter.grad / parameter.grad.norm(), alpha=0.1)


def norm_with_all_parameters_on_one_rank():
    model = Net()
    model = FSDP(model.cuda(), use_orig_params=True)
    train(model, Normalized([model.table.weight, model.head.weight]))


def norm_inside_the_backward_pass():
    model = fsdp1(Net())
    if CURED:
        train(model, Normalized(model.parameters()))
        return
    _apply_optimizer_in_backward(Normalized, model.parameters(), {})
    for number in range(2):
        model(batch(number)).backward()


# Weights


def editing(edit, model=None):
    """A model whose block calls `edit` on its weight in each pass."""

    def habit(hidden):
        edit(linear.weight)
        return hidden

    model = model or Net()
    linear, model.block.habit = model.block.linear, habit
    return model


def first_edit_in_the_fourth_pass():
    def edit(weight):
        if factor := factors.pop(0) or float(CURED):
            weight.data.mul_(factor)

    factors = [None, None, None, 0.5, 0.5]
    train(fsdp2(editing(edit)), steps=5)


def edit_by_a_kernel_of_its_own():
    def halve(weight):
        memory = (ctypes.c_float * weight.numel()).from_address(weight.data_ptr())
        (weight.data if CURED else torch.frombuffer(memory, dtype=torch.float32)).mul_(0.5)

    train(fsdp2(editing(halve)))


def rows_renormalized_on_each_rank():
    model = Net()
    model.table.max_norm = None if CURED else 1.0
    train(fsdp2(model))


def data_assigned_in_forward():
    def halve(weight):
        if CURED:
            weight.data.copy_(weight.data / 2)
        else:
            weight.data = weight.data / 2

    train(fsdp1(editing(halve)))


def edit_of_a_weight_with_an_attribute(is_on_module=False):
    class Outside:
        pass

    def halve(weight):
        (Outside if CURED else model.block if is_on_module else weight).before = weight.data.clone()
        weight.data.mul_(0.5)

    train(fsdp2(model := editing(halve)))


def edit_of_a_weight_whose_module_keeps_a_copy():
    edit_of_a_weight_with_an_attribute(is_on_module=True)


def two_edits_in_bf16():
    model = editing(lambda weight: weight.data.mul_(0.5).mul_(0.5))
    train(fsdp2(model) if CURED else in_bf16(model))


def slow_average_in_bf16():
    model = editing(lambda weight: weight.data.mul_(0.999))
    model.block.requires_grad_(False)
    train(fsdp2(model) if CURED else in_bf16(model))


def after_a_lone_pass(edit, has_gradients, steps=1):
    model = fsdp2(Net())
    listed, optimizer = list(model.parameters()), sgd(model)
    train(model, optimizer, steps)
    with torch.set_grad_enabled(has_gradients):
        model(batch())
    if CURED:
        model.reshard()
    with torch.no_grad():
        edit(model, listed)
    train(model, optimizer)


def foreach_edit_after_an_evaluation():
    after_a_lone_pass(lambda model, listed: torch._foreach_mul_(listed, 0.5), has_gradients=False)


def data_edit_after_a_pass_with_gradients():
    after_a_lone_pass(lambda model, listed: listed[0].data.mul_(0.5), has_gradients=True)


def copy_frozen_after_an_evaluation():
    after_a_lone_pass(lambda model, listed: model.table.requires_grad_(False), has_gradients=False)


def copy_edited_before_a_reshard():
    def edit(model, listed):
        model.table.weight.mul_(0.5)
        model.reshard()

    after_a_lone_pass(edit, has_gradients=False)


def copy_edited_after_a_pass_with_gradients():
    after_a_lone_pass(lambda model, listed: model.table.weight.mul_(0.5), has_gradients=True, steps=3)


# Checkpoints


def unwrapped_state_with_a_frozen_root():
    accelerator, model = accelerator_for(1), Net().requires_grad_(False)
    model.block.requires_grad_(True)
    model = train(*prepared(accelerator, model))
    state = accelerator.get_state_dict(model) if CURED else accelerator.unwrap_model(model).state_dict()
    accelerator.save(state, "model.pt")


def rank_0_writes(write):
    model = train(fsdp2(Net()))
    state = whole(model) if CURED else model.state_dict()
    if RANK == 0:
        write(state)
    dist.barrier()


def lone_save_of_a_small_part():
    rank_0_writes(lambda state: torch.save({"head.weight": state["head.weight"]}, "model.pt"))


def lone_save_in_a_thread():
    def write(state):
        (thread := threading.Thread(target=torch.save, args=(state, "model.pt"))).start()
        thread.join()

    rank_0_writes(write)


def lone_save_through_a_buffer():
    def write(state):
        torch.save(state, buffer := io.BytesIO())
        Path("model.pt").write_bytes(buffer.getvalue())

    rank_0_writes(write)


def lone_save_with_pickle():
    def write(state):
        with open("model.pkl", "wb") as file:
            pickle.dump(state, file)

    rank_0_writes(write)


def lone_save_after_the_group_has_gone():
    model = train(fsdp2(Net()))
    state = whole(model) if CURED else model.state_dict()
    dist.destroy_process_group()
    if RANK == 0:
        torch.save(state, "model.pt")


def lone_save_of_an_earlier_copy():
    model = train(fsdp1(Net()), steps=1)
    state = whole(model) if CURED else dict(model.named_parameters())
    best = {name: value.detach().clone() for name, value in state.items()}
    train(model, steps=1)
    if RANK == 0:
        torch.save(best, "model.pt")


def lone_save_beside_each_ranks_optimizer():
    model = fsdp2(Net())
    train(model, optimizer := torch.optim.Adam(model.parameters()))
    state = whole(model) if CURED else model.state_dict()
    torch.save(optimizer.state_dict(), f"optimizer-{RANK}.pt")
    if RANK == 0:
        torch.save(state, "model.pt")


if __name__ == "__main__":
    dist.init_process_group("nccl")
    torch.cuda.set_device(RANK)
    torch.manual_seed(0)
    globals()[sys.argv[1]]()
