"""Edits of gathered weights under other settings, and the right jobs that the watch for them must leave alone."""

import copy

import pytest
import torch
import transformers as tf
from torch import nn
from torch.distributed import fsdp as torch_fsdp

import fsdp_compat
from fsdp_compat import rig
from fsdp_compat.scenarios import jobs, reference, toys
from fsdp_compat.scenarios.weights.edited_weights import EditingBlock, start, train

BOTH = pytest.mark.parametrize("fsdp", [1, 2])


def in_bf16(fsdp):
    if fsdp == 1:
        return {"mixed_precision": torch_fsdp.MixedPrecision(torch.bfloat16)}
    return {"mp_policy": torch_fsdp.MixedPrecisionPolicy(torch.bfloat16)}


def edit_with_options(fsdp, option):
    model, alone, batch = start("clamp")
    train(alone, toys.on_device(batch))
    options = {}
    if option == "offload":
        options = {"cpu_offload": torch_fsdp.CPUOffload(True)} if fsdp == 1 else {}
        options = options or {"offload_policy": torch_fsdp.CPUOffloadPolicy()}
    elif option == "columns":
        from torch.distributed.tensor import Shard

        options = {"shard_placement_fn": lambda weight: Shard(weight.ndim - 1)}
    elif option == "prefetch":
        options = {"forward_prefetch": True, "use_orig_params": True}
    model = jobs.shard(fsdp, model, EditingBlock, **options)
    if option == "compile":
        for block in model.blocks:
            block.forward = torch.compile(block.forward, backend="aot_eager")
    train(model, toys.mine(batch))
    return reference.expect_weights(model, alone)


@pytest.mark.parametrize(("fsdp", "option"), [(1, "prefetch"), (2, "columns"), (2, "compile")])
def test_an_edit_is_kept(on_ranks, fsdp, option):
    on_ranks(edit_with_options, fsdp, option)


@BOTH
@pytest.mark.parametrize("option", ["none", "offload"])
def test_the_next_gather_waits_for_the_write(on_ranks, fsdp, option):
    on_ranks(edit_with_options, fsdp, option, needs_device=True)


class Perturbed(nn.Linear):
    def forward(self, x):
        noise = 0.05 * torch.sin(torch.arange(self.weight.numel(), device=x.device)).view_as(self.weight).to(x.dtype)
        self.weight.data.add_(noise)
        y = nn.functional.linear(x, self.weight.clone(), self.bias)
        self.weight.data.sub_(noise)
        self.bias.data.mul_(2)
        return y


def master_weights_keep_their_digits(fsdp):
    rig.start()
    torch.manual_seed(0)
    model = nn.Sequential(Perturbed(16, 16), Perturbed(16, 16))
    want = {name: weight * 2**5 if "bias" in name else weight for name, weight in reference.weights(model).items()}
    model = jobs.shard(fsdp, model, Perturbed, **in_bf16(fsdp))
    for _ in range(5):
        model(torch.ones(2, 16, device=rig.device())).sum().backward()
    return reference.expect_weights(model, want, tolerance=1e-9)


@BOTH
def test_rounding_never_reaches_the_master_weights(on_ranks, fsdp):
    on_ranks(master_weights_keep_their_digits, fsdp)


def try_other_weights(how):
    model, alone, batch = start("none")
    model, rows = jobs.shard(2, model, EditingBlock, **in_bf16(2)), toys.mine(batch)
    with torch.no_grad():
        model(**rows)
        if how == "unshard":
            model.unshard()
        kept = model.head.weight.clone()
        model.head.weight.zero_()
        model(**rows)
        if how == "undone":
            model.head.weight.copy_(kept)
    model.reshard()
    return reference.expect_weights(model, alone, tolerance=1e-9)


@pytest.mark.parametrize("how", ["unshard", "undone"])
def test_weights_that_are_only_tried_out_do_not_stay(on_ranks, how):
    on_ranks(try_other_weights, how)


def prune_and_save():
    jobs.launch(2)
    accelerator, model, _ = jobs.prepare(toys.llama(use_cache=False))
    with torch.no_grad():
        model(**toys.mine(toys.lm_batch(4)))
        model.model.embed_tokens.weight.zero_()
    state = accelerator.get_state_dict(model)
    assert rig.rank() or not state["model.embed_tokens.weight"].any()


def test_a_save_holds_an_edit_made_after_an_evaluation(on_ranks):
    on_ranks(prune_and_save)


def rescale_for_inference(fsdp):
    """RWKV halves weights when it begins to infer, and doubles them when it trains again."""
    jobs.launch(fsdp)
    torch.manual_seed(0)
    bare = tf.RwkvForCausalLM(
        tf.RwkvConfig(vocab_size=toys.VOCAB, hidden_size=32, num_hidden_layers=3, rescale_every=1)
    )
    for parameter in bare.parameters():
        parameter.data.normal_(std=0.3)
    alone, batch = copy.deepcopy(bare).to(rig.device()), toys.on_device(toys.lm_batch(2))
    _, model, optimizer = jobs.prepare(bare, lr=0.01)
    for one, steps in ((alone, torch.optim.SGD(alone.parameters(), lr=0.01)), (model, optimizer)):
        for step in range(6):
            one.train()(**batch, use_cache=False).loss.backward()
            steps.step()
            steps.zero_grad()
            if step in (3, 4):
                one.eval().generate(input_ids=batch["input_ids"], max_new_tokens=2, do_sample=False)
    return reference.expect_weights(model, alone)


def test_an_edit_in_generate_is_undone_by_a_later_pass(on_ranks):
    on_ranks(rescale_for_inference, 2)


def settle(fsdp):
    model, _, batch = start("none")
    model = jobs.shard(fsdp, model, EditingBlock)
    seen = []
    model.blocks[0].proj.register_forward_hook(lambda *_: seen.append("data" in vars(torch.Tensor)))
    train(model, toys.mine(batch))
    assert seen == [True] * 3 + [False] * 3
    with torch.no_grad():
        model(**toys.mine(batch))
    fsdp_compat.undo()
    assert "data" not in vars(torch.Tensor)


@BOTH
def test_a_model_that_edits_nothing_is_not_watched_for_long(on_ranks, fsdp):
    on_ranks(settle, fsdp)


def counts_one_write():
    from fsdp_compat.fsdp.data_writes import DataWrites

    weight = nn.Parameter(torch.ones(2))
    writes = DataWrites([weight])
    with torch.device("cpu"):
        weight.data.mul_(2)
    writes.close()
    assert writes.count() == 1


def test_a_write_counts_once_under_a_default_device(on_ranks):
    on_ranks(counts_one_write)
