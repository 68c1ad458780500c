"""The job that `fit` is asked about."""

from dataclasses import dataclass, field

from fsdp_compat.engine import settings


@dataclass(frozen=True)
class FitPlan:
    model: str
    ranks: int
    batch_size: int
    sequence_length: int
    ranks_per_node: int = 8
    accumulation: int = 1
    optimizer: str | None = None  # by default Trainer's
    dtype: str | None = None  # to load in; by default `from_pretrained`'s
    lora_rank: int | None = None
    lora_targets: str | None = None  # by default peft's
    load_in_4bit: bool = False
    activation_checkpointing: bool = False
    gradient_checkpointing: bool = False
    offload: bool = False
    ram_efficient_loading: bool = False
    stock: bool = False
    launch: dict[str, str] = field(default_factory=dict)  # what `accelerate launch` sets for a config file
    switches: dict[str, str] = field(default_factory=dict)  # this package's own variables

    @property
    def environment(self) -> dict[str, str]:
        """A config file gives FSDP's settings through variables, so the options that change them do too."""
        changed = {
            "FSDP_ACTIVATION_CHECKPOINTING": self.activation_checkpointing,
            "FSDP_OFFLOAD_PARAMS": self.offload,
            "FSDP_CPU_RAM_EFFICIENT_LOADING": self.ram_efficient_loading,
            "FSDP_SYNC_MODULE_STATES": self.ram_efficient_loading,
        }
        launch = self.launch and self.launch | {name: "true" for name, is_on in changed.items() if is_on}
        return launch | ({settings.DISABLE: "all"} if self.stock else self.switches)
