// Tests that a real peer is reached again by one that holds only its stale address.
#include "net/real/addresses/address_book.h"
#include "tests/support/testbed.h"

#include <unistd.h>

enum {
    CALLER,
    MOVED,
    MISTAKEN, // knows the stale address, and the informed peer
    INFORMED
};

static struct real_peer *real_peer_at(unsigned peer)
{
    return real_peer_of(peer_of(testbed.peers[peer]));
}

static void echo(void *context, const struct request *request)
{
    world_reply(context, request->id, payload_retain(request->message));
}

static void on_reply(void *context, struct outcome outcome, struct payload *reply)
{
    (void)reply;
    *(enum failure *)context = outcome.failure;
    testbed_wake();
}

// Returns a socket on loopback that refuses dials, or else drops them because its queue is full.
static int open_stale_socket(bool is_silent, struct buffer *addresses)
{
    union socket_address bound = {.ip4 = {.sin_family = AF_INET, .sin_addr.s_addr = htonl(INADDR_LOOPBACK)}};
    socklen_t size = sizeof bound.ip4;
    int descriptor = socket(AF_INET, SOCK_STREAM, 0);
    cr_assert(bind(descriptor, &bound.any, size) == 0 && getsockname(descriptor, &bound.any, &size) == 0);
    if (is_silent) {
        int filler = socket(AF_INET, SOCK_STREAM, 0);
        cr_assert(listen(descriptor, 0) == 0 && connect(filler, &bound.any, size) == 0);
        close(filler);
    }
    struct multiaddr address;
    multiaddr_from_socket(&address, &bound.any);
    address_list_add(addresses, &address, 1);
    return descriptor;
}

static void call_at_stale_address(bool is_silent)
{
    struct buffer stale = {0};
    int descriptor = open_stale_socket(is_silent, &stale);
    testbed_open(&REAL_BACKEND, 4, "", NULL);
    for (unsigned peer = 0; peer < 4; peer++)
        testbed_start(peer);
    struct world *moved = testbed.peers[MOVED];
    world_serve(moved, "echo", HANDLER_CALL, echo, moved);
    world_learn_address(testbed.peers[CALLER], &moved->self, buffer_span(&stale));
    world_learn_address(testbed.peers[MISTAKEN], &moved->self, buffer_span(&stale));
    testbed_introduce(CALLER, MISTAKEN);
    testbed_introduce(MISTAKEN, INFORMED);
    testbed_introduce(INFORMED, MOVED);
    // With such a round trip, the dial waits seconds for its search, so a busy machine does not fail the test.
    round_trips_add(&real_peer_at(CALLER)->core.round_trips, &moved->self, 300 * NS_PER_MS);
    enum failure failure = FAILURE_COUNT;
    world_call(testbed.peers[CALLER], &(struct call){&moved->self, "echo", payload_copy_of(span_of_text("x")),
                                                     10 * NS_PER_S, .done = on_reply, .context = &failure});
    AWAIT(failure != FAILURE_COUNT);
    cr_assert_eq(failure, FAILURE_NONE, "%s", failure_name(failure));
    struct span hint = world_address_hint(testbed.peers[CALLER], &moved->self);
    struct multiaddr first;
    cr_assert(address_list_next(&hint, &first) &&
              address_list_has(buffer_span(&real_peer_at(MOVED)->addresses), &first));
    buffer_free(&stale);
    close(descriptor);
    testbed_close();
}

Test(moved_peer, the_first_call_reaches_it_when_the_stale_address_refuses)
{
    call_at_stale_address(false);
}

Test(moved_peer, the_first_call_reaches_it_when_the_stale_address_is_silent)
{
    call_at_stale_address(true);
}

Test(moved_peer, an_initial_peer_can_move_any_number_of_times_and_keeps_its_given_address)
{
    testbed_open(&REAL_BACKEND, 2, "", NULL);
    testbed_start(CALLER);
    testbed_start(MOVED);
    struct remote *remote = address_book_get(real_peer_at(CALLER), testbed_introduce(CALLER, MOVED));
    for (uint16_t port = 1; port < 3 * ADDRESS_LIST_MAX; port++) {
        struct buffer hint = {0};
        address_list_add(&hint, &(struct multiaddr){HOST_IP4, port, {127, 0, 0, 1}}, 1);
        remote_add_unverified(remote, buffer_span(&hint));
        cr_assert_not(remote_lacks_any(remote, buffer_span(&hint)));
        buffer_free(&hint);
    }
    cr_assert_not(remote_lacks_any(remote, buffer_span(&real_peer_at(MOVED)->addresses)));
    testbed_close();
}
