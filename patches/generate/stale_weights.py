"""Weights that a pass leaves gathered, and that go stale when their shards change."""

import functools
from typing import Any

from fsdp_compat.engine.library_types import Accelerator, Module, Optimizer, Tensor
from fsdp_compat.engine.messages import announce
from fsdp_compat.engine.record import Harm, Kind, Original, Patch, Range, Supply, Wrap
from fsdp_compat.features.generate.left_gathered import (
    AFTER_EVAL,
    AFTER_STEP,
    LeftGathered,
    free_copies_of,
    left_gathered,
    shards_behind_copies,
)
from fsdp_compat.features.optimizers import held_copies
from fsdp_compat.features.optimizers.step_hooks import TIDYING
from fsdp_compat.fsdp import events
from fsdp_compat.fsdp.param_groups import reshard_before_summon
from fsdp_compat.fsdp.sharded_model import Handler, ShardedModel
from fsdp_compat.fsdp.states import (
    UnitState,
    is_in_own_pass,
    is_in_pass,
    is_root,
    root_of,
    runs_on_copy,
    state_of,
)
from fsdp_compat.fsdp.targets import FSDP2, HAS_FSDP2
from fsdp_compat.fsdp.tensors import is_compiling

EMA = "diffusers.training_utils"


class Evaluations(Handler):
    def __init__(self, model: ShardedModel) -> None:
        super().__init__(model)
        self.left = model.shared(LeftGathered)
        self.is_nested = self.is_evaluating = False

    def before_forward(self, *_: Any) -> None:
        self.is_nested = is_in_own_pass(self.root) or runs_on_copy(self.root)
        if not self.is_nested:
            self.left.refresh()

    def forward_begun(self, *_: Any) -> None:
        import torch

        if self.is_nested:
            return
        self.is_evaluating = not torch.is_grad_enabled()
        if self.is_evaluating:
            self.left.begin_pass()
        else:
            self.left.hand_over()

    def after_forward(self) -> None:
        if self.is_evaluating:
            self.is_evaluating = False
            self.left.end_pass()


def before_summon(state: UnitState, writeback: bool) -> None:
    """It would save the copy, or write it over the shards."""
    if not is_root(state) or runs_on_copy(state):
        return reshard_before_summon(state)
    left_gathered(state).refresh()


def fsdp2_unshard(original: Original, module: Module, *args: Any, **kwargs: Any) -> Any:
    root = root_of(state_of(module))
    if root and not runs_on_copy(root) and not is_in_pass(root):
        left_gathered(root).refresh()
        left_gathered(root).hand_over()  # what the user gathers is theirs to free
    return original(module, *args, **kwargs)


def add_param_group(original: Original, optimizer: Optimizer, *args: Any, **kwargs: Any) -> None:
    original(optimizer, *args, **kwargs)
    if not is_compiling():
        held_copies.give_shards(optimizer)


def with_gradient(parameter: Tensor, shards: dict[int, Any]) -> Any:
    shard = shards.get(id(parameter))
    if shard is None or shard.grad is None or parameter.grad is not None:
        return parameter
    announce(AFTER_EVAL, "clipping and zero_grad reach the gradients of weights that a pass left gathered")
    return shard


def clip(original: Original, parameters: Any, *args: Any, **kwargs: Any) -> Any:
    import torch

    if not is_compiling() and (shards := shards_behind_copies()):
        parameters = [with_gradient(p, shards) for p in ([parameters] if torch.is_tensor(parameters) else parameters)]
    return original(parameters, *args, **kwargs)


def clip_in_accelerate(original: Original, accelerator: Accelerator, parameters: Any, *args: Any, **kwargs: Any) -> Any:
    return clip(functools.partial(original, accelerator), parameters, *args, **kwargs)


def zero_grad(module: Module, *args: Any, **kwargs: Any) -> None:
    """FSDP2's class stands ahead of the model's own."""
    import torch

    home: Any = next(kind for kind in type(module).__mro__ if vars(kind).get("zero_grad") is zero_grad)
    (inherited := super(home, module).zero_grad)(*args, **kwargs)
    is_torchs = getattr(inherited, "__func__", None) is torch.nn.Module.zero_grad  # an override may spare some
    if is_compiling() or not is_torchs or not (shards := shards_behind_copies()):
        return
    if missed := [shard for p in module.parameters() if (shard := with_gradient(p, shards)) is not p]:
        torch.nn.ParameterList(missed).zero_grad(*args[:1], **kwargs)


