"""Right jobs that hook a unit, or use weights that they hold whole or in slices, stay right."""

import copy

import pytest
import torch
from torch import nn
from torch.distributed import fsdp as torch_fsdp
from torch.distributed.device_mesh import init_device_mesh

import fsdp_compat
from fsdp_compat import rig
from fsdp_compat.scenarios import jobs, reference, toys
from tests.weights.test_passing_edits import Layer, Net, rows, train


def swapped_by_hooks(swaps_back=True, reshards=True):
    def swap(layer, _):
        kept[layer] = layer.weight, layer.weight.data
        layer.weight.data = (4 * layer.weight.data).round() / 4

    def swap_back(layer, *_):
        weight, data = kept.pop(layer)
        if swaps_back:
            weight.data = data

    rig.start()
    kept, alone = {}, Net().to(rig.device())
    model = jobs.shard(2, Net(), Layer, reshard_after_forward=reshards)
    for one in (alone, model):
        with one.layer.register_forward_pre_hook(swap), one.layer.register_forward_hook(swap_back):
            one(rows()).backward()
        one.zero_grad()
        train(one)
    reference.expect_weights(model, alone)


def undone_by_hooks():
    """One hook adds noise to a block, and one swaps the root's data."""

    def add_noise(layer, _):
        layer.weight.data.add_(0.5)

    def remove_noise(layer, *_):
        layer.weight.data.sub_(0.5)

    def swap(root, _):
        kept.append(root.head.weight.data)
        root.head.weight.data = root.head.weight.data.round()

    def swap_back(root, *_):
        root.head.weight.data = kept.pop()

    rig.start()
    kept, alone = [], Net().to(rig.device())
    model = jobs.shard(2, Net(), Layer, reshard_after_forward=False)
    with torch.no_grad():
        with model.layer.register_forward_pre_hook(add_noise), model.layer.register_forward_hook(remove_noise):
            with model.register_forward_pre_hook(swap), model.register_forward_hook(swap_back):
                model(rows())
                model(rows())
    reference.expect_weights(model, alone)


def generate_frees_what_was_prefetched():
    rig.start()
    model = jobs.shard(2, toys.llama(), reshard_after_forward=True)
    shard = model.lm_head.weight
    model.unshard()
    model.generate(toys.tokens(1).to(rig.device()), max_new_tokens=1)
    assert model.lm_head.weight is shard


def ranks_load_in_turn():
    from torch.distributed.tensor.experimental import implicit_replication

    rig.start()
    alone, model = toys.llama().to(rig.device()), jobs.shard(2, toys.llama())
    nn.init.ones_(alone.lm_head.weight)
    for turn in range(rig.world()):
        if turn == torch.distributed.get_rank():
            with implicit_replication():
                model.load_state_dict(alone.state_dict())
        torch.distributed.barrier()
    reference.expect_weights(model, alone)


def prediction_step_sees_full_eval():
    def step(*args, **kwargs):
        assert trainer.args.bf16_full_eval
        return type(trainer).prediction_step(trainer, *args, **kwargs)

    jobs.launch(1)
    trainer = jobs.trainer(toys.llama(), toys.lm_batch(4), bf16_full_eval=True)
    trainer.prediction_step = step
    trainer.evaluate()


def hook_reads_weight_in_generate():
    def score(block, *_):
        assert type(block.mlp.up_proj.weight) is nn.Parameter

    rig.start()
    model = toys.llama().to(rig.device())
    mesh = init_device_mesh(rig.device().type, (rig.world(), 1), mesh_dim_names=("replicas", "shards"))
    for block in model.model.layers:
        block.register_forward_hook(score)
        torch_fsdp.fully_shard(block, mesh=mesh)
    torch_fsdp.fully_shard(model, mesh=mesh).generate(toys.tokens(1).to(rig.device()), max_new_tokens=1)


