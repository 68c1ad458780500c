"""TrainingArguments hands accelerate a part of `fsdp_config` that differs by release, and drops the rest in silence.

transformers 4 drops `version`, `state_dict_type` and `auto_wrap_policy`. transformers 5 drops `min_num_params` unless
the size policy is named, and FSDP1's strategy. Here every key reaches the plugin, or draws a warning. Delete this patch
when transformers passes on the keys that it knows and rejects the others.
"""

import os
from typing import Any

from fsdp_compat.engine.messages import announce, note, warn_once
from fsdp_compat.engine.record import Harm, Kind, Original, Patch, Range, Wrap
from fsdp_compat.features.wrapping.policies import MAKE_NEW_UNITS_SAFE


def post_init(original: Original, arguments: Any) -> None:
    asked = arguments.fsdp  # transformers 5 turns it into a bool
    original(arguments)
    launched = os.environ.get("ACCELERATE_USE_FSDP", "").lower() == "true"
    if not (arguments.fsdp or launched):
        return
    config = arguments.fsdp_config or {}
    if isinstance(config, str):
        warn_once(f"{config} is not read, since fsdp is not set: pass fsdp=True to TrainingArguments")
    elif not config.get("xla"):
        words = asked.split() if isinstance(asked, str) else asked if isinstance(asked, list) else []
        apply(arguments, config, [getattr(word, "value", word) for word in words], launched)


def apply(arguments: Any, config: dict[str, Any], words: list[str], launched: bool) -> None:
    from fsdp_compat.features.wrapping.config_keys import KEYS, Reading, on_stock

    # Without these arguments, accelerate builds its plugin from the environment.
    fields = getattr(arguments, "fsdp_plugin_args", None)
    version = fields["fsdp_version"] if fields else int(os.environ.get("FSDP_VERSION", "1"))
    reading = Reading(config, words, version)
    if reading.version == 2 and version != 2:
        reading.settings.setdefault("reshard_after_forward", True)  # the launcher exported an FSDP1 strategy
    if arguments.save_only_model:
        reading.keep_format_for_model_alone(fields or {}, version)
    if arguments.gradient_checkpointing and not on_stock("activation_checkpointing", fields or {}, version):
        reading.drop_second_checkpointing()
    stock = {name: on_stock(name, fields or {}, version) for name in reading.settings}
    if reading.version == 2 and not stock.get("cpu_offload", True):
        reading.drop_offload_without_host_backend()
    if reading.settings.get("sharding_strategy") != stock.get("sharding_strategy"):
        reading.drop_replicas_without_policy(on_stock("auto_wrap_policy", fields or {}, version))
    ignored = {name: value for name, value in reading.settings.items() if value != stock[name]}
    for name, value in reading.settings.items():
        key = KEYS[name]
        if fields:
            fields[key.field] = value
        elif key.variable:
            os.environ[key.variable] = str(value).lower() if isinstance(value, bool) else str(value)
    if fields and "sharding_strategy" in reading.settings:
        fields.pop("reshard_after_forward", None)
    for name in config.keys() & reading.settings.keys() & {"activation_checkpointing", "limit_all_gathers"}:
        if not fields and bool(config[name]) == reading.settings[name]:
            ignored.pop(name, None)
        config[name] = reading.settings[name]  # Trainer reads these itself, and takes "false" for true
    if ignored:
        settings = ", ".join(f"{name}={value}" for name, value in ignored.items())
        announce(PATCH.id, f"these FSDP settings take effect, which your transformers would ignore: {settings}")
    if reading.settings.get("cpu_ram_efficient_loading") and not launched:
        reading.advice["cpu_ram_efficient_loading"] = (
            "from_pretrained loads the weights on every rank unless you set ACCELERATE_USE_FSDP=true"
        )
    for name, advice in reading.advice.items():
        note(PATCH.id, "a key that has no effect is reported")
        warn_once(f'"{name}" in fsdp_config has no effect: {advice}')


PATCH = Patch(
    id="fsdp-config-keys",
    fixes="each key of fsdp_config takes effect, or draws a warning that says what to write instead",
    symptom="min_num_params, state_dict_type, version or mixed_precision in fsdp_config does nothing",
    needs=MAKE_NEW_UNITS_SAFE,
    kind=Kind.REPAIR,
    harm=Harm.MEMORY,
    affects={"transformers": Range(), "accelerate": Range()},
    upstream="https://github.com/huggingface/transformers/issues/42664",
    targets=(Wrap("transformers.training_args", "TrainingArguments.__post_init__", post_init),),
)
