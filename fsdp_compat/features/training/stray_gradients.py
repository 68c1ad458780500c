"""Stops a step that would miss gradients which autograd has left on FSDP2's gathered weights."""

from fsdp_compat.engine import settings
from fsdp_compat.engine.errors import FsdpCompatError
from fsdp_compat.engine.library_types import Tensor
from fsdp_compat.engine.messages import note
from fsdp_compat.fsdp.passes.fsdp2_gradients import stray_gradients
from fsdp_compat.fsdp.sharded_model import Handler
from fsdp_compat.fsdp.states import ParamGroup

ID = "stray-gradients"


class StrayGradients(Handler):
    fsdp = 2

    def check(self, groups: list[ParamGroup], stepped: list[Tensor]) -> None:
        """These groups are still gathered from a pass with gradients, so FSDP has seen no backward pass since."""
        missed = {id(shard): name for group in groups for name, shard in stray_gradients(group)}
        if names := [missed[id(shard)] for shard in stepped if id(shard) in missed]:
            note(ID, "a step is refused, since FSDP has not seen the backward pass")
            raise FsdpCompatError(
                f"The gradient of {names[0]} was never reduced, so this step would not train it. The backward pass "
                "went through none of the model's outputs, as when the loss comes from a tensor that a module keeps "
                "in an attribute. Return that tensor from forward, or take it with a forward hook. If the step is "
                f"meant to leave these weights alone, set {settings.DISABLE}={ID}."
            )
