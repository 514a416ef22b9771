#include "tests/support/name_server.h"

#include "base/arena.h"
#include "base/thread.h"
#include "net/real/addresses/multiaddr.h"
#include "tests/support/vectors.h"

#include <arpa/nameser.h>
#include <poll.h>
#include <sys/eventfd.h>
#include <unistd.h>

static struct {
    int datagrams, listener, stop_event;
    pthread_t thread;
    struct buffer asked;
    bool has_dropped_one;
} server;

// Turns the query into its answer in place (RFC 1035, 4.1). Returns the answer's size, or 0 to send none.
static size_t answer(uint8_t *message, bool is_over_tcp)
{
    char name[NS_MAXDNAME] = "";
    size_t size = NS_HFIXEDSZ;
    for (size_t length = 0; message[size]; size += 1 + message[size])
        length += (size_t)sprintf(name + length, "%s%.*s", length ? "." : "", message[size], message + size + 1);
    uint8_t type = message[size + 2];
    size += 1 + NS_QFIXEDSZ;
    buffer_print(&server.asked, "%s ", name);
    bool is_ours = strrchr(name, '.') && strcmp(strrchr(name, '.'), ".test") == 0;
    name[is_ours ? strcspn(name, ".") : 0] = '\0';
    bool is_slow = strcmp(name, "slow") == 0, is_long = strcmp(name, "long") == 0, is_both = strcmp(name, "both") == 0;
    bool has_ip4 = is_both || is_slow || is_long || strcmp(name, "four") == 0;
    bool has_ip6 = is_both || strcmp(name, "six") == 0, is_truncated = is_long && !is_over_tcp;
    if (strcmp(name, "silent") == 0 || (is_slow && !server.has_dropped_one)) {
        server.has_dropped_one |= is_slow;
        return 0;
    }
    message[2] = is_truncated ? 0x83 : 0x81;
    message[3] = 0x80 | (has_ip4 || has_ip6             ? ns_r_noerror
                         : strcmp(name, "failing") == 0 ? ns_r_servfail
                                                        : ns_r_nxdomain);
    memset(message + 6, 0, 6);
    if (is_truncated || !(type == ns_t_a ? has_ip4 : has_ip6))
        return size;
    message[7] = 1;
    uint8_t length = type == ns_t_a ? NS_INADDRSZ : NS_IN6ADDRSZ;
    const uint8_t record[] = {0xc0, NS_HFIXEDSZ, 0, type, 0, ns_c_in, 0, 0, 0, 0, 0, length};
    memcpy(message + size, record, sizeof record);
    memcpy(message + size + sizeof record, type == ns_t_a ? (const uint8_t[]){127, 0, 0, 1} : in6addr_loopback.s6_addr,
           length);
    return size + sizeof record + length;
}

static void answer_datagram(void)
{
    uint8_t message[NS_PACKETSZ] = {0};
    union socket_address from;
    socklen_t from_size = sizeof from;
    size_t size =
        recvfrom(server.datagrams, message, sizeof message, 0, &from.any, &from_size) > 0 ? answer(message, false) : 0;
    if (size)
        sendto(server.datagrams, message, size, 0, &from.any, from_size);
}

static void answer_connection(void)
{
    uint8_t message[2 + NS_PACKETSZ] = {0};
    int connection = accept4(server.listener, NULL, NULL, SOCK_CLOEXEC);
    while (recv(connection, message, 2, MSG_WAITALL) == 2 &&
           recv(connection, message + 2, message[1], MSG_WAITALL) > 0) {
        message[1] = (uint8_t)answer(message + 2, true);
        send(connection, message, 2 + (size_t)message[1], MSG_NOSIGNAL);
    }
    close(connection);
}

static void *serve(void *context)
{
    struct pollfd waits[] = {{server.datagrams, POLLIN}, {server.listener, POLLIN}, {server.stop_event, POLLIN}};
    while (poll(waits, COUNT_OF(waits), -1) > 0 && (waits[0].revents || !waits[2].revents)) {
        if (waits[0].revents)
            answer_datagram();
        if (waits[1].revents)
            answer_connection();
    }
    return context;
}

uint16_t name_server_start(void)
{
    union socket_address address;
    // The port that is free for TCP may be taken for UDP.
    for (;;) {
        address.ip4 = (struct sockaddr_in){.sin_family = AF_INET, .sin_addr.s_addr = htonl(INADDR_LOOPBACK)};
        socklen_t size = sizeof address.ip4;
        server.listener = socket(AF_INET, SOCK_STREAM | SOCK_CLOEXEC, 0);
        server.datagrams = socket(AF_INET, SOCK_DGRAM | SOCK_CLOEXEC, 0);
        cr_assert(server.datagrams >= 0 && bind(server.listener, &address.any, size) == 0 &&
                  listen(server.listener, 1) == 0 && getsockname(server.listener, &address.any, &size) == 0);
        if (bind(server.datagrams, &address.any, size) == 0)
            break;
        close(server.listener);
        close(server.datagrams);
    }
    server.stop_event = eventfd(0, EFD_CLOEXEC);
    thread_start(&server.thread, "name-server", serve, NULL);
    return ntohs(address.ip4.sin_port);
}

const char *name_server_stop(void)
{
    eventfd_write(server.stop_event, 1);
    pthread_join(server.thread, NULL);
    close(server.stop_event);
    close(server.listener);
    close(server.datagrams);
    const char *asked = arena_print(&test_arena, "%s", buffer_text(&server.asked));
    buffer_free(&server.asked);
    return asked;
}
