#include "sim/explore/random_scenario.h"

#include "base/exact_math.h"
#include "base/memory.h"
#include "base/random.h"
#include "base/text.h"

#include <inttypes.h>
#include <math.h>

#define SHARED_BITS_PER_S_MIN 2e4
#define NAT_STORM_MAX_S 300
#define PAUSES "freeze|partition|partition"
#define FAULTS PAUSES "|restart|churn|crash"

struct generator {
    struct buffer *text;
    struct random random;
    double rtt_s;
    // The workload sets the remaining fields, which constrain the network and the faults.
    unsigned peers;
    double storm_s;         // faults begin within this time, which also scales their length
    const char *phases;     // the phases with faults, as "a|b"; NULL for the one after "join"
    bool tolerates_losses;  // peers may be lost permanently
    bool tolerates_nat;     // any peer but the first may be unreachable
    double slow_bits_per_s; // a link rate at which the workload's messages take noticeable time
    unsigned last_victim;   // if not 0, faults hit only the peers from 1 to this one
    bool needs_both;        // there are two peers, and neither may crash or restart
    bool has_wide_network;  // with links from its slow rate up to 100 Gbit/s, in two regions
    bool has_sites;         // the peers are in two or three regions, with slow links between them
    bool has_crowds;        // a fault may strike all peers but the first
    unsigned slow_joiners;  // so many last peers have the slow rate as their downlink, and restart
    bool has_slow_fault;
};

static bool chance(struct generator *generator, double probability)
{
    return random_fraction(&generator->random) < probability;
}

static unsigned between(struct generator *generator, unsigned least, unsigned most)
{
    return least + (unsigned)random_below(&generator->random, most - least + 1);
}

static double up_to(struct generator *generator, double most)
{
    return most * random_fraction(&generator->random);
}

static struct span one_of(struct generator *generator, const char *choices)
{
    unsigned count = 1;
    while (text_choice_at(choices, (int)count).data)
        count++;
    return text_choice_at(choices, (int)between(generator, 0, count - 1));
}

static unsigned put_count(struct generator *generator, const char *key, unsigned least, unsigned most)
{
    unsigned count = between(generator, least, most);
    buffer_print(generator->text, "%s = %u\n", key, count);
    return count;
}

static void put_number(struct generator *generator, const char *key, double value)
{
    buffer_print(generator->text, "%s = %.4g\n", key, value);
}

// The chosen value is written verbatim, so a string must include its quotes.
static void put_choice(struct generator *generator, const char *key, const char *choices)
{
    struct span choice = one_of(generator, choices);
    buffer_print(generator->text, "%s = %.*s\n", key, (int)choice.size, choice.data);
}

static void draw_trial(struct generator *generator, unsigned most_peers, const char *pauses)
{
    generator->peers = put_count(generator, "num_peers", 2, most_peers);
    generator->storm_s = put_count(generator, "storm", 5, 30);
    put_choice(generator, "pause", pauses);
    generator->tolerates_losses = generator->tolerates_nat = true;
    generator->slow_bits_per_s = 2e5;
}

static void draw_dht_trial(struct generator *generator)
{
    draw_trial(generator, chance(generator, 0.3) ? 32 : 10, "0.1|0.3|1");
    put_choice(generator, "bucket_size", "4|6|20");
    put_choice(generator, "depth_modulo", "1|5");
    put_count(generator, "replicas", 1, 4);
    put_choice(generator, "cache", "true|true|false");
    put_choice(generator, "storage_bytes", "1500|1000000|1000000|1000000");
    put_choice(generator, "refresh_period", "10|30|120");
}

static void draw_experts_trial(struct generator *generator)
{
    draw_trial(generator, 6, "0.05|0.2|0.5");
    put_choice(generator, "min_batch_size", "1|1|4");
    put_choice(generator, "held_bytes", "0|0|40");
}

static void draw_averaging_trial(struct generator *generator)
{
    draw_trial(generator, 7, "0.1|0.3");
    put_count(generator, "group_size", 2, 6);
    put_count(generator, "num_values", 1, 400);
    put_choice(generator, "part_bytes", "64|256|4096");
    put_choice(generator, "connections", "0|0|1|3");
    put_choice(generator, "compression", "'none'|'none'|'float16'|'meanstd_16bit'");
    put_choice(generator, "atomic", "'auto'|'auto'|'true'|'true'|'true'|'false'|'mixed'");
    put_choice(generator, "tag_rounds", "false|false|true");
    put_choice(generator, "allreduce_timeout", "0|0|0|0.3|5");
    generator->has_sites = chance(generator, 0.3);
    put_choice(generator, "plan", generator->has_sites ? "'trees'" : "'auto'|'auto'|'trees'");
}

