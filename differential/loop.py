"""A training loop of the user's own, on torch's FSDP or under accelerate."""

import contextlib
import functools
import importlib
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
from differential import models
from differential.script import SIZE, STEADY, STEPS, Script, log_into
from fsdp_compat.fsdp import units
from fsdp_compat.selftest import rig
from fsdp_compat.selftest.scenarios import jobs, optimizing, reference, toys, uneven_use


def _step(optimizer: Any, parameter: Any) -> None:
    optimizer.step()
    optimizer.zero_grad()


class Loop(Script):
    accelerator: Any = None

    def run(self) -> None:
        recipe = self.recipe
        self.start()
        if recipe.evaluation == "first":
            self.evaluate("first")
        for step in range(STEPS):
            self.step(step)
            if recipe.evaluation in ("between", "uneven") and step < 2:
                self.evaluate(f"after {step}")
            self.use_weights(step)
            if self.has("generates") and step == 1:
                self.generate(self.model)
            if recipe.saving == "resume" and step < 2:  # the second save overwrites the first
                self.accelerator.save_state(str(self.folder))
                self.wait()
            if recipe.saving == "resume" and step == 1:
                self.start()
                self.accelerator.load_state(str(self.folder))
        if recipe.saving == "model":
            self.accelerator.save_model(self.model, self.folder / "final")
        elif recipe.saving in ("pretrained", "by-rank-0"):
            self.save_pretrained(self.model, self.accelerator)
        self.finish(self.model)

    def start(self) -> None:
        recipe, model = self.recipe, self.build()
        if recipe.checkpointing == "gradient":
            model.gradient_checkpointing_enable({"use_reentrant": False})
        if recipe.route == "accelerate":
            self.prepare(model)
        else:
            early = self.make_optimizer(model.parameters()) if self.has("early-optimizer") else None
            self.model = model if self.alone else self.shard(model)
            self.optimizer = early or self.make_optimizer(self.model.parameters())
        if self.has("keeps-average"):
            self.average = AveragedModel(self.model)
        self.gauges.units.clear()
        for parameter in self.trainable() if self.has("steps-in-backward") and not self.alone else ():
            parameter.register_post_accumulate_grad_hook(functools.partial(_step, self.make_optimizer([parameter])))

    def prepare(self, model: Any) -> None:
        from accelerate import Accelerator

        if not self.alone:
            jobs.launch(self.recipe.fsdp, **self.settings())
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
        flags = recipe.strategy, "flat" * recipe.flat, "bf16" * recipe.bf16, "offload" * recipe.offload
        options = uneven_use.options(recipe.fsdp, flags)
        if recipe.wrap == "size":
            options["auto_wrap_policy"] = functools.partial(size_based_auto_wrap_policy, min_num_params=SIZE)
        if recipe.checkpointing == "activation":
            apply_activation_checkpointing(model, check_fn=lambda module: isinstance(module, blocks))
            blocks = (CheckpointWrapper,)
        return jobs.shard(recipe.fsdp, model, *((torch.nn.Identity,) if recipe.wrap == "none" else blocks), **options)

    def make_optimizer(self, parameters: Any) -> Any:
        parameters = [parameter for parameter in parameters if parameter.requires_grad]
        if self.recipe.optimizer == "sgd":
            return torch.optim.SGD(parameters, lr=0.1)
        if (kind := self.recipe.optimizer) == "adafactor":
            return tf.Adafactor(parameters, lr=0.01, scale_parameter=False, relative_step=False, **STEADY[kind])
        if kind == "adagrad":
            return torch.optim.Adagrad(parameters, lr=0.05, **STEADY[kind])
        if kind == "lamb":
            return optimizing.Lamb(parameters, lr=0.05)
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
                [v.flatten() for _, v in sorted(reference.weights(self.average).items())]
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
        casts = self.recipe.bf16 and self.alone and not self.accelerator
        with torch.autocast("cpu", torch.bfloat16, enabled=casts):
            batch = toys.on_device(models.batch(self.recipe, number, step))
            if self.has("calls-parts") and step != 1:
                batch["inputs_embeds"] = self.model.get_input_embeddings()(batch.pop("input_ids"))
            model = units.inner(self.model) if self.has("calls-inner") and step else self.model
            return model(**batch)["loss"].float()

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
        elif self.accelerator or self.recipe.fsdp == 1:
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
        # Where every pass gathers, a bare uneven loop hangs, with the import too. These are the two ways that work.
        needs_help = is_uneven and recipe.fsdp == 2 and recipe.strategy == "full" and not self.alone
        if needs_help and self.accelerator:
            from accelerate.data_loader import prepare_data_loader

            loader = prepare_data_loader(torch.utils.data.DataLoader(range(count)), even_batches=False)
            return self.accelerator.reduce(sum(self.loss(50 + int(number), 0) for number in loader), "sum")
        with fsdp_compat.gathered(self.model) if needs_help else contextlib.nullcontext():
            return self.total(sum(self.loss(50 + number, 0) for number in numbers))
