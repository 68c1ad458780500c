"""With RAM-efficient loading, `from_pretrained` reads weights on each machine's first rank only, for FSDP to send on.

A teacher or reference model that is run without being sharded has none on the other ranks. Here such a rank reads them
itself at the model's first call. Delete this patch when those transformers releases are no longer supported.
"""

import functools
import os
from typing import Any

from fsdp_compat.engine.messages import note
from fsdp_compat.engine.record import Harm, Kind, Original, Patch, Range, Wrap
from fsdp_compat.fsdp import events
from fsdp_compat.fsdp.owners import own_modules

SWITCH, UNREAD = "FSDP_CPU_RAM_EFFICIENT_LOADING", "_fsdp_compat_unread"
# An unread weight begins with these. They last through a copy or a cast, and not through a load of the user's own.
STAMP = (-0.015625, 0.03125, -0.0234375, 0.0078125)


class Unread:
    def __init__(self, model: Any, load: Any) -> None:
        self.modules, self.load = dict(model.named_modules()), load
        self.hooks = [module.register_forward_pre_hook(read) for module in self.modules.values()]
        for module in self.modules.values():
            vars(module)[UNREAD] = self

    def end(self) -> None:
        for hook in self.hooks:
            hook.remove()
        for module in self.modules.values():
            del vars(module)[UNREAD]


def from_pretrained(original: Original, cls: type, *args: Any, **kwargs: Any) -> Any:
    import transformers.modeling_utils as library

    model = original(cls, *args, **kwargs)
    is_empty = library.is_fsdp_enabled() and not library.is_local_dist_rank_0()
    if is_empty and hasattr(model, "parameters") and not getattr(model, "is_quantized", False):
        for start in filter(lambda start: not start.is_meta, map(start_of, model.parameters())):
            start.copy_(start.new_tensor(STAMP[: len(start)]))
        Unread(
            model,
            functools.partial(vars(library.PreTrainedModel)["from_pretrained"].__get__(None, cls), *args, **kwargs),
        )
    return model


def start_of(parameter: Any) -> Any:
    return parameter.detach().flatten()[: len(STAMP)]


def read(module: Any, inputs: Any) -> None:
    import torch

    (unread := vars(module)[UNREAD]).end()
    empty = [
        (path, name, parameter)
        for path, holder in unread.modules.items()
        for name, parameter in holder.named_parameters(recurse=False)
        if not parameter.is_meta and (start := start_of(parameter)).tolist() == list(STAMP[: len(start)])
    ]
    if not empty:
        return
    note(PATCH.id, "a model that is run unsharded reads its weights on every rank")
    before, os.environ[SWITCH] = os.environ.get(SWITCH, ""), "false"
    try:
        with torch.random.fork_rng([]), torch.inference_mode(False):
            loaded = unread.load()
    finally:
        os.environ[SWITCH] = before
    for path, name, parameter in empty:
        value = getattr(loaded.get_submodule(path), name).detach()
        rows = slice(min(len(value), len(parameter))) if value.dim() else ...  # an embedding may have been resized
        parameter.data[rows] = value[rows]
    for path, holder in unread.modules.items():
        for name, buffer in holder.named_buffers(recurse=False):
            if (value := getattr(loaded.get_submodule(path), name, None)) is not None and value.shape == buffer.shape:
                buffer.data.copy_(value)


def unit_made(unit: Any) -> None:
    for module in own_modules(unit):
        if unread := vars(module).get(UNREAD):
            unread.end()


PATCH = Patch(
    id="unsharded-second-model",
    fixes="with RAM-efficient loading, a model that is run without being sharded has its weights on every rank",
    symptom="A teacher's outputs, or DPO's precomputed reference log-probabilities, are NaN or noise beyond rank 0",
    kind=Kind.REPAIR,
    harm=Harm.SILENTLY_WRONG,
    affects={"transformers": Range(fixed="5.23.0")},
    targets=(
        Wrap("transformers.modeling_utils", "PreTrainedModel.from_pretrained", from_pretrained),
        *events.unit_made(unit_made),
    ),
)
