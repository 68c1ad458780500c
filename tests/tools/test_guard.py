"""Each of the guard's errors, planted on real ranks; healthy jobs, and those that patches make right, raise none."""

import sys
import threading
import time
import warnings

import pytest
import torch
import torch.distributed as dist
from torch import nn

import fsdp_compat
import stacks
from fsdp_compat import FsdpCompatError, rig
from fsdp_compat.engine import versions
from fsdp_compat.rig.launcher import Job
from fsdp_compat.scenarios import jobs, reference, toys
from fsdp_compat.scenarios.case import FSDP2, FSDP2_TRAINER, cases_of

ON = {"FSDP_COMPAT_GUARD": "1"}
STOCK = ON | {"FSDP_COMPAT_DISABLE": "all"}
BOTH = [1, 2] if versions.matches(**FSDP2) else [1]


class Stack(nn.Module):
    def __init__(self):
        super().__init__()
        torch.manual_seed(0)
        self.first, self.last = nn.Parameter(torch.rand(8)), nn.Parameter(torch.rand(8))
        self.layers = nn.ModuleList(nn.Linear(8, 8) for _ in range(3))

    def forward(self, order=(0, 1, 2), scale="first"):
        hidden = torch.ones(2, 8, device=rig.device())
        for index in order:
            hidden = self.layers[index](hidden)
        return (hidden * getattr(self, scale)).sum()


def error_of(action, *args):
    """The guard's message, or None."""
    try:
        action(*args)
    except FsdpCompatError as error:
        return str(error)


def sharded(fsdp, **options):
    return jobs.shard(fsdp, Stack(), nn.Linear, **options)


def assert_all_say(messages, *phrases):
    for message in messages:
        assert all(phrase in (message or "") for phrase in phrases), message


def wrap_differently(fsdp, fault):
    model = Stack()
    if rig.rank() == 0:
        pass
    elif fault == "shape":
        model.layers[1] = nn.Linear(8, 9)
    elif fault == "dtype":
        model.layers[1].double()
    elif fault == "frozen":
        model.layers[1].requires_grad_(False)
    elif fault == "missing":
        model.layers[1].bias = None
    elif fault == "tie":
        model.last = model.first
    elif fault == "units":
        del model.layers[2]
    elif fault == "version":
        real = versions.version_text
        versions.version_text = lambda name: "0.1" if name == "accelerate" else real(name)
    elif fault == "patch":
        fsdp_compat.undo("ties-from-rank-zero")
    options = {"sync_module_states": fault != "tie"} if fsdp == 1 else {}  # with it, rank 0's ties hold everywhere
    return error_of(lambda: jobs.shard(fsdp, model, nn.Linear, **options))


@pytest.mark.parametrize("fsdp", BOTH)
@pytest.mark.parametrize(
    ("fault", "words"),
    [
        ("shape", "weight: float32[8, 8] on rank 0; float32[9, 8] on rank 1"),
        ("dtype", "float64[8, 8] on rank 1"),
        ("frozen", "float32[8, 8] frozen on rank 1"),
        ("missing", "bias: float32[8] on rank 0; absent on rank 1"),
        ("tie", "last: float32[8] on rank 0; tied to first on rank 1"),
        ("units", "rank 1: wraps Stack"),
        ("version", "0.1 on rank 1"),
        ("patch", "patch ties-from-rank-zero: active on rank 0; inactive on rank 1"),
    ],
)
def test_ranks_that_wrap_different_things_are_told_how(on_ranks, fsdp, fault, words):
    assert_all_say(on_ranks(wrap_differently, fsdp, fault, env=ON), words)


def seed_by_rank(fsdp, own_seed):
    torch.manual_seed(rig.rank() * own_seed)
    with warnings.catch_warnings(record=True) as caught:
        jobs.shard(fsdp, nn.Linear(8, 8))
    return any("different values of weight" in str(warning.message) for warning in caught)


@pytest.mark.parametrize("fsdp", BOTH)
@pytest.mark.parametrize("own_seed", [True, False])
def test_different_values_draw_a_warning(on_ranks, fsdp, own_seed):
    assert on_ranks(seed_by_rank, fsdp, own_seed, env=ON) == [own_seed, False]


def swap_units(fsdp):
    model = sharded(fsdp)
    model((0, 1, 2)).backward()
    return error_of(model, (0, 2, 1) if rig.rank() == 1 else (0, 1, 2))


@pytest.mark.stacks("latest", "v4.57", "oldest")
@pytest.mark.parametrize("fsdp", BOTH)
def test_entering_different_units_of_equal_size(on_ranks, fsdp):
    messages = on_ranks(swap_units, fsdp, env=STOCK, ranks=3)
    assert_all_say(messages, "ranks 0, 2: enters layers.1 (Linear)", "rank 1: enters layers.2 (Linear) at test_guard")


def use_other_parameters():
    return error_of(sharded(2)(scale=["first", "last"][rig.rank()]).backward)


