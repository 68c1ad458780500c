"""Counts that must not grow: host syncs with depth, and store calls and bytes with the ranks."""

import random
import sys
import traceback

import pytest
import torch
import transformers as tf
from torch.distributed import distributed_c10d
from torch.distributed.fsdp import ShardingStrategy

import fsdp_compat
from fsdp_compat import rig
from fsdp_compat.features.checkpoints.spilling import Spill
from fsdp_compat.fsdp.gathered.base import Piece
from fsdp_compat.fsdp.weights.parts import FlatPart
from fsdp_compat.scenarios import jobs, optimizing, saving, toys
from tests.benchmarks.cost import ranks


def counting(owner, name):
    calls, original = [], getattr(owner, name)
    setattr(owner, name, lambda *args, **kwargs: calls.append(result := original(*args, **kwargs)) or result)
    return calls


def calls_in_a_step(fsdp):
    jobs.launch(fsdp)
    trainer = jobs.trainer(toys.llama(layers=8, use_cache=False), toys.lm_batch(4), max_steps=6, max_grad_norm=1.0)
    modules = []

    def count(frame, event, _):
        if event == "call":
            modules.append(frame.f_globals.get("__name__", ""))

    class LastStep(tf.TrainerCallback):
        def on_step_end(self, args, state, control, **_):
            sys.setprofile(count if state.global_step == 5 else None)

    trainer.add_callback(LastStep())
    trainer.train()
    return sum(name.startswith("fsdp_compat.") and not name.startswith("fsdp_compat.rig") for name in modules)


@pytest.mark.parametrize("fsdp", [1, 2])
def test_a_settled_step_makes_few_calls_in_the_package(on_ranks, fsdp):
    assert 0 < max(on_ranks(calls_in_a_step, fsdp)) <= 400


def frames_above_a_layer(fsdp):
    model, files = jobs.shard(fsdp, toys.llama()), []
    model.model.layers[0].mlp.register_forward_hook(
        lambda *_: files.extend(f.filename for f in traceback.extract_stack())
    )
    model(**toys.mine(toys.lm_batch(2)))
    return sum(file.startswith(fsdp_compat.__path__[0]) and "/rig/" not in file for file in files)


@pytest.mark.parametrize(("fsdp", "frames"), [(1, 4), (2, 0)])
def test_a_traceback_from_a_layer_holds_few_of_the_packages_frames(on_ranks, fsdp, frames):
    assert on_ranks(frames_above_a_layer, fsdp) == [frames] * 2


def votes_for_tokens(fsdp):
    rig.start()
    model, votes, counts = jobs.shard(fsdp, toys.llama(layers=6)).eval(), counting(torch.distributed, "all_reduce"), []
    for length in (2, 3, 8):  # the first call also gathers FSDP2's root, which then stays
        votes.clear()
        model.generate(toys.tokens(1).to(rig.device()), max_new_tokens=length, eos_token_id=None)
        counts.append(len(votes))
    return counts[2] - counts[1]


@pytest.mark.parametrize("fsdp", [1, 2])
def test_generate_votes_once_a_token(on_ranks, fsdp):
    assert on_ranks(votes_for_tokens, fsdp) == [5, 5]


def votes_with_an_idle_bias(fsdp):
    rig.start()
    model = toys.llama(use_cache=False)
    model.spare = torch.nn.Parameter(torch.ones(4))
    model = jobs.shard(fsdp, model)
    optimizer = torch.optim.SGD(model.parameters(), lr=0.1)
    optimizing.train(model, optimizer, toys.mine(toys.lm_batch(2)))
    votes = counting(torch.distributed, "all_reduce")
    optimizing.train(model, optimizer, toys.mine(toys.lm_batch(2)))
    return len(votes)


@pytest.mark.parametrize("fsdp", [1, 2])
def test_a_parameter_that_stays_unused_costs_no_host_sync(on_ranks, fsdp):
    assert on_ranks(votes_with_an_idle_bias, fsdp) == [0, 0]


