"""After a job, `undo` leaves nothing of this package on the user's objects, and they go on working."""

import contextlib
import dataclasses
import gc
import types

import pytest
import torch
import transformers as tf
from accelerate import Accelerator

import fsdp_compat
from fsdp_compat import rig
from fsdp_compat.engine.overriding import intercept
from fsdp_compat.engine.slots import _Placed
from fsdp_compat.scenarios import jobs, optimizing, reference, toys
from fsdp_compat.scenarios.case import cases_of, scenario_modules

RUNTIME = tuple(f"fsdp_compat.{layer}." for layer in ("engine", "fsdp", "ranks", "features", "patches"))


def is_ours(value):
    if isinstance(value, str):
        return value.startswith("_fsdp_compat")
    owner = value if isinstance(value, (type, types.FunctionType)) else type(value)
    return f"{owner.__module__}.".startswith(RUNTIME)


def traces(objects):
    """Each attribute name, function or instance of ours that these objects lead to, with the classes on the way."""
    found, seen, waiting = set(), set(), [(one, "") for one in objects if not is_ours(one)]
    while waiting:
        value, path = waiting.pop()
        if id(value) in seen or isinstance(value, (types.ModuleType, types.FrameType)):
            continue
        seen.add(id(value))
        if isinstance(value, _Placed) and value.inner is value.original:
            continue  # a library has stored a function that was wrapped then, and it now calls only the original
        if is_ours(value):
            found.add(f"{path[-80:]}: {value!r:.100}")
        elif isinstance(value, types.FunctionType):
            waiting += [(cell, f"{path}/{value.__name__}") for cell in value.__closure__ or ()]
        elif not isinstance(value, type):
            inside = [
                *gc.get_referents(value),
                *getattr(value, "__dict__", ()),
                *(value if type(value) is dict else ()),
            ]
            waiting += [(inner, f"{path}/{type(value).__name__}") for inner in inside]
    return sorted(found)


def keeping_objects():
    made = []

    def keep(original, self, /, *args, **kwargs):
        original(self, *args, **kwargs)
        made.append(self)

    for kind in (torch.nn.Module, torch.optim.Optimizer, Accelerator, tf.Trainer):
        intercept(kind, "__init__", keep)
    return made


def left_by_a_case(patch_id, name):
    made, case = keeping_objects(), next(case for case in cases_of(patch_id) if case.name == name)
    with contextlib.suppress(rig.Wrong):  # a job that measures memory notices that its objects are kept
        case.job(*case.args)
    fsdp_compat.undo()
    return traces(made)


@pytest.mark.long
@pytest.mark.parametrize("patch_id", scenario_modules())
def test_nothing_is_left_after_a_patch_has_acted(launcher, patch_id):
    case = next((case for case in cases_of(patch_id) if case.runnable and not case.needs_device), None)
    if case is None:
        pytest.skip("no case runs here")
    job = dataclasses.replace(case.patched(patch_id), function=left_by_a_case, args=(patch_id, case.name))
    outcome = launcher.run(job)
    assert outcome.right, f"{outcome}\n{outcome.log}"
    assert not outcome.values[0], "\n".join(outcome.values[0])


def left_by_trainer(fsdp):
    made = keeping_objects()
    jobs.launch(fsdp, activation_checkpointing=True)
    options = {"bf16": True, "max_grad_norm": 1.0, "save_strategy": "steps", "save_steps": 2}
    trainer = jobs.trainer(toys.lora(toys.llama(tied=True)), toys.lm_batch(4), **options)
    trainer.train()
    trainer.evaluate()
    trainer.model.generate(input_ids=toys.tokens(1).to(rig.device()), max_new_tokens=2)
    trainer.save_model()
    before = traces(made)
    fsdp_compat.undo()
    return len(before), traces(made)


@pytest.mark.quick
@pytest.mark.parametrize("fsdp", [1, 2])
def test_nothing_is_left_after_a_trainer_job(on_ranks, fsdp):
    for before, after in on_ranks(left_by_trainer, fsdp):
        assert before and not after, "\n".join(after)


def switches_between_steps(fsdp):
    batch, model = toys.lm_batch(4), jobs.shard(fsdp, toys.llama())
    optimizer = torch.optim.SGD(model.parameters(), lr=0.1)
    for switch in (fsdp_compat.undo, fsdp_compat.apply):
        optimizing.train(model, optimizer, toys.mine(batch), 1)
        switch()
    model(**toys.mine(batch)).loss.backward()
    with torch.no_grad():
        model(**toys.mine(batch))  # on stock, the root stays gathered and goes stale
    optimizer.step()
    optimizer.zero_grad()
    optimizing.train(model, optimizer, toys.mine(batch), 1)
    reference.expect_weights(model, reference.sgd(toys.llama(), batch, steps=4))
    with torch.no_grad():
        return list(model.model.layers[0].mlp(torch.ones(1, 32, device=rig.device())).shape)


@pytest.mark.parametrize("fsdp", [1, 2])
def test_a_model_trains_on_without_the_patches_and_gets_them_back(on_ranks, fsdp):
    assert on_ranks(switches_between_steps, fsdp) == [[1, 32]] * 2
