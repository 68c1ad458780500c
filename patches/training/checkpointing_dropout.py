"""accelerate checkpoints FSDP2's layers with `preserve_rng_state=False`.

The recomputed forward pass then draws other dropout masks, and the gradients belong to no loss. On a GPU the same
happens to a layer that gets only keyword arguments, under FSDP1 too, because torch looks among the positional ones for
the devices whose random state it must keep. Delete this patch when both are fixed.
"""

import functools
from typing import Any

from fsdp_compat.engine.messages import announce
from fsdp_compat.engine.record import Harm, Kind, Original, Patch, Range, Wrap
from fsdp_compat.fsdp.tensors import is_compiling
from fsdp_compat.fsdp.units import is_fsdp1, recomputes, uncompiled

WATCHED = "_fsdp_compat_watched"  # a layer's first run has shown whether it draws random numbers


def apply_checkpointing(original: Original, accelerator: Any, model: Any) -> Any:
    by_the_user = checkpoint_wrappers(model)
    model = original(accelerator, model)
    keep_random_state(checkpoint_wrappers(model) - by_the_user)
    return model


def prepare_model(original: Original, accelerator: Any, model: Any, *args: Any, **kwargs: Any) -> Any:
    if not getattr(getattr(accelerator.state, "fsdp_plugin", None), "activation_checkpointing", False):
        return original(accelerator, model, *args, **kwargs)
    by_the_user = checkpoint_wrappers(model)
    model = original(accelerator, model, *args, **kwargs)
    if is_fsdp1(uncompiled(model)):
        keep_random_state(checkpoint_wrappers(model) - by_the_user)
    return model


def checkpoint_wrappers(model: Any) -> set[Any]:
    return set(filter(recomputes, model.modules()))


def keep_random_state(wrappers: set[Any]) -> None:
    for wrapper in wrappers:
        wrapper.checkpoint_fn = functools.partial(checkpoint_with_random_state, wrapper.checkpoint_fn)


def checkpoint_with_random_state(checkpoint: Any, layer: Any, /, *args: Any, **kwargs: Any) -> Any:
    import torch

    tensor = next((value for value in (*args, *kwargs.values()) if isinstance(value, torch.Tensor)), None)
    hidden = tensor is not None and tensor.device.type != "cpu" and not any(value is tensor for value in args)
    if hidden:
        layer, args = functools.partial(call_without_first, layer), (tensor, *args)
    run = functools.partial(checkpoint, layer, *args, preserve_rng_state=True, **kwargs)
    if tensor is None or is_compiling() or WATCHED in vars(checkpoint) or not torch.is_grad_enabled():
        return run()
    vars(checkpoint)[WATCHED] = True
    generator = torch if tensor.device.type == "cpu" else getattr(torch, tensor.device.type, None)
    if generator is None or (not hidden and checkpoint.keywords.get("preserve_rng_state", True)):
        return run()
    before = generator.get_rng_state()
    result = run()
    if not torch.equal(before, generator.get_rng_state()):
        announce(PATCH.id, "activation checkpointing recomputes each layer with the dropout masks of its first run")
    return result


def call_without_first(layer: Any, first: Any, /, *args: Any, **kwargs: Any) -> Any:
    return layer(*args, **kwargs)


PATCH = Patch(
    id="checkpointing-dropout",
    fixes="activation checkpointing recomputes a layer with the dropout masks of its first run",
    symptom="With activation_checkpointing under FSDP2, a model with dropout or lora_dropout trains worse",
    kind=Kind.REPAIR,
    harm=Harm.SILENTLY_WRONG,
    affects={"accelerate": Range()},
    targets=(
        Wrap("accelerate.utils.fsdp_utils", "fsdp2_apply_ac", apply_checkpointing, when={"accelerate": Range("1.8.0")}),
        Wrap("accelerate.accelerator", "Accelerator.prepare_model", prepare_model),
    ),
)
