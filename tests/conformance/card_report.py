"""Runs the conformance cases on port 1 of a device, through a private daemon; prints a report."""

import argparse
import contextlib
import json
import platform
import re
import subprocess
import sys
from collections import Counter
from dataclasses import dataclass, field
from pathlib import Path

from harness import ROOT, Daemon, build_path
from harness.process import execute

TENANT = "[tenant other]\nsocket = {folder}/other/verbsd.sock\n"
CASE_SECONDS = 120
MAX_ATTEMPTS = 12


@dataclass
class Difference:
    subject: str
    soft: int
    rxe: int
    texts: dict[int, str]
    met: bool = False  # by a case that passed
    needed: list[int] = field(default_factory=list)  # what cases passed with only at a new attempt

    def finding(self):
        values = dict.fromkeys(self.needed or [self.soft])
        return " or ".join(self.texts[value] for value in values) if self.met else "not seen"


def tagged(tag, output):
    return re.findall(rf"^{tag}: (.*)", output, re.MULTILINE)


def outcome_of(result):
    """The outcome, and what there is to say about it."""
    for reason in "not offered", "left out":
        if details := tagged(reason, result.stdout):
            return reason, details[0]
    if result.returncode == 0:
        return "passed", ""
    noise = r"\[ *(=+|RUN|PASSED|FAILED) *\]|depends on: |status: |\s*$| \d+ FAILED TEST"
    lines = [line for line in result.stdout.splitlines() if not re.match(noise, line)]
    return "failed", " ".join(lines)[:600] or f"it ended with status {result.returncode}"


class Survey:
    """A case that fails is run again with other expectations for the differences that it met."""

    def __init__(self, daemon, device):
        self.daemon, self.device = daemon, device
        self.expected = {}
        result = self.conformance("--describe")
        if result.returncode:
            sys.exit(f"{device} cannot be used: {result.stdout.split('RUN')[-1]}")
        self.cases = tagged("case", result.stdout)
        self.attributes = [line.split(" ", 1) for line in tagged("attribute", result.stdout)]
        self.differences = {}
        for line in result.stdout.splitlines():
            if "\t" in line:
                name, subject, soft, soft_text, rxe, rxe_text = line.split("\t")
                self.differences[name] = Difference(subject, int(soft), int(rxe),
                                                    {int(soft): soft_text, int(rxe): rxe_text})
                self.expected[name] = int(soft)

    def conformance(self, *arguments, expected=None):
        survey = " ".join(f"{name}={value}" for name, value in (expected or {}).items())
        env = {name: value for name, value in self.daemon.env.items()
               if not name.startswith(("VERBSD_TEST_", "CMOCKA_"))}
        program = build_path("tests/conformance/conformance", "release")
        return execute([program, self.device, *arguments], CASE_SECONDS, stderr=subprocess.STDOUT,
                       env={**env, "VERBSD_TEST_SURVEY": survey})[0]

    def alternatives(self, expected, met, output):
        """The likeliest first: the status that came instead, then the latest difference met."""
        for status in tagged("status", output):
            came, wanted, text = re.split(" instead of |, ", status)
            for name in reversed(met):
                difference = self.differences[name]
                if expected[name] == int(wanted) and difference.texts[difference.soft].endswith(
                        "_ERR`"):
                    difference.texts.setdefault(int(came), text.replace("IBV_WC_", ""))
                    yield {**expected, name: int(came)}
        for name in reversed(met):
            for value in self.differences[name].soft, self.differences[name].rxe:
                yield {**expected, name: value}

    def run_case(self, case):
        attempts, outcomes = [self.expected], []
        for expected in attempts:  # it grows
            result = self.conformance(self.daemon.folder / "other/verbsd.sock", case,
                                      expected=expected)
            met = list(dict.fromkeys(tagged("depends on", result.stdout)))
            outcomes.append(outcome_of(result))
            if outcomes[-1][0] == "passed":
                for name in met:
                    self.differences[name].met = True
                    if expected[name] != self.expected[name]:
                        self.differences[name].needed.append(expected[name])
                self.expected = expected
                return outcomes[-1]
            if outcomes[-1][0] == "left out":
                return outcomes[-1]
            for other in self.alternatives(expected, met, result.stdout):
                if other not in attempts and len(attempts) < MAX_ATTEMPTS:
                    attempts.append(other)
        return outcomes[0]


