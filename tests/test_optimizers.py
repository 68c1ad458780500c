"""Which optimizers are stepped on whole parameters, which are refused, and which are left alone."""

import warnings

import pytest
import torch
import torch.distributed as dist

import fsdp_compat
from fsdp_compat.features.optimizers.probing import Reach, reach_of
from fsdp_compat.features.optimizers.whole_step import stepped_whole
from fsdp_compat.selftest import rig
from fsdp_compat.selftest.scenarios import jobs, optimizing, qlora, toys


class Logging(torch.optim.AdamW):
    def step(self, closure=None):
        self.last = float(sum(p.grad.norm() for group in self.param_groups for p in group["params"]))
        return super().step(closure)


class Noisy(torch.optim.SGD):
    @torch.no_grad()
    def step(self):
        for parameter in self.param_groups[0]["params"]:
            parameter.add_(torch.randn_like(parameter) * parameter.grad.mean())


class Reducing(optimizing.Lamb):
    def step(self):
        dist.all_reduce(self.param_groups[0]["params"][0].grad.norm())


class Wrapping(optimizing.Lamb):
    def __init__(self, params, lr):
        super().__init__(params, lr)
        self.inner = torch.optim.SGD(params, lr)


class ByShape(optimizing.Lamb):
    def direction(self, parameter, moment):
        return super().direction(parameter, moment) if parameter.ndim > 1 else moment


def reaches():
    rig.start()
    kinds = {"logging": Logging, "noisy": Noisy, "reducing": Reducing, "wrapping": Wrapping, "lamb": optimizing.Lamb}
    kinds["by-shape"] = ByShape
    kinds["clipping"] = lambda params, lr: optimizing.Lamb(params, lr, clips=True)
    found, before = {}, torch.get_rng_state()
    for name, kind in kinds.items():
        params = [torch.nn.Parameter(torch.ones(5)) for _ in range(2)]
        optimizer = kind(params, lr=0.0)
        found[name] = reach_of(optimizer, dict(zip(params, (2, 1), strict=True)), torch.device("cpu")).name
        assert not optimizer.state and not hasattr(optimizer, "last") and all(p.eq(1).all() for p in params)
    assert torch.equal(before, torch.get_rng_state())
    return found


def test_the_probe_tells_how_far_an_update_reaches_and_leaves_no_trace(on_ranks):
    left_alone = dict.fromkeys(["logging", "noisy", "reducing", "wrapping"], Reach.ELEMENT.name)
    assert on_ranks(reaches)[0] == left_alone | {
        "lamb": Reach.VALUES.name,
        "by-shape": Reach.PARAMETER.name,
        "clipping": Reach.MODEL.name,
    }


def refusal(fsdp, kind, *flags):
    with pytest.raises(fsdp_compat.FsdpCompatError) as caught:
        optimizing.job(fsdp, kind, "raw", "late", *flags)
    return str(caught.value)


@pytest.mark.parametrize(
    ("job", "way_out"),
    [
        ((1, "clipping-own-lamb"), "Use FSDP2"),
        ((1, "adafactor", "flat"), "use_orig_params=True"),
        ((2, "clipping-own-numbers"), "full_tensor()"),
    ],
)
def test_what_cannot_be_right_is_refused_on_every_rank(on_ranks, job, way_out):
    assert all(way_out in message for message in on_ranks(refusal, *job))


@pytest.mark.stacks("latest", "v4.57")  # torch 2.7 adds the epsilon to each rank's part of the norm
def test_fsdp2_serves_an_optimizer_of_the_users_own(on_ranks):
    on_ranks(optimizing.job, 2, "own-lamb", "resume")


def test_fsdp2_serves_one_that_clips_by_the_global_norm(on_ranks):
    on_ranks(optimizing.job, 2, "clipping-own-lamb", "resume")


class TinyEpsilon(optimizing.Lamb):
    def direction(self, parameter, moment):
        if rig.rank() == 0:
            self.logged = moment.norm().item()
        return moment * (parameter.norm() / (moment.norm() + 1e-9))


