"""A client made from proto/verbsd.proto alone, which proves the protocol apart from libverbsd."""

import contextlib
import errno
import functools
import importlib.util
import os
import socket
import struct
import tempfile
from typing import Any, Iterator, NamedTuple, Sequence

from .build import ROOT
from .process import DEADLINE, run

MAX_FRAME = 131072


def _compile_protocol() -> Any:
    with tempfile.TemporaryDirectory() as folder:
        run(["protoc", f"--proto_path={ROOT / 'proto'}", f"--python_out={folder}", "verbsd.proto"])
        spec = importlib.util.spec_from_file_location("verbsd_pb2", f"{folder}/verbsd_pb2.py")
        assert spec and spec.loader
        module = importlib.util.module_from_spec(spec)
        spec.loader.exec_module(module)
    return module


pb = _compile_protocol()


class User(NamedTuple):
    uid: int
    gid: int
    groups: Sequence[int] = ()


class Refused(Exception):
    def __init__(self, reply: Any) -> None:
        super().__init__(f"{errno.errorcode.get(reply.error, reply.error)}: {reply.reason}")
        self.reply = reply
        self.errno = reply.error
        self.reason = reply.reason


@contextlib.contextmanager
def refused(code: int | tuple[int, ...], *words: Any) -> Iterator[None]:
    """Expects a refusal with this errno, or one of these, and a sentence with all of `words`."""
    try:
        yield
    except Refused as refusal:
        assert refusal.errno in (code if isinstance(code, tuple) else (code,))
        assert " " in refusal.reason, "the reason is no sentence"
        for word in words:
            assert str(word).lower() in refusal.reason.lower()
    else:
        raise AssertionError("the daemon accepted the request")


@contextlib.contextmanager
def acting_as(user: User | None) -> Iterator[None]:
    """Needs root. A socket keeps the credentials that its process had when it connected."""
    if user is None:
        yield
        return
    before = User(os.geteuid(), os.getegid(), os.getgroups())
    os.setgroups(user.groups)
    os.setegid(user.gid)
    os.seteuid(user.uid)
    try:
        yield
    finally:
        os.seteuid(before.uid)
        os.setegid(before.gid)
        os.setgroups(before.groups)


def frame(message: Any) -> bytes:
    body = message.SerializeToString()
    return struct.pack("<I", len(body)) + body


def kind_name(kind: int) -> str:
    return pb.Kind.Name(kind).removeprefix("KIND_").lower()


def by_kind(counts: Any) -> dict[str, int]:
    """KindCounts as {"pd": 1, "mr": 2}."""
    return {kind_name(entry.kind): entry.count for entry in counts if entry.count}


def details(item: Any) -> dict[str, Any]:
    return {detail.name: getattr(detail, detail.WhichOneof("value")) for detail in item.details}


class EventSocket:
    """Pass it as a request's `fd`, then read Events from it."""

    def __init__(self) -> None:
        self.socket, self.far_end = socket.socketpair(socket.AF_UNIX, socket.SOCK_SEQPACKET)
        self.socket.settimeout(DEADLINE)

    def __del__(self) -> None:
        self.socket.close()
        self.far_end.close()

    def receive(self) -> Any:
        """The next Event, or None at the end."""
        packet = self.socket.recv(MAX_FRAME)
        return pb.Event.FromString(packet) if packet else None

    def activities_until(self, last_type: int) -> list[Any]:
        seen = [self.receive().activity]
        while seen[-1].type != last_type:
            seen.append(self.receive().activity)
        return seen


class Connection:
    """
    Each request is a method: `alloc_pd(handle=context)` gives the reply's body or raises Refused.
    `fd=` attaches a descriptor or an EventSocket. send() and receive() pipeline.
    """

    def __init__(self, path: Any, *, user: User | None = None, greet: bool = True,
                 **hello: Any) -> None:
        self._last_id = 0
        self._input = bytearray()
        self.socket = socket.socket(socket.AF_UNIX)
        try:
            with acting_as(user):
                self.socket.connect(str(path))
            self.socket.settimeout(DEADLINE)
            if greet:
                self.welcome = self.call("hello", **{"version": 1, **hello})
                self.id = self.welcome.client
        except BaseException:
            self.close()
            raise

    def __enter__(self) -> "Connection":
        return self

    def __exit__(self, *failure: Any) -> None:
        self.close()

    def __getattr__(self, name: str) -> Any:
        if name not in pb.Request.DESCRIPTOR.fields_by_name:
            raise AttributeError(name)
        return functools.partial(self.call, name)

    def close(self) -> None:
        self.socket.close()

    def request(self, name: str, /, **fields: Any) -> Any:
        self._last_id += 1
        request = pb.Request(id=self._last_id, **{name: fields})
        getattr(request, name).SetInParent()
        return request

    def send(self, name: str, /, fd: int | EventSocket | None = None, **fields: Any) -> int:
        """Returns the request's id."""
        request = self.request(name, **fields)
        request.has_descriptor = fd is not None
        data = frame(request)
        # If the daemon has hung up, receive() finds its reason.
        with contextlib.suppress(BrokenPipeError):
            if isinstance(fd, EventSocket):
                with fd.far_end:
                    data = data[socket.send_fds(self.socket, [data], [fd.far_end.fileno()]):]
            elif fd is not None:
                data = data[socket.send_fds(self.socket, [data], [fd]):]
            self.socket.sendall(data)
        return request.id

    def receive(self) -> Any:
        """The next Reply. Raises EOFError if the daemon closed the connection."""
        (size,) = struct.unpack("<I", self._read(4))
        assert size <= MAX_FRAME
        return pb.Reply.FromString(self._read(size))

    def call(self, name: str, /, **fields: Any) -> Any:
        request_id = self.send(name, **fields)
        reply = self.receive()
        assert reply.id == request_id or (reply.id == 0 and reply.error)
        if reply.error:
            raise Refused(reply)
        body = reply.WhichOneof("body")
        return getattr(reply, body) if body else None

    def replies_until_closed(self) -> list[Any]:
        replies = []
        with contextlib.suppress(EOFError):
            while True:
                replies.append(self.receive())
        return replies

    def listing(self, what: str, **fields: Any) -> list[Any]:
        """All pages of "devices", "accounts", "clients" or "objects"."""
        items, cursor = [], 0
        while True:
            page = self.call(f"list_{what}", cursor=cursor, **fields)
            items += getattr(page, what)
            if not (cursor := page.next):
                return items

    def usage(self) -> dict[str, Any]:
        """Usage by resource name, of the one account in sight, or else of the one user."""
        accounts = self.listing("accounts")
        (account,) = (entry for entry in accounts if len(accounts) == 1 or not entry.tenant)
        return {entry.name: entry for entry in account.usage}

    def _read(self, size: int) -> bytes:
        while len(self._input) < size:
            try:
                chunk = self.socket.recv(65536)
            except ConnectionResetError:
                chunk = b""
            if not chunk:
                raise EOFError("the daemon closed the connection")
            self._input += chunk
        data = bytes(self._input[:size])
        del self._input[:size]
        return data
