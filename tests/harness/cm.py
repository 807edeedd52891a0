"""The connection manager on top of harness.rpc, with the constants of <rdma/rdma_cma.h>."""

import enum
import ipaddress
import itertools
from typing import Any

from .rpc import Connection, EventSocket, details
from .verbs import Endpoint, QpState

TCP, UDP = 0x106, 0x111
AS_MANY_AS_POSSIBLE = 255

# The kernel takes a QP number that it has lately seen for a stale connection.
_unused_qp_numbers = itertools.count(0x800000)


class Option:
    TOS, REUSEADDR, AFONLY, ACK_TIMEOUT = range(4)


Event = enum.IntEnum("Event", """ADDR_RESOLVED ADDR_ERROR ROUTE_RESOLVED ROUTE_ERROR CONNECT_REQUEST
    CONNECT_RESPONSE CONNECT_ERROR UNREACHABLE REJECTED ESTABLISHED DISCONNECTED DEVICE_REMOVAL
    MULTICAST_JOIN MULTICAST_ERROR ADDR_CHANGE TIMEWAIT_EXIT""", start=0)


def address(host: str, port: int = 0) -> dict[str, Any]:
    return {"ip": ipaddress.ip_address(host).packed, "port": port}


def pair_of(message: Any) -> tuple[str, int]:
    return str(ipaddress.ip_address(message.ip)), message.port


class Channel:
    def __init__(self, connection: Connection) -> None:
        self.connection = connection
        self.events = EventSocket()
        self.handle = connection.cm_create_channel(fd=self.events).handle

    def create_id(self, space: int = TCP) -> "Id":
        return Id(self, self.connection.cm_create_id(channel=self.handle, port_space=space).handle)

    def listen(self, host: str, port: int = 0, space: int = TCP, backlog: int = 0) -> "Id":
        listener = self.create_id(space).bind(host, port)
        listener.call("listen", backlog=backlog)
        return listener

    def route_to(self, host: str, port: int, space: int = TCP) -> "Id":
        return self.create_id(space).route_to(host, port)

    def poll(self) -> Any:
        """The next CmEvent, or None if none waits."""
        return self.connection.cm_get_event(channel=self.handle)

    def expect(self, kind: int) -> Any:
        """Waits for the next event, TIMEWAIT_EXIT aside, which must be of this kind."""
        event = None
        while not event or event.event == Event.TIMEWAIT_EXIT:
            assert self.events.receive().cm_channel == self.handle
            event = self.poll()
        assert Event(event.event) == kind, event
        return event

    def take_request(self) -> tuple["Id", Any]:
        event = self.expect(Event.CONNECT_REQUEST)
        return Id(self, event.id), event


class Id:
    def __init__(self, channel: Channel, handle: int) -> None:
        self.channel = channel
        self.connection = channel.connection
        self.handle = handle

    def call(self, name: str, **fields: Any) -> Any:
        key = "handle" if name in ("query", "establish", "disconnect") else "id"
        return self.connection.call(f"cm_{name}", **{key: self.handle}, **fields)

    def shake(self, step: str, **param: Any) -> None:
        """`step` is "connect", "accept" or "reject"."""
        self.call(step, param={"qp_num": next(_unused_qp_numbers), **param})

    def expect(self, kind: int) -> Any:
        event = self.channel.expect(kind)
        assert event.id == self.handle
        return event

    def set(self, option: int, value: int) -> "Id":
        self.call("set_option", option=option, value=value)
        return self

    def bind(self, host: str, port: int = 0) -> "Id":
        self.call("bind", address=address(host, port))
        return self

    def resolve(self, host: str, port: int, **fields: Any) -> "Id":
        self.call("resolve_addr", destination=address(host, port), timeout_ms=5000, **fields)
        return self

    def route_to(self, host: str, port: int, **fields: Any) -> "Id":
        self.resolve(host, port, **fields).expect(Event.ADDR_RESOLVED)
        self.call("resolve_route", timeout_ms=5000)
        self.expect(Event.ROUTE_RESOLVED)
        return self

    def start(self, endpoint: Endpoint) -> None:
        """Takes the endpoint's `qp` to RTS."""
        for state in (QpState.INIT, QpState.RTR, QpState.RTS):
            given = self.call("init_qp_attr", qp_state=state)
            self.connection.modify_qp(qp=endpoint.qp.handle, attr_mask=given.attr_mask,
                                      attr=given.attr)

    def destroy(self, **fields: Any) -> Any:
        return self.connection.destroy(handle=self.handle, **fields)

    @property
    def port(self) -> int:
        return self.call("query").source.port

    @property
    def details(self) -> dict[str, Any]:
        objects = self.connection.listing("objects", client=self.connection.id)
        return next(details(item) for item in objects if item.handle == self.handle)


def establish(caller: Id, listener: Id) -> Id:
    """Connects ids that have no QPs, and gives the listener's new one."""
    caller.shake("connect")
    accepted, _ = listener.channel.take_request()
    accepted.shake("accept")
    caller.expect(Event.CONNECT_RESPONSE)
    caller.call("establish")
    accepted.expect(Event.ESTABLISHED)
    return accepted
