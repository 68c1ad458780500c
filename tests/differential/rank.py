"""Runs a drawn job on one rank, and compares what it got with what one process got."""

import hashlib
import itertools
import math
import os
from typing import Any

import torch

from fsdp_compat.scenarios import reference
from tests.differential import models
from tests.differential.loop import Loop
from tests.differential.recipe import SETTLED, Recipe
from tests.differential.script import comparable
from tests.differential.trainer import TrainerJob


def run(fields: dict[str, Any], wanted: str) -> dict[str, Any]:
    """The one-process run comes first, and leaves its results in the file `wanted`."""
    recipe, alone = Recipe(**fields), os.environ["WORLD_SIZE"] == "1"
    is_reference = not os.path.exists(wanted)
    script = (TrainerJob if recipe.by_trainer else Loop)(recipe, alone, is_reference)
    if alone:
        del os.environ["LOCAL_RANK"]
    script.gauges.start()
    script.run()
    got = {"weights": script.weights, "numbers": script.numbers, "files": script.files}
    if is_reference:
        torch.save(got, wanted)
        return {}
    want, start = torch.load(wanted), comparable(recipe, reference.weights(models.build(recipe)))
    numbers = [_relative(got["numbers"], {name: value}) for name, value in want["numbers"].items()]
    errors = {
        "weights": _distance(got["weights"], want["weights"]) / _distance(start, want["weights"]),
        "numbers": max(numbers, default=0),
        "files": _relative(got["files"], want["files"]),
    }
    # A weight's error is a share of how far training moved it, so rounding counts for more there.
    limits = {"weights": 0.2, "numbers": 0.05, "files": 0.02} if recipe.rounds else dict.fromkeys(errors, 1e-3)
    wrong = {part: error for part, error in errors.items() if not error <= limits[part]}
    steps = itertools.pairwise(script.gauges.steps[-SETTLED - 1 :])
    values = {
        f"{part}: {name}": v for part, named in (got | {"seen": script.seen}).items() for name, v in named.items()
    }
    bits = {name: _digest(value) for name, value in values.items()}
    # A file may hold a tied tensor under one of its names or under all.
    stored = sorted({bits.pop(name) for name in list(bits) if name.startswith("files: ")})
    return {
        "wrong": wrong,
        "traffic": script.gauges.traffic,
        "gathered": script.gauges.gathered,
        "bits": bits | {"files": stored},
        "cost": script.cost,
        "settled": [{name: after[name] - before[name] for name in after} for before, after in steps],
    }


def _digest(value: Any) -> str:
    if not torch.is_tensor(value):
        return repr(value)
    value = (value.to_local() if hasattr(value, "to_local") else value).detach().cpu()
    data = value.flatten().contiguous().view(torch.uint8).numpy().tobytes()
    return f"{value.dtype} {list(value.shape)} {hashlib.sha1(data).hexdigest()[:12]}"


def _distance(got: dict[str, Any], want: dict[str, Any]) -> float:
    total = 0.0
    for name, value in want.items():
        if name not in got or torch.as_tensor(got[name]).shape != torch.as_tensor(value).shape:
            return math.inf
        total += (torch.as_tensor(got[name]).cpu().double() - torch.as_tensor(value).double()).square().sum().item()
    return math.sqrt(total)


def _relative(got: dict[str, Any], want: dict[str, Any]) -> float:
    return _distance(got, want) / (_distance({name: 0 * value for name, value in want.items()}, want) or 1)
