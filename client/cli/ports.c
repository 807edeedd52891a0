#include "client/cli/ports.h"

int ports_query(struct verbsd *session, const char *device, struct ports *ports)
{
    struct ibv_device_attr attr = {0};
    verbsd_context context;
    int result = verbsd_open_device(session, device, &context);

    ports->count = 0;
    if (result < 0)
        return result;
    result = verbsd_query_device(session, context, &attr);
    for (unsigned i = 0; result == 0 && i < attr.phys_port_cnt; i++)
        result = verbsd_query_port(session, context, i + 1, &ports->attr[i], sizeof(*ports->attr));
    if (result == 0)
        ports->count = attr.phys_port_cnt;
    verbsd_destroy(session, context.id, 0, NULL);
    return result;
}

const char *port_link_name(const struct ibv_port_attr *port)
{
    return port->link_layer == IBV_LINK_LAYER_ETHERNET ? "Ethernet" : "InfiniBand";
}

struct word guid_word(uint64_t guid)
{
    return word_of("%04x:%04x:%04x:%04x", (uint16_t)(guid >> 48), (uint16_t)(guid >> 32),
                   (uint16_t)(guid >> 16), (uint16_t)guid);
}
