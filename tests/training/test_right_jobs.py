"""Jobs that are right on stock libraries, and that pass through a patch, stay right. Each runs both ways."""

import copy
import functools
import os

import pytest
import torch
import torch.distributed as dist
import transformers as tf
from torch import nn
from torch.distributed.fsdp import FullyShardedDataParallel as FSDP

from fsdp_compat import FsdpCompatError, rig
from fsdp_compat.fsdp import units
from fsdp_compat.scenarios import jobs, reference, sampling, skipping, toys, tricky, uneven_use
from tests.differential.gauges import Gauges


def uneven_evaluation(fsdp, kind):
    """The units stay gathered, so passes after the first hold no collective. Nobody runs llava's tower."""
    rig.start()
    alone = (uneven_use.llava() if kind == "llava" else toys.llama()).eval()
    model = jobs.shard(fsdp, copy.deepcopy(alone), *uneven_use.layers_of(alone), **sampling.kept_after_forward(fsdp))
    with torch.no_grad():
        for seed in range(2 + 2 * rig.rank()):
            ids = toys.tokens(1, seed=seed)
            torch.testing.assert_close(model(input_ids=ids).logits, alone(input_ids=ids).logits)
    dist.barrier()


def uneven_generation():
    rig.start()
    alone = sampling.build("llama")
    model = jobs.shard(2, copy.deepcopy(alone), reshard_after_forward=False)
    for _ in range(1 + 2 * rig.rank()):
        assert model.generate(**sampling.prompt(), synced_gpus=False).equal(alone.generate(**sampling.prompt()))
    dist.barrier()


def one_replica_evaluates(fsdp):
    rig.start()
    alone = tricky.build("plain")
    model = jobs.shard(fsdp, copy.deepcopy(alone), tricky.Block, **uneven_use.options(fsdp, ("hybrid",)))
    with torch.no_grad():
        for _ in range(2 * (rig.rank() < 2)):
            torch.testing.assert_close(model(**tricky.batch())["loss"], alone(**tricky.batch())["loss"])
    tricky.train(model)
    reference.expect_weights(model, reference.sgd(alone, tricky.batch(), steps=2))


def uneven_micro_batches(fsdp, strategy):
    """Rank 0 has one, so it reduces while the other has yet to run two more."""
    rig.start()
    model, batch = tricky.build("plain"), toys.lm_batch(4)
    model.tower = nn.ModuleList([tricky.Block(), tricky.Block()])  # never run
    want = reference.sgd(model, batch, steps=5)
    model = jobs.shard(fsdp, model, tricky.Block, **uneven_use.options(fsdp, (strategy,)))
    optimizer, rows = torch.optim.SGD(model.parameters(), lr=0.1), [[0], [1, 2, 3]][rig.rank()]
    for row in rows * 5:
        last = row == rows[-1]
        if fsdp == 2:
            model.set_requires_gradient_sync(last)
            model.set_reshard_after_backward(last)
        with model.no_sync() if fsdp == 1 and not last else torch.enable_grad():
            (model(**{key: value[row : row + 1] for key, value in batch.items()})["loss"] / 2).backward()
        if last:
            optimizer.step()
            optimizer.zero_grad()
    reference.expect_weights(model, want)


def rank_0_logs_the_norm():
    rig.start()
    model = jobs.shard(1, tricky.build("plain"), tricky.Block, use_orig_params=True)
    optimizer = torch.optim.SGD(model.parameters(), lr=0.1)
    if rig.rank() == 0:
        optimizer.register_step_pre_hook(lambda *_: print(nn.utils.clip_grad_norm_(model.parameters(), torch.inf)))
    tricky.train(model, optimizer)
    reference.expect_weights(model, reference.sgd(tricky.build("plain"), tricky.batch(), steps=2))


class Sampler(nn.Module):
    def __init__(self):
        super().__init__()
        self.width = 3

    def generate(self):
        return torch.ones(self.width)


def another_generate(fsdp):
    model = tricky.build("plain")
    model.sampler = Sampler()
    model = jobs.shard(fsdp, model, tricky.Block)
    with torch.no_grad():
        assert rig.rank() or model.sampler.generate().sum() == 3
    dist.barrier()


class Watching(tricky.Net):
    def __init__(self):
        super().__init__()
        self.shows_norms = False

    def body(self, hidden, debug=False):
        if debug:
            self.norms = [layer.up.weight.norm() + layer.down.weight.norm() for layer in self.layers]
        for layer in self.layers:
            for name, parameter in layer.named_parameters():
                if name.endswith("bias") and not parameter.requires_grad:
                    raise ValueError(name)
            if self.shows_norms:
                print([parameter.norm() for parameter in layer.parameters()])
            hidden = layer(hidden.to(next(iter(layer.parameters()))))
        return hidden


