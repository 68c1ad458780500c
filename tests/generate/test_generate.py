"""generate in set-ups beyond those of the patches' scenarios."""

import copy
import gc
import inspect
import pickle
import weakref

import pytest
import torch
import transformers as tf
from torch.distributed.fsdp import CPUOffload, ShardingStrategy
from torch.distributed.fsdp import FullyShardedDataParallel as FSDP

import fsdp_compat
from fsdp_compat import FsdpCompatError, FsdpCompatWarning, rig
from fsdp_compat.engine import versions
from fsdp_compat.scenarios import jobs, reference, sampling, toys, tricky

both = pytest.mark.parametrize("fsdp", [1, 2])
T5 = "google-t5/t5-small"
PAIRS = {
    "The house is wonderful.": "Das Haus ist wunderbar.",
    "How old are you?": "Wie alt sind Sie?",
    "I like to read books in the evening.": "Ich lese abends gerne Bücher.",
    "Thank you very much.": "Vielen Dank.",
}


def translate_around_evaluations(fsdp):
    tokenizer, alone = tf.AutoTokenizer.from_pretrained(T5), tf.AutoModelForSeq2SeqLM.from_pretrained(T5)
    sources = [f"translate English to German: {text}" for text in PAIRS]
    batch = dict(tokenizer(sources, text_target=list(PAIRS.values()), padding=True, return_tensors="pt"))
    mine = {name: value for name, value in toys.mine(batch).items() if name != "labels"}

    def translate(model):
        return tokenizer.batch_decode(model.generate(**mine, max_new_tokens=8), skip_special_tokens=True)

    want = translate(alone.to(rig.device()))
    jobs.launch(fsdp)
    options = {"predict_with_generate": True, "generation_max_length": 4, "max_steps": 1, "learning_rate": 0.0}
    trainer = jobs.trainer(alone, batch, seq2seq=True, optim="sgd", **options)
    trainer.train()
    before = translate(trainer.model.eval())
    losses = [trainer.evaluate()["eval_loss"] for _ in range(2)]
    assert translate(trainer.model) == before == want
    assert losses[0] == losses[1]
    return before


@both
def test_t5_small_translates_the_same_after_two_evaluations(on_ranks, fsdp):
    assert on_ranks(translate_around_evaluations, fsdp, timeout=600)[0][0] == "Das Haus ist wunderbar."


def only_what_is_in_use(fsdp):
    rig.start()
    model = jobs.shard(fsdp, toys.llama(layers=6).eval())
    with sampling.watching_shares(model) as shares:
        model.generate(**sampling.prompt())
    assert max(shares) == pytest.approx((2 + 7) / (2 + 6 * 7))  # the embedding, the head and one block
    assert sampling.whole_share(model) == (fsdp == 2) * 2 / (2 + 6 * 7)  # FSDP2 keeps the root, as on stock


@both
def test_only_the_root_and_one_block_are_gathered(on_ranks, fsdp):
    on_ranks(only_what_is_in_use, fsdp)


def with_options(fsdp):
    rig.start()
    alone, model = sampling.build("llama"), jobs.shard(fsdp, sampling.build("llama"))
    one_row = {name: value[:1] for name, value in sampling.prompt().items() if torch.is_tensor(value)}
    for options in (
        {"synced_gpus": True},
        {"synced_gpus": False, "min_new_tokens": 4, "max_new_tokens": 4},
        {"cache_implementation": "static", "disable_compile": True},
        {"guidance_scale": 1.0 + rig.rank()},  # rank 1 runs the model twice a token
        {"prompt_lookup_num_tokens": 2, "min_new_tokens": None, **one_row},
    ):
        arguments = sampling.prompt() | options
        assert torch.equal(model.generate(**arguments), alone.generate(**arguments)), options
    arguments = sampling.prompt() | one_row | {"min_new_tokens": None}
    assistant = jobs.shard(fsdp, toys.llama(layers=1).eval())
    got = model.generate(**arguments, assistant_model=getattr(assistant, "module", assistant))
    assert torch.equal(got, alone.generate(**arguments))


