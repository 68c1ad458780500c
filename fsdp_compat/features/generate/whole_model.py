"""`gathered(model)`: the whole model on every rank, for fast generation."""

import contextlib
import functools
from collections.abc import Iterator
from typing import Any, TypeVar

import torch

from fsdp_compat.engine.errors import FsdpCompatError
from fsdp_compat.engine.library_types import Module
from fsdp_compat.engine.overriding import ordinary_tensors, overriding
from fsdp_compat.features.generate.left_gathered import free_copies
from fsdp_compat.features.generate.on_demand import Gathering, units_of
from fsdp_compat.features.weights.editing import checked, write_back
from fsdp_compat.fsdp.devices import free_bytes
from fsdp_compat.fsdp.owners import is_under_lost_wrapper, states_around, units_around
from fsdp_compat.fsdp.states import is_in_use
from fsdp_compat.fsdp.tensors import local_part
from fsdp_compat.fsdp.units import is_sharded
from fsdp_compat.fsdp.user_hooks import before_loading
from fsdp_compat.fsdp.weights.index import Layout, Weight, outside_autograd
from fsdp_compat.fsdp.weights.parts import as_bytes
from fsdp_compat.ranks.agreement import failing_together, from_every_rank
from fsdp_compat.ranks.rendezvous import has_peers

Model = TypeVar("Model")


@contextlib.contextmanager
def gathered(model: Model, write: bool = False) -> Iterator[Model]:
    """Gather a sharded model once, so that `generate` and forward passes inside the block cost no collective.

    Every rank must enter the block. Inside it ranks are independent, and leaving it frees the copy without waiting for
    the others. The copy is for inference: a backward pass, `state_dict` and `load_state_dict` raise FsdpCompatError,
    and so does leaving the block after an edit of the weights. If it will not fit on some rank, every rank gets
    FsdpCompatError and the model stays as it was. A model that is not sharded is left alone.

    With `write`, the weights come in the dtype in which they are stored, and the shards take rank 0's edits when all
    ranks have left the block. If it raises on any rank, it does on all and no shard changes.
    """
    _check(model)
    layout = _layout_to_edit(model) if write and is_sharded(model) else None
    edited: dict[Weight, Any] = {}
    with contextlib.ExitStack() as stack:
        _gather(model, stack, layout is not None)
        with failing_together("an edit of the weights failed", layout.group) if layout else contextlib.nullcontext():
            yield model
            edited = (
                checked({w: getattr(*w.holders[0]).detach() for w in layout.weights if not w.is_buffer})
                if layout
                else {}
            )
    if layout:
        _take_from_rank_0(layout, edited)


def _layout_to_edit(model: Module) -> Layout:
    if any(map(is_in_use, states_around(model))):
        raise FsdpCompatError("gathered(write=True) cannot be entered inside a forward pass or another gathered().")
    layout = Layout(model)
    if layout.splits_layers or layout.is_summoned:
        raise FsdpCompatError(
            "gathered(write=True) works neither with tensor parallelism nor inside summon_full_params."
        )
    for state in states_around(model)[:1]:
        free_copies(state)
    with outside_autograd():
        layout.prepare_to_load()
    return layout


def _take_from_rank_0(layout: Layout, edited: dict[Weight, Any]) -> None:
    source = torch.distributed.get_global_rank(layout.group, 0) if layout.group else 0
    for weight, whole in edited.items():
        whole = whole.to(layout.device, weight.dtype).contiguous()
        if has_peers(layout.group) and whole.numel():
            torch.distributed.broadcast(as_bytes(whole), source, group=layout.group)
        write_back({weight: whole})


def _check(model: Module) -> None:
    if not isinstance(model, torch.nn.Module):
        raise TypeError(f"gathered() takes the model, a torch.nn.Module, not a {type(model).__name__}")
    if is_under_lost_wrapper(model):
        raise FsdpCompatError("gathered() cannot find this module's FSDP wrapper. Pass the wrapper itself.")


