"""Without FSDP, a job with the patches is bit for bit the job without them."""

import copy
import hashlib
import os
import pickle
import warnings

import pytest
import torch
import transformers as tf
from torch.utils import _pytree

import fsdp_compat
from fsdp_compat import rig
from fsdp_compat.scenarios import jobs, toys

pytestmark = pytest.mark.stacks("latest", "v4.54", "v4.44")


@pytest.fixture
def as_on_stock(on_ranks):
    """Run a job on stock libraries and with every patch on, opt-in ones too, and demand the same results."""

    def compare(job, *args, ranks=1):
        stock = on_ranks(job, *args, ranks=ranks, env={"FSDP_COMPAT_DISABLE": "all"})
        assert on_ranks(job, *args, ranks=ranks, env={"FSDP_COMPAT_ENABLE": "all"}) == stock
        return stock[0]

    return compare


def start():
    warnings.simplefilter("error", fsdp_compat.FsdpCompatWarning)
    if rig.world() > 1:
        return rig.start()
    for name in ("RANK", "LOCAL_RANK", "LOCAL_WORLD_SIZE", "MASTER_ADDR"):
        del os.environ[name]


def digest(*tensors):
    return hashlib.sha256(b"".join(t.detach().cpu().float().numpy().tobytes() for t in tensors)).hexdigest()


def build(name):
    if name == "t5":
        return toys.t5(dropout_rate=0.1)
    model = toys.llama(tied=True, attention_dropout=0.1)
    return toys.lora(model, lora_dropout=0.1, modules_to_save=["norm"]) if name == "lora" else model


def train_save_resume(name):
    start()
    options = {"max_grad_norm": 0.1, "gradient_accumulation_steps": 2, "per_device_train_batch_size": 2}
    if name != "lora":
        options |= {"gradient_checkpointing": True, "gradient_checkpointing_kwargs": {"use_reentrant": False}}
    options |= {"seq2seq": True, "predict_with_generate": name == "t5", "ddp_find_unused_parameters": False}
    batch = toys.lm_batch(8)
    first = jobs.trainer(build(name), batch, save_strategy="steps", save_steps=2, **options)
    loss = first.train().training_loss
    first.accelerator.wait_for_everyone()
    resumed = jobs.trainer(build(name), batch, "resumed", **options)
    resumed.train(resume_from_checkpoint=str(rig.scratch() / "out" / "checkpoint-2"))
    resumed.save_model()
    resumed.accelerator.wait_for_everyone()
    files = sorted(path for path in rig.scratch().rglob("*") if path.is_file())
    return {
        "wrapper": type(first.model_wrapped).__name__,
        "losses": [loss, resumed.evaluate()["eval_loss"]],
        "weights": [digest(*trainer.model.parameters()) for trainer in (first, resumed)],
        "tokens": resumed.model.generate(input_ids=toys.tokens(2).to(resumed.args.device), do_sample=True).tolist(),
        "random state": digest(torch.get_rng_state()),
        "files": [str(path.relative_to(rig.scratch())) for path in files],
        "saved": [hashlib.sha256(path.read_bytes()).hexdigest() for path in files if path.suffix == ".safetensors"],
    }


@pytest.mark.parametrize("ranks", [1, 2], ids=["one-process", "ddp"])
@pytest.mark.parametrize("name", ["llama", "lora", "t5"])
def test_training_generating_and_saving(as_on_stock, name, ranks):
    result = as_on_stock(train_save_resume, name, ranks=ranks)
    assert (result["wrapper"] == "DistributedDataParallel") == (ranks == 2)
    assert result["saved"]


def accelerate_loop():
    start()
    accelerator, model, optimizer = jobs.prepare(build("llama"), mixed_precision="bf16", gradient_accumulation_steps=2)
    norms = []
    for step in range(4):
        with accelerator.accumulate(model):
            ids = toys.tokens(2, seed=step + accelerator.process_index).to(accelerator.device)
            accelerator.backward(model(input_ids=ids, labels=ids).loss)
            norms.append(accelerator.clip_grad_norm_(model.parameters(), 0.1).item())
            optimizer.step()
            optimizer.zero_grad()
    state = accelerator.get_state_dict(model)
    return norms, list(state), digest(*state.values())


@pytest.mark.parametrize("ranks", [1, 2], ids=["one-process", "ddp"])
def test_a_mixed_precision_accelerate_loop(as_on_stock, ranks):
    as_on_stock(accelerate_loop, ranks=ranks)


def copies(name):
    start()
    trainer = jobs.trainer(build(name), toys.lm_batch(2), max_steps=1)
    trainer.train()
    model, batch = trainer.model.cpu().eval(), toys.lm_batch(2)
    model.generate(input_ids=batch["input_ids"], max_new_tokens=2)
    attributes = [sorted(vars(part)) for part in [*model.modules(), *model.parameters(), trainer, trainer.args]]
    pickled = pickle.dumps((model, model.generate, trainer.args))
    assert b"fsdp_compat." not in pickled
    twins = copy.deepcopy(model), pickle.loads(pickled)[0]
    return attributes, [digest(twin(**batch).logits) for twin in twins]


@pytest.mark.parametrize("name", ["llama", "lora"])
def test_deepcopy_and_pickle(as_on_stock, name):
    as_on_stock(copies, name)


def compiled():
    start()
    graphs = []

    def record(graph, inputs):
        graphs.append([node.op for node in graph.graph.nodes])
        return graph.forward

    model = toys.llama(layers=1)
    output = torch.compile(model, backend=record)(**toys.lm_batch(2))
    output.loss.backward()
    return graphs, digest(output.logits, *(p.grad for p in model.parameters()))


def exported():
    start()
    from transformers.integrations import executorch

    if tf.DynamicCache not in _pytree.SUPPORTED_NODES:
        executorch.register_dynamic_cache_export_support()
    inputs = {"input_ids": toys.tokens(2), "use_cache": True}
    inputs["attention_mask"] = torch.ones(2, 1, 12, 12).tril().bool()  # torch 2.7 cannot export the building of one
    program = torch.export.export(toys.llama(layers=1).eval(), (), inputs, strict=False)
    leaves = _pytree.tree_leaves(program.module()(**inputs))
    return [str(node.target) for node in program.graph.nodes], len(leaves), digest(*leaves)


@pytest.mark.stacks("latest", "v4.54")
def test_torch_compile_sees_the_same_graphs(as_on_stock):
    assert as_on_stock(compiled)[0]


@pytest.mark.stacks("latest", "v4.54")
def test_torch_export_still_returns_the_cache(as_on_stock):
    assert as_on_stock(exported)[1] == 3  # the logits, and one layer's keys and values
