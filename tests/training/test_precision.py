"""Jobs under accelerate's bf16, and RAM-efficient loads, that must stay right and cost what they did."""

import copy
import dataclasses
import functools
import shutil

import pytest
import torch
import transformers as tf
from torch import nn
from torch.nn import functional
from torch.utils.checkpoint import checkpoint

from fsdp_compat import FsdpCompatError, rig
from fsdp_compat.engine.messages import is_announced
from fsdp_compat.fsdp.tensors import tensors_in
from fsdp_compat.scenarios import jobs, reference, toys

BOTH = pytest.mark.stacks("latest", "v4.57")


class Block(nn.Sequential):
    def __init__(self):
        super().__init__(nn.LayerNorm(8), nn.Linear(8, 8), nn.Tanh())

    def forward(self, hidden, scale):
        return super().forward(hidden + scale.sin())


class Net(nn.Module):
    """Its passes are the methods below."""

    _no_split_modules = ["Block"]

    def __init__(self, body):
        super().__init__()
        torch.manual_seed(0)
        self.body, self.block = body, Block()
        self.linear, self.conv, self.lstm = nn.Linear(8, 8), nn.Conv1d(4, 4, 1), nn.LSTM(8, 8, batch_first=True)
        self.modes = []

    def forward(self, a, b):
        return getattr(self, self.body)(a, b).float().mean()

    def image_and_mask(self, a, b):
        self.modes.append(len(torch.overrides._get_current_function_mode_stack()))
        return self.conv(a[:, :4]).softmax(-1) * b

    def sequence(self, a, b):
        return self.lstm(a)[0] + self.linear(b).square()

    def target(self, a, b):
        return functional.mse_loss(self.linear(a), b % 1)

    def shifted(self, a, b):
        return self.linear(a) + (b.float() - b.amin()) % 1

    def own_elements(self, a, b):
        is_largest = b.float() == b.max(1, keepdim=True).values
        return self.linear(a) + 8 * is_largest + (b.float() - b.median()) % 1 + b.chunk(2, -1)[0].float().mean() % 1

    def into_activation(self, a, b):
        return self.linear(a).index_add(0, torch.arange(2, device=a.device), b % 1).lerp(a, 0.5)

    def recomputed(self, a, b):
        return checkpoint(self.block, self.linear(a), b, use_reentrant=False)

    def reentered(self, a, b):
        return checkpoint(self.block, self.linear(a), b, use_reentrant=True)


def batch():
    torch.manual_seed(1)
    return torch.randn(2, 4, 8).to(rig.device()), (900 + 64 * torch.rand(2, 4, 8)).to(rig.device())


def exact_inputs(fsdp):
    jobs.launch(fsdp)
    for body in ("target", "shifted", "own_elements", "into_activation", "recomputed", "reentered"):
        net = Net(body).to(rig.device())
        want = copy.deepcopy(net)(*batch()).item()
        model = jobs.prepare(net, mixed_precision="bf16")[1]
        for _ in range(2):
            (loss := model(*batch())).backward()
            assert loss.item() == pytest.approx(want, abs=0.01), body
    with pytest.raises(RuntimeError, match=r"(?i)shape|size|dim"):
        model(batch()[0][..., :3], batch()[1])
    assert not torch.overrides._get_current_function_mode_stack()


@BOTH
@pytest.mark.parametrize("fsdp", [1, 2])
def test_inputs_stay_exact_whatever_they_meet(on_ranks, fsdp):
    on_ranks(exact_inputs, fsdp)


def compiled():
    jobs.launch(2)
    model = jobs.prepare(net := Net("target"), mixed_precision="bf16")[1]
    net.target = torch.compile(net.target, backend="aot_eager", fullgraph=True)
    model(*batch()).backward()
    assert not is_announced("float-inputs")


@BOTH
def test_a_compiled_graph_gets_plain_inputs(on_ranks):
    on_ranks(compiled)


def rounded_anyway(fsdp):
    """Against the same policy as one that the user wrote, which is left alone."""
    from accelerate import Accelerator

    jobs.launch(fsdp)
    accelerator, inputs = Accelerator(mixed_precision="bf16"), (batch()[0], (batch()[0] > 0).float())
    plugin, losses = accelerator.state.fsdp_plugin, []
    for _ in range(2):
        for net in (Net("sequence"), Net("image_and_mask")):
            model = accelerator.prepare(net, torch.optim.SGD(net.parameters()))[0]
            for _ in range(2):
                (loss := model(*inputs)).backward()
                losses.append(loss.item())
        assert net.modes[-1] == 0
        vars(plugin.mixed_precision_policy).pop("_fsdp_compat_by_accelerate", None)
    assert losses[:4] == losses[4:] and not is_announced("float-inputs")