def _gather(model: Module, stack: contextlib.ExitStack, writes: bool) -> None:
    gathering = Gathering(units_of(model), apart=True, keeps_all=True, mixed_precision=not writes)
    if not gathering.copies:
        return
    gathering.wait_for_peers("gathered", "Enter the block on every rank, and test the rank inside it.")
    _reserve_on_every_rank(gathering)
    stack.enter_context(gathering.open(keeps_edits=False))
    gathering.gather_all()
    if not writes:
        stack.enter_context(_refusing_edits(gathering))

    for module in (units_around(model) or [model])[-1].modules():
        for handle in (
            module.register_state_dict_pre_hook(_refuse_state_dict),
            before_loading(module, _refuse_state_dict),
        ):
            stack.enter_context(handle)
            handle.hooks_dict_ref().move_to_end(handle.id, last=False)  # before FSDP's own
        if gathering.apart and hasattr(type(module), "_has_unfinished_sequences"):
            alone = functools.partial(_unsynced, module._has_unfinished_sequences)
            stack.enter_context(overriding(module, {"_has_unfinished_sequences": alone}))


def _reserve_on_every_rank(gathering: Gathering) -> None:
    """All that can run out of memory happens before the first gather, while the ranks can still agree to stop."""
    sizes = [copy.bytes_needed() for copy in gathering.copies]
    needed = sum(size.whole for size in sizes) + max(size.passing for size in sizes)
    device, problem = gathering.copies[0].device, None
    # The host grants more than it has, and kills the process when the pages are used.
    if device.type == "cpu" and needed > (free := free_bytes(device)):
        problem = f"has {free / 2**20:,.0f} MiB free"
    else:
        try:
            gathering.start()
            with ordinary_tensors():
                reserved = sum(copy.reserve() for copy in gathering.copies)
                torch.empty(needed - reserved, dtype=torch.uint8, device=device)
        except (RuntimeError, MemoryError) as error:
            problem = f"could not allocate it ({type(error).__name__}: {str(error).partition(chr(10))[0][:200]})"
    if problem:
        problem = f"rank {torch.distributed.get_rank()} {problem}"
        for copy in gathering.copies:
            copy.release()

    groups = [group for copy in gathering.copies for group in (*copy.shard_groups, *copy.replica_groups)]
    for group in {id(group): group for group in groups}.values():
        problem = next(filter(None, from_every_rank(problem, group)), None)
    if problem:
        raise FsdpCompatError(
            f"The gathered model does not fit in memory: it needs {needed / 2**20:,.0f} MiB more on each rank, and "
            f"{problem}. The model is still sharded and usable: call generate without gathered(), on every rank."
        )


def _unsynced(has_unfinished: Any, this_peer_finished: Any, synced_gpus: Any, *args: Any, **kwargs: Any) -> Any:
    return has_unfinished(this_peer_finished, False, *args, **kwargs)


def _refuse_state_dict(*_: Any, **__: Any) -> None:
    raise FsdpCompatError(
        "Inside fsdp_compat.gathered() the model holds a temporary copy of its weights, in the precision that it "
        "computes in. Save or load it outside that block."
    )


@contextlib.contextmanager
def _refusing_edits(gathering: Gathering) -> Iterator[None]:
    before = _marks(gathering)
    yield
    if _marks(gathering) != before:
        raise FsdpCompatError(
            "The weights were edited inside fsdp_compat.gathered(), on a copy that is now freed. The shards have not "
            "changed. To keep an edit, pass write=True. To try one out, undo it exactly before the block ends."
        )


def _marks(gathering: Gathering) -> list[int]:
    """Two sums of each weight, of its bits and of its values. An edit through `.data` moves no version counter."""
    sums = []
    with torch.no_grad():
        for weight in (local_part(w) for copy in gathering.copies if not copy.keeps_edits for w in copy.weights):
            if type(plain := weight.detach()) is torch.Tensor and plain.numel():
                bits = getattr(torch, f"int{8 * min(plain.element_size(), 4)}")
                sums.append(plain.contiguous().view(-1).view(bits).sum(dtype=bits).int())  # it wraps around
                if plain.is_floating_point() and plain.element_size() > 1:
                    sums.append(plain.sum().float().view(torch.int32))
    return torch.stack(sums).tolist() if sums else []
