"""A job whose model `from_pretrained` shards, or splits for tensor parallelism too."""

import os

import accelerate
import torch
import transformers as tf
from common import has, rows

tf.set_seed(0)
ranks, tensors = int(os.environ["WORLD_SIZE"]), 1 + has("tensors")
if has("launched"):
    torch.distributed.init_process_group("nccl")
    mesh = torch.distributed.init_device_mesh("cuda", (ranks // 2, 2), mesh_dim_names=("dp_shard", "tp"))
    layout = {"tp_plan": "auto", "tp_size": 2, "device_mesh": mesh}
else:
    sizes = {"dp_replicate_size": 2} if has("replicas") else {"ep_size": 2} if has("experts") else {}
    shards = ranks // tensors // sizes.get("dp_replicate_size", 1)
    layout = {"distributed_config": {"fsdp_size": shards, "tp_size": tensors, **sizes}}
model = tf.AutoModelForCausalLM.from_pretrained("base", **layout)
if has("lora"):
    import peft

    model = peft.get_peft_model(model, peft.LoraConfig(r=4, target_modules=["q_proj", "o_proj"], lora_dropout=0.1))


class Stream(torch.utils.data.IterableDataset):
    def __iter__(self):
        return iter(rows())


class Scaling(tf.Trainer):
    def compute_loss(self, model, inputs, num_items_in_batch=None, **_):
        return model(**inputs, num_items_in_batch=num_items_in_batch).loss * self.accelerator.num_processes


if has("accelerated"):
    accelerator = accelerate.Accelerator()
    loader = torch.utils.data.DataLoader(Stream() if has("iterable") else rows(), 2)
    optimizer = torch.optim.SGD([p for p in model.parameters() if p.requires_grad], lr=0.1)
    model, optimizer, loader = accelerator.prepare(model.train(), optimizer, loader)
    for batch in loader:
        accelerator.backward(model(**batch).loss)
        optimizer.step()
        optimizer.zero_grad()
elif has("own-loop"):
    optimizer = torch.optim.SGD([p for p in model.parameters() if p.requires_grad], lr=0.1)
    for row in rows()[torch.distributed.get_rank() // tensors :: ranks // tensors]:
        model(**{key: value[None].cuda() for key, value in row.items()}).loss.backward()
        optimizer.step()
        optimizer.zero_grad()
else:
    arguments = tf.TrainingArguments("out", per_device_train_batch_size=2, learning_rate=1e-3, label_names=["labels"])
    trainer = (Scaling if has("scales-loss") else tf.Trainer)(model=model, args=arguments, train_dataset=rows())
    trainer.train()
    trainer.predict(rows(5)).predictions.reshape(5, 12, -1)
    trainer.save_model("out/final")
