"""accelerator.get_state_dict must give rank 0 one process's state dict, ties included, and the other ranks nothing."""

from fsdp_compat import rig
from fsdp_compat.scenarios import reference, saving
from fsdp_compat.scenarios.case import FSDP2_ACCELERATE, Case


def state_dict(fsdp: int, flags: str) -> str:
    saving.launch(fsdp, flags)
    loop = saving.Loop(flags)
    state = loop.accelerator.get_state_dict(loop.model)
    if rig.rank():
        return rig.expect(not state, f"this rank holds {len(state)} tensors")
    want = saving.build(flags).state_dict()
    rig.expect(set(state) == set(want) and not reference.max_diff(state, want), "tensors are missing or wrong")
    shared = state["lm_head.weight"].data_ptr() == state["model.embed_tokens.weight"].data_ptr()
    return rig.expect(shared, f"the tied weight is stored {'once' if shared else 'twice'}")


CASES = [
    Case(state_dict, (1, "tied"), fails_with="stored twice", proven_on=("latest",)),
    Case(state_dict, (1, "tied+flat"), fails_with="stored twice", proven_on=("v4.45",)),
    Case(state_dict, (2, "tied"), fails_with="stored twice", proven_on=("latest",), needs=FSDP2_ACCELERATE),
]
