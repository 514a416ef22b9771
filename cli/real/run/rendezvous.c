#include "cli/real/run/rendezvous.h"

#include "base/files.h"
#include "base/json.h"
#include "base/machine.h"
#include "net/real/addresses/multiaddr.h"

#include <arpa/inet.h>
#include <errno.h>
#include <netdb.h>
#include <netinet/tcp.h>
#include <poll.h>
#include <stdio.h>
#include <stdlib.h>
#include <unistd.h>

#define LINE_MAX_BYTES 4096
#define REDIAL_MS 50
#define CONNECT_MS 3000
// The other ranks wait this much longer than rank 0, so that they get its answer even after its timeout.
#define ANSWER_GRACE_NS (5 * NS_PER_S)
#define NAMED_RANKS_MAX 16

struct line_reader {
    int socket;
    struct buffer line;
};

struct rendezvous_server {
    const struct launch *launch;
    const char *run_digest;
    struct rank_connections *connections;
    ARRAY(struct line_reader) pending; // accepted connections that have not yet sent their hello
    uint32_t missing;
};

static int milliseconds_until(int64_t deadline_ns)
{
    return (int)MIN(MAX((deadline_ns - machine_monotonic_ns()) / NS_PER_MS + 1, 0), INT32_MAX);
}

static void send_line(int socket, json_t *message)
{
    struct buffer line = {0};
    json_append(&line, message);
    buffer_append_byte(&line, '\n');
    send(socket, line.data, line.size, MSG_NOSIGNAL); // a new socket has room, and a read reports a lost rank
    buffer_free(&line);
    json_decref(message);
}

// Reads byte by byte, because whatever follows the line belongs to the rank_link. Returns false while the line is
// incomplete. `*message` is NULL if the line is not JSON.
static bool read_line(struct line_reader *reader, json_t **message)
{
    uint8_t byte = 0;
    ssize_t count;
    while ((count = recv(reader->socket, &byte, 1, 0)) == 1 && byte != '\n' && reader->line.size < LINE_MAX_BYTES)
        buffer_append_byte(&reader->line, byte);
    if (count < 0 && errno == EAGAIN)
        return false;
    *message = json_loads(buffer_text(&reader->line), 0, NULL);
    buffer_free(&reader->line);
    return true;
}

// Writes the socket's local IP address to `host`. Returns false if that is a loopback address.
static bool get_local_address(int socket, char host[INET6_ADDRSTRLEN])
{
    union socket_address own = {0};
    socklen_t size = sizeof own;
    getsockname(socket, &own.any, &size);
    if (own.any.sa_family == AF_INET6 && !IN6_IS_ADDR_V4MAPPED(&own.ip6.sin6_addr)) {
        inet_ntop(AF_INET6, &own.ip6.sin6_addr, host, INET6_ADDRSTRLEN);
        return !IN6_IS_ADDR_LOOPBACK(&own.ip6.sin6_addr);
    }
    const uint8_t *ip4 = own.any.sa_family == AF_INET6 ? own.ip6.sin6_addr.s6_addr + 12 : (uint8_t *)&own.ip4.sin_addr;
    inet_ntop(AF_INET, ip4, host, INET6_ADDRSTRLEN);
    return ip4[0] != IN_LOOPBACKNET;
}

static int open_socket(int family)
{
    int on = 1, descriptor = socket(family, SOCK_STREAM | SOCK_NONBLOCK | SOCK_CLOEXEC, 0);
    if (descriptor >= 0) {
        setsockopt(descriptor, SOL_SOCKET, SO_REUSEADDR, &on, sizeof on);
        setsockopt(descriptor, IPPROTO_TCP, TCP_NODELAY, &on, sizeof on);
    }
    return descriptor;
}

