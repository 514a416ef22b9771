#include "net/real/libp2p/listener.h"

#include "net/real/addresses/interfaces.h"
#include "net/real/libp2p/connection.h"
#include "net/real/loop/sockets.h"

#include <errno.h>
#include <event2/event.h>
#include <stdlib.h>

#define ACCEPTS_PER_TURN 16
#define EXHAUSTED_PAUSE_NS (20 * NS_PER_MS)

struct listener {
    struct real_peer *peer;
    struct list in_peer;
    struct multiaddr address; // with the port that the kernel chose
    int descriptor;
    struct event *readable;
    struct task resume;
};

static void resume(struct task *task)
{
    event_add(CONTAINER_OF(task, struct listener, resume)->readable, NULL);
}

static void on_readable(evutil_socket_t descriptor, short what, void *context)
{
    (void)what;
    struct listener *listener = context;
    for (int i = 0; i < ACCEPTS_PER_TURN; i++) {
        union socket_address from = {0};
        socklen_t size = sizeof from;
        int accepted = socket_accept(descriptor, &from.any, &size);
        if (accepted >= 0) {
            connection_accept(listener->peer, accepted, &from);
            continue;
        }
        // Linux reports a lack of descriptors even when no connection is waiting. Only in the first iteration is one
        // known to wait.
        if (i == 0 && is_out_of_descriptors(errno) && !admission_evict_one(listener->peer)) {
            // The connection stays in the kernel's queue and would wake the loop again and again, so pause.
            event_del(listener->readable);
            scheduler_after(&listener->peer->loop->thread_context.scheduler, &listener->resume, EXHAUSTED_PAUSE_NS);
        }
        return;
    }
}

static void list_addresses(const struct listener *listener, struct buffer *list)
{
    if (multiaddr_is_wildcard(&listener->address))
        interfaces_expand(list, &listener->address);
    else
        address_list_add(list, &listener->address, 2 * ADDRESS_LIST_MAX);
}

void listeners_list_addresses(struct real_peer *peer, struct buffer *list)
{
    LIST_EACH (listener, &peer->listeners, struct listener, in_peer)
        list_addresses(listener, list);
}

// Returns 0 for another IP version than the address's own. A forwarded port never leads to loopback, unless from this
// machine.
static int fitness(const struct multiaddr *bound, const struct multiaddr *address)
{
    bool is_same_family = (bound->kind == HOST_IP6) == (address->kind == HOST_IP6 || address->kind == HOST_DNS6);
    if (!is_same_family && address->kind != HOST_DNS)
        return 0;
    return 1 + 4 * multiaddr_same_host(bound, address) + 2 * is_same_family + !multiaddr_is_loopback(bound);
}

uint16_t listeners_port_for(struct real_peer *peer, const struct multiaddr *address)
{
    const struct multiaddr *best = NULL;
    LIST_EACH (listener, &peer->listeners, struct listener, in_peer)
        if (fitness(&listener->address, address) > (best ? fitness(best, address) : 0))
            best = &listener->address;
    return best ? best->port : 0;
}

// Returns the descriptor, or -1 with errno set.
static int open_socket(struct multiaddr *address)
{
    union socket_address bound;
    socklen_t size = multiaddr_to_socket(address, &bound);
    int on = 1, descriptor = socket_open(bound.any.sa_family);
    if (descriptor < 0)
        return -1;
    setsockopt(descriptor, SOL_SOCKET, SO_REUSEADDR, &on, sizeof on);
    if (address->kind == HOST_IP6)
        setsockopt(descriptor, IPPROTO_IPV6, IPV6_V6ONLY, &on, sizeof on);
    if (bind(descriptor, &bound.any, size) == 0 && listen(descriptor, SOMAXCONN) == 0 &&
        getsockname(descriptor, &bound.any, &size) == 0 && multiaddr_from_socket(address, &bound.any))
        return descriptor;
    socket_close(descriptor);
    return -1;
}

bool listener_open(struct real_peer *peer, const struct multiaddr *address, struct error *error)
{
    struct multiaddr bound = *address;
    connections_make_room(peer->loop);
    const char *misuse = address->relay.size          ? "a relay is named with trusted_relays"
                         : multiaddr_is_name(address) ? "give an IP address, not a name"
                                                      : NULL;
    int descriptor = misuse ? -1 : open_socket(&bound);
    if (descriptor < 0) {
        int number = misuse ? EINVAL : errno;
        const char *cause = misuse ? misuse : strerror(number);
        struct buffer text = {0};
        multiaddr_print(&text, address, NULL);
        error_set(error, "cannot listen on %s: %s", buffer_text(&text), cause);
        buffer_free(&text);
        errno = number;
        return false;
    }
    struct listener *listener = NEW(struct listener);
    listener->peer = peer;
    listener->descriptor = descriptor;
    listener->resume.run = resume;
    listener->readable = event_new(peer->loop->events, descriptor, EV_READ | EV_PERSIST, on_readable, listener);
    event_add(listener->readable, NULL);
    list_append(&peer->listeners, &listener->in_peer);
    peer->loop->descriptor_count++;
    listener->address = bound;
    return true;
}

void listeners_close(struct real_peer *peer)
{
    for (struct listener *listener; (listener = LIST_POP(&peer->listeners, struct listener, in_peer));) {
        scheduler_cancel(&peer->loop->thread_context.scheduler, &listener->resume);
        event_free(listener->readable);
        socket_close(listener->descriptor);
        peer->loop->descriptor_count--;
        free(listener);
    }
}
