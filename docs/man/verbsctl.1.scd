verbsctl(1)

# NAME

verbsctl - watch, test and use the RDMA verbs daemon

# SYNOPSIS

*verbsctl* [*--socket* _path_] _command_ [_option_...]

# DESCRIPTION

On the daemon's main socket, root sees every client and any other user sees
their own. On a tenant's socket everyone sees that tenant, and nobody may kick.

# COMMANDS

*devices* [*--json*]
	List the devices that you may open.

*tree* [*--json*] [*--pid* _pid_] [*--user* _user_] [*--device* _name_]
	Show clients and their objects, with keys, QP states and peers.

*status* [*--json*]
	Show totals, use against each quota, and the packet counters of RoCE
	devices.

*selftest* [*--device* _name_]
	Have two processes exchange and verify data, kill one that holds an object
	of every kind, and check that its objects are gone. Without *--device*, do
	so on every usable device.

*kick* _client_... ++
*kick* [*--pid* _pid_] [*--user* _user_]
	Disconnect clients, which destroys their objects. *tree* shows their
	numbers.

*reload*
	Have the daemon read its configuration again, and fail with the cause if it
	cannot apply all of it. For root and the daemon's own user.

*watch* [*--json*] [*--pid* _pid_] [*--user* _user_] [*--device* _name_]
	Follow connects, creates, destroys, failures with their causes, and what
	each client left behind.

*metrics*
	Print objects, bytes, operations and refusals, by user and device, and
	packet counters, in Prometheus text format.

*run* [*--private* [*--roce* _address_ [*--capture* _file_]]] [*--explain*] [*--zero-copy*] [*--*] _program_ [_argument_...]
	Run an unmodified verbs program, and its children, through the daemon.
	They see the daemon's devices in _/sys/class/infiniband_, in
	_/dev/infiniband_ and with *rdma*(8). Signals and the exit status are
	passed on.

# OPTIONS

*--socket* _path_
	Use this socket instead of *$VERBSD_SOCKET* or _/run/verbsd/verbsd.sock_.

*--json*
	Print JSON.

*--pid* _pid_, *--user* _user_, *--device* _name_
	Only this process, this user (a name or a number), or this device.

*--private*
	Start a daemon with soft0 for just this program. It needs no privilege and
	no set-up, and has no quotas.

*--roce* _address_
	With *--private*, offer roce0 instead of soft0. It speaks RoCEv2 to other
	hosts from this IP address or interface; see *verbsd*(8).

*--capture* _file_
	With *--roce*, write the packets to a pcap file, as *verbsd*(8) describes.

*--explain*
	Print the cause of each failed completion and refused destroy, and what
	each process left undestroyed.

*--zero-copy*
	On a software device, move the pages that the program registers into shared
	memory, as for a card, instead of reaching them by address. Large messages
	are faster, but registering pauses the program's threads. It sets
	*$VERBSD_ZERO_COPY* to 1.

*-h*, *--help*, *--version*
	Print the usage or the version.

# ENVIRONMENT

*run* adds to its program's *LD_LIBRARY_PATH*, *LD_PRELOAD* and *ASAN_OPTIONS*,
and keeps its files in a folder under *$TMPDIR*.

# EXIT STATUS

0 on success, 1 on failure, 2 for a wrong command line. *run* exits as its
program does.

# EXAMPLES

Run a verbs program on a machine that has no RDMA:

	verbsctl run --private -- ibv_devinfo

Run the two ends of a RoCE connection, each with a daemon of its own:

	verbsctl run --private --roce 127.0.0.2 -- ibv_rc_pingpong -g 1 &

	verbsctl run --private --roce 127.0.0.3 -- ibv_rc_pingpong -g 1 127.0.0.2

See what one process holds:

	verbsctl tree --pid 4242

# SEE ALSO

*libverbsd*(3), *verbsd.conf*(5), *verbsd*(8)
