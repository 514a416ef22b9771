// Tests how much may wait in a socket, for the rate at which the socket takes it.
#include "net/real/loop/send_limit.h"

#include <criterion/criterion.h>
#include <netinet/in.h>
#include <netinet/tcp.h>
#include <unistd.h>

static size_t option_of(int descriptor, int name)
{
    int value = 0;
    cr_assert_eq(getsockopt(descriptor, IPPROTO_TCP, name, &value, &(socklen_t){sizeof value}), 0);
    return (size_t)value;
}

Test(send_limit, it_follows_the_rate_down_and_up_and_ignores_small_messages)
{
    struct send_limit limit;
    int descriptor = socket(AF_INET, SOCK_STREAM, 0);
    send_limit_init(&limit, descriptor);
    for (int i = 0; i < 10000; i++)
        send_limit_count(&limit, descriptor, 1000, false);
    cr_assert_eq(option_of(descriptor, TCP_NOTSENT_LOWAT), 16 * KIB);
    limit.full_ns = 2 * NS_PER_S;
    send_limit_count(&limit, descriptor, 100000, false);
    cr_assert_float_eq((double)option_of(descriptor, TCP_NOTSENT_LOWAT), 5000, 1);
    cr_assert_eq(option_of(descriptor, TCP_USER_TIMEOUT), 900000);
    for (size_t written_bytes = 0; written_bytes < 512 * KIB; written_bytes += limit.bytes)
        send_limit_count(&limit, descriptor, limit.bytes, false);
    cr_assert_eq(option_of(descriptor, TCP_NOTSENT_LOWAT), SEND_LIMIT_MAX_BYTES);
    cr_assert_eq(option_of(descriptor, TCP_USER_TIMEOUT), 90000);
    close(descriptor);
}
