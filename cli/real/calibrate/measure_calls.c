// Calibration of the cost of messages, handshakes, jobs and DHT requests. All peers share one thread, so the elapsed
// time is the work of both ends together.
#include "base/machine.h"
#include "base/samples.h"
#include "cli/real/calibrate/measurements.h"
#include "net/dht/dht.h"
#include "net/real/real_peer.h"

#include <stdlib.h>

#define PEERS 40
#define ECHO "calibration.echo"
#define TIMEOUT_NS (10 * NS_PER_S)
#define CALLS_PER_TRIAL 100
#define KEYS_PER_TRIAL 48
#define LIFETIME_S 600

struct loopback_swarm {
    struct loop *loop;
    struct real_peer *peers[PEERS];
    struct dht *nodes[PEERS];
    struct random random;
    size_t next_peer;  // selects the next peer, round-robin
    size_t calls_left; // in the current trial
    struct job job;
    bool failed;
    struct error *error;
};

static struct world *world_of(const struct loopback_swarm *swarm, size_t peer)
{
    return &swarm->peers[peer]->core.world;
}

static void note_failure(struct loopback_swarm *swarm, const char *failure)
{
    if (failure && !swarm->failed)
        error_set(swarm->error, "a measurement on loopback has failed: %s", failure);
    swarm->failed |= failure != NULL;
}

static void end_trial(struct loopback_swarm *swarm, const char *failure)
{
    note_failure(swarm, failure);
    loop_exit(swarm->loop);
}

static void echo(void *context, const struct request *request)
{
    world_reply(context, request->id, payload_retain(request->message));
}

static void call_next(void *context, struct outcome outcome, struct payload *reply)
{
    (void)reply;
    struct loopback_swarm *swarm = context;
    if (outcome.failure || swarm->calls_left-- == 0) {
        end_trial(swarm, outcome.failure ? outcome.detail : NULL);
        return;
    }
    world_call(world_of(swarm, 0), &(struct call){.to = &world_of(swarm, 1 + swarm->next_peer++ % (PEERS - 1))->self,
                                                  .name = ECHO,
                                                  .request = payload_copy_of(span_of_text("ping")),
                                                  .timeout_ns = TIMEOUT_NS,
                                                  .done = call_next,
                                                  .context = swarm});
}

// Each call counts as four operations: a request and a reply are each sent and received.
static double make_calls(void *context)
{
    struct loopback_swarm *swarm = context;
    swarm->calls_left = CALLS_PER_TRIAL;
    call_next(swarm, outcome_of(FAILURE_NONE), NULL);
    loop_run(swarm->loop);
    return 4 * CALLS_PER_TRIAL;
}

static void on_first_call_done(void *context, struct outcome outcome, struct payload *reply)
{
    (void)reply;
    struct loopback_swarm *swarm = context;
    note_failure(swarm, outcome.failure ? outcome.detail : NULL);
    if (--swarm->calls_left == 0)
        loop_exit(swarm->loop);
}

// Returns the median cost of a call that must open a connection. Each peer calls all peers before it for the first
// time, and all at once as a lookup does, so that the loop's turns are shared.
static double time_first_calls_s(struct loopback_swarm *swarm)
{
    struct samples times_s = {0};
    for (size_t peer = 1; peer < PEERS; peer++) {
        int64_t started_ns = machine_monotonic_ns();
        swarm->calls_left = peer;
        for (size_t other = 0; other < peer; other++) {
            const struct real_peer *callee = swarm->peers[other];
            real_peer_introduce(swarm->peers[peer], &callee->identity.id, buffer_span(&callee->addresses));
            world_call(world_of(swarm, peer), &(struct call){.to = &callee->identity.id,
                                                             .name = ECHO,
                                                             .request = payload_copy_of(span_of_text("ping")),
                                                             .timeout_ns = TIMEOUT_NS,
                                                             .done = on_first_call_done,
                                                             .context = swarm});
        }
        loop_run(swarm->loop);
        samples_add(&times_s, to_seconds(machine_monotonic_ns() - started_ns) / (double)peer);
    }
    double median_s = samples_median(&times_s);
    samples_free(&times_s);
    return median_s;
}

static void do_nothing(struct job *job, struct device_queue *queue)
{
    (void)job;
    (void)queue;
}

static void on_job_done(struct job *job, enum failure failure)
{
    (void)failure;
    end_trial(CONTAINER_OF(job, struct loopback_swarm, job), NULL);
}

static double run_empty_job(void *context)
{
    struct loopback_swarm *swarm = context;
    swarm->job = (struct job){do_nothing, on_job_done, "nothing"};
    world_compute(world_of(swarm, 0), &swarm->job);
    loop_run(swarm->loop);
    return 1;
}

