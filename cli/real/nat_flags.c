#include "cli/real/nat_flags.h"

#include "base/memory.h"

#include <math.h>
#include <string.h>

static bool read_limit(struct arguments *arguments, enum unit unit, double *limit, struct error *error)
{
    const char *text;
    if (!arguments_text(arguments, &text, error))
        return false;
    if (strcmp(text, "unlimited") == 0) {
        *limit = INFINITY;
        return true;
    }
    if (!unit_parse(unit, text, limit, error))
        return FAIL_WITHIN(error, "--%s", arguments->name);
    return *limit >= 1 || FAIL(error, "--%s must be 1 at least, or \"unlimited\"", arguments->name);
}

static bool read_count(struct arguments *arguments, size_t *count, struct error *error)
{
    double limit = 0;
    if (!read_limit(arguments, UNIT_COUNT, &limit, error))
        return false;
    *count = (size_t)MIN(limit, UINT32_MAX);
    return true;
}

bool nat_flags_read(apiary_peer_options *options, struct arguments *arguments, struct error *error)
{
    if (arguments_is(arguments, "force_reachability"))
        return arguments_text(arguments, &options->force_reachability, error);
    if (arguments_is(arguments, "relay_max_reservations"))
        return read_count(arguments, &options->relay_max_reservations, error);
    if (arguments_is(arguments, "relay_max_circuits"))
        return read_count(arguments, &options->relay_max_circuits, error);
    if (arguments_is(arguments, "relay_max_bytes"))
        return read_limit(arguments, UNIT_BYTES, &options->relay_max_bytes, error);
    if (arguments_is(arguments, "relay_max_time"))
        return read_limit(arguments, UNIT_SECONDS, &options->relay_max_time_s, error);
    if (arguments_is(arguments, "relay_max_rate"))
        return read_limit(arguments, UNIT_BITS_PER_S, &options->relay_max_bits_per_s, error);
    return arguments_switch(arguments,
                            arguments_is(arguments, "use_auto_relay") ? &options->use_auto_relay
                            : arguments_is(arguments, "no_relay")     ? &options->no_relay
                            : arguments_is(arguments, "no_auto_nat")  ? &options->no_auto_nat
                            : arguments_is(arguments, "no_listen")    ? &options->no_listen
                            : arguments_is(arguments, "nat_port_map") ? &options->nat_port_map
                                                                      : &options->relay_service,
                            error);
}