def bytes_pickled_in_a_save(layers):
    from accelerate import Accelerator

    jobs.launch(2)
    accelerator, model = Accelerator(), toys.llama(layers=layers)
    model, optimizer = accelerator.prepare(model, torch.optim.AdamW(model.parameters()))
    optimizing.train(model, optimizer, toys.mine(toys.lm_batch(2)), 1)
    pickled = counting(distributed_c10d, "_object_to_tensor")
    accelerator.save_state(str(rig.scratch() / "state"))
    return sum(data.numel() for data, _ in pickled)


def test_a_rank_describes_no_tensor_in_a_save(on_ranks):
    assert on_ranks(bytes_pickled_in_a_save, 1)[1] == on_ranks(bytes_pickled_in_a_save, 6)[1]


def test_the_guards_store_calls_do_not_grow_with_the_ranks():
    assert ranks.calls_of_a_rank(64) <= ranks.calls_of_a_rank(8) + 1


def test_a_slice_is_written_as_blocks_that_cover_it_exactly():
    dice = random.Random(0)
    for _ in range(200):
        shape = tuple(dice.randint(1, 4) for _ in range(dice.randint(1, 4)))
        whole, rebuilt = torch.rand(shape), torch.zeros(shape)
        cuts = [0, *sorted(dice.randint(0, whole.numel()) for _ in range(2)), whole.numel()]
        for start, stop in zip(cuts, cuts[1:], strict=False):  # noqa: RUF007
            for box, block in (
                FlatPart(whole.flatten()[start:stop], shape, start, None, "ranks", "cpu").to_write().blocks.items()
            ):
                box.cut(rebuilt).add_(block)
        assert torch.equal(rebuilt, whole)


def test_spilled_tensors_come_back_whole_and_leave_no_file(tmp_path):
    tensors = {"odd": torch.arange(3, dtype=torch.uint8), "half": torch.rand(5, 7).bfloat16(), "none": torch.ones(0)}
    with Spill(tmp_path / "new", size=1000, file_size=10) as spill:
        for name, tensor in tensors.items():
            spill.put(name, tensor)
        back = spill.tensors()
    assert all(torch.equal(back[name], tensor) for name, tensor in tensors.items())
    assert back["half"].data_ptr() != tensors["half"].data_ptr() and not list(tmp_path.iterdir())


def generates_after_evaluation(orig_params):
    rig.start()
    alone, batch = toys.llama().to(rig.device()).eval(), toys.mine(toys.lm_batch(2))
    options = {"sharding_strategy": ShardingStrategy.SHARD_GRAD_OP, "use_orig_params": orig_params}
    model, ask = jobs.shard(1, toys.llama(), **options).eval(), {"input_ids": batch["input_ids"], "max_new_tokens": 4}
    with torch.no_grad():
        model(**batch)
        gathers = counting(Piece, "gather_into")
        assert rig.rank() or torch.equal(model.generate(**ask), alone.generate(**ask))  # on rank 0 alone, as on stock
        assert not gathers
        for parameter in (*model.parameters(), *alone.parameters()):
            parameter.neg_()
        assert torch.equal(model.generate(**ask), alone.generate(**ask))


@pytest.mark.stacks("latest", "v4.57")
@pytest.mark.parametrize("orig_params", [True, False])
def test_generate_uses_what_an_evaluation_left_gathered_until_it_is_stale(on_ranks, orig_params):
    on_ranks(generates_after_evaluation, orig_params)


def saves_in_many_files(fsdp):
    jobs.launch(fsdp)
    accelerator, model, _ = jobs.prepare(toys.llama(tied=True))
    mapped = counting(torch, "frombuffer")
    accelerator.save_model(model, rig.scratch() / "model", max_shard_size=10_000)
    torch.distributed.barrier()
    count, want = len(mapped), dict(toys.llama(tied=True).named_parameters())
    stored = saving.tensors_in(rig.scratch() / "model")
    assert stored.keys() == want.keys() and all(torch.equal(stored[name], want[name]) for name in want)
    return count / len(want)


@pytest.mark.parametrize("fsdp", [1, 2])
def test_save_model_keeps_a_model_of_many_files_on_the_disk(on_ranks, fsdp):
    assert on_ranks(saves_in_many_files, fsdp) == [1, 0]
