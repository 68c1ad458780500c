"""Things that right jobs do beside training. Each is written for one process too, and knows of no patch."""

import contextlib
import time
from collections.abc import Iterator
from typing import TYPE_CHECKING, Any

import torch
import torch.distributed as dist
from torch import nn
from torch.distributed.fsdp import FullyShardedDataParallel as FSDP

from fsdp_compat import rig
from fsdp_compat.fsdp import units
from tests.differential import models

if TYPE_CHECKING:
    from tests.differential.script import Script


class Habit:
    """A loop calls all of these. Under Trainer, only `built`, `stepped` and `finished` are called."""

    def __init__(self, job: "Script") -> None:
        self.job: Any = job
        self.recipe = job.recipe

    def built(self, model: Any) -> None:
        """Before the model is sharded."""

    def prepared(self) -> None:
        """The job has its model and optimizer."""

    def factor(self, batch: dict[str, Any], number: int) -> Any:
        """Before each forward pass. The loss is multiplied by the result."""
        return 1

    def stepping(self) -> contextlib.AbstractContextManager[Any]:
        """Around the optimizer's step."""
        return contextlib.nullcontext()

    def stepped(self, model: Any, step: int) -> None:
        """At the end of each step, after its evaluation."""

    def finished(self, model: Any) -> None:
        """After the weights have been read."""

    def average_gradients(self, module: Any) -> None:
        for parameter in module.parameters():
            parameter.grad = self.job.total(parameter.grad) / self.recipe.ranks


# The user's own cures


class StepsSummoned(Habit):
    def stepping(self) -> contextlib.AbstractContextManager[Any]:
        return super().stepping() if self.job.alone else FSDP.summon_full_params(self.job.model, with_grads=True)


class OwnAverage(Habit):
    """A moving average, read inside `summon_full_params` or after `unshard()`."""

    def stepped(self, model: Any, step: int) -> None:
        sharded = list(filter(units.is_fsdp2, units.units(model)))
        for unit in sharded:
            unit.unshard()
        is_wrapped = isinstance(model, FSDP)
        with FSDP.summon_full_params(model, writeback=False) if is_wrapped else contextlib.nullcontext():
            now = sum(parameter.detach().float().square().sum() for parameter in model.parameters())
        for unit in sharded:
            unit.reshard()
        self.job.numbers["own average"] = 0.5 * (self.job.numbers.get("own average", now) + now)


class MasterWeights(Habit):
    def prepared(self) -> None:
        self.pairs = [(weight, weight.detach().clone().requires_grad_()) for weight in self.job.trainable()]
        self.job.optimizer = self.job.make_optimizer(master for _, master in self.pairs)

    @contextlib.contextmanager
    def stepping(self) -> Iterator[None]:
        for weight, master in self.pairs:
            master.grad = None if weight.grad is None else weight.grad.clone()
        yield
        self.job.model.zero_grad()
        with torch.no_grad():
            for weight, master in self.pairs:
                weight.copy_(master)


class OwnAllReduce(Habit):
    """A probe outside the model and inside its optimizer, with a backward pass and an all-reduce of its own."""

    def prepared(self) -> None:
        torch.manual_seed(2)
        self.probe = nn.Linear(8, 1).to(rig.device())
        self.job.optimizer.add_param_group({"params": list(self.probe.parameters())})

    @contextlib.contextmanager
    def stepping(self) -> Iterator[None]:
        for rank in self.job.ranks:
            features = torch.randn(4, 8, generator=torch.Generator().manual_seed(rank)).to(rig.device())
            self.probe(features).square().mean().backward()
        self.average_gradients(self.probe)
        yield
        self.job.numbers["probe"] = self.probe.weight.detach()


# Ranks that are meant to differ


class LocalShift(Habit):
    """Each rank trains a vector of its own, which is in the model and which FSDP is told to ignore."""

    def built(self, model: Any) -> None:
        start = torch.stack([torch.full((32,), 0.05 * (1 + rank)) for rank in self.job.ranks])
        model.local_shift = self.module = nn.Embedding.from_pretrained(start.to(rig.device()), freeze=False)
        self.job.ignored.append(self.module.weight)
        if self.job.alone:  # nothing averages a rank's own gradient
            self.module.weight.register_hook(lambda gradient: gradient * self.recipe.ranks)
        models.embedding(model).register_forward_hook(lambda _, __, out: out + self.module.weight[self.row].to(out))

    def factor(self, batch: dict[str, Any], number: int) -> Any:
        self.row = number % self.recipe.ranks if self.job.alone else 0
        return 1

    def finished(self, model: Any) -> None:
        table = torch.zeros(self.recipe.ranks, 32)
        table[list(self.job.ranks)] = self.module.weight.detach().cpu()
        self.job.numbers["local shifts"] = self.job.total(table)
        del self.job.weights["local_shift.weight"]


# Several models