class Orthogonal(optimizing.Lamb):
    def direction(self, parameter, moment):
        if moment.dim() != 2:
            return moment
        rough = (moment / moment.norm()).bfloat16()
        for _ in range(5):
            square = rough @ rough.T
            rough = 3.4445 * rough + (-4.775 * square + 2.0315 * square @ square) @ rough
        return rough.float()


def stepped_on_shards():
    rig.start()
    model = jobs.shard(2, toys.llama())
    return [not stepped_whole(kind(model.parameters(), 0.01)) for kind in (TinyEpsilon, Orthogonal, Logging, Noisy)]


@pytest.mark.stacks("latest", "v4.57")
@pytest.mark.parametrize("ranks", [2, 3])
def test_fsdp2_gathers_nothing_for_one_that_dtensors_serve(on_ranks, ranks):
    assert on_ranks(stepped_on_shards, ranks=ranks) == [[True] * 4] * ranks


def hooked_step():
    rig.start()
    model, calls = jobs.shard(1, toys.llama(), use_orig_params=True), []
    optimizer = optimizing.make("adafactor", model.parameters())
    first = next(model.parameters())
    optimizer.register_step_pre_hook(lambda *_: calls.append(first.sum().item()))
    optimizer.register_step_post_hook(lambda *_: calls.append(first.sum().item()))

    def closure():
        calls.append("closure")
        with torch.enable_grad():
            model(**toys.mine(toys.lm_batch(2))).loss.backward()
        return 7

    assert optimizer.step(closure) == 7
    return calls


def test_hooks_and_the_closure_run_once_around_a_whole_step(on_ranks):
    before, closure, after = on_ranks(hooked_step)[0]
    assert closure == "closure" and before != after


def groups_by_length():
    rig.start()
    model = jobs.shard(1, toys.llama(), use_orig_params=True)
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        matrices = [p for p in model.parameters() if len(p.shape) > 1]
        torch.optim.AdamW(
            [{"params": matrices, "weight_decay": 0.1}, {"params": model.parameters(), "weight_decay": 0}]
        )
    return " ".join(str(one.message) for one in caught)


def test_groups_that_could_not_be_mended_draw_a_warning(on_ranks):
    assert all("one parameter group is empty" in said for said in on_ranks(groups_by_length))


def flat_groups(decay):
    rig.start()
    model = jobs.shard(1, toys.llama(), use_orig_params=False)
    vectors, matrices = ([p for p in model.parameters() if (p.ndim > 1) == wanted] for wanted in (False, True))
    try:
        torch.optim.AdamW([{"params": vectors, "weight_decay": 0.0}, {"params": matrices, "weight_decay": decay}])
    except fsdp_compat.FsdpCompatError as error:
        return str(error)


def test_groups_that_would_split_a_flat_parameter_are_refused_if_their_decay_differs(on_ranks):
    assert all("use_orig_params=True" in message for message in on_ranks(flat_groups, 0.1))
    assert on_ranks(flat_groups, 0.0) == [None, None]


def dimensions():
    return [*{parameter.ndim for parameter in jobs.shard(1, toys.llama(), use_orig_params=True).parameters()}]


def test_code_that_builds_no_optimizer_sees_flat_slices(on_ranks):
    assert on_ranks(dimensions) == [[1], [1]]


def explained(storage):
    jobs.launch(2)
    model = toys.lora(qlora.load(jobs.on_disk(toys.llama(width=64)), storage, torch.bfloat16))
    return [finding.id for finding in fsdp_compat.explain(jobs.prepare(model, mixed_precision="bf16")[1]).findings]


@pytest.mark.stacks("clients")
@pytest.mark.parametrize(("storage", "finding"), [("uint8", "unsharded-base"), ("float16", "cast-base")])
def test_explain_names_a_base_that_is_whole_or_cast(on_ranks, storage, finding):
    assert on_ranks(explained, storage, env={"FSDP_COMPAT_DISABLE": "packed-weights"})[0] == [finding]
    assert on_ranks(explained, storage)[0] == []
