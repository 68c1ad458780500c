"""Passes that are not one forward and one backward through the root, and right jobs that look like them."""

import copy

import pytest
import torch
import transformers as tf
from torch import nn

from fsdp_compat import rig
from fsdp_compat.fsdp.param_groups import is_resting
from fsdp_compat.fsdp.states import groups_under, state_of
from fsdp_compat.scenarios import habits, jobs, reference, toys
from fsdp_compat.scenarios.clients import lightning_manual_backward
from fsdp_compat.scenarios.training import checkpointing_keeps_class, input_gradients
from fsdp_compat.scenarios.training.stray_gradients import KeepsFeatures
from fsdp_compat.scenarios.training.unhooked_outputs import Mixer, OutputNet
from fsdp_compat.scenarios.weights import loss_reads_head


@pytest.mark.long
@pytest.mark.stacks("latest", "v4.57")
@pytest.mark.parametrize(
    "job",
    [
        "2 critic bf16 no-sync",
        "2 in_gpu_order",
        "2 curvature frozen",
        "2 third_order checkpointed",
        "2 penalty zero2 no-sync",
        "1 penalty accumulate flat",
        "1 critic zero2 no-sync",
        "1 critic bf16 no-shard accumulate",
        "1 in_gpu_order bf16 frozen accumulate",
        "1 in_gpu_order flat bf16 no-sync",
        "1 forces flat validate frozen accumulate",
        "1 forces bf16 zero2 validate no-sync",
        "1 curvature frozen",
        "1 third_order checkpointed",
        "1 adversarial no-sync",
        "1 adversarial bf16",
    ],
)
def test_derivatives_of_the_inputs_train_as_alone(on_ranks, job):
    fsdp, *words = job.split()
    on_ranks(input_gradients.train, int(fsdp), *words)


@pytest.mark.long
@pytest.mark.parametrize("job", ["1 critic offload accumulate", "1 critic bf16", "2 critic offload accumulate"])
def test_a_penalty_on_a_device_with_its_own_backward_thread(on_ranks, device, job):
    fsdp, *words = job.split()
    on_ranks(input_gradients.train, int(fsdp), *words, needs_device=True)


def graph_that_nobody_enters(fsdp):
    rig.start()
    model = jobs.shard(fsdp, input_gradients.Energy(()), input_gradients.EnergyBlock)
    points = torch.ones(2, 4, device=rig.device(), requires_grad=True)
    kept = input_gradients.slope(model(points), points)
    assert kept.grad_fn is not None
    assert not any(map(is_resting, groups_under(state_of(model))))


def own_cure():
    """FSDP2's maintainers advise keeping the units gathered."""
    rig.start()
    alone = input_gradients.Energy(()).to(rig.device())
    model = jobs.shard(2, copy.deepcopy(alone), input_gradients.EnergyBlock)
    for net in (alone, model):
        optimizer = torch.optim.SGD(net.parameters(), lr=0.1)
        for _ in range(2):
            if net is model:
                model.set_reshard_after_backward(False)
            loss = input_gradients.penalty(net, torch.ones(2, 4, device=rig.device()))
            if net is model:
                model.set_reshard_after_backward(True)
            loss.backward()
            optimizer.step()
            optimizer.zero_grad()
    reference.expect_weights(model, alone)


@pytest.mark.parametrize("fsdp", [1, 2])
def test_a_graph_that_is_never_differentiated_keeps_nothing_gathered(on_ranks, fsdp):
    on_ranks(graph_that_nobody_enters, fsdp)


def test_a_penalty_with_units_that_the_user_keeps_gathered_stays_right(on_ranks):
    on_ranks(own_cure)


def from_added_module(model, rows, number):
    block, features = model.blocks[0], []
    if number == 1:
        block.up = nn.Sequential(block.up, nn.Softplus())
    with (block.up[1] if number else block.up).register_forward_hook(lambda *call: features.append(call[2])):
        model(rows["input_ids"])
    features[0].square().mean().backward()


