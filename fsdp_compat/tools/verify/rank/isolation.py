"""Lets a script's pushes, trackers and commands do nothing, where the seal would make them fail."""

import errno
import importlib.abc
import importlib.util
import os
import shlex
import shutil
import socket
import subprocess
import sys
from typing import Any
from unittest import mock

import huggingface_hub
import transformers as tf
from accelerate import Accelerator
from transformers.utils import PushToHubMixin

from fsdp_compat.engine.overriding import change_arguments, intercept
from fsdp_compat.engine.record import Original
from fsdp_compat.rig.callers import is_called_by_script
from fsdp_compat.tools.verify.plan import Plan
from fsdp_compat.tools.verify.records import Writer

_TRACKERS = "wandb mlflow comet_ml neptune clearml swanlab trackio aim dvclive dagshub".split()  # noqa: SIM905
_HUB_WRITES = ("create_", "upload_", "preupload_", "delete_", "update_", "move_", "super_squash_", "sync_", "batch_")
_HARMLESS = (["nvidia-smi"], ["hostname"], *(["git", word] for word in ("rev-parse", "describe", "status", "diff")))


def enable(plan: Plan, writer: Writer, stood_in: dict[str, None]) -> None:
    def look_up(original: Original, host: Any, port: Any, *args: Any, **kwargs: Any) -> Any:
        if not plan.allows_network and f"http://{host}:{port}" != huggingface_hub.constants.ENDPOINT:
            writer.write("refused", {f"{host}:{port}": None})
        return original(host, port, *args, **kwargs)

    def push(*args: Any, **kwargs: Any) -> Any:
        stood_in["nothing for pushes to the Hub"] = None
        return mock.MagicMock()

    def training_arguments(original: Original, arguments: Any) -> None:
        if arguments.push_to_hub:
            push()
        arguments.push_to_hub, arguments.report_to = False, []
        original(arguments)

    def allowed(command: Any) -> Any:
        words = command.split() if isinstance(command, str) else list(map(str, command))
        is_single = not set(str(command)) & set(";&|>`$\n")
        if not is_called_by_script() or (is_single and any(words[: len(start)] == start for start in _HARMLESS)):
            return command
        stood_in[f"nothing for the command {shlex.quote(' '.join(words)[:60])}"] = None
        return "true"

    for name in (name for name in vars(huggingface_hub.HfApi) if name.startswith(_HUB_WRITES)):
        intercept(huggingface_hub.HfApi, name, push)
        if name in vars(huggingface_hub.hf_api):  # bound to one instance when the module was imported
            intercept(huggingface_hub.hf_api, name, push)
    for kind in (tf.Trainer, PushToHubMixin, tf.PreTrainedModel):
        intercept(kind, "push_to_hub", push)
    intercept(tf.TrainingArguments, "__post_init__", training_arguments)
    change_arguments(Accelerator, "__init__", log_with=lambda _: None)
    intercept(subprocess.Popen, "__init__", lambda run, own, args, *a, **k: run(own, allowed(args), *a, **k))
    intercept(os, "system", lambda run, command: run(allowed(command)))
    intercept(socket, "getaddrinfo", look_up)
    for name in ("rename", "replace"):
        intercept(os, name, _rename, with_aliases=False)
    for name in [name for name in sys.modules if name.partition(".")[0] in _TRACKERS]:
        del sys.modules[name]
    sys.meta_path.insert(0, _Trackers(stood_in))


def _rename(original: Original, src: Any, dst: Any, **options: Any) -> None:
    """An overlay cannot rename a folder that is older than itself, or move anything to another overlay."""
    try:
        original(src, dst, **options)
    except OSError as error:
        if error.errno != errno.EXDEV or options:
            raise
        if os.path.isdir(src):
            shutil.copytree(src, dst, symlinks=True, dirs_exist_ok=True)
            shutil.rmtree(src)
        else:
            shutil.copy2(src, dst, follow_symlinks=False)
            os.unlink(src)


class _Settings(dict[str, Any]):
    """Scripts read their own settings back from `wandb.config`."""

    def __getattr__(self, name: str) -> Any:
        return self.get(name)

    def update(self, values: Any = (), **options: Any) -> None:  # type: ignore[override]
        super().update(vars(values) if hasattr(values, "__dict__") and not isinstance(values, dict) else values or ())


class _Trackers(importlib.abc.MetaPathFinder, importlib.abc.Loader):
    """Imports each tracker as a mock, so it need not even be installed."""

    def __init__(self, stood_in: dict[str, None]) -> None:
        self._stood_in = stood_in

    def find_spec(self, name: str, path: Any, target: Any = None) -> Any:
        is_tracker = name.partition(".")[0] in _TRACKERS
        return importlib.util.spec_from_loader(name, self, is_package=True) if is_tracker else None

    def exec_module(self, module: Any) -> None:
        members, settings = mock.MagicMock(), _Settings()
        members.config = members.init.return_value.config = settings
        members.init.side_effect = lambda *args, config=(), **kwargs: settings.update(config) or mock.DEFAULT  # type: ignore[func-returns-value]
        module.__getattr__ = lambda name: getattr(members, name)
        if is_called_by_script():
            self._stood_in[f"nothing for {module.__name__.partition('.')[0]}"] = None