// From `least` to `most`, with each order of magnitude as likely as any other.
static double any_size(struct generator *generator, double least, double most)
{
    return least * exact_exp(up_to(generator, exact_log(most / least)));
}

// Every key gets at least two peers, and groups of two need an even number, or some peer would have no group at all.
// A grid's keys get one peer more than a group at most: the initial bits are there to spread the peers.
static void draw_grid(struct generator *generator)
{
    unsigned size = put_count(generator, "group_size", 2, 5);
    bool is_tagged = chance(generator, 0.7);
    unsigned bits = is_tagged ? between(generator, 0, 2) : 0;
    unsigned most = !is_tagged ? size : bits == 0 ? 12 : (size + (size > 2)) * MIN(size, 1U << bits);
    unsigned peers = between(generator, 2U << bits, MAX(MIN(most, 14), 2U << bits));
    peers -= size == 2 ? peers % 2 : 0;
    buffer_print(generator->text, "num_peers = %u\ngroup_bits = %u\ntag_rounds = %s\n", peers, bits,
                 is_tagged ? "true" : "false");
    generator->peers = peers;
    generator->tolerates_nat = peers <= size && bits == 0;
}

// The slowest link takes up to 20 s for the tensors, which is several times what a member may be silent for.
static void draw_rounds_trial(struct generator *generator)
{
    draw_grid(generator);
    generator->rtt_s = any_size(generator, 1e-4, 2);
    generator->rtt_s = chance(generator, 0.1) ? 2 : generator->rtt_s;
    generator->slow_bits_per_s = chance(generator, 0.2) ? 1e5 : any_size(generator, 1e5, 1e11);
    generator->storm_s = put_count(generator, "storm", 5, 60);
    generator->phases = "'storm'";
    generator->has_wide_network = true;
    double bytes = fmin(up_to(generator, 20) * generator->slow_bits_per_s / 8 / generator->peers, 2e7);
    // On fast links, hundreds of rounds of a large state would outlast the limit on a run's processor time.
    double pause_s = fmax(0.2, bytes * generator->peers / 3e8);
    buffer_print(generator->text, "ballast_values = %.0f\npart_bytes = %.0f\npause = %.3g\nrefresh_period = 120\n",
                 bytes / sizeof(float), fmin(fmax(bytes / between(generator, 1, 12), 1024), 2e6), pause_s);
    put_count(generator, "num_values", 1, 40);
    put_choice(generator, "connections", "0|0|1|3");
    put_choice(generator, "compression", "'none'|'float16'");
    put_choice(generator, "atomic", "'auto'|'true'|'true'|'false'");
    put_choice(generator, "plan", "'auto'|'auto'|'trees'|'flat'");
}

// The slowest link takes from a hundredth of a round to six rounds for the state. Long rounds cost the most to
// simulate, so they are drawn less often.
static void draw_joining_trial(struct generator *generator)
{
    generator->peers = put_count(generator, "num_peers", 2, chance(generator, 0.1) ? 14 : 7);
    double round_s = chance(generator, 0.01) ? 3600 : any_size(generator, 1, chance(generator, 0.1) ? 3600 : 60);
    generator->storm_s = round_s * between(generator, 3, round_s < 10 ? 30 : round_s < 300 ? 8 : 3);
    generator->phases = "'storm'";
    generator->tolerates_losses = generator->tolerates_nat = generator->has_crowds = true;
    double bytes = any_size(generator, 1e4, 2e7);
    if (generator->peers > 2 && chance(generator, 0.4))
        generator->slow_joiners = between(generator, 1, MIN(generator->peers - 2, 3));
    double rounds = generator->slow_joiners ? any_size(generator, 0.3, 6) : any_size(generator, 0.01, 3);
    generator->slow_bits_per_s = fmax(8 * bytes / round_s / rounds, 1e5);
    buffer_print(generator->text, "round = %.4g\nstorm = %.4g\npause = %.4g\nballast_values = %.0f\n", round_s,
                 generator->storm_s, generator->storm_s / between(generator, 2, 12), bytes / sizeof(float));
    buffer_print(generator->text, "part_bytes = %u\nrefresh_period = 120\n", bytes < 2e6 ? 65536U : 524288U);
    put_choice(generator, "group_size", "3|8|8");
    put_choice(generator, "replicas", "2|5|5");
    put_count(generator, "num_values", 1, 40);
    put_choice(generator, "further_bytes", "0|0|30|70000");
    put_choice(generator, "priorities", "false|false|true");
    put_choice(generator, "tag_rounds", "true|false");
    put_choice(generator, "connections", "0|0|1|3");
    put_choice(generator, "compression", "'none'|'float16'");
    put_choice(generator, "atomic", "'auto'|'true'|'true'|'false'");
}

