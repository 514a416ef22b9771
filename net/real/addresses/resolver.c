#include "net/real/addresses/resolver.h"

#include "net/real/real_peer.h"

#include <ares.h>
#include <event2/event.h>
#include <pthread.h>
#include <stdlib.h>
#include <strings.h>

#define LOOKUP_TIMEOUT_NS (10 * NS_PER_S)
// The second try waits twice as long. So a silent server is reported within the 5 s that a call of the DHT waits.
#define FIRST_TRY_TIMEOUT_MS 1500
#define TRIES_PER_SERVER 2

// The client exists only while a lookup is awaited, so that later lookups see changes to the system's configuration.
struct dns_client {
    struct loop *loop;
    ares_channel channel;
    int open_status; // without ARES_SUCCESS there is no channel
    struct list sockets;
    struct task retry;
    size_t awaited_lookups;
};

struct dns_socket {
    struct list link;
    struct event *event;
};

// c-ares cannot drop a single query. So a lookup is freed once c-ares has answered and the caller has been told, in
// either order.
struct lookup {
    struct real_peer *peer;
    struct multiaddr name;
    handle deadline; // an answer cancels this timer; either way, its callback reports to the caller
    bool is_answered, is_reported;
    int status;
    struct buffer addresses;
    resolved_fn *done;
    void *context;
};

static void schedule_retry(struct dns_client *client)
{
    struct timeval delay;
    if (ares_timeout(client->channel, NULL, &delay))
        scheduler_after(&client->loop->thread_context.scheduler, &client->retry,
                        delay.tv_sec * NS_PER_S + delay.tv_usec * NS_PER_US);
    else
        scheduler_cancel(&client->loop->thread_context.scheduler, &client->retry);
}

static void retry(struct task *task)
{
    struct dns_client *client = CONTAINER_OF(task, struct dns_client, retry);
    ares_process_fd(client->channel, ARES_SOCKET_BAD, ARES_SOCKET_BAD);
    schedule_retry(client);
}

static void on_socket_ready(evutil_socket_t descriptor, short what, void *context)
{
    struct dns_client *client = context;
    ares_process_fd(client->channel, what & EV_READ ? descriptor : ARES_SOCKET_BAD,
                    what & EV_WRITE ? descriptor : ARES_SOCKET_BAD);
    schedule_retry(client);
}

// c-ares asks for neither reads nor writes before it closes a socket.
static void watch_socket(void *context, ares_socket_t descriptor, int reads, int writes)
{
    struct dns_client *client = context;
    LIST_EACH (socket, &client->sockets, struct dns_socket, link) {
        if (event_get_fd(socket->event) == descriptor) {
            list_remove(&socket->link);
            event_free(socket->event);
            free(socket);
        }
    }
    if (!reads && !writes)
        return;
    struct dns_socket *socket = NEW(struct dns_socket);
    short what = (short)(EV_PERSIST | (reads ? EV_READ : 0) | (writes ? EV_WRITE : 0));
    socket->event = event_new(client->loop->events, descriptor, what, on_socket_ready, client);
    event_add(socket->event, NULL);
    list_append(&client->sockets, &socket->link);
}

static void set_up_library(void)
{
    ares_library_init(ARES_LIB_INIT_ALL);
}

static struct dns_client *open_client(const struct resolver *resolver, struct loop *loop)
{
    static pthread_once_t once = PTHREAD_ONCE_INIT;
    pthread_once(&once, set_up_library);
    struct dns_client *client = NEW(struct dns_client);
    client->loop = loop;
    client->retry.run = retry;
    list_init(&client->sockets);
    struct ares_options options = {.timeout = FIRST_TRY_TIMEOUT_MS,
                                   .tries = TRIES_PER_SERVER,
                                   .udp_port = resolver->server_port,
                                   .tcp_port = resolver->server_port,
                                   .lookups = (char *)"fb", // the hosts file, and then the servers
                                   .sock_state_cb = watch_socket,
                                   .sock_state_cb_data = client,
                                   .resolvconf_path = (char *)resolver->config_path};
    int given = ARES_OPT_TIMEOUTMS | ARES_OPT_TRIES | ARES_OPT_SOCK_STATE_CB |
                (resolver->server_port ? ARES_OPT_UDP_PORT | ARES_OPT_TCP_PORT : 0) |
                (resolver->config_path ? ARES_OPT_RESOLVCONF | ARES_OPT_LOOKUPS : 0);
    client->open_status = ares_init_options(&client->channel, &options, given);
    return client;
}

// Destroying the channel completes the queries that nobody waits for any more, and closes the sockets.
static void close_client(struct dns_client *client)
{
    if (client->open_status == ARES_SUCCESS)
        ares_destroy(client->channel);
    scheduler_cancel(&client->loop->thread_context.scheduler, &client->retry);
    free(client);
}

