"""Training scripts that are right on stock libraries, or are told of their mistake there. Each runs both ways."""

import copy
from collections.abc import Mapping

import pytest
import torch
import torch.distributed as dist
import transformers as tf
from torch import nn
from torch.nn.utils import prune

from fsdp_compat import rig
from fsdp_compat.fsdp import units
from fsdp_compat.scenarios import jobs, reference, toys
from fsdp_compat.scenarios.clients.distillation_loss import distill
from tests import habits
from tests.habits import IDS, Block, Net, case, expect_alike, mine, sgd, shard, train


class Features(nn.Module):
    """`prepare` makes 40 features of the input and the buffer."""

    def __init__(self, prepare, buffer, persistent=True):
        super().__init__()
        self.prepare, self.layer = prepare, nn.Linear(40, 40)
        self.register_buffer("buffer", buffer, persistent)

    def forward(self, x):
        features = self.prepare(self, x)
        self.dtype_seen = features.dtype
        return self.layer(features).float().square().mean()


def in_bf16(fsdp, model, x):
    jobs.launch(fsdp, auto_wrap_policy="NO_WRAP")
    want = copy.deepcopy(model)(x).item()
    assert jobs.prepare(model, mixed_precision="bf16")[1](x).item() == pytest.approx(want, rel=0.05)


def constant_column():
    x = torch.randn(16, 40).index_fill(1, torch.tensor(3), 0.3)
    scale = torch.ones(40).index_fill(0, torch.tensor(3), 2.0**20)
    in_bf16(1, Features(lambda net, x: (x - net.buffer) * scale, x[0].clone()), x)


def fill_values():
    x, fill = torch.randn(16, 40), torch.full((40,), -9999.0)
    x[::2] = fill
    in_bf16(1, Features(lambda net, x: x.masked_fill(x == net.buffer, 0), fill), x)


def activations_stay_narrow(way):
    if way == "cat":
        model = Features(lambda net, x: torch.cat([net.buffer, net.layer(x)]), torch.zeros(1, 40))
    elif way == "device":
        model = Features(lambda net, x: net.layer(x) * net.buffer.to(x.device), torch.linspace(0, 1, 40))
    else:
        model = Features(lambda net, x: net.layer(x).to(net.buffer), torch.tensor(0.0), persistent=False)
    in_bf16(1, model, torch.randn(16, 40))
    assert model.dtype_seen is torch.bfloat16


def compiled_with_a_buffer():
    def scatter(net, x):
        return torch.zeros_like(x).index_add(0, torch.arange(16), x * net.buffer.exp())

    compiled = torch.compile(scatter, backend="eager")
    in_bf16(1, Features(compiled, torch.linspace(0, 1, 40), persistent=False), torch.randn(16, 40))


def sorted_times():
    def gaps(_, times):
        return times.gather(1, times.sort(dim=1).indices).float().diff(dim=1).sqrt().repeat(1, 2).bfloat16()

    jobs.launch(2, auto_wrap_policy="NO_WRAP")
    torch.manual_seed(0)
    assert jobs.prepare(Features(gaps, None), mixed_precision="bf16")[1](torch.rand(64, 21)).isfinite()


def clipped_by_a_mask():
    def angles(_, cosines):
        cosines[cosines > 1] = 1
        return cosines.float().acos().repeat(1, 20).bfloat16()

    jobs.launch(1, auto_wrap_policy="NO_WRAP")
    assert jobs.prepare(Features(angles, None), mixed_precision="bf16")[1](torch.tensor([[1.002, 0.5]])).isfinite()


class Store(Mapping):
    def __getitem__(self, key):
        raise AssertionError("the model reads none of it")

    def __iter__(self):
        return iter("ab")

    def __len__(self):
        return 2


class WithStem(Net):
    """A unit beside the chain of blocks may be a tower, so the import looks at the arguments."""

    def __init__(self):
        super().__init__()
        self.stem = Block()

    def body(self, hidden):
        return super().body(self.stem(hidden))


def unusual_arguments():
    teacher = nn.Linear(1, 1)
    teacher.requires_grad = False
    expect_alike(2, WithStem, lambda model, ids: train(model, ids, teacher=teacher, store=Store()))


def flags_of_samples():
    model = shard(2, WithStem())
    optimizer, counts = sgd(model), []
    for step in range(12):
        before = habits.collectives()
        train(
            model,
            mine(),
            1,
            optimizer,
            meta=[{"flip": step > 8 and rig.rank() == 0}],
            files={f"{step * rig.rank()}.png": "cat"},
        )
        counts.append(habits.collectives() - before)
    assert counts[-1] <= 14  # five units are reduced, and gathered at most twice


class Resting(Net):
    rests = False

    def forward(self, ids):
        hidden = self.body(self.table(ids))
        return (hidden if Resting.rests else self.head(hidden)).square().mean()


