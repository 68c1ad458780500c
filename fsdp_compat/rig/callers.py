"""Tells the job's own code from the libraries' in a call stack."""

import os
import site
import sys
import sysconfig
import traceback
from types import FrameType

from fsdp_compat.engine import overriding

_OURS = os.path.dirname(os.path.dirname(overriding.__file__)) + os.sep
_INSTALLED = (*site.getsitepackages(), site.getusersitepackages())
_STANDARD = ("<", sysconfig.get_path("stdlib"))
# These do without a GPU if they are told the truth, and load kernels if not. Any other may be training code.
_LIBRARIES = frozenset(
    """torch torchao torchaudio torchdata torchmetrics torchvision transformers accelerate peft trl datasets diffusers
    sentence_transformers safetensors huggingface_hub bitsandbytes triton kernels liger_kernel xformers flash_attn apex
    deepspeed transformer_engine vllm wrapt fsdp_compat""".split()  # noqa: SIM905
)


def is_training_code(file: str, module: str) -> bool:
    """The script, and the packages that it uses to train, installed or not."""
    is_standard = file.startswith(_STANDARD) and not file.startswith(_INSTALLED)
    return not is_standard and not file.startswith(_OURS) and module.partition(".")[0] not in _LIBRARIES


def is_installed(file: str) -> bool:
    return file.startswith(_INSTALLED)


def is_scripts(frame: FrameType) -> bool:
    """Is it a frame of the user's own files?"""
    file, module = frame.f_code.co_filename, frame.f_globals.get("__name__", "")
    return is_training_code(file, module) and (module == "__main__" or not is_installed(file))


def is_called_by_script() -> bool:
    """For an interceptor: did training code make this call itself, rather than a library?"""
    asking = sys._getframe(1)
    for frame, _ in traceback.walk_stack(asking):
        file = frame.f_code.co_filename
        is_standard = file.startswith(_STANDARD) and not file.startswith(_INSTALLED)
        if not is_standard and file not in (asking.f_code.co_filename, overriding.__file__):
            return is_training_code(file, frame.f_globals.get("__name__", ""))
    return False


def script_line(stack: list[tuple[FrameType, int]] | None = None) -> str:
    """`train.py:41`, for the script's innermost frame. A stack has that end first, and is by default this thread's."""
    frames = traceback.walk_stack(sys._getframe()) if stack is None else stack
    own = (f"{os.path.basename(frame.f_code.co_filename)}:{line}" for frame, line in frames if is_scripts(frame))
    return next(own, "")


def whole_stack() -> tuple[tuple[str, int], ...]:
    """Each frame's file and line. They are equal on ranks that make the same call."""
    return tuple((frame.f_code.co_filename, line) for frame, line in traceback.walk_stack(sys._getframe()))
