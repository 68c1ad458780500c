"""Pieces of the smallest scripts for GPUs, to be joined as text."""

START = """
import os, time, torch, torch.distributed as dist
from torch.distributed.fsdp import fully_shard
dist.init_process_group("nccl")
torch.manual_seed(0)
model = torch.nn.Linear(4, 4).cuda()
"""
SHARDS = "fully_shard(model)\n"
TRAINS = """
optimizer = torch.optim.SGD(model.parameters(), 0.1, momentum=0.9)
for step in range(10**9):
    model(torch.randn(2, 4, device="cuda")).square().sum().backward()
    optimizer.step()
"""
USES_CUDA = """
assert torch.cuda.is_available() and torch.cuda.device_count() == 2 and torch.cuda.current_device() == dist.get_rank()
began, ended, side = torch.cuda.Event(enable_timing=True), torch.cuda.Event(enable_timing=True), torch.cuda.Stream()
began.record()
with torch.cuda.device(dist.get_rank()), torch.cuda.stream(side), torch.cuda.nvtx.range("noise"):
    noise = torch.randn(2, generator=torch.Generator("cuda").manual_seed(0), device="cuda")
noise.record_stream(torch.cuda.current_stream())
torch.cuda.current_stream().wait_stream(side)
ended.record()
ended.synchronize()
assert began.elapsed_time(ended) > 0 and torch.cuda.memory_stats()["active_bytes.all.peak"] >= 0
"""
TRAINER = """
import torch, transformers as tf
arguments = tf.TrainingArguments("out", per_device_train_batch_size=1, fsdp="full_shard auto_wrap", {arguments})
model = {model}
rows = torch.randint(model.config.vocab_size, (16, 8), generator=torch.Generator().manual_seed(0))
trainer = tf.Trainer(model=model, args=arguments, train_dataset=[dict(input_ids=row, labels=row) for row in rows])
trainer.train()
trainer.save_model()
"""
TINY = "tf.GPT2LMHeadModel(tf.GPT2Config(vocab_size=32, n_embd=8, n_layer=1, n_head=2))"
