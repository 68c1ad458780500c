"""Under bf16 a model sees its timesteps and targets, and takes its step, as it does under autocast on one process."""

import copy
from collections.abc import Callable
from typing import Any

import torch
import transformers as tf
from torch import nn

from fsdp_compat import rig
from fsdp_compat.scenarios import jobs, reference, toys
from fsdp_compat.scenarios.case import BF16, FSDP2_ACCELERATE, PEFT, Case


class Denoiser(nn.Module):
    _no_split_modules = ["Sequential"]

    def __init__(self) -> None:
        super().__init__()
        self.project, self.head = nn.Linear(8, 16), nn.Linear(16, 1)
        self.blocks = nn.ModuleList(nn.Sequential(nn.LayerNorm(16), nn.Linear(16, 16), nn.Tanh()) for _ in range(2))

    def forward(self, steps: torch.Tensor, batch: dict[str, torch.Tensor]) -> torch.Tensor:
        waves = (steps[:, None] * torch.logspace(0, -1, 8, device=steps.device)).sin()
        hidden = self.project(waves) + waves[:, :1]
        for block in self.blocks:
            hidden = block(hidden)
        return (self.head(hidden).float() - batch["targets"] % 1).abs()


def expect_step(model: Any, forward: Callable[[Any], Any], expect_outputs: Callable[[Any, Any], str]) -> str:
    """Compare the outputs of `forward`, and a step on their mean, with those of one process under autocast."""
    start, alone = copy.deepcopy(model), copy.deepcopy(model).to(rig.device())
    with torch.autocast(rig.device().type, torch.bfloat16):
        want = forward(alone).float()
    want.mean().backward()
    torch.optim.SGD(alone.parameters(), lr=0.1).step()

    accelerator, model, optimizer = jobs.prepare(model, lr=0.1, mixed_precision="bf16")
    got = forward(model)
    accelerator.backward(got.mean())
    optimizer.step()
    rig.expect(not torch.is_autocast_enabled() and not torch.is_autocast_cpu_enabled(), "autocast is still on")
    return f"{expect_outputs(got, want)}, and {reference.expect_updates(model, alone, start)}"


def expect_losses(got: torch.Tensor, want: torch.Tensor) -> str:
    gap = (got - want).abs().max()
    return rig.expect(gap < 0.03, f"the losses differ from one process by {gap:.3f}")


def expect_logits(got: torch.Tensor, want: torch.Tensor) -> str:
    gap = (got - want).norm() / want.norm()
    return rig.expect(gap < 0.05, f"the logits differ from one process by {gap:.1%}")


def denoise(fsdp: int, steps: str) -> str:
    jobs.launch(fsdp)
    torch.manual_seed(0)
    model, values = Denoiser(), torch.tensor([901.75, 933.75, 965.75], device=rig.device())
    targets = values.view(3, 1, 1).expand(3, 3, 2) if steps == "float" else torch.ones(1, device=rig.device()).long()
    inputs = values if steps == "float" else values.long(), {"targets": targets}
    return expect_step(model, lambda model: model(*inputs), expect_losses)


def prefix() -> str:
    import peft

    jobs.launch(2)
    torch.manual_seed(0)
    shape = {"hidden_size": 32, "intermediate_size": 64, "num_hidden_layers": 2, "num_attention_heads": 4}
    bert = tf.BertForSequenceClassification(tf.BertConfig(vocab_size=toys.VOCAB, initializer_range=0.2, **shape))
    model = peft.get_peft_model(bert, peft.PrefixTuningConfig(task_type="SEQ_CLS", num_virtual_tokens=3)).eval()
    ids = toys.tokens(2).to(rig.device())
    return expect_step(model, lambda model: model(input_ids=ids).logits, expect_logits)


FAILS, MAIN = "wrong: .*losses|must have the same dtype|mixed dtype", ("latest", "v4.57")
FP16 = {"fp16": "the job sets bf16"}
CASES = [
    Case(denoise, (1, "float"), fails_with=FAILS, proven_on=MAIN, not_with=FP16, needs=BF16),
    Case(denoise, (2, "float"), fails_with=FAILS, proven_on=MAIN, needs=FSDP2_ACCELERATE, not_with=FP16),
    Case(denoise, (2, "integer"), fails_with=FAILS, proven_on=MAIN, needs=FSDP2_ACCELERATE, not_with=FP16),
    Case(
        prefix,
        (),
        fails_with="to have the same dtype",
        proven_on=("latest",),
        needs=FSDP2_ACCELERATE | PEFT,
        not_with=FP16,
    ),
]
