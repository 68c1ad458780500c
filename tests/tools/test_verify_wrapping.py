"""`verify` flags the faults of wrapping and loading that no fact tells from a right job."""

import pytest

from tests.tools.small_scripts import START, TRAINS

pytestmark = pytest.mark.long

PENALIZED = """
from torch.distributed.fsdp import FullyShardedDataParallel as FSDP
from torch.distributed.fsdp.wrap import ModuleWrapPolicy
class Net(torch.nn.Sequential):
    def forward(self, x):
        return super().forward(x) * sum(weight.square().sum() for weight in self.parameters()).rsqrt()
model = FSDP(Net(model), auto_wrap_policy=ModuleWrapPolicy({torch.nn.Linear}), use_orig_params=True)
"""


def test_a_forward_that_computes_with_its_blocks_shards_is_flagged(verify, script):
    report = verify(script(START + PENALIZED + TRAINS))
    assert report.status == 1 and "2 of 2 losses" in str(report)
