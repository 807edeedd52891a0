"""active_speed_ex reaches a program whose headers have it, whichever ones verbsd was built with."""

import socket
import socketserver
import struct
import threading

from compat_tools import verbsctl_run
from harness import run
from harness.rpc import frame, pb

SPEED_XDR = 256
PROGRAM = """
#include <infiniband/verbs.h>
#include <stdio.h>
int main(void)
{
    struct ibv_context *context = ibv_open_device(ibv_get_device_list(NULL)[0]);

    for (size_t size = 52; size <= 60; size += 4) {
        uint32_t words[15] = {[13] = 1, [14] = 1};

        if (verbs_get_ctx(context)->query_port(context, 1, (void *)words, size))
            return 1;
        printf("%u %u\\n", words[13], words[14]);
    }
}
"""


class FastPort(socketserver.BaseRequestHandler):
    """Passes everything between a client and the daemon, and gives each port the speed."""

    def handle(self):
        with socket.socket(socket.AF_UNIX) as daemon:
            daemon.connect(self.server.daemon_path)
            threading.Thread(target=self.pass_replies, args=[daemon.dup()], daemon=True).start()
            while (received := socket.recv_fds(self.request, 4096, 1))[0]:
                socket.send_fds(daemon, [received[0]], received[1])
                for descriptor in received[1]:
                    socket.close(descriptor)
            daemon.shutdown(socket.SHUT_RDWR)

    def pass_replies(self, daemon):
        with daemon, daemon.makefile("rb") as replies:
            while header := replies.read(4):
                reply = pb.Reply.FromString(replies.read(*struct.unpack("<I", header)))
                if reply.HasField("port_attr"):
                    reply.port_attr.active_speed_ex = SPEED_XDR
                self.request.sendall(frame(reply))


def test_each_size_of_struct_gets_what_fits(daemon, tmp_path):
    (tmp_path / "speed.c").write_text(PROGRAM)
    run(["cc", tmp_path / "speed.c", "-libverbs", "-o", tmp_path / "speed"])
    path = str(daemon.folder / "relay")
    with socketserver.ThreadingUnixStreamServer(path, FastPort) as relay:
        relay.daemon_path = str(daemon.socket)
        threading.Thread(target=relay.serve_forever, args=[0.01]).start()
        try:
            output = run([*verbsctl_run(), tmp_path / "speed"],
                         env={**daemon.env, "VERBSD_SOCKET": path}).stdout
        finally:
            relay.shutdown()
    assert output.splitlines() == ["1 1", f"{SPEED_XDR} 1", f"{SPEED_XDR} 0"]
