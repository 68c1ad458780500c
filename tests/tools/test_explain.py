"""`explain` on real ranks: its figures against what the ranks hold, and each finding with its fault planted."""

import contextlib
import json

import pytest
import torch
from torch import nn
from torch.distributed.fsdp import BackwardPrefetch, MixedPrecision, ShardingStrategy

import fsdp_compat
import stacks
from fsdp_compat import rig
from fsdp_compat.engine import versions
from fsdp_compat.rig.launcher import Job
from fsdp_compat.scenarios import jobs, toys
from fsdp_compat.scenarios.case import FSDP2, FSDP2_TRAINER
from fsdp_compat.scenarios.gauges import peak_gathered_share

BOTH = [1, 2] if versions.matches(**FSDP2) else [1]
TRAINERS = [1, 2] if versions.matches(**FSDP2_TRAINER) else [1]
STOCK = {"FSDP_COMPAT_DISABLE": "all"}


def found(*args):
    return {finding.id: finding.problem for finding in fsdp_compat.explain(*args).findings}


def held(tensors):
    """The bytes of the distinct storages behind these tensors."""
    storages = [getattr(t, "_local_tensor", t).untyped_storage() for t in tensors if t is not None]
    return sum({storage.data_ptr(): storage.nbytes() for storage in storages}.values())


def step_and_weigh(model, optimizer, batch):
    model(**batch).loss.backward()
    optimizer.step()
    state = [tensor for entry in optimizer.state.values() for tensor in entry.values()]
    weights, gradients = held(model.parameters()), held(p.grad for p in model.parameters())
    return {"weights": weights, "gradients": gradients, "optimizer_state": held(state)}


def figures(fsdp, variant):
    def build():
        model = toys.llama(tied=True, layers=3, width=64)
        return toys.lora(model, r=16) if variant == "lora" else model

    def adam(model):
        return torch.optim.AdamW([p for p in model.parameters() if p.requires_grad])

    options = {
        (1, "lora"): {"use_orig_params": True},
        (1, "bf16"): {"use_orig_params": True, "mixed_precision": MixedPrecision(torch.bfloat16)},
    }.get((fsdp, variant), {})
    batch, plain = toys.on_device(toys.lm_batch(2)), build().to(rig.device())
    whole = step_and_weigh(plain, adam(plain), batch)
    model = jobs.shard(fsdp, build(), **options)
    optimizer = adam(model)
    before = fsdp_compat.explain(model, optimizer)
    mine = step_and_weigh(model, optimizer, batch)
    return [before.to_dict(), json.loads(fsdp_compat.explain(model, optimizer).to_json())], mine, whole


@pytest.mark.parametrize("fsdp", BOTH)
@pytest.mark.parametrize(
    ("variant", "ranks"),
    [pytest.param("plain", 3, marks=pytest.mark.stacks("latest", "v4.45", "oldest")), ("lora", 2), ("bf16", 2)],
)
def test_byte_counts_are_within_five_percent(on_ranks, fsdp, variant, ranks):
    for reports, mine, whole in on_ranks(figures, fsdp, variant, ranks=ranks):
        for report in reports:
            assert report["findings"] == []
            for name in mine:
                assert report[name]["per_rank"] == pytest.approx(mine[name], rel=0.05), name
                assert report[name]["unsharded"] == pytest.approx(whole[name], rel=0.05), name


def gathered_share(setting):
    options = {
        "default": {},
        "no prefetch": {"backward_prefetch": BackwardPrefetch.BACKWARD_POST},
        "zero2": {"sharding_strategy": ShardingStrategy.SHARD_GRAD_OP},
    }[setting]
    model = jobs.shard(1, toys.llama(layers=5), **options)
    report = fsdp_compat.explain(model)
    real = peak_gathered_share(lambda: model(**toys.mine(toys.lm_batch(2))).loss.backward())
    return report.most_gathered_bytes / report.weights.unsharded, real


