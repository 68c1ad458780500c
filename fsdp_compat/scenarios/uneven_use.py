"""Models whose ranks use different parameters, and a training loop that compares them with one process."""

import contextlib
import copy
from collections.abc import Callable
from typing import Any

import torch
import transformers as tf
from torch import nn
from torch.distributed import fsdp as torch_fsdp

from fsdp_compat import rig
from fsdp_compat.scenarios import jobs, reference, toys, variants

Inputs = Callable[[int, int], dict[str, Any]]  # (batch number, rank) -> the arguments of forward
WIDTH, EXPERTS = 6, 4


class Expert(nn.Linear):
    pass


class Mixture(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.mix = nn.Linear(WIDTH, WIDTH)
        self.experts = nn.ModuleList(Expert(WIDTH, WIDTH) for _ in range(EXPERTS))

    def forward(self, x: torch.Tensor, route: list[int]) -> torch.Tensor:
        x = self.mix(x)
        return x + sum(self.experts[expert](x).tanh() for expert in route)


class Routed(nn.Module):
    """Two mixtures whose caller picks the experts."""

    def __init__(self) -> None:
        super().__init__()
        torch.manual_seed(0)
        self.head = nn.Linear(WIDTH, 1)
        self.layers = nn.ModuleList(Mixture() for _ in range(2))

    def forward(self, x: torch.Tensor, route: list[int]) -> dict[str, torch.Tensor]:
        for layer in self.layers:
            x = layer(x, route)
        return {"loss": self.head(x).float().square().mean()}


def routed_inputs(number: int, rank: int) -> dict[str, Any]:
    """Steps in which all ranks, one rank and no rank use every expert. The last expert is used only at the start."""
    everything = list(range(EXPERTS))
    routes = [everything, everything if rank == 0 else [1], [rank % 2], [0], [(rank + 1) % 3], [2], [rank % 3, 0]]
    seed = torch.Generator().manual_seed(10 * number + rank)
    return {"x": torch.randn(3, WIDTH, generator=seed), "route": routes[min(number, 2 + (number - 2) % 5)]}


def llava() -> Any:
    """Its last vision layer runs and gets no gradient."""
    shape = {"hidden_size": 16, "intermediate_size": 16, "num_hidden_layers": 3, "num_attention_heads": 2}
    vision = tf.CLIPVisionConfig(image_size=8, patch_size=4, **shape)
    config = tf.LlavaConfig(vision_config=vision, text_config=toys.llama().config, image_token_index=1)
    config.image_seq_length, config.pad_token_id = 4, 0
    return tf.LlavaForConditionalGeneration(config)


def layers_of(model: nn.Module) -> set[type]:
    return {type(module) for module in model.modules() if type(module).__name__.endswith("coderLayer")}


def llava_inputs(number: int, rank: int) -> dict[str, Any]:
    """Text alone for long enough to look healthy, then an image on some ranks, on none, and on all."""
    ids = toys.tokens(1, seed=10 * number + rank)
    batch = {"input_ids": ids, "labels": ids.clone(), "attention_mask": torch.ones_like(ids), "use_cache": False}
    if {4: rank == 0, 6: rank > 0, 7: True, 8: rank == 1}.get(number):
        ids[:, :4] = 1
        batch["pixel_values"] = torch.randn(1, 3, 8, 8, generator=torch.Generator().manual_seed(number))
    return batch


def options(fsdp: int, flags: tuple[str, ...]) -> dict[str, Any]:
    """FSDP's options for these flags: flat, hybrid, zero2, no-shard, prefetch, offload and bf16."""
    if fsdp == 2:
        chosen: dict[str, Any] = {"reshard_after_forward": "zero2" not in flags}
        if "hybrid" in flags:
            chosen["mesh"] = rig.mesh(2, rig.world() // 2)
        if "offload" in flags:
            chosen["offload_policy"] = torch_fsdp.CPUOffloadPolicy(pin_memory=not rig.is_on_cpu())
        if "bf16" in flags:
            chosen["mp_policy"] = torch_fsdp.MixedPrecisionPolicy(torch.bfloat16, torch.float32)
        return chosen
    strategies = {"hybrid": "HYBRID_SHARD", "zero2": "SHARD_GRAD_OP", "no-shard": "NO_SHARD"}
    strategy = next((name for flag, name in strategies.items() if flag in flags), "FULL_SHARD")
    chosen = {"use_orig_params": "flat" not in flags, "forward_prefetch": "prefetch" in flags}
    if "hybrid" in flags:
        mesh = rig.mesh(2, rig.world() // 2)
        chosen["process_group"] = mesh.get_group(1), mesh.get_group(0)
    if "offload" in flags:
        chosen["cpu_offload"] = torch_fsdp.CPUOffload(offload_params=True)
        if rig.is_on_cpu():
            torch.Tensor.pin_memory = lambda tensor, *args, **kwargs: tensor
            torch.cpu.Stream.synchronize = lambda stream: None
    if "bf16" in flags:
        chosen["mixed_precision"] = torch_fsdp.MixedPrecision(torch.bfloat16, torch.float32)
    return chosen | {"sharding_strategy": torch_fsdp.ShardingStrategy[strategy]}


def train(fsdp: int, model: Any, blocks: set[type], inputs: Inputs, batches: int, *flags: str) -> str:
    """Train with weight decay and momentum. The flags `no-sync` and `accumulate` make a step of two batches."""
    rig.start()
    alone = copy.deepcopy(model).to(rig.device())
    model = jobs.shard(fsdp, model, *blocks, **options(fsdp, flags))
    per_step = 2 if {"no-sync", "accumulate"} & set(flags) else 1
    optimizers = [_optimizer(each, "bf16" in flags) for each in (alone, model)]
    # torch's scaler needs a CPU back end for FSDP2's offloaded gradients.
    in_fp16 = "bf16" not in flags and not (fsdp == 2 and "offload" in flags) and variants.takes("fp16")
    scalers = [variants.scaler(is_fsdp1) if in_fp16 else None for is_fsdp1 in (False, fsdp == 1)]
    for number in range(batches):
        steps_now = (number + 1) % per_step == 0
        for rank in range(rig.world()):
            _backward(alone, inputs(number, rank), 1 / rig.world(), scalers[0])
        with _no_sync(fsdp, model) if "no-sync" in flags and not steps_now else contextlib.nullcontext():
            _backward(model, inputs(number, rig.rank()), 1, scalers[1])
        is_idle = all(param.grad is None for param in alone.parameters())  # a scaler refuses such a step
        if steps_now:
            for optimizer, scaler in zip(optimizers, scalers, strict=True):
                if scaler and not is_idle:
                    scaler.step(optimizer)
                    scaler.update()
                else:
                    optimizer.step()
                optimizer.zero_grad()
    return reference.expect_weights(model, alone, tolerance=5e-3 if "bf16" in flags else 1e-4)


def _backward(model: Any, batch: dict[str, Any], share: float, scaler: Any) -> None:
    with torch.autocast(rig.device().type, torch.float16) if scaler else contextlib.nullcontext():
        loss = model(**toys.on_device(batch))["loss"] * share
    loss = scaler.scale(loss) if scaler else loss
    if loss.requires_grad:
        loss.backward()


def _optimizer(model: Any, momentum_only: bool) -> Any:
    # Adam magnifies bf16's rounding.
    params = [param for param in model.parameters() if param.requires_grad]
    if momentum_only:
        return torch.optim.SGD(params, lr=0.02, momentum=0.5, weight_decay=0.5)
    return torch.optim.AdamW(params, lr=0.01, eps=1e-3, weight_decay=0.5)


@contextlib.contextmanager
def _no_sync(fsdp: int, model: Any) -> Any:
    if fsdp == 1:
        with model.no_sync():
            yield
    else:
        model.set_requires_gradient_sync(False)
        yield
        model.set_requires_gradient_sync(True)