static struct addrinfo *resolve(const char *host, uint16_t port, int family, int flags, struct error *error)
{
    char service[8];
    snprintf(service, sizeof service, "%u", port);
    struct addrinfo *found, wanted = {.ai_flags = flags, .ai_family = family, .ai_socktype = SOCK_STREAM};
    int code = getaddrinfo(host, service, &wanted, &found);
    if (code != 0)
        error_set(error, "%s", gai_strerror(code));
    return code == 0 ? found : NULL;
}

// Frees `address`, which may be NULL. Returns the listening socket, or -1 with errno set.
static int listen_at(struct addrinfo *address)
{
    errno = EADDRNOTAVAIL;
    int off = 0, descriptor = address ? open_socket(address->ai_family) : -1;
    if (descriptor >= 0 && address->ai_family == AF_INET6)
        setsockopt(descriptor, IPPROTO_IPV6, IPV6_V6ONLY, &off, sizeof off);
    bool listens = descriptor >= 0 && bind(descriptor, address->ai_addr, address->ai_addrlen) == 0 &&
                   listen(descriptor, SOMAXCONN) == 0;
    int cause = errno;
    if (address)
        freeaddrinfo(address);
    if (!listens && descriptor >= 0)
        close(descriptor);
    errno = cause;
    return listens ? descriptor : -1;
}

// Listens only at the given address if that is an IP address of this machine. Otherwise listens on all interfaces: a
// host name may resolve to loopback here and to another address for the other ranks.
static int open_listener(const struct launch *launch, struct error *error)
{
    const char *host = strcmp(launch->host, "localhost") == 0 ? "127.0.0.1" : launch->host;
    int listener = listen_at(resolve(host, launch->port, AF_UNSPEC, AI_NUMERICHOST, error));
    if (listener < 0 && errno == EADDRNOTAVAIL)
        listener = listen_at(resolve(NULL, launch->port, AF_INET6, AI_PASSIVE, error));
    if (listener < 0 && (errno == EAFNOSUPPORT || errno == EADDRNOTAVAIL))
        listener = listen_at(resolve(NULL, launch->port, AF_INET, AI_PASSIVE, error));
    if (listener < 0)
        error_set(error, "rank 0 cannot listen at port %u: %s", launch->port, strerror(errno));
    return listener;
}

// Checks a rank's hello, and takes ownership of the socket. A connection that is not from a rank, such as a port scan,
// is closed without failing the rendezvous.
static bool accept_rank(struct rendezvous_server *server, int socket, json_t *hello, struct error *error)
{
    json_int_t rank, count;
    const char *run_digest, *machine;
    bool is_rank = json_unpack(hello, "{s:I, s:I, s:s, s:s}", "rank", &rank, "of", &count, "purpose", &run_digest,
                               "machine", &machine) == 0;
    if (!is_rank) {
        close(socket);
        return true;
    }
    if (count != server->launch->rank_count || rank < 1 || rank >= count) {
        error_set(error, "rank %lld of %lld came to a run of %u ranks; another job may be using this port", rank, count,
                  server->launch->rank_count);
    } else if (server->connections->sockets[rank] >= 0) {
        error_set(error, "rank %lld came twice; another job may be using this port", rank);
    } else if (strcmp(run_digest, server->run_digest) != 0) {
        error_set(error, "rank %lld has another scenario, seed, --security or version of Apiary than rank 0", rank);
    } else {
        server->connections->sockets[rank] = socket;
        json_array_set_new(server->connections->machines, (size_t)rank, json_string(machine));
        server->missing--;
        return true;
    }
    send_line(socket, json_pack("{s:o}", "refused", json_text(error->message)));
    close(socket);
    return false;
}

