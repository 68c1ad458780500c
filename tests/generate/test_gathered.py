import contextlib
import gc
import os
import resource
import weakref
from unittest import mock

import psutil
import pytest
import torch
import torch.distributed as dist
from torch.distributed.fsdp import FullyShardedDataParallel as FSDP
from torch.distributed.fsdp import ShardingStrategy
from torch.utils._python_dispatch import TorchDispatchMode

import fsdp_compat
from fsdp_compat import FsdpCompatError, rig
from fsdp_compat.engine import versions
from fsdp_compat.features.generate import whole_model
from fsdp_compat.ranks import rendezvous
from fsdp_compat.scenarios import jobs, reference, sampling, toys
from fsdp_compat.scenarios.case import FSDP2

both = pytest.mark.parametrize("fsdp", [1, 2] if versions.matches(**FSDP2) else [1])


class Collectives(TorchDispatchMode):
    count = 0

    def __torch_dispatch__(self, operator, types, args=(), kwargs=None):
        self.count += "c10d" in str(operator)
        return operator(*args, **(kwargs or {}))


def ranks_apart(fsdp, kind):
    rig.start()
    want = sampling.samples(sampling.build(kind), kind)
    model = jobs.shard(fsdp, sampling.build(kind))
    with fsdp_compat.gathered(getattr(model, "module", model)), Collectives() as inside:
        assert sampling.whole_share(model) == 1
        copies = [weakref.ref(weight) for weight in model.parameters()]
        for _ in range(rig.rank()):
            assert sampling.samples(model, kind, synced_gpus=True) == want
            with fsdp_compat.gathered(model):
                assert sampling.samples(model, kind) == want
    assert inside.count == 0
    assert not any(copy() is not None for copy in copies)
    assert sampling.whole_share(model) == 0
    with Collectives() as outside:
        assert model.generate(**sampling.prompt(kind)).tolist() == want[0]
    assert outside.count > 0


@pytest.mark.stacks("latest", "v4.57", "v4.45", "oldest")
@both
@pytest.mark.parametrize(("kind", "ranks"), [("llama", 3), ("t5", 2)])
def test_ranks_are_independent_and_memory_returns(on_ranks, fsdp, kind, ranks):
    on_ranks(ranks_apart, fsdp, kind, ranks=ranks)


def between_steps(fsdp, variant):
    rig.start()
    options = sampling.bf16(fsdp)
    if variant == "zero2":
        options |= sampling.kept_after_forward(fsdp)
    elif variant == "hybrid":
        mesh = rig.mesh(2, 2)
        options |= (
            {"sharding_strategy": ShardingStrategy.HYBRID_SHARD, "device_mesh": mesh} if fsdp == 1 else {"mesh": mesh}
        )

    def generate(model):
        slow = model.generate(**sampling.prompt())
        with contextlib.suppress(KeyError), torch.inference_mode(), fsdp_compat.gathered(model):
            assert torch.equal(model.generate(**sampling.prompt()), slow)
            if rig.rank() == 0:
                model(**toys.mine(toys.lm_batch(4)))
                raise KeyError

    return sampling.expect_training_unchanged(fsdp, generate, **options)


@both
@pytest.mark.parametrize(("variant", "ranks"), [("full", 1), ("full", 2), ("zero2", 2), ("hybrid", 4)])
def test_training_goes_on_as_if_it_had_not_run(on_ranks, fsdp, variant, ranks):
    on_ranks(between_steps, fsdp, variant, ranks=ranks)


def precision_by_unit():
    from torch.distributed.fsdp import MixedPrecisionPolicy, fully_shard

    rig.start()
    torch.manual_seed(0)
    model = torch.nn.Sequential(*(torch.nn.Linear(8, 8) for _ in range(4)))
    policies = [{}, {"param_dtype": torch.bfloat16}, {"param_dtype": torch.bfloat16, "output_dtype": torch.float32}]
    for layer, policy in zip(model, policies, strict=False):
        fully_shard(layer, mesh=rig.mesh(), mp_policy=MixedPrecisionPolicy(**policy))
    fully_shard(model, mesh=rig.mesh())
    inputs, dtypes = torch.randn(2, 8, device=rig.device()), []
    with torch.no_grad():
        with fsdp_compat.gathered(model):
            model[1].register_forward_hook(lambda module, args, output: dtypes.append(output.dtype))
            inside = model(inputs)
        assert torch.equal(model(inputs), inside)
    assert dtypes == [torch.bfloat16] * 2


