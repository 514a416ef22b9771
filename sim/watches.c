#include "sim/watches.h"

#include "net/core/changes.h"
#include "sim/dial.h"

#include <stdlib.h>

struct watch {
    uint32_t host, serial; // of the watcher
    uint32_t period_ms;
};

struct watch_list {
    size_t count, capacity;
    struct watch items[];
};

// Returns false if the watch goes on.
static bool end_if_broken(struct host *watched, const struct watch *watch, bool is_stopping)
{
    struct host *watcher = &simulation_of(watched)->hosts[watch->host];
    if (watcher->serial != watch->serial)
        return true;
    bool is_cut = is_partitioned(watcher, watched) || is_partitioned(watched, watcher);
    if (!is_cut && !is_stopping)
        return false;
    peer_report_lost(&watcher->peer, &watched->peer.world.self,
                     is_cut ? (int64_t)watch->period_ms * NS_PER_MS
                            : to_ns(route_between(watched, watcher)->path.rtt_s / 2));
    return true;
}

static void append(struct host *watched, struct watch watch)
{
    struct watch_list *list = watched->watches;
    size_t count = list ? list->count : 0;
    if (!list || count == list->capacity) {
        size_t capacity = MAX(2 * count, 2);
        list = watched->watches = reallocate(list, sizeof *list + capacity * sizeof watch);
        list->capacity = capacity;
    }
    list->items[count] = watch;
    list->count = count + 1;
}

void watches_add(struct peer *peer, const struct peer_id *other, int64_t period_ns)
{
    bool is_current;
    struct host *host = host_of(peer), *watched = host_with_id(simulation_of(host), other, &is_current);
    struct watch watch = {host_number(host), host->serial, (uint32_t)MIN(period_ns / NS_PER_MS, UINT32_MAX)};
    if (!watched || !is_current || !dial_has_tcp(host, watched))
        peer_report_lost(peer, other, 0);
    else if (!end_if_broken(watched, &watch, false))
        append(watched, watch);
}

void watches_end_all(struct host *host)
{
    for (size_t i = 0; host->watches && i < host->watches->count; i++)
        end_if_broken(host, &host->watches->items[i], true);
    free(host->watches);
    host->watches = NULL;
}

void watches_end_partitioned(struct simulation *simulation)
{
    for (struct host *host = simulation->hosts; host < simulation->hosts + simulation->host_count; host++) {
        struct watch_list *list = host->watches;
        for (size_t i = list ? list->count : 0; i-- > 0;)
            if (end_if_broken(host, &list->items[i], false))
                list->items[i] = list->items[--list->count];
    }
}
