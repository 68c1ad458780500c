"""`resize_token_embeddings` reads a shard's shape, and makes layers that FSDP and the optimizer do not know.

A unit's layout is fixed when it is made, so the call is refused before it changes anything. Inside
`summon_full_params` the result can be exported, so there it is later training that is refused. Delete this patch when
transformers resizes a sharded model, or refuses to.
"""

from typing import Any

from fsdp_compat.engine.errors import FsdpCompatError
from fsdp_compat.engine.library_types import Module
from fsdp_compat.engine.messages import note
from fsdp_compat.engine.record import Harm, Kind, Original, Patch, Range, Wrap
from fsdp_compat.fsdp import events
from fsdp_compat.fsdp.owners import states_around
from fsdp_compat.fsdp.param_groups import holders_of
from fsdp_compat.fsdp.sharded_model import Handler, ShardedModel
from fsdp_compat.fsdp.states import UnitState, param_groups, stage_of, state_of
from fsdp_compat.fsdp.units import bare, is_managed, units

WAY_OUT = "Call it before FSDP, accelerator.prepare or trainer.train shards the model."


class ResizedModel(Handler):
    fsdp = 1

    def __init__(self, model: ShardedModel) -> None:
        super().__init__(model)
        self.events.clear()

    def refuse_training(self) -> None:
        self.events.add("backward_begun")
        self.model.list_listeners()

    def backward_begun(self) -> None:
        raise FsdpCompatError(
            "resize_token_embeddings was called inside summon_full_params. That serves an export, but FSDP has not "
            f"taken the new layers in, so the model cannot train on. {WAY_OUT}"
        )


def resize(
    original: Original,
    model: Module,
    new_num_tokens: Any = None,
    pad_to_multiple_of: Any = None,
    *args: Any,
    **kwargs: Any,
) -> Any:
    if is_managed(model) and (new_num_tokens or pad_to_multiple_of) and (states := embedding_units(model)):
        embedding = model.get_input_embeddings()
        rows, multiple = getattr(bare(embedding), "num_embeddings", 0), pad_to_multiple_of or 1
        if -(-(new_num_tokens or rows) // multiple) * multiple == rows:
            return embedding
        if any(stage_of(state) != "SUMMON_FULL_PARAMS" for state in states):
            note(PATCH.id, "a resize of a sharded model is refused")
            raise FsdpCompatError(
                "resize_token_embeddings cannot change a sharded model, whose units have a fixed layout, so nothing "
                f"was changed. {WAY_OUT}"
            )
        if resized := ResizedModel.of(states[0]):
            resized.refuse_training()
    return original(model, new_num_tokens, pad_to_multiple_of, *args, **kwargs)


def embedding_units(model: Module) -> list[UnitState]:
    layers = filter(None, (model.get_input_embeddings(), model.get_output_embeddings()))
    modules = {module for layer in layers for module in bare(layer).modules()}
    states = [*states_around(model), *map(state_of, units(model))]
    held = ((state, module) for state in states for group in param_groups(state) for module, _ in holders_of(group))
    return [state for state, module in held if module in modules]


PATCH = Patch(
    id="resize-error",
    fixes="resize_token_embeddings on a sharded model stops at once, and says to resize before sharding",
    symptom="In resize_token_embeddings: not enough values to unpack (expected 2, got 1), or got mixed",
    kind=Kind.STOP,
    harm=Harm.CRASH,
    affects={"transformers": Range()},
    targets=(
        Wrap("transformers.modeling_utils", "PreTrainedModel.resize_token_embeddings", resize),
        *events.each_model(ResizedModel),
    ),
)