static void on_joined(void *context, struct dht_joined joined)
{
    end_trial(context, joined.error);
}

static void on_looked_up(void *context, const struct dht_value *values, size_t count)
{
    (void)values;
    (void)count;
    end_trial(context, NULL);
}

static void on_stored(void *context, const enum dht_verdict *verdicts, size_t count)
{
    (void)verdicts;
    (void)count;
    end_trial(context, NULL);
}

// One peer stores values under random keys, and the next gets them.
static double store_and_get(void *context)
{
    struct loopback_swarm *swarm = context;
    struct dht_id keys[KEYS_PER_TRIAL];
    struct dht_record records[KEYS_PER_TRIAL];
    random_bytes(&swarm->random, (uint8_t *)keys, sizeof keys);
    for (size_t i = 0; i < KEYS_PER_TRIAL; i++)
        records[i] = (struct dht_record){.key = keys[i],
                                         .value = dht_id_span(&keys[i]),
                                         .expiration_s = world_unix_time_s(world_of(swarm, 0)) + LIFETIME_S};
    uint64_t before = swarm->loop->thread_context.traffic.bytes_sent;
    dht_store(swarm->nodes[swarm->next_peer++ % PEERS], records, KEYS_PER_TRIAL, on_stored, swarm);
    loop_run(swarm->loop);
    dht_get(swarm->nodes[swarm->next_peer % PEERS], keys, KEYS_PER_TRIAL, false, on_looked_up, swarm);
    loop_run(swarm->loop);
    return 2 * (double)(swarm->loop->thread_context.traffic.bytes_sent - before);
}

// Measures the extra cost of a byte in a DHT message over a byte in any other message, as a rate.
static double measure_dht_bits_per_s(struct loopback_swarm *swarm, const struct calibration *calibration)
{
    struct dht_options options = dht_default_options();
    for (size_t peer = 0; peer < PEERS; peer++) {
        swarm->nodes[peer] = dht_create(world_of(swarm, peer), &options);
        dht_join(swarm->nodes[peer], &world_of(swarm, 0)->self, peer > 0, on_joined, swarm);
        loop_run(swarm->loop);
    }
    struct traffic before = swarm->loop->thread_context.traffic, *after = &swarm->loop->thread_context.traffic;
    double byte_s = seconds_per_unit(calibration, store_and_get, swarm);
    double messages_per_byte =
        (double)(after->messages - before.messages) / (double)(after->bytes_sent - before.bytes_sent);
    return 8 / MAX(byte_s - messages_per_byte * calibration->profile.message_s - 8 / calibration->profile.io_bits_per_s,
                   1e-12);
}

static void on_stopped(void *context)
{
    end_trial(context, NULL);
}

static bool start_peers(struct loopback_swarm *swarm, bool allow_plaintext)
{
    size_t count = 0;
    for (; count < PEERS && (swarm->peers[count] = start_on_loopback(swarm->loop, allow_plaintext, swarm->error));
         count++)
        world_serve(world_of(swarm, count), ECHO, HANDLER_CALL, echo, world_of(swarm, count));
    return count == PEERS;
}

static void measure_peers(struct loopback_swarm *swarm, struct calibration *calibration)
{
    double first_call_s = time_first_calls_s(swarm);
    calibration->profile.message_s = seconds_per_unit(calibration, make_calls, swarm);
    calibration->profile.handshake_s = MAX(first_call_s - 4 * calibration->profile.message_s, 0) / 2;
    int64_t started_ns = machine_monotonic_ns(), worked_ns = machine_thread_time_ns();
    calibration->profile.job_s = seconds_per_unit(calibration, run_empty_job, swarm);
    calibration->profile.dispatch_s = calibration->profile.job_s * (double)(machine_thread_time_ns() - worked_ns) /
                                      (double)(machine_monotonic_ns() - started_ns);
    if (!swarm->failed)
        calibration->profile.dht_bits_per_s = measure_dht_bits_per_s(swarm, calibration);
}

bool measure_calls(struct calibration *calibration, struct error *error)
{
    struct loopback_swarm swarm = {loop_create(NULL, 1, error), .random = random_stream(1, "calibration", 2),
                                   .error = error};
    if (!swarm.loop)
        return false;
    swarm.failed = !start_peers(&swarm, calibration->allow_plaintext);
    if (!swarm.failed)
        measure_peers(&swarm, calibration);
    for (size_t peer = 0; peer < PEERS && swarm.peers[peer]; peer++) {
        real_peer_stop(swarm.peers[peer], on_stopped, &swarm);
        loop_run(swarm.loop);
        dht_free(swarm.nodes[peer]);
    }
    loop_destroy(swarm.loop);
    return !swarm.failed;
}
