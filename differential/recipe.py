"""What a job does, drawn from a seed."""

import dataclasses
import importlib.util
import random
from dataclasses import dataclass
from typing import Any

TRANSFORMERS = ("llama", "tied-llama", "t5", "bert", "llava")
PLAIN = ("plain", "tied-plain", "looking", "penalized", "normalizing", "two-tasks", "two-towers")
GENERATE = ("llama", "tied-llama", "t5")


@dataclass(frozen=True)
class Recipe:
    route: str  # torch, accelerate, trainer (set up by the launcher) or trainer-config (by fsdp_config)
    model: str
    fsdp: int
    ranks: int
    strategy: str
    flat: bool  # FSDP1's use_orig_params=False
    wrap: str
    bf16: bool
    accumulation: int
    checkpointing: str
    lora: bool
    optimizer: str
    evaluation: str
    saving: str
    sharded_files: bool
    habits: tuple[str, ...]
    sim: bool  # the ranks use the simulated accelerator
    offload: bool
    base: str = "none"  # how a LoRA job's base is quantized

    @property
    def by_trainer(self) -> bool:
        return self.route.startswith("trainer")

    @property
    def rounds(self) -> bool:
        """Does the result depend on how the batch or the optimizer's state is cut?"""
        return self.bf16 or self.base == "int8" or self.optimizer in ("bnb", "torchao")

    def unrounded(self) -> "Recipe":
        """The same job with none of that, so that a small fault shows."""
        optimizer = "adam" if self.optimizer in ("bnb", "torchao") else self.optimizer
        return dataclasses.replace(
            self, bf16=False, optimizer=optimizer, base="float32" if self.base == "int8" else self.base
        )

    def __str__(self) -> str:
        shown = {name: value for name, value in vars(self).items() if value and value != "none"}
        shown["habits"] = ",".join(self.habits)
        return " ".join(name if value is True else f"{name}={value}" for name, value in shown.items() if value)


def draw(seed: int) -> Recipe:
    """Each choice is among what the earlier ones allow, so that the job is one that somebody might write."""
    dice = random.Random(seed)

    def pick(**weights: float) -> str:
        return dice.choices(list(weights), list(weights.values()))[0].replace("_", "-")

    route, fsdp = pick(torch=4, accelerate=3, trainer=2, trainer_config=1), dice.choice([1, 2])
    raw, by_trainer = route == "torch", route.startswith("trainer")
    model = dice.choice(TRANSFORMERS if dice.random() < 0.55 else PLAIN[: 5 if by_trainer else None])
    known = model in TRANSFORMERS
    strategy = pick(full=4, zero2=3, no_shard=fsdp == 1, hybrid=raw * 1.5)
    wrap = pick(named=4, default=3 * (not raw), size=2 * (fsdp == 1 or not raw), none=1.5)
    lora = model not in ("llava", "penalized") and dice.random() < 0.25
    flat = fsdp == 1 and (by_trainer or not lora) and dice.random() < 0.25
    accumulation, keeps = dice.choice([1, 1, 2]), strategy in ("zero2", "no-shard") or wrap == "none"
    whole = strategy == "no-shard"
    saving = pick(none=4, resume=4 * (not raw), model=2 * (not raw), pretrained=2 * known, by_rank_0=6 * known * whole)
    evaluation = pick(none=3, between=3, first=1, before_step=not by_trainer, uneven=3 * keeps * (not by_trainer))
    sharded_files = saving != "none" and not raw and dice.random() < 0.35
    possible = {
        "unused-head": not lora,
        "clips": True,
        "clips-by-torch": not by_trainer,
        "edits-gradients": not by_trainer,
        "skips-a-batch": not by_trainer,
        "uneven-micro-batches": raw and accumulation > 1 and strategy in ("zero2", "no-shard", "hybrid"),
        "steps-in-backward": raw and fsdp == 2 and accumulation == 1 and evaluation != "before-step",
        "averages-weights": raw and evaluation in ("between", "uneven") and (fsdp == 1 or not keeps),
        "reads-head": raw and fsdp == 2 and model.endswith("llama") and evaluation != "none",
        "generates": model in GENERATE,
        "own-loss": by_trainer and known,
        "own-save": by_trainer and (saving == "model" or (saving == "resume" and not sharded_files)),
        "hooks": saving in ("resume", "model"),
        "no-rename": saving != "none" and not sharded_files,  # torch's own writer renames
    }
    habits = [habit for habit, fits in possible.items() if fits and dice.random() < _CHANCES.get(habit, 0.4)]
    if "steps-in-backward" in habits:  # no gradient is left to work on
        habits = [habit for habit in habits if not habit.startswith(("clips", "edits"))]
    ranks = 4 if strategy == "hybrid" else dice.choice([2, 2, 2, 3])
    bf16 = dice.random() < (0.6 if model == "normalizing" else 0.2)
    if bf16 and "averages-weights" in habits:  # rounding would hide a stale copy
        habits.remove("averages-weights")
    if model == "tied-plain" and by_trainer and saving != "none":  # Trainer cannot save an undeclared tie
        model = "plain"
    if model == "llava" and by_trainer and saving == "resume":  # on one process, transformers 4.57 loses its weights
        model = "llama"
    recipe = Recipe(
        route=route,
        model=model,
        fsdp=fsdp,
        ranks=ranks,
        strategy=strategy,
        flat=flat,
        wrap=wrap,
        bf16=bf16,
        accumulation=accumulation,
        checkpointing=pick(none=5, activation=1.5 * (wrap != "none"), gradient=known * 1.5),
        lora=lora,
        optimizer=pick(sgd=1, adam=1),
        evaluation=evaluation,
        saving=saving,
        sharded_files=sharded_files,
        habits=tuple(habits),
        sim=(sim := dice.random() < 0.5),
        offload=sim and dice.random() < 0.4,
    )
    return _with_uses(recipe, random.Random(-1 - seed))


