#include "daemon/server/wire.h"

#include "daemon/base/interrupt.h"
#include "daemon/core/settings.h"
#include "proto/verbsd.pb-c.h"

#include <linux/sockios.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/ioctl.h>
#include <sys/socket.h>
#include <sys/stat.h>
#include <unistd.h>

#define READ_SIZE 16384
/* The kernel's limit for one message. Any that had no room would be closed here, on the loop. */
#define MAX_DESCRIPTORS_PER_MESSAGE 253
/* A user whose descriptors wait this far over quota to be closed gets to send no more. */
#define MAX_DESCRIPTOR_OVERDRAFT 64

static int keep_descriptor(struct wire *wire, int fd, struct error *error)
{
    struct descriptor *descriptor = descriptor_adopt(wire->socket->account, fd);

    if (!descriptor)
        return refuse_no_memory(error);
    if (wire->descriptor_count == WIRE_MAX_DESCRIPTORS) {
        descriptor_release(descriptor);
        return refuse(error, EPROTO, "more than %d descriptors came ahead of their requests",
                      WIRE_MAX_DESCRIPTORS);
    }
    wire->descriptors[wire->descriptor_count++] = descriptor;
    return 0;
}

static int keep_descriptors(struct wire *wire, struct msghdr *message, struct error *error)
{
    int result = 0;

    for (struct cmsghdr *part = CMSG_FIRSTHDR(message); part; part = CMSG_NXTHDR(message, part)) {
        if (part->cmsg_level != SOL_SOCKET || part->cmsg_type != SCM_RIGHTS)
            continue;
        for (size_t at = 0; CMSG_LEN(at) < part->cmsg_len; at += sizeof(int)) {
            int fd, kept;

            memcpy(&fd, CMSG_DATA(part) + at, sizeof(fd));
            kept = keep_descriptor(wire, fd, error);
            result = kept < 0 ? kept : result;
        }
    }
    if (message->msg_flags & MSG_CTRUNC)
        return refuse(error, EMFILE, "the daemon is out of descriptors");
    return result;
}

/* Whether no descriptor waits in the socket. A peek stops after the first message that has any. */
static bool holds_no_descriptors(int fd)
{
    char bytes[4096];
    struct iovec vector = {bytes, sizeof(bytes)};
    struct msghdr message = {.msg_iov = &vector, .msg_iovlen = 1};
    int waiting;

    if (ioctl(fd, SIOCINQ, &waiting) < 0)
        return false;
    return waiting == 0 || (recvmsg(fd, &message, MSG_PEEK | MSG_DONTWAIT) == waiting &&
                            !(message.msg_flags & MSG_CTRUNC));
}

static bool far_exceeds(uint64_t used, uint64_t limit)
{
    return used > limit && used - limit > MAX_DESCRIPTOR_OVERDRAFT;
}

/* The quota of a user who was never admitted is 0. */
static bool is_overdrawn(const struct account *account)
{
    return far_exceeds(account->used[RESOURCE_DESCRIPTORS],
                       account->quota.of[RESOURCE_DESCRIPTORS]) ||
           far_exceeds(account_use_of_ceiling(account, RESOURCE_DESCRIPTORS),
                       settings_ceilings()->of[RESOURCE_DESCRIPTORS]);
}

bool wire_open(struct wire *wire, struct account *account, int fd)
{
    /* Else a read would drop an out-of-band byte, and close its descriptors on the loop. */
    setsockopt(fd, SOL_SOCKET, SO_OOBINLINE, &(int){1}, sizeof(int));
    wire->socket = descriptor_adopt(account, fd);
    return wire->socket != NULL;
}

/* The kernel drops the descriptors that find no room. Unlike close(), that flushes no file. */
static ssize_t receive_without_descriptors(int fd, struct msghdr *message)
{
    struct interrupter interrupter = interrupter_start();
    ssize_t length;

    message->msg_controllen = 0;
    length = recvmsg(fd, message, MSG_DONTWAIT);
    interrupter_stop(interrupter);
    return length;
}

int wire_receive(struct wire *wire, struct client *client, struct error *error)
{
    union {
        struct cmsghdr alignment;
        char bytes[CMSG_SPACE(MAX_DESCRIPTORS_PER_MESSAGE * sizeof(int))];
    } control;
    struct iovec vector = {frame_queue_reserve(&wire->input, READ_SIZE), READ_SIZE};
    struct msghdr message = {.msg_iov = &vector,
                             .msg_iovlen = 1,
                             .msg_control = &control,
                             .msg_controllen = sizeof(control)};
    bool overdrawn = is_overdrawn(client->account);
    ssize_t length;

    if (!vector.iov_base)
        return refuse_no_memory(error);
    if (overdrawn)
        length = receive_without_descriptors(wire->socket->fd, &message);
    else
        length = recvmsg(wire->socket->fd, &message, MSG_DONTWAIT | MSG_CMSG_CLOEXEC);
    if (length < 0 && (errno == EAGAIN || errno == EINTR))
        return 0;
    if (length <= 0) {
        wire->at_end = true;
        return 0;
    }
    if (overdrawn && (message.msg_flags & MSG_CTRUNC))
        return refuse(error, EDQUOT, "the quota or ceiling 'descriptors' is passed by more than %d",
                      MAX_DESCRIPTOR_OVERDRAFT);
    wire->input.end += length;
    return keep_descriptors(wire, &message, error);
}

