"""A job under Trainer. FSDP comes from a config file, or from its own arguments."""

import transformers as tf
from common import build, has, rows

tf.set_seed(0)
arguments = tf.TrainingArguments(
    output_dir="out",
    per_device_train_batch_size=4,
    gradient_accumulation_steps=1 + has("accumulates"),
    learning_rate=1e-3,
    warmup_steps=2 * has("warmup"),
    bf16=has("bf16"),
    fp16=has("fp16"),
    tf32=True,
    optim="adafactor" if has("adafactor") else "adamw_torch",
    label_smoothing_factor=0.1 * has("smoothing"),
    gradient_checkpointing=has("checkpointing"),
    torch_compile=has("compiles"),
    **({"fsdp": "full_shard auto_wrap"} if has("own-fsdp") else {}),
)
trainer = tf.Trainer(model=build(), args=arguments, train_dataset=rows(), eval_dataset=rows(16))
trainer.train()
if has("evaluates"):
    trainer.evaluate()
if has("saves"):
    trainer.save_model("out/final")
