#include "net/nat/autonat.h"

#include "net/nat/query.h"

// A stock server reports a failure only after 15 s.
#define REQUEST_TIMEOUT_NS (30 * NS_PER_S)
#define REQUEST_ROUND_TRIPS 16
#define GRACE_NS NS_PER_S
#define CONFIDENCE_MAX 3
#define FIRST_PAUSE_NS (5 * NS_PER_S)
#define PAUSE_NS (90 * NS_PER_S)
#define CONFIDENT_PAUSE_NS (900 * NS_PER_S)
#define KNOWN_SERVERS_MAX 32

static void begin_round(void *context, enum failure failure);

static void weigh(struct autonat *autonat, enum reachability seen)
{
    if (seen == autonat->verdict) {
        autonat->confidence = MIN(autonat->confidence + 1, CONFIDENCE_MAX);
    } else if (seen == REACHABILITY_PRIVATE && autonat->confidence > 0) {
        autonat->confidence--;
    } else {
        autonat->verdict = seen;
        autonat->confidence = 0;
    }
}

static void end_round(void *context, enum failure failure)
{
    struct autonat *autonat = context;
    world_cancel(autonat->world, autonat->grace);
    autonat->is_asking = false;
    if (failure || autonat->has_stopped)
        return;
    if (autonat->successes + autonat->failures > 0)
        weigh(autonat, autonat->successes >= autonat->failures ? REACHABILITY_PUBLIC : REACHABILITY_PRIVATE);
    if (autonat->verdict != REACHABILITY_PUBLIC)
        autonat->confirmed.size = 0;
    int64_t pause_ns = autonat->confidence == CONFIDENCE_MAX ? CONFIDENT_PAUSE_NS
                       : autonat->verdict                    ? PAUSE_NS
                                                             : MIN(autonat->rounds * FIRST_PAUSE_NS, PAUSE_NS);
    autonat->pause = world_after(autonat->world, pause_ns, begin_round, autonat);
    autonat->round_ended(autonat->context);
}

static void on_grace_over(void *context, enum failure failure)
{
    struct autonat *autonat = context;
    for (size_t i = 0; !failure && i < AUTONAT_SERVERS_MAX; i++)
        world_cancel(autonat->world, autonat->requests[i]);
}

static void on_answer(void *context, struct outcome outcome, struct payload *bytes)
{
    struct autonat *autonat = context;
    struct autonat_message answer;
    autonat->has_stopped |= outcome.failure == FAILURE_STOPPED;
    if (bytes && autonat_read(&answer, bytes) && answer.is_response &&
        (answer.status == AUTONAT_OK || answer.status == AUTONAT_DIAL_FAILED)) {
        if (autonat->successes + autonat->failures == 0)
            autonat->grace = world_after(autonat->world, GRACE_NS, on_grace_over, autonat);
        if (answer.status == AUTONAT_OK && autonat->successes++ == 0)
            autonat->confirmed = answer.addresses;
        autonat->failures += answer.status != AUTONAT_OK;
    }
    if (--autonat->waiting == 0)
        end_round(autonat, FAILURE_NONE);
}

static size_t choose_servers(struct autonat *autonat, struct peer_id servers[AUTONAT_SERVERS_MAX])
{
    struct peer_id known[KNOWN_SERVERS_MAX];
    size_t known_count = world_peers_serving(autonat->world, AUTONAT_PROTOCOL, known, KNOWN_SERVERS_MAX);
    // The first servers may have gone or may refuse, so later rounds prefer peers that have said that they serve.
    size_t count = autonat->rounds == 0 || known_count == 0 ? autonat->first_server_count : 0;
    memcpy(servers, autonat->first_servers, count * sizeof *servers);
    size_t first = known_count ? random_below(&autonat->random, known_count) : 0;
    for (size_t i = 0; i < known_count && count < AUTONAT_SERVERS_MAX; i++)
        if (!peer_id_is_among(&known[(first + i) % known_count], servers, count))
            servers[count++] = known[(first + i) % known_count];
    return count;
}

static void begin_round(void *context, enum failure failure)
{
    struct autonat *autonat = context;
    struct world *world = autonat->world;
    if (failure || autonat->is_asking)
        return;
    struct peer_id servers[AUTONAT_SERVERS_MAX];
    size_t count = choose_servers(autonat, servers);
    struct autonat_message request = {.peer = world->self, .addresses = addresses_of(world_own_addresses(world))};
    autonat->is_asking = true;
    autonat->rounds++;
    autonat->waiting = (unsigned)count;
    autonat->successes = autonat->failures = 0;
    for (size_t i = 0; i < count; i++)
        autonat->requests[i] =
            query_start(world,
                        &(struct call){&servers[i], AUTONAT_PROTOCOL, autonat_write(&request), REQUEST_TIMEOUT_NS,
                                       .done = on_answer, .context = autonat, .round_trips = REQUEST_ROUND_TRIPS},
                        (struct span){0});
    if (count == 0)
        world_after(world, 0, end_round, autonat);
}

void autonat_ask(struct autonat *autonat, const struct peer_id *servers, size_t count)
{
    if (autonat->rounds == 0)
        autonat->random = world_random(autonat->world, "autonat");
    autonat->first_server_count = MIN(count, AUTONAT_SERVERS_MAX);
    for (size_t i = 0; i < autonat->first_server_count; i++)
        autonat->first_servers[i] = servers[i];
    world_cancel(autonat->world, autonat->pause);
    begin_round(autonat, FAILURE_NONE);
}
