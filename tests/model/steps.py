"""Random steps, each taken in the daemon and in the model."""

import errno
import random

from graph import (CONNECT_REQUEST, CONNECT_RESPONSE, DISCONNECTED, ESTABLISHED, REJECTED, Client,
                   Graph, Node, handle_errors)
from harness import wait_until
from harness.rpc import Connection, EventSocket, by_kind, refused
from harness.verbs import (IOVA, PAGE, Access, Endpoint, Opcode, QpState, QpType, SendFlag,
                           WcStatus, memfd)

TCP = 0x106
MW_BIND_ERR, RETRY_EXC_ERR = 6, 12
ADDR_RESOLVED, ROUTE_RESOLVED = 0, 2
PORTS = [5000, 5001]
BUFFER_PAGES = 4

# What can be made: its kind, its request, and the fields that name objects, the owner's first.
RECIPES = [
    ("context", "open_device", {}, {"name": "soft0"}),
    ("buffer", "share_buffer", {}, {}),
    ("pd", "alloc_pd", {"handle": "context"}, {}),
    ("mr", "reg_mr", {"pd": "pd", "extents": "buffer"}, {"iova": IOVA, "access": Access.ALL}),
    ("mw", "alloc_mw", {"pd": "pd"}, {"type": 1}),
    ("mw", "alloc_mw", {"pd": "pd"}, {"type": 2}),
    ("channel", "create_channel", {"handle": "context"}, {}),
    ("cq", "create_cq", {"context": "context"}, {"cqe": 4}),
    ("cq", "create_cq", {"context": "context", "channel": "channel"}, {"cqe": 4}),
    ("xrcd", "open_xrcd", {"context": "context"}, {"create": True}),
    ("ah", "create_ah", {"pd": "pd"}, {"attr": {"dlid": 1, "port_num": 1}}),
    ("srq", "create_srq", {"pd": "pd"}, {"attr": {"max_wr": 1}}),
    ("srq", "create_srq", {"pd": "pd", "xrcd": "xrcd", "cq": "cq"}, {"attr": {"max_wr": 1}}),
    ("qp", "create_qp", {"xrcd": "xrcd"}, {"qp_type": QpType.XRC_RECV}),
    *(("qp", "create_qp", {"pd": "pd", "send_cq": "cq", "recv_cq": "cq", **more},
       {"qp_type": QpType.RC, "cap": {"max_send_wr": 1, "max_inline_data": 8}})
      for more in ({}, {}, {"srq": "srq"})),
    ("cm_channel", "cm_create_channel", {}, {}),
    *[("cm_id", "cm_create_id", {"channel": "cm_channel"}, {"port_space": TCP})] * 3,
]


class NothingToPick(Exception):
    pass


class QpEnd(Endpoint):
    """For a QP that exists."""

    def __init__(self, qp):
        self.connection, self.context = qp.client.connection, qp.context.handle
        self.qp, self.gid_index = qp, 0


