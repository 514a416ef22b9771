#include "net/real/nat/port_map.h"

#include "base/thread.h"
#include "net/real/libp2p/listener.h"
#include "net/real/nat/gateway.h"

#include <stdlib.h>
#include <time.h>

#define RETRY_S 60
#define RENEWALS_PER_LEASE 3

struct port_map {
    struct real_peer *peer;
    struct gateway_mapping mapping; // only the thread uses it while that runs
    pthread_t thread;
    struct task report; // the thread posts this to the loop

    pthread_mutex_t lock; // guards the rest
    pthread_cond_t stopped;
    bool is_stopping, is_mapped;
    struct multiaddr outside;
    struct error failure;
};

static struct mailbox *mailbox_of(const struct port_map *map)
{
    return &io_pool_loop_thread(&map->peer->loop->io)->mailbox;
}

static void renew(struct port_map *map)
{
    struct error failure = {0};
    bool is_mapped = gateway_map(&map->mapping, &failure);
    pthread_mutex_lock(&map->lock);
    map->is_mapped = is_mapped;
    map->outside = map->mapping.outside;
    map->failure = failure;
    pthread_mutex_unlock(&map->lock);
}

// Returns true if the peer's addresses have changed.
static bool take_result(struct port_map *map)
{
    struct buffer *mapped = &map->peer->announced.mapped;
    mapped->size = 0;
    pthread_mutex_lock(&map->lock);
    if (map->is_mapped)
        address_list_add(mapped, &map->outside, 1);
    pthread_mutex_unlock(&map->lock);
    return announced_update(map->peer);
}

static void on_report(struct task *task)
{
    struct port_map *map = CONTAINER_OF(task, struct port_map, report);
    if (take_result(map))
        announced_spread(map->peer);
}

// Returns false if the peer is stopping.
static bool await_renewal(struct port_map *map)
{
    struct timespec due;
    clock_gettime(CLOCK_MONOTONIC, &due);
    due.tv_sec += map->mapping.state == NOT_MAPPED ? RETRY_S : MAX(map->mapping.lease_s / RENEWALS_PER_LEASE, 1);
    pthread_mutex_lock(&map->lock);
    while (!map->is_stopping && pthread_cond_clockwait(&map->stopped, &map->lock, CLOCK_MONOTONIC, &due) == 0)
        continue;
    bool goes_on = !map->is_stopping;
    pthread_mutex_unlock(&map->lock);
    return goes_on;
}

static void *keep_mapped(void *context)
{
    struct port_map *map = context;
    while (await_renewal(map)) {
        renew(map);
        mailbox_post(mailbox_of(map), &map->report);
    }
    gateway_unmap(&map->mapping);
    return NULL;
}

static uint16_t find_port(struct real_peer *peer)
{
    struct buffer listening = {0};
    struct multiaddr address;
    uint16_t port = 0;
    listeners_list_addresses(peer, &listening);
    for (struct span rest = buffer_span(&listening); !port && address_list_next(&rest, &address);)
        port = address.kind == HOST_IP4 && !multiaddr_is_loopback(&address) ? address.port : 0;
    buffer_free(&listening);
    return port;
}

bool port_map_start(struct real_peer *peer, struct error *error)
{
    uint16_t port = find_port(peer);
    if (!port)
        return FAIL(error,
                    "nat_port_map needs a port that the router can reach, as with host_maddrs /ip4/0.0.0.0/tcp/0");
    struct port_map *map = peer->port_map = NEW(struct port_map);
    *map = (struct port_map){
        peer, {port}, .report.run = on_report, .lock = PTHREAD_MUTEX_INITIALIZER, .stopped = PTHREAD_COND_INITIALIZER};
    renew(map);
    take_result(map);
    thread_start(&map->thread, "apiary-port-map", keep_mapped, map);
    return true;
}

void port_map_stop(struct real_peer *peer)
{
    struct port_map *map = peer->port_map;
    if (!map)
        return;
    pthread_mutex_lock(&map->lock);
    map->is_stopping = true;
    pthread_cond_signal(&map->stopped);
    pthread_mutex_unlock(&map->lock);
    pthread_join(map->thread, NULL);
    mailbox_withdraw(mailbox_of(map), &map->report);
    pthread_cond_destroy(&map->stopped);
    pthread_mutex_destroy(&map->lock);
    free(map);
    peer->port_map = NULL;
}

void port_map_describe(struct real_peer *peer, struct buffer *text)
{
    struct port_map *map = peer->port_map;
    pthread_mutex_lock(&map->lock);
    buffer_print(text, "%s%s", map->is_mapped ? "the router forwards " : "no port is mapped: ", map->failure.message);
    if (map->is_mapped)
        multiaddr_print(text, &map->outside, NULL);
    pthread_mutex_unlock(&map->lock);
}
