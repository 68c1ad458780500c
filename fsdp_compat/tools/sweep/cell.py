"""One cell of the sweep: an architecture, a scenario and an FSDP version, under Trainer. Runs on every rank."""

import dataclasses
from typing import Any

import torch
import transformers as tf

from fsdp_compat import rig
from fsdp_compat.fsdp import units
from fsdp_compat.scenarios import jobs, reference, toys
from fsdp_compat.tools.sweep import zoo

STEPS, LR, MIN_NUM_PARAMS = 2, 0.1, 1000
SKIPPED = "skipped"
LAUNCH: dict[str, dict[str, Any]] = {
    "load": {"cpu_ram_efficient_loading": True},
    "size": {"auto_wrap_policy": "SIZE_BASED_WRAP", "min_num_params": MIN_NUM_PARAMS},
}


def run(name: str, scenario: str, fsdp: int) -> str:
    """Returns a figure, or `SKIPPED: why` if one process cannot do the job either."""
    try:
        architecture, alone, start = on_one_process(name, scenario)
        wanted = sample(alone, architecture) if scenario == "generate" else None
    except Exception as error:
        return f"{SKIPPED}: {type(error).__name__}: {' '.join(str(error).split())[:200]}"

    jobs.launch(fsdp, **LAUNCH.get(scenario, {}))
    torch.use_deterministic_algorithms(True, warn_only=True)  # an empty tensor is then NaN, never right by luck
    trainer = trainer_for(fresh(architecture, scenario), architecture)
    trainer.train()
    count = expect_blocks_sharded(trainer.model_wrapped, alone)

    if wanted is not None:
        got = sample(trainer.model, architecture)
        gap = reference.max_diff(got, wanted)
        return rig.expect(gap < 1e-3, f"{count}; tokens and logits differ from one process by {gap:.1e}")
    trained = trainer.model_wrapped
    if scenario == "save":
        trainer.save_model()
        torch.distributed.barrier()
        with jobs.alone():
            trained = architecture.model_class.from_pretrained(trainer.args.output_dir)
    return f"{count}; {expect_same_training(reference.weights(trained), reference.weights(alone), start)}"


def fresh(architecture: zoo.Architecture, scenario: str) -> Any:
    if scenario not in ("load", "save"):
        return architecture.build()
    folder = rig.scratch() / f"start{rig.rank()}"
    if not folder.exists():
        architecture.build().save_pretrained(folder)
    return architecture.model_class.from_pretrained(folder)


def on_one_process(name: str, scenario: str) -> tuple[zoo.Architecture, Any, reference.Weights]:
    """SGD on the mean of the ranks' losses, which is fair to contrastive and router losses too."""
    architecture = zoo.Architecture(name)
    if scenario == "generate" and architecture.task not in zoo.GENERATING:
        raise LookupError("it does not generate")
    model = fresh(architecture, scenario).to(rig.device()).train()
    start, optimizer = reference.weights(model), torch.optim.SGD(model.parameters(), lr=LR)
    batches = [toys.on_device(architecture.batch(rank)) for rank in range(rig.world())]
    if not torch.equal(model(**batches[0]).loss, model(**batches[0]).loss):
        raise ValueError("its loss is random or not a number")
    for _ in range(STEPS):
        for batch in batches:
            (model(**batch).loss / len(batches)).backward()
        optimizer.step()
        optimizer.zero_grad()
    return architecture, model, start


def trainer_for(model: Any, architecture: zoo.Architecture) -> Any:
    rows = zoo.ROWS * rig.world()
    options = jobs.arguments(rows, max_steps=STEPS, optim="sgd", learning_rate=LR, remove_unused_columns=False)
    if "average_tokens_across_devices" in {field.name for field in dataclasses.fields(tf.TrainingArguments)}:
        options["average_tokens_across_devices"] = False  # the reference weighs the ranks equally
    arguments = tf.TrainingArguments(**options)
    return tf.Trainer(
        model=model, args=arguments, train_dataset=range(rows), data_collator=lambda _: architecture.batch(rig.rank())
    )


def sample(model: Any, architecture: zoo.Architecture) -> reference.Weights:
    """Greedy decoding that stops at another length on each rank."""
    prompt = {key: value for key, value in architecture.batch(rig.rank()).items() if key != "labels"}
    lengths = dict.fromkeys(("min_new_tokens", "max_new_tokens"), 3 + 4 * rig.rank())
    output = model.eval().generate(
        **toys.on_device(prompt), **lengths, do_sample=False, return_dict_in_generate=True, output_logits=True
    )
    return {"tokens": output["sequences"], "logits": torch.stack(list(output["logits"]))}


def expect_blocks_sharded(model: Any, alone: Any) -> str:
    """Each block must be a unit or hold one. A block is a large member of a list whose class the model names."""
    declared = tuple(toys.blocks(alone))
    large = {name: m for name, m in alone.named_modules() if sum(p.numel() for p in m.parameters()) > MIN_NUM_PARAMS}
    blocks = [name for name, module in large.items() if isinstance(module, declared) and name[-1:].isdigit()]
    sharded = [units.plain_name(name) + "." for name, module in model.named_modules() if units.is_unit(module)]
    whole = [block for block in blocks if not any(name.startswith(f"{block}.") for name in sharded)]
    rig.expect(not whole and len(sharded) > 1, f"{len(sharded)} units, and none in {whole[:3] or 'any block'}")
    return f"{len(sharded)} units"


def expect_same_training(got: reference.Weights, want: reference.Weights, start: reference.Weights) -> str:
    """Each tensor must match to within 0.1% of how far training moved it, plus rounding."""
    gaps = {name: [reference.max_diff(other, {name: want[name]}) for other in (got, start)] for name in want}
    worst = max(gaps, key=lambda name: gaps[name][0] / (1e-3 * gaps[name][1] + 1e-6))
    error, moved = gaps[worst]
    return rig.expect(error < 1e-3 * moved + 1e-6, f"{worst} is off by {error:.1e}, and training moved it {moved:.1e}")
