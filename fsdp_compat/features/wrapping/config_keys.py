"""What each key of Trainer's `fsdp_config` means to accelerate's FSDP plugin. Imports no torch at the top."""

import difflib
import os
from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple

from fsdp_compat.engine import versions
from fsdp_compat.engine.versions import Range
from fsdp_compat.fsdp.devices import serves_host

BY_CLASS, BY_SIZE, NO_WRAP = "TRANSFORMER_BASED_WRAP", "SIZE_BASED_WRAP", "NO_WRAP"
STRATEGIES = ("FULL_SHARD", "SHARD_GRAD_OP", "NO_SHARD", "HYBRID_SHARD", "HYBRID_SHARD_ZERO2")


def _flag(value: Any) -> bool:
    text = str(value).lower()
    if text not in ("true", "yes", "on", "1", "y", "t", "false", "no", "off", "0", "n", "f"):
        raise ValueError("true or false")
    return text in ("true", "yes", "on", "1", "y", "t")


def _one_of(*choices: str) -> Callable[[Any], str]:
    def parse(value: Any) -> str:
        text = str(getattr(value, "name", value)).upper()
        numbered = {str(number): choice for number, choice in enumerate(choices, 1)}  # as accelerate numbers them
        if numbered.get(text, text) not in choices:
            raise ValueError(f"one of {', '.join(choices)}")
        return numbered.get(text, text)

    return parse


def _count(value: Any) -> int:
    try:
        return int(float(value))  # JSON reads 1e8 as a float
    except (TypeError, ValueError, OverflowError):
        raise ValueError("a whole number") from None


def _names(value: Any) -> str:
    if not isinstance(value, str | list | tuple | set):
        raise ValueError("a list of class names")
    joined = value if isinstance(value, str) else ",".join(map(str, value))
    return ",".join(filter(None, map(str.strip, joined.split(","))))


def _pattern(value: Any) -> str:
    if not isinstance(value, str):
        raise ValueError("a regular expression for module names")
    return value


def _resharding(value: Any) -> bool | str:
    return _one_of(*STRATEGIES)(value) if "SHARD" in str(value).upper() else _flag(value)


class Key(NamedTuple):
    field: str  # of the plugin
    variable: str | None  # from which the plugin fills that field
    parse: Callable[[Any], Any]  # raises ValueError, with what to write instead
    fsdp: int | None = None  # only for this version
    accelerate: str | None = None  # since this release