def print_table(title, heads, rows):
    print(f"\n## {title}\n")
    for row in [heads, ["---"] * len(heads), *rows]:
        print("| " + " | ".join(str(cell).replace("|", "\\|") for cell in row) + " |")


def output_of(*command):
    try:
        return subprocess.run(command, capture_output=True, text=True).stdout.strip() or "unknown"
    except FileNotFoundError:
        return "unknown"


def versions(daemon):
    library = re.search(r"libibverbs\.so\S*", Path(f"/proc/{daemon.pid}/maps").read_text())
    return [("verbsd", daemon.ctl("--version").stdout.strip()),
            ("Commit", output_of("git", "-C", ROOT, "describe", "--always", "--dirty")),
            ("System", platform.freedesktop_os_release()["PRETTY_NAME"]),
            ("Linux", f"{platform.release()} {platform.machine()}"),
            ("libibverbs", library[0] if library else "unknown")]


def find_device(daemon, name):
    devices = {device["name"]: device
               for device in json.loads(daemon.ctl("devices", "--json").stdout)["devices"]}
    if name not in devices:
        sys.exit(f"there is no device {name!r}; there are: {', '.join(devices)}")
    if devices[name]["problem"]:
        sys.exit(f"{name} cannot be used: {devices[name]['problem']}")
    if devices[name]["ports"][0]["state"].lower() != "active":
        sys.exit(f"port 1 of {name} is not active")
    return devices[name]


def main():
    parser = argparse.ArgumentParser(prog="./dev card-report", description=__doc__)
    parser.add_argument("device", help="as `verbsctl devices` names it")
    parser.add_argument("--cases", metavar="REGEX", default="", help="only the cases that match")
    options = parser.parse_args()
    outcomes = []
    # The daemon's own remarks, its log among them, are no part of the report.
    with contextlib.redirect_stdout(sys.stderr), Daemon(TENANT, variant="release") as daemon:
        device, software = find_device(daemon, options.device), versions(daemon)
        survey = Survey(daemon, options.device)
        cases = [case for case in survey.cases if re.search(options.cases, case)]
        if not cases:
            sys.exit(f"no case matches {options.cases!r}")
        for case in cases:
            outcomes.append((case, *survey.run_case(case)))
            print(*outcomes[-1][:2], flush=True)
            if (status := daemon.process.poll()) is not None:
                outcomes[-1] = case, "failed", f"the daemon ended with status {status}"
                daemon.kill()
                daemon.start()
        try:
            daemon.stop()
        except (AssertionError, subprocess.TimeoutExpired) as trouble:
            outcomes.append(("stopping the daemon", "failed", str(trouble).splitlines()[0]))

    counts = Counter(outcome for _, outcome, _ in outcomes)
    print(f"# verbsd on {device['name']} ({device['driver']})\n")
    print(", ".join(f"{count} {outcome}" for outcome, count in counts.most_common()))
    print_table("Versions", ["Of", "Version"], software)
    print_table("Device and port 1", ["Attribute", "Value"],
                [*survey.attributes, *((key, device["ports"][0][key])
                                       for key in ("link_layer", "mtu"))])
    print_table("Known differences", ["Subject", "This device", "soft0", "rxe"],
                [(each.subject, each.finding(), each.texts[each.soft], each.texts[each.rxe])
                 for each in survey.differences.values()])
    print_table("Cases", ["Case", "Outcome", "Details"], outcomes)
    return 1 if counts["failed"] else 0


if __name__ == "__main__":
    sys.exit(main())
