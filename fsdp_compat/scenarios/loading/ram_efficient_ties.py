"""With RAM-efficient loading under FSDP2, a model must keep the ties that it had, and gain none."""

from accelerate import init_empty_weights

from fsdp_compat import rig
from fsdp_compat.engine.versions import Range
from fsdp_compat.scenarios import jobs, reference, toys, tricky
from fsdp_compat.scenarios.case import FSDP2_ACCELERATE, PEFT, Case


def load(model_name: str, *flags: str) -> str:
    blocks = "LlamaDecoderLayer" if model_name == "peft" else "Block"
    jobs.launch(2, cpu_ram_efficient_loading=True, transformer_cls_to_wrap=blocks)
    if model_name == "peft":
        model = toys.lora(toys.llama(tied=True, layers=3), modules_to_save=["lm_head", "embed_tokens"])
    else:
        model = tricky.build(model_name)
    want = reference.sgd(model, tricky.batch(), steps=2)
    if "empty" in flags and rig.rank():
        with init_empty_weights():
            model = tricky.build(model_name)
    _, model, optimizer = jobs.prepare(model)
    tricky.train(model, optimizer)
    return tricky.expect_sharded_and_right(model, want)


NEEDS = FSDP2_ACCELERATE | {"accelerate": Range("1.7")}
SINCE_1_8 = NEEDS | {"accelerate": Range("1.8")}
CASES = [
    Case(load, ("tied-head",), fails_with="weights differ", proven_on=("latest", "v4.57"), needs=NEEDS),
    Case(
        load,
        ("tied-blocks", "empty"),
        fails_with="weights differ",
        proven_on=("latest", "v4.57"),
        needs=SINCE_1_8,
        hangs=True,
    ),
    Case(load, ("peft",), fails_with="already exists", proven_on=("v4.57",), needs=NEEDS | PEFT),
]