def added_module(fsdp):
    rig.start()
    habits.expect_as_alone(fsdp, OutputNet("plain"), from_added_module, (), Mixer)


def test_a_loss_from_the_hook_of_a_module_that_was_added_after_sharding(on_ranks):
    on_ranks(added_module, 2)


def kept_feature(fsdp):
    def step(model, rows, number):
        model(rows["input_ids"])
        model.features[-1].square().mean().backward()

    rig.start()
    habits.expect_as_alone(fsdp, KeepsFeatures("plain"), step, (), Mixer)


@pytest.mark.parametrize("fsdp", [1, 2])
def test_a_loss_from_a_feature_that_the_root_keeps(on_ranks, fsdp):
    on_ranks(kept_feature, fsdp)


def feature_and_output_in_one_step():
    """The second backward pass reduces what the first has left, and a pass after it changes nothing."""

    def step(model, rows, number):
        model(rows["input_ids"])
        model.features[0].square().mean().backward()
        (model(rows["input_ids"]) / rows["input_ids"].numel() / 16).backward()
        model(rows["input_ids"])

    rig.start()
    habits.expect_as_alone(2, KeepsFeatures("plain"), step, (), Mixer)


def test_stray_gradients_that_a_later_pass_reduces_are_not_refused(on_ranks):
    on_ranks(feature_and_output_in_one_step)


def prefilled_mamba(fsdp):
    jobs.launch(fsdp, activation_checkpointing=True)
    torch.manual_seed(0)
    sizes = {"hidden_size": 16, "num_heads": 4, "head_dim": 8, "state_size": 4, "n_groups": 1, "chunk_size": 4}
    config = tf.Mamba2Config(vocab_size=toys.VOCAB, num_hidden_layers=2, **sizes)
    alone, tokens = tf.Mamba2ForCausalLM(config).to(rig.device()), toys.tokens(2).to(rig.device())
    _, model, optimizer = jobs.prepare(copy.deepcopy(alone), lr=1.0)
    caches = []
    for net in (model, alone):
        with torch.no_grad():
            cache = tf.DynamicCache(config=config)
            alone(tokens[:, :6], cache=cache, use_cache=True)
        net(tokens[:, 6:], labels=tokens[:, 6:], cache=cache, use_cache=True).loss.backward()
        caches.append([layer.recurrent_states for layer in cache.layers])
    torch.testing.assert_close(*caches)
    optimizer.step()
    torch.optim.SGD(alone.parameters(), lr=1.0).step()
    reference.expect_weights(model, alone)


def test_checkpointing_rewinds_a_state_that_is_overwritten_in_place(on_ranks):
    on_ranks(prefilled_mamba, 2)


def copies_of_blocks_without_wrappers(fsdp):
    jobs.launch(fsdp, activation_checkpointing=True)
    _, model, _ = jobs.prepare(checkpointing_keeps_class.SortsItsLayers())
    twin, rows = copy.deepcopy(model), torch.ones(2, 8, device=rig.device())
    twin(rows, rows)["loss"].backward()
    assert (twin.layers[1].runs, model.layers[1].runs) == (2, 0)


@pytest.mark.parametrize("fsdp", [1, 2])
def test_a_copy_checkpoints_its_own_blocks(on_ranks, fsdp):
    on_ranks(copies_of_blocks_without_wrappers, fsdp)


def counts_blocks_by_class():
    """If a wrapper passed for its block, this would find each block twice."""
    rig.start()
    model = jobs.shard(1, checkpointing_keeps_class.SortsItsLayers(), checkpointing_keeps_class.Shifted)
    assert sum(isinstance(module, checkpointing_keeps_class.Shifted) for module in model.modules()) == 2


def test_a_wrapper_of_the_users_own_does_not_pass_for_its_block(on_ranks):
    on_ranks(counts_blocks_by_class)