@pytest.mark.parametrize("setting", ["default", "no prefetch", "zero2"])
def test_the_most_gathered_is_what_a_step_gathers(on_ranks, setting):
    said, real = on_ranks(gathered_share, setting)[0]
    assert said == pytest.approx(real, rel=0.05)


def healthy_trainer(fsdp):
    jobs.launch(fsdp)
    model = toys.llama(tied=True, layers=12)
    trainer = jobs.trainer(model, toys.lm_batch(4), max_steps=1)
    before = list(found(trainer))
    trainer.train()
    if rig.rank() == 1:  # alone, so a collective would hang
        return before, str(fsdp_compat.explain(trainer)), str(fsdp_compat.explain(model, trainer.optimizer))


@pytest.mark.stacks(*stacks.PINS)
@pytest.mark.parametrize("fsdp", TRAINERS)
def test_a_healthy_trainer_before_and_after_train(launcher, fsdp):
    outcome = launcher.run(Job(healthy_trainer, (fsdp,), env={"FSDP_COMPAT_EXPLAIN": "1"}))
    assert outcome.right, outcome.log
    before, text, of_the_model = outcome.values[1]
    assert before == ["not-sharded"]
    assert text == of_the_model
    lines = text.splitlines()
    assert len(lines) <= 24 and max(map(len, lines)) <= 80
    assert [line.split()[:3] for line in lines if "layers" in line] == [["model.layers.*", "(LlamaDecoderLayer)", "12"]]
    assert lines[-3:] == ["Activations are not counted.", "", "No findings."]
    printed = outcome.log[outcome.log.index("LlamaForCausalLM, under FSDP") :]
    assert printed.count("under FSDP") == 1 and "rank 0 of 2" in printed and "optimizer state, after a step" in printed


class Tied(nn.Module):
    def __init__(self):
        super().__init__()
        torch.manual_seed(0)
        self.embedding, self.head = nn.Embedding(16, 8), nn.Linear(8, 16, bias=False)
        self.blocks = nn.ModuleList(nn.GRUCell(8, 8) for _ in range(3))
        self.head.weight = self.embedding.weight


def planted(fsdp, fault):
    rig.start()
    model = toys.llama(tied=True, layers=3)
    if fault == "root only":
        return found(jobs.shard(fsdp, model, type(None)))
    if fault == "large embedding":
        return found(jobs.shard(fsdp, toys.llama(vocab_size=4000, layers=3)))
    if fault == "one block only":
        model.model.layers[0] = jobs.shard(fsdp, model.model.layers[0])
        return found(model)
    if fault == "untied":
        model.lm_head.weight = nn.Parameter(torch.zeros_like(model.lm_head.weight))
    if fault == "split tie":
        options = {"use_orig_params": True} if fsdp == 1 else {}
        return found(jobs.shard(fsdp, Tied(), nn.Embedding, nn.GRUCell, **options))
    if fault == "meta":
        model = model.to("meta")
        model.tie_weights()
        return found(jobs.shard(2, model) if fsdp == 2 else model)
    optimizer = torch.optim.SGD(model.parameters(), lr=0.1) if fault == "early optimizer" else None
    model = jobs.shard(fsdp, model)
    if fault == "no_sync":
        if fsdp == 2:
            model.set_requires_gradient_sync(False)
        with model.no_sync() if fsdp == 1 else contextlib.nullcontext():
            model(**toys.mine(toys.lm_batch(2))).loss.backward()
        gradients = fsdp_compat.explain(model).gradients
        assert gradients.per_rank == pytest.approx(gradients.unsharded, rel=0.05)
    return found(model, optimizer)


@pytest.mark.parametrize("fsdp", BOTH)
@pytest.mark.parametrize(
    ("fault", "finding", "words"),
    [
        ("root only", "large-unit", "the root, holds 100% of the model"),
        ("one block only", "large-unit", "is in no unit"),
        ("untied", "broken-tie", "model.embed_tokens.weight and lm_head.weight"),
        ("meta", "on-meta", ".weight (and "),
        ("early optimizer", "stale-optimizer", "29 of the optimizer's 29 parameters"),
        ("no_sync", "whole-gradients", "holds whole gradients"),
    ],
)
def test_each_planted_fault_is_found(on_ranks, fsdp, fault, finding, words):
    for findings in on_ranks(planted, fsdp, fault, env=STOCK):
        assert set(findings) - {"not-sharded"} == {finding}
        assert words in findings[finding]


