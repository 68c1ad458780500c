"""Scripts with habits of their own, right on stock libraries, which a patch could take for its fault."""

import copy

import pytest
import torch
import torch.distributed as dist
from torch import nn
from torch.distributed.fsdp import ShardingStrategy

from fsdp_compat import rig
from fsdp_compat.scenarios import jobs, reference, toys, tricky

WHOLE = {"sharding_strategy": ShardingStrategy.NO_SHARD, "use_orig_params": True}


def loss_of(model):
    return model(**toys.mine(tricky.batch()))["loss"]


def sharded(fsdp, model=None, **options):
    rig.start()
    return jobs.shard(fsdp, model or tricky.build("plain"), tricky.Block, **options)


def expect_two_steps(model):
    reference.expect_weights(model, reference.sgd(tricky.build("plain"), tricky.batch(), steps=2))


class TwoHeads(nn.Module):
    def __init__(self):
        super().__init__()
        torch.manual_seed(0)
        self.heads = nn.ModuleList(nn.Linear(4, 4) for _ in range(2))

    def forward(self, task):
        return self.heads[task](torch.ones(4, device=rig.device())).square().sum()


def heads_in_turn_with_a_closure():
    model, alone = sharded(1, TwoHeads(), use_orig_params=False), TwoHeads().to(rig.device())
    for net in (model, alone):
        optimizer = torch.optim.SGD(net.parameters(), lr=0.1)
        for step in range(4):
            optimizer.zero_grad()
            optimizer.step(lambda: net(step % 2).backward())  # noqa: B023
    reference.expect_weights(model, alone)


def gradients_on_one_rank():
    model = sharded(2)
    optimizer = torch.optim.SGD(model.parameters(), lr=0.1)
    with torch.set_grad_enabled(rig.rank() == 0):
        loss_of(model)
    tricky.train(model, optimizer)
    expect_two_steps(model)


def saliency_on_one_replica():
    model, features = sharded(1, **WHOLE | {"use_orig_params": False}), []
    tricky.train(model, optimizer := torch.optim.SGD(model.parameters(), lr=0.1), steps=1)
    with model.embedding.register_forward_hook(lambda *call: features.append(call[2])):
        if rig.rank() == 0:
            torch.autograd.grad(loss_of(model), features[0])
    tricky.train(model, optimizer, steps=1)
    expect_two_steps(model)


def replicas_differ_in_an_unused_head():
    rig.start()
    model = tricky.build("plain")
    torch.manual_seed(rig.rank())
    model.pooler = nn.Linear(2, 2)
    tricky.train(sharded(1, model, **WHOLE))


def clipping_that_ranks_do_unequally():
    model = sharded(1, use_orig_params=True)
    optimizer = torch.optim.SGD(model.parameters(), lr=0.1)
    for _ in range(2):
        loss_of(model).backward()
        if rig.rank() == 0:
            nn.utils.clip_grad_norm_(model.parameters(), 1e9, error_if_nonfinite=True)
        for parameter in model.parameters():
            if parameter.grad is not None:
                nn.utils.clip_grad_norm_(parameter, 100)
        optimizer.step()
        optimizer.zero_grad()
    expect_two_steps(model)


def flags_put_back():
    model = sharded(2)
    with torch.no_grad():
        loss_of(model)
    flags = {parameter: parameter.requires_grad for parameter in model.parameters()}
    model.layers.requires_grad_(False)
    model.head.requires_grad_(False)
    loss_of(model).backward()
    for parameter, flag in flags.items():
        parameter.requires_grad_(flag)
    assert all(parameter.requires_grad for parameter in model.parameters())


class TwoMomenta(torch.optim.Optimizer):
    def __init__(self, parameters):
        super().__init__(parameters, {"lr": 0.05})

    @torch.no_grad()
    def step(self, closure=None):
        for parameter in (p for p in self.param_groups[0]["params"] if p.grad is not None):
            momenta = self.state[parameter].setdefault("momenta", [torch.zeros_like(parameter) for _ in range(2)])
            for momentum, beta in zip(momenta, (0.5, 0.9), strict=True):
                parameter.sub_(momentum.mul_(beta).add_(parameter.grad), alpha=0.05)


def state_in_lists():
    from accelerate import Accelerator

    jobs.launch(2, transformer_cls_to_wrap="Block")
    accelerator, model = Accelerator(), tricky.build("plain")
    model, optimizer = accelerator.prepare(model, TwoMomenta(model.parameters()))
    tricky.train(model, optimizer)
    accelerator.save_state(rig.scratch() / "state")
    dist.barrier()
    tricky.train(model, optimizer)
    want = copy.deepcopy(reference.weights(model))
    accelerator.load_state(rig.scratch() / "state")
    tricky.train(model, optimizer)
    assert reference.max_diff(reference.weights(model), want) == 0


def optimizer_of_nonempty_slices():
    model = sharded(1, use_orig_params=True)
    held = [p for p in (model.embedding.weight, model.head.weight, model.layers[0].up.bias) if p.numel()]
    tricky.train(model, TwoMomenta(held))
    dist.barrier()