def state_zeroed_in_place():
    def script(model, ids):
        optimizer = torch.optim.Adam(model.parameters(), lr=0.01, betas=(0.0, 0.99), eps=1e-4)
        for Resting.rests in (False, True):
            train(model, ids, 3, optimizer)
        for value in (value for state in optimizer.state.values() for value in state.values()):
            value.zero_()
        Resting.rests = False
        train(model, ids, 3, optimizer)

    expect_alike(1, Resting, script, use_orig_params=False)


def decays_only_the_head():
    def script(model, ids):
        named = [(name, parameter) for name, parameter in model.named_parameters() if parameter.numel()]
        groups = [[parameter for name, parameter in named if ("head" in name) == decays] for decays in (False, True)]
        train(model, ids, 2, torch.optim.SGD([{"params": groups[0]}, {"params": groups[1], "weight_decay": 1}], lr=0.1))

    expect_alike(1, Net, script)


def ignored_layer_pruned():
    jobs.launch(1)
    model = toys.llama()
    trainer = jobs.trainer(model, toys.lm_batch(4))
    trainer.accelerator.state.fsdp_plugin.ignored_modules = [model.lm_head]

    class Pruning(tf.TrainerCallback):
        def on_pre_optimizer_step(self, *_, **__):
            for parameter in model.lm_head.parameters():
                dist.all_reduce(parameter.grad.div_(rig.world()))

        def on_step_end(self, args, state, control, **_):
            if state.global_step == 2:
                prune.identity(model.lm_head, "weight")

    want = reference.adam(model, toys.lm_batch(4))
    trainer.add_callback(Pruning)
    trainer.train()
    torch.testing.assert_close(model.lm_head.weight_orig, want.lm_head.weight, atol=1e-4, rtol=0)


class Stateful(Net):
    def body(self, hidden):
        for block in self.blocks:
            hidden = block(hidden + block.up.weight.new_zeros(16))
        return hidden


def state_from_a_weight():
    expect_alike(1, Stateful, train)
    assert "up.weight" in shard(1, Stateful()).blocks[0]._flat_param._fqns


class Probing(Net):
    def forward(self, ids, probes=False):
        if probes:
            return [block.down(block.up(self.table(ids))) for block in self.blocks]
        return super().forward(ids)


def branch_that_passes_the_blocks_by():
    expect_alike(1, Probing, train)
    assert all(map(units.is_fsdp1, shard(1, Probing()).blocks))


class OpaqueSum(torch.autograd.Function):
    @staticmethod
    def forward(context, terms):
        context.shape = terms.shape
        return terms.sum()

    @staticmethod
    def backward(context, gradient):
        return gradient.expand(context.shape)


class Weighted(nn.Linear):
    def forward(self, x, labels, **kwargs):
        terms = super().forward(x).square().flatten()
        losses = {"dot": terms.dot(labels), "opaque": OpaqueSum.apply(terms), "divided": terms.sum() / 64}
        return {"loss": losses[self.way]}


def weighted_sum(way):
    jobs.launch(2, auto_wrap_policy="NO_WRAP")
    torch.manual_seed(0)
    model, batch = Weighted(4, 1), {"x": torch.randn(4, 4), "labels": torch.rand(4)}
    model.way = way
    want = reference.sgd(model, batch)
    trainer = jobs.trainer(model, batch, optim="sgd", learning_rate=0.1, max_steps=1)
    trainer.train()
    reference.expect_weights(trainer.model, want)


class OwnLoss(tf.Trainer):
    def compute_loss(self, model, inputs, return_outputs=False, num_items_in_batch=None):
        outputs = super().compute_loss(model, inputs, True, num_items_in_batch)[1]
        loss = outputs.logits.square().mean() / (self.args.gradient_accumulation_steps if model.training else 1)
        return (loss, outputs) if return_outputs else loss


def override_discards_trainers_loss(evaluates):
    jobs.launch(1)
    alone, batch = toys.t5(), toys.lm_batch(4)
    options = jobs.arguments(2, max_steps=1, optim="sgd", learning_rate=0.1, gradient_accumulation_steps=2)
    trainer = OwnLoss(copy.deepcopy(alone), tf.TrainingArguments(**options), train_dataset=toys.rows_of(batch))
    (loss := alone(**batch).logits.square().mean()).backward()
    sgd(alone).step()
    if evaluates:
        assert trainer.evaluate(toys.rows_of(batch))["eval_loss"] == pytest.approx(loss.item(), rel=1e-4)
    else:
        trainer.train()
        reference.expect_weights(trainer.model, alone)