@both
def test_decoding_options(on_ranks, fsdp):
    on_ranks(with_options, fsdp)


def mixed_precision(fsdp):
    rig.start()
    options = sampling.prompt("whisper")
    want = (
        sampling.build("whisper")
        .bfloat16()
        .generate(**options | {"input_features": options["input_features"].bfloat16()})
    )
    model = jobs.shard(fsdp, sampling.build("whisper").requires_grad_(), **sampling.bf16(fsdp))
    assert torch.equal(model.generate(**options), want)


@both
def test_audio_is_cast_under_mixed_precision(on_ranks, fsdp):
    on_ranks(mixed_precision, fsdp)


def prompt_tuning(fsdp):
    import peft

    def build():
        config = peft.PromptTuningConfig(task_type="SEQ_2_SEQ_LM", num_virtual_tokens=2)
        return peft.get_peft_model(toys.t5(), config).to(rig.device()).eval()

    rig.start()
    model = jobs.shard(fsdp, build(), **{"use_orig_params": True} if fsdp == 1 else {})
    return sampling.expect_same(sampling.samples(model), sampling.samples(build()))


@both
def test_a_generate_that_runs_layers_itself(on_ranks, fsdp):
    on_ranks(prompt_tuning, fsdp)


class Sampler(tricky.Net):
    """Has its own method, with no source. It decodes without gradients, and may then score the result with them."""

    exec("""def generate(self, ids, length, scores=False):
        with torch.no_grad():
            for _ in range(length):
                ids = torch.cat([ids, self.head(self.body(self.embedding(ids)))[:, -1:].argmax(-1)], 1)
        return self(ids, ids)["loss"] if scores else ids
    """)


def users_generate(fsdp):
    rig.start()
    torch.manual_seed(0)
    alone, ids = Sampler(), toys.tokens(1, 3)
    model = jobs.shard(fsdp, copy.deepcopy(alone), tricky.Block)
    assert rig.rank() or model.generate(ids, 0).equal(ids)  # it runs no layer, so one rank may call it alone
    assert model.generate(ids, 3).equal(alone.generate(ids, 3))
    with fsdp_compat.gathered(model):
        assert model.generate(ids, 2 + 3 * rig.rank()).equal(alone.generate(ids, 2 + 3 * rig.rank()))
    for each in (model, alone):
        each.generate(ids, 2, scores=True).backward()
        torch.optim.SGD(each.parameters(), lr=0.1).step()
    return reference.expect_weights(model, alone)


@both
def test_the_users_own_generate_is_followed_by_what_it_runs(on_ranks, fsdp):
    on_ranks(users_generate, fsdp)


def edits_its_root():
    def rescaling():
        def rescale(*_):
            model.lm_head.weight.mul_(0.5)

        model = sampling.build("llama")
        model.model.norm.register_forward_hook(rescale)
        return model

    rig.start()
    alone, model = rescaling().to(rig.device()), jobs.shard(1, rescaling())
    for each in (alone, model):
        each.generate(toys.tokens(1, 3).to(rig.device()), max_new_tokens=3, do_sample=False)
    return reference.expect_weights(model, alone)


def test_an_edit_of_the_root_in_generate_is_kept(on_ranks):
    on_ranks(edits_its_root)


def no_root():
    from torch.distributed.fsdp import fully_shard

    rig.start()
    model = sampling.build("llama")
    for block in model.model.layers:
        fully_shard(block, mesh=rig.mesh())
    return sampling.expect_same(sampling.samples(model), sampling.samples(sampling.build("llama")))


def test_a_model_of_which_only_the_blocks_are_sharded(on_ranks):
    on_ranks(no_root)


def in_summon(nested):
    rig.start()
    options = sampling.bf16(1) | {"use_orig_params": nested}
    model, alone = jobs.shard(1, sampling.build("llama"), **options), sampling.build("llama")
    want = model.generate(**sampling.prompt())
    for how in ({"recurse": False}, {}):
        with FSDP.summon_full_params(model, **how):
            assert torch.equal(model.module.generate(**sampling.prompt()), want)
            for each in (model, alone):
                each.model.norm.weight.data *= 2
    with FSDP.summon_full_params(model, rank0_only=True, writeback=False):
        if rig.rank() == 0:
            assert torch.equal(model.generate(**sampling.prompt()), want)
        else:
            with pytest.raises(FsdpCompatError, match="only rank 0 has the weights"):
                model.generate(**sampling.prompt())
    return reference.expect_weights(model, alone, tolerance=1e-9)


