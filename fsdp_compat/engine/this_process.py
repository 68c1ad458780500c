"""The registry of this process, for code that asks which patches are on while a job runs."""

from fsdp_compat.engine.registry import Registry

registry: Registry  # set by `import fsdp_compat`