def slices_in_a_loop_of_the_users_own():
    rig.start()
    model = jobs.shard(1, toys.llama(use_cache=False), use_orig_params=True)
    model(**toys.mine(toys.lm_batch(2)))
    assert model.lm_head.weight.dim() == 1


def test_outside_trainer_the_head_is_a_slice_after_a_pass(on_ranks):
    on_ranks(slices_in_a_loop_of_the_users_own)


def own_loss_with_a_reference_pass():
    """As preference trainers make one. Between the passes and after them, `parameters()` gives the optimizer's."""
    jobs.launch(1)
    model, batch = toys.lora(toys.llama(use_cache=False)), toys.lm_batch(4)
    want, trainer = reference.adam(model, batch), jobs.trainer(model, batch)

    def compute_loss(model, inputs, **_):
        listed = list(model.parameters())
        with torch.no_grad(), trainer.accelerator.unwrap_model(model).disable_adapter():
            model(**inputs)
        with model.summon_full_params(model, writeback=False):
            assert model.lm_head.weight.dim() == 2
        loss = model(**inputs).loss
        assert list(map(id, model.parameters())) == list(map(id, listed))
        return loss

    trainer.compute_loss, trainer.model_accepts_loss_kwargs = compute_loss, False
    trainer.train()
    reference.expect_weights(trainer.model, want)


def test_a_loss_of_the_users_own_that_reads_no_weight_stays_right(on_ranks):
    on_ranks(own_loss_with_a_reference_pass)


def clamps_after_the_pass(through_data):
    """As CLIP's scale is kept in range."""

    def compute_loss(model, inputs, **_):
        loss, bias = model(**inputs).loss, model.lm_head.bias
        with torch.no_grad():
            (bias.data if through_data else bias).clamp_(-0.5, 0.5)
        return loss

    jobs.launch(1)
    model, batch = toys.llama(use_cache=False), toys.lm_batch(4)
    model.lm_head.bias = nn.Parameter(torch.linspace(-1, 1, toys.VOCAB))
    alone, trainer = copy.deepcopy(model), jobs.trainer(model, batch, max_steps=2)
    optimizer = torch.optim.AdamW(alone.parameters(), **reference.ADAM)
    for _ in range(2):
        compute_loss(alone, batch).backward()
        optimizer.step()
        optimizer.zero_grad()
    trainer.compute_loss, trainer.model_accepts_loss_kwargs = compute_loss, False
    trainer.train()
    reference.expect_weights(trainer.model, alone)


@pytest.mark.parametrize("through_data", [True, False])
def test_a_loss_of_the_users_own_may_edit_a_weight(on_ranks, through_data):
    on_ranks(clamps_after_the_pass, through_data)


def penalty_on_embeddings(model, rows, number):
    embedded = model.get_input_embeddings()(rows["input_ids"])
    logits = model(inputs_embeds=embedded).logits
    (logits.square().mean() + input_gradients.slope(logits.mean(dim=(1, 2)), embedded).square().mean()).backward()


def penalized_llama(fsdp):
    habits.start(fsdp, ("accelerate",))
    model = toys.llama(use_cache=False, tied=True, attn_implementation="eager")
    habits.expect_as_alone(fsdp, model, penalty_on_embeddings, ("accelerate",))


@pytest.mark.long
@pytest.mark.parametrize("fsdp", [1, 2])
def test_a_penalty_on_a_language_models_embeddings(on_ranks, fsdp):
    on_ranks(penalized_llama, fsdp)


@pytest.mark.long
def test_a_loss_reads_the_heads_16_bit_copy_without_sharding(on_ranks):
    on_ranks(loss_reads_head.train, "bf16", "no-shard")


@pytest.mark.long
@pytest.mark.stacks("clients")
@pytest.mark.parametrize("flags", ["toggled", "toggled zero2", "blocks", "zero2", "by-module", "by-module zero2"])
def test_lightning_steps_by_hand(on_ranks, flags):
    on_ranks(lightning_manual_backward.gan, *flags.split())