class Teacher(Habit):
    """A frozen model that takes the same inputs, and is sharded as the student is."""

    mode: Any = torch.no_grad

    def prepared(self) -> None:
        teacher = self.make(0)
        self.teachers = dict.fromkeys(range(self.recipe.ranks), teacher if self.job.alone else self.job.shard(teacher))

    def make(self, number: int) -> Any:
        teacher = models.build(self.recipe).requires_grad_(False).eval()
        models.embedding(teacher).weight.mul_(2 + 3 * number)
        return teacher

    def factor(self, batch: dict[str, Any], number: int) -> Any:
        with self.mode():
            loss = self.teachers[number % self.recipe.ranks](**batch)["loss"]
        return 0.5 + 0.1 * loss.float()


class InferenceTeacher(Teacher):
    mode = torch.inference_mode


class LocalTeachers(Teacher):
    def prepared(self) -> None:
        self.teachers = {rank: self.make(rank).to(rig.device()) for rank in range(self.recipe.ranks)}


# Code on one rank


class LogsOnOneRank(Habit):
    def stepped(self, model: Any, step: int) -> None:
        if rig.rank() == 0:
            held = [weight.to_local() if hasattr(weight, "to_local") else weight for weight in model.parameters()]
            self.job.seen[f"logged {step}"] = sum(w.detach().norm().item() for w in held)


class LooksUpOnOneRank(Habit):
    """In the embedding that an evaluation has left gathered."""

    @torch.no_grad()
    def stepped(self, model: Any, step: int) -> None:
        if rig.rank() == 0 and step == 1:
            self.job.seen["looked up"] = models.embedding(model)(torch.tensor([5, 9], device=rig.device()))


# Mistakes that stock reports


class Mistake(Habit):
    def finished(self, model: Any) -> None:
        try:
            self.make(model)
        except RuntimeError:
            self.job.numbers["reported"] = 1.0

    def make(self, model: Any) -> None:
        raise NotImplementedError


class LoadsTooFewRows(Mistake):
    """Every tensor is as large as a shard on two ranks."""

    def make(self, model: Any) -> None:
        model.load_state_dict({name: v[: len(v) // 2] for name, v in models.build(self.recipe).state_dict().items()})


class LoadsOtherKeys(Mistake):
    def make(self, model: Any) -> None:
        model.load_state_dict({f"net.{name}": v for name, v in models.build(self.recipe).state_dict().items()})


# Unusual tensors, and user code with effects


class CallsFunctionally(Habit):
    """Runs a part of the model on a weight that is not the model's."""

    def stepped(self, model: Any, step: int) -> None:
        table, ids = torch.eye(128, 32, device=rig.device()), torch.tensor([5, 9], device=rig.device())
        self.job.numbers["functional"] = torch.func.functional_call(models.embedding(model), {"weight": table}, ids)


class CountsCalls(Habit):
    """The user's hooks must run as often as on stock."""

    def built(self, model: Any) -> None:
        seen = self.job.seen
        seen["calls"] = 0
        for module in (model, models.embedding(model)):
            module.register_forward_pre_hook(lambda *_: seen.update(calls=seen["calls"] + 1))


# A GPU's defaults, and a cluster


class Compiles(Habit):
    def built(self, model: Any) -> None:
        for block in filter(lambda module: type(module) in models.block_classes(model), model.modules()):
            if not self.job.is_reference:
                block.forward = torch.compile(block.forward, backend="eager", fullgraph=True)


class LateRank(Habit):
    def built(self, model: Any) -> None:
        self.stepped(model, 0)

    def stepped(self, model: Any, step: int) -> None:
        if rig.rank() == 1 and step == 0:
            time.sleep(0.2)


class SecondGroup(Habit):
    """Has an all-reduce in flight on a group of its own during every step."""

    group: Any = None
    work: Any = None

    def stepped(self, model: Any, step: int) -> None:
        if not self.job.alone:
            self.finished(model)
            self.group = self.group or dist.new_group()
            self.job.seen[f"metric {step}"] = metric = torch.tensor([step + rig.rank()], device=rig.device())
            self.work = dist.all_reduce(metric, group=self.group, async_op=True)

    def finished(self, model: Any) -> None:
        if self.work:
            self.work.wait()


HABITS: dict[str, type[Habit]] = {
    "steps-summoned": StepsSummoned,
    "own-average": OwnAverage,
    "master-weights": MasterWeights,
    "own-all-reduce": OwnAllReduce,
    "local-shift": LocalShift,
    "teacher": Teacher,
    "inference-teacher": InferenceTeacher,
    "local-teachers": LocalTeachers,
    "logs-on-one-rank": LogsOnOneRank,
    "looks-up-on-one-rank": LooksUpOnOneRank,
    "loads-too-few-rows": LoadsTooFewRows,
    "loads-other-keys": LoadsOtherKeys,
    "calls-functionally": CallsFunctionally,
    "counts-calls": CountsCalls,
    "compiles": Compiles,
    "late-rank": LateRank,
    "second-group": SecondGroup,
}
