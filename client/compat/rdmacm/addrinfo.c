/* rdma_getaddrinfo() on getaddrinfo(). Like librdmacm's, it gives the first answer alone. */
#include "client/compat/private.h"

#include <netdb.h>
#include <rdma/rdma_cma.h>
#include <stdlib.h>
#include <string.h>

static int copy_address(const struct sockaddr *address, socklen_t length, struct sockaddr **copy,
                        socklen_t *copy_length)
{
    if (!length)
        return 0;
    if (!address)
        return as_minus_one(-EINVAL);
    *copy = malloc(length);
    if (!*copy)
        return -1;
    memcpy(*copy, address, length);
    *copy_length = length;
    return 0;
}

static struct addrinfo socket_hints(const struct rdma_addrinfo *hints)
{
    bool is_datagram = hints->ai_qp_type ? hints->ai_qp_type == IBV_QPT_UD
                                         : hints->ai_port_space == RDMA_PS_UDP ||
                                               hints->ai_port_space == RDMA_PS_IPOIB;

    return (struct addrinfo){
        .ai_flags = (hints->ai_flags & RAI_PASSIVE ? AI_PASSIVE : 0) |
                    (hints->ai_flags & RAI_NUMERICHOST ? AI_NUMERICHOST : 0),
        /* Without RAI_FAMILY, AF_IB is only a wish. */
        .ai_family = hints->ai_family == AF_IB && !(hints->ai_flags & RAI_FAMILY)
                         ? AF_UNSPEC
                         : hints->ai_family,
        .ai_socktype = is_datagram ? SOCK_DGRAM : SOCK_STREAM,
    };
}

/* Gives 0, -1 or one of getaddrinfo()'s errors. */
static int look_up(const char *node, const char *service, const struct rdma_addrinfo *hints,
                   struct rdma_addrinfo *answer)
{
    struct addrinfo wanted = socket_hints(hints), *found;
    bool is_datagram = wanted.ai_socktype == SOCK_DGRAM;
    int result = getaddrinfo(node, service, &wanted, &found);

    if (result)
        return result;
    answer->ai_flags = hints->ai_flags & RAI_PASSIVE;
    answer->ai_family = found->ai_family;
    answer->ai_qp_type = hints->ai_qp_type ?: is_datagram ? IBV_QPT_UD : IBV_QPT_RC;
    answer->ai_port_space = hints->ai_port_space ?: is_datagram ? RDMA_PS_UDP : RDMA_PS_TCP;
    if (answer->ai_flags & RAI_PASSIVE)
        result = copy_address(found->ai_addr, found->ai_addrlen, &answer->ai_src_addr,
                              &answer->ai_src_len);
    else
        result = copy_address(found->ai_addr, found->ai_addrlen, &answer->ai_dst_addr,
                              &answer->ai_dst_len);
    freeaddrinfo(found);
    return result;
}

static int repeat_hints(const struct rdma_addrinfo *hints, struct rdma_addrinfo *answer)
{
    answer->ai_flags = hints->ai_flags;
    answer->ai_family = hints->ai_family;
    answer->ai_qp_type = hints->ai_qp_type;
    answer->ai_port_space = hints->ai_port_space;
    return copy_address(hints->ai_dst_addr, hints->ai_dst_len, &answer->ai_dst_addr,
                        &answer->ai_dst_len);
}

int rdma_getaddrinfo(const char *node, const char *service, const struct rdma_addrinfo *hints,
                     struct rdma_addrinfo **res)
{
    static const struct rdma_addrinfo no_hints;
    struct rdma_addrinfo *answer;
    int result;

    if (!node && !service && !hints)
        return as_minus_one(-EINVAL);
    hints = hints ?: &no_hints;
    answer = calloc(1, sizeof(*answer));
    if (!answer)
        return -1;
    result = node || service ? look_up(node, service, hints, answer) : repeat_hints(hints, answer);
    if (!result && !answer->ai_src_addr)
        result = copy_address(hints->ai_src_addr, hints->ai_src_len, &answer->ai_src_addr,
                              &answer->ai_src_len);
    if (result)
        rdma_freeaddrinfo(answer);
    else
        *res = answer;
    return result;
}

void rdma_freeaddrinfo(struct rdma_addrinfo *res)
{
    while (res) {
        struct rdma_addrinfo *next = res->ai_next;

        free(res->ai_src_addr);
        free(res->ai_dst_addr);
        free(res);
        res = next;
    }
}
