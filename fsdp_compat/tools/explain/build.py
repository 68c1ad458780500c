"""Puts a job's report together."""

import re

from fsdp_compat.fsdp.unit_sizes import Unit
from fsdp_compat.fsdp.units import class_name, is_checkpoint_wrapper
from fsdp_compat.tools.explain import memory
from fsdp_compat.tools.explain.findings import findings
from fsdp_compat.tools.explain.job import ExplainedJob
from fsdp_compat.tools.explain.result import Report, UnitRow
from fsdp_compat.tools.explain.units import UnitTree

_INDEX = re.compile(r"(?<![^.])\d+(?![^.])")


def report_on(job: ExplainedJob) -> Report:
    tree = UnitTree(job.model)
    state = memory.optimizer_state(tree, job.optimizer) if job.optimizer else None
    return Report(
        model=class_name(job.model),
        fsdp=tree.units[0].fsdp if tree.units else None,
        rank=job.rank,
        ranks=job.ranks,
        parameters=sum(weight.numel for weight in tree.weights),
        trainable=sum(weight.numel for weight in tree.weights if weight.trainable),
        settings=_settings(job, tree),
        units=_folded(tree.units),
        parameters_outside_units=tree.outside.parameters,
        weights=memory.weights(tree),
        buffers=memory.buffers(job.model),
        gradients=memory.gradients(tree),
        optimizer_state=state,
        optimizer_state_expected=bool(state and not job.optimizer.state),
        most_gathered_bytes=memory.most_gathered(tree),
        findings=findings(job, tree),
    )


def _settings(job: ExplainedJob, tree: UnitTree) -> dict[str, str]:
    """Read them from the units themselves, so that a setting which was asked for and ignored does not show."""
    values: dict[str, dict[str, None]] = {}
    for unit in tree.units:
        for name, value in {"shards": str(unit.shards), **unit.settings}.items():
            values.setdefault(name, {})[value] = None
    settings = {name: "/".join(found) for name, found in values.items()}
    recomputes = any(
        is_checkpoint_wrapper(module) or vars(module).get("gradient_checkpointing") for module in tree.paths
    )
    settings["activation_checkpointing"] = str(recomputes)
    if job.trainer or job.plugin:
        settings["accumulation_steps"] = str(job.accumulation_steps)
    if saved_as := getattr(getattr(job.plugin, "state_dict_type", None), "name", None):
        settings["state_dict"] = saved_as
    return settings


def _folded(units: list[Unit]) -> list[UnitRow]:
    alike: dict[tuple[str, str, int, int], list[str]] = {}
    for unit in sorted(units, key=lambda unit: unit.path != ""):
        key = _INDEX.sub("*", unit.path), unit.kind, unit.parameters, unit.gathered_bytes
        alike.setdefault(key, []).append(unit.path)
    return [
        UnitRow(pattern if len(paths) > 1 else paths[0], kind, len(paths), parameters, gathered)
        for (pattern, kind, parameters, gathered), paths in alike.items()
    ]
