"""A region's address in the daemon agrees with its iova in any page that the driver may choose."""

import pytest

from harness.card import CARD, CardDaemon
from harness.rpc import Connection
from harness.verbs import IOVA, PAGE, Endpoint, share_sparse

MIB, GIB = 2**20, 2**30


def largest_page(driver, iova, length):
    if driver == "mlx4_core":
        return 2 * GIB
    return min(2 * GIB, max(PAGE, 1 << (iova % PAGE + length - 1).bit_length()))


@pytest.mark.parametrize("driver", ["mlx4_core", "mlx5_core"])
def test_address_and_iova_agree(driver):
    with CardDaemon(driver=driver) as card, Connection(card.socket) as connection:
        own = Endpoint(connection, CARD)
        small, large = share_sparse(connection, 4 * MIB), share_sparse(connection, 4 * GIB)
        regions = [[(small, 0, 8)], [(small, PAGE - 1, 2)], [(small, 3 * PAGE, 2 * MIB)],
                   [(large, 63 * MIB, 2 * MIB)], [(large, PAGE, 3 * GIB)],
                   [(small, PAGE, MIB), (large, 0, MIB)]]
        for base in (0, IOVA + PAGE, IOVA + GIB + 37 * PAGE):
            for region in regions:
                extents = [dict(zip(("buffer", "offset", "length"), part)) for part in region]
                mr = own.register(*extents, iova=base + region[0][1] % PAGE)
                address, length, iova, _ = card.calls("reg_mr")[-1].details
                assert (address - iova) % largest_page(driver, iova, length) == 0
                connection.write_mr(mr=mr.handle, data=b"ok")
                assert connection.read_mr(mr=mr.handle, length=2) == b"ok"
                connection.destroy(handle=mr.handle)


@pytest.mark.parametrize("driver, device, charge", [
    ("mlx4_core", CARD, 3), ("mlx5_core", CARD, 1), ("mlx4_core", "soft0", 0)])
def test_regions_of_one_client_mapping_share_one_in_the_daemon(driver, device, charge):
    with CardDaemon(driver=driver) as card, Connection(card.socket) as connection:
        own = Endpoint(connection, device)
        buffer = share_sparse(connection, 32 * MIB)
        before = connection.usage()["mappings"].used
        for pages in (4096, 2, 300, 1, 17):
            offset = pages * PAGE
            own.register({"buffer": buffer, "offset": offset, "length": pages * PAGE},
                         iova=IOVA + PAGE + offset)
        assert connection.usage()["mappings"].used - before == charge
