"""The mistakes that `explain` looks for, each with its fix."""

from collections.abc import Iterator

from fsdp_compat.engine import settings, this_process
from fsdp_compat.features.optimizers import old_parameters
from fsdp_compat.fsdp.quantized import is_packed
from fsdp_compat.fsdp.weights.index import Weight
from fsdp_compat.tools.explain.broken_ties import broken_ties, vocabulary_weights
from fsdp_compat.tools.explain.job import ACCUMULATION_PATCH, ExplainedJob
from fsdp_compat.tools.explain.result import Finding, size
from fsdp_compat.tools.explain.units import UnitTree, whole_bytes

PACKED_PATCH = "packed-weights"


def findings(job: ExplainedJob, tree: UnitTree) -> list[Finding]:
    checks = (
        _not_sharded,
        _one_rank,
        _large_unit,
        _packed_base,
        _broken_tie,
        _on_meta,
        _stale_optimizer,
        _whole_gradients,
    )
    return [finding for check in checks for finding in check(job, tree)]


def _not_sharded(job: ExplainedJob, tree: UnitTree) -> Iterator[Finding]:
    if tree.units:
        return
    if job.trainer and not job.trainer.is_fsdp_enabled:
        problem = "The model is not sharded, and this Trainer will not shard it."
        fix = 'Pass fsdp="full_shard auto_wrap" to TrainingArguments, and start the job with torchrun.'
    else:
        problem = "The model is not sharded yet. Trainer wraps it in train(), and accelerate in prepare()."
        fix = "Call explain after that, or set FSDP_COMPAT_EXPLAIN=1 to get the report as training starts."
    yield Finding("not-sharded", problem, fix)


def _one_rank(job: ExplainedJob, tree: UnitTree) -> Iterator[Finding]:
    if job.ranks == 1:
        fix = "Start one process for each GPU, with torchrun --nproc-per-node N or accelerate launch."
        yield Finding("one-rank", "There is only one rank, so FSDP can save no memory.", fix)


def _large_unit(job: ExplainedJob, tree: UnitTree) -> Iterator[Finding]:
    if all(unit.shards == 1 for unit in tree.units):
        return
    # An embedding cannot be split, and may well be most of a small model.
    tables = {*vocabulary_weights(tree), *filter(_is_packed, tree.outside.weights)}
    units = [*tree.units, tree.outside]
    rest = {unit: sum(weight.numel for weight in unit.weights if weight not in tables) for unit in units}
    unit = max(units, key=rest.__getitem__)
    share = unit.parameters / sum(each.parameters for each in units)
    if share <= 0.5 or rest[unit] * 2 <= sum(rest.values()):
        return
    if unit is tree.outside:
        problem = f"{share:.0%} of the model is in no unit, so every rank holds it whole."
    else:
        where = f"One unit, {unit.path or 'the root'}, holds {share:.0%} of the model."
        problem = f"{where} It is gathered at once, so sharding saves little."
    if job.plugin:
        fix = (
            'Turn auto wrap on, and name the block class in fsdp_config ("transformer_layer_cls_to_wrap"). '
            'Or use SIZE_BASED_WRAP, with "min_num_params" below the size of one block.'
        )
    elif tree.units[0].fsdp == 1:
        fix = "Make each block a unit: FSDP(model, auto_wrap_policy=ModuleWrapPolicy({YourBlock}))."
    else:
        fix = "Call fully_shard on each block, and then on the whole model."
    yield Finding("large-unit", problem, fix)


def _is_packed(weight: Weight) -> bool:
    return any(is_packed(*holder) for holder in weight.holders)