static void draw_transfer_trial(struct generator *generator)
{
    draw_trial(generator, 4, "0.3|1");
    put_choice(generator, "held_bytes", "1|400000|8000000");
    generator->slow_bits_per_s = 2e7;
}

static void draw_dht(struct generator *generator)
{
    generator->peers = put_count(generator, "num_peers", 2, 30);
    put_count(generator, "initial_peers", 1, 3);
    put_choice(generator, "join_concurrency", "1|4|30");
    put_count(generator, "num_experts", 1, 24);
    put_count(generator, "expert_batch_size", 2, 12);
    put_choice(generator, "wait_after_request", "0|0.5");
    put_choice(generator, "wait_before_read", "0|5|200");
    put_choice(generator, "expiration", "3|300");
    generator->storm_s = 2 + 30 * generator->rtt_s;
    generator->phases = "'store'|'wait'|'get'";
    generator->tolerates_losses = generator->tolerates_nat = true;
    generator->slow_bits_per_s = 1e6;
}

static void draw_throughput(struct generator *generator)
{
    bool is_large = chance(generator, 0.5);
    generator->peers = 1 + put_count(generator, "num_clients", 1, 12);
    put_count(generator, "num_experts", 1, 3);
    put_count(generator, "num_batches_per_client", 1, 8);
    put_choice(generator, "backprop", "true|false");
    put_choice(generator, "expert_cls", is_large ? "'ffn'" : "'ffn'|'nop'|'det_dropout'|'nop_delay'|'ffn_2020'");
    put_choice(generator, "hid_dim", is_large ? "1024|4096" : "4|8");
    put_choice(generator, "batch_size", is_large ? "1024|4096" : "1|5");
    generator->storm_s = (is_large ? 3 : 0.1) + 20 * generator->rtt_s;
    generator->tolerates_nat = true;
    generator->slow_bits_per_s = is_large ? 1e8 : 1e5;
}

static void draw_mixture(struct generator *generator)
{
    generator->peers = put_count(generator, "num_servers", 2, 4);
    generator->last_victim = generator->peers - 1; // if all servers restarted, the trainers would know no peer
    generator->peers += put_count(generator, "num_trainers", 1, 2);
    put_choice(generator, "grid_size", "'4'|'2x2'|'2x3'|'2x1x2'");
    put_count(generator, "hid_dim", 2, 3);
    put_count(generator, "batch_size", 1, 4);
    put_count(generator, "num_steps", 5, 30);
    put_choice(generator, "layer", "'mixture'|'switch'");
    put_count(generator, "k_best", 1, 2);
    put_choice(generator, "timeout", "5|10");
    put_choice(generator, "timeout_after_k_min", "0|0.05|1");
    put_choice(generator, "compression", "'none'|'float16'|'uniform_8bit'|'blockwise_8bit'");
    put_choice(generator, "update_period", "5|30");
    generator->storm_s = 0.1 + 30 * generator->rtt_s;
    generator->slow_bits_per_s = 2e6;
}

static void draw_averaging(struct generator *generator)
{
    bool is_large = chance(generator, 0.5);
    generator->peers = 1 + put_count(generator, "num_peers", 2, 8);
    put_count(generator, "target_group_size", 2, 4);
    put_count(generator, "num_rounds", 1, 4);
    put_choice(generator, "num_parameters", is_large ? "70000000" : "1|100|3000");
    put_choice(generator, "compression", "'none'|'float16'|'uniform_8bit'");
    put_choice(generator, "tag_rounds", "true|false");
    put_choice(generator, "sit_out_probability", "0|0|0.3");
    put_choice(generator, "averaging_expiration", "1|5");
    put_choice(generator, "round_timeout", "10");
    put_choice(generator, "compute_time", "0|2");
    put_choice(generator, "overlap", "false|true");
    put_choice(generator, "connections_per_peer", "'auto'|'auto'|2");
    put_choice(generator, "plan", "'auto'|'trees'");
    generator->storm_s = 8 + 30 * generator->rtt_s;
    generator->tolerates_losses = generator->tolerates_nat = true;
    generator->slow_bits_per_s = is_large ? 1e8 : 2e5;
}

