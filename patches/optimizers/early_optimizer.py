"""Sharding replaces a model's parameters, so an optimizer that was made earlier steps the old ones and trains nothing.

State that it has already, as Adagrad's, keeps the whole shape. Here both follow to the shards: when the optimizer is
prepared, saved or loaded with the model, or at a first step at which only the shards have gradients. A script that
steps the old parameters as master weights is left alone, or stopped if it begins that only in a later step. Delete
this patch when FSDP keeps the parameter objects.
"""

from typing import Any

from fsdp_compat.engine import marks
from fsdp_compat.engine.library_types import Accelerator, Module, Optimizer
from fsdp_compat.engine.record import Demand, Harm, Kind, Original, Patch, Range, Wrap
from fsdp_compat.features.optimizers import late_masters, old_parameters, pairing
from fsdp_compat.features.optimizers.table import is_early, live_optimizers, record_of, undecided_optimizers
from fsdp_compat.fsdp import events
from fsdp_compat.fsdp.optimizers import held_by
from fsdp_compat.fsdp.owners import own_modules
from fsdp_compat.fsdp.sharded_model import Handler
from fsdp_compat.fsdp.states import UnitState
from fsdp_compat.fsdp.targets import FSDP1, FSDP1_INIT, FSDP2_INIT, HAS_FSDP2
from fsdp_compat.fsdp.tensor_table import SWAPS
from fsdp_compat.fsdp.tensors import is_dtensor
from fsdp_compat.fsdp.units import is_sharded, modules_in

DCP, SCALER = "torch.distributed.checkpoint.state_dict", ("torch.amp.grad_scaler", "torch.cuda.amp.grad_scaler")
HAS_UNDECIDED = Demand()


def moving() -> Any:
    from fsdp_compat.features.optimizers import early

    return early


def remember(modules: Any) -> None:
    if not (optimizers := live_optimizers()):
        return
    old_parameters.remember(modules)
    for optimizer in optimizers:
        record = record_of(optimizer)
        record.is_early = True
        marks.on_undo(PATCH.id, optimizer, moving().release)
        if not record.undecided and any(old_parameters.place_of(parameter)[0] for parameter in held_by(optimizer)):
            record.undecided = moving().Undecided(optimizer)  # now, since a closure may run the first pass
            HAS_UNDECIDED.turn_on()


def init_from_module(original: Original, state: Any, fully_sharded_module: Module, *args: Any, **kwargs: Any) -> Any:
    remember(own_modules(fully_sharded_module))
    return original(state, fully_sharded_module, *args, **kwargs)


def get_managed_states(original: Original, modules: Any, *args: Any, **kwargs: Any) -> Any:
    remember(modules)
    return original(modules, *args, **kwargs)


def first_use(root: UnitState) -> None:
    if undecided_optimizers():
        moving().release_those_of_shards()
        moving().tidy_up()


class AwaitingOptimizers(Handler):
    def before_forward(self, *_: Any) -> None:
        if undecided_optimizers():
            moving().tidy_up()
        if (
            not late_masters.are_possible() and not undecided_optimizers()
        ):  # a model that is sharded later has a handler of its own
            self.stand_down()


def follow(*optimizers: Any) -> None:
    """The script has said that these train the sharded model."""
    for optimizer in filter(is_early, map(pairing.unwrapped, optimizers)):
        moving().follow(optimizer)


def prepare(original: Original, accelerator: Accelerator, *objects: Any, **kwargs: Any) -> Any:
    if accelerator.distributed_type != "FSDP":
        return original(accelerator, *objects, **kwargs)
    for model in (each for each in objects if hasattr(each, "named_modules") and not is_sharded(each)):
        remember(modules_in(model))  # RAM-efficient loading replaces the parameters before FSDP sees them
    result = original(accelerator, *objects, **kwargs)
    follow(*accelerator._optimizers)
    return result


def with_fsdp1_model(original: Original, model: Module, optim: Optimizer, *args: Any, **kwargs: Any) -> Any:
    follow(optim)
    return original(model, optim, *args, **kwargs)


def verify_options(original: Original, model: Module, optims: Any, *args: Any, **kwargs: Any) -> Any:
    follow(*optims)
    return original(model, optims, *args, **kwargs)


def load_state_dict(original: Original, optimizer: Optimizer, state_dict: Any) -> Any:
    """State that the old parameters cannot take is the shards'."""
    if is_early(optimizer):
        sizes = [[len(g["params"]) for g in groups] for groups in (optimizer.param_groups, state_dict["param_groups"])]
        values = [
            value for state in state_dict["state"].values() if isinstance(state, dict) for value in state.values()
        ]
        if sizes[0] != sizes[1] or any(map(is_dtensor, values)) or any(p.is_meta for p in held_by(optimizer)):
            follow(optimizer)
    return original(optimizer, state_dict)


def zero_grad(original: Original, optimizer: Optimizer, *args: Any, **kwargs: Any) -> Any:
    if is_early(optimizer) and (undecided := record_of(optimizer).undecided):
        undecided.note_zero_grad(optimizer)
    return original(optimizer, *args, **kwargs)


def unscale(original: Original, scaler: Any, optimizer: Optimizer, *args: Any, **kwargs: Any) -> Any:
    if is_early(optimizer) and (undecided := record_of(optimizer).undecided):
        undecided.decide(optimizer)
    return original(scaler, optimizer, *args, **kwargs)


PATCH = Patch(
    id="early-optimizer",
    fixes="an optimizer that was made before the model was sharded trains it",
    symptom="The loss does not fall and the weights do not move, or with Adagrad: KeyError: 'sum'",
    after=("scalar-parameters-fsdp2",),
    kind=Kind.REPAIR,
    harm=Harm.SILENTLY_WRONG,
    affects={"torch": Range()},
    upstream="https://github.com/huggingface/accelerate/issues/3256",
    targets=(
        pairing.recording(),
        SWAPS,
        Wrap(FSDP1_INIT, "_init_param_handle_from_module", init_from_module),
        Wrap(FSDP2_INIT, "_get_managed_states", get_managed_states, when=HAS_FSDP2),
        *events.first_use(first_use),
        *events.each_model(AwaitingOptimizers),
        Wrap("accelerate.accelerator", "Accelerator.prepare", prepare, when={"accelerate": Range()}),
        Wrap(FSDP1, "FullyShardedDataParallel.optim_state_dict", with_fsdp1_model),
        Wrap(FSDP1, "FullyShardedDataParallel.optim_state_dict_to_load", with_fsdp1_model),
        Wrap(DCP, "_verify_options", verify_options, when={"torch": Range("2.2")}),
        Wrap("torch.optim.optimizer", "Optimizer.load_state_dict", load_state_dict),
        Wrap("torch.optim.optimizer", "Optimizer.zero_grad", zero_grad, demand=HAS_UNDECIDED),
        Wrap(SCALER, "GradScaler._unscale_grads_", unscale, demand=HAS_UNDECIDED),
        Wrap(
            "torch.distributed.fsdp.sharded_grad_scaler",
            "ShardedGradScaler._unscale_grads_",
            unscale,
            demand=HAS_UNDECIDED,
        ),
    ),
)
