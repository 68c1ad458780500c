"""What the loop and the Trainer share: how a recipe sets up FSDP, saves, and keeps what is compared."""

import contextlib
import errno
import functools
import os
from pathlib import Path
from typing import Any

import torch
import torch.distributed as dist

from fsdp_compat import rig
from fsdp_compat.scenarios import jobs, reference, saving
from tests.differential import models, twins
from tests.differential.gauges import Gauges
from tests.differential.habits import HABITS
from tests.differential.recipe import Recipe

SIZE = 1500
# With their usual epsilon these turn a gradient that is only rounding into a full step.
STEADY: dict[str, dict[str, Any]] = {"adafactor": {"eps": (1e-6, 1e-3)}, "adagrad": {"initial_accumulator_value": 0.1}}
STRATEGIES = {"full": "FULL_SHARD", "zero2": "SHARD_GRAD_OP", "no-shard": "NO_SHARD"}


class Script:
    """One user's script. With `alone` it runs on one process, which takes every rank's batches."""

    def __init__(self, recipe: Recipe, alone: bool, is_reference: bool) -> None:
        self.recipe, self.alone, self.has = recipe, alone, recipe.habits.__contains__
        self.ranks = range(recipe.ranks) if alone else [rig.rank()]
        self.folder, self.gauges = rig.scratch() / "out", Gauges()
        self.is_reference = is_reference
        self.numbers: dict[str, Any] = {}
        self.files: dict[str, Any] = {}
        self.seen: dict[str, Any] = {}  # this rank's own values, which only the same rank of another run can match
        self.ignored: list[Any] = []  # the parameters that FSDP is to leave alone
        self.habits = [HABITS[name](self) for name in recipe.habits if name in HABITS]
        if recipe.optimizer == "torchao":
            torch.compiler.set_stance("force_eager")  # it would compile its step for every shape
        if self.has("no-rename"):
            os.rename = os.replace = functools.partial(_rename, os.replace, self.folder)

    def settings(self) -> dict[str, Any]:
        recipe, wrap = self.recipe, self.recipe.wrap
        policy = {"size": "SIZE_BASED_WRAP", "none": "NO_WRAP"}.get(wrap, "TRANSFORMER_BASED_WRAP")
        chosen: dict[str, Any] = {
            "auto_wrap_policy": policy,
            "state_dict_type": "SHARDED_STATE_DICT" if recipe.sharded_files else "FULL_STATE_DICT",
            "reshard_after_forward": recipe.strategy == "full" if recipe.fsdp == 2 else STRATEGIES[recipe.strategy],
            "activation_checkpointing": recipe.checkpointing == "activation",
        }
        if recipe.fsdp == 1:
            chosen |= {"use_orig_params": not recipe.flat, "sharding_strategy": STRATEGIES[recipe.strategy]}
        if recipe.offload:
            chosen["offload_params"] = True
        if wrap == "size":
            chosen["min_num_params"] = SIZE
        if wrap == "named":
            names = sorted(kind.__name__ for kind in models.block_classes(models.build(recipe)))
            chosen["transformer_cls_to_wrap"] = ",".join(names)
        return chosen

    def build(self) -> Any:
        model = models.build(self.recipe)
        if self.recipe.route.startswith("loaded") and not self.alone:
            model = self.load_sharded(model)
        for habit in self.habits:
            habit.built(model)
        if self.has("hooks"):
            model.register_buffer("loads", torch.zeros(()), persistent=False)
        if self.has("hooks") and not self.recipe.lora:
            model.register_load_state_dict_post_hook(_count_load)
        return model

    def load_sharded(self, model: Any) -> Any:
        from transformers.distributed import DistributedConfig

        rig.start()
        recipe, replicas = self.recipe, 2 if self.recipe.strategy == "hybrid" else 1
        options = {"dp_replicate_size": replicas} if replicas > 1 else {}
        layout = DistributedConfig(fsdp_size=recipe.ranks // replicas, fsdp_mixed_precision=recipe.bf16, **options)
        return type(model).from_pretrained(jobs.on_disk(model), distributed_config=layout).train()

    def join(self) -> None:
        """Meet the other ranks, with what `accelerate launch` would export."""
        if self.alone:
            return
        if self.recipe.fsdp and self.recipe.route in ("accelerate", "trainer"):
            jobs.launch(self.recipe.fsdp, **self.settings())
        rig.start()

    def end_step(self, model: Any, step: int) -> None:
        for habit in self.habits:
            habit.stepped(model, step)
        self.gauges.steps.append(self.gauges.totals())

    def total(self, value: Any) -> Any:
        """The sum over the ranks."""
        value = torch.as_tensor(value, dtype=torch.float32).to(rig.device(), copy=True)
        if not self.alone:
            dist.all_reduce(value)
        return value

    def wait(self) -> None:
        if not self.alone:
            dist.barrier()

    def generate(self, model: Any) -> None:
        """The scores of forced tokens, since a near tie would make chosen ones differ by rounding alone."""
        prompt = models.batch(self.recipe, 0)["input_ids"].to(rig.device())
        options = {"output_logits": True, "return_dict_in_generate": True, "prefix_allowed_tokens_fn": lambda *_: [5]}
        model.eval()
        # With `gather-for-generate` the user has asked for memory to be spent here.
        with self.gauges.paused() if self.has("gathers-to-generate") else contextlib.nullcontext():
            scores = model.generate(input_ids=prompt, max_new_tokens=3, **options).logits
        self.numbers["generated"] = torch.stack(scores)
        model.train()

    def save_pretrained(self, model: Any, accelerator: Any) -> None:
        if self.recipe.saving == "by-rank-0" and rig.rank():
            return
        if accelerator and self.recipe.saving == "pretrained":
            options = {"is_main_process": accelerator.is_main_process, "state_dict": accelerator.get_state_dict(model)}
            accelerator.unwrap_model(model).save_pretrained(str(self.folder / "final"), **options)
        else:
            model.save_pretrained(str(self.folder / "final"))

    def finish(self, model: Any) -> None:
        self.wait()
        self.gauges.is_on, self.cost = False, self.gauges.totals()
        self.seen["random"] = torch.rand(1)
        model = without_ddp(model)
        if self.recipe.saving not in ("none", "resume"):
            stored = saving.tensors_in(self.folder / "final")
            self.files |= {name: value for name, value in stored.items() if value.is_floating_point()}
            self.files = comparable(self.recipe, self.files)
        if self.has("hooks"):
            self.numbers["loads"] = model.loads.float()
        self.files |= {file.name: torch.tensor(len(file.read_text())) for file in self.folder.rglob("*.log")}
        with jobs.alone():
            self.weights = comparable(self.recipe, reference.weights(model))
        for habit in self.habits:
            habit.finished(model)


def without_ddp(model: Any) -> Any:
    return model.module if isinstance(model, torch.nn.parallel.DistributedDataParallel) else model


def comparable(recipe: Recipe, weights: dict[str, Any]) -> dict[str, Any]:
    """Packed values are no numbers."""
    return {twins.named_back(name): v for name, v in weights.items() if recipe.base == "none" or "lora_" in name}


def log_into(folder: Any) -> None:
    """What a hook or an override might keep beside a checkpoint."""
    if rig.rank() == 0:
        os.makedirs(folder, exist_ok=True)
        with Path(folder, "saves.log").open("a") as log:
            log.write(".")


def _count_load(module: Any, keys: Any) -> None:
    module.loads += 1


def _rename(rename: Any, bucket: Path, source: Any, *args: Any, **kwargs: Any) -> None:
    if Path(source).is_relative_to(bucket):
        raise OSError(errno.ENOSYS, "Function not implemented", str(source))
    rename(source, *args, **kwargs)
