"""Commands under `verbsctl run --private --roce`, and what crossed their devices."""

import contextlib
import json
import tempfile
from pathlib import Path

from harness.network import ROCE
from harness.process import DEADLINE

COUNTED = '"$@" && "$VERBSCTL" status --json >"$TMPDIR/status.json"'


class RoceRun:
    def __init__(self, process, folder):
        self.process, self.folder = process, folder

    def finish(self):
        """Waits for it to succeed, and gives its output and its link's counters."""
        assert self.process.wait(DEADLINE) == 0
        output = self.process.output()
        assert "never opened" not in output
        links = json.loads((self.folder / "status.json").read_text())["links"]
        assert list(links) == [ROCE]
        assert links[ROCE]["bad_crcs"] == 0
        return output, links[ROCE]


@contextlib.contextmanager
def roce_run(user, host, address, command, env=None):
    """`user` is an OrdinaryUser. The command has $VERBSCTL, and a $TMPDIR of its own."""
    folder = Path(tempfile.mkdtemp(dir=user.folder))
    folder.chmod(0o777)
    words = [user.verbsctl, "run", "--private", "--explain", "--roce", address, "--",
             "sh", "-c", COUNTED, "sh", *command]
    own = {"VERBSCTL": str(user.verbsctl), "TMPDIR": str(folder)}
    with user.start(host, words, own | (env or {})) as process:
        yield RoceRun(process, folder)