KEYS = {
    "version": Key("fsdp_version", "FSDP_VERSION", lambda value: int(_one_of("1", "2")(value))),
    "auto_wrap_policy": Key("auto_wrap_policy", "FSDP_AUTO_WRAP_POLICY", _one_of(BY_CLASS, BY_SIZE, NO_WRAP)),
    "min_num_params": Key("min_num_params", "FSDP_MIN_NUM_PARAMS", _count),
    "transformer_layer_cls_to_wrap": Key("transformer_cls_names_to_wrap", "FSDP_TRANSFORMER_CLS_TO_WRAP", _names),
    "sharding_strategy": Key("sharding_strategy", "FSDP_SHARDING_STRATEGY", _one_of(*STRATEGIES)),
    "reshard_after_forward": Key("reshard_after_forward", "FSDP_RESHARD_AFTER_FORWARD", _resharding),
    "state_dict_type": Key(
        "state_dict_type", "FSDP_STATE_DICT_TYPE", _one_of("FULL_STATE_DICT", "LOCAL_STATE_DICT", "SHARDED_STATE_DICT")
    ),
    "cpu_offload": Key("cpu_offload", "FSDP_OFFLOAD_PARAMS", _flag),
    "cpu_ram_efficient_loading": Key("cpu_ram_efficient_loading", "FSDP_CPU_RAM_EFFICIENT_LOADING", _flag),
    "activation_checkpointing": Key("activation_checkpointing", "FSDP_ACTIVATION_CHECKPOINTING", _flag),
    "activation_checkpointing_offload": Key(
        "activation_checkpointing_offload", "FSDP_ACTIVATION_CHECKPOINTING_OFFLOAD", _flag, 2, "1.15"
    ),
    "ignored_modules": Key("ignored_modules", "FSDP_IGNORED_MODULES", _pattern, accelerate="1.10.1"),
    "backward_prefetch": Key(
        "backward_prefetch", "FSDP_BACKWARD_PREFETCH", _one_of("BACKWARD_PRE", "BACKWARD_POST", "NO_PREFETCH"), 1
    ),
    "forward_prefetch": Key("forward_prefetch", "FSDP_FORWARD_PREFETCH", _flag, 1),
    "use_orig_params": Key("use_orig_params", "FSDP_USE_ORIG_PARAMS", _flag, 1),
    "sync_module_states": Key("sync_module_states", "FSDP_SYNC_MODULE_STATES", _flag, 1),
    "limit_all_gathers": Key("limit_all_gathers", None, _flag, 1),
}
# What accelerate's config file and plugin call the same settings.
ALIASES = {
    "offload_params": "cpu_offload",
    "backward_prefetch_policy": "backward_prefetch",
    "transformer_cls_names_to_wrap": "transformer_layer_cls_to_wrap",
}
# What the plugin takes if nothing is passed on, where that is not "no".
DEFAULTS = {
    "version": 1,
    "auto_wrap_policy": NO_WRAP,
    "sharding_strategy": "FULL_SHARD",
    "reshard_after_forward": True,
    "backward_prefetch": "NO_PREFETCH",
    "state_dict_type": "FULL_STATE_DICT",
    "limit_all_gathers": True,
}
ELSEWHERE = {
    "mixed_precision": "pass bf16=True or fp16=True to TrainingArguments",
    "mixed_precision_policy": "pass bf16=True or fp16=True to TrainingArguments",
    "bf16": "pass bf16=True to TrainingArguments",
    "fp16": "pass fp16=True to TrainingArguments",
    "gradient_checkpointing": 'write "activation_checkpointing"',
}


def on_stock(name: str, fields: Mapping[str, Any], version: int) -> Any:
    """The setting that the plugin would get from these arguments and the environment."""
    key = KEYS[name]
    value = fields.get(key.field, os.environ.get(key.variable or ""))
    if value is None:
        return "SHARDED_STATE_DICT" if name == "state_dict_type" and version == 2 else DEFAULTS.get(name, False)
    try:
        return key.parse(value)
    except ValueError:
        return value


