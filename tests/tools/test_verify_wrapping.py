"""`verify` flags the faults of wrapping and loading that no fact tells from a right job."""

import pytest

from tests.tools.small_scripts import SHARDS, START, TRAINS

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
    assert report.status == 1 and "2 of 2 losses" in str(report) and ".weight" in str(report)


BLANK_TEACHER = """
import transformers as tf
from safetensors.torch import save_file
config = tf.BertConfig(8, 4, 1, 1, 8, hidden_dropout_prob=0, attention_probs_dropout_prob=0)
stored = {name.replace("weight", "kernel"): value for name, value in tf.BertModel(config).state_dict().items()}
config.save_pretrained(folder := f"teacher-{dist.get_rank()}")
save_file(stored, f"{folder}/model.safetensors", {"format": "pt"})
teacher = tf.BertModel.from_pretrained(folder, key_mapping={"kernel": "weight"}).cuda()
model.register_forward_hook(lambda _, x, y: y - teacher(torch.tensor([[1, 2]]).cuda())[0][0].detach())
"""


@pytest.mark.stacks("v4.57")
def test_an_unsharded_teacher_that_stays_blank_is_flagged(verify, script):
    launched = 'os.environ.update(ACCELERATE_USE_FSDP="true", FSDP_CPU_RAM_EFFICIENT_LOADING="true")\n'
    report = verify(script(START + launched + BLANK_TEACHER + SHARDS + TRAINS))
    assert report.status == 1 and "on rank 1" in str(report)
