"""The daemon with fault hooks, and the check that it is back where it began."""

import contextlib
import ctypes
import mmap
import tempfile

from harness import Daemon, build_path, wait_until
from harness.rpc import Connection, by_kind

ALLOCATION, DEVICE, POLLING, CARD_CALL, CARD_RELEASE = 1, 2, 3, 4, 5


class Control(ctypes.Structure):
    """struct control in control.c."""

    _fields_ = [
        *((name, ctypes.c_int32) for name in ("fault_class", "countdown", "persists", "strikes",
                                              "holding", "held")),
        ("first_struck", ctypes.c_char * 32),
        ("site_to_hold", ctypes.c_char * 32),
    ]

    @contextlib.contextmanager
    def failing(self, fault_class, after, persists=False):
        """Lets `after` calls pass and fails the next one, or all from there on."""
        self.countdown, self.persists, self.strikes = after, persists, 0
        self.fault_class = fault_class
        try:
            yield
        finally:
            self.fault_class = 0

    @contextlib.contextmanager
    def holding_up(self, site):
        self.site_to_hold, self.holding = site.encode(), True
        try:
            yield
        finally:
            self.holding = False


class FaultyDaemon(Daemon):
    """Offers `device` alone: soft0, or the simulated card, whose slow calls run on workers."""

    def __init__(self, log_level="warning", environment=None, device="soft0"):
        self._control_file = tempfile.NamedTemporaryFile()
        self._control_file.truncate(mmap.PAGESIZE)
        self.control = Control.from_buffer(mmap.mmap(self._control_file.fileno(), mmap.PAGESIZE))
        super().__init__(executable=build_path("tests/faults/verbsd-faulty"),
                         soft="only" if device == "soft0" else "off",
                         environment={"VERBSD_FAULTS": self._control_file.name,
                                      "VERBSD_LOG_LEVEL": log_level, **(environment or {})})
        self.device = device
        self._options["env"]["VERBS_DOUBLE"] = str(self.folder)

    def __enter__(self):
        super().__enter__()
        self.observer = Connection(self.socket)
        # The first context of a device that blocks makes libuv open its inotify descriptor.
        self.observer.destroy(handle=self.observer.open_device(name=self.device).handle)
        self._first_footprint, self._first_charges = self.footprint(), self.charges()
        return self

    def __exit__(self, *failure):
        self.observer.close()
        self._control_file.close()
        super().__exit__(*failure)

    def footprint(self):
        assert self.process.poll() is None, "the daemon died"
        return self.descriptors(), self.memfd_mappings()

    def charges(self):
        (account,) = self.observer.listing("accounts")
        charged = {usage.name: usage.used for usage in account.usage if usage.used}
        for device in account.devices:
            charged |= by_kind(device.objects)
            if device.registered_bytes:
                charged[device.device] = device.registered_bytes
        return charged

    def await_footprint(self):
        """Asks the daemon nothing, so it works while faults are on."""
        wait_until(lambda: self.footprint() == self._first_footprint, "descriptors and mappings")

    def await_baseline(self):
        wait_until(lambda: self.charges() == self._first_charges, "the charges to return")
        self.await_footprint()
        status = self.observer.get_status()
        assert (status.clients, status.objects, status.registered_bytes) == (0, 0, 0)