static void draw_training(struct generator *generator)
{
    bool is_large = chance(generator, 0.3);
    generator->peers = 1 + put_count(generator, "num_peers", 2, 6);
    put_choice(generator, "algorithm", "'data_parallel'|'local_sgd'|'diloco'|'streaming_diloco'|'sparse_loco'");
    unsigned steps = put_count(generator, "sync_every", 1, 4);
    steps *= put_count(generator, "num_rounds", 2, 6);
    put_choice(generator, "num_parameters", is_large ? "10000000" : "1|30000");
    put_choice(generator, "compression", "'none'|'float16'|'uniform_8bit'");
    put_choice(generator, "min_group_size", "1|2|2");
    put_choice(generator, "min_matchmaking_time", "1|5");
    put_choice(generator, "round_timeout", "10|60");
    put_choice(generator, "compute_time", "1");
    put_choice(generator, "compute_jitter", "0|0.9");
    put_choice(generator, "plan", "'auto'|'trees'");
    generator->storm_s = steps * (1 + 5 * generator->rtt_s);
    generator->tolerates_losses = generator->tolerates_nat = generator->has_crowds = true;
    generator->slow_bits_per_s = is_large ? 1e8 : 1e6;
}

static void draw_transfer(struct generator *generator)
{
    bool is_large = chance(generator, 0.5);
    generator->peers = 2;
    put_choice(generator, "sizes", is_large ? "'300MiB'|'4B,1GB'" : "'4B'|'150KB'|'4B,65KiB'");
    put_choice(
        generator, "tests",
        "'latency_test'|'throughput_new_send_per_recv'|'throughput_same_send_per_recv'|'raw_latency'|'raw_throughput'");
    put_count(generator, "num_transfers", 1, is_large ? 2 : 12);
    put_choice(generator, "timeout", "300");
    generator->storm_s = (is_large ? 5 : 0.02) + 20 * generator->rtt_s;
    generator->needs_both = true;
    generator->slow_bits_per_s = is_large ? 2e8 : 2e6;
}

static const struct {
    const char *name;
    unsigned weight;
    void (*draw)(struct generator *generator);
} WORKLOAD_DRAWS[] = {
    {"dht", 1, draw_dht},
    {"throughput", 1, draw_throughput},
    {"mixture", 1, draw_mixture},
    {"averaging", 1, draw_averaging},
    {"transfer", 1, draw_transfer},
    {"training", 1, draw_training},
    {"dht_trial", 3, draw_dht_trial},
    {"experts_trial", 2, draw_experts_trial},
    {"averaging_trial", 3, draw_averaging_trial},
    {"transfer_trial", 2, draw_transfer_trial},
    {"rounds_trial", 1, draw_rounds_trial},
    {"joining_trial", 2, draw_joining_trial},
};

const char *draw_workload_names(void)
{
    static struct buffer names;
    for (size_t i = names.size ? COUNT_OF(WORKLOAD_DRAWS) : 0; i < COUNT_OF(WORKLOAD_DRAWS); i++)
        buffer_print(&names, "%s%s", i ? "|" : "", WORKLOAD_DRAWS[i].name);
    return buffer_text(&names);
}

static void draw_network(struct generator *generator)
{
    buffer_print(generator->text, "\n[network]\n");
    put_number(generator, "rtt", generator->rtt_s);
    if (chance(generator, 0.6))
        put_number(generator, "jitter", up_to(generator, 0.9 * generator->rtt_s));
    if (chance(generator, 0.3))
        put_choice(generator, "loss", "0.0001|0.002");
    if (chance(generator, 0.4))
        put_number(generator, "uplink", generator->slow_bits_per_s * (1 + up_to(generator, 9)));
    if (chance(generator, 0.5)) {
        buffer_print(generator->text, "\n[profile]\n");
        put_choice(generator, "job_time", "0.001|0.01|0.05");
        put_choice(generator, "cores", "1|4");
        put_choice(generator, "devices", "0|2");
    }
}

