"""Reads all of a checkpoint, or a run's newest ones, and says whether it loads, resumes and can be exported."""

import dataclasses
from pathlib import Path

from fsdp_compat.tools.inspection import folders
from fsdp_compat.tools.inspection.checkpoint import Checkpoint
from fsdp_compat.tools.inspection.configs import ADAPTER_CONFIG, CONFIG, given_folder
from fsdp_compat.tools.inspection.exporting import why_not_loadable
from fsdp_compat.tools.inspection.faults import Fault, Flaw, Refusal, Role
from fsdp_compat.tools.inspection.formats import Contents
from fsdp_compat.tools.inspection.report import Answer, InspectionReport
from fsdp_compat.tools.inspection.resuming import check_resume, resume_faults
from fsdp_compat.tools.inspection.stored import StoredTensor
from fsdp_compat.tools.inspection.values import Reader
from fsdp_compat.tools.inspection.weights import SavedWeights


def inspect(path: Path, model: str | None = None) -> InspectionReport:
    """Raises a Refusal if there is nothing to examine."""
    own, numbered = folders.places_in(path)
    given = given_folder(model)
    reports = []
    for folder in numbered:
        reports.append(_report(Checkpoint(folder, given)))
        if reports[-1].resumes.answer:
            break
    if not reports:
        return _report(Checkpoint(path, given))
    first = _report(Checkpoint(path, given)) if own else dataclasses.replace(reports[0], faults=[])
    newest = str(numbered[len(reports) - 1]) if reports[-1].resumes.answer else None
    if newest:
        resumes = Answer(True, f"from {newest}, with `import fsdp_compat`")
    else:
        is_open = any(report.resumes.answer is None for report in reports)
        resumes = Answer(None if is_open else False, "no checkpoint here is known to")
    notes = [f"checkpoints before {Path(reports[-1].path).name} were not read"] * (len(numbered) > len(reports))
    notes += [f"Loads and Exports are for the newest checkpoint, {numbered[0].name}"] * (not own)
    return InspectionReport(
        str(path), first.loads, resumes, first.exports, first.faults, notes + first.notes, reports, newest
    )


def _report(checkpoint: Checkpoint) -> InspectionReport:
    idle = [weights for weights in checkpoint.weights if _read_weights(weights)]
    for optimizer in checkpoint.optimizers:
        Reader(optimizer.save, checkpoint.faults).others(_tensors(optimizer.contents), must_be_finite=True)
    for save, contents in checkpoint.rest.items():
        Reader(save, checkpoint.faults).others(_tensors(contents), must_be_finite=False)
    step, notes = check_resume(checkpoint)
    for weights in idle:
        if step and step > 1:  # a warm-up makes the first step's learning rate zero
            weights.add(Flaw.EMPTY_ADAPTER, f"every lora_B is still zero after {step} steps")
        else:
            notes.append("every lora_B is zero, so the adapter changes nothing")
    notes += [note for weights in checkpoint.weights for note in weights.notes]
    answers = _loads(checkpoint), _resumes(checkpoint, step), _exports(checkpoint)
    return InspectionReport(str(checkpoint.path), *answers, checkpoint.all_faults(), list(dict.fromkeys(notes)))


def _read_weights(weights: SavedWeights) -> bool:
    """Returns whether they are a LoRA adapter that still does nothing."""
    reader = Reader(weights.save, weights.faults)
    moved = [bool(tensor.any()) for key, tensor in reader.weights(weights) if ".lora_B." in key and tensor.numel()]
    reader.others(weights.unused, must_be_finite=False)
    return bool(moved) and not any(moved) and not any(fault.kind is not Flaw.UNKNOWN for fault in weights.faults)


def _tensors(contents: Contents) -> dict[str, StoredTensor]:
    return {".".join(key): value for key, value in contents.items() if isinstance(value, StoredTensor)}


def _answer(faults: list[Fault], otherwise: str) -> Answer:
    worst = min(faults, key=lambda fault: fault.kind is Flaw.UNKNOWN, default=None)
    if worst and worst.kind is Flaw.UNKNOWN:
        return Answer(None, f"{worst.file} could not be checked in full")
    return Answer(False, f"{worst.kind.value} in {worst.file}") if worst else Answer(True, otherwise)


def _loads(checkpoint: Checkpoint) -> Answer:
    if not (save := checkpoint.first(Role.ADAPTER, Role.MODEL)):
        return Answer(False, "there is no file that from_pretrained reads")
    config = ADAPTER_CONFIG if save.role is Role.ADAPTER else CONFIG
    needs = "" if (checkpoint.configs.beside / config).is_file() else f", once its {config} lies beside it"
    faults = checkpoint.faults_of(save) + [fault for fault in checkpoint.all_faults() if fault.file == config]
    return _answer(faults, f"from_pretrained reads {save.name}{needs}")


def _resumes(checkpoint: Checkpoint, step: int | None) -> Answer:
    if not checkpoint.optimizers and not checkpoint.first(Role.OPTIMIZER):
        return Answer(False, "there is no optimizer")
    answer = _answer(resume_faults(checkpoint), f"{f'at step {step}, ' if step else ''}with `import fsdp_compat`")
    if answer.answer and not checkpoint.weights:
        return Answer(False, "there are no weights")
    if answer.answer and not checkpoint.optimizers:
        return Answer(None, "the optimizer's file has a layout of its own")
    return answer


def _exports(checkpoint: Checkpoint) -> Answer:
    try:
        weights = checkpoint.source()
    except Refusal as refusal:
        is_open = all(fault.kind is Flaw.UNKNOWN for fault in checkpoint.all_faults()) and checkpoint.weights
        return Answer(None if is_open else False, str(refusal))
    reason = why_not_loadable(weights)
    return Answer(None, reason) if reason else Answer(True, f"from {weights.save.name}")