@pytest.mark.stacks("latest", "v4.57", "oldest")
@pytest.mark.parametrize("nested", [True, False])
def test_generate_inside_summon_full_params(on_ranks, nested):
    on_ranks(in_summon, nested)


def trains_in_summon(strategy, writeback):
    rig.start()
    batch = toys.lm_batch(4)
    model = jobs.shard(1, toys.llama(), use_orig_params=True, sharding_strategy=ShardingStrategy[strategy])
    optimizer = torch.optim.SGD(model.parameters(), lr=0.1)
    with FSDP.summon_full_params(model, writeback=writeback):
        loss = model(**toys.mine(batch)).loss
    if strategy == "FULL_SHARD" and writeback:
        with pytest.raises(FsdpCompatError, match="gradients cannot reach the shards"):
            loss.backward()
        loss = model(**toys.mine(batch)).loss
    loss.backward()
    optimizer.step()
    return reference.expect_weights(model, reference.sgd(toys.llama(), batch))


@pytest.mark.parametrize(("strategy", "writeback"), [("FULL_SHARD", False), ("NO_SHARD", True), ("FULL_SHARD", True)])
def test_a_backward_pass_from_a_summon_is_refused_only_where_torch_corrupts(on_ranks, strategy, writeback):
    on_ranks(trains_in_summon, strategy, writeback)


class Teacher(torch.nn.Module):
    """Generates inside its forward pass: with transformers' method, and with a method that it trains through."""

    def __init__(self):
        super().__init__()
        self.lm = sampling.build("llama")

    def generate(self, **batch):
        return self.lm(**batch)

    def forward(self, **batch):
        self.tokens = self.lm.generate(**sampling.prompt())
        return self.generate(**batch)


def inside_forward(fsdp):
    rig.start()
    batch, model = toys.lm_batch(4), jobs.shard(fsdp, Teacher())
    optimizer = torch.optim.SGD(model.parameters(), lr=0.1)
    model(**toys.mine(batch)).loss.backward()
    optimizer.step()
    alone = reference.sgd(Teacher(), batch)
    assert torch.equal(model.tokens, alone.tokens)
    return reference.expect_weights(model, alone)


@both
def test_generate_inside_a_training_forward_pass(on_ranks, fsdp):
    on_ranks(inside_forward, fsdp)


def other_searches():
    rig.start()
    alone, model = sampling.build("llama"), jobs.shard(1, sampling.build("llama"))
    ids = toys.tokens(1, 3, seed=rig.rank()).repeat(1, 2).to(rig.device())
    searches = [{"prompt_lookup_num_tokens": 2}, {"assistant_model": toys.llama(layers=1).to(rig.device()).eval()}]
    if versions.matches(transformers=versions.Range(fixed="4.56")):  # later, its code is on the Hub
        searches.append({"penalty_alpha": 0.5, "top_k": 3})
    with pytest.warns(FsdpCompatWarning, match="synced_gpus=True"):
        for search in searches:
            options = search | {"max_new_tokens": 3 + 4 * rig.rank()}
            want = alone.generate(ids, **options)
            for synced in (None, True):
                assert torch.equal(model.generate(ids, synced_gpus=synced, **options), want), (search, synced)


@pytest.mark.stacks("latest", "v4.54", "v4.45", "oldest")
def test_assisted_and_contrastive_search_with_a_rank_that_finishes_early(on_ranks):
    on_ranks(other_searches)


