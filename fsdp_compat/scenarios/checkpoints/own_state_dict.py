"""A model whose `state_dict` leaves out frozen weights and renames another must give what it gives on one process."""

from typing import Any

import transformers as tf
from torch.distributed.fsdp import FullStateDictConfig, StateDictType
from torch.distributed.fsdp import FullyShardedDataParallel as FSDP

from fsdp_compat import rig
from fsdp_compat.scenarios import jobs, reference, toys
from fsdp_compat.scenarios.case import Case


class SavesLess(tf.LlamaForCausalLM):
    def state_dict(self, *args: Any, **kwargs: Any) -> Any:
        state = super().state_dict(*args, **kwargs)
        for key in list(state):
            if "lm_head" in key:
                state[key.replace("lm_head", "head")] = state.pop(key)
            elif "layers.0" not in key:
                del state[key]
        return state


def state_dict(parameters: str, ranks: str) -> str:
    alone = SavesLess(toys.llama().config).requires_grad_(False)
    alone.model.layers[0].requires_grad_()
    want = {key: value.clone() for key, value in alone.state_dict().items()}
    model = jobs.shard(1, alone, use_orig_params=parameters == "original")
    with FSDP.state_dict_type(model, StateDictType.FULL_STATE_DICT, FullStateDictConfig(rank0_only=ranks == "first")):
        got = model.state_dict()
    model(**toys.mine(toys.lm_batch(rig.world()))).loss.backward()
    if rig.rank() and ranks == "first":
        return ""
    is_right = set(got) == set(want) and not reference.max_diff(got, want)
    return rig.expect(is_right, f"the {len(got)} tensors are {'' if is_right else 'not '}one process's")


FAULT = "FSDP assumes|KeyError: .*(embed_tokens|_flat_param)"
CASES = [
    Case(state_dict, ("original", "all"), fails_with=FAULT, proven_on=("latest", "v4.44")),
    Case(state_dict, ("original", "first"), fails_with=FAULT, proven_on=("v4.57",)),
    Case(state_dict, ("flat", "first"), fails_with=FAULT, proven_on=("latest",)),
]
