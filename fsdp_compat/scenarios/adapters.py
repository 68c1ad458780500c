"""The job that both dtype patches need: fp32 adapters on a frozen bf16 base, which is peft's default."""

import torch

from fsdp_compat import rig
from fsdp_compat.scenarios import jobs, reference, toys


def lora_on_bf16(route: str) -> str:
    if route == "accelerate":
        jobs.launch(2)
    else:
        rig.start()
    model, batch = toys.lora(toys.llama().bfloat16(), init_lora_weights=False), toys.lm_batch(4)
    for param in model.parameters():
        param.data = param.data.float() if param.requires_grad else param.data  # as peft does since 0.12
    start, want = reference.weights(model), reference.weights(reference.sgd(model, batch, lr=1.0))
    if route == "accelerate":
        _, model, optimizer = jobs.prepare(model, lr=1.0, mixed_precision="bf16")
    else:
        optimizer = torch.optim.SGD(jobs.shard(2, model).parameters(), lr=1.0)
    model(**toys.mine(batch)).loss.backward()
    optimizer.step()
    got = reference.weights(model)
    recast = [name for name in start if got[name].dtype != start[name].dtype]
    rig.expect(not recast, f"{len(recast)} of {len(start)} weights changed their dtype")
    error = reference.max_diff(got, want) / reference.max_diff(want, start)
    return rig.expect(error < 0.05, f"the update is off by {error:.1%}")
