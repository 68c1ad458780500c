"""A training loop of the user's own, on torch's FSDP or under accelerate."""

import contextlib
import functools
import importlib
import math
from collections.abc import Iterator
from typing import Any

import torch
import transformers as tf
from torch.distributed.algorithms._checkpoint.checkpoint_wrapper import (
    CheckpointWrapper,
    apply_activation_checkpointing,
)
from torch.distributed.fsdp.wrap import size_based_auto_wrap_policy
from torch.optim.swa_utils import AveragedModel

import fsdp_compat
from fsdp_compat import rig
from fsdp_compat.fsdp import units
from fsdp_compat.scenarios import jobs, optimizing, reference, toys, uneven_use
from tests.differential import models
from tests.differential.recipe import STEPS
from tests.differential.script import SIZE, STEADY, Script, comparable, log_into, without_ddp


def _step(optimizer: Any, parameter: Any) -> None:
    optimizer.step()
    optimizer.zero_grad()


class LoggingSGD(torch.optim.Optimizer):
    """An optimizer of the user's own, which counts the steps of all its instances."""

    steps = 0

    def __init__(self, parameters: Any) -> None:
        super().__init__(parameters, {"lr": 0.1})

    @torch.no_grad()
    def step(self, closure: Any = None) -> None:
        LoggingSGD.steps += 1
        for group in self.param_groups:
            for parameter in (parameter for parameter in group["params"] if parameter.grad is not None):
                parameter.sub_(parameter.grad.reshape(parameter.shape), alpha=group["lr"])


class NoLength(torch.utils.data.Sampler):
    def __init__(self, count: int) -> None:
        self.count = count

    def __iter__(self) -> Iterator[int]:
        return iter(range(self.count))


