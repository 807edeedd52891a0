"""libibverbs never learns that a device was renamed, and the daemon must."""

import pytest

from harness import run


@pytest.mark.vm
def test_a_renamed_device_is_served_under_its_new_name(daemon):
    assert "rxe0" in daemon.ctl("devices").stdout
    run(["rdma", "dev", "set", "rxe0", "name", "fabric0"])
    try:
        assert "rxe0" not in daemon.ctl("devices").stdout
        daemon.ctl("selftest", "--device", "fabric0")
    finally:
        run(["rdma", "dev", "set", "fabric0", "name", "rxe0"])