// Clock offsets stay within the 3 s that the DHT requires.
static void draw_hosts(struct generator *generator)
{
    for (unsigned left = generator->peers; left > 0 && chance(generator, 0.6);) {
        buffer_print(generator->text, "\n[[hosts]]\n");
        left -= put_count(generator, "count", 1, (left + 1) / 2);
        if (chance(generator, 0.5))
            put_number(generator, "clock_offset", up_to(generator, 1));
        if (chance(generator, 0.3))
            put_number(generator, "downlink", generator->slow_bits_per_s * (1 + up_to(generator, 3)));
        if (generator->tolerates_nat && chance(generator, 0.25))
            buffer_print(generator->text, "reachable = false\n");
    }
}

// Peer 0 is a relay that no fault of a trial hits, and the other relays may die.
static void draw_nats(struct generator *generator)
{
    buffer_print(generator->text, "\n[[hosts]]\nrelay = true\n");
    unsigned left = generator->peers - put_count(generator, "count", 1, MIN(generator->peers / 2, 3));
    while (left > 0) {
        buffer_print(generator->text, "\n[[hosts]]\n");
        left -= put_count(generator, "count", 1, left);
        put_choice(generator, "nat", "'cone'|'cone'|'symmetric'|'symmetric'|'none'");
        // A mapping that is shorter than the keepalives' period breaks a call that takes long.
        put_choice(generator, "nat_timeout", generator->tolerates_losses ? "10|40|300|300" : "40|40|300|300");
    }
}

static void draw_sites(struct generator *generator)
{
    unsigned count = between(generator, 2, MIN(generator->peers, 3));
    for (unsigned site = 0; site < count; site++) {
        buffer_print(generator->text, "\n[[hosts]]\nregion = '%c'\ncount = %u\n", "abc"[site],
                     (generator->peers + site) / count);
        for (unsigned other = 0; other < site; other++) {
            buffer_print(generator->text, "\n[[links]]\nbetween = ['%c', '%c']\n", "abc"[site], "abc"[other]);
            put_number(generator, "rtt", generator->rtt_s + up_to(generator, 0.1));
            put_number(generator, "bandwidth", generator->slow_bits_per_s * (5 + up_to(generator, 20)));
        }
    }
}

// They are down from the start, so that the others set the pace.
static void draw_slow_joiners(struct generator *generator)
{
    buffer_print(generator->text, "\n[network]\n");
    put_number(generator, "rtt", generator->rtt_s);
    buffer_print(generator->text, "\n[[hosts]]\ncount = %u\n\n[[hosts]]\ncount = %u\n",
                 generator->peers - generator->slow_joiners, generator->slow_joiners);
    put_number(generator, "downlink", generator->slow_bits_per_s);
    for (unsigned peer = generator->peers - generator->slow_joiners; peer < generator->peers; peer++) {
        buffer_print(generator->text, "\n[[faults]]\nkind = 'restart'\nphase = 'storm'\npeers = '%u'\n", peer);
        put_number(generator, "duration", 0.001 + up_to(generator, generator->storm_s / 2));
    }
}

static double any_rate(struct generator *generator)
{
    return chance(generator, 0.5) ? generator->slow_bits_per_s * (1 + up_to(generator, 1))
                                  : any_size(generator, generator->slow_bits_per_s, 1e11);
}

static void draw_wide_network(struct generator *generator)
{
    bool has_regions = chance(generator, 0.5);
    buffer_print(generator->text, "\n[network]\n");
    put_number(generator, "rtt", has_regions ? up_to(generator, generator->rtt_s) : generator->rtt_s);
    put_number(generator, "jitter", up_to(generator, 0.2 * generator->rtt_s));
    put_choice(generator, "queue_delay", "0.01|0.1|1|5");
    for (unsigned left = generator->peers, group = 0; left > 0; group++) {
        buffer_print(generator->text, "\n[[hosts]]\n");
        left -= put_count(generator, "count", 1, (left + 1) / 2);
        put_number(generator, "uplink", any_rate(generator));
        put_number(generator, "downlink", any_rate(generator));
        put_number(generator, "clock_offset", up_to(generator, 1));
        if (has_regions)
            buffer_print(generator->text, "region = '%c'\n", "ab"[group % 2]);
        if (generator->tolerates_nat && chance(generator, 0.25))
            buffer_print(generator->text, "reachable = false\n");
    }
    if (!has_regions)
        return;
    buffer_print(generator->text, "\n[[links]]\nbetween = ['a', 'b']\n");
    put_number(generator, "rtt", generator->rtt_s);
    // The peers' own DHT traffic overfills a link that gives each much less, and records expire in its queue.
    put_number(generator, "bandwidth", fmax(any_rate(generator), SHARED_BITS_PER_S_MIN * generator->peers));
}

