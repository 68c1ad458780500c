"""What the generation scenarios share: prompts that differ by rank, and ways to train, watch and compare a model."""

import contextlib
from collections.abc import Callable, Iterator
from typing import Any

import torch
import transformers as tf

from fsdp_compat import rig
from fsdp_compat.fsdp import units
from fsdp_compat.scenarios import jobs, reference, toys

MODES: list[dict[str, Any]] = [{}, {"num_beams": 3}, {"do_sample": True}]
IMAGE_TOKEN = 2


def llava() -> Any:
    torch.manual_seed(0)
    body = {"hidden_size": 32, "intermediate_size": 64, "num_hidden_layers": 2, "num_attention_heads": 4}
    text = {"model_type": "llama", "vocab_size": toys.VOCAB, "pad_token_id": 0, **body}
    vision = {"model_type": "clip_vision_model", "image_size": 16, "patch_size": 8, **body}
    config = tf.LlavaConfig(text_config=text, vision_config=vision, image_token_index=IMAGE_TOKEN, image_seq_length=4)
    return tf.LlavaForConditionalGeneration(config)


def build(kind: str) -> Any:
    """A toy model in eval mode, on this rank's device."""
    makers: dict[str, Callable[[], Any]] = {
        "llama": lambda: toys.llama(tied=True),
        "lora": lambda: toys.lora(toys.llama(), init_lora_weights=False),
        "t5": toys.t5,
        "whisper": toys.whisper,
        "llava": llava,
    }
    return makers[kind]().to(rig.device()).eval()


def prompt(kind: str = "llama") -> dict[str, Any]:
    """This rank's inputs. Each rank stops at another length, and only odd ranks show a vision model an image."""
    length = 3 + 4 * rig.rank()
    options: dict[str, Any] = {"min_new_tokens": length, "max_new_tokens": length}
    ids = toys.tokens(2, 6, seed=rig.rank())
    if kind == "whisper":
        return toys.on_device(options | {"input_features": toys.speech(2) + rig.rank()})
    if kind == "llava" and rig.rank() % 2:
        ids[:, 1:5] = IMAGE_TOKEN
        options["pixel_values"] = torch.randn(2, 3, 16, 16, generator=torch.Generator().manual_seed(0))
    return toys.on_device(options | {"input_ids": ids, "attention_mask": torch.ones_like(ids), "eos_token_id": 1})


def samples(model: Any, kind: str = "llama", **options: Any) -> list[Any]:
    """The tokens of greedy search, beam search and sampling."""
    found = []
    for mode in MODES[:2] if kind == "whisper" else MODES:
        torch.manual_seed(rig.rank())
        found.append(model.generate(**prompt(kind) | mode | options).tolist())
    return found


def expect_same(got: Any, want: Any, what: str = "tokens") -> str:
    return rig.expect(got == want, f"same {what} as one process: {got == want}")


def bf16(fsdp: int) -> dict[str, Any]:
    """Options for `jobs.shard` that compute in bf16."""
    from torch.distributed import fsdp as api

    if fsdp == 1:
        return {"mixed_precision": api.MixedPrecision(param_dtype=torch.bfloat16)}
    return {"mp_policy": api.MixedPrecisionPolicy(param_dtype=torch.bfloat16)}


def kept_after_forward(fsdp: int) -> dict[str, Any]:
    """Options for `jobs.shard` that keep every unit gathered from its forward to its backward pass."""
    from torch.distributed.fsdp import ShardingStrategy

    if fsdp == 1:
        return {"sharding_strategy": ShardingStrategy.SHARD_GRAD_OP, "use_orig_params": True}
    return {"reshard_after_forward": False}


def trained(fsdp: int, between: Callable[[Any], object] | None = None, **options: Any) -> reference.Weights:
    """The weights after two SGD steps. `between` runs first, and then after each forward, backward and step."""
    model = jobs.shard(fsdp, build("llama").train(), **options)
    optimizer = torch.optim.SGD(model.parameters(), lr=0.1)
    pause = between or (lambda model: None)
    pause(model)
    for _ in range(2):
        loss = model(**toys.mine(toys.lm_batch(2 * rig.world())), use_cache=False).loss
        pause(model)
        loss.backward()
        pause(model)
        optimizer.step()
        model.zero_grad()
        pause(model)
    return reference.weights(model)


def expect_training_unchanged(fsdp: int, between: Callable[[Any], object], **options: Any) -> str:
    diff = reference.max_diff(trained(fsdp, between, **options), trained(fsdp, **options))
    return rig.expect(diff == 0, f"weights differ from an undisturbed run by {diff:.1e}")


def whole_share(model: Any) -> float:
    """The share of the linear and embedding layers whose weights are whole on this rank right now."""
    weights = [m.weight for m in model.modules() if isinstance(m, (torch.nn.Linear, torch.nn.Embedding))]
    plain = [weight for weight in weights if not hasattr(weight, "to_local")]
    return sum(weight.dim() == 2 and weight.untyped_storage().nbytes() > 0 for weight in plain) / len(weights)


@contextlib.contextmanager
def watching_shares(model: Any) -> Iterator[list[float]]:
    """Collects `whole_share` each time that a linear layer runs."""
    shares: list[float] = []
    with contextlib.ExitStack() as stack:
        for module in model.modules():
            if isinstance(module, torch.nn.Linear) and not units.is_unit(module):
                stack.enter_context(module.register_forward_hook(lambda *_: shares.append(whole_share(model))))
        yield shares
