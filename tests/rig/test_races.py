"""The simulated accelerator fails a job that a real card would be free to get wrong."""

import contextlib
import itertools

import pytest
import torch
import torch.distributed as dist
from torch import nn
from transformers import TrainerCallback

from fsdp_compat import rig
from fsdp_compat.engine import versions
from fsdp_compat.rig.launcher import Job
from fsdp_compat.scenarios import jobs, toys, uneven_use

pytestmark = [
    pytest.mark.usefixtures("device"),
    pytest.mark.stacks("latest", "v4.57"),
    pytest.mark.skipif(rig.has_gpu(), reason="on a GPU a race may go either way"),
]


def ones():
    return torch.ones(4, device=rig.device())


def read_without_waiting(is_mended):
    values, side = ones(), torch.sim.Stream()
    if is_mended:
        side.wait_stream(torch.sim.current_stream())
    with torch.sim.stream(side):
        values.sum()


def reduce_without_waiting(is_mended):
    rig.start()
    values, side = ones(), torch.sim.Stream()
    side.wait_stream(torch.sim.current_stream())
    with torch.sim.stream(side):
        dist.all_reduce(values)
        reduced = side.record_event()
    if is_mended:
        torch.sim.current_stream().wait_event(reduced)
    values.sum()


def free_without_recording(is_mended):
    values, side = ones(), torch.sim.Stream()
    side.wait_stream(torch.sim.current_stream())
    with torch.sim.stream(side):
        values.sum()
    if is_mended:
        values.record_stream(side)
    del values
    ones()


def read_pinned_early(is_mended):
    pinned = torch.ones(4).pin_memory().copy_(ones(), non_blocking=True)
    if is_mended:
        torch.sim.synchronize()
    rig.expect(pinned.sum() == 4, f"the sum is {pinned.sum()}")


def refill_pinned_early(is_mended):
    pinned = torch.ones(4).pin_memory()
    values = pinned.to(rig.device(), non_blocking=True)
    if is_mended:
        torch.sim.current_stream().synchronize()
    pinned.zero_()
    values.tolist()


def catch_the_error(is_mended):
    with contextlib.suppress(RuntimeError):
        read_without_waiting(is_mended)
    torch.sim.synchronize()
    ones()


PLANTED = {
    read_without_waiting: "on stream 1 reads what aten::fill_ on stream 0 writes",
    reduce_without_waiting: "reads what c10d::allreduce_ on stream 1 writes",
    free_without_recording: "no record_stream",
    read_pinned_early: "the sum is nan",
    refill_pinned_early: "pinned memory that the host changed",
    catch_the_error: "no wait between them",
}


@pytest.mark.long
@pytest.mark.parametrize("job", PLANTED)
def test_a_planted_race_fails_and_its_mended_twin_passes(launcher, on_ranks, job):
    outcome = launcher.run(Job(job, (False,), ranks=1, needs_device=True))
    assert not outcome.right and PLANTED[job] in outcome.detail, f"{outcome}\n{outcome.log}"
    on_ranks(job, True, ranks=1, needs_device=True)


def queued_in_last_step(fsdp):
    """Kernels that the host has not waited for, once the optimizer's are issued."""
    queued = []

    class Gauge(TrainerCallback):
        def on_optimizer_step(self, *args, **kwargs):
            queued.append(torch.sim.queued_kernels())

    jobs.launch(fsdp)
    options = {"max_steps": 5, "max_grad_norm": 1.0, "logging_nan_inf_filter": False}  # the filter reads the loss
    trainer = jobs.trainer(toys.llama(), toys.lm_batch(2), **options)
    trainer.add_callback(Gauge())
    with torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CPU]) as profile:
        trainer.train()
    kernel = "aten::_fused_adamw_" if versions.matches(torch=versions.Range("2.8")) else "aten::_foreach_addcdiv_"
    assert kernel in {event.name for event in profile.events()}
    return queued[-1]


@pytest.mark.long
@pytest.mark.parametrize("fsdp", [1, 2])
def test_a_settled_step_takes_a_gpus_optimizer_and_keeps_the_queue_as_full_as_on_stock(on_ranks, fsdp):
    sides = ({"FSDP_COMPAT_DISABLE": "all"}, {})
    stock, patched = (on_ranks(queued_in_last_step, fsdp, env=env, needs_device=True)[0] for env in sides)
    assert patched >= stock > 0


class Towers(nn.Module):
    def __init__(self):
        super().__init__()
        self.main, self.tower = uneven_use.Routed(), uneven_use.Mixture()
        self.spare_head = nn.Linear(uneven_use.WIDTH, 1)

    def forward(self, x, route, image=None):
        return self.main(x if image is None else x + self.tower(image, route), route)


def growth_of_the_queue(fsdp):
    """For each job, the kernels that each settled step adds to the queue. A step that drains it adds none."""
    rig.start()
    x, everything = torch.ones(3, uneven_use.WIDTH, device=rig.device()), list(range(uneven_use.EXPERTS))
    uneven = [0] if rig.rank() else everything
    runs = {  # the model, and its arguments in the first step and in the others
        "all use everything": (uneven_use.Routed, (everything,), (everything,)),
        "no rank uses an expert": (uneven_use.Routed, ([0, 1, 2],), ([0, 1, 2],)),
        "all run a tower and no head": (Towers, (everything, x), (everything, x)),
        "all skip a tower": (Towers, (everything,), (everything,)),
        "one has idle experts": (uneven_use.Routed, (uneven,), (uneven,)),
        "one has idle experts later": (uneven_use.Routed, (everything,), (uneven,)),
        "each has other idle experts": (uneven_use.Routed, ([rig.rank()],), ([rig.rank()],)),
        "one has idle experts in the only unit": (uneven_use.Routed, (uneven,), (uneven,)),
    }
    options = {"use_orig_params": True, "limit_all_gathers": False} if fsdp == 1 else {}  # the limit waits by design
    growth = {}
    for name, (kind, first, later) in runs.items():
        block = nn.Identity if name.endswith("only unit") else uneven_use.Mixture
        model, queued = jobs.shard(fsdp, kind(), block, **options), []
        for step in range(7):
            model(x, *(later if step else first))["loss"].backward()
            model.zero_grad()
            queued.append(torch.sim.queued_kernels())
        growth[name] = [after - before for before, after in itertools.pairwise(queued[4:])]
    return growth


@pytest.mark.parametrize("fsdp", [1, 2])
def test_no_vote_drains_the_queue_in_a_settled_step(on_ranks, fsdp):
    for growth in on_ranks(growth_of_the_queue, fsdp, needs_device=True):
        assert [name for name, added in growth.items() if min(added) <= 0] == []
