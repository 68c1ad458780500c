"""`run -- COMMAND` puts this folder on the command's PYTHONPATH, so each Python imports its `sitecustomize`."""

import os

ON_CPU = "FSDP_COMPAT_ON_CPU"  # set by `run --cpu`, for the processes below it


def stand_in_if_asked() -> None:
    if os.environ.get(ON_CPU):
        from fsdp_compat.fsdp import dynamo
        from fsdp_compat.rig import cpu_for_cuda

        cpu_for_cuda.enable()
        dynamo.run_eagerly()
