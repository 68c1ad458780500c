"""A diffusers UNet with a moving average, a pipeline for validation and a save, beside the same on one process."""

from typing import Any

import torch

from fsdp_compat import rig
from fsdp_compat.engine.versions import Range
from fsdp_compat.scenarios import jobs, reference, saving, toys
from fsdp_compat.scenarios.case import FSDP2_ACCELERATE

NEEDS = {"diffusers": Range()} | FSDP2_ACCELERATE


def _unet(lora: bool) -> Any:
    import diffusers

    torch.manual_seed(0)
    blocks = {"down_block_types": ("DownBlock2D",) * 2, "up_block_types": ("UpBlock2D",) * 2, "mid_block_type": None}
    model = diffusers.UNet2DConditionModel(
        sample_size=8,
        in_channels=3,
        out_channels=3,
        block_out_channels=(8, 8),
        layers_per_block=1,
        norm_num_groups=4,
        **blocks,
    )
    if lora:
        import peft

        model.add_adapter(peft.LoraConfig(r=4, target_modules=["conv1", "conv_in"], init_lora_weights=False))
    return model.to(rig.device())


def _run(model: Any, inner: Any, optimizer: Any, average: Any, rows: toys.Batch, folder: str) -> torch.Tensor:
    import diffusers
    import peft

    class Pipeline(diffusers.DiffusionPipeline):
        def __init__(self, unet: Any) -> None:
            super().__init__()
            self.register_modules(unet=unet)

        @torch.no_grad()
        def __call__(self) -> torch.Tensor:
            return self.unet(
                torch.ones(1, 3, 8, 8, device=self._execution_device, dtype=self.unet.dtype), 3, None
            ).sample

    images = [torch.zeros(1, 3, 8, 8, device=rig.device())]
    for _ in range(3):
        model(**rows, encoder_hidden_states=None).sample.square().mean().backward()
        optimizer.step()
        optimizer.zero_grad()
        if average is None:
            continue
        average.step(model.parameters())
        average.store(model.parameters())
        average.copy_to(model.parameters())
        images.append(Pipeline(inner)())
        average.restore(model.parameters())
    out, is_main = rig.scratch() / folder, rig.rank() == 0
    if hasattr(inner, "peft_config"):
        if is_main or folder == "sharded":
            inner.save_lora_adapter(out / "adapter")
        layers = peft.get_peft_model_state_dict(inner)
        if is_main or folder == "sharded":
            diffusers.StableDiffusionPipeline.save_lora_weights(
                out / f"pipeline{rig.rank()}", layers, is_main_process=is_main
            )
    elif is_main or folder == "sharded":
        inner.save_pretrained(out / "unet", is_main_process=is_main)
        if average is not None:
            average.save_pretrained(out / f"average{rig.rank()}")
    return torch.stack(images)


def job(fsdp: int, *flags: str) -> str:
    """Flags: lora; late (the average is made after the sharding); bare (no average and no validation)."""
    from diffusers.training_utils import EMAModel

    def average_of(model: Any) -> Any:
        if "bare" in flags:
            return None
        return EMAModel(model.parameters(), decay=0.5, min_decay=0.5, model_cls=type(alone), model_config=alone.config)

    jobs.launch(fsdp, transformer_cls_to_wrap="ResnetBlock2D")
    alone, model, count = _unet("lora" in flags), _unet("lora" in flags), 2 * rig.world()
    batch = {"sample": torch.randn(count, 3, 8, 8), "timestep": torch.arange(count)}
    optimizer = torch.optim.SGD([parameter for parameter in alone.parameters() if parameter.requires_grad], lr=0.1)
    want, early = _run(alone, alone, optimizer, average_of(alone), toys.on_device(batch), "alone"), average_of(model)
    accelerator, model, optimizer = jobs.prepare(model)
    average = average_of(model) if "late" in flags else early
    gap = (
        (_run(model, accelerator.unwrap_model(model), optimizer, average, toys.mine(batch), "sharded") - want)
        .abs()
        .max()
    )
    rig.expect(gap < 1e-4, f"the validation images are off by {gap:.1e}")
    torch.distributed.barrier()
    whole = ("unet",) if "bare" in flags else ("unet", "average0")
    for part in ("adapter", "pipeline0") if "lora" in flags else whole:
        got, wanted = (saving.tensors_in(rig.scratch() / folder / part) for folder in ("sharded", "alone"))
        rig.expect(bool(wanted) and reference.max_diff(got, wanted) < 1e-4, f"the saved {part} differs")
    return reference.expect_weights(model, alone)
