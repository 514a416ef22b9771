// Calibration of stream throughput and of the loopback round trip. The sender and the receiver each have a thread, so
// bytes and wake-ups cross between cores, as they do when they come from a network card.
#include "base/thread.h"
#include "cli/real/calibrate/measurements.h"
#include "net/real/real_peer.h"

#include <errno.h>
#include <event2/event.h>
#include <math.h>
#include <netinet/tcp.h>
#include <poll.h>
#include <sys/eventfd.h>
#include <unistd.h>

#define SINK "calibration.sink"
#define TIMEOUT_NS (10 * NS_PER_S)
#define MESSAGE_BYTES MIB
#define MESSAGES_PER_STREAM 128
// The receiver holds on to this many messages. A real one keeps tensors until it has worked on them, and so reads into
// memory that is no longer cached.
#define HELD_MESSAGES 64

struct stream_end {
    struct endpoint *endpoint;
    handle stream;
    size_t sent_messages;
};

struct endpoint {
    struct loop *loop;
    struct real_peer *peer;
    struct stream_end ends[IO_THREADS_AUTO_MAX];
    size_t stream_count, accepted, closed; // `accepted` and `closed` count streams
    size_t received_messages;
    struct payload *bulk; // sender only: the data to send
    struct payload *held[HELD_MESSAGES];
    enum failure failure;
};

struct stream_trial {
    struct endpoint sender, receiver;
    int end_descriptor; // an eventfd, by which the sender ends the receiver's loop
};

static struct world *world_of(const struct endpoint *endpoint)
{
    return &endpoint->peer->core.world;
}

static void on_closed(void *context, struct outcome outcome)
{
    struct endpoint *endpoint = ((struct stream_end *)context)->endpoint;
    endpoint->failure = endpoint->failure ? endpoint->failure : outcome.failure;
    if (endpoint->bulk && (++endpoint->closed == endpoint->stream_count || endpoint->failure))
        loop_exit(endpoint->loop);
}

static void hold_message(void *context, struct payload *message)
{
    struct stream_end *end = context;
    struct payload **place = &end->endpoint->held[end->endpoint->received_messages++ % HELD_MESSAGES];
    payload_release(*place);
    *place = payload_retain(message);
    world_grant(world_of(end->endpoint), end->stream, message->size);
}

static void finish_stream(void *context)
{
    struct stream_end *end = context;
    world_finish(world_of(end->endpoint), end->stream);
}

static void accept_stream(void *context, const struct request *request)
{
    static const struct stream_events EVENTS = {.message = hold_message, .ended = finish_stream, .closed = on_closed};
    struct endpoint *endpoint = context;
    struct stream_end *end = &endpoint->ends[endpoint->accepted++ % endpoint->stream_count];
    *end = (struct stream_end){endpoint, request->id};
    world_accept(world_of(endpoint), request->id, &(struct stream_reader){&EVENTS, end, 8 * MIB, TIMEOUT_NS});
}

static void on_trial_ended(evutil_socket_t descriptor, short what, void *context)
{
    (void)what;
    eventfd_t count;
    eventfd_read(descriptor, &count);
    loop_exit(context);
}

// A stream that has closed here may still have its last frame to write, so only the sender can tell when all is over.
static void *receive_stream(void *context)
{
    struct stream_trial *trial = context;
    struct loop *loop = trial->receiver.loop;
    event_base_once(loop->events, trial->end_descriptor, EV_READ, on_trial_ended, loop, NULL);
    loop_run(loop);
    return NULL;
}

static void send_messages(void *context)
{
    struct stream_end *end = context;
    for (; end->sent_messages < MESSAGES_PER_STREAM; end->sent_messages++) {
        struct payload *message = payload_part(end->endpoint->bulk, end->sent_messages * MESSAGE_BYTES, MESSAGE_BYTES);
        if (world_send(world_of(end->endpoint), end->stream, message) == SEND_FULL) {
            payload_release(message);
            return;
        }
    }
    finish_stream(end);
}