@pytest.mark.stacks("latest", "v4.57")
def test_each_unit_keeps_its_precision_and_a_hook_added_inside_stays(on_ranks):
    on_ranks(precision_by_unit)


@contextlib.contextmanager
def short_of_memory(room):
    if rig.has_gpu():
        torch.cuda.empty_cache()
        total = torch.cuda.get_device_properties(rig.device()).total_memory
        torch.cuda.set_per_process_memory_fraction((torch.cuda.memory_reserved() + room) / total)
        yield
        torch.cuda.set_per_process_memory_fraction(1.0)
    else:
        limits = resource.getrlimit(resource.RLIMIT_AS)
        resource.setrlimit(resource.RLIMIT_AS, (psutil.Process().memory_info().vms + room, limits[1]))
        yield
        resource.setrlimit(resource.RLIMIT_AS, limits)


def too_large(fsdp):
    rig.start()
    alone = toys.llama(vocab_size=600_000).to(rig.device()).eval()  # two tensors of 73 MiB
    want = alone.generate(**sampling.prompt())
    model = jobs.shard(fsdp, alone)
    gc.collect()
    with short_of_memory(20 * 2**20) if rig.rank() == 1 else contextlib.nullcontext():
        with pytest.raises(FsdpCompatError, match=r"does not fit in memory: it needs 147 MiB.*rank 1 could not"):
            with fsdp_compat.gathered(model):
                pass
    assert torch.equal(model.generate(**sampling.prompt()), want)


@both
def test_every_rank_hears_that_it_will_not_fit(on_ranks, fsdp):
    on_ranks(too_large, fsdp)


def host_is_full():

    rig.start()
    model = jobs.shard(1, sampling.build("llama"))
    assert 0 < whole_model.free_bytes(torch.device("cpu")) <= psutil.virtual_memory().total
    whole_model.free_bytes = lambda _: 2**30 * rig.rank()
    with pytest.raises(FsdpCompatError, match="rank 0 has 0 MiB free"), fsdp_compat.gathered(model):
        pass


@pytest.mark.skipif(rig.has_gpu(), reason="the ranks would gather on the GPU")
def test_cpu_ranks_stop_before_the_host_runs_out(on_ranks):
    on_ranks(host_is_full)


def misuse(fsdp):
    rig.start()
    batch = toys.lm_batch(4)
    model = jobs.shard(fsdp, sampling.build("llama"))
    with pytest.raises(FsdpCompatError, match="pass write=True"), fsdp_compat.gathered(model):
        for call in (model.state_dict, model.lm_head.state_dict, lambda: model.load_state_dict({})):
            with pytest.raises(FsdpCompatError, match="Save or load it outside"):
                call()
        with pytest.raises(FsdpCompatError, match="gradients cannot reach the shards"):
            model(**toys.mine(batch)).loss.backward()
        with FSDP.summon_full_params(model) if fsdp == 1 else contextlib.nullcontext(), torch.no_grad():
            model.lm_head.weight.data[7, 3] += 0.01
    model(**toys.mine(batch)).loss.backward()
    torch.optim.SGD(model.parameters(), lr=0.1).step()
    return reference.expect_weights(model, reference.sgd(sampling.build("llama"), batch))


@both
def test_misuse_is_reported_and_harms_nothing(on_ranks, fsdp):
    on_ranks(misuse, fsdp)


def on_rank_zero_only(fsdp):
    rig.start()
    model = jobs.shard(fsdp, sampling.build("llama"))
    if rig.rank() == 0:
        with mock.patch.dict(os.environ, {rendezvous.WAIT: "0.2"}):
            with pytest.raises(FsdpCompatError, match=r"generate was called on 1 of 2 ranks.*fsdp_compat.gathered"):
                model.generate(**sampling.prompt())
            with pytest.raises(FsdpCompatError, match="Enter the block on every rank"), fsdp_compat.gathered(model):
                pass
    dist.barrier()
    assert torch.equal(model.generate(**sampling.prompt()), sampling.build("llama").generate(**sampling.prompt()))


@both
def test_a_rank_that_is_alone_gets_an_error_and_no_hang(on_ranks, fsdp):
    on_ranks(on_rank_zero_only, fsdp)


def test_an_unsharded_model_is_left_alone():
    model = torch.nn.Linear(2, 2)
    with fsdp_compat.gathered(model) as same:
        assert same is model
        assert set(model.state_dict()) == {"weight", "bias"}
    assert not dist.is_initialized()


def test_only_a_model_is_accepted():
    with pytest.raises(TypeError, match="not a str"), fsdp_compat.gathered("gpt2"):
        pass