def test_reducing_different_gradients(on_ranks):
    messages = on_ranks(use_other_parameters, env=STOCK)
    assert_all_say(messages, "the gradient of last: missing on rank 0; present on rank 1")


def save_on_rank_0(fsdp):
    from torch.distributed.checkpoint.state_dict import StateDictOptions, get_model_state_dict

    model = sharded(fsdp)
    model().backward()
    if rig.rank() == 0:
        return error_of(lambda: get_model_state_dict(model, options=StateDictOptions(full_state_dict=True)))
    return error_of(dist.barrier)


@pytest.mark.long
@pytest.mark.parametrize("fsdp", BOTH)
def test_saving_on_one_rank_while_the_other_waits(on_ranks, fsdp):
    assert_all_say(on_ranks(save_on_rank_0, fsdp, env=STOCK), "rank 0: gathers", "rank 1: calls barrier at test_guard")


def arrive_late(fsdp):
    model = sharded(fsdp)
    dist.barrier()
    if rig.rank() == 1:
        while not (rig.scratch() / "gave-up").exists():
            time.sleep(0.01)
    message = error_of(model)
    (rig.scratch() / "gave-up").touch()
    return message


@pytest.mark.long
@pytest.mark.parametrize(("fsdp", "env"), [(1, STOCK), (2, ON)])
def test_a_late_rank_is_named(on_ranks, fsdp, env):
    messages = on_ranks(arrive_late, fsdp, env=env | {"FSDP_COMPAT_GUARD_TIMEOUT": "1.5"})
    assert_all_say(messages, "rank 1 has not arrived after 1.5 s, while rank 0", "Stack")


def run_out_of_batches():
    model = sharded(2)
    model().backward()
    return error_of(model) if rig.rank() == 0 else dist.destroy_process_group()


@pytest.mark.long
def test_a_rank_that_has_left_is_not_waited_for(on_ranks):
    message, _ = on_ranks(run_out_of_batches, env=ON, timeout=30)
    assert message.startswith("rank 1 has destroyed its process group, while rank 0")


@pytest.mark.parametrize("value", ["soon", "0", "nan"])
def test_a_bad_timeout_stops_the_job_at_once(launcher, value):
    outcome = launcher.run(Job("os:getpid", env=ON | {"FSDP_COMPAT_GUARD_TIMEOUT": value}))
    assert "FSDP_COMPAT_GUARD_TIMEOUT must be a number of seconds above 0" in outcome.detail


def healthy_trainer(fsdp):
    jobs.launch(fsdp)
    model, batch = toys.llama(tied=True), toys.lm_batch(4)
    want = reference.adam(model, batch)
    trainer = jobs.trainer(model, batch, save_strategy="steps", save_steps=4)
    trainer.train()
    trainer.evaluate()
    return reference.expect_weights(trainer.model_wrapped, want)


@pytest.mark.stacks(*stacks.PINS)
@pytest.mark.parametrize("fsdp", [1, 2] if versions.matches(**FSDP2_TRAINER) else [1])
def test_a_healthy_trainer_is_left_alone(on_ranks, fsdp):
    on_ranks(healthy_trainer, fsdp, env=ON | {"FSDP_COMPAT_STRICT": "1"})


def communicate_in_the_background():
    model, side = sharded(2), dist.new_group(backend="gloo")
    saver = threading.Thread(target=dist.barrier, args=(side,))
    steps = [saver.start, lambda: model().backward()]
    for step in reversed(steps) if rig.rank() else steps:
        step()
    saver.join()


def test_a_background_thread_may_communicate_out_of_turn(on_ranks):
    on_ranks(communicate_in_the_background, env=ON, timeout=30)


@pytest.mark.long
@pytest.mark.parametrize(
    "patch_id", ["skipped-units", "skipped-units-fsdp1", "unused-parameters", "sharded-generate", "tied-meta-init"]
)
def test_a_job_that_a_patch_makes_right_raises_nothing(on_ranks, patch_id):
    case = cases_of(patch_id)[0]
    on_ranks(case.job, *case.args, ranks=case.ranks, env=case.patched(patch_id).env | ON)


def generate_on_rank_0(fsdp):
    model, ids = jobs.shard(fsdp, toys.llama().eval()), toys.tokens(1).to(rig.device())
    with fsdp_compat.gathered(model):
        tokens = model.generate(ids, max_new_tokens=3) if rig.rank() == 0 else None
    model(**toys.mine(toys.lm_batch(2))).loss.backward()
    return tokens is None or tokens.equal(toys.llama().to(rig.device()).generate(ids, max_new_tokens=3))


@pytest.mark.parametrize("fsdp", BOTH)
def test_ranks_are_independent_inside_gathered(on_ranks, fsdp):
    assert on_ranks(generate_on_rank_0, fsdp, env=ON) == [True, True]


def guard_is_loaded():
    sharded(1)().backward()
    return "fsdp_compat.tools.guard" in sys.modules


def test_off_it_is_not_even_imported(on_ranks):
    assert on_ranks(guard_is_loaded) == [False, False]
    assert on_ranks(guard_is_loaded, env=ON) == [True, True]