def own_label_smoother():
    def smoother(outputs, labels, **_):
        return outputs["logits"].square().mean()

    jobs.launch(2)
    trainer = jobs.trainer(toys.llama(), toys.lm_batch(4), max_steps=1, average_tokens_across_devices=False)
    trainer.label_smoother = smoother
    trainer.train()
    smoother((alone := toys.llama())(**toys.lm_batch(4)), None).backward()
    torch.optim.AdamW(alone.parameters(), **reference.ADAM).step()
    reference.expect_weights(trainer.model, alone)


def own_sum_clipped_by_value():
    from torch.distributed.device_mesh import init_device_mesh
    from torch.distributed.fsdp import ShardingStrategy

    def script(model, ids):
        optimizer = sgd(model)
        model(ids).backward()
        for parameter in model.parameters() if ids is not IDS else ():
            dist.all_reduce(parameter.grad)
        nn.utils.clip_grad_value_(model.parameters(), 0.01)
        optimizer.step()

    rig.start()
    mesh = init_device_mesh("cpu", (2, 1))
    expect_alike(1, Net, script, sharding_strategy=ShardingStrategy.HYBRID_SHARD, device_mesh=mesh)


def count_beside_router_logits():
    def loss(logits, labels, vocab_size, num_items_in_batch, **_):
        return logits.float().square().sum() / num_items_in_batch.clamp(min=1)

    jobs.launch(2)
    model = toys.llama(output_router_logits=True)
    model.loss_function = loss
    assert jobs.trainer(model, toys.lm_batch(4), bf16=True, max_steps=1).train().training_loss > 0


def backward_again_after_a_step():
    model = shard(1, Net())
    (loss := model(mine())).backward(retain_graph=True)
    sgd(model).step()
    with pytest.raises(RuntimeError):
        loss.backward()


def collective_in_attention():
    from transformers.integrations.sdpa_attention import sdpa_attention_forward

    def attention(*args, **kwargs):
        dist.all_reduce(torch.zeros(1))
        return sdpa_attention_forward(*args, **kwargs)

    rig.start()
    model, prompt = toys.llama(), toys.tokens(1, 5, seed=3 + rig.rank())
    options = {"max_new_tokens": 6, "do_sample": False, "eos_token_id": None}
    options["eos_token_id"] = model.generate(toys.tokens(1, 5, seed=3), **options)[0, 6].item()  # rank 0 ends early
    want = model.generate(prompt, **options)
    tf.AttentionInterface.register("reducing", attention)
    model.config._attn_implementation = "reducing"
    assert jobs.shard(2, model).generate(prompt, **options).equal(want)


@pytest.mark.parametrize(
    ("job", "args"),
    [
        *map(case, (constant_column, fill_values, compiled_with_a_buffer, sorted_times)),
        *(case(activations_stay_narrow, way) for way in ("cat", "device", "to")),
        *map(case, (unusual_arguments, flags_of_samples, state_zeroed_in_place, ignored_layer_pruned)),
        *map(case, (state_from_a_weight, count_beside_router_logits, backward_again_after_a_step)),
        *(case(weighted_sum, way) for way in ("dot", "opaque", "divided")),
        *map(case, (clipped_by_a_mask, decays_only_the_head, own_sum_clipped_by_value)),
        *map(case, (branch_that_passes_the_blocks_by, own_label_smoother)),
        *(case(override_discards_trainers_loss, evaluates) for evaluates in (False, True)),
        case(collective_in_attention),
        case(distill, 2, "own-mean"),
    ],
)
def test_it_stays_right(on_ranks, job, args):
    habits.expect_right_both_ways(on_ranks, job, args)


def assigned_tie():
    from accelerate import init_empty_weights

    jobs.launch(2, cpu_ram_efficient_loading=True)
    source, batch = toys.llama(tied=True), toys.lm_batch(4)
    want = reference.sgd(source, batch)
    with init_empty_weights():
        model = tf.LlamaForCausalLM(source.config)
    if rig.rank() == 0:
        model.load_state_dict(source.state_dict(), assign=True)
    _, model, optimizer = jobs.prepare(model)
    model(**toys.mine(batch)).loss.backward()
    optimizer.step()
    reference.expect_weights(model, want)


def test_a_tie_that_assigning_has_split_trains_as_one(on_ranks):
    on_ranks(assigned_tie)


def clips_an_early_list():
    jobs.launch(2, transformer_cls_to_wrap=Block.__name__)
    alone, model = Net(), Net()
    early = list(model.parameters())
    accelerator, model, optimizer = jobs.prepare(model)
    alone(IDS).backward()
    model(mine()).backward()
    nn.utils.clip_grad_value_(alone.parameters(), 0.01)
    accelerator.clip_grad_value_(early, 0.01)
    sgd(alone).step()
    optimizer.step()
    reference.expect_weights(model, alone)


def test_clipping_by_value_reaches_a_list_from_before_sharding(on_ranks):
    on_ranks(clips_an_early_list)
