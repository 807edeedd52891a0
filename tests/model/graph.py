"""The reference model: who owns and uses what, what that is charged, and what a request gets."""

import errno
from collections import Counter
from dataclasses import dataclass, field

# Small, so that runs meet them. Each user or tenant has these.
QUOTAS = {"context": 3, "buffer": 4, "pd": 4, "mr": 6, "mw": 4, "channel": 2, "cq": 5, "xrcd": 2,
          "ah": 2, "srq": 3, "qp": 7, "cm_channel": 3, "cm_id": 12}
REGISTERED_BYTES = 40960

CONNECT_REQUEST, CONNECT_RESPONSE, REJECTED, ESTABLISHED, DISCONNECTED = 4, 5, 8, 9, 10
STATE_AFTER = {CONNECT_REQUEST: "requested", CONNECT_RESPONSE: "answered", REJECTED: "failed",
               ESTABLISHED: "connected", DISCONNECTED: "disconnected"}


@dataclass(eq=False)
class Client:
    account: str
    connection: object


@dataclass(eq=False, repr=False)
class Node:
    client: Client
    kind: str
    handle: int  # 0 for a connection request that is not fetched yet
    owner: "Node | None" = None
    uses: set = field(default_factory=set)
    alive: bool = True
    length: int = 0  # MR
    key: int = 0  # MR, MW
    type: int = 0  # MW, QP, SRQ
    number: int = 0  # a QP's, or a listener's port
    state: str | None = None  # QP, id
    peer: "Node | None" = None  # QP, id
    events: list = field(default_factory=list)  # id

    def __repr__(self):
        return f"{self.kind}:{self.handle:#x}"

    @property
    def context(self):
        return self if self.kind == "context" else self.owner and self.owner.context

    @property
    def channel(self):
        return self if self.kind == "cm_channel" else self.owner.channel

    def hear(self, event):
        self.events.append(event)
        self.state = STATE_AFTER[event]

    def part(self):
        """Gives the former peer."""
        peer, self.peer = self.peer, None
        if peer:
            peer.peer = None
        return peer


class Graph:
    def __init__(self):
        self.nodes, self.dead = [], []

    def add(self, node):
        self.nodes.append(node)
        return node

    def select(self, **wanted):
        return [node for node in self.nodes
                if all(getattr(node, name) == value for name, value in wanted.items())]

    def dependants(self, node):
        return [other for other in self.nodes if other.owner is node or node in other.uses]

    def destroy(self, node):
        """Gives the counts by kind."""
        counts = Counter([node.kind])
        while dependants := self.dependants(node):
            counts += self.destroy(dependants[0])
        self.nodes.remove(node)
        node.alive = False
        if node.handle:
            self.dead.append(node)
        if node.kind == "cm_id" and (peer := node.part()):
            peer.hear(DISCONNECTED if node.state in ("accepted", "connected") else REJECTED)
        return counts

    def tree(self, client):
        return {node.handle: (node.kind, node.owner.handle if node.owner else 0,
                              {used.handle for used in node.uses}, node.state)
                for node in self.select(client=client) if node.handle}

    def usage(self, account):
        held = [node for node in self.nodes if node.client.account == account]
        counts = Counter(node.kind for node in held)
        return {f"{kind}s": counts[kind] for kind in QUOTAS} | {
            "registered_bytes": sum(node.length for node in held)}

    def quota_errors(self, account, kind, length=0):
        used = self.usage(account)
        if used[f"{kind}s"] == QUOTAS[kind] or used["registered_bytes"] + length > REGISTERED_BYTES:
            return {errno.EDQUOT}
        return set()

    def listener(self, account, port):
        """Each tenant has its own ports."""
        return next((node for node in self.select(state="listening", number=port)
                     if node.client.account == account), None)


def handle_errors(client, node, kind):
    if node.client is client and not node.alive:
        return {errno.ESTALE}
    return set() if node.client is client and node.kind == kind else {errno.EINVAL}
