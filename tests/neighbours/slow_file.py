"""
Maps a file of a FUSE file system of its own, prints the address, and leaves every read of the file
unanswered until a line comes on its standard input. It prints a line when the first read comes.

Usage: unshare --user --map-root-user --mount python3 slow_file.py FOLDER
"""

import ctypes
import mmap
import os
import signal
import struct
import sys

LOOKUP, GETATTR, OPEN, READ, INIT = 1, 3, 14, 15, 26
ENOSYS, PR_SET_PDEATHSIG = 38, 1
SIZE = 1 << 20
ATTRIBUTES = struct.pack("<6Q10I", 2, SIZE, 0, 0, 0, 0, 0, 0, 0, 0o100600, 1, 0, 0, 0, 0, 0)
FOR_EVER = 1 << 30
ANSWERS = {
    INIT: struct.pack("<4I2HI", 7, 22, 0, 0, 0, 0, 4096),
    LOOKUP: struct.pack("<4Q2I", 2, 0, FOR_EVER, FOR_EVER, 0, 0) + ATTRIBUTES,
    GETATTR: struct.pack("<Q2I", FOR_EVER, 0, 0) + ATTRIBUTES,
    OPEN: bytes(16),
}


def serve(device):
    released = False
    while True:
        request = os.read(device, 1 << 17)
        opcode, unique = struct.unpack_from("<IQ", request, 4)
        body = ANSWERS.get(opcode)
        if opcode == READ:
            if not released:
                print("fault", flush=True)
                released = sys.stdin.readline()
            body = b"f" * struct.unpack_from("<I", request, 56)[0]
        os.write(device, struct.pack("<IiQ", 16 + len(body or b""), 0 if body else -ENOSYS, unique)
                 + (body or b""))


def main(folder):
    device = os.open("/dev/fuse", os.O_RDWR)
    options = f"fd={device},rootmode=40000,user_id=0,group_id=0"
    libc = ctypes.CDLL(None)
    assert libc.mount(b"slow", folder.encode(), b"fuse", 0, options.encode()) == 0
    # A process that served its own file would wait for itself when it exits.
    if os.fork() == 0:
        libc.prctl(PR_SET_PDEATHSIG, signal.SIGKILL)
        serve(device)
    os.close(device)
    file = os.open(f"{folder}/file", os.O_RDONLY)
    memory = mmap.mmap(file, SIZE, access=mmap.ACCESS_COPY)
    print(ctypes.addressof(ctypes.c_char.from_buffer(memory)), flush=True)
    signal.pause()


if __name__ == "__main__":
    main(sys.argv[1])
