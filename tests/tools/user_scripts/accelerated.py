"""A loop under accelerate. FSDP comes from a config file."""

import torch
from accelerate import Accelerator
from accelerate.utils import set_seed
from common import build, has, rows

accelerator = Accelerator(
    mixed_precision="bf16" if has("bf16") else None, gradient_accumulation_steps=1 + has("accumulates")
)
set_seed(0)
model = build()
optimizer = torch.optim.AdamW([p for p in model.parameters() if p.requires_grad], lr=1e-3)
schedule = torch.optim.lr_scheduler.LinearLR(optimizer, 0.1, total_iters=20)
loader = torch.utils.data.DataLoader(rows(), 4, shuffle=True)
model, optimizer, schedule, loader = accelerator.prepare(model, optimizer, schedule, loader)
accelerator.print(accelerator.state.fsdp_plugin.state_dict_type)

for number, batch in enumerate(loader):
    with accelerator.accumulate(model):
        accelerator.backward(model(**batch)["loss"])
        if accelerator.sync_gradients and has("clips"):
            accelerator.clip_grad_norm_([p for p in model.parameters() if p.requires_grad], 0.1)
        if has("evaluates-before-step"):
            with torch.no_grad():
                model(**batch)
        optimizer.step()
        schedule.step()
        optimizer.zero_grad()
    if number == 1 and (has("saves") or (has("saves-alone") and accelerator.is_main_process)):
        accelerator.save_model(model, "out")
