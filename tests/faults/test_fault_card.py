"""Fails each call of libibverbs and librdmacm, and each allocation of their backends, in turn."""

import contextlib
import errno
import itertools
import re

import pytest

from faulty import ALLOCATION, CARD_CALL, CARD_RELEASE, FaultyDaemon
from harness.build import ROOT
from harness.card import CARD
from retrying import RetryingConnection
from scenario import SCENARIOS, Disrupted


class Retrying(RetryingConnection):
    """A refusal must give the fault's errno, and the same request must then work."""

    def check_refusal(self, refusal):
        wanted = errno.ENOMEM if self.control.fault_class == ALLOCATION else errno.ETIMEDOUT
        if "finds no device" in refusal.reason:
            wanted = errno.ENODEV
        assert refusal.errno == wanted and " " in refusal.reason


def sweep(daemon, fault_class, persists):
    control, struck = daemon.control, set()
    for scenario in SCENARIOS[CARD]:
        for after in itertools.count():
            print(f"{scenario.__name__}: call {after}")
            with control.failing(fault_class, after, persists):
                try:
                    with contextlib.ExitStack() as stack:
                        scenario(lambda: stack.enter_context(Retrying(daemon)), CARD)
                except (Disrupted, EOFError, ConnectionResetError):
                    assert control.strikes
                daemon.await_footprint()
            daemon.await_baseline()
            if not control.strikes:
                break
            struck.add(control.first_struck.decode())
    return struck


def calls_of_the_doubles():
    files = [*(ROOT / "tests/double").glob("*.c"), ROOT / "tests/faults/rdmacm_double.c"]
    return set(re.findall(r'\b(?:card_(?:call|call_with|create|destroy)|new_qp|step)\("(\w+)"',
                          "".join(path.read_text() for path in files)))


def releases(calls):
    return {call for call in calls if call.startswith(("de", "close_"))}


@pytest.mark.parametrize("persists", [False, True], ids=["once", "from_then_on"])
def test_each_call_fails(persists):
    with FaultyDaemon(device=CARD) as daemon:
        struck = sweep(daemon, CARD_CALL, persists)
    offered = calls_of_the_doubles()
    assert struck == offered - releases(offered)


def test_each_release_fails():
    # What a provider fails to destroy when its context is closed stays in its own memory.
    with FaultyDaemon(device=CARD, environment={"LSAN_OPTIONS": "detect_leaks=0"}) as daemon:
        assert sweep(daemon, CARD_RELEASE, False) == releases(calls_of_the_doubles())


def test_each_allocation_fails():
    with FaultyDaemon(device=CARD) as daemon:
        assert sweep(daemon, ALLOCATION, False) >= {"malloc", "calloc", "tsearch"}