@BOTH
@pytest.mark.parametrize("fsdp", [1, 2])
def test_images_sequences_and_masks_keep_stocks_bits(on_ranks, fsdp):
    on_ranks(rounded_anyway, fsdp)


class Averaging(nn.Module):
    def __init__(self):
        super().__init__()
        self.linear, self.norm = nn.Linear(8, 4), nn.BatchNorm1d(4)
        self.register_buffer("freq", torch.full((4,), 1 / 6))
        self.norm.running_mean += 0.1

    def forward(self, x):
        hidden = self.norm(self.linear(x))
        self.freq.lerp_(hidden.detach().sigmoid().mean(0).to(self.linear.weight.dtype), 0.5)
        return hidden.float().sin().mean()


def running_averages():
    jobs.launch(1, auto_wrap_policy="NO_WRAP")
    net, x = Averaging().to(rig.device()), batch()[0][0]
    (alone := copy.deepcopy(net))(x)
    jobs.prepare(net, mixed_precision="bf16")[1](x).backward()
    assert net.freq.dtype is torch.float32
    assert torch.allclose(net.freq, alone.freq, atol=0.01)
    assert torch.allclose(net.norm.running_mean.float(), alone.norm.running_mean, atol=0.01)


def test_a_buffer_that_stays_in_fp32_is_still_updated(on_ranks):
    on_ranks(running_averages)


class Positioned(nn.Linear):
    def __init__(self):
        super().__init__(8, 8)
        self.register_buffer("positions", torch.randn(4, 8))
        self.register_buffer("mask", torch.ones(4, 8))
        self.register_buffer("half_of", torch.tensor(0.5))

    def forward(self, x):
        self.seen = (super().forward(x) + self.positions) * self.mask * self.half_of
        return self.seen.sum()


def constant_tables():
    jobs.launch(1, auto_wrap_policy="NO_WRAP")
    jobs.prepare(net := Positioned(), mixed_precision="bf16")[1](batch()[0]).backward()
    assert net.seen.dtype is torch.bfloat16 and not is_announced("buffer-precision")


def test_a_constant_table_does_not_widen_the_activations(on_ranks):
    on_ranks(constant_tables)


class Scaled(nn.Linear):
    def __init__(self):
        super().__init__(8, 8)
        self.register_buffer("gain", torch.ones(8))

    def forward(self, x):
        hidden = super().forward(x)
        self.seen = [(hidden * gain).dtype for gain in (self.gain, self.gain[None], self.gain.float())]
        return hidden.sum()


def constant_vectors():
    jobs.launch(1, auto_wrap_policy="NO_WRAP")
    jobs.prepare(net := Scaled(), mixed_precision="bf16")[1](batch()[0]).backward()
    assert net.seen == [torch.bfloat16, torch.bfloat16, torch.float32]


@BOTH
def test_a_vector_of_ones_widens_nothing(on_ranks):
    on_ranks(constant_vectors)


def halved_count(fsdp):
    jobs.launch(fsdp)
    model, seen = toys.llama(layers=1), []
    model.model.register_forward_pre_hook(lambda *call: seen.append(call[2]["num_items_in_batch"]), with_kwargs=True)
    labels = toys.tokens(2, length=131)
    labels[0, 1] = -100
    batch = {"input_ids": toys.tokens(2, length=131), "labels": labels}
    trainer = jobs.trainer(model, batch, max_steps=1, bf16=True, average_tokens_across_devices=True)
    get_samples = trainer.get_batch_samples

    def halving(*args):
        samples, count = get_samples(*args)
        count /= 2
        return samples, count

    trainer.get_batch_samples = halving
    trainer.train()
    assert float(seen[0]) == 259 / 2


@pytest.mark.parametrize("fsdp", [1, 2])
def test_the_token_count_may_be_divided_in_place(on_ranks, fsdp):
    on_ranks(halved_count, fsdp)


def runs_of_a_layer():
    jobs.launch(1, auto_wrap_policy="NO_WRAP")
    net, runs = toys.llama(use_cache=False).train(), []
    net.gradient_checkpointing_enable({"use_reentrant": True})
    net.model.layers[0].mlp.register_forward_hook(lambda *_: runs.append(None))
    jobs.prepare(net)[1](**toys.mine(toys.lm_batch(2))).loss.backward()
    assert len(runs) == 2


@BOTH
def test_a_layer_runs_as_often_as_with_reentry(on_ranks):
    on_ranks(runs_of_a_layer)