class Declaring(tricky.Net):
    @property
    def _no_split_modules(self):
        return ["Block"]


def blocks_stay_units(fsdp, kind):
    jobs.launch(fsdp, **({"transformer_cls_to_wrap": "Block"} if kind == "watching" else {}))
    torch.manual_seed(0)
    model = Watching() if kind == "watching" else Declaring()
    want = reference.sgd(model, tricky.batch(), steps=2)
    _, model, optimizer = jobs.prepare(model)
    tricky.train(model, optimizer)
    tricky.expect_sharded_and_right(model, want)


def auto_wrap_turned_off():
    jobs.launch(1, auto_wrap_policy="SIZE_BASED_WRAP", min_num_params=0)
    assert len(units.units(jobs.prepare(toys.llama())[1])) == 1


def split_tie(use):
    rig.start()
    alone = toys.llama(tied=True)
    model = jobs.shard(2, copy.deepcopy(alone), nn.Embedding, *toys.blocks(alone))
    if use == "inference":
        with torch.no_grad():
            return torch.testing.assert_close(model(toys.tokens(1)).logits, alone(toys.tokens(1)).logits)
    model.tie_weights()
    tricky.train(model)
    reference.expect_weights(model, reference.sgd(alone, tricky.batch(), steps=2))


def unused_tower_traffic():
    rig.start()
    model, gauges = toys.llama(), Gauges()
    model.tower = nn.Linear(256, 512)
    weights = sum(parameter.nbytes for parameter in model.parameters())
    model = jobs.shard(2, model)
    gauges.start()
    tricky.train(model, steps=3)
    assert weights < gauges.traffic / 3 < 1.5 * weights  # the tower is gathered with the root, and not reduced


def newly_unused_with_hooks():
    """The optimizer steps in backward. A small parameter goes unused after the ranks have stopped comparing."""

    def train(model, batch):
        for parameter in model.parameters():
            optimizer = torch.optim.AdamW([parameter], **reference.ADAM)
            parameter.register_post_accumulate_grad_hook(lambda _, own=optimizer: own.step() or own.zero_grad())
        for step in range(4):
            (model(**batch)["loss"] + model.shift.sum() * 0.1 if step < 2 else model(**batch)["loss"]).backward()
        return model

    rig.start()
    model = tricky.build("plain")
    model.shift = nn.Parameter(torch.ones(2))
    want = train(copy.deepcopy(model), tricky.batch())
    reference.expect_weights(train(jobs.shard(2, model, tricky.Block), toys.mine(tricky.batch())), want)


def torchs_optimizer_state(kind):
    rig.start()
    model = tricky.build("plain")
    model.spare = nn.Linear(8, 8)
    make = {"adam": torch.optim.Adam, "rmsprop": torch.optim.RMSprop}[kind]
    want = copy.deepcopy(model)
    plain = make(want.parameters(), lr=0.01, eps=0.01)
    for _ in range(2):
        want(**tricky.batch())["loss"].backward()
        plain.step()
        plain.zero_grad()
    model = jobs.shard(1, model, tricky.Block, use_orig_params=True)
    first, second = (make(model.parameters(), lr=0.01, eps=0.01) for _ in range(2))
    tricky.train(model, first, steps=1)
    second.load_state_dict(FSDP.optim_state_dict_to_load(model, second, FSDP.optim_state_dict(model, first)))
    tricky.train(model, second, steps=1)
    reference.expect_weights(model, want)


def accumulated_means():
    """With no factor for the ranks, Trainer adds them up as it does on one process."""
    jobs.launch(1)
    model, batch = toys.t5(), {"input_ids": toys.tokens(4), "labels": toys.tokens(4, seed=2)}
    want = reference.sgd(model, batch, lr=0.2)
    options = {"per_device_train_batch_size": 1, "gradient_accumulation_steps": 2, "max_steps": 1, "optim": "sgd"}
    trainer = jobs.trainer(model, batch, learning_rate=0.1, average_tokens_across_devices=False, **options)
    trainer.train()
    reference.expect_weights(trainer.model, want)


class Dividing(tf.Trainer):
    def compute_loss(self, model, inputs, return_outputs=False, num_items_in_batch=None):
        return super().compute_loss(model, inputs, False, num_items_in_batch) / self.args.world_size


def own_correction(kind):
    """The script mends Trainer's loss itself."""
    jobs.launch(1 if kind == "divided" else 2)
    model, batch = toys.t5() if kind == "divided" else toys.llama(), toys.lm_batch(4)
    batch["labels"][:, 1] = -100  # so that as many labels count after the shift
    want, options = reference.sgd(model, batch, steps=2), {"optim": "sgd", "learning_rate": 0.1, "max_steps": 2}
    if kind == "shifted":
        batch["labels"], options["label_smoothing_factor"] = batch["labels"].roll(-1, 1), 1e-9
    trainer = jobs.trainer(model, batch, **options)
    trainer.__class__ = Dividing if kind == "divided" else tf.Trainer
    trainer.train()
    reference.expect_weights(trainer.model, want)


