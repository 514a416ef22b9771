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
// For rank 0's verdict to arrive after its own deadline.
#define VERDICT_GRACE_NS (5 * NS_PER_S)
#define NAMED_RANKS_MAX 16

struct caller {
    int socket;
    struct buffer line;
};

struct reception {
    const struct launch *launch;
    const char *purpose;
    struct meeting *meeting;
    ARRAY(struct caller) callers; // that have not yet said who they are
    uint32_t missing;
};

static int milliseconds_until(int64_t deadline_ns)
{
    return (int)MIN(MAX((deadline_ns - machine_monotonic_ns()) / NS_PER_MS + 1, 0), INT32_MAX);
}

static void send_line(int socket, json_t *note)
{
    struct buffer line = {0};
    json_append(&line, note);
    buffer_append_byte(&line, '\n');
    send(socket, line.data, line.size, MSG_NOSIGNAL); // a new socket has room; if the other has gone, a read says so
    buffer_free(&line);
    json_decref(note);
}

// Byte by byte, since what follows the line is the run's. False while more may come; `*note` is NULL for anything but
// JSON.
static bool read_line(struct caller *caller, json_t **note)
{
    uint8_t byte = 0;
    ssize_t count;
    while ((count = recv(caller->socket, &byte, 1, 0)) == 1 && byte != '\n' && caller->line.size < LINE_MAX_BYTES)
        buffer_append_byte(&caller->line, byte);
    if (count < 0 && errno == EAGAIN)
        return false;
    *note = json_loads(buffer_text(&caller->line), 0, NULL);
    buffer_free(&caller->line);
    return true;
}

// False for loopback.
static bool name_own_end(int socket, char host[INET6_ADDRSTRLEN])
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

// -1 on failure, with errno set.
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

// Only at the given address if that is one of this machine's. A name may well mean loopback here and something else to
// the others, so for a name it listens everywhere.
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

// Takes the socket. Whatever is no rank at all, such as a port scan, is dropped without harm.
static bool admit(struct reception *reception, int socket, json_t *hello, struct error *error)
{
    json_int_t rank, count;
    const char *purpose, *machine;
    bool is_rank = json_unpack(hello, "{s:I, s:I, s:s, s:s}", "rank", &rank, "of", &count, "purpose", &purpose,
                               "machine", &machine) == 0;
    if (!is_rank) {
        close(socket);
        return true;
    }
    if (count != reception->launch->rank_count || rank < 1 || rank >= count) {
        error_set(error, "rank %lld of %lld came to a run of %u ranks; another job may be using this port", rank, count,
                  reception->launch->rank_count);
    } else if (reception->meeting->sockets[rank] >= 0) {
        error_set(error, "rank %lld came twice; another job may be using this port", rank);
    } else if (strcmp(purpose, reception->purpose) != 0) {
        error_set(error, "rank %lld has another scenario, seed, --security or version of Apiary than rank 0", rank);
    } else {
        reception->meeting->sockets[rank] = socket;
        json_array_set_new(reception->meeting->machines, (size_t)rank, json_string(machine));
        reception->missing--;
        return true;
    }
    send_line(socket, json_pack("{s:o}", "refused", json_text(error->message)));
    close(socket);
    return false;
}

static bool serve_callers(struct reception *reception, int listener, int64_t deadline_ns, struct error *error)
{
    size_t count = reception->callers.count;
    struct pollfd *waits = NEW_ARRAY(struct pollfd, count + 1);
    for (size_t i = 0; i <= count; i++)
        waits[i] = (struct pollfd){i < count ? reception->callers.items[i].socket : listener, POLLIN};
    bool going = poll(waits, count + 1, milliseconds_until(deadline_ns)) >= 0 ||
                 FAIL(error, "rank 0 was interrupted while it waited for the others");
    for (size_t i = count; going && i-- > 0;) {
        struct caller *caller = &reception->callers.items[i];
        json_t *hello;
        if (!waits[i].revents || !read_line(caller, &hello))
            continue;
        going = admit(reception, caller->socket, hello, error);
        json_decref(hello);
        *caller = reception->callers.items[--reception->callers.count];
    }
    free(waits);
    for (int socket; (socket = accept4(listener, NULL, NULL, SOCK_NONBLOCK | SOCK_CLOEXEC)) >= 0;)
        *ARRAY_APPEND(reception->callers) = (struct caller){socket};
    return going;
}

