"""Every way to save a model writes what one process would."""

import errno
import gc
from unittest import mock

import pytest
import torch
import torch.distributed as dist
import transformers as tf
from torch.distributed.fsdp import FlatParameter
from torch.distributed.fsdp import FullyShardedDataParallel as FSDP
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_flatten

from fsdp_compat import FsdpCompatError, rig
from fsdp_compat.scenarios import jobs, reference, sampling, saving, toys
from tests.differential.gauges import Gauges


def every_way(fsdp, flags):
    saving.launch(fsdp, flags)
    trainer = saving.trainer(flags, max_steps=2)
    trainer.train()
    trainer.evaluate()  # leaves the root gathered, in the precision that it computes in
    accelerator, model = trainer.accelerator, trainer.model
    want = reference.adam(saving.build(flags), saving.batch(flags), 2)
    ways = {
        "trainer": trainer.save_model,
        "wrapped": model.save_pretrained,
        "unwrapped": lambda folder: accelerator.unwrap_model(model).save_pretrained(
            folder, is_main_process=accelerator.is_main_process
        ),
        "state-dict": lambda folder: accelerator.unwrap_model(model).save_pretrained(
            folder, is_main_process=accelerator.is_main_process, state_dict=accelerator.get_state_dict(model)
        ),
    }
    for name, save in ways.items():
        save(str(rig.scratch() / name))
    accelerator.save_model(model, rig.scratch() / "accelerator", max_shard_size="20KB")
    weights = reference.weights(model)
    if "bf16" in flags:
        want.load_state_dict(weights)
    for name in ways:
        saving.expect_saved(rig.scratch() / name, want, tolerance=1e-4 * ("bf16" not in flags))
    assert reference.max_diff(saving.tensors_in(rig.scratch() / "accelerator"), dict(want.named_parameters())) < 1e-4
    assert len(saving.tensors_in(rig.scratch() / "accelerator")) == len(list(want.parameters()))


@pytest.mark.parametrize(
    ("fsdp", "flags", "ranks"),
    [
        pytest.param(1, "sharded+tied", 3, marks=pytest.mark.stacks("oldest")),
        pytest.param(2, "sharded+tied", 3, marks=pytest.mark.stacks("v4.54")),
        (1, "full+head+checkpointing+compile", 2),
        pytest.param(2, "full+classifier+checkpointing+compile", 2, marks=pytest.mark.stacks("v4.57")),
        (1, "full+flat+bf16", 2),
        (2, "full+bf16", 2),
        (1, "full+hybrid+embedding", 4),
        (2, "sharded+hybrid+tied", 4),
    ],
)
def test_every_way_to_save(on_ranks, fsdp, flags, ranks):
    on_ranks(every_way, fsdp, flags, ranks=ranks, nodes=2 if ranks == 4 else 1)


PLAIN = (torch.Tensor, torch.nn.Parameter, FlatParameter)


class LiveTensors(TorchDispatchMode):
    """The most bytes that were held at once in the tensors made inside."""

    def __init__(self):
        super().__init__()
        self.live, self.peak = {}, 0

    def __torch_dispatch__(self, operator, types, args=(), kwargs=None):
        if any(hasattr(kind, "device_mesh") or "Async" in kind.__name__ for kind in types):
            return NotImplemented  # let the subclass unwrap itself first
        result = operator(*args, **(kwargs or {}))
        given = {value.untyped_storage()._cdata for value in self._plain((args, kwargs))}
        self.live = {key: entry for key, entry in self.live.items() if not entry[0].expired()}
        for storage in (value.untyped_storage() for value in self._plain(result)):
            if storage._cdata not in given:
                self.live[storage._cdata] = (torch.multiprocessing.reductions.StorageWeakRef(storage), storage.nbytes())
        self.peak = max(self.peak, sum(size for _, size in self.live.values()))
        return result

    @staticmethod
    def _plain(values):
        return [value for value in tree_flatten(values)[0] if type(value) in PLAIN and not value.is_meta]


def peak_share(fsdp, flags):
    model = toys.llama(layers=8, width=64)
    size = sum(4 * weight.numel() for weight in model.parameters())
    model = toys.lora(model) if "lora" in flags else model
    model = jobs.shard(fsdp, model, **{"use_orig_params": True} if fsdp == 1 else {})
    with LiveTensors() as tensors:
        model.save_pretrained(str(rig.scratch() / "final"))
    return tensors.peak / size


