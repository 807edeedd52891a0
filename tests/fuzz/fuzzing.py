"""Runs the fuzzers, starting from the corpus in the repository."""

import argparse
import base64
import hashlib
import subprocess
import sys
import tempfile
from pathlib import Path

HERE = Path(__file__).resolve().parent
BUILD = HERE.parents[1] / "build/fuzz/tests/fuzz"
# The longest input of each, in bytes.
TARGETS = {"config": 1024, "requests": 384, "rings": 384}


def corpus_file(target):
    """It has one input a line, in base64."""
    return HERE / "corpus" / f"{target}.txt"


def unpack(target, folder):
    folder.mkdir(parents=True, exist_ok=True)
    for line in corpus_file(target).read_text().splitlines():
        data = base64.b64decode(line)
        (folder / hashlib.sha1(data).hexdigest()).write_bytes(data)


def save(target, folder):
    """Keeps the few inputs that reach every edge that the folder's do."""
    with tempfile.TemporaryDirectory() as kept:
        subprocess.run([BUILD / f"fuzz-{target}", "-set_cover_merge=1", "-use_counters=0", kept,
                        folder], check=True)
        lines = sorted(base64.b64encode(path.read_bytes()) for path in Path(kept).iterdir())
    corpus_file(target).write_bytes(b"\n".join(lines) + b"\n")


def main():
    parser = argparse.ArgumentParser(prog="./dev fuzz", description=__doc__)
    parser.add_argument("target", nargs="?", choices=[*TARGETS, "all"], default="all")
    parser.add_argument("seconds", nargs="?", type=int, default=600, help="for each; default 600")
    parser.add_argument("--save", action="store_true", help="then update the repository's corpus")
    options = parser.parse_args()
    if options.seconds < 1:
        parser.error("seconds must be at least 1")
    for target in TARGETS if options.target == "all" else [options.target]:
        folder = BUILD / "corpus" / target
        unpack(target, folder)
        if subprocess.call([BUILD / f"fuzz-{target}", f"-max_total_time={options.seconds}",
                            f"-max_len={TARGETS[target]}", "-len_control=0", "-timeout=120",
                            "-print_final_stats=1", f"-artifact_prefix={BUILD}/{target}-", folder]):
            return 1
        if options.save:
            save(target, folder)
    return 0


if __name__ == "__main__":
    sys.exit(main())
