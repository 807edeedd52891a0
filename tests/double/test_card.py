"""The daemon on a card that behaves as mlx4 and mlx5 do."""

import pytest

from harness.card import CARD, CardDaemon


@pytest.fixture(params=["mlx4_core", "mlx5_core"])
def daemon(request):
    with CardDaemon(driver=request.param) as running:
        yield running


def test_selftest_passes(daemon):
    daemon.ctl("selftest", "--device", CARD)
    assert daemon.calls("reg_mr")