def tensor_parallel():
    from torch.distributed.tensor.parallel import ColwiseParallel, RowwiseParallel, parallelize_module

    rig.start()
    mesh, model, team = rig.mesh(2, 2), sampling.build("llama"), rig.rank() // 2
    options = {"input_ids": toys.tokens(2, 4, seed=team).to(rig.device()), "max_new_tokens": 2 + team}
    want = model.generate(**options)
    plan = {"gate_proj": ColwiseParallel(), "up_proj": ColwiseParallel(), "down_proj": RowwiseParallel()}
    for block in model.model.layers:
        parallelize_module(block.mlp, mesh["shard"], plan)
    jobs.shard(2, model, mesh=mesh["replicate"])
    with fsdp_compat.gathered(model):
        assert torch.equal(model.generate(**options), want)
    assert torch.equal(model.generate(**options), want)


def test_tensor_parallel_ranks_keep_in_step(on_ranks):
    on_ranks(tensor_parallel, ranks=4)


def offloaded(fsdp):
    from torch.distributed.fsdp import CPUOffloadPolicy

    def generate(model):
        slow = model.generate(**sampling.prompt())
        with fsdp_compat.gathered(model):
            assert torch.equal(model.generate(**sampling.prompt()), slow)

    rig.start()
    if not rig.has_gpu():
        torch.Tensor.pin_memory = lambda tensor, *args, **kwargs: tensor.clone()
        torch.cpu.Stream.synchronize = lambda stream: None
    options = {"cpu_offload": CPUOffload(True)} if fsdp == 1 else {"offload_policy": CPUOffloadPolicy(pin_memory=False)}
    return sampling.expect_training_unchanged(fsdp, generate, **options)


@both
def test_cpu_offload(on_ranks, fsdp):
    on_ranks(offloaded, fsdp)


def freed_when_dropped():
    rig.start()
    model = jobs.shard(2, sampling.build("whisper").requires_grad_())  # torch itself never frees all of an FSDP1 model
    model.generate(**sampling.prompt("whisper"))
    with fsdp_compat.gathered(model):
        pass
    modules = weakref.WeakSet(model.modules())
    del model
    gc.collect()
    assert not modules


def test_a_model_that_has_generated_can_be_freed(on_ranks):
    on_ranks(freed_when_dropped)


def own_generate_stays_ordinary():
    rig.start()
    signature = inspect.signature(toys.whisper().generate)
    wrapper = FSDP(toys.whisper(), use_orig_params=True, device_id=rig.device())
    assert inspect.signature(wrapper.generate) == signature
    with FSDP.summon_full_params(wrapper):
        for twin in (copy.deepcopy(wrapper.module), pickle.loads(pickle.dumps(wrapper.module))):
            assert twin.generate.func.__self__ is twin
            assert type(twin._non_persistent_buffers_set) is set
    fsdp_compat.undo("sharded-generate")
    fsdp_compat.undo("call-a-part")
    with pytest.raises(RuntimeError):
        wrapper.generate(**sampling.prompt("whisper"))


def test_a_covered_generate_can_be_inspected_copied_and_undone(on_ranks):
    on_ranks(own_generate_stays_ordinary)


@pytest.mark.stacks("latest", "v4.57")
@pytest.mark.parametrize("fsdp", [1, 2])
def test_full_eval_casts_a_model_that_is_not_sharded_yet(on_ranks, fsdp):
    on_ranks("fsdp_compat.scenarios.generate.full_eval_cast:evaluate", fsdp, "first")


def generates_with_adapters_as_units():
    """peft casts an adapter's input to the dtype of its shard, and `generate` runs outside accelerate's autocast."""
    jobs.launch(1)
    trainer = jobs.trainer(toys.lora(toys.llama()), toys.lm_batch(4), bf16=True, max_steps=1, learning_rate=0.0)
    trainer.train()
    ask = {"input_ids": toys.tokens(1).to(rig.device()), "max_new_tokens": 1}
    ask |= {"output_logits": True, "return_dict_in_generate": True}
    got, want = (model.generate(**ask).logits[0] for model in (trainer.model, toys.lora(toys.llama()).to(rig.device())))
    return float((got - want).abs().max() / want.abs().max())


def test_a_peft_model_generates_under_fsdp1s_mixed_precision(on_ranks):
    assert max(on_ranks(generates_with_adapters_as_units)) < 0.03
