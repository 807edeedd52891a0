"""Runs the fuzzers, starting from the corpus in the repository."""

import argparse
import base64
import hashlib
import json
import os
import subprocess
import sys
import tempfile
from collections import Counter
from pathlib import Path

HERE = Path(__file__).resolve().parent
ROOT = HERE.parents[1]
BUILD = ROOT / "build/fuzz/tests/fuzz"
COUNTING_BUILD = ROOT / "build/coverage/tests/fuzz"
# The longest input of each, in bytes.
TARGETS = {"config": 1024, "requests": 384, "rings": 384, "card-requests": 384, "card-rings": 384,
           "roce": 256}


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


def print_coverage(targets):
    """Replays what the fuzzers have kept, in a build that counts lines."""
    programs = [COUNTING_BUILD / f"fuzz-{target}" for target in targets]
    with tempfile.TemporaryDirectory() as folder:
        for target, program in zip(targets, programs):
            subprocess.run([program, *(BUILD / "corpus" / target).iterdir()], check=True,
                           env={**os.environ, "LLVM_PROFILE_FILE": f"{folder}/{target}.raw"},
                           stderr=subprocess.DEVNULL)
        subprocess.run(["llvm-profdata", "merge", "-o", f"{folder}/all",
                        *Path(folder).glob("*.raw")], check=True)
        export = json.loads(subprocess.check_output(
            ["llvm-cov", "export", "-summary-only", f"-instr-profile={folder}/all", programs[0],
             *(f"-object={program}" for program in programs[1:])]))
    covered, lines = Counter(), Counter()
    for file in export["data"][0]["files"]:
        path = Path(os.path.relpath(os.path.normpath(file["filename"]), ROOT))
        if path.parts[0] == "daemon":
            for name in str(path.parent), "total":
                covered[name] += file["summary"]["lines"]["covered"]
                lines[name] += file["summary"]["lines"]["count"]
    print(f"Lines reached by {', '.join(targets)}:")
    for name in sorted(+lines):
        print(f"{name:24} {covered[name]:6} of {lines[name]:6} {covered[name] / lines[name]:5.0%}")


def main():
    parser = argparse.ArgumentParser(prog="./dev fuzz", description=__doc__)
    parser.add_argument("target", nargs="?", choices=[*TARGETS, "all"], default="all")
    parser.add_argument("seconds", nargs="?", type=int, default=600, help="for each; default 600")
    parser.add_argument("--save", action="store_true", help="then update the repository's corpus")
    options = parser.parse_args()
    if options.seconds < 1:
        parser.error("seconds must be at least 1")
    targets = list(TARGETS) if options.target == "all" else [options.target]
    for target in targets:
        folder = BUILD / "corpus" / target
        unpack(target, folder)
        # The entropic schedule's bookkeeping took a quarter of the time.
        if subprocess.call([BUILD / f"fuzz-{target}", f"-max_total_time={options.seconds}",
                            f"-max_len={TARGETS[target]}", "-len_control=0", "-timeout=120",
                            "-entropic=0",
                            "-print_final_stats=1", f"-artifact_prefix={BUILD}/{target}-", folder]):
            return 1
        if options.save:
            save(target, folder)
    print_coverage(targets)
    return 0


if __name__ == "__main__":
    sys.exit(main())
