"""usage: bundlerec doctor

Exits with status 1 if a check fails. Under torchrun it checks every rank of the job.

example:
  torchrun --nproc-per-node 2 -m bundlerec doctor
"""

import bundlerec
from bundlerec.cli.arguments import Arguments
from bundlerec.cli.printing import is_main, print_table, say


def run(arguments: Arguments) -> int:
    arguments.only()
    findings = bundlerec.doctor()
    details = [finding.detail.partition("\n") for finding in findings]
    rows = [
        (finding.check, finding.status, detail[0]) for finding, detail in zip(findings, details, strict=True)
    ]
    print_table(["check", "status", "detail"], rows)
    for advice in dict.fromkeys(detail[2] for detail in details if detail[2]):
        say(f"\n{advice}")
    # If another rank failed first, torchrun would end rank 0 before it had printed.
    return int(is_main() and any(finding.status == "failed" for finding in findings))
