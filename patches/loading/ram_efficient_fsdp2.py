"""accelerate's RAM-efficient loading under FSDP2."""

import os
import sys
from typing import Any

from fsdp_compat.engine.library_types import Accelerator, Module, Tensor
from fsdp_compat.engine.messages import announce, note
from fsdp_compat.engine.overriding import overriding
from fsdp_compat.engine.record import Harm, Kind, Original, Patch, Range, Wrap
from fsdp_compat.features.wrapping.policies import offloads
from fsdp_compat.fsdp.process_groups import Peers
from fsdp_compat.fsdp.units import Holder, is_fsdp2, is_sharded, uncompiled
from fsdp_compat.fsdp.weights.module_tree import ModuleTree, restore_tie
from fsdp_compat.ranks.agreement import from_every_rank, from_first_rank
from fsdp_compat.ranks.votes import largest


def zero_the_junk(original: Original, module: Module, /, *args: Any, **kwargs: Any) -> Any:
    """No value tells uninitialized memory from a rank's own values, so the ranks that load nothing get zeros."""
    result = original(module, *args, **kwargs)
    is_efficient = os.environ.get("FSDP_CPU_RAM_EFFICIENT_LOADING", "").lower() in ("true", "yes", "1")
    if is_efficient and os.environ.get("RANK") != "0":
        for inner in module.modules() if kwargs.get("recurse", True) else [module]:
            for name in inner._non_persistent_buffers_set:
                if inner._buffers.get(name) is not None:
                    inner._buffers[name].detach().zero_()
    return result


def from_rank_0(accelerator: Accelerator, tensor: Tensor, like: Any) -> Any:
    import torch

    value = torch.empty(like.shape, dtype=like.dtype, device=accelerator.device)
    if accelerator.is_main_process:
        value.copy_(tensor.detach())
    if value.numel():
        torch.distributed.broadcast(value.view(-1).view(torch.uint8), src=0)  # bytes: NCCL lacks some dtypes
    return value


class ShardedPart:
    """Shows the model as accelerate expects it: with a state dict of sharded tensors only."""

    def __init__(self, model: Module, sharded: dict[str, Any], plain: dict[str, Any]) -> None:
        self._model, self._sharded, self._plain = model, sharded, plain

    def __getattr__(self, name: str) -> Any:
        return getattr(self._model, name)

    def state_dict(self) -> dict[str, Any]:
        return self._sharded

    def load_state_dict(self, loaded: dict[str, Any], **options: Any) -> Any:
        if offloads():
            loaded = {name: shard.to("cpu") for name, shard in loaded.items()}
        return self._model.load_state_dict(loaded | self._plain, **options)


def load_full_state_dict(
    original: Original, accelerator: Accelerator, model: Module, full_sd: Any, *args: Any, **kwargs: Any
) -> Any:
    state = model.state_dict()
    sharded = {name: value for name, value in state.items() if hasattr(value, "device_mesh")}
    if len(sharded) == len(state) and not offloads():
        return original(accelerator, model, full_sd, *args, **kwargs)
    note(BUFFERS.id, "buffers and unsharded parameters are broadcast from rank 0")
    plain = {
        name: from_rank_0(accelerator, full_sd.get(name), value) if hasattr(value, "shape") else value
        for name, value in state.items()
        if name not in sharded
    }
    full_sd = {name: full_sd[name] for name in sharded} if accelerator.is_main_process else {}
    original(accelerator, ShardedPart(model, sharded, plain), full_sd, *args, **kwargs)
    return model


def is_blank(buffer: Tensor) -> bool:
    return buffer.is_meta or not buffer.any() or bool(buffer.isnan().any())


def blank_somewhere(accelerator: Accelerator, slots: list[Holder]) -> list[Holder]:
    """This is a collective. It leaves out a cache that has grown on some ranks."""
    facts: list[int] = []
    for module, name in slots:
        if module is None or (buffer := module._buffers.get(name)) is None or buffer.is_sparse:
            facts += [False, -1, 1]
        else:
            facts += [not accelerator.is_main_process and is_blank(buffer), buffer.numel(), -buffer.numel()]
    most = largest(Peers((None,), accelerator.device), facts)
    return [slot for at, slot in enumerate(slots) if most[3 * at] and most[3 * at + 1] == -most[3 * at + 2]]


def send_buffers(original: Original, accelerator: Accelerator, model: Module, *args: Any, **kwargs: Any) -> Any:
    if accelerator.state.fsdp_plugin.cpu_ram_efficient_loading and not is_fsdp2(uncompiled(model)):
        modules = dict(model.named_modules())
        names = [(path, name) for path, module in modules.items() for name in module._non_persistent_buffers_set]
        names = from_first_rank(names)  # a rank may have buffers of its own
        slots: list[Any] = [(modules.get(path), name) for path, name in names]
        differs = False
        if slots:
            slots = blank_somewhere(accelerator, slots)
        for module, name in slots:
            buffer = module._buffers[name]
            sent = from_rank_0(accelerator, buffer, buffer)
            if is_blank(buffer):
                module._buffers[name] = sent
                differs = differs or buffer.is_meta or not buffer.equal(sent.to(buffer.device))
        if any(from_every_rank(differs)):
            announce(BUFFERS.id, "RAM-efficient loading gives rank 0's unsaved buffers to the ranks that hold zeros")
    return original(accelerator, model, *args, **kwargs)