@pytest.mark.stacks("v4.57")
@pytest.mark.parametrize("fsdp", BOTH)
def test_a_plain_modules_tie_that_the_wrap_has_split(on_ranks, fsdp):
    assert "embedding.weight and head.weight" in on_ranks(planted, fsdp, "split tie", env=STOCK)[0]["broken-tie"]


def test_a_large_embedding_is_no_finding(on_ranks):
    assert on_ranks(planted, 2, "large embedding") == [{}, {}]


@pytest.mark.parametrize("fsdp", BOTH)
def test_one_rank(on_ranks, fsdp):
    assert list(on_ranks(planted, fsdp, "none", ranks=1)[0]) == ["one-rank"]
    assert on_ranks(planted, fsdp, "none") == [{}, {}]


def accumulate(fsdp, each_batch):
    jobs.launch(fsdp)
    model, whole = toys.llama(layers=3), []
    config = {"accelerator_config": {"gradient_accumulation_kwargs": {"sync_each_batch": True}}} if each_batch else {}
    options = {"max_steps": 1, "per_device_train_batch_size": 1, "gradient_accumulation_steps": 2, **config}
    trainer = jobs.trainer(model, toys.lm_batch(4), **options)

    def weigh(*args):
        gradients = fsdp_compat.explain(trainer).gradients
        whole.append(gradients.per_rank > 0.9 * gradients.unsharded)

    model.register_forward_hook(weigh)
    trainer.train()
    return "whole-gradients" in found(trainer), any(whole)


@pytest.mark.stacks("latest", "v4.57", "v4.54")
@pytest.mark.parametrize("fsdp", TRAINERS)
@pytest.mark.parametrize("each_batch", [False, True])
def test_accumulation_is_a_finding_only_where_gradients_become_whole(on_ranks, fsdp, each_batch):
    foreseen, seen = on_ranks(accumulate, fsdp, each_batch)[0]
    assert foreseen == seen
    assert seen or each_batch or fsdp == 2


@pytest.mark.parametrize("fsdp", TRAINERS)
def test_the_suggested_patch_ends_the_accumulation_finding(on_ranks, fsdp):
    assert on_ranks(accumulate, fsdp, False, env={"FSDP_COMPAT_ENABLE": "sharded-accumulation"})[0] == [False, False]


def intact_tie(layout):
    rig.start()
    if layout == "saved by peft":
        return found(jobs.shard(2, toys.lora(toys.llama(tied=True, layers=3), modules_to_save=["embed_tokens"])))
    from torch.distributed.fsdp import fully_shard

    model = Tied()
    for modules in [[model.embedding, model.head], *model.blocks, model]:
        fully_shard(modules, mesh=rig.mesh())
    return found(model)


@pytest.mark.parametrize("layout", ["saved by peft", "sharded as a list"])
def test_an_intact_tie_is_no_finding(on_ranks, layout):
    assert on_ranks(intact_tie, layout) == [{}, {}]


def explain_inside_gathered():
    model = jobs.shard(1, toys.llama())
    with fsdp_compat.gathered(model), pytest.raises(fsdp_compat.FsdpCompatError, match="before or after"):
        fsdp_compat.explain(model)
    return found(model)


def test_it_refuses_to_describe_borrowed_weights(on_ranks):
    assert on_ranks(explain_inside_gathered) == [{}, {}]


def test_without_ranks_and_with_bad_arguments():
    assert list(found(nn.Linear(2, 2))) == ["not-sharded", "one-rank"]
    with pytest.raises(TypeError, match="Module or a Trainer, not str"):
        fsdp_compat.explain("gpt2")
    with pytest.raises(TypeError, match="an optimizer, not int"):
        fsdp_compat.explain(nn.Linear(2, 2), 3)
