"""
Just enough of a daemon for scripted.c. Opening "unplug" removes the device, and opening "confuse"
gets a reply with the wrong id. Destroying a live context destroys the newest CQ and then fails.
"""

import contextlib
import errno
import os
import socket
import struct
import tempfile
import threading

from harness.rpc import frame, pb

IBV_EVENT_DEVICE_FATAL = 8
RING_FLAGS_OFFSET = 4
RING_DEAD = 1


@contextlib.contextmanager
def serving(serve):
    """Gives the environment for a client; `serve` gets that client's socket, in a thread."""
    with tempfile.TemporaryDirectory() as folder, socket.socket(socket.AF_UNIX) as listener:
        listener.bind(f"{folder}/socket")
        listener.listen()

        def accept():
            with contextlib.suppress(OSError):
                while True:
                    with listener.accept()[0] as client:
                        serve(client)

        thread = threading.Thread(target=accept)
        thread.start()
        try:
            yield {**os.environ, "VERBSD_SOCKET": f"{folder}/socket"}
        finally:
            listener.shutdown(socket.SHUT_RDWR)
            thread.join()


class ScriptedDaemon:
    def __init__(self):
        self.hello = None
        self.slots = []  # None where free
        self.generation = 0
        self.descriptors = {}
        self.rings = {}

    def serve(self, client):
        while True:
            header, descriptors, _, _ = socket.recv_fds(client, 4, 1)
            if not header:
                break
            body = client.recv(struct.unpack("<I", header)[0], socket.MSG_WAITALL)
            request = pb.Request.FromString(body)
            reply = pb.Reply(id=request.id)
            self.answer(request, reply)
            if descriptors:
                self.descriptors[reply.created.handle or object()] = descriptors[0]
            client.sendall(frame(reply))
        for descriptor in self.descriptors.values():
            os.close(descriptor)

    def answer(self, request, reply):
        name = request.WhichOneof("body")
        if name == "hello":
            self.hello = request.hello
            reply.welcome.CopyFrom(pb.Welcome(version=1, features=pb.FEATURE_RINGS, client=1))
        elif name == "open_device" and request.open_device.name == "unplug":
            self.unplug()
            reply.error, reply.reason = errno.ENODEV, "it is gone"
        elif name == "open_device" and request.open_device.name == "confuse":
            reply.id += 1
        elif name == "open_device":
            reply.created.handle = self.create(pb.KIND_CONTEXT)
        elif name == "query_device":
            reply.device_attr.max_cqe = 65536
        elif name == "share_buffer":
            reply.created.handle = self.create(pb.KIND_BUFFER)
        elif name == "create_cq":
            reply.created.handle = self.create(pb.KIND_CQ)
            self.rings[reply.created.handle] = request.create_cq.ring
        elif name == "destroy" and request.destroy.handle in self.slots:
            self.destroy(list(self.rings)[-1])
            reply.destroyed.counts.add(kind=pb.KIND_CQ, count=1)
            reply.error, reply.reason = errno.EBUSY, "the device refused"

    def create(self, kind):
        if None not in self.slots:
            self.slots.append(None)
        slot = self.slots.index(None)
        self.slots[slot] = kind << 59 | self.generation << 22 | slot
        self.generation += 1
        return self.slots[slot]

    def destroy(self, handle):
        self.slots[self.slots.index(handle)] = None
        if handle in self.rings:
            ring = self.rings.pop(handle)
            os.pwrite(self.descriptors[ring.buffer], struct.pack("I", RING_DEAD),
                      ring.offset + RING_FLAGS_OFFSET)
        else:
            fatal = pb.AsyncEvent(event_type=IBV_EVENT_DEVICE_FATAL, handle=handle)
            os.write(self.descriptors[handle], pb.Event(async_event=fatal).SerializeToString())
            os.close(self.descriptors.pop(handle))

    def unplug(self):
        for handle in list(self.slots):
            if handle and handle >> 59 != pb.KIND_BUFFER:
                self.destroy(handle)
