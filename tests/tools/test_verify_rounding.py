"""`verify` flags the rounding that the import cannot tell from a right job's."""

import pytest

pytestmark = pytest.mark.long

CONFIG = """
distributed_type: FSDP
mixed_precision: bf16
fsdp_config:
  fsdp_version: 1
  fsdp_auto_wrap_policy: NO_WRAP
  fsdp_use_orig_params: true
  fsdp_cpu_ram_efficient_loading: false
"""
SCRIPT = """
import torch
from accelerate import Accelerator

class Fractions(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.head = torch.nn.Linear({width}, 16, bias=False)
        self.register_buffer("phases", 900 + 64 * torch.rand(4, {width}))
        self.register_buffer("sums", torch.zeros(4, {width}))

    def forward(self, times):
        return self.head({angles}.float() % 1).sub(0.01).square().mean()

torch.manual_seed(0)
accelerator, model = Accelerator(), Fractions()
model, optimizer = accelerator.prepare(model, torch.optim.SGD(model.parameters(), 0.1))
model = {model}
for step in range(8):
    accelerator.backward(model(900 + 64 * torch.rand(4, {width}).to(accelerator.device)))
    optimizer.step()
    optimizer.zero_grad()
"""
NARROW_INPUT = {"width": 8, "angles": "times", "model": "model"}
ROUNDED = {
    "a wide input": {"width": 64},
    "a table": {"angles": "self.phases"},
    "a table that adds up": {"angles": "self.sums.add_(900.75)"},
    "a compiled model's input": {"model": "torch.compile(model)"},
}


@pytest.fixture
def report_on(verify, script, tmp_path):
    (tmp_path / "fsdp.yaml").write_text(CONFIG)
    return lambda changes: verify("--config", "fsdp.yaml", script(SCRIPT.format(**NARROW_INPUT | changes)))


def test_an_input_that_stays_exact_is_not_flagged(report_on):
    assert report_on({}).status == 0


@pytest.mark.parametrize("case", ROUNDED)
def test_rounding_that_changes_the_result_is_flagged(report_on, case):
    report = report_on(ROUNDED[case])
    assert report.status == 1 and "in step 1, in 2 of 2 losses" in str(report) and "head.weight" in str(report)