struct descriptor *wire_take_descriptor(struct wire *wire)
{
    struct descriptor *oldest = wire->descriptors[0];

    if (!wire->descriptor_count)
        return NULL;
    wire->descriptor_count--;
    for (unsigned i = 0; i < wire->descriptor_count; i++)
        wire->descriptors[i] = wire->descriptors[i + 1];
    return oldest;
}

static bool send_output(struct wire *wire)
{
    struct frame_queue *output = &wire->output;
    ssize_t length;

    if (!frame_queue_length(output))
        return true;
    length = send(wire->socket->fd, output->data + output->start, frame_queue_length(output),
                  MSG_DONTWAIT | MSG_NOSIGNAL);
    if (length < 0)
        return errno == EAGAIN || errno == EINTR;
    output->start += length;
    return true;
}

static void refund_output(struct wire *wire)
{
    account_refund(wire->socket->account, RESOURCE_REPLY_BYTES, wire->output_charge);
    wire->output_charge = 0;
}

int wire_send(struct wire *wire, struct client *client, struct error *error)
{
    size_t left;
    int result;

    if (!send_output(wire))
        return refuse(error, EPIPE, "the client has gone");
    refund_output(wire);
    left = frame_queue_length(&wire->output);
    result = left ? client_charge(client, RESOURCE_REPLY_BYTES, left, error) : 0;
    if (result == 0)
        wire->output_charge = left;
    return result;
}

static void release_descriptors(struct wire *wire)
{
    while (wire->descriptor_count)
        descriptor_release(wire_take_descriptor(wire));
}

void wire_trim(struct wire *wire)
{
    if (!frame_queue_length(&wire->output))
        frame_queue_clear(&wire->output);
    if (!frame_queue_length(&wire->input)) {
        frame_queue_clear(&wire->input);
        /* No request claimed these, and a later one must not get them. */
        release_descriptors(wire);
    }
}

/* Closing a socket drops the descriptors that wait in it, which can take long. */
static void close_socket(struct descriptor *socket)
{
    shutdown(socket->fd, SHUT_RDWR);
    if (holds_no_descriptors(socket->fd)) {
        descriptor_release_now(socket);
    } else if (is_overdrawn(socket->account)) {
        /* Behind workers that are stuck, these would pile up until nobody could connect. */
        struct interrupter interrupter = interrupter_start();

        descriptor_release_now(socket);
        interrupter_stop(interrupter);
    } else {
        descriptor_release(socket);
    }
}

void wire_close(struct wire *wire, int code, const char *reason)
{
    Verbsd__Reply last_reply = VERBSD__REPLY__INIT;

    last_reply.error = code;
    last_reply.reason = (char *)reason;
    if (code)
        frame_queue_put(&wire->output, &last_reply.base);
    send_output(wire);
    refund_output(wire);
    frame_queue_clear(&wire->input);
    frame_queue_clear(&wire->output);
    release_descriptors(wire);
    close_socket(wire->socket);
    wire->socket = NULL;
}

int peer_identify(int fd, struct identity *who, pid_t *pid)
{
    struct ucred credentials;
    socklen_t size = sizeof(credentials);
    gid_t *groups;

    if (getsockopt(fd, SOL_SOCKET, SO_PEERCRED, &credentials, &size) < 0)
        return -errno;
    who->uid = credentials.uid;
    who->gid = credentials.gid;
    *pid = credentials.pid;

    size = 0;
    if (getsockopt(fd, SOL_SOCKET, SO_PEERGROUPS, NULL, &size) == 0)
        return 0;
    if (errno != ERANGE)
        return -errno;
    who->groups = groups = malloc(size);
    if (!groups)
        return -ENOMEM;
    if (getsockopt(fd, SOL_SOCKET, SO_PEERGROUPS, groups, &size) < 0)
        return -errno;
    who->group_count = size / sizeof(*groups);
    return 0;
}

/* 0 before Linux 5.14. */
static uint64_t network_cookie(int fd)
{
    uint64_t cookie = 0;

    getsockopt(fd, SOL_SOCKET, SO_NETNS_COOKIE, &cookie, &(socklen_t){sizeof(cookie)});
    return cookie;
}

/* Works only for a process that the daemon may inspect: one of its own user, or any for root. */
static bool process_shares_network(int fd)
{
    struct ucred peer = {0};
    struct stat own, other;
    char path[32];

    getsockopt(fd, SOL_SOCKET, SO_PEERCRED, &peer, &(socklen_t){sizeof(peer)});
    snprintf(path, sizeof(path), "/proc/%d/ns/net", peer.pid);
    return stat("/proc/self/ns/net", &own) == 0 && stat(path, &other) == 0 &&
           own.st_dev == other.st_dev && own.st_ino == other.st_ino;
}

bool peer_shares_network(int fd)
{
    static uint64_t own;
    /* The kernel makes an accepted socket in the namespace of the one that connected. */
    uint64_t cookie = network_cookie(fd);

    if (!cookie)
        return process_shares_network(fd);
    if (!own) {
        int probe = socket(AF_UNIX, SOCK_STREAM | SOCK_CLOEXEC, 0);

        if (probe < 0)
            return false;
        own = network_cookie(probe);
        close(probe);
    }
    return cookie == own;
}