def _with_uses(recipe: Recipe, dice: random.Random) -> Recipe:
    """Other optimizers, a quantized base, and uses of the model beside its forward pass."""
    loop, is_llama, habits = not recipe.by_trainer, recipe.model.endswith("llama"), list(recipe.habits)
    is_simple = not {"steps-in-backward", "uneven-micro-batches"} & {*habits}
    has_bits = bool(importlib.util.find_spec("bitsandbytes")) and not recipe.sim  # its kernels know no simulation
    changes: dict[str, Any] = {}
    if is_simple and dice.random() < (0.6 if has_bits else 0.3):
        kinds = ["adafactor", "adagrad", "groups", *["lamb"] * loop, *["bnb", "torchao"] * 2 * has_bits]
        changes["optimizer"] = dice.choice(kinds)
    if has_bits and is_llama and "unused-head" not in habits and dice.random() < 0.7:
        changes |= {"base": dice.choice(["uint8", "float16", "bfloat16", "float32", "int8"]), "lora": True}
        habits = [habit for habit in habits if habit not in ("reads-head", "averages-weights")]
    is_quantized = "base" in changes
    possible = {
        "early-optimizer": recipe.route == "torch" and is_simple,
        "calls-parts": loop and is_llama and is_simple,
        "calls-inner": loop and recipe.fsdp == 1 and is_simple,
        "retains-graph": loop and is_simple and recipe.checkpointing == "none",
        "keeps-average": loop and not is_quantized and recipe.saving != "resume",
        "edits-whole": loop and not is_quantized,
        "loads-whole": loop and not is_quantized and recipe.fsdp == 2,
        "gathers-to-generate": "generates" in habits,
        "merges": loop and recipe.lora and not is_quantized,
    }
    habits += [habit for habit, fits in possible.items() if fits and dice.random() < _CHANCES.get(habit, 0.08)]
    return dataclasses.replace(recipe, habits=tuple(habits), **changes)


# Those that are often wrong on stock are rarer, since harm can show only in a job that was right.
_CHANCES = {
    "unused-head": 0.15,
    "clips": 0.25,
    "clips-by-torch": 0.1,
    "edits-gradients": 0.2,
    "skips-a-batch": 0.1,
    "generates": 0.2,
    "uneven-micro-batches": 0.7,
    "calls-parts": 0.3,
    "merges": 0.3,
    "gathers-to-generate": 0.5,
}