def count_made_a_tensor():
    def loss(logits, labels, vocab_size, num_items_in_batch=None, **_):
        total = nn.functional.cross_entropy(logits[:, :-1].flatten(0, 1), labels[:, 1:].flatten(), reduction="sum")
        return total / torch.tensor(labels[:, 1:].numel() if num_items_in_batch is None else num_items_in_batch)

    jobs.launch(2)
    model, batch = toys.llama(), toys.lm_batch(4)
    model.loss_function = loss
    want = reference.sgd(model, batch, steps=2)
    trainer = jobs.trainer(model, batch, optim="sgd", learning_rate=0.1, max_steps=2)
    trainer.train()
    reference.expect_weights(trainer.model, want)


def count_of_the_scripts_own():
    jobs.launch(2)
    model, batch = toys.llama(), toys.lm_batch(4)
    want = reference.sgd(model, batch, steps=2)
    trainer = jobs.trainer(model, batch, optim="sgd", learning_rate=0.1, max_steps=2)

    class Counting(type(trainer)):
        def compute_loss(self, model, inputs, return_outputs=False, num_items_in_batch=None):
            count = self.accelerator.gather((inputs["labels"] != -100).sum()).sum()
            return super().compute_loss(model, inputs, return_outputs, count)

    trainer.__class__ = Counting
    trainer.train()
    reference.expect_weights(trainer.model, want)


def gradient_given_to_an_unused_head():
    model, alone = sharded(1, TwoHeads(), use_orig_params=True), TwoHeads().to(rig.device())
    for net in (model, alone):
        optimizer = torch.optim.SGD(net.parameters(), lr=0.1)
        net(0).backward()
        for parameter in net.parameters():
            parameter.grad = torch.ones_like(parameter)
        net(0).backward()
        optimizer.step()
    reference.expect_weights(model, alone)


def own_head_clipped_beside_a_frozen_base():
    net, alone = TwoHeads(), TwoHeads()
    for each in (net, alone):
        each.heads[0].requires_grad_(False)
    model = sharded(1, net.to(rig.device()), use_orig_params=True, ignored_states=[net.heads[1]])
    for each in (model, alone.to(rig.device())):
        (each(1) * (1 + rig.rank())).backward()
        nn.utils.clip_grad_norm_(each.parameters(), 0.1)
    torch.testing.assert_close(net.heads[1].weight.grad, alone.heads[1].weight.grad)


def input_gradient_by_torch_func():
    def build():
        torch.manual_seed(0)
        return nn.Sequential(nn.Linear(4, 4), nn.Unflatten(1, (2, 2))).to(rig.device())

    model, inputs = sharded(2, build()), torch.ones(2, 4, device=rig.device())
    model(inputs).sum().backward()
    gradients = [torch.func.grad(lambda x, net=net: net(x).sum())(inputs) for net in (model, build())]
    torch.testing.assert_close(*gradients)


def unused_head_resumed_by_torch():
    from torch.distributed import checkpoint
    from torch.distributed.checkpoint.state_dict import get_optimizer_state_dict

    for kind in (torch.optim.NAdam, torch.optim.RAdam, torch.optim.Adamax, torch.optim.Adadelta):
        net = tricky.build("plain")
        net.pooler = nn.Linear(2, 2)
        model = sharded(1, net, use_orig_params=True)
        optimizer, folder = kind(model.parameters()), f"{rig.scratch()}/{kind.__name__}"
        tricky.train(model, optimizer, steps=1)
        checkpoint.save(get_optimizer_state_dict(model, optimizer), checkpoint_id=folder)
        checkpoint.load(get_optimizer_state_dict(model, kind(model.parameters())), checkpoint_id=folder)


def each_ranks_own_head_and_buffer():
    """Both start as a replica's would, so no fact tells this job from one that forgot to average."""
    jobs.launch(2, transformer_cls_to_wrap="Block", ignored_modules="head", cpu_ram_efficient_loading=True)
    net = tricky.build("plain")
    net.register_buffer("offset", torch.tensor(rig.rank()), persistent=False)
    model = jobs.prepare(net)[1]
    assert net.offset == rig.rank()
    loss_of(model).backward()
    dist.all_reduce(mean := net.head.weight.grad / rig.world())
    assert not torch.allclose(mean, net.head.weight.grad)


@pytest.mark.parametrize(
    "job",
    [
        heads_in_turn_with_a_closure,
        gradients_on_one_rank,
        saliency_on_one_replica,
        replicas_differ_in_an_unused_head,
        clipping_that_ranks_do_unequally,
        flags_put_back,
        state_in_lists,
        optimizer_of_nonempty_slices,
        count_made_a_tensor,
        each_ranks_own_head_and_buffer,
        count_of_the_scripts_own,
        gradient_given_to_an_unused_head,
        own_head_clipped_beside_a_frozen_base,
        pytest.param(input_gradient_by_torch_func, marks=pytest.mark.long),
        pytest.param(unused_head_resumed_by_torch, marks=pytest.mark.long),
    ],
)
def test_it_stays_right(on_ranks, job):
    for disabled in ("all", ""):
        on_ranks(job, env={"FSDP_COMPAT_DISABLE": disabled}, collective_timeout=20)