static double stream_bytes(void *context)
{
    static const struct stream_events EVENTS = {.writable = send_messages, .closed = on_closed};
    struct stream_trial *trial = context;
    struct endpoint *sender = &trial->sender;
    if (sender->failure || trial->receiver.failure)
        return 1;
    pthread_t thread;
    sender->closed = 0;
    for (unsigned i = 0; i < sender->stream_count; i++) {
        struct stream_end *end = &sender->ends[i];
        *end = (struct stream_end){sender};
        end->stream = world_open(world_of(sender), &world_of(&trial->receiver)->self, SINK,
                                 &(struct stream_reader){&EVENTS, end, 1, TIMEOUT_NS, .connection = i});
        send_messages(end);
    }
    thread_start(&thread, "apiary-sink", receive_stream, trial);
    loop_run(sender->loop);
    eventfd_write(trial->end_descriptor, 1);
    pthread_join(thread, NULL);
    return (double)(sender->stream_count * MESSAGES_PER_STREAM * MESSAGE_BYTES);
}

struct real_peer *start_on_loopback(struct loop *loop, bool allow_plaintext, struct error *error)
{
    struct buffer loopback = {0};
    address_list_add(&loopback, &(struct multiaddr){HOST_IP4, .host = {127, 0, 0, 1}}, 1);
    struct real_peer *peer = real_peer_create(
        loop, &(struct real_peer_options){.listen = buffer_span(&loopback), .allow_plaintext = allow_plaintext}, error);
    buffer_free(&loopback);
    return peer;
}

static bool open_endpoint(struct endpoint *endpoint, unsigned threads, bool allow_plaintext, struct error *error)
{
    endpoint->stream_count = threads;
    return (endpoint->loop = loop_create(NULL, threads, error)) &&
           (endpoint->peer = start_on_loopback(endpoint->loop, allow_plaintext, error));
}

static void on_stopped(void *context)
{
    ((struct endpoint *)context)->peer = NULL;
    loop_exit(((struct endpoint *)context)->loop);
}

static void close_endpoint(struct endpoint *endpoint)
{
    if (endpoint->peer)
        real_peer_stop(endpoint->peer, on_stopped, endpoint);
    while (endpoint->peer)
        loop_run(endpoint->loop);
    if (endpoint->loop)
        loop_destroy(endpoint->loop);
    for (size_t i = 0; i < HELD_MESSAGES; i++)
        payload_release(endpoint->held[i]);
    payload_release(endpoint->bulk);
}

// Measures the throughput between two peers that have `threads` I/O threads each, over as many connections.
static bool measure_streams(const struct calibration *calibration, unsigned threads, bool allow_plaintext,
                            double *bits_per_s, struct error *error)
{
    struct stream_trial trial = {.end_descriptor = eventfd(0, EFD_CLOEXEC)};
    if (trial.end_descriptor < 0)
        return FAIL(error, "cannot make an eventfd: %s", strerror(errno));
    bool measured = open_endpoint(&trial.sender, threads, allow_plaintext, error) &&
                    open_endpoint(&trial.receiver, threads, allow_plaintext, error);
    if (measured) {
        uint8_t *bytes;
        trial.sender.bulk = payload_allocate(MESSAGES_PER_STREAM * MESSAGE_BYTES, &bytes);
        memset(bytes, 1, trial.sender.bulk->size);
        world_serve(world_of(&trial.receiver), SINK, HANDLER_STREAM, accept_stream, &trial.receiver);
        real_peer_introduce(trial.sender.peer, &trial.receiver.peer->identity.id,
                            buffer_span(&trial.receiver.peer->addresses));
        // On a machine with one core, that core does the work of both ends, so one end alone is twice as fast.
        *bits_per_s =
            8 * (calibration->profile.cores > 1 ? 1 : 2) / seconds_per_unit(calibration, stream_bytes, &trial);
        enum failure failure = trial.sender.failure ? trial.sender.failure : trial.receiver.failure;
        measured = !failure || FAIL(error, "a stream on loopback has failed: %s", outcome_of(failure).detail);
    }
    close_endpoint(&trial.sender);
    close_endpoint(&trial.receiver);
    close(trial.end_descriptor);
    return measured;
}

