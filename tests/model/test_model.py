"""Seeded random runs against the reference model. `--model-seeds N` makes more of them."""

from graph import QUOTAS, REGISTERED_BYTES
from harness import Daemon, wait_until
from harness.clients import tenant_section, tenant_socket
from harness.rpc import details, kind_name
from steps import Run

STEPS = 500
LIMITS = "".join(f"{kind}s = {limit}\n" for kind, limit in QUOTAS.items())
CONFIG = f"[quota]\n{LIMITS}registered_bytes = {REGISTERED_BYTES}\n" + tenant_section("other")


def pytest_generate_tests(metafunc):
    if "seed" in metafunc.fixturenames:
        metafunc.parametrize("seed", range(metafunc.config.getoption("--model-seeds")))


def used(connection):
    return {name: usage.used for name, usage in connection.usage().items()}


def check(run):
    for client in run.clients:
        items = client.connection.listing("objects", client=client.connection.id)
        assert {item.handle: (kind_name(item.kind), item.owner, set(item.uses),
                              details(item).get("state"))
                for item in items} == run.graph.tree(client)
    for client in run.clients[1:]:
        expected, charged = run.graph.usage(client.account), used(client.connection)
        assert {name: charged[name] for name in expected} == expected


def test_daemon_agrees_with_the_model(seed):
    with Daemon(CONFIG, soft="only") as daemon:
        user, tenant = ("user", daemon.socket), ("tenant", tenant_socket(daemon, "other"))
        run = Run(seed, [user, user, tenant])
        empty = [used(client.connection) for client in run.clients]
        for _ in range(STEPS):
            run.step()
            check(run)
        for client in list(run.clients):
            run.hang_up(client)
        wait_until(lambda: [used(client.connection) for client in run.clients] == empty,
                   "every charge to return")
    assert run.seen >= {"EDQUOT", "EINVAL", "EBUSY", "destroy", "create_qp", "cm_bind"}
