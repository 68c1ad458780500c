"""What a drawn job does."""

import dataclasses
from dataclasses import dataclass

# A job may start anew after two steps, and patches may vote in a model's first three. The last two are settled.
STEPS, SETTLED = 7, 2


@dataclass(frozen=True)
class Recipe:
    # torch, accelerate, trainer (set up by the launcher), trainer-config (by fsdp_config), or with a model that
    # `from_pretrained` has sharded, loaded and loaded-trainer
    route: str
    model: str
    fsdp: int  # 0 for DDP, or for one process
    ranks: int
    strategy: str
    flat: bool  # FSDP1's use_orig_params=False
    wrap: str
    bf16: bool
    accumulation: int
    checkpointing: str
    lora: bool
    optimizer: str
    evaluation: str
    saving: str
    sharded_files: bool
    habits: tuple[str, ...]
    sim: bool  # the ranks use the simulated accelerator
    offload: bool
    base: str = "none"  # how a LoRA job's base is quantized
    twin: str = "none"  # renamed or sourceless

    @property
    def by_trainer(self) -> bool:
        return "trainer" in self.route

    @property
    def rounds(self) -> bool:
        """Does the result depend on how the batch or the optimizer's state is cut?"""
        return self.bf16 or self.base == "int8" or self.optimizer in ("bnb", "torchao")

    def unrounded(self) -> "Recipe":
        """The same job with none of that, so that a small fault shows."""
        optimizer = "adam" if self.optimizer in ("bnb", "torchao") else self.optimizer
        return dataclasses.replace(
            self, bf16=False, optimizer=optimizer, base="float32" if self.base == "int8" else self.base
        )

    def __str__(self) -> str:
        shown = {name: value for name, value in vars(self).items() if value and value != "none"}
        shown["habits"] = ",".join(self.habits)
        return " ".join(name if value is True else f"{name}={value}" for name, value in shown.items() if value)