// Threads that share a core or the memory's bandwidth count for less than one each.
static bool count_io_threads(struct calibration *calibration, struct error *error)
{
    struct host_profile *profile = &calibration->profile;
    unsigned threads = io_threads_for_cores(profile->cores);
    double bits_per_s;
    profile->io_threads = 1;
    if (threads == 1)
        return true;
    if (!measure_streams(calibration, threads, calibration->allow_plaintext, &bits_per_s, error))
        return false;
    // The factor 2 is there because both ends run on this machine. The single stream has already shown that two threads
    // reach io_rate together.
    double effective_threads = 2 * bits_per_s / profile->io_bits_per_s;
    profile->io_threads = (uint64_t)MIN(MAX(round(effective_threads), 2), threads);
    buffer_print(&calibration->remarks,
                 "# %u connections, with as many I/O threads at each end: %.3g GB/s, the work of %.1f threads.\n",
                 threads, bits_per_s / 8e9, effective_threads);
    return true;
}

bool measure_bytes(struct calibration *calibration, struct error *error)
{
    struct host_profile *profile = &calibration->profile;
    if (!measure_streams(calibration, 1, calibration->allow_plaintext, &profile->io_bits_per_s, error))
        return false;
    profile->socket_bits_per_s = profile->io_bits_per_s;
    return (calibration->allow_plaintext ||
            measure_streams(calibration, 1, true, &profile->socket_bits_per_s, error)) &&
           count_io_threads(calibration, error);
}

// Sends a byte and waits for its echo, or waits for a byte and echoes it. Returns false once the other end has closed.
static bool exchange_byte(int socket, bool sends_first)
{
    char byte = 0;
    return (!sends_first || send(socket, &byte, 1, MSG_NOSIGNAL) == 1) &&
           poll(&(struct pollfd){socket, POLLIN}, 1, -1) == 1 && recv(socket, &byte, 1, 0) == 1 &&
           (sends_first || send(socket, &byte, 1, MSG_NOSIGNAL) == 1);
}

static void *echo_bytes(void *context)
{
    while (exchange_byte(*(int *)context, false))
        continue;
    return NULL;
}

static double round_trip_across_threads(void *context)
{
    exchange_byte(((int *)context)[0], true);
    return 1;
}

static double round_trip_in_one_thread(void *context)
{
    const int *ends = context;
    char byte = 0;
    if (send(ends[0], &byte, 1, MSG_NOSIGNAL) == 1 && exchange_byte(ends[1], false))
        recv(ends[0], &byte, 1, 0);
    return 1;
}

static bool connect_on_loopback(int ends[2], struct error *error)
{
    union socket_address address = {.ip4 = {.sin_family = AF_INET, .sin_addr.s_addr = htonl(INADDR_LOOPBACK)}};
    socklen_t size = sizeof address.ip4;
    int on = 1, listener = socket(AF_INET, SOCK_STREAM | SOCK_CLOEXEC, 0);
    ends[0] = socket(AF_INET, SOCK_STREAM | SOCK_CLOEXEC, 0);
    bool connected = listener >= 0 && ends[0] >= 0 && bind(listener, &address.any, size) == 0 &&
                     listen(listener, 1) == 0 && getsockname(listener, &address.any, &size) == 0 &&
                     connect(ends[0], &address.any, size) == 0 &&
                     (ends[1] = accept4(listener, NULL, NULL, SOCK_CLOEXEC)) >= 0;
    if (!connected)
        error_set(error, "cannot connect on loopback: %s", strerror(errno));
    for (int i = 0; connected && i < 2; i++)
        setsockopt(ends[i], IPPROTO_TCP, TCP_NODELAY, &on, sizeof on);
    if (listener >= 0)
        close(listener);
    if (!connected && ends[0] >= 0)
        close(ends[0]);
    return connected;
}

// The system calls are already part of message_time, so they are subtracted. The rest of a round trip is the time to
// wake the two threads.
bool measure_loopback(struct calibration *calibration, struct error *error)
{
    int ends[2];
    if (!connect_on_loopback(ends, error))
        return false;
    double calls_s = seconds_per_unit(calibration, round_trip_in_one_thread, ends);
    pthread_t thread;
    thread_start(&thread, "apiary-echo", echo_bytes, &ends[1]);
    double round_trip_s = seconds_per_unit(calibration, round_trip_across_threads, ends);
    close(ends[0]);
    pthread_join(thread, NULL);
    close(ends[1]);
    calibration->profile.loopback_rtt_s = MAX(round_trip_s - calls_s, 0);
    buffer_print(&calibration->remarks,
                 "# A bare TCP round trip between two threads: %.3g us, of which %.3g are system calls.\n",
                 round_trip_s * 1e6, calls_s * 1e6);
    return true;
}
