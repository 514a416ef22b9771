#include "api/traversal.h"

#include "base/text.h"
#include "net/real/addresses/address_text.h"
#include "net/real/nat/paths.h"
#include "net/real/nat/port_map.h"

#include <math.h>
#include <stdio.h>
#include <stdlib.h>

// A circuit's handshake and identify must fit several times.
#define CIRCUIT_MIN_BYTES (64.0 * KIB)
#define RELAY_MIN_BITS_PER_S 1e5

static bool read_reachability(enum reachability *forced, const apiary_peer_options *options, struct error *error)
{
    const char *name = options->force_reachability;
    int index = name && *name ? text_choice_index(REACHABILITY_NAMES, name) : REACHABILITY_UNKNOWN;
    if (name && *name && index <= REACHABILITY_UNKNOWN)
        return FAIL(error, "force_reachability is \"public\" or \"private\", and not \"%s\"", name);
    *forced = (enum reachability)index;
    bool listens = !options->client_mode && !options->no_listen;
    if (!listens && (*forced == REACHABILITY_PUBLIC || options->relay_service))
        return FAIL(error, "%s needs a peer that listens, so it cannot go with %s",
                    options->relay_service ? "relay_service" : "force_reachability public",
                    options->no_listen ? "no_listen" : "client_mode");
    return !options->relay_service || *forced != REACHABILITY_PRIVATE ||
           FAIL(error, "a relay must be reachable, so relay_service cannot go with force_reachability private");
}

// Leaves the default for 0, and gives 0 for no limit.
static bool read_limit(double *limit, double given, const char *name, enum unit unit, double least, struct error *error)
{
    if (given != 0 && !(given >= least))
        return FAIL(error, "%s must be %s at least", name, unit_format(unit, least).text);
    *limit = given == 0 ? *limit : isinf(given) ? 0 : MIN(given, 1e18);
    return true;
}

static bool read_limits(struct relay_limits *limits, const apiary_peer_options *options, struct error *error)
{
    *limits = relay_default_limits();
    if (!options->relay_service &&
        (options->relay_max_reservations || options->relay_max_circuits || options->relay_max_bytes != 0 ||
         options->relay_max_time_s != 0 || options->relay_max_bits_per_s != 0))
        return FAIL(error, "the limits of a relay need relay_service");
    double bytes = (double)limits->circuit.bytes, time_s = limits->circuit.duration_s, bits_per_s = 0;
    if (!read_limit(&bytes, options->relay_max_bytes, "relay_max_bytes", UNIT_BYTES, CIRCUIT_MIN_BYTES, error) ||
        !read_limit(&time_s, options->relay_max_time_s, "relay_max_time", UNIT_SECONDS, 1, error) ||
        !read_limit(&bits_per_s, options->relay_max_bits_per_s, "relay_max_rate", UNIT_BITS_PER_S, RELAY_MIN_BITS_PER_S,
                    error))
        return false;
    limits->circuit = (struct circuit_limit){(uint32_t)MIN(time_s, UINT32_MAX), (uint64_t)bytes};
    limits->bytes_per_s = bits_per_s / 8;
    limits->reservations = options->relay_max_reservations ? options->relay_max_reservations : limits->reservations;
    limits->circuits = options->relay_max_circuits ? options->relay_max_circuits : limits->circuits;
    return true;
}

static bool read_relays(struct initial_peers *relays, struct real_peer *peer, const char *text, struct buffer *skipped,
                        struct error *error)
{
    if (text && !initial_peers_parse(relays, text, skipped, error))
        return false;
    for (const struct initial_peer *relay = relays->peers.items; relay < relays->peers.items + relays->peers.count;
         relay++) {
        if (!relay->id.size || address_list_has_relay(buffer_span(&relay->addresses)))
            return FAIL(error, "a relay's address is /ip4/HOST/tcp/PORT/p2p/ID, as it prints it when it starts");
        if (!admission_allows(&peer->admission, &relay->id))
            return FAIL(error, "%s must be in allow_peers too", peer_id_to_text(&relay->id).text);
        real_peer_introduce(peer, &relay->id, buffer_span(&relay->addresses));
    }
    return true;
}

struct nat *traversal_start(struct real_peer *peer, const apiary_peer_options *options, struct buffer *skipped,
                            struct error *error)
{
    struct relay_limits limits;
    struct initial_peers relays = {0};
    struct nat_options nat_options = {.has_named_addresses = peer->announced.named.size > 0,
                                      .is_passive = options->no_auto_nat,
                                      .relay_service = options->relay_service ? &limits : NULL};
    bool valid =
        read_reachability(&nat_options.forced, options, error) && read_limits(&limits, options, error) &&
        (read_relays(&relays, peer, options->trusted_relays, skipped, error) || FAIL_WITHIN(error, "trusted_relays"));
    struct peer_id *ids = NEW_ARRAY(struct peer_id, relays.peers.count);
    for (size_t i = 0; i < relays.peers.count; i++)
        ids[i] = relays.peers.items[i].id;
    nat_options.trusted_relays = ids;
    nat_options.trusted_relay_count = relays.peers.count;
    nat_options.uses_relays = options->use_auto_relay || relays.peers.count > 0;
    if (valid && nat_options.uses_relays && options->no_relay)
        valid = FAIL(error, "use_auto_relay and trusted_relays need relays, which are switched off");
    peer->is_discoverable |= nat_options.uses_relays;
    peer->awaits_discovery = peer->is_discoverable;
    struct nat *nat = valid ? nat_create(&peer->core.world, &nat_options) : NULL;
    free(ids);
    initial_peers_free(&relays);
    return nat;
}

static void describe_in_words(struct buffer *text, const apiary_peer_info *info, const struct nat_status *status,
                              struct real_peer *peer)
{
    nat_describe(text, status);
    if (info->relayed_connections || info->punched_connections)
        buffer_print(text, ", with %zu connections relayed and %zu punched", info->relayed_connections,
                     info->punched_connections);
    if (status->is_relay)
        buffer_print(text, "; a relay for %zu peers, with %zu circuits and %s passed on", info->relay_reservations,
                     info->relay_circuits, unit_format(UNIT_BYTES, (double)info->relay_bytes).text);
    if (peer->port_map) {
        buffer_print(text, "; ");
        port_map_describe(peer, text);
    }
    if (status->relays.count == 0 && status->reachability != REACHABILITY_PUBLIC && *status->relays.failure)
        buffer_print(text, "; it tried the relay %s", status->relays.failure);
}

void traversal_describe(apiary_peer_info *info, struct nat *nat, struct real_peer *peer)
{
    static const char *const NAMES[] = {
        [REACHABILITY_UNKNOWN] = "unknown", [REACHABILITY_PUBLIC] = "public", [REACHABILITY_PRIVATE] = "private"};
    struct nat_status status = nat_status(nat);
    struct path_counts counts = paths_count(peer);
    info->reachability = NAMES[status.reachability];
    info->relays = status.relays.count;
    info->relayed_connections = counts.relayed;
    info->punched_connections = counts.punched;
    info->relay_reservations = status.service.reservations;
    info->relay_circuits = status.service.circuits;
    info->relay_bytes = status.service.bytes;
    info->refusals += status.service.refusals;
    if (status.service.refusals && status.service.refused_ns >= peer->admission.refused_ns)
        snprintf(info->last_refusal, sizeof info->last_refusal, "%s", status.service.last_refusal);
    struct buffer text = {0};
    describe_in_words(&text, info, &status, peer);
    snprintf(info->reached, sizeof info->reached, "%s", buffer_text(&text));
    buffer_free(&text);
}
