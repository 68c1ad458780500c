"""Lightning resumes a compiled FSDP2 model, from a single file or from a distributed checkpoint."""

from fsdp_compat.engine.versions import Range
from fsdp_compat.scenarios.case import FSDP2, Case
from fsdp_compat.scenarios.lightning_jobs import job

NEEDS = FSDP2 | {"lightning": Range("2.6")}
FAULTS = {("compiled", "all-used"): "contains a key .*_orig_mod", ("compiled", "sharded"): "Missing key.*_orig_mod"}
CASES = [
    Case(job, (2, *flags), fails_with=fault, proven_on=("clients",), needs=NEEDS) for flags, fault in FAULTS.items()
]
