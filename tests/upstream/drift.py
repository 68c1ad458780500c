"""Name the patches to look at on the installed releases. Exits with 1 if there is any."""

import sys

import fsdp_compat
from fsdp_compat.engine import versions


def main() -> int:
    print(", ".join(f"{package} {versions.version_text(package)}" for package in versions.NEWEST_VERIFIED))
    fsdp_compat.apply(*(status.id for status in fsdp_compat.status()))
    findings = {
        status.id: f"{', '.join(status.changed)} changed" if status.changed else status.reason
        for status in fsdp_compat.status(load=True)
        if status.changed or status.state is fsdp_compat.State.FAILED
    }
    for patch_id, finding in findings.items():
        print(f"{patch_id}: {finding}")
    print(f"Next: python -m fsdp_compat doctor {' '.join(findings)}" if findings else "No target has changed.")
    return int(bool(findings))


if __name__ == "__main__":
    sys.exit(main())
