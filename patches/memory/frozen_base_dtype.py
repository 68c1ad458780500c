"""Under FSDP2 with mixed precision, accelerate 1.6 to 1.12 casts the whole model to fp32.

Only the weights that train need fp32. A frozen bf16 base doubles in memory and in every checkpoint. Delete this patch
when those releases are no longer supported.
"""

from typing import Any

from fsdp_compat.engine.messages import announce
from fsdp_compat.engine.overriding import overriding
from fsdp_compat.engine.record import Harm, Kind, Original, Patch, Range, Wrap


def prepare_model(original: Original, accelerator: Any, model: Any) -> Any:
    import torch

    # Another model's frozen weights may be unfrozen later, and must then be fp32 like the rest of their unit.
    stays_frozen = hasattr(model, "peft_config") or not any(param.requires_grad for param in model.parameters())
    narrow = any(param.element_size() < 4 and not param.requires_grad for param in model.parameters())
    if accelerator.mixed_precision == "no" or not (stays_frozen and narrow):
        return original(accelerator, model)
    move = model.to

    def to(*args: Any, **kwargs: Any) -> Any:
        if args != (torch.float32,) or kwargs:
            return move(*args, **kwargs)
        announce(PATCH.id, "frozen weights keep their dtype, and only those that train are cast to fp32")
        return model._apply(lambda tensor: tensor.float() if tensor.requires_grad else tensor)

    with overriding(model, {"to": to}):
        return original(accelerator, model)


PATCH = Patch(
    id="frozen-base-dtype",
    fixes="under FSDP2 with mixed precision, a frozen bf16 base stays in bf16",
    symptom="LoRA needs more memory under FSDP2 than under FSDP1, and the base model comes out in fp32",
    needs=("mixed-dtype-units",),
    kind=Kind.REPAIR,
    harm=Harm.MEMORY,
    affects={"accelerate": Range("1.6.0", "1.13.0")},
    upstream="https://github.com/huggingface/accelerate/issues/3844",
    targets=(Wrap("accelerate.utils.fsdp_utils", "fsdp2_prepare_model", prepare_model),),
)
