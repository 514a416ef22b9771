#include "net/real/addresses/interfaces.h"

#include "net/core/changes.h"
#include "net/real/libp2p/connection.h"
#include "net/real/libp2p/kademlia.h"

#include <event2/event.h>
#include <ifaddrs.h>
#include <linux/rtnetlink.h>
#include <net/if.h>
#include <stdlib.h>
#include <unistd.h>

// One change of address is several events.
#define SETTLE_NS (20 * NS_PER_MS)
#define POLL_PERIOD_NS (2 * NS_PER_S)
#define READS_PER_TURN 64

static const int64_t FOLLOW_UP_PAUSES_NS[] = {300 * NS_PER_MS, NS_PER_S, 3 * NS_PER_S};

struct interface_monitor {
    struct real_peer *peer;
    struct event *readable; // NULL without netlink
    struct task scan, follow_up;
    size_t follow_ups;
};

static struct scheduler *scheduler_of(const struct interface_monitor *monitor)
{
    return &monitor->peer->loop->thread_context.scheduler;
}

void interfaces_expand(struct buffer *list, const struct multiaddr *wildcard)
{
    struct ifaddrs *interfaces;
    if (getifaddrs(&interfaces) != 0)
        return;
    for (int loopback = 0; loopback < 2; loopback++) {
        for (const struct ifaddrs *each = interfaces; each; each = each->ifa_next) {
            struct multiaddr address;
            if (!each->ifa_addr || !(each->ifa_flags & IFF_UP) || !multiaddr_from_socket(&address, each->ifa_addr))
                continue;
            bool link_local = address.kind == HOST_IP6 && address.host[0] == 0xfe && (address.host[1] & 0xc0) == 0x80;
            address.port = wildcard->port;
            if (address.kind == wildcard->kind && !link_local && multiaddr_is_loopback(&address) == loopback)
                address_list_add(list, &address, 2 * ADDRESS_LIST_MAX);
        }
    }
    freeifaddrs(interfaces);
}

static bool has_lost_its_address(const struct connection *connection, const struct ifaddrs *interfaces)
{
    union socket_address bound = {0};
    socklen_t size = sizeof bound;
    struct multiaddr local, listed;
    if (getsockname(connection->reader.half.descriptor, &bound.any, &size) != 0 ||
        !multiaddr_from_socket(&local, &bound.any) || multiaddr_is_loopback(&local))
        return false;
    for (const struct ifaddrs *each = interfaces; each; each = each->ifa_next)
        if (each->ifa_addr && multiaddr_from_socket(&listed, each->ifa_addr) && multiaddr_same_host(&listed, &local))
            return false;
    return true;
}

// Returns true if a connection has newly lost its address.
static bool mark_connections(struct real_peer *peer, const struct ifaddrs *interfaces)
{
    bool has_marked = false;
    LIST_EACH (connection, &peer->connections, struct connection, in_peer) {
        bool was_marked = connection->has_lost_its_address;
        connection->has_lost_its_address = has_lost_its_address(connection, interfaces);
        has_marked |= connection->has_lost_its_address && !was_marked;
    }
    return has_marked;
}

// Only a peer that has been dialed, or listens, can be reached again.
static void close_idle_connections(struct real_peer *peer, bool has_new_addresses)
{
    LIST_EACH (connection, &peer->connections, struct connection, in_peer)
        if (connection->remote && connection->users == 0 &&
            (connection->has_lost_its_address || (has_new_addresses && connection->remote->addresses.size)))
            connection_close_idle(connection);
}

static void scan(struct task *task)
{
    struct interface_monitor *monitor = CONTAINER_OF(task, struct interface_monitor, scan);
    struct real_peer *peer = monitor->peer;
    struct ifaddrs *interfaces;
    bool is_listed = getifaddrs(&interfaces) == 0;
    if (!monitor->readable || !is_listed)
        scheduler_after(scheduler_of(monitor), task, POLL_PERIOD_NS);
    if (!is_listed)
        return;
    bool has_lost_connections = mark_connections(peer, interfaces);
    freeifaddrs(interfaces);
    bool has_new_addresses = announced_update(peer);
    if (!has_lost_connections && !has_new_addresses)
        return;
    close_idle_connections(peer, has_new_addresses);
    peer_report_moved(&peer->core);
    monitor->follow_ups = 0;
    scheduler_after(scheduler_of(monitor), &monitor->follow_up, FOLLOW_UP_PAUSES_NS[0]);
}

static void follow_up(struct task *task)
{
    struct interface_monitor *monitor = CONTAINER_OF(task, struct interface_monitor, follow_up);
    kademlia_announce(monitor->peer);
    if (++monitor->follow_ups < COUNT_OF(FOLLOW_UP_PAUSES_NS)) {
        scheduler_after(scheduler_of(monitor), task, FOLLOW_UP_PAUSES_NS[monitor->follow_ups]);
        return;
    }
    LIST_EACH (connection, &monitor->peer->connections, struct connection, in_peer)
        if (connection->has_lost_its_address)
            connection_fail(connection, "this host no longer has the connection's address");
}

// The events only say when to look, so it does not matter what they hold, or whether some were dropped.
static void on_readable(evutil_socket_t descriptor, short what, void *context)
{
    (void)what;
    struct interface_monitor *monitor = context;
    char ignored;
    for (int i = 0; i < READS_PER_TURN && recv(descriptor, &ignored, sizeof ignored, 0) >= 0; i++)
        continue;
    if (!task_is_scheduled(&monitor->scan))
        scheduler_after(scheduler_of(monitor), &monitor->scan, SETTLE_NS);
}

static int open_netlink(void)
{
    struct sockaddr_nl groups = {.nl_family = AF_NETLINK,
                                 .nl_groups = RTMGRP_LINK | RTMGRP_IPV4_IFADDR | RTMGRP_IPV6_IFADDR};
    int descriptor = socket(AF_NETLINK, SOCK_RAW | SOCK_NONBLOCK | SOCK_CLOEXEC, NETLINK_ROUTE);
    if (descriptor < 0 || bind(descriptor, (const struct sockaddr *)&groups, sizeof groups) == 0)
        return descriptor;
    close(descriptor);
    return -1;
}

void interfaces_follow(struct real_peer *peer)
{
    struct interface_monitor *monitor = peer->interface_monitor = NEW(struct interface_monitor);
    *monitor = (struct interface_monitor){.peer = peer, .scan.run = scan, .follow_up.run = follow_up};
    int descriptor = open_netlink();
    if (descriptor >= 0) {
        monitor->readable = event_new(peer->loop->events, descriptor, EV_READ | EV_PERSIST, on_readable, monitor);
        event_add(monitor->readable, NULL);
        peer->loop->descriptor_count++;
    }
    scheduler_soon(scheduler_of(monitor), &monitor->scan); // an address may have changed since the listeners opened
}

void interfaces_stop_following(struct real_peer *peer)
{
    struct interface_monitor *monitor = peer->interface_monitor;
    if (!monitor)
        return;
    scheduler_cancel(scheduler_of(monitor), &monitor->scan);
    scheduler_cancel(scheduler_of(monitor), &monitor->follow_up);
    if (monitor->readable) {
        int descriptor = event_get_fd(monitor->readable);
        event_free(monitor->readable);
        close(descriptor);
        peer->loop->descriptor_count--;
    }
    free(monitor);
    peer->interface_monitor = NULL;
}
