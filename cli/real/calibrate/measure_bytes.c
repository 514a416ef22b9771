// Both ends here have a thread of their own, so bytes and wake-ups cross between cores, as they do from a network card.
#include "base/thread.h"
#include "cli/real/calibrate/measurements.h"
#include "net/real/real_peer.h"

#include <errno.h>
#include <math.h>
#include <netinet/tcp.h>
#include <poll.h>
#include <unistd.h>

#define SINK "calibration.sink"
#define TIMEOUT_NS (10 * NS_PER_S)
#define MESSAGE_BYTES MIB
#define MESSAGES_PER_STREAM 128
// A receiver keeps tensors until it has worked on them, so it reads into memory that has left the caches.
#define HELD_MESSAGES 64

struct stream_end {
    struct side *side;
    handle stream;
    size_t sent_messages;
};

struct side {
    struct loop *loop;
    struct real_peer *peer;
    struct stream_end ends[IO_THREADS_AUTO_MAX];
    size_t stream_count, accepted, closed; // the last two of this pass
    size_t received_messages;
    struct payload *bulk; // the sender's
    struct payload *held[HELD_MESSAGES];
    struct task patience;
    enum failure failure;
};

struct stream_trial {
    struct side sender, receiver;
};

static struct world *world_of(const struct side *side)
{
    return &side->peer->core.world;
}

static void on_closed(void *context, struct outcome outcome)
{
    struct side *side = ((struct stream_end *)context)->side;
    side->failure = side->failure ? side->failure : outcome.failure;
    if (++side->closed == side->stream_count || side->failure)
        loop_exit(side->loop);
}

static void hold(void *context, struct payload *message)
{
    struct stream_end *end = context;
    struct payload **place = &end->side->held[end->side->received_messages++ % HELD_MESSAGES];
    payload_release(*place);
    *place = payload_retain(message);
    world_grant(world_of(end->side), end->stream, message->size);
}

static void finish_stream(void *context)
{
    struct stream_end *end = context;
    world_finish(world_of(end->side), end->stream);
}

static void accept_stream(void *context, const struct request *request)
{
    static const struct stream_events EVENTS = {.message = hold, .ended = finish_stream, .closed = on_closed};
    struct side *side = context;
    struct stream_end *end = &side->ends[side->accepted++ % side->stream_count];
    *end = (struct stream_end){side, request->id};
    world_accept(world_of(side), request->id, &(struct stream_reader){&EVENTS, end, 8 * MIB, TIMEOUT_NS});
}

static void give_up(struct task *task)
{
    struct side *side = CONTAINER_OF(task, struct side, patience);
    side->failure = FAILURE_TIMEOUT;
    loop_exit(side->loop);
}

static void *receive_stream(void *context)
{
    struct side *side = context;
    side->patience.run = give_up;
    scheduler_after(&side->loop->thread_context.scheduler, &side->patience, 3 * TIMEOUT_NS);
    loop_run(side->loop);
    scheduler_cancel(&side->loop->thread_context.scheduler, &side->patience);
    return NULL;
}

static void pour(void *context)
{
    struct stream_end *end = context;
    for (; end->sent_messages < MESSAGES_PER_STREAM; end->sent_messages++) {
        struct payload *message = payload_part(end->side->bulk, end->sent_messages * MESSAGE_BYTES, MESSAGE_BYTES);
        if (world_send(world_of(end->side), end->stream, message) == SEND_FULL) {
            payload_release(message);
            return;
        }
    }
    finish_stream(end);
}

