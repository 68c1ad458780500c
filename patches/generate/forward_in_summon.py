"""A forward pass inside `summon_full_params` reshards each FSDP1 unit that it runs.

On leaving the block, torch takes that shard for the whole tensor and writes a slice of it over the rank's weights. This
patch runs such a pass on the summoned weights and leaves them in place. Delete it when torch does, or refuses the pass.
"""

from typing import Any

from fsdp_compat.problems import announce, note
from fsdp_compat.record import Harm, Original, Patch, Range, Wrap
from fsdp_compat.toolkit.owners import is_lent
from fsdp_compat.toolkit.units import is_fsdp1, units

WRITES_BACK = "_fsdp_compat_writes_back"


def unshard_params(original: Original, module: Any, state: Any, writeback: bool, *args: Any, **kwargs: Any) -> Any:
    if state.training_state.name != "SUMMON_FULL_PARAMS":  # torch ignores a summon inside another
        vars(state)[WRITES_BACK] = writeback
    return original(module, state, writeback, *args, **kwargs)


def forward(original: Original, unit: Any, /, *args: Any, **kwargs: Any) -> Any:
    if unit.training_state is not type(unit.training_state).SUMMON_FULL_PARAMS or is_lent(unit):
        return original(unit, *args, **kwargs)
    if _trains_safely(unit):
        return original(unit, *args, **kwargs)

    from fsdp_compat.toolkit.lending.loan import Loan

    would_overwrite = vars(unit).get(WRITES_BACK, True) and unit.sharding_strategy.name != "NO_SHARD"
    (announce if would_overwrite else note)(PATCH.id, "a forward pass inside summon_full_params overwrites no weight")
    mixed_precision = unit._is_root or not _fed_full_precision(unit, [*args, *kwargs.values()])
    with Loan(units(unit), apart=False, mixed_precision=mixed_precision).open():
        return original(unit, *args, **kwargs)


def _trains_safely(unit: Any) -> bool:
    """Is a backward pass possible, and torch's own forward harmless here? A loan would refuse that backward pass."""
    import torch

    def is_harmless(found: Any) -> bool:
        handle = found._handle
        # Under mixed precision torch would keep the summoned copy, and a later save would read it.
        at_risk = vars(found).get(WRITES_BACK, True) or handle._uses_param_mixed_precision
        return handle._use_orig_params and not (handle.uses_sharded_strategy and at_risk)

    return torch.is_grad_enabled() and all(
        is_harmless(found) for found in units(unit) if is_fsdp1(found) and found._handle
    )


def _fed_full_precision(unit: Any, inputs: list[Any]) -> bool:
    """Summoned weights are in full precision, and so is what a parent computes when called around its wrapper."""
    import torch

    first = next((value for value in inputs if torch.is_tensor(value) and value.is_floating_point()), None)
    return first is None or first.dtype != unit.mixed_precision.param_dtype


PATCH = Patch(
    id="forward-in-summon",
    fixes="a forward pass inside summon_full_params does not overwrite the weights",
    symptom="The loss jumps, or the model writes nonsense, after it was run inside summon_full_params",
    signatures=(r"Expects tensor to be unsharded with size",),
    harm=Harm.SILENTLY_WRONG,
    affects={"torch": Range()},
    targets=(
        Wrap("torch.distributed.fsdp.fully_sharded_data_parallel", "FullyShardedDataParallel.forward", forward),
        Wrap("torch.distributed.fsdp._unshard_param_utils", "_unshard_fsdp_state_params", unshard_params),
    ),
    upstream="https://github.com/huggingface/transformers/issues/34530",
)