class Reading:
    """`settings` holds the keys that take effect, parsed, and `advice` says what to do about each of the others.

    `words` are those of the `fsdp` argument, and `version` is the FSDP version if the config names none.
    """

    def __init__(self, config: Mapping[str, Any], words: Sequence[str], version: int) -> None:
        self.settings: dict[str, Any] = {}
        self.advice: dict[str, str] = {}
        for written, value in config.items():
            if value is not None and not str(written).startswith("xla"):
                self._parse(str(written), value)
        if self.settings.get("version") == 2 and not _has_fsdp2():
            self._drop("version", "FSDP2 needs torch 2.6, accelerate 1.6 and transformers 4.51; upgrade, or write 1")
        self.version = self.settings.get("version", version)
        for name in list(self.settings):
            key = KEYS[name]
            if key.fsdp not in (None, self.version):
                self._drop(name, f'it is for FSDP{key.fsdp} only; remove it, or write "version": {key.fsdp}')
            elif key.accelerate and not versions.matches(accelerate=Range(key.accelerate)):
                self._drop(name, f"it needs accelerate {key.accelerate}; upgrade, or remove it")
        self._choose_policy()
        self._choose_sharding([word.upper() for word in words if word.upper() in STRATEGIES])

    def drop_offload_without_host_backend(self) -> None:
        """FSDP2's offloaded shards go through collectives on the host: in a gradient scaler, for one."""
        import torch.distributed as dist

        if self.settings["cpu_offload"] and dist.is_initialized() and not serves_host(dist.group.WORLD):
            way_out = 'call init_process_group("cuda:nccl,cpu:gloo") first'
            self._drop("cpu_offload", f"FSDP2's offload needs a CPU back end; {way_out}")

    def drop_replicas_without_policy(self, stock_policy: str) -> None:
        has_policy = self.settings.get("auto_wrap_policy", stock_policy) != NO_WRAP
        if "HYBRID" in self.settings["sharding_strategy"] and not has_policy:
            self._drop("sharding_strategy", "torch's hybrid sharding needs a wrap policy; turn auto wrap on")

    def keep_format_for_model_alone(self, fields: Mapping[str, Any], stock_version: int) -> None:
        """Trainer refuses `save_only_model` with sharded checkpoints, which are also FSDP2's default."""
        name = "state_dict_type"
        stock, chosen = on_stock(name, fields, stock_version), self.settings.get(name)
        if (chosen or on_stock(name, fields, self.version)) == "SHARDED_STATE_DICT" != stock:
            self.settings[name] = stock
            if chosen:
                self.advice[name] = "Trainer does not take it with save_only_model; remove one of the two"

    def drop_second_checkpointing(self) -> None:
        if self.settings.get("activation_checkpointing"):
            self._drop("activation_checkpointing", "Trainer does not take it with gradient_checkpointing; remove one")

    def _parse(self, written: str, value: Any) -> None:
        name = written.removeprefix("fsdp_")
        name = ALIASES.get(name, name)
        if name not in KEYS:
            close = difflib.get_close_matches(name, KEYS, n=1)
            guess = f'write "{close[0]}"' if close else f"remove it, or write one of {', '.join(KEYS)}"
            self.advice[written] = ELSEWHERE.get(name, guess)
            return
        try:
            self.settings[name] = KEYS[name].parse(value)
        except ValueError as wanted:
            self.advice[written] = f"write {wanted} in place of {value!r}"

    def _drop(self, name: str, advice: str) -> None:
        del self.settings[name]
        self.advice[name] = advice

    def _choose_policy(self) -> None:
        for name, policy in (("transformer_layer_cls_to_wrap", BY_CLASS), ("min_num_params", BY_SIZE)):
            if not self.settings.get(name):  # transformers fills in a zero
                self.settings.pop(name, None)
            elif (chosen := self.settings.setdefault("auto_wrap_policy", policy)) != policy:
                self._drop(name, f'the policy is {chosen}; remove it, or write "auto_wrap_policy": "{policy}"')

    def _choose_sharding(self, words: list[str]) -> None:
        """FSDP1 obeys only the strategy, and FSDP2 only the flag, whichever of them was written."""
        strategy, reshard = self.settings.get("sharding_strategy"), self.settings.get("reshard_after_forward")
        source = "sharding_strategy" if strategy else "reshard_after_forward"
        if isinstance(reshard, str):
            strategy, reshard = strategy or reshard, None
        if self.version == 2 and strategy not in (None, *STRATEGIES[:2]):
            self._drop(source, f'{strategy} is for FSDP1 only; write "version": 1, or pass a parallelism_config')
            strategy = None
        strategy = strategy or next(iter(words), None)
        self.settings.pop("sharding_strategy", None)
        self.settings.pop("reshard_after_forward", None)
        if self.version == 2:
            if reshard is not None or strategy:
                keeps = strategy in ("SHARD_GRAD_OP", "HYBRID_SHARD_ZERO2")
                self.settings["reshard_after_forward"] = not keeps if reshard is None else reshard
        elif reshard is not None and strategy != "NO_SHARD":
            pair = ("HYBRID_SHARD_ZERO2", "HYBRID_SHARD") if "HYBRID" in str(strategy) else STRATEGIES[1::-1]
            self.settings["sharding_strategy"] = pair[reshard]
        elif strategy:
            self.settings["sharding_strategy"] = strategy


def _has_fsdp2() -> bool:
    return versions.matches(torch=Range("2.6"), accelerate=Range("1.6"), transformers=Range("4.51"))