static void draw_fault(struct generator *generator)
{
    // There is at most one slow fault. The factors of two would multiply, and build queues that outlast the run. So
    // would a large factor on a slow link.
    const char *kinds = generator->needs_both ? "slow|" PAUSES : "slow|" FAULTS;
    struct span kind = one_of(generator, generator->has_slow_fault ? strchr(kinds, '|') + 1 : kinds);
    generator->has_slow_fault |= span_equal(kind, span_of_text("slow"));
    bool is_crash = span_equal(kind, span_of_text("crash")), is_freeze = span_equal(kind, span_of_text("freeze"));
    buffer_print(generator->text, "\n[[faults]]\nkind = '%.*s'\n", (int)kind.size, kind.data);
    if (generator->phases)
        put_choice(generator, "phase", generator->phases);
    put_number(generator, "at", up_to(generator, generator->storm_s));
    // Include both faults that are too short for any timeout, and faults that outlast most timeouts.
    double duration_s = 0.001 + up_to(generator, chance(generator, 0.5) ? generator->storm_s / 4 : 20);
    if (!(generator->tolerates_losses && (is_crash || (is_freeze && chance(generator, 0.3)))))
        put_number(generator, "duration", duration_s);
    if (generator->last_victim)
        buffer_print(generator->text, "peers = '1-%u'\n", generator->last_victim);
    if (generator->needs_both)
        put_choice(generator, "peers", "'0'|'1'");
    else if (generator->has_crowds && chance(generator, 0.3))
        buffer_print(generator->text, "count = %u\n", generator->peers - 1);
    else
        put_count(generator, "count", 1, MAX(generator->peers / 2, 1));
    if (span_equal(kind, span_of_text("partition")))
        put_choice(generator, "one_way", "false|true");
    if (span_equal(kind, span_of_text("slow")))
        put_choice(generator, "factor", generator->slow_bits_per_s < 2e6 ? "3|10" : "3|10|100");
    if (span_equal(kind, span_of_text("churn"))) {
        put_number(generator, "rate", between(generator, 1, 8) / duration_s);
        put_number(generator, "downtime", up_to(generator, 5));
        put_choice(generator, "silent", "false|true");
    }
}

// A seed generates the same scenario for a given workload, whichever other workloads are allowed.
static size_t draw_workload(uint64_t seed, uint32_t allowed)
{
    struct random random = random_stream(seed, "explored workload", 0);
    for (;;) {
        size_t index = random_below(&random, COUNT_OF(WORKLOAD_DRAWS));
        if (random_below(&random, 3) < WORKLOAD_DRAWS[index].weight && allowed >> index & 1)
            return index;
    }
}

int random_scenario_write(struct buffer *text, uint64_t seed, uint32_t allowed)
{
    static const double ROUND_TRIPS_S[] = {0.001, 0.02, 0.1, 0.4};
    size_t workload = draw_workload(seed, allowed);
    struct generator generator = {text, random_stream(seed, "explored scenario", workload)};
    generator.rtt_s = ROUND_TRIPS_S[random_below(&generator.random, COUNT_OF(ROUND_TRIPS_S))];
    buffer_print(text, "workload = '%s'\nseed = %" PRIu64 "\n\n[params]\n", WORKLOAD_DRAWS[workload].name, seed);
    WORKLOAD_DRAWS[workload].draw(&generator);
    if (generator.has_wide_network) {
        draw_wide_network(&generator);
    } else if (generator.slow_joiners) {
        draw_slow_joiners(&generator);
    } else if (generator.has_sites) {
        draw_sites(&generator);
    } else {
        struct random nats = random_stream(seed, "explored NATs", workload);
        // A hidden peer pings its relays all the time, which makes a long run slow.
        bool has_nats = generator.tolerates_nat && generator.storm_s < NAT_STORM_MAX_S && random_fraction(&nats) < 0.25;
        draw_network(&generator);
        (has_nats ? draw_nats : draw_hosts)(&generator);
    }
    for (unsigned faults = between(&generator, 0, 6); faults > 0; faults--)
        draw_fault(&generator);
    return (int)workload;
}
