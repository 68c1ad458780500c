"""The training script that a plan stands for. It is an ordinary one, and knows nothing of the hollow card."""

from typing import Any

import torch
import transformers as tf

from fsdp_compat.engine import versions
from fsdp_compat.engine.errors import FsdpCompatError
from fsdp_compat.tools.fit.plan import FitPlan

# peft's name for each task, and transformers' table of its classes. An encoder is in the causal table too.
_TASKS = {
    "SEQ_2_SEQ_LM": "MODEL_FOR_SEQ_TO_SEQ_CAUSAL_LM_MAPPING",
    "MASKED_LM": "MODEL_FOR_MASKED_LM_MAPPING",
    "CAUSAL_LM": "MODEL_FOR_CAUSAL_LM_MAPPING",
    "SEQ_CLS": "MODEL_FOR_SEQUENCE_CLASSIFICATION_MAPPING",
    "TOKEN_CLS": "MODEL_FOR_TOKEN_CLASSIFICATION_MAPPING",
}


def task_of(config: Any) -> tuple[str, Any]:
    """The task and class that the config names, or else the first that it has."""
    tables = {task: getattr(tf, table) for task, table in _TASKS.items()}
    found = [(task, table[type(config)]) for task, table in tables.items() if type(config) in table]
    named = [(task, kind) for task, kind in found if kind.__name__ in (config.architectures or ())]
    if not found or (named or found)[0][1].main_input_name != "input_ids":
        raise FsdpCompatError(f"{config.model_type} is no text model, and fit can make no batch for it")
    if config.is_encoder_decoder and not named and found[0][0] != "SEQ_2_SEQ_LM":
        raise FsdpCompatError(f"{config.model_type}'s encoder takes no text, and fit can make no batch for it")
    return (named or found)[0]


def stored_dtype(config: Any) -> Any:
    """That of the model's files."""
    fields = config.to_dict()
    return getattr(torch, fields.get("dtype") or fields.get("torch_dtype") or "float32")


def arguments(plan: FitPlan, folder: str, steps: int, **others: Any) -> Any:
    """Make them before the model is loaded, since they decide how it is."""
    if plan.optimizer:
        others["optim"] = plan.optimizer
    if plan.gradient_checkpointing:
        others["gradient_checkpointing"] = True
    if not plan.launch:
        others |= {"bf16": True, "fsdp": "full_shard auto_wrap" + " offload" * plan.offload}
        others["fsdp_config"] = {"activation_checkpointing": plan.activation_checkpointing}
        if plan.ram_efficient_loading:
            others["fsdp_config"]["cpu_ram_efficient_loading"] = True
    return tf.TrainingArguments(
        folder,
        max_steps=steps,
        per_device_train_batch_size=plan.batch_size,
        gradient_accumulation_steps=plan.accumulation,
        remove_unused_columns=False,
        dataloader_pin_memory=False,
        save_strategy="no",
        report_to="none",
        disable_tqdm=True,
        **others,
    )


def loading_options(plan: FitPlan, device: Any) -> dict[str, Any]:
    """For `from_pretrained`. A 4-bit base is stored in the model's dtype, as peft's guide to FSDP has it."""
    options: dict[str, Any] = {}
    if name := plan.dtype or (plan.load_in_4bit and "bfloat16"):
        dtype = getattr(torch, name)
        options["dtype" if versions.matches(transformers=versions.Range("4.56")) else "torch_dtype"] = dtype
    if plan.load_in_4bit:
        forms = {"bnb_4bit_quant_type": "nf4", "bnb_4bit_compute_dtype": dtype, "bnb_4bit_quant_storage": dtype}
        options["quantization_config"] = tf.BitsAndBytesConfig(load_in_4bit=True, **forms)
        options["device_map"] = {"": device}
    return options


def trainer(plan: FitPlan, model: Any, arguments: Any) -> Any:
    task, _ = task_of(model.config)
    vocabulary = model.get_input_embeddings().weight.shape[0]
    if plan.lora_rank:
        model = _with_adapters(plan, model, task)
    if task == "SEQ_CLS" and model.config.pad_token_id is None:
        model.config.pad_token_id = 0  # a decoder refuses a batch otherwise
    return tf.Trainer(model=model, args=arguments, train_dataset=_Rows(plan, task, vocabulary))


def _with_adapters(plan: FitPlan, model: Any, task: str) -> Any:
    import peft

    targets = plan.lora_targets if plan.lora_targets in (None, "all-linear") else str(plan.lora_targets).split(",")
    config = peft.LoraConfig(r=plan.lora_rank, target_modules=targets, task_type=None if task == "MASKED_LM" else task)
    try:
        return peft.get_peft_model(model, config)
    except ValueError as error:
        raise FsdpCompatError(f"peft cannot add LoRA: {error} Name the layers with --lora-targets") from error


class _Rows(torch.utils.data.Dataset):
    """Full rows, with no padding."""

    def __init__(self, plan: FitPlan, task: str, vocabulary: int) -> None:
        self._count = 8 * plan.ranks * plan.batch_size * plan.accumulation  # no epoch ends in the steps that run
        self._length, self._task, self._vocabulary = plan.sequence_length, task, vocabulary

    def __len__(self) -> int:
        return self._count

    def __getitem__(self, index: int) -> dict[str, Any]:
        ids = torch.randint(self._vocabulary, (self._length,), generator=torch.Generator().manual_seed(index))
        return {"input_ids": ids, "labels": {"SEQ_CLS": 0, "TOKEN_CLS": torch.zeros_like(ids)}.get(self._task, ids)}