static double pass_bytes(void *context)
{
    static const struct stream_events EVENTS = {.writable = pour, .closed = on_closed};
    struct stream_trial *trial = context;
    struct side *sender = &trial->sender;
    if (sender->failure || trial->receiver.failure)
        return 1;
    pthread_t thread;
    sender->closed = trial->receiver.closed = 0;
    for (unsigned i = 0; i < sender->stream_count; i++) {
        struct stream_end *end = &sender->ends[i];
        *end = (struct stream_end){sender};
        end->stream = world_open(world_of(sender), &world_of(&trial->receiver)->self, SINK,
                                 &(struct stream_reader){&EVENTS, end, 1, TIMEOUT_NS, .connection = i});
        pour(end);
    }
    thread_start(&thread, "apiary-sink", receive_stream, &trial->receiver);
    loop_run(sender->loop);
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

static bool open_side(struct side *side, unsigned threads, bool allow_plaintext, struct error *error)
{
    side->stream_count = threads;
    return (side->loop = loop_create(NULL, threads, error)) &&
           (side->peer = start_on_loopback(side->loop, allow_plaintext, error));
}

static void on_stopped(void *context)
{
    ((struct side *)context)->peer = NULL;
    loop_exit(((struct side *)context)->loop);
}

static void close_side(struct side *side)
{
    if (side->peer)
        real_peer_stop(side->peer, on_stopped, side);
    while (side->peer)
        loop_run(side->loop);
    if (side->loop)
        loop_destroy(side->loop);
    for (size_t i = 0; i < HELD_MESSAGES; i++)
        payload_release(side->held[i]);
    payload_release(side->bulk);
}

// What two peers with that many I/O threads each carry over as many connections.
static bool measure_streams(const struct survey *survey, unsigned threads, bool allow_plaintext, double *bits_per_s,
                            struct error *error)
{
    struct stream_trial trial = {0};
    bool measured = open_side(&trial.sender, threads, allow_plaintext, error) &&
                    open_side(&trial.receiver, threads, allow_plaintext, error);
    if (measured) {
        uint8_t *bytes;
        trial.sender.bulk = payload_allocate(MESSAGES_PER_STREAM * MESSAGE_BYTES, &bytes);
        memset(bytes, 1, trial.sender.bulk->size);
        world_serve(world_of(&trial.receiver), SINK, HANDLER_STREAM, accept_stream, &trial.receiver);
        real_peer_introduce(trial.sender.peer, &trial.receiver.peer->identity.id,
                            buffer_span(&trial.receiver.peer->addresses));
        // A single core does the work of both ends.
        *bits_per_s = 8 * (survey->profile.cores > 1 ? 1 : 2) / seconds_per_thing(survey, pass_bytes, &trial);
        enum failure failure = trial.sender.failure ? trial.sender.failure : trial.receiver.failure;
        measured = !failure || FAIL(error, "a stream on loopback has failed: %s", outcome_of(failure).detail);
    }
    close_side(&trial.sender);
    close_side(&trial.receiver);
    return measured;
}

// Threads that share a core or the memory's bandwidth count for less than one each.
static bool count_io_threads(struct survey *survey, struct error *error)
{
    struct host_profile *profile = &survey->profile;
    unsigned threads = io_threads_for_cores(profile->cores);
    double bits_per_s;
    profile->io_threads = 1;
    if (threads == 1)
        return true;
    if (!measure_streams(survey, threads, survey->allow_plaintext, &bits_per_s, error))
        return false;
    // Both ends work on this machine. The single stream has shown already that two threads reach io_rate together.
    double worth = 2 * bits_per_s / profile->io_bits_per_s;
    profile->io_threads = (uint64_t)MIN(MAX(round(worth), 2), threads);
    buffer_print(&survey->remarks,
                 "# %u connections, with as many I/O threads at each end: %.3g GB/s, the work of %.1f threads.\n",
                 threads, bits_per_s / 8e9, worth);
    return true;
}

bool measure_bytes(struct survey *survey, struct error *error)
{
    struct host_profile *profile = &survey->profile;
    if (!measure_streams(survey, 1, survey->allow_plaintext, &profile->io_bits_per_s, error))
        return false;
    profile->socket_bits_per_s = profile->io_bits_per_s;
    return (survey->allow_plaintext || measure_streams(survey, 1, true, &profile->socket_bits_per_s, error)) &&
           count_io_threads(survey, error);
}

// One byte, once it is there. False once the other end has closed.
static bool bounce(int socket, bool sends_first)
{
    char byte = 0;
    return (!sends_first || send(socket, &byte, 1, MSG_NOSIGNAL) == 1) &&
           poll(&(struct pollfd){socket, POLLIN}, 1, -1) == 1 && recv(socket, &byte, 1, 0) == 1 &&
           (sends_first || send(socket, &byte, 1, MSG_NOSIGNAL) == 1);
}

static void *bounce_back(void *context)
{
    while (bounce(*(int *)context, false))
        continue;
    return NULL;
}

static double bounce_off_thread(void *context)
{
    bounce(((int *)context)[0], true);
    return 1;
}

static double bounce_here(void *context)
{
    const int *ends = context;
    char byte = 0;
    if (send(ends[0], &byte, 1, MSG_NOSIGNAL) == 1 && bounce(ends[1], false))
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

// The system calls are in message_time already. What is left of a round trip is the waking of the two threads.
bool measure_loopback(struct survey *survey, struct error *error)
{
    int ends[2];
    if (!connect_on_loopback(ends, error))
        return false;
    double calls_s = seconds_per_thing(survey, bounce_here, ends);
    pthread_t thread;
    thread_start(&thread, "apiary-echo", bounce_back, &ends[1]);
    double round_trip_s = seconds_per_thing(survey, bounce_off_thread, ends);
    close(ends[0]);
    pthread_join(thread, NULL);
    close(ends[1]);
    survey->profile.loopback_rtt_s = MAX(round_trip_s - calls_s, 0);
    buffer_print(&survey->remarks,
                 "# A bare TCP round trip between two threads: %.3g us, of which %.3g are system calls.\n",
                 round_trip_s * 1e6, calls_s * 1e6);
    return true;
}
