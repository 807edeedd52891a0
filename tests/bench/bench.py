"""Measures verbsd beside baselines from the same run. See docs/performance.md."""

import argparse
import json
import subprocess
import sys
from contextlib import redirect_stdout
from functools import partial
from io import StringIO
from pathlib import Path
from typing import Callable, Iterable

sys.path[0] = str(Path(__file__).resolve().parents[1])

from bench import host_rows, roce_rows, vm_rows  # noqa: E402
from bench.results import Result, table  # noqa: E402
from harness import IN_VM, ROOT  # noqa: E402

VM_GROUPS = {"vm": vm_rows.rows, "roce-vm": roce_rows.against_rxe}


def in_vm(group: str) -> Iterable[Result]:
    if IN_VM:
        return VM_GROUPS[group]()
    guest = subprocess.run([ROOT / "tests/vm/run", sys.executable, __file__, "--json", group],
                           stdout=subprocess.PIPE, text=True)
    if guest.returncode:
        sys.exit(f"the run in the virtual machine failed:\n{guest.stdout}")
    rows = json.loads(guest.stdout.splitlines()[-1])["results"]
    return [Result(**{key: row[key] for key in Result.__dataclass_fields__}) for row in rows]


def main() -> None:
    groups: dict[str, Callable[[], Iterable[Result]]] = {
        **host_rows.GROUPS, **roce_rows.GROUPS,
        **{name: partial(in_vm, name) for name in VM_GROUPS}}
    parser = argparse.ArgumentParser(prog="./dev bench", description=__doc__)
    parser.add_argument("groups", nargs="*", metavar="GROUP",
                        help=f"some of {', '.join(groups)} (default: all)")
    parser.add_argument("--no-vm", action="store_true", help="leave out the virtual machine")
    parser.add_argument("--json", action="store_true", help="print one JSON object")
    options = parser.parse_args()
    for name in set(options.groups) - set(groups):
        parser.error(f"there is no group {name!r}")
    if len(host_rows.CPUS) < 2:
        parser.error("the baselines need two processors")

    results: list[Result] = []
    for name in options.groups or groups:
        if name in VM_GROUPS and options.no_vm:
            continue
        print(f"measuring {name}", file=sys.stderr, flush=True)
        with redirect_stdout(StringIO()):  # the harness prints each daemon's log
            results += groups[name]()
    if options.json:
        print(json.dumps({"results": [result.to_json() for result in results]}))
    else:
        print(table(results))


if __name__ == "__main__":
    main()