def _packed_base(job: ExplainedJob, tree: UnitTree) -> Iterator[Finding]:
    fix = f"Leave the patch {PACKED_PATCH} on, or set bnb_4bit_quant_storage to the dtype that the model computes in."
    if tree.units and (whole := list(filter(_is_packed, tree.outside.weights))):
        stored, held = whole[0].dtype, size(sum(whole_bytes(weight) for weight in whole))
        problem = f"The quantized base is stored as {stored} and left out of the units, so every rank holds all {held}."
        yield Finding("unsharded-base", problem, fix)
    packed = {weight: dtype for unit in tree.units for weight, dtype in unit.weights.items() if _is_packed(weight)}
    # FSDP2 settles its dtypes in the first forward pass, and the patch corrects them then.
    is_mended = this_process.registry.is_on(PACKED_PATCH)
    if not is_mended and (cast := [weight for weight in packed if packed[weight] != weight.dtype]):
        problem = (
            f"Mixed precision casts quantized weights from {cast[0].dtype} to {packed[cast[0]]}, which "
            f"corrupts them: {tree.name(cast[0].holders[0])}{_more(len(cast))}."
        )
        yield Finding("cast-base", problem, fix)


def _broken_tie(job: ExplainedJob, tree: UnitTree) -> Iterator[Finding]:
    if ties := list(broken_ties(tree)):
        first, second, wrong = ties[0]
        problem = f"A tie is broken: {tree.name(first)} and {tree.name(second)} {wrong}{_more(len(ties))}."
        fix = "Tie them after loading and before wrapping (model.tie_weights()), and keep both modules in one unit."
        yield Finding("broken-tie", problem, fix)


def _on_meta(job: ExplainedJob, tree: UnitTree) -> Iterator[Finding]:
    holders = [weight.holders[0] for weight in tree.weights if weight.tensor.is_meta]
    for module in tree.paths:
        holders += [(module, name) for name, buffer in module._buffers.items() if buffer is not None and buffer.is_meta]
    if holders:
        problem = f"Tensors are still on the meta device, with no values: {tree.name(holders[0])}{_more(len(holders))}."
        fix = (
            "Under FSDP2, call model.to_empty(device=...) after sharding, then load or initialise them. "
            "Under FSDP1, wrap with param_init_fn and sync_module_states=True."
        )
        yield Finding("on-meta", problem, fix)


def _stale_optimizer(job: ExplainedJob, tree: UnitTree) -> Iterator[Finding]:
    params = [param for group in job.optimizer.param_groups for param in group["params"]] if job.optimizer else []
    current = {id(weight.tensor) for weight in tree.weights}
    if this_process.registry.is_on("early-optimizer"):  # it follows at its first step
        current.update(id(param) for param in params if old_parameters.place_of(param) in tree.by_holder)
    if stale := sum(id(param) not in current for param in params):
        problem = f"{stale} of the optimizer's {len(params)} parameters are not the model's, so they do not train it."
        fix = "Create the optimizer after the model is sharded and loaded, or pass both to one accelerator.prepare."
        if any(unit.settings.get("use_orig_params") == "False" for unit in tree.units):
            problem += " With use_orig_params=False, FSDP1 replaces the parameters by flat ones."
            fix = "Create the optimizer after the model is sharded, or set use_orig_params=True."
        yield Finding("stale-optimizer", problem, fix)


def _whole_gradients(job: ExplainedJob, tree: UnitTree) -> Iterator[Finding]:
    units = [unit for unit in tree.units if unit.shards > 1 and unit.gradient_bytes]
    if not units:
        return
    patch_helps = units[0].fsdp == 2 or units[0].settings["cpu_offload"] == "False"
    foreseen = job.will_skip_reduction(units[0].fsdp) and not (patch_helps and job.shards_accumulation)
    if not foreseen and not any(unit.skips_reduction or unit.unreduced_bytes for unit in units):
        return
    whole = size(sum(unit.unreduced_bytes or unit.gathered_bytes for unit in units))
    if not patch_helps:
        fix = f"With CPU offload FSDP1 has no other way. Use FSDP2, with {settings.ENABLE}={ACCUMULATION_PATCH}."
    elif job.plugin and not job.shards_accumulation:
        fix = f"Set {settings.ENABLE}={ACCUMULATION_PATCH}, which costs a reduction for every batch."
    else:
        fix = "Accumulate without no_sync() or set_requires_gradient_sync(False), at a reduction for every batch."
    yield Finding("whole-gradients", f"During accumulation each rank holds whole gradients, {whole} of them.", fix)


def _more(count: int) -> str:
    return f" (and {count - 1} more)" if count > 1 else ""
