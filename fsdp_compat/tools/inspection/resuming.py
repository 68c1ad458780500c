"""Checks that a checkpoint has all that a resume reads, and that its files tell of the same step."""

import re

from fsdp_compat.features.checkpoints.trainers import STATE_FILE
from fsdp_compat.tools.inspection.checkpoint import Checkpoint
from fsdp_compat.tools.inspection.configs import ADAPTER_CONFIG, CONFIG
from fsdp_compat.tools.inspection.faults import Fault, Flaw, Role
from fsdp_compat.tools.inspection.folders import Save, is_named_by_trainer, saves_in
from fsdp_compat.tools.inspection.formats import json_in


def check_resume(checkpoint: Checkpoint) -> tuple[int | None, list[str]]:
    """Add the faults to the checkpoint's. Returns Trainer's step, if there is one, and remarks."""
    step = _check_files(checkpoint) if checkpoint.is_folder else None
    scheduled = [
        contents.get(("last_epoch",)) for save, contents in checkpoint.rest.items() if "scheduler" in save.name
    ]
    counted = next((count for count in scheduled if isinstance(count, int)), None)
    is_whole = not any(weights.faults for weights in checkpoint.weights if weights.save == _resumed_from(checkpoint))
    shapes = {key: stored.shape for weights in checkpoint.weights for key, stored in weights.tensors.items()}
    notes = _ranks_without_random_state(checkpoint)
    for optimizer in checkpoint.optimizers:
        for fault in optimizer.faults(shapes if is_whole else {}, has_stepped=bool(step or counted)):
            checkpoint.add(optimizer.save, fault)
        if idle := optimizer.without_state():
            notes.append(f"{len(idle)} of the parameters, such as {idle[0]}, had no gradient and have no state")
    if len(checkpoint.optimizers) == 1:  # several may step at different paces
        _check_steps(checkpoint, step, counted)
    return step, notes


def resume_faults(checkpoint: Checkpoint) -> list[Fault]:
    """Those in the files that a resume reads, which a second copy of the weights is not."""
    copies = [weights.save for weights in checkpoint.weights]
    copies += [save for save in checkpoint.saves if save.role in (Role.MODEL, Role.ADAPTER, Role.STATE)]
    unread = {save.name for save in copies if save != _resumed_from(checkpoint)}
    unread |= {"training_args.bin", CONFIG, ADAPTER_CONFIG}
    return [fault for fault in checkpoint.all_faults() if fault.file not in unread and fault.kind is not Flaw.RESTARTED]


def _resumed_from(checkpoint: Checkpoint) -> Save | None:
    state = checkpoint.first(Role.STATE)
    if state and any(fault.kind in (Flaw.ONE_RANK, Flaw.EMPTY_ADAPTER) for fault in checkpoint.faults_of(state)):
        return checkpoint.first(Role.ADAPTER, Role.STATE)  # as resume-weights does
    own = next((weights.save for weights in checkpoint.weights), None)
    return checkpoint.first(Role.STATE, Role.MODEL, Role.ADAPTER) or own


def _has(checkpoint: Checkpoint, *starts: str) -> bool:
    return any(save.name.startswith(starts) for save in checkpoint.saves)


def _is_trainers(checkpoint: Checkpoint) -> bool:
    """A model that Trainer saved is no checkpoint, and scripts borrow its names for their own."""
    is_named = is_named_by_trainer(checkpoint.path)
    is_marked = _has(checkpoint, "pytorch_model_fsdp", "training_args") or (checkpoint.path / STATE_FILE).exists()
    if _has(checkpoint, "random_states_", "scheduler.bin"):  # accelerate's
        return False
    return (is_named or _has(checkpoint, "rng_state", "scheduler")) if is_marked else is_named and not checkpoint.saves


def _check_files(checkpoint: Checkpoint) -> int | None:
    def flag(kind: Flaw, file: str, detail: str = "it is not there") -> None:
        checkpoint.faults.append(Fault(kind, detail, file=file))

    folder, is_trainers, step = checkpoint.path, _is_trainers(checkpoint), None
    optimizer, state = checkpoint.first(Role.OPTIMIZER), checkpoint.first(Role.STATE)
    if is_trainers or (folder / STATE_FILE).exists():
        try:
            step = int(json_in(folder / STATE_FILE)["global_step"])
        except (Fault, KeyError, TypeError, ValueError):
            flag(Flaw.UNFINISHED, STATE_FILE, "it is written last, and is missing or cannot be read")
    if _has(checkpoint, "scheduler.bin") and state and not _has(checkpoint, "random_states_"):
        flag(Flaw.UNFINISHED, "random_states_0.pkl", "accelerate writes it after the rest, and it is not there")
    if not optimizer and not checkpoint.optimizers and _has(checkpoint, "rng_state", "scheduler"):
        flag(Flaw.NO_OPTIMIZER, "optimizer", "it is not there, though the rest of a checkpoint is")
    if is_trainers and optimizer and step is not None and not _has(checkpoint, "scheduler"):
        flag(Flaw.MISSING_FILE, "scheduler.pt")
    if is_trainers and optimizer and optimizer.name != "optimizer.pt" and not state:  # that is its name without FSDP
        flag(Flaw.MISSING_FILE, "pytorch_model_fsdp")
    if state and optimizer and "rank" in optimizer.name and len(optimizer.files) < len(state.files):
        flag(Flaw.MISSING_FILE, optimizer.name, f"{len(optimizer.files)} of {len(state.files)} ranks' files are there")
    if not checkpoint.weights and not checkpoint.faults:
        if inner := [path.name for path in sorted(folder.iterdir()) if path.is_dir() and saves_in(path)]:
            flag(Flaw.UNKNOWN, inner[0], "the weights may be in this folder; inspect it by itself")
        else:
            flag(Flaw.MISSING_FILE, "weights", "no file here holds a model")
    return step


def _check_steps(checkpoint: Checkpoint, step: int | None, scheduled: int | None) -> None:
    optimizer = checkpoint.optimizers[0]
    if (taken := optimizer.steps()) is None:
        return
    # A step that overflows in fp16 is skipped: some at the start, and then about one in 2,000.
    spare = 32 + taken // 1000 if _has(checkpoint, "scaler") else 0
    ranks = sum(save.name.startswith("random_states_") for save in checkpoint.saves)
    if step is not None and taken + spare < step:
        detail = f"it has taken {taken} of the run's {step} steps"
        if scheduled == taken:  # an older Trainer saves no scaler
            detail += ", as has the scheduler: both began afresh, or fp16 skipped steps"
        checkpoint.add(optimizer.save, Fault(Flaw.UNKNOWN if scheduled == taken else Flaw.RESTARTED, detail))
    elif step is None and scheduled and ranks and (taken + spare) * ranks < scheduled:  # each rank steps a scheduler
        detail = f"it has taken {taken} steps and the scheduler {scheduled}, on {ranks} ranks: it was restarted, "
        checkpoint.add(optimizer.save, Fault(Flaw.UNKNOWN, detail + "unless the script steps the scheduler more often"))


def _ranks_without_random_state(checkpoint: Checkpoint) -> list[str]:
    names = (re.fullmatch(r"(?:rng_state|random_states)_(\d+)\.\w+", save.name) for save in checkpoint.saves)
    ranks = {int(name[1]) for name in names if name}
    lacking = next(rank for rank in range(len(ranks) + 1) if rank not in ranks)
    return [f"rank {lacking} has no random state, so its dropout will not repeat"] * (lacking < len(ranks))
