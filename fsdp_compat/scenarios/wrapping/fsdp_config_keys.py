"""Under plain torchrun, a key of `fsdp_config` must take effect or draw one warning."""

import os
import re
import warnings
from typing import Any

from fsdp_compat import rig
from fsdp_compat.engine.versions import Range
from fsdp_compat.fsdp import units
from fsdp_compat.scenarios import jobs, reference, toys, tricky
from fsdp_compat.scenarios.case import FSDP2_TRAINER, Case


def trainer_with(config: dict[str, Any], fsdp: str = "full_shard auto_wrap", model: Any = None) -> Any:
    rig.start()
    os.environ["ACCELERATE_USE_FSDP"] = "true"
    return jobs.trainer(model or toys.llama(), tricky.batch(), fsdp=fsdp, fsdp_config=config)


def advice() -> str:
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        for _ in range(2):
            trainer_with({"mixed_precision": "bf16", "min_num_param": 10, "activation_checkpointing": False})
    said = [str(warning.message) for warning in caught if "has no effect" in str(warning.message)]
    right = len(said) == 2 and "bf16=True" in said[0] and 'write "min_num_params"' in said[1]
    return rig.expect(right, f"{len(said)} warnings for 2 ignored keys")


def passed_on(fsdp: int) -> str:
    config = {"version": fsdp, "state_dict_type": "SHARDED_STATE_DICT", "fsdp_offload_params": "true"}
    plugin = trainer_with(config, "shard_grad_op auto_wrap").accelerator.state.fsdp_plugin
    can_offload = fsdp == 1 or rig.is_on_cpu()  # FSDP2's needs a CPU back end
    took = {
        "version": getattr(plugin, "fsdp_version", 1) == fsdp,
        "state_dict_type": "SHARDED" in str(plugin.state_dict_type),
        "offload_params": bool(re.search("offload_params=True|CPUOffloadPolicy", str(plugin.cpu_offload)))
        == can_offload,
        "strategy": "GRAD_OP" in str(plugin.sharding_strategy) if fsdp == 1 else not plugin.reshard_after_forward,
    }
    return rig.expect(all(took.values()), f"ignored: {[key for key, right in took.items() if not right]}")


def min_num_params(fsdp: int) -> str:
    """The size makes a unit of each Linear, so it cannot be mistaken for the default wrap by block."""
    model = tricky.build("tied-head")
    want = reference.adam(model, tricky.batch())
    trainer = trainer_with({"version": fsdp, "min_num_params": 1000}, "full_shard", model)
    trainer.train()
    rig.expect(units.is_fsdp2(trainer.model_wrapped) == (fsdp == 2), "ignored: version")
    return tricky.expect_sharded_and_right(trainer.model_wrapped, want, 2 * tricky.BLOCKS)


NEEDS = FSDP2_TRAINER | {"accelerate": Range("1.7")}
CASES = [
    Case(advice, fails_with="0 warnings", proven_on=("latest", "oldest")),
    Case(passed_on, (1,), fails_with="ignored", proven_on=("latest", "v5.0", "v4.57", "oldest")),
    Case(passed_on, (2,), fails_with="ignored", proven_on=("v4.57",), needs=NEEDS),
    Case(min_num_params, (1,), fails_with="units for", proven_on=("latest",)),
    Case(min_num_params, (2,), fails_with="units for|ignored", proven_on=("latest", "v4.57"), needs=NEEDS),
]