def shifted_then_padded():
    """A row's last label is not among its inputs, where padding stands in its place."""
    jobs.launch(2)
    model, batch = toys.llama(layers=1), toys.lm_batch(4)
    batch["labels"][:, :2], batch["labels"][:, 9:] = -100, -100
    want, options = reference.sgd(model, batch), {"optim": "sgd", "learning_rate": 0.1, "max_steps": 1}
    batch["labels"] = batch["labels"].roll(-1, 1)
    batch["input_ids"][:, 8:] = 0
    trainer = jobs.trainer(model, batch, label_smoothing_factor=1e-9, **options)
    trainer.train()
    reference.expect_weights(trainer.model, want)


class Elbo(nn.Linear):
    def forward(self, x, labels, **kwargs):
        scores = super().forward(x)
        return {"loss": -0.5 * scores.log_softmax(-1).gather(1, labels).sum() + 0.1 * scores.square().sum()}


def summed_terms():
    """A loss that adds up weighted sums over the rows needs Trainer's factor."""
    jobs.launch(2, auto_wrap_policy="NO_WRAP")
    torch.manual_seed(0)
    model, batch = Elbo(4, 4), {"x": torch.randn(4, 4), "labels": torch.arange(4)[:, None]}
    want = reference.sgd(model, batch)
    trainer = jobs.trainer(model, batch, optim="sgd", learning_rate=0.1, max_steps=1)
    trainer.train()
    reference.expect_weights(trainer.model, want)


def compiled_loss():
    """The loss reads the token count inside a graph that may not break."""
    jobs.launch(2)
    model, batch = toys.llama(), toys.lm_batch(4)
    want = reference.sgd(model, batch, steps=2)
    model.loss_function = torch.compile(model.loss_function, backend="eager", fullgraph=True)
    trainer = jobs.trainer(model, batch, optim="sgd", learning_rate=0.1, max_steps=2)
    trainer.train()
    reference.expect_weights(trainer.model, want)


def own_norm(max_norm):
    """The script all-reduces the squared norm, and rank 0 alone clips a list that is empty."""
    rig.start()
    alone = tricky.build("plain")
    model = jobs.shard(1, copy.deepcopy(alone), tricky.Block, use_orig_params=True)
    alone(**tricky.batch())["loss"].backward()
    model(**toys.mine(tricky.batch()))["loss"].backward()
    dist.all_reduce(square := nn.utils.clip_grad_norm_(model.parameters(), max_norm) ** 2)
    torch.testing.assert_close(square.sqrt(), nn.utils.clip_grad_norm_(alone.parameters(), max_norm))
    model.zero_grad()
    assert rig.rank() or nn.utils.clip_grad_norm_([], 1.0) == 0
    dist.barrier()


def compiled_clipping():
    rig.start()
    alone = tricky.build("plain")
    model = jobs.shard(2, copy.deepcopy(alone))
    for each, compiles in ((alone, False), (model, True)):
        each(**tricky.batch())["loss"].backward()
        clip = functools.partial(lambda params: nn.utils.clip_grad_norm_(params, 0.1), list(each.parameters()))
        torch.compile(clip, backend="eager", fullgraph=True, disable=not compiles)()
        torch.optim.SGD(each.parameters(), lr=0.1).step()
    reference.expect_weights(model, alone)


class Summed(nn.Linear):
    """Each rank holds its own copy, and every pass needs all of them."""

    def forward(self, hidden):
        dist.all_reduce(total := self.weight.sum())
        return super().forward(hidden) * total.tanh()


def local_experts():
    from torch.distributed.fsdp import fully_shard

    rig.start()
    model = sampling.build("llama")
    model.model.norm = expert = Summed(32, 32)
    options = sampling.prompt() | {"min_new_tokens": 6, "max_new_tokens": 6}
    want, kept = model.generate(**options), 6 - 3 * rig.rank()
    fully_shard(model, mesh=rig.mesh(), ignored_params=set(expert.parameters()))
    got = model.generate(**options | {"min_new_tokens": kept, "max_new_tokens": kept})
    assert got.equal(want[:, : got.shape[1]])


def unfrozen_later():
    os.environ["ACCELERATE_MIXED_PRECISION"] = "bf16"
    jobs.launch(2)
    model = toys.llama().bfloat16()
    model.lm_head.requires_grad_(False)
    _, model, _ = jobs.prepare(model)
    model.lm_head.requires_grad_(True)
    tricky.train(model)
    assert {parameter.dtype for parameter in model.parameters()} == {torch.float32}


