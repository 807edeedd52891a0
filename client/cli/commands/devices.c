/* verbsctl devices. */
#include "client/cli/common/session.h"
#include "proto/names.h"

#include <errno.h>
#include <stdlib.h>

static unsigned mtu_bytes(const struct ibv_port_attr *port)
{
    enum ibv_mtu mtu = port->active_mtu;

    return mtu >= IBV_MTU_256 && mtu <= IBV_MTU_4096 ? 128U << mtu : 0;
}

static json_t *device_json(const Verbsd__Device *device, const struct ports *ports,
                           const char *problem)
{
    json_t *json = json_object(), *array = json_array();

    for (unsigned i = 0; i < ports->count; i++) {
        const struct ibv_port_attr *port = &ports->attr[i];

        append_json(array,
                    json_pack("{si ss ss si si}", "port", i + 1, "state",
                              port_state_name(port->state), "link_layer", port_link_name(port),
                              "mtu", mtu_bytes(port), "lid", port->lid));
    }
    put_json(json, "name", text_json(device->name));
    put_json(json, "driver", text_json(device->driver));
    put_json(json, "guid", text_json(guid_word(device->guid).text));
    put_json(json, "builtin", json_boolean(device->kernel_index < 0));
    put_json(json, "problem", optional_text_json(problem));
    put_json(json, "ports", array);
    return json;
}

static void add_rows(struct libscols_table *table, const Verbsd__Device *device,
                     const struct ports *ports, const char *problem)
{
    struct word guid = guid_word(device->guid);

    if (!ports->count)
        table_add(
            table, NULL,
            (const char *[]){device->name, device->driver, guid.text, "-", "-", "-", "-", problem});
    for (unsigned i = 0; i < ports->count; i++) {
        const struct ibv_port_attr *port = &ports->attr[i];
        struct word number = word_of("%u", i + 1), mtu = word_of("%u", mtu_bytes(port));
        struct word lid = word_of("%u", port->lid);

        table_add(table, NULL,
                  (const char *[]){device->name, device->driver, guid.text, number.text,
                                   port_link_name(port), mtu.text, port->lid ? lid.text : "-",
                                   port_state_name(port->state)});
    }
}

static int print_devices(struct verbsd *session, const struct listing *devices, bool as_json)
{
    static const struct column columns[] = {
        {"NAME", 0},
        {"DRIVER", 0},
        {"GUID", 0},
        {"PORT", SCOLS_FL_RIGHT},
        {"LINK", 0},
        {"MTU", SCOLS_FL_RIGHT},
        {"LID", SCOLS_FL_RIGHT},
        {"STATE", SCOLS_FL_WRAP},
        {0},
    };
    struct libscols_table *table = table_new(columns);
    json_t *array = json_array();
    int result = 0;

    for (size_t i = 0; result != -ENOTCONN && i < devices->count; i++) {
        const Verbsd__Device *device = devices->items[i];
        const char *problem = device->unsupported;
        struct ports ports = {0};

        result = problem[0] ? 0 : ports_query(session, device->name, &ports);
        if (result < 0)
            problem = verbsd_last_error();
        if (as_json)
            append_json(array, device_json(device, &ports, problem));
        else
            add_rows(table, device, &ports, problem);
    }
    if (as_json)
        print_json(json_pack("{sO}", "devices", array));
    else if (!devices->count)
        puts("No devices.");
    table_finish(table);
    json_decref(array);
    return result == -ENOTCONN ? fail("%s", verbsd_last_error()) : EXIT_SUCCESS;
}

static int run_devices(struct verbsd *session, const struct arguments *arguments)
{
    struct listing devices;
    int status;

    if (!session_list_devices(session, &devices))
        return EXIT_FAILURE;
    status = print_devices(session, &devices, arguments->given & OPTION_JSON);
    listing_clear(&devices);
    return status;
}

const struct command devices_command = {
    .name = "devices",
    .summary = "List the devices that you may use, and their ports",
    .options = OPTION_JSON,
    .run_connected = run_devices,
};