class Loop(Script):
    accelerator: Any = None

    def run(self) -> None:
        recipe = self.recipe
        self.start()
        if recipe.evaluation == "first":
            self.evaluate("first")
        for step in range(STEPS):
            self.step(step)
            if (recipe.evaluation in ("between", "uneven") and step < 2) or (recipe.evaluation, step) == (
                "between",
                STEPS - 1,
            ):
                self.evaluate(f"after {step}")
            self.use_weights(step)
            if self.has("generates") and step == 1:
                self.generate(without_ddp(self.model))
            if recipe.saving == "resume" and step < 2:  # the second save overwrites the first
                self.accelerator.save_state(str(self.folder))
                self.wait()
            if recipe.saving == "resume" and step == 1:
                self.start()
                self.accelerator.load_state(str(self.folder))
            self.end_step(self.model, step)
        self.seen["steps"] = LoggingSGD.steps
        if recipe.saving == "model":
            self.accelerator.save_model(self.model, self.folder / "final")
        elif recipe.saving in ("pretrained", "by-rank-0"):
            self.save_pretrained(self.model if self.accelerator else without_ddp(self.model), self.accelerator)
        self.finish(self.model)

    def start(self) -> None:
        recipe, model = self.recipe, self.build()
        if recipe.checkpointing == "gradient":
            model.gradient_checkpointing_enable({"use_reentrant": False})
        if recipe.route == "accelerate":
            self.prepare(model)
        else:
            early = self.make_optimizer(model.parameters()) if self.has("early-optimizer") else None
            self.model = model if self.alone or recipe.route == "loaded" else self.shard(model)
            self.optimizer = early or self.make_optimizer(self.model.parameters())
        if self.has("keeps-average"):
            self.average = AveragedModel(self.model)
        for habit in self.habits:
            habit.prepared()
        self.gauges.units.clear()
        for parameter in self.trainable() if self.has("steps-in-backward") and not self.alone else ():
            parameter.register_post_accumulate_grad_hook(functools.partial(_step, self.make_optimizer([parameter])))

    def prepare(self, model: Any) -> None:
        from accelerate import Accelerator

        self.join()
        self.accelerator = Accelerator(mixed_precision="bf16" if self.recipe.bf16 else "no", cpu=self.alone)
        if self.recipe.flat:  # the wrap replaces the parameters
            self.model = self.accelerator.prepare(model)
            self.optimizer = self.accelerator.prepare(self.make_optimizer(self.model.parameters()))
        else:
            self.model, self.optimizer = self.accelerator.prepare(model, self.make_optimizer(model.parameters()))
        if self.has("hooks"):
            self.accelerator.register_save_state_pre_hook(lambda models, weights, folder: log_into(folder))

    def shard(self, model: Any) -> Any:
        rig.start()
        recipe, blocks = self.recipe, tuple(models.block_classes(model))
        if not recipe.fsdp:
            trains = any(parameter.requires_grad for parameter in model.parameters())
            return (torch.nn.parallel.DistributedDataParallel if trains else lambda model: model)(
                model.to(rig.device())
            )
        casts = recipe.bf16 and not self.has("autocasts")
        flags = recipe.strategy, "flat" * recipe.flat, "bf16" * casts, "offload" * recipe.offload
        options = uneven_use.options(recipe.fsdp, flags)
        if self.ignored:
            options |= {"ignored_params": {*self.ignored}} if recipe.fsdp == 2 else {"ignored_states": self.ignored}
        if recipe.wrap == "by-hand":
            return self.shard_by_hand(model, {"mesh": rig.mesh()} | options)
        if recipe.wrap == "size":
            options["auto_wrap_policy"] = functools.partial(size_based_auto_wrap_policy, min_num_params=SIZE)
        if recipe.checkpointing == "activation":
            apply_activation_checkpointing(model, check_fn=lambda module: isinstance(module, blocks))
            blocks = (CheckpointWrapper,)
        return jobs.shard(recipe.fsdp, model, *((torch.nn.Identity,) if recipe.wrap == "none" else blocks), **options)

    def shard_by_hand(self, model: Any, options: dict[str, Any]) -> Any:
        """As torchtitan does: each unit has options of its own, and an untied embedding is one."""
        from torch.distributed.fsdp import CPUOffloadPolicy, fully_shard
        from torch.distributed.tensor import Shard

        blocks = [module for module in model.modules() if type(module) in models.block_classes(model)]
        if self.has("shards-columns"):
            options["shard_placement_fn"] = lambda weight: Shard(weight.ndim - 1)
        if self.recipe.model not in ("tied-llama", "t5"):
            fully_shard(models.embedding(model), **options)
        for block in blocks:
            own: dict[str, Any] = {"reshard_after_forward": False} if block is blocks[-1] else {}
            if self.has("some-offloaded") and block is blocks[0]:
                own["offload_policy"] = CPUOffloadPolicy()
            fully_shard(block, **options | own)
        fully_shard(model, **options)
        if self.has("prefetches"):
            blocks[0].set_modules_to_forward_prefetch([blocks[1]])
            blocks[1].set_modules_to_backward_prefetch([blocks[0]])
        return model

    def make_optimizer(self, parameters: Any) -> Any:
        parameters = [parameter for parameter in parameters if parameter.requires_grad]
        if self.recipe.optimizer == "sgd":
            return torch.optim.SGD(parameters, lr=0.1)
        if (kind := self.recipe.optimizer) == "adafactor":
            return tf.Adafactor(parameters, lr=0.01, scale_parameter=False, relative_step=False, **STEADY[kind])
        if kind == "adagrad":
            return torch.optim.Adagrad(parameters, lr=0.05, **STEADY[kind])
        if kind == "logging":
            return LoggingSGD(parameters)
        if kind in ("foreach", "fused"):
            return torch.optim.AdamW(parameters, lr=0.01, eps=1e-2, **{kind: True})
        if kind == "lamb":
            lamb = optimizing.Lamb(parameters, lr=0.05)
            if self.recipe.fsdp == 2:  # DTensors take whole norms, so nobody would ask for gathers
                lamb.needs_whole_parameters = None
            return lamb
        if kind == "groups":
            matrices, vectors = ([p for p in parameters if (p.ndim > 1) == wanted] for wanted in (True, False))
            parameters = [{"params": matrices, "weight_decay": 0.5}, {"params": vectors, "weight_decay": 0.0}]
        home = importlib.import_module(
            {"bnb": "bitsandbytes.optim", "torchao": "torchao.optim"}.get(kind, "torch.optim")
        )
        return getattr(home, "AdamW8bit", torch.optim.AdamW)(parameters, lr=0.01, eps=1e-2, weight_decay=0.1)

    def use_weights(self, step: int) -> None:
        if self.has("keeps-average"):
            self.average.update_parameters(self.model)
            self.numbers["average"] = torch.cat(
                [v.flatten() for _, v in sorted(comparable(self.recipe, reference.weights(self.average)).items())]
            )
        if self.has("edits-whole") and step == 0:
            with fsdp_compat.gathered(self.model, write=True), torch.no_grad():
                for parameter in self.trainable():
                    parameter[-1] *= 0.5
        if self.has("loads-whole") and step == 0:
            self.model.load_state_dict(models.build(self.recipe).state_dict())
        if self.has("merges") and step == 1:
            self.model.merge_adapter()
            self.evaluate("merged")
            self.model.unmerge_adapter()

    def trainable(self) -> list[Any]:
        return [parameter for parameter in self.model.parameters() if parameter.requires_grad]

    def loss(self, number: int, step: int) -> Any:
        by_policy = self.recipe.fsdp and not self.alone and not self.has("autocasts")
        casts = self.recipe.bf16 and not by_policy and not self.accelerator
        with torch.autocast(rig.device().type, torch.bfloat16, enabled=casts):
            batch = toys.on_device(models.batch(self.recipe, number, step))
            if self.has("calls-parts") and step != 1:
                batch["inputs_embeds"] = self.model.get_input_embeddings()(batch.pop("input_ids"))
            model = units.inner(self.model) if self.has("calls-inner") and step else self.model
            factor = math.prod(habit.factor(batch, number) for habit in self.habits)
            outputs = model(**batch)
        for name in {"loss", "logits"} & {*outputs.keys()}:
            self.seen[f"{name} {len(self.gauges.steps)} {number}"] = outputs[name].detach()
        return outputs["loss"].float() * factor

    def step(self, step: int) -> None:
        recipe = self.recipe
        if self.has("skips-a-batch") and step == 1:
            self.loss(99, step)
        # Under hybrid sharding the ranks of one replica gather together, so they have one more batch together.
        longer = (2 if recipe.strategy == "hybrid" else 1) * self.has("uneven-micro-batches")
        count = recipe.ranks * recipe.accumulation + longer
        numbers = [number for number in range(count) if number % recipe.ranks in self.ranks]
        for number in numbers:
            with self.syncing(number == numbers[-1]):
                loss = self.loss(number, step) * (1 if self.alone else recipe.ranks) / count
                for last in (False, True) if self.has("retains-graph") else (True,):
                    loss.backward(retain_graph=not last)
        if recipe.evaluation == "before-step" and step == 1:
            self.evaluate("before the step")
        if self.has("edits-gradients"):
            for parameter in self.trainable():
                penalty = 0.01 * parameter.detach()
                parameter.grad = penalty if parameter.grad is None else parameter.grad.add_(penalty)
        if self.has("clips-by-torch"):
            self.numbers[f"norm {step}"] = torch.nn.utils.clip_grad_norm_(self.trainable(), 0.2).item()
        elif self.has("clips"):
            self.clip()
        if self.alone or not self.has("steps-in-backward"):
            with contextlib.ExitStack() as stack:
                for habit in self.habits:
                    stack.enter_context(habit.stepping())
                self.optimizer.step()
            self.optimizer.zero_grad()

    def clip(self) -> None:
        if self.accelerator:
            self.accelerator.clip_grad_norm_(self.model.parameters(), 0.2)
        elif hasattr(self.model, "clip_grad_norm_"):
            self.model.clip_grad_norm_(0.2)
        else:
            torch.nn.utils.clip_grad_norm_(self.model.parameters(), 0.2)

    @contextlib.contextmanager
    def syncing(self, last: bool) -> Iterator[None]:
        if self.alone or last:
            yield
        elif self.accelerator or self.recipe.fsdp < 2:
            with self.accelerator.no_sync(self.model) if self.accelerator else self.model.no_sync():
                yield
        else:
            self.model.set_requires_gradient_sync(False)
            self.model.set_reshard_after_backward(self.recipe.strategy != "zero2")
            yield
            self.model.set_requires_gradient_sync(True)
            self.model.set_reshard_after_backward(True)

    def evaluate(self, when: str) -> None:
        self.model.eval()
        with torch.inference_mode() if self.has("evaluates-in-inference-mode") else contextlib.nullcontext():
            self.numbers[f"loss {when}"] = self.held_out_loss()
        if self.has("reads-head"):
            head = self.model.lm_head.weight.detach()
            self.numbers[f"head {when}"] = head[torch.tensor([5, 9], device=head.device)].float()
        if self.has("averages-weights"):  # as a swap with a moving average does
            for parameter in self.trainable():
                parameter.data.mul_(0.9)
            self.numbers[f"averaged {when}"] = self.held_out_loss()
        self.model.train()

    @torch.no_grad()
    def held_out_loss(self) -> Any:
        recipe, is_uneven = self.recipe, self.recipe.evaluation == "uneven"
        count = 2 * recipe.ranks + is_uneven * (1 + (recipe.strategy == "hybrid"))
        numbers = [number for number in range(count) if number % recipe.ranks in self.ranks]
        if self.has("dummy-batches"):  # there is one batch more, and the other ranks run one that does not count
            last = self.loss(50 + count, 0) * (0 in self.ranks)
            return self.total(last + sum(self.loss(50 + number, 0) for number in numbers))
        if self.has("sampler-without-length"):
            loader = self.accelerator.prepare(torch.utils.data.DataLoader(range(count), sampler=NoLength(count)))
            return self.total(sum(self.loss(50 + int(number), 0) for number in loader))
        # Where every pass gathers, a bare uneven loop hangs, with the import too. These are the two ways that work.
        needs_help = is_uneven and recipe.fsdp == 2 and recipe.strategy == "full" and not self.alone
        if needs_help and self.accelerator:
            from accelerate.data_loader import prepare_data_loader

            loader = prepare_data_loader(torch.utils.data.DataLoader(range(count)), even_batches=False)
            return self.accelerator.reduce(sum(self.loss(50 + int(number), 0) for number in loader), "sum")
        with fsdp_compat.gathered(self.model) if needs_help else contextlib.nullcontext():
            return self.total(sum(self.loss(50 + number, 0) for number in numbers))