def with_average(writes: bool, original: Original, average: Any, parameters: Any) -> None:
    """diffusers' `EMAModel` gets the shards. It writes through `.data`, which no version counter shows."""
    if not hasattr(parameters, "named_modules"):
        shards = shards_behind_copies()
        parameters = [shards.get(id(parameter), parameter) for parameter in parameters]
    if writes:
        free_copies_of(parameters)
    original(average, parameters)


STALE_AFTER_EVAL = Patch(
    id=AFTER_EVAL,
    fixes="an evaluation leaves no gathered copy for a later step or save to read",
    symptom="Training differs when the model is evaluated before optimizer.step(), or its embedding stops learning",
    after=("clip-grad-norm", "diffusers-ema"),
    cause="""
        FSDP keeps the root gathered after a forward pass, for the backward pass to free. An evaluation has none. The
        next pass then reuses that copy, though the shards may have moved on. Under FSDP2 `parameters()` returns the
        copy, which gets no gradients, so an optimizer, clipping and `zero_grad` miss the weight. This patch frees the
        copy once a shard has changed, and hands those three the shard. Delete it when torch notices a change under a
        gathered copy.
    """,
    kind=Kind.REPAIR,
    harm=Harm.SILENTLY_WRONG,
    affects={"torch": Range()},
    collective="none; the ranks meet in the store after an edit",
    targets=(
        *events.each_model(Evaluations),
        *TIDYING,
        *events.before_summon(before_summon),
        Wrap(FSDP2, "FSDPModule.unshard", fsdp2_unshard, when=HAS_FSDP2),
        Wrap("torch.optim.optimizer", "Optimizer.add_param_group", add_param_group, when=HAS_FSDP2),
        Supply(FSDP2, "FSDPModule.zero_grad", zero_grad, when=HAS_FSDP2),
        *(Wrap("torch.nn.utils.clip_grad", f"clip_grad_{by}_", clip, when=HAS_FSDP2) for by in ("norm", "value")),
        Wrap("accelerate.accelerator", "Accelerator.clip_grad_norm_", clip_in_accelerate, when={"accelerate": Range()}),
        *(
            Wrap(EMA, f"EMAModel.{name}", functools.partial(with_average, writes), when={"diffusers": Range()})
            for name, writes in {"step": False, "store": False, "copy_to": True, "restore": True}.items()
        ),
    ),
    upstream="https://github.com/pytorch/pytorch/issues/149029",
)


SCHEDULE_FREE = {"AdamW": Range(), "SGD": Range(), "RAdam": Range("1.4")}


class TrainingPasses(Handler):
    def __init__(self, model: ShardedModel) -> None:
        super().__init__(model)
        self.left = model.shared(LeftGathered)

    def before_forward(self, *_: Any) -> None:
        if not runs_on_copy(self.root) and not is_in_pass(self.root):
            self.left.refresh()

    def after_forward(self) -> None:
        import torch

        if torch.is_grad_enabled() and not runs_on_copy(self.root):
            self.left.end_pass(AFTER_STEP)

    def before_backward_ends(self) -> None:
        self.left.hand_over()


def switch_mode(trains: bool, original: Original, optimizer: Optimizer) -> Any:
    """A schedule-free optimizer that has stepped moves the weights here, on the ranks that hold a part of them."""
    moving = [group for group in optimizer.param_groups if group["train_mode"] != trains and group["k"]]
    free_copies_of(parameter for group in moving for parameter in group["params"] if parameter.requires_grad)
    return original(optimizer)


STALE_AFTER_STEP = Patch(
    id=AFTER_STEP,
    fixes="a forward pass with no backward pass leaves no old weights for the pass after a step or an edit",
    symptom="Training differs when a batch is skipped, or the model is run outside no_grad, before optimizer.step()",
    cause="""
        After a forward pass with gradients, FSDP keeps the root gathered until the backward pass frees it. If that
        backward pass never comes, as after an evaluation outside `no_grad` or a skipped batch, a step or an edit
        changes the shards and the next pass still reads the old copy. This patch frees the copy then. Delete it when
        torch notices that a shard has changed under a gathered copy.
    """,
    kind=Kind.REPAIR,
    harm=Harm.SILENTLY_WRONG,
    affects={"torch": Range()},
    upstream="https://github.com/pytorch/pytorch/issues/117421",
    collective="none; the ranks meet in the store after an edit",
    targets=(
        *events.each_model(TrainingPasses),
        *(
            Wrap(
                f"schedulefree.{kind.lower()}_schedulefree",
                f"{kind}ScheduleFree.{mode}",
                functools.partial(switch_mode, mode == "train"),
                when={"schedulefree": versions},
            )
            for kind, versions in SCHEDULE_FREE.items()
            for mode in ("train", "eval")
        ),
    ),
)