static bool name_missing(const struct reception *reception, struct error *error)
{
    const struct launch *launch = reception->launch;
    error_set(error, "rank%s", reception->missing > 1 ? "s" : "");
    for (uint32_t rank = 1, named = 0; rank < launch->rank_count && named < NAMED_RANKS_MAX; rank++)
        if (reception->meeting->sockets[rank] < 0)
            error_append(error, "%s %u", named++ ? "," : "", rank);
    if (reception->missing > NAMED_RANKS_MAX)
        error_append(error, " and %u more", reception->missing - NAMED_RANKS_MAX);
    error_append(error, " of %u did not arrive at %s:%u within %s (--rank_timeout)", launch->rank_count, launch->host,
                 launch->port, unit_format(UNIT_SECONDS, launch->timeout_s).text);
    return false;
}

static bool receive(struct meeting *meeting, const struct launch *launch, const char *purpose, struct error *error)
{
    struct reception reception = {launch, purpose, meeting, .missing = launch->rank_count - 1};
    int64_t deadline_ns = machine_monotonic_ns() + to_ns(launch->timeout_s);
    int listener = open_listener(launch, error);
    if (listener < 0)
        return false;
    bool going = true;
    while (going && reception.missing > 0)
        going = machine_monotonic_ns() < deadline_ns ? serve_callers(&reception, listener, deadline_ns, error)
                                                     : name_missing(&reception, error);
    close(listener);
    for (size_t i = 0; i < reception.callers.count; i++) {
        close(reception.callers.items[i].socket);
        buffer_free(&reception.callers.items[i].line);
    }
    free(reception.callers.items);
    for (uint32_t rank = 1; going && rank < launch->rank_count; rank++)
        if (name_own_end(meeting->sockets[rank], meeting->host))
            break;
    for (uint32_t rank = 1; rank < launch->rank_count; rank++)
        if (meeting->sockets[rank] >= 0)
            send_line(meeting->sockets[rank], json_pack("{s:o}", going ? "welcome" : "refused",
                                                        json_text(going ? meeting->host : error->message)));
    return going;
}

// -1 on failure, with errno set.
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
    // A socket that dials a closed port of its own machine can be given that very port, and meet itself.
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

// Rank 0 may not be listening yet.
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

static bool visit(struct meeting *meeting, const struct launch *launch, const char *purpose, struct error *error)
{
    struct caller lead = {meeting->sockets[0] = dial(launch, error)};
    if (lead.socket < 0)
        return false;
    send_line(lead.socket, json_pack("{s:i, s:i, s:s, s:O}", "rank", (int)launch->rank, "of", (int)launch->rank_count,
                                     "purpose", purpose, "machine", json_array_get(meeting->machines, launch->rank)));
    int64_t deadline_ns = machine_monotonic_ns() + to_ns(launch->timeout_s) + VERDICT_GRACE_NS;
    json_t *verdict = NULL;
    while (poll(&(struct pollfd){lead.socket, POLLIN}, 1, milliseconds_until(deadline_ns)) > 0 &&
           !read_line(&lead, &verdict))
        continue;
    buffer_free(&lead.line);
    const char *welcome = json_text_at(verdict, "welcome"), *refusal = json_text_at(verdict, "refused");
    // Who came over loopback is on rank 0's machine.
    if (welcome && !name_own_end(lead.socket, meeting->host))
        snprintf(meeting->host, sizeof meeting->host, "%s", welcome);
    if (refusal)
        error_set(error, "%s", refusal);
    else if (!welcome)
        error_set(error, "whatever listens at %s:%u did not answer as rank 0 does", launch->host, launch->port);
    json_decref(verdict);
    return welcome != NULL;
}

bool rendezvous(struct meeting *meeting, const struct launch *launch, const char *purpose, struct error *error)
{
    *meeting = (struct meeting){NEW_ARRAY(int, launch->rank_count), json_array()};
    struct buffer machine = {0};
    machine_describe(&machine);
    machine_raise_descriptor_limit();
    for (uint32_t rank = 0; rank < launch->rank_count; rank++) {
        meeting->sockets[rank] = -1;
        json_array_append_new(meeting->machines, json_text(rank == launch->rank ? buffer_text(&machine) : NULL));
    }
    buffer_free(&machine);
    if (launch->rank == 0 ? receive(meeting, launch, purpose, error) : visit(meeting, launch, purpose, error))
        return true;
    for (uint32_t rank = 0; rank < launch->rank_count; rank++)
        if (meeting->sockets[rank] >= 0)
            close(meeting->sockets[rank]);
    free(meeting->sockets);
    json_decref(meeting->machines);
    return false;
}