def unsharded_generate_is_exact():
    def logits(one):
        options = {"max_new_tokens": 1, "output_logits": True, "return_dict_in_generate": True}
        return one.generate(toys.tokens(1).to(rig.device()), **options).logits[0]

    def is_no_copy(head, *_):
        assert head.weight.data_ptr() == address

    rig.start()
    inner = toys.llama().to(rig.device())
    want, precision = logits(inner), torch_fsdp.MixedPrecision(torch.bfloat16)
    options = {"sharding_strategy": torch_fsdp.ShardingStrategy.NO_SHARD, "mixed_precision": precision}
    model = torch_fsdp.FullyShardedDataParallel(inner, device_id=rig.device(), use_orig_params=True, **options)
    address = inner.lm_head.weight.data_ptr()
    inner.lm_head.register_forward_hook(is_no_copy)
    assert torch.equal(logits(model), want)


def parametrized_weight_is_a_shard():
    rig.start()
    model = Net()
    nn.utils.parametrize.register_parametrization(model.layer, "weight", nn.Softplus())
    want = model.layer.weight.to(rig.device())
    assert torch.allclose(jobs.shard(2, model, Layer).layer.weight.full_tensor(), want)


def adapter_slices_are_loaded():
    import peft

    rig.start()
    alone = toys.lora(toys.llama())
    model = torch_fsdp.FullyShardedDataParallel(copy.deepcopy(alone), use_orig_params=True, device_id=rig.device())
    slices = peft.get_peft_model_state_dict(model.module, dict(model.module.named_parameters()))
    best = {name: part.detach().clone() for name, part in slices.items()}
    for part in slices.values():
        part.data.add_(1)
    peft.set_peft_model_state_dict(model.module, best)
    reference.expect_weights(model, alone)


def rank_0_merges_what_all_have_gathered():
    from peft.tuners.lora import LoraLayer

    rig.start()
    model = jobs.shard(2, toys.lora(toys.llama()))
    for unit in model.modules():
        if isinstance(unit, torch_fsdp.FSDPModule):
            unit.unshard()
    if rig.rank() == 0:
        next(layer for layer in model.modules() if isinstance(layer, LoraLayer)).merge()
    torch.distributed.barrier()


class Labelled(Net):
    _no_split_modules = ("Layer",)

    def forward(self, x, label):
        return super().forward(x)


def inputs_that_cannot_be_kept(more_batches=0):
    """Rank 0's are never plain, and the last rank may have more batches."""
    from accelerate import Accelerator, DataLoaderConfiguration

    jobs.launch(1)
    accelerator = Accelerator(dataloader_config=DataLoaderConfiguration(even_batches=False))
    model = accelerator.prepare(Labelled())
    with torch.no_grad():
        for _ in range(2 + more_batches * accelerator.is_last_process):
            loss = model(rows(), None if rig.rank() else object())
    accelerator.gather(loss)


@pytest.mark.parametrize("disabled", ["", pytest.param("all", marks=pytest.mark.long)])
@pytest.mark.parametrize(
    "job",
    [
        swapped_by_hooks,
        undone_by_hooks,
        generate_frees_what_was_prefetched,
        ranks_load_in_turn,
        prediction_step_sees_full_eval,
        hook_reads_weight_in_generate,
        unsharded_generate_is_exact,
        parametrized_weight_is_a_shard,
        adapter_slices_are_loaded,
        rank_0_merges_what_all_have_gathered,
        inputs_that_cannot_be_kept,
    ],
)
def test_it_stays_right(on_ranks, job, disabled):
    on_ranks(job, env={"FSDP_COMPAT_DISABLE": disabled}, collective_timeout=20)


@pytest.mark.parametrize("reshards", [False, True])
def test_a_swap_that_no_hook_undoes_is_kept(on_ranks, reshards):
    on_ranks(swapped_by_hooks, False, reshards)


def uneven_without_a_pass_to_repeat():
    with pytest.raises(fsdp_compat.FsdpCompatError, match="cannot be kept"):
        inputs_that_cannot_be_kept(more_batches=1)


def test_a_rank_with_no_pass_to_repeat_stops_all(on_ranks):
    on_ranks(uneven_without_a_pass_to_repeat, collective_timeout=20)