static void free_lookup(struct lookup *lookup)
{
    buffer_free(&lookup->addresses);
    free(lookup);
}

static void add_address(struct lookup *lookup, struct multiaddr address)
{
    address.port = lookup->name.port;
    if (lookup->name.kind != (address.kind == HOST_IP4 ? HOST_DNS6 : HOST_DNS4))
        address_list_add(&lookup->addresses, &address, ADDRESS_LIST_MAX);
}

static void set_answered(struct lookup *lookup, int status)
{
    lookup->is_answered = true;
    lookup->status = status == ARES_SUCCESS && lookup->addresses.size == 0 ? ARES_ENODATA : status;
    if (lookup->is_reported)
        free_lookup(lookup);
    else
        world_cancel(&lookup->peer->core.world, lookup->deadline);
}

static void on_answer(void *context, int status, int timeouts, struct ares_addrinfo *found)
{
    (void)timeouts;
    struct multiaddr address;
    for (const struct ares_addrinfo_node *each = found ? found->nodes : NULL; each; each = each->ai_next)
        if (multiaddr_from_socket(&address, each->ai_addr))
            add_address(context, address);
    if (found)
        ares_freeaddrinfo(found);
    set_answered(context, status);
}

// Returns false, with the reason, if the lookup has found nothing.
static bool check_answer(const struct lookup *lookup, struct error *error)
{
    enum host_kind kind = lookup->name.kind;
    switch (lookup->is_answered ? lookup->status : ARES_ETIMEOUT) {
    case ARES_SUCCESS:
        return true;
    case ARES_ENOTFOUND:
        return FAIL(error, "DNS does not know that name");
    case ARES_ENODATA:
        return FAIL(error, "that name has no %s address",
                    kind == HOST_DNS4   ? "IPv4"
                    : kind == HOST_DNS6 ? "IPv6"
                                        : "IP");
    case ARES_ETIMEOUT:
        return FAIL(error, "no DNS server answered in time");
    case ARES_ECONNREFUSED:
    case ARES_ESERVFAIL:
    case ARES_EREFUSED:
        return FAIL(error, "every DNS server is unreachable, has failed or refuses to answer");
    default:
        return FAIL(error, "the DNS lookup has failed: %s", ares_strerror(lookup->status));
    }
}

static void report(void *context, enum failure failure)
{
    struct lookup *lookup = context;
    struct resolver *resolver = &lookup->peer->resolver;
    struct error error;
    bool is_found =
        failure == FAILURE_STOPPED ? FAIL(&error, "%s", outcome_of(failure).detail) : check_answer(lookup, &error);
    lookup->done(lookup->context, &lookup->name, is_found ? buffer_span(&lookup->addresses) : (struct span){0},
                 is_found ? NULL : error.message);
    lookup->is_reported = true;
    if (lookup->is_answered)
        free_lookup(lookup);
    if (--resolver->client->awaited_lookups == 0) {
        close_client(resolver->client);
        resolver->client = NULL;
    }
}

void resolver_start(struct real_peer *peer, const struct multiaddr *name, resolved_fn *done, void *context)
{
    struct resolver *resolver = &peer->resolver;
    if (!resolver->client)
        resolver->client = open_client(resolver, peer->loop);
    struct dns_client *client = resolver->client;
    client->awaited_lookups++;
    struct lookup *lookup = NEW(struct lookup);
    *lookup = (struct lookup){.peer = peer, .name = *name, .done = done, .context = context};
    lookup->deadline =
        world_after(&peer->core.world, resolver->timeout_ns ? resolver->timeout_ns : LOOKUP_TIMEOUT_NS, report, lookup);
    // localhost is always loopback (RFC 6761). c-ares 1.18 knows that too, but leaks memory if the hosts file lacks it.
    if (strcasecmp((const char *)name->host, "localhost") == 0) {
        add_address(lookup, (struct multiaddr){HOST_IP4, .host = {127, 0, 0, 1}});
        add_address(lookup, (struct multiaddr){HOST_IP6, .host = {[15] = 1}});
        set_answered(lookup, ARES_SUCCESS);
        return;
    }
    if (client->open_status != ARES_SUCCESS) {
        set_answered(lookup, client->open_status);
        return;
    }
    struct ares_addrinfo_hints wanted = {.ai_flags = ARES_AI_ENVHOSTS, .ai_socktype = SOCK_STREAM};
    if (name->kind != HOST_DNS)
        wanted.ai_family = name->kind == HOST_DNS4 ? AF_INET : AF_INET6;
    ares_getaddrinfo(client->channel, (const char *)name->host, NULL, &wanted, on_answer, lookup);
    schedule_retry(client);
}