static bool poll_connections(struct rendezvous_server *server, int listener, int64_t deadline_ns, struct error *error)
{
    size_t count = server->pending.count;
    struct pollfd *waits = NEW_ARRAY(struct pollfd, count + 1);
    for (size_t i = 0; i <= count; i++)
        waits[i] = (struct pollfd){i < count ? server->pending.items[i].socket : listener, POLLIN};
    bool ok = poll(waits, count + 1, milliseconds_until(deadline_ns)) >= 0 ||
              FAIL(error, "rank 0 was interrupted while it waited for the others");
    for (size_t i = count; ok && i-- > 0;) {
        struct line_reader *reader = &server->pending.items[i];
        json_t *hello;
        if (!waits[i].revents || !read_line(reader, &hello))
            continue;
        ok = accept_rank(server, reader->socket, hello, error);
        json_decref(hello);
        *reader = server->pending.items[--server->pending.count];
    }
    free(waits);
    for (int socket; (socket = accept4(listener, NULL, NULL, SOCK_NONBLOCK | SOCK_CLOEXEC)) >= 0;)
        *ARRAY_APPEND(server->pending) = (struct line_reader){socket};
    return ok;
}

static bool report_missing_ranks(const struct rendezvous_server *server, struct error *error)
{
    const struct launch *launch = server->launch;
    error_set(error, "rank%s", server->missing > 1 ? "s" : "");
    for (uint32_t rank = 1, named = 0; rank < launch->rank_count && named < NAMED_RANKS_MAX; rank++)
        if (server->connections->sockets[rank] < 0)
            error_append(error, "%s %u", named++ ? "," : "", rank);
    if (server->missing > NAMED_RANKS_MAX)
        error_append(error, " and %u more", server->missing - NAMED_RANKS_MAX);
    error_append(error, " of %u did not arrive at %s:%u within %s (--rank_timeout)", launch->rank_count, launch->host,
                 launch->port, unit_format(UNIT_SECONDS, launch->timeout_s).text);
    return false;
}

static bool wait_for_ranks(struct rank_connections *connections, const struct launch *launch, const char *run_digest,
                           struct error *error)
{
    struct rendezvous_server server = {launch, run_digest, connections, .missing = launch->rank_count - 1};
    int64_t deadline_ns = machine_monotonic_ns() + to_ns(launch->timeout_s);
    int listener = open_listener(launch, error);
    if (listener < 0)
        return false;
    bool ok = true;
    while (ok && server.missing > 0)
        ok = machine_monotonic_ns() < deadline_ns ? poll_connections(&server, listener, deadline_ns, error)
                                                  : report_missing_ranks(&server, error);
    close(listener);
    for (size_t i = 0; i < server.pending.count; i++) {
        close(server.pending.items[i].socket);
        buffer_free(&server.pending.items[i].line);
    }
    free(server.pending.items);
    for (uint32_t rank = 1; ok && rank < launch->rank_count; rank++)
        if (get_local_address(connections->sockets[rank], connections->host))
            break;
    for (uint32_t rank = 1; rank < launch->rank_count; rank++)
        if (connections->sockets[rank] >= 0)
            send_line(connections->sockets[rank], json_pack("{s:o}", ok ? "welcome" : "refused",
                                                            json_text(ok ? connections->host : error->message)));
    return ok;
}

// Returns the connected socket, or -1 with errno set.
static int connect_to(const struct addrinfo *address)
{
    int descriptor = open_socket(address->ai_family), cause = ETIMEDOUT;
    if (descriptor < 0)
        return -1;
    socklen_t size = sizeof cause;
    int ready = connect(descriptor, address->ai_addr, address->ai_addrlen) == 0 || errno == EINPROGRESS
                    ? poll(&(struct pollfd){descriptor, POLLOUT}, 1, CONNECT_MS)
                    : -1;
    if (ready < 0 || (ready > 0 && getsockopt(descriptor, SOL_SOCKET, SO_ERROR, &cause, &size) != 0))
        cause = errno;
    // A socket that dials a closed port on its own machine can be given that very port, and so connect to itself.
    union socket_address own = {0}, other = {0};
    socklen_t own_size = sizeof own, other_size = sizeof other;
    if (cause == 0 && getsockname(descriptor, &own.any, &own_size) == 0 &&
        getpeername(descriptor, &other.any, &other_size) == 0 &&
        span_equal(span_of(&own, own_size), span_of(&other, other_size)))
        cause = ECONNREFUSED;
    if (cause != 0)
        close(descriptor);
    errno = cause;
    return cause == 0 ? descriptor : -1;
}

