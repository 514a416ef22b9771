// All peers here share one thread, so the time that passes is the work of both ends together.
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

struct laboratory {
    struct loop *loop;
    struct real_peer *peers[PEERS];
    struct dht *nodes[PEERS];
    struct random random;
    size_t turn; // which peer is next
    size_t left; // of the calls of this trial
    struct job job;
    bool failed;
    struct error *error;
};

static struct world *world_of(const struct laboratory *laboratory, size_t peer)
{
    return &laboratory->peers[peer]->core.world;
}

static void end_trial(struct laboratory *laboratory, const char *failure)
{
    if (failure && !laboratory->failed)
        error_set(laboratory->error, "a measurement on loopback has failed: %s", failure);
    laboratory->failed |= failure != NULL;
    loop_exit(laboratory->loop);
}

static void echo(void *context, const struct request *request)
{
    world_reply(context, request->id, payload_retain(request->message));
}

static void call_next(void *context, struct outcome outcome, struct payload *reply)
{
    (void)reply;
    struct laboratory *laboratory = context;
    if (outcome.failure || laboratory->left-- == 0) {
        end_trial(laboratory, outcome.failure ? outcome.detail : NULL);
        return;
    }
    world_call(world_of(laboratory, 0),
               &(struct call){.to = &world_of(laboratory, 1 + laboratory->turn++ % (PEERS - 1))->self,
                              .name = ECHO,
                              .request = payload_copy_of(span_of_text("ping")),
                              .timeout_ns = TIMEOUT_NS,
                              .done = call_next,
                              .context = laboratory});
}

// A request and a reply, each sent and received.
static double pass_messages(void *context)
{
    struct laboratory *laboratory = context;
    laboratory->left = CALLS_PER_TRIAL;
    call_next(laboratory, outcome_of(FAILURE_NONE), NULL);
    loop_run(laboratory->loop);
    return 4 * CALLS_PER_TRIAL;
}

// Each of the later peers calls one that it has never met.
static double time_first_calls_s(struct laboratory *laboratory)
{
    struct samples times_s = {0};
    for (size_t peer = 1; peer < PEERS; peer++) {
        int64_t started_ns = machine_monotonic_ns();
        for (size_t other = 0; other < peer; other++) {
            const struct real_peer *callee = laboratory->peers[other];
            real_peer_introduce(laboratory->peers[peer], &callee->identity.id, buffer_span(&callee->addresses));
            laboratory->left = 0;
            world_call(world_of(laboratory, peer), &(struct call){.to = &callee->identity.id,
                                                                  .name = ECHO,
                                                                  .request = payload_copy_of(span_of_text("ping")),
                                                                  .timeout_ns = TIMEOUT_NS,
                                                                  .done = call_next,
                                                                  .context = laboratory});
            loop_run(laboratory->loop);
        }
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
    end_trial(CONTAINER_OF(job, struct laboratory, job), NULL);
}

static double pass_job(void *context)
{
    struct laboratory *laboratory = context;
    laboratory->job = (struct job){do_nothing, on_job_done, "nothing"};
    world_compute(world_of(laboratory, 0), &laboratory->job);
    loop_run(laboratory->loop);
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
    struct laboratory *laboratory = context;
    struct dht_id keys[KEYS_PER_TRIAL];
    struct dht_record records[KEYS_PER_TRIAL];
    random_bytes(&laboratory->random, (uint8_t *)keys, sizeof keys);
    for (size_t i = 0; i < KEYS_PER_TRIAL; i++)
        records[i] = (struct dht_record){.key = keys[i],
                                         .value = dht_id_span(&keys[i]),
                                         .expiration_s = world_unix_time_s(world_of(laboratory, 0)) + LIFETIME_S};
    uint64_t before = laboratory->loop->thread_context.traffic.bytes_sent;
    dht_store(laboratory->nodes[laboratory->turn++ % PEERS], records, KEYS_PER_TRIAL, on_stored, laboratory);
    loop_run(laboratory->loop);
    dht_get(laboratory->nodes[laboratory->turn % PEERS], keys, KEYS_PER_TRIAL, false, on_looked_up, laboratory);
    loop_run(laboratory->loop);
    return 2 * (double)(laboratory->loop->thread_context.traffic.bytes_sent - before);
}

// What a byte of the DHT's messages costs beyond the same byte in any other.
static double measure_dht_bits_per_s(struct laboratory *laboratory, const struct survey *survey)
{
    struct dht_options options = dht_default_options();
    for (size_t peer = 0; peer < PEERS; peer++) {
        laboratory->nodes[peer] = dht_create(world_of(laboratory, peer), &options);
        dht_join(laboratory->nodes[peer], &world_of(laboratory, 0)->self, peer > 0, on_joined, laboratory);
        loop_run(laboratory->loop);
    }
    struct traffic before = laboratory->loop->thread_context.traffic,
                   *after = &laboratory->loop->thread_context.traffic;
    double byte_s = seconds_per_thing(survey, store_and_get, laboratory);
    double messages_per_byte =
        (double)(after->messages - before.messages) / (double)(after->bytes_sent - before.bytes_sent);
    return 8 / MAX(byte_s - messages_per_byte * survey->profile.message_s - 8 / survey->profile.io_bits_per_s, 1e-12);
}

static void on_stopped(void *context)
{
    end_trial(context, NULL);
}

static bool start_peers(struct laboratory *laboratory, bool allow_plaintext)
{
    size_t count = 0;
    for (; count < PEERS &&
           (laboratory->peers[count] = start_on_loopback(laboratory->loop, allow_plaintext, laboratory->error));
         count++)
        world_serve(world_of(laboratory, count), ECHO, HANDLER_CALL, echo, world_of(laboratory, count));
    return count == PEERS;
}

static void measure_peers(struct laboratory *laboratory, struct survey *survey)
{
    double first_call_s = time_first_calls_s(laboratory);
    survey->profile.message_s = seconds_per_thing(survey, pass_messages, laboratory);
    survey->profile.handshake_s = MAX(first_call_s - 4 * survey->profile.message_s, 0) / 2;
    int64_t started_ns = machine_monotonic_ns(), worked_ns = machine_thread_time_ns();
    survey->profile.job_s = seconds_per_thing(survey, pass_job, laboratory);
    survey->profile.dispatch_s = survey->profile.job_s * (double)(machine_thread_time_ns() - worked_ns) /
                                 (double)(machine_monotonic_ns() - started_ns);
    if (!laboratory->failed)
        survey->profile.dht_bits_per_s = measure_dht_bits_per_s(laboratory, survey);
}

bool measure_calls(struct survey *survey, struct error *error)
{
    struct laboratory laboratory = {loop_create(NULL, 1, error), .random = random_stream(1, "calibration", 2),
                                    .error = error};
    if (!laboratory.loop)
        return false;
    laboratory.failed = !start_peers(&laboratory, survey->allow_plaintext);
    if (!laboratory.failed)
        measure_peers(&laboratory, survey);
    for (size_t peer = 0; peer < PEERS && laboratory.peers[peer]; peer++) {
        real_peer_stop(laboratory.peers[peer], on_stopped, &laboratory);
        loop_run(laboratory.loop);
        dht_free(laboratory.nodes[peer]);
    }
    loop_destroy(laboratory.loop);
    return !laboratory.failed;
}