class Run:
    def __init__(self, seed, sockets):
        """`sockets` has an (account, path) for each client."""
        self.random = random.Random(seed)
        self.graph = Graph()
        self.paths = dict(sockets)
        self.clients = [Client(account, Connection(path)) for account, path in sockets]
        self.seen = set()

    def step(self):
        weights = {self.create: 70, self.destroy: 14, self.hang_up: 0.3, self.connect_qps: 12,
                   self.write: 25, self.bind: 35, self.invalidate: 10, self.listen: 6,
                   self.call: 16, self.fetch: 25, self.shake_hands: 40, self.migrate: 3}
        while True:
            (action,) = self.random.choices(list(weights), list(weights.values()))
            try:
                return action(self.random.choice(self.clients))
            except NothingToPick:
                pass

    def choose(self, nodes):
        if not nodes:
            raise NothingToPick
        return self.random.choice(nodes)

    def pick(self, client, kind, **wanted):
        """Now and then anything at all: destroyed, another's, or of another kind."""
        if self.random.random() < 0.04:
            return self.choose([node for node in self.graph.nodes + self.graph.dead[-20:]
                                if node.handle])
        return self.choose([node for node in self.graph.select(client=client, kind=kind, **wanted)
                            if node.handle])

    def ask(self, client, errors, request, /, **fields):
        """Gives the reply in a list, or [] after a refusal with one of `errors`."""
        print(client.connection.id, request, fields, errors)
        if not errors:
            self.seen.add(request)
            return [client.connection.call(request, **fields)]
        self.seen.update(errno.errorcode[code] for code in errors)
        with refused(tuple(errors)):
            client.connection.call(request, **fields)
        return []

    def create(self, client):
        kind, request, references, fields = self.random.choice(RECIPES)
        named = {name: self.pick(client, wanted) for name, wanted in references.items()}
        owner, *uses = named.values() or [None]
        fields = fields | {name: node.handle for name, node in named.items()}
        length = self.random.randint(1, BUFFER_PAGES) * PAGE if kind == "mr" else 0
        errors = self.graph.quota_errors(client.account, kind, length).union(
            *(handle_errors(client, node, references[name]) for name, node in named.items()))
        if any(used.context not in (None, owner.context) for used in uses) or (
                "srq" in named and named["srq"].uses):  # an XRC SRQ serves no QP
            errors.add(errno.EINVAL)
        if kind == "mr":
            fields["extents"] = [{"buffer": fields["extents"], "length": length}]
        with open(memfd(BUFFER_PAGES * PAGE)) as memory:
            fd = memory.fileno() if kind == "buffer" else None
            if "channel" in kind:
                fd = EventSocket()
            for made in self.ask(client, errors, request, fd=fd, **fields):
                self.graph.add(Node(client, kind, made.handle, owner, set(uses), length=length,
                                    key=made.rkey, number=made.number,
                                    type=fields.get("type") or fields.get("qp_type", 0),
                                    state={"qp": "RESET", "cm_id": "idle"}.get(kind)))

    def destroy(self, client):
        node = self.pick(client, self.choose(self.graph.nodes).kind)
        no_cascade = self.random.random() < 0.5
        errors = set() if node.client is client else {errno.EINVAL}
        if no_cascade and not errors and any(other.handle for other in self.graph.dependants(node)):
            errors = {errno.EBUSY}
        for reply in self.ask(client, errors, "destroy", handle=node.handle, no_cascade=no_cascade):
            assert by_kind(reply.counts) == (self.graph.destroy(node) if node.alive else {})

    def hang_up(self, client):
        print(client.connection.id, "hangs up")
        client.connection.close()
        while held := self.graph.select(client=client):
            self.graph.destroy(held[0])
        heir = Client(client.account, Connection(self.paths[client.account]))
        self.clients[self.clients.index(client)] = heir
        wait_until(lambda: client.connection.id not in
                   [other.id for other in heir.connection.listing("clients")], "the client to go")

    def connect_qps(self, client):
        """Perhaps to itself, and perhaps taking a QP away from its peer."""
        near = self.choose(self.graph.select(client=client, kind="qp", type=QpType.RC))
        far = self.choose(self.graph.select(kind="qp", type=QpType.RC))
        for qp, peer in {near: far, far: near}.items():
            end = QpEnd(qp)
            end.modify(0, QpState.RESET)
            end.bring_up(peer.number, timeout=1, retry_cnt=0, rnr_retry=0, max_rd_atomic=0)
            qp.state, qp.peer = "RTS", peer
        print("connected", near, far)

    def sender(self, client):
        state = self.random.choice(["RTS"] * 12 + ["ERR", "RESET"])
        return self.choose(self.graph.select(client=client, kind="qp", type=QpType.RC, state=state))

    def post(self, qp, status, flags=0, **request):
        """Whether it succeeded. `status` is what it gets if the QP works."""
        request |= {"wr_id": self.random.getrandbits(64), "send_flags": SendFlag.SIGNALED | flags}
        errors = {errno.EINVAL} if qp.state == "RESET" else set()
        if not self.ask(qp.client, errors, "post_send", qp=qp.handle, requests=[request]):
            return False
        status = WcStatus.WR_FLUSH_ERR if qp.state == "ERR" else status
        done = wait_until(lambda: [
            entry for cq in qp.uses if cq.kind == "cq"
            for entry in qp.client.connection.poll_cq(cq=cq.handle, count=4).completions])
        assert [(entry.wr_id, entry.status) for entry in done] == [(request["wr_id"], status)], (
            f"expected status {status}, got {done}")
        if status != WcStatus.SUCCESS:
            qp.state = "ERR"
        return status == WcStatus.SUCCESS

    def write(self, client):
        qp = self.sender(client)
        peer = qp.peer or qp
        near_by = {"owner": peer.owner} if self.random.random() < 0.8 else {}
        target = self.choose(self.graph.select(kind="mr", **near_by)
                             + self.graph.select(kind="mw", type=1, **near_by))
        region = target if target.kind == "mr" else next(iter(target.uses), None)
        if not (peer.alive and peer.state == "RTS" and peer.peer is qp):
            status = RETRY_EXC_ERR
        elif region and target.owner is peer.owner:
            status = WcStatus.SUCCESS
        else:
            status = WcStatus.REM_ACCESS_ERR
        data, worked = self.random.randbytes(8), qp.state == "RTS"
        if self.post(qp, status, SendFlag.INLINE, opcode=Opcode.RDMA_WRITE, inline_data=data,
                     remote_addr=IOVA, rkey=target.key):
            assert region.client.connection.read_mr(mr=region.handle, length=8) == data
        elif worked and status == WcStatus.REM_ACCESS_ERR:
            peer.state = "ERR"

    def bind(self, client):
        qp = self.sender(client)
        near_by = {"owner": qp.owner} if self.random.random() < 0.9 else {}
        mw, mr = self.pick(client, "mw", **near_by), self.pick(client, "mr", **near_by)
        unbinds = mw.kind == "mw" and mw.type == 1 and self.random.random() < 0.2
        needed = {"mw": mw} if unbinds else {"mw": mw, "mr": mr}
        works = not (mw.type == 2 and mw.uses) and all(
            not handle_errors(client, node, kind) and node.owner is qp.owner
            for kind, node in needed.items())
        key = mw.key & ~0xff | (mw.key + 1) & 0xff
        if self.post(qp, WcStatus.SUCCESS if works else MW_BIND_ERR, opcode=Opcode.BIND_MW,
                     rkey=key, bind_addr=IOVA, bind_length=0 if unbinds else 64,
                     mw_access_flags=Access.REMOTE_WRITE,
                     **{kind: node.handle for kind, node in needed.items()}):
            mw.key, mw.uses = key, set() if unbinds else {mr}

    def invalidate(self, client):
        qp = self.sender(client)
        mw = self.choose([node for node in self.graph.select(kind="mw", owner=qp.owner, type=2)
                          if node.uses])
        if self.post(qp, WcStatus.SUCCESS, opcode=Opcode.LOCAL_INV, invalidate_rkey=mw.key):
            mw.uses = set()

    def pick_idle_id(self, client):
        node = self.pick(client, "cm_id", state="idle")
        address = {"ip": bytes([127, 0, 0, 1]), "port": self.random.choice(PORTS)}
        errors = handle_errors(client, node, "cm_id") or (
            set() if node.state == "idle" else {errno.EINVAL})
        return node, address, errors, self.graph.listener(client.account, address["port"])

    def listen(self, client):
        node, address, errors, rival = self.pick_idle_id(client)
        if self.ask(client, errors or rival and {errno.EADDRINUSE}, "cm_bind", id=node.handle,
                    address=address):
            client.connection.cm_listen(id=node.handle, backlog=2)
            node.state, node.number = "listening", address["port"]

    def call(self, client):
        node, address, errors, listener = self.pick_idle_id(client)
        if not self.ask(client, errors, "cm_resolve_addr", id=node.handle, destination=address):
            return
        client.connection.cm_resolve_route(id=node.handle)
        client.connection.cm_connect(id=node.handle)
        node.events += [ADDR_RESOLVED, ROUTE_RESOLVED]
        if (not listener or len(self.graph.dependants(listener)) == 2
                or self.graph.quota_errors(client.account, "cm_id")):
            node.hear(REJECTED)
            return
        node.state = "connecting"
        node.peer = self.graph.add(Node(listener.client, "cm_id", 0, listener, peer=node))
        node.peer.hear(CONNECT_REQUEST)

    def fetch(self, client):
        """Events of different ids may come in any order."""
        channel = self.choose(self.graph.select(client=client, kind="cm_channel"))
        waiting = [node for node in self.graph.select(kind="cm_id")
                   if node.events and node.channel is channel]
        while waiting:
            (event,) = self.ask(client, (), "cm_get_event", channel=channel.handle)
            node = next(node for node in waiting if node.handle == event.id
                        or not node.handle and node.owner.handle == event.listen_id)
            assert event.event == node.events.pop(0)
            node.handle, node.owner = event.id, channel
            if not node.events:
                waiting.remove(node)
        assert client.connection.cm_get_event(channel=channel.handle) is None

    def shake_hands(self, client):
        request, field, allowed = self.random.choice([
            *[("cm_accept", "id", ["requested"])] * 3,
            *[("cm_establish", "handle", ["answered"])] * 3,
            ("cm_reject", "id", ["requested", "answered"]),
            ("cm_disconnect", "handle", ["connected", "accepted", "answered"]),
        ])
        node = self.pick(client, "cm_id", state=self.random.choice(allowed))
        harmless = {"cm_establish": ["disconnected"],
                    "cm_disconnect": ["connecting", "requested", "disconnected", "failed"]}
        errors = handle_errors(client, node, "cm_id") or (
            set() if node.state in allowed + harmless.get(request, []) else {errno.EINVAL})
        if not self.ask(client, errors, request, **{field: node.handle}) or (
                node.state not in allowed):
            return
        if request == "cm_accept":
            node.state = "accepted"
            node.peer.hear(CONNECT_RESPONSE)
        elif request == "cm_establish":
            node.state = "connected"
            node.peer.hear(ESTABLISHED)
        elif request == "cm_reject":
            node.state = "failed"
            node.part().hear(REJECTED)
        else:
            node.hear(DISCONNECTED)
            node.part().hear(DISCONNECTED)

    def migrate(self, client):
        node, channel = self.pick(client, "cm_id"), self.pick(client, "cm_channel")
        errors = handle_errors(client, node, "cm_id") | handle_errors(client, channel, "cm_channel")
        if self.ask(client, errors, "cm_migrate", id=node.handle, channel=channel.handle):
            node.owner = channel
