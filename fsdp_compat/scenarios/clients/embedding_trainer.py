"""sentence-transformers evaluates, resumes and saves, with a loss's own parameters too."""

from fsdp_compat.scenarios.case import Case
from fsdp_compat.scenarios.embedding_jobs import NEEDS, job

CASES = [
    Case(
        job,
        args,
        fails_with="takes 2 positional arguments|KeyError: Parameter containing",
        proven_on=("clients",),
        needs=NEEDS,
    )
    for args in [(1, "softmax"), (2, "cached")]
]
