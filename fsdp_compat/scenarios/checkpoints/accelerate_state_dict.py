"""accelerator.get_state_dict must return every tensor, whole, however the model is wrapped."""

from fsdp_compat import rig
from fsdp_compat.scenarios import jobs, reference, toys
from fsdp_compat.scenarios.case import Case


def state_dict(layout: str) -> str:
    from accelerate import Accelerator

    policy = "NO_WRAP" if layout == "root-only" else "TRANSFORMER_BASED_WRAP"
    jobs.launch(1, use_orig_params=layout == "nested", auto_wrap_policy=policy)
    accelerator = Accelerator()
    got = accelerator.get_state_dict(accelerator.prepare(toys.llama()))
    want = reference.weights(toys.llama()) if rig.rank() == 0 else {}
    wrong = [name for name in want if reference.max_diff(got, {name: want[name]}) > 0]
    return rig.expect(not wrong, f"{len(wrong)} of {len(want)} tensors missing or wrong {wrong[:3]}")


FAULTS = {"nested": "missing or wrong", "flat": "missing or wrong", "root-only": "KeyError: None"}
CASES = [
    Case(state_dict, (layout,), fails_with=fault, proven_on=("v4.44",), also_without=("whole-state-dict",))
    for layout, fault in FAULTS.items()
]
