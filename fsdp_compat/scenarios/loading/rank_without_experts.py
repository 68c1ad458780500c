"""`from_pretrained` shards two experts over three ranks."""

import torch
import transformers as tf

from fsdp_compat import rig
from fsdp_compat.engine.versions import Range
from fsdp_compat.scenarios import reference, toys
from fsdp_compat.scenarios.case import Case


def two_experts() -> str:
    from transformers.distributed import DistributedConfig

    rig.start()
    torch.manual_seed(0)
    sizes = {"hidden_size": 32, "moe_intermediate_size": 16, "num_attention_heads": 4, "num_key_value_heads": 4}
    config = tf.Qwen3MoeConfig(
        vocab_size=toys.VOCAB, num_hidden_layers=1, num_experts=2, num_experts_per_tok=2, **sizes
    )
    base, folder, batch = tf.Qwen3MoeForCausalLM(config), rig.scratch() / "base", toys.lm_batch(rig.world())
    base.save_pretrained(folder)  # it writes one tensor for each expert
    torch.distributed.barrier()
    model = type(base).from_pretrained(folder, distributed_config=DistributedConfig(fsdp_size=rig.world())).train()
    model(**toys.mine(batch)).loss.backward()
    torch.optim.SGD(model.parameters(), lr=0.1).step()
    return reference.expect_weights(model, reference.sgd(base, batch))


NEEDS = {"transformers": Range("5.15.0")}
CASES = [Case(two_experts, fails_with="automatic conversion", proven_on=("latest", "v5.17"), needs=NEEDS, ranks=3)]