BUFFERS = Patch(
    id="ram-efficient-buffers",
    fixes="RAM-efficient loading under FSDP2 gives rank 0's buffers to the ranks that have none",
    symptom=(
        "AttributeError: 'Tensor' object has no attribute 'device_mesh'\n"
        "With RAM-efficient loading, the loss is wrong on every rank but the first"
    ),
    cause="""
        RAM-efficient loading under FSDP2 sends only sharded parameters from rank 0. Before accelerate 1.16 it crashes
        on any other entry of the state dict: a buffer, or a scalar or ignored parameter. A non-persistent buffer is
        never sent, so the other ranks keep whatever their empty model held. Older releases also leave the shards on
        the device under CPU offload. Delete this patch when accelerate broadcasts both kinds of buffer.
    """,
    kind=Kind.REPAIR,
    harm=Harm.SILENTLY_WRONG,
    affects={"accelerate": Range("1.6"), "torch": Range("2.6")},
    collective="while the model is prepared: one broadcast a buffer, and three small exchanges",
    upstream="https://github.com/huggingface/accelerate/issues/3898",
    targets=(
        Wrap("accelerate.utils.fsdp_utils", "fsdp2_prepare_model", send_buffers),
        Wrap("torch.nn.modules.module", "Module.to_empty", zero_the_junk),
        Wrap(
            "transformers.modeling_utils",
            "PreTrainedModel._move_missing_keys_from_meta_to_device",
            zero_the_junk,
            when={"transformers": Range("5.0.0", "5.6.0")},  # later ones make zeros themselves
            optional=True,
        ),
        Wrap(
            "accelerate.utils.fsdp_utils",
            "fsdp2_load_full_state_dict",
            load_full_state_dict,
            when={"accelerate": Range("1.6", "1.16")},
        ),
    ),
)


WAS_META = "_fsdp_compat_was_meta"


def keep_ties(original: Original, accelerator: Accelerator, model: Module, *args: Any, **kwargs: Any) -> Any:
    if not accelerator.state.fsdp_plugin.cpu_ram_efficient_loading:
        return original(accelerator, model, *args, **kwargs)
    for parameter in model.parameters():
        if vars(parameter).pop(WAS_META, False):  # a cast would allocate it
            move(parameter, parameter.new_empty(parameter.shape, device="meta"))
    if ties := ModuleTree(model).ties():
        say = note if hasattr(model, "tie_weights") else announce
        say(TIES.id, "the weights that were tied are tied again after RAM-efficient loading")

    def tie_weights() -> None:
        for tie in ties:
            restore_tie(tie)

    with overriding(model, {"tie_weights": tie_weights}):
        return original(accelerator, model, *args, **kwargs)


def prepare_all(original: Original, accelerator: Accelerator, *objects: Any) -> Any:
    import torch

    if not accelerator.state.fsdp_plugin.cpu_ram_efficient_loading:
        return original(accelerator, *objects)
    for model in [each for each in objects if isinstance(each, torch.nn.Module) and not is_sharded(each)]:
        before = set(model.parameters())
        tree = ModuleTree(model)
        ties = tree.ties(by_memory=hasattr(model, "tie_weights"))
        for names in from_every_rank([list(map(tree.name, tie)) for tie in ties])[0]:
            restore_tie([holder for holder in map(tree.holder, names) if holder])
        dropped = before - set(model.parameters())
        for group in (group for each in objects for group in getattr(each, "param_groups", ())):
            group["params"][:] = [parameter for parameter in group["params"] if parameter not in dropped]
        if any(hasattr(each, "param_groups") for each in objects):
            give_addresses(model)
    return original(accelerator, *objects)


def give_addresses(model: Module) -> None:
    """Older accelerate matches the optimizer's parameters by address, so all those on the meta device look tied."""
    import torch

    if not hasattr(sys.modules["accelerate.accelerator"], "_get_parameter_id"):
        for parameter in model.parameters():
            if parameter.is_meta and type(parameter) is torch.nn.Parameter:
                move(parameter, torch.zeros((), dtype=parameter.dtype, device="cpu").expand(parameter.shape))
                vars(parameter)[WAS_META] = True


def move(parameter: Tensor, data: Any) -> None:
    """Move it across devices, and keep the object that the optimizer holds."""
    import torch

    moved = torch.nn.Parameter(data, parameter.requires_grad)
    vars(moved).update(vars(parameter))
    torch.utils.swap_tensors(parameter, moved)


TIES = Patch(
    id="ram-efficient-ties",
    fixes="RAM-efficient loading under FSDP2 keeps exactly the ties that the model had",
    symptom=(
        "KeyError: \"attribute 'weight' already exists\"\n"
        "With RAM-efficient loading, the tied weights of a plain nn.Module drift apart"
    ),
    signatures=("FSDP2 mapping failed",),
    cause="""
        RAM-efficient loading under FSDP2 replaces every parameter twice, and calls `tie_weights` to mend the ties.
        That method ties what the config says, not what was tied: it fails on peft's copies of a tied head, and a
        plain nn.Module has none, so its ties are lost. A model built with `init_empty_weights` has lost them already,
        and gets rank 0's. Delete this patch when accelerate restores the ties that it found.
    """,
    kind=Kind.REPAIR,
    harm=Harm.SILENTLY_WRONG,
    affects={"accelerate": Range("1.7"), "torch": Range("2.6")},
    upstream="https://github.com/huggingface/accelerate/issues/3870",
    collective="while the model is prepared: one small all-gather",
    targets=(
        Wrap("accelerate.utils.fsdp_utils", "fsdp2_prepare_model", keep_ties),
        Wrap("accelerate.accelerator", "Accelerator._prepare_fsdp2", prepare_all, optional=True),
    ),
)
