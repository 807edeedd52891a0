"""
Usage: pyverbs_runner.py FOLDER DEVICE GID_INDEX [TEST]...

Unpacks the tests of python3-pyverbs into FOLDER, runs them, and writes each one's outcome and
details to FOLDER/results.json.
"""

import gzip
import importlib
import json
import sys
import unittest
from pathlib import Path

INSTALLED = Path("/usr/share/doc/rdma-core/tests")


class Result(unittest.TextTestResult):
    passed = []

    def addSuccess(self, test):
        super().addSuccess(test)
        self.passed.append((test, ""))


def unpack(package):
    package.mkdir()
    for path in INSTALLED.glob("*.py*"):
        text = gzip.decompress(path.read_bytes()) if path.suffix == ".gz" else path.read_bytes()
        (package / path.name.removesuffix(".gz")).write_bytes(text)
    # The original imports every module, which is slow under emulation.
    (package / "__init__.py").write_text("")


def use_loopback_for_rdmacm():
    """Those tests look in sysfs for the device's address, and soft0 is not there."""
    def add_address(test, device, port, gid_index):
        test.args.append([device, port, gid_index, "127.0.0.1", None])

    importlib.import_module("tests.base").RDMACMBaseTest._get_ip_mac = add_address


def main(folder, device, gid_index, *names):
    package = Path(folder) / "tests"
    unpack(package)
    sys.path[:0] = [folder, str(package)]
    # Without --gid, each test reads all 1024 entries of rxe's table.
    sys.argv[1:] = ["--dev", device, "--gid", gid_index]
    importlib.import_module("args_parser").parser.parse_args()
    if device == "soft0":
        use_loopback_for_rdmacm()

    names = names or sorted(path.stem for path in package.glob("test_*.py"))
    suite = unittest.defaultTestLoader.loadTestsFromNames(f"tests.{name}" for name in names)
    result = unittest.TextTestRunner(verbosity=2, resultclass=Result).run(suite)
    outcomes = {"passed": result.passed, "skipped": result.skipped,
                "failed": result.failures + result.errors}
    (Path(folder) / "results.json").write_text(json.dumps({
        test.id().removeprefix("tests."): [outcome, details]
        for outcome, tests in outcomes.items() for test, details in tests}))


if __name__ == "__main__":
    main(*sys.argv[1:])