def frozen_outer_unit(is_root):
    rig.start()
    net, batch, has_graph = toys.llama(use_cache=False).requires_grad_(False), toys.lm_batch(4), []
    for layer in net.model.layers:
        layer.mlp.requires_grad_(True)
    want = reference.sgd(net, batch, steps=2)
    net.enable_input_require_grads()
    net.gradient_checkpointing_enable({"use_reentrant": True})
    net.model.layers[0].self_attn.register_forward_pre_hook(lambda *_: has_graph.append(torch.is_grad_enabled()))
    blocks = [type(net.model.layers[0].mlp)] + ([] if is_root else [type(net.model)])
    model = jobs.shard(1, net.train(), *blocks)
    optimizer = torch.optim.SGD(model.parameters(), lr=0.1)
    for _ in range(2):
        model(**toys.mine(batch)).loss.backward()
        optimizer.step()
        optimizer.zero_grad()
    assert has_graph[:2] == [False, True]
    reference.expect_weights(model, want)
    model.requires_grad_(True)
    model(**toys.mine(batch)).loss.backward()
    assert has_graph[-2:] == [True, True]


@BOTH
@pytest.mark.parametrize("is_root", [True, False])
def test_layers_in_a_frozen_unit_still_reenter(on_ranks, is_root):
    on_ranks(frozen_outer_unit, is_root)


class Headed(nn.Module):
    def __init__(self):
        super().__init__()
        self.base, self.head = toys.llama().model, nn.Linear(33, 1)
        self._no_split_modules = self.base._no_split_modules

    def forward(self, ids):
        hidden = self.base(ids).last_hidden_state
        return self.head(torch.cat([hidden, ids[..., None] / toys.VOCAB], -1)).float().mean()


def own_head():
    jobs.launch(2)
    net, ids = Headed().to(rig.device()), toys.tokens(2).to(rig.device())
    want, model = net(ids).item(), jobs.prepare(net, mixed_precision="bf16")[1]
    for _ in range(2):
        (loss := model(ids)).backward()
    assert loss.item() == pytest.approx(want, abs=0.01)


def test_a_head_on_a_transformers_model_may_make_fp32_tensors(on_ranks):
    on_ranks(own_head)


class Careful(tf.LlamaForCausalLM):
    _keep_in_fp32_modules_strict = ["input_layernorm"]


def declared_fp32():
    jobs.launch(1)
    model, seen = Careful.from_pretrained(jobs.on_disk(toys.llama()), dtype=torch.bfloat16), []
    model.model.layers[0].input_layernorm.register_forward_hook(lambda norm, *_: seen.append(norm.weight.dtype))
    jobs.prepare(model, mixed_precision="bf16")[1](**toys.mine(toys.lm_batch(2))).loss.backward()
    assert seen == [torch.float32]


def test_a_module_that_its_model_keeps_in_fp32_computes_in_it(on_ranks):
    on_ranks(declared_fp32)


def empty_cache():
    jobs.launch(1, auto_wrap_policy="NO_WRAP")
    net = nn.Linear(8, 8)
    net.register_buffer("cache", torch.zeros(4, 16, 8))
    jobs.prepare(net, mixed_precision="bf16")[1](torch.ones(2, 8, device=rig.device()))
    assert net.cache.dtype == torch.bfloat16


def test_a_cache_that_begins_as_zeros_is_cast(on_ranks):
    on_ranks(empty_cache)


def teachers():
    jobs.launch(2, cpu_ram_efficient_loading=True)
    base, ids = toys.llama(tied=True), toys.tokens(2)
    folder = jobs.on_disk(base)
    load = functools.partial(tf.LlamaForCausalLM.from_pretrained, folder, dtype=torch.bfloat16)
    overwritten = load()
    torch.distributed.barrier()
    if rig.rank():
        open(f"{folder}/model.safetensors", "r+b").write(open(f"{folder}/model.safetensors", "rb").read())  # noqa: SIM115
        with pytest.raises(FsdpCompatError, match="was written to after from_pretrained"):
            overwritten(ids)
    torch.distributed.barrier()
    teacher = load()
    torch.distributed.barrier()
    if rig.rank():
        shutil.rmtree(folder)
    assert (copy.deepcopy(teacher)(ids).logits - base(ids).logits).abs().max() < 0.02


@BOTH
def test_a_converted_teacher_outlives_its_files(on_ranks):
    on_ranks(teachers)


def test_finding_a_calls_tensors_rebuilds_no_dataclass():
    @dataclasses.dataclass
    class Batch:
        first: torch.Tensor
        rest: list

        def __post_init__(self):
            made.append(self)

    made, tensors = [], [torch.ones(1), torch.ones(2), torch.ones(3)]
    found = tensors_in((Batch(tensors[0], [tensors[1]]), {"last": tensors[2]}))
    assert list(map(id, found)) == list(map(id, tensors)) and len(made) == 1