// Retries until the timeout, since rank 0 may not be listening yet.
static int dial(const struct launch *launch, struct error *error)
{
    int64_t deadline_ns = machine_monotonic_ns() + to_ns(launch->timeout_s);
    int socket = -1;
    do {
        struct addrinfo *found = resolve(launch->host, launch->port, AF_UNSPEC, 0, error);
        for (const struct addrinfo *address = found; address && socket < 0; address = address->ai_next)
            if ((socket = connect_to(address)) < 0)
                error_set(error, "%s", strerror(errno));
        if (found)
            freeaddrinfo(found);
    } while (socket < 0 && machine_monotonic_ns() < deadline_ns && poll(NULL, 0, REDIAL_MS) == 0);
    if (socket < 0)
        error_prefix(error, "rank %u did not find rank 0 at %s:%u within %s (--rank_timeout)", launch->rank,
                     launch->host, launch->port, unit_format(UNIT_SECONDS, launch->timeout_s).text);
    return socket;
}

static bool join_rank_zero(struct rank_connections *connections, const struct launch *launch, const char *run_digest,
                           struct error *error)
{
    struct line_reader rank_zero = {connections->sockets[0] = dial(launch, error)};
    if (rank_zero.socket < 0)
        return false;
    send_line(rank_zero.socket,
              json_pack("{s:i, s:i, s:s, s:O}", "rank", (int)launch->rank, "of", (int)launch->rank_count, "purpose",
                        run_digest, "machine", json_array_get(connections->machines, launch->rank)));
    int64_t deadline_ns = machine_monotonic_ns() + to_ns(launch->timeout_s) + ANSWER_GRACE_NS;
    json_t *answer = NULL;
    while (poll(&(struct pollfd){rank_zero.socket, POLLIN}, 1, milliseconds_until(deadline_ns)) > 0 &&
           !read_line(&rank_zero, &answer))
        continue;
    buffer_free(&rank_zero.line);
    const char *welcome = json_text_at(answer, "welcome"), *refusal = json_text_at(answer, "refused");
    // A rank that connected over loopback is on rank 0's machine, and so uses rank 0's address.
    if (welcome && !get_local_address(rank_zero.socket, connections->host))
        snprintf(connections->host, sizeof connections->host, "%s", welcome);
    if (refusal)
        error_set(error, "%s", refusal);
    else if (!welcome)
        error_set(error, "whatever listens at %s:%u did not answer as rank 0 does", launch->host, launch->port);
    json_decref(answer);
    return welcome != NULL;
}

bool rendezvous(struct rank_connections *connections, const struct launch *launch, const char *run_digest,
                struct error *error)
{
    *connections = (struct rank_connections){NEW_ARRAY(int, launch->rank_count), json_array()};
    struct buffer machine = {0};
    machine_describe(&machine);
    machine_raise_descriptor_limit();
    for (uint32_t rank = 0; rank < launch->rank_count; rank++) {
        connections->sockets[rank] = -1;
        json_array_append_new(connections->machines, json_text(rank == launch->rank ? buffer_text(&machine) : NULL));
    }
    buffer_free(&machine);
    if (launch->rank == 0 ? wait_for_ranks(connections, launch, run_digest, error)
                          : join_rank_zero(connections, launch, run_digest, error))
        return true;
    for (uint32_t rank = 0; rank < launch->rank_count; rank++)
        if (connections->sockets[rank] >= 0)
            close(connections->sockets[rank]);
    free(connections->sockets);
    json_decref(connections->machines);
    return false;
}