def each_ranks_own_embeddings(fsdp):
    """Only the frozen blocks are sharded, and each rank tunes the embeddings to its own rows."""
    rig.start()
    alone, rows = toys.llama(use_cache=False), toys.mine(toys.lm_batch(4))
    alone.model.layers.requires_grad_(False)
    model = copy.deepcopy(alone)
    for index, block in enumerate(model.model.layers):
        model.model.layers[index] = jobs.shard(fsdp, block)
    for each in (alone, model):
        optimizer = torch.optim.SGD(each.get_input_embeddings().parameters(), lr=0.1)
        for _ in range(4):
            each(**rows).loss.backward()
            optimizer.step()
            each.zero_grad()
    torch.testing.assert_close(model.get_input_embeddings().weight, alone.get_input_embeddings().weight)


def case(job, *args, stack="latest", ranks=2):
    name = "-".join([job.__name__, *map(str, args)])
    return pytest.param(job, args, ranks, id=name, marks=pytest.mark.stacks(stack))


@pytest.mark.parametrize(
    ("job", "args", "ranks"),
    [
        case(uneven_evaluation, 1, "llama"),
        case(uneven_evaluation, 2, "llava"),
        *(case(skipping.text_only_evaluation, fsdp, "zero2") for fsdp in (1, 2)),
        case(uneven_generation),
        *(case(one_replica_evaluates, fsdp, ranks=4) for fsdp in (1, 2)),
        case(uneven_micro_batches, 1, "zero2"),
        case(uneven_micro_batches, 1, "no-shard"),
        case(uneven_micro_batches, 2, "zero2", stack="v4.57"),
        case(rank_0_logs_the_norm),
        case(another_generate, 1),
        *(case(blocks_stay_units, fsdp, kind) for fsdp in (1, 2) for kind in ("watching", "declaring")),
        case(auto_wrap_turned_off),
        *(case(split_tie, use, stack="v4.57") for use in ("inference", "tied again")),
        case(unused_tower_traffic),
        case(newly_unused_with_hooks),
        case(torchs_optimizer_state, "adam"),
        case(torchs_optimizer_state, "rmsprop", stack="v4.57"),
        case(accumulated_means),
        *(case(own_correction, kind) for kind in ("divided", "shifted")),
        case(shifted_then_padded),
        case(summed_terms),
        case(compiled_loss),
        *(case(own_norm, max_norm) for max_norm in (100.0, torch.inf)),
        case(compiled_clipping),
        case(local_experts),
        *(case(each_ranks_own_embeddings, fsdp) for fsdp in (1, 2)),
        case(unfrozen_later, stack="v4.57"),
    ],
)
def test_it_stays_right(on_ranks, job, args, ranks):
    for disabled in ("all", ""):
        on_ranks(job, *args, ranks=ranks, env={"FSDP_COMPAT_DISABLE": disabled}, collective_timeout=20)


class RunningMean(nn.Module):
    def __init__(self, width):
        super().__init__()
        self.head = nn.Linear(width, 1)
        self.register_buffer("mean", torch.zeros(width))

    def forward(self, x):
        self.mean.lerp_(x.mean(0), 0.5)
        return self.head(x - self.mean).float().sin().mean()


def running_mean_of_inputs(width):
    jobs.launch(1, auto_wrap_policy="NO_WRAP")
    net = RunningMean(width)
    jobs.prepare(net, mixed_precision="bf16")[1](torch.ones(4, width, device=rig.device())).backward()
    assert net.mean.tolist() == [0.5] * width


@pytest.mark.parametrize("off", ["all", ""])
@pytest.mark.parametrize("width", [1, 8])
def test_an_input_meets_a_buffer_in_one_dtype(on_ranks, width, off):
    on_ranks(running_mean_of_inputs, width, env={"FSDP_COMPAT_DISABLE": off})


def clips_local_experts(fsdp):
    rig.start()
    model = nn.Sequential(nn.Linear(8, 8), nn.Linear(8, 8))
    own = set(model[1].parameters())
    model = jobs.shard(fsdp, model, **{"ignored_states" if fsdp == 1 else "ignored_params": own})
    model(torch.full((2, 8), 1.0 + rig.rank())).square().sum().backward()
    before = [parameter.grad.clone() for parameter in own]
    with pytest.raises(FsdpCompatError, match="differ from rank to rank"):
        nn.utils.clip_grad_norm_(model.parameters(), 1e-3)
    assert all(map(torch.equal, before, (parameter.grad for parameter in own)))
    if fsdp == 1:  # stock is right while nothing is clipped
        nn.utils.clip_grad_norm_(model.parameters(), 1e9)


@pytest.mark.parametrize("fsdp", [1, 2])
def test_ranks_never_clip_by_different_norms(on_ranks, fsdp):
    on_ranks(clips_local_experts, fsdp)