@pytest.mark.parametrize("fsdp", [1, 2])
def test_only_rank_0_holds_the_model(on_ranks, fsdp):
    first, second = on_ranks(peak_share, fsdp, "")
    assert 1 <= first < 1.2
    assert 0 < second < 1 / 8  # one of eight layers


def test_frozen_layers_are_not_gathered_for_an_adapter(on_ranks):
    assert 0 < max(on_ranks(peak_share, 1, "lora")) < 1 / 4


def from_one_rank(fsdp, flags, caller):
    saving.launch(fsdp, flags)
    loop, folder = saving.Loop(flags), rig.scratch() / "final"
    with torch.no_grad():
        loop.model(**toys.mine(saving.batch(flags)))
    if rig.rank() == caller:
        for call in (loop.model.save_pretrained, loop.accelerator.save_state):
            with pytest.raises(FsdpCompatError, match=r"called on 1 of 3 ranks.*on every rank"):
                call(str(folder))
    dist.barrier()
    assert not folder.exists()
    loop.train(1)
    return loop.expect_steps(1)


@pytest.mark.parametrize(("fsdp", "flags", "caller"), [(1, "", 0), (2, "lora", 2)])
def test_a_lone_rank_gets_an_error_and_the_run_goes_on(on_ranks, fsdp, flags, caller):
    on_ranks(from_one_rank, fsdp, flags, caller, ranks=3, env={"FSDP_COMPAT_SAVE_WAIT": "0.1"})


def saved_after_an_evaluation(edited):
    """The evaluation leaves every unit gathered. The edit reaches only the last rank's shard."""
    want, folder = toys.llama(), rig.scratch() / "final"
    model = jobs.shard(1, toys.llama(), **sampling.kept_after_forward(1))
    with torch.no_grad():
        model(toys.tokens(1))
    if edited:
        for each in (model, want):
            each.model.norm.weight.data.add_(1)
    gauges = Gauges()
    gauges.start()
    model.save_pretrained(str(folder))
    assert (gauges.traffic > 10_000) == edited
    saving.expect_saved(folder, want)


@pytest.mark.parametrize("edited", [False, True])
def test_a_gathered_copy_is_saved_only_if_it_is_current(on_ranks, edited):
    on_ranks(saved_after_an_evaluation, edited)


def users_own_gather():
    model, folder = jobs.shard(1, toys.llama(tied=True), use_orig_params=True), rig.scratch() / "final"
    with FSDP.summon_full_params(model, rank0_only=True, writeback=False):
        if rig.rank() == 0:
            model.module.save_pretrained(folder)
    saving.expect_saved(folder, toys.llama(tied=True))
    shards = {name: weight.detach() for name, weight in model.module.named_parameters()}
    with pytest.raises(FsdpCompatError, match="holds one rank's shards"):
        model.module.save_pretrained(folder, state_dict=shards)
    gc.freeze()
    model.module.save_pretrained(folder)
    saving.expect_saved(folder, toys.llama(tied=True))


@pytest.mark.stacks("latest", "v4.45")
def test_summoned_weights_are_saved_and_shards_are_refused(on_ranks):
    on_ranks(users_own_gather)


def over_an_earlier_model(fsdp):
    saving.launch(fsdp, "")
    folder = rig.scratch() / "final"
    saving.on_rank_0(lambda: saving.build("").save_pretrained(folder, max_shard_size="20KB"))
    trainer, before = saving.trainer("", max_steps=1), saving.files_in(folder)
    trainer.train()
    with mock.patch("torch.save", side_effect=OSError(errno.ENOSPC, "No space left on device")):
        with pytest.raises(FsdpCompatError, match="No space left"):
            trainer.save_model(str(folder))
    assert saving.files_in(folder) == before
    trainer.save_model(str(folder))
    assert [file.name for file in folder.glob("model*")] == ["model.safetensors"]
    with jobs.alone():
        loaded = tf.AutoModelForCausalLM.from_pretrained(folder)
    reference.expect_weights(loaded, reference.adam(saving.build(""), saving.batch(""), 1))


def test_an_earlier_model_is_replaced_whole_or_not_at_all(on_ranks):
    on_ranks(over_an_earlier_model, 2)
