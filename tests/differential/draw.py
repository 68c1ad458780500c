"""Draws a recipe from a seed. Each choice is among what the earlier ones allow, so somebody might write the job."""

import dataclasses
import functools
import importlib.util
import random
from pathlib import Path
from typing import Any

from tests.differential.recipe import Recipe

TRANSFORMERS = ("llama", "tied-llama", "t5", "bert", "llava")
PLAIN = ("plain", "tied-plain", "looking", "penalized", "normalizing", "two-tasks", "two-towers")
GENERATE = ("llama", "tied-llama", "t5")


def draw(seed: int) -> Recipe:
    """Even seeds give jobs that often meet a fault of stock's, and odd ones jobs that are mostly right on stock."""
    return (_careful if seed % 2 else _careless)(seed // 2)


def twin_of(seed: int) -> str | None:
    """How the job is run a second time."""
    return None if draw(seed).model in TRANSFORMERS else random.Random(f"twin {seed}").choice(["renamed", "sourceless"])


def _pick(dice: random.Random, **weights: float) -> str:
    return dice.choices(list(weights), list(weights.values()))[0].replace("_", "-")


def _careful(seed: int) -> Recipe:
    dice = random.Random(f"careful {seed}")
    pick, own = functools.partial(_pick, dice), _has_own_fsdp()
    route = pick(torch=6, accelerate=2.5, trainer=1.5, trainer_config=0.5, loaded=own, loaded_trainer=0.5 * own)
    raw, loaded, by_trainer = route == "torch", route.startswith("loaded"), "trainer" in route
    fsdp = 2 if loaded else dice.choice([1, 2] if route == "trainer-config" else [0, 1, 1, 2, 2])
    plain = {"plain": 1, "timed": 2, "dense_mixture": 1, "dead_branch": 1, "counting": 2 * by_trainer, "looking": 0.5}
    model = pick(llama=2, tied_llama=1) if loaded else pick(llama=2.5, tied_llama=0.5, bert=0.5, t5=0.5, **plain)
    known, hybrid = model in TRANSFORMERS, raw or loaded
    strategy = pick(full=4, zero2=3 * (not loaded), no_shard=fsdp == 1, hybrid=0.6 * hybrid) if fsdp else "none"
    ranks = 4 if strategy == "hybrid" else dice.choice([2, 2, 2, 2, 3] if fsdp else [1, 2, 2])
    sim = ranks > 1 and dice.random() < 0.6
    saving = pick(none=6, resume=not hybrid, model=by_trainer or not hybrid, pretrained=known and not (raw and fsdp))
    recipe = Recipe(
        route=route,
        model=model,
        fsdp=fsdp,
        ranks=ranks,
        strategy=strategy,
        flat=fsdp == 1 and dice.random() < 0.15,
        wrap=pick(named=6, default=2 * known * (not raw), by_hand=4 * raw * (fsdp == 2)) if fsdp else "none",
        bf16=dice.random() < (0.6 if model == "timed" else 0.15),
        accumulation=dice.choice([1, 1, 1, 2]),
        checkpointing=pick(none=8, gradient=known),
        lora=False,
        optimizer=pick(sgd=2, adam=2, fused=not sim, foreach=not by_trainer, logging=not by_trainer),
        evaluation=pick(none=1, between=1),
        saving=saving,
        sharded_files=fsdp > 0 and saving == "resume" and dice.random() < 0.5,
        habits=(),
        sim=sim,
        offload=False,
    )
    habits: list[str] = []
    possible = _right_habits(recipe)
    for _ in range(dice.choice([1, 2, 2, 3])):
        habits.append(habit := pick(**possible))
        clashing = {other for group in _CLASHES if habit in group for other in group}
        possible = {other: weight for other, weight in possible.items() if other not in {habit, *clashing}}
    optimizer = dice.choice(["lamb", "adafactor", "adam"]) if "steps-summoned" in habits else recipe.optimizer
    return dataclasses.replace(recipe, habits=tuple(sorted(habits)), optimizer=optimizer)


def _right_habits(recipe: Recipe) -> dict[str, float]:
    """The weight of each habit. Those that fit few jobs weigh more."""
    fsdp, loop, raw = recipe.fsdp, not recipe.by_trainer, recipe.route == "torch"
    is_plain, by_hand = recipe.model not in TRANSFORMERS, recipe.wrap == "by-hand"
    evaluates, goes_on = loop and recipe.evaluation == "between", loop and recipe.saving != "resume"
    return {
        "steps-summoned": 4 * (goes_on and fsdp == 1 and not recipe.flat and not recipe.bf16),
        "own-average": 1,
        "master-weights": 1.5 * (raw and not recipe.flat),
        "own-all-reduce": 1.5 * goes_on,
        "dummy-batches": 2 * evaluates,
        "local-shift": 2 * (raw and fsdp > 0),
        "teacher": raw,
        "inference-teacher": raw,
        "local-teachers": goes_on,
        "logs-on-one-rank": 1,
        "looks-up-on-one-rank": 6 * (evaluates and fsdp == 2 and recipe.strategy == "zero2" and not by_hand),
        "loads-too-few-rows": 0.7,
        "loads-other-keys": 0.4,
        "calls-functionally": float(not by_hand and recipe.route[:6] != "loaded" and (raw or fsdp < 2)),
        "evaluates-in-inference-mode": evaluates,
        "some-offloaded": 5 * (by_hand and recipe.sim and recipe.optimizer != "foreach"),
        "shards-columns": 3 * (by_hand and recipe.ranks != 3),
        "prefetches": 3 * by_hand,
        "counts-calls": 1,
        "sampler-without-length": 5 * (evaluates and recipe.route == "accelerate"),
        "autocasts": 4 * (raw and recipe.bf16),
        "compiles": 1.5 * (is_plain and not recipe.sim),
        "late-rank": 0.7 * (recipe.ranks > 1),
        "second-group": float(recipe.ranks > 1),
        "clips": 1.5,
        "generates": 2 * (recipe.model in GENERATE and fsdp != 1),
        "own-loss": 2 * (not loop and not is_plain),
        "hooks": 3 * (recipe.saving in ("resume", "model")),
    }


_CLASHES = (
    ("steps-summoned", "master-weights", "own-all-reduce"),
    ("teacher", "inference-teacher", "local-teachers"),
    ("loads-too-few-rows", "loads-other-keys"),
    ("dummy-batches", "sampler-without-length"),
    ("clips", "some-offloaded"),
    # On one process these would see every rank's shift.
    *(("local-shift", other) for other in ("clips", "own-average", "generates", "calls-functionally")),
    *(("local-shift", other) for other in ("steps-summoned", "looks-up-on-one-rank", "teacher", "inference-teacher")),
)


def _has_own_fsdp() -> bool:
    """Can `from_pretrained` shard? Importing transformers to ask would take seconds."""
    spec = importlib.util.find_spec("transformers")
    return bool(spec and spec.origin and Path(spec.origin).with_name("distributed").joinpath("fsdp.py").exists())


def _careless(seed: int) -> Recipe:
    dice = random.Random(seed)
    pick = functools.partial(_pick, dice)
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
