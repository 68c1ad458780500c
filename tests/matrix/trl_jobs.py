"""trl's trainers train, save and resume under FSDP, beside the same unsharded."""

import importlib

import torch
import transformers as tf

from fsdp_compat import rig
from fsdp_compat.fsdp import units
from fsdp_compat.rig.launcher import Job
from fsdp_compat.scenarios import jobs, reference, saving, toys

ROWS = 4
COLUMNS = {
    "SFT": ["text"],
    "DPO": ["prompt", "chosen", "rejected"],
    "KTO": ["prompt", "completion"],
    "Reward": ["chosen", "rejected"],
    "GRPO": ["prompt"],
    "RLOO": ["prompt"],
    "Distillation": ["prompt"],
}
# These sample with a seed for each rank, or pair rows within a rank's batch, so two DDP ranks stand in for one process.
BY_RANK = ("KTO", "GRPO", "RLOO", "Distillation")


def is_available(kind):
    return importlib.util.find_spec(f"trl.trainer.{kind.lower()}_trainer") is not None


def dataset(kind):
    from datasets import Dataset

    def texts(seed):
        rows = toys.tokens(ROWS, 8, seed).tolist()
        return ["".join(f" w{token}" for token in row[: 4 + number]) for number, row in enumerate(rows)]

    labels = {"label": [True, False, False, True]} if kind == "KTO" else {}
    return Dataset.from_dict({column: texts(seed) for seed, column in enumerate(COLUMNS[kind])} | labels)


def reward(completions, **_):
    return [sum(map(ord, text)) % 7 / 7 for text in completions]


def trainer(kind, lora, base, folder, **options):
    import peft
    import trl

    arguments = jobs.arguments(ROWS, folder, bf16=False, learning_rate=1e-3, **options)
    del arguments["label_names"]
    extras = {}
    if kind in ("GRPO", "RLOO", "Distillation"):
        # Many ends of text, so that the ranks stop at different lengths.
        arguments |= {"max_completion_length": 12, "generation_kwargs": {"eos_token_id": list(range(2, 30))}}
    if kind in ("GRPO", "RLOO"):
        arguments |= {"num_generations": 2, "beta": 0.1}
        extras["reward_funcs"] = reward
    if kind == "Distillation":
        extras["teacher_model"] = toys.llama(initializer_range=0.2)
    if kind == "KTO" and not lora:
        extras["ref_model"] = tf.LlamaForCausalLM.from_pretrained(base)
    if lora:
        extras["peft_config"] = peft.LoraConfig(r=4, task_type="SEQ_CLS" if kind == "Reward" else "CAUSAL_LM")
    config = getattr(trl, f"{kind}Config")(**arguments)
    torch.manual_seed(0)
    if kind == "Reward":
        model = tf.LlamaForSequenceClassification.from_pretrained(base, num_labels=1)
    else:
        model = tf.LlamaForCausalLM.from_pretrained(base)
    torch.manual_seed(0)
    make = getattr(trl, f"{kind}Trainer")
    return make(model=model, args=config, train_dataset=dataset(kind), processing_class=toys.tokenizer(), **extras)


def base_model():
    model = toys.llama(tied=True)
    model.config.architectures = [type(model).__name__]
    return jobs.on_disk(model)


def train_and_resume(kind, lora, folder, **options):
    """The weights after four steps, and after the last two again from a checkpoint. Saves the second model.

    Each has its own reference, since a resumed GRPO run shuffles its prompts anew even without FSDP.
    """
    base = base_model()
    first = trainer(kind, lora, base, f"{folder}-first", save_strategy="steps", save_steps=2, **options)
    first.train()
    torch.distributed.barrier()
    resumed = trainer(kind, lora, base, folder, **options)
    resumed.train(resume_from_checkpoint=f"{first.args.output_dir}/checkpoint-2")
    resumed.save_model()
    return resumed.model_wrapped, [reference.weights(run.model) for run in (first, resumed)]


def unsharded(kind, lora):
    rig.start()
    _, weights = train_and_resume(kind, lora, "unsharded", ddp_find_unused_parameters=False)
    assert any(weight.any() for name, weight in weights[0].items() if "lora_B" in name or not lora)
    if rig.rank() == 0:
        torch.save(weights, rig.scratch() / "want.pt")


def sharded(kind, lora, fsdp):
    jobs.launch(fsdp, state_dict_type="SHARDED_STATE_DICT")
    model, weights = train_and_resume(kind, lora, f"fsdp{fsdp}")
    assert len(units.units(model)) > 2
    for got, want in zip(weights, torch.load(rig.scratch() / "want.pt"), strict=True):
        assert reference.max_diff(got, want) < 1e-4
    torch.distributed.barrier()
    saved, expected = (saving.tensors_in(rig.scratch() / folder) for folder in (f"fsdp{fsdp}", "unsharded"))
    assert expected
    assert set(saved) == set(expected)
    assert reference.max_diff(saved, expected) < 1e-4


def unsharded_job(kind, lora, scratch):
    ranks = 2 if kind in BY_RANK else 1
    return Job(unsharded, (kind, lora), ranks=ranks, env={"FSDP_COMPAT_DISABLE": "all"}, scratch=scratch)
