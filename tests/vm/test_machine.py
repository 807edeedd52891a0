"""The virtual machine is what the other suites take it for."""

import pytest

from harness import run


@pytest.mark.vm
def test_rxe_is_active():
    assert "rxe0/1 state ACTIVE" in run(["rdma", "link"]).stdout
