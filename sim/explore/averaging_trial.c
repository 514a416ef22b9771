// Peers of all modes, weights and bandwidths average at random times. Each step starts from new values, which are kept,
// so every value after it can be held to the members' own.
#include "net/averaging/averager.h"
#include "sim/explore/trial.h"

#include <stdlib.h>

#define GROUP_MAX 8
#define TENSORS 2
#define MATCHMAKING_NS (2 * NS_PER_S)
#define SILENCE_NS (6 * NS_PER_S)
#define STEP_TIMEOUT_NS (6 * NS_PER_S)
#define PROBE_ROUNDS 4
#define PROBE_TIMEOUT_NS (40 * NS_PER_S)

struct turn {
    struct ticket ticket;
    double weight;
    float *before;
    bool is_full;
    struct turn *members[GROUP_MAX];
    size_t member_count; // 0 until it has reported a group
};

struct seat {
    struct averager *averager;
    enum averager_mode mode;
    bool is_busy;
};

struct minutes {
    ARRAY(struct turn *) turns;
    ARRAY(uint64_t) states;             // digests of all that any peer has held between steps
    size_t full_probes, partial_probes; // steps of the last round
};

static void begin(struct trial *trial)
{
    trial->own = ARENA_ARRAY(&trial->arena, struct minutes, 1);
}

static struct seat *seat_of(const struct player *player)
{
    return player->own;
}

// All of its values, in one array that lives as long as the trial.
static float *copy_values(struct player *player)
{
    size_t count;
    const struct part *parts = averager_parts(seat_of(player)->averager, &count);
    float *values = ARENA_ARRAY(&player->trial->arena, float, player->trial->params->num_values), *next = values;
    for (size_t i = 0; i < count; next += parts[i++].count)
        memcpy(next, part_values(&parts[i]), parts[i].count * sizeof *next);
    return values;
}

static uint64_t digest_of(const struct trial *trial, const float *values)
{
    return hash_bytes(0, span_of(values, trial->params->num_values * sizeof *values));
}

static float *note_state(struct player *player)
{
    struct minutes *minutes = player->trial->own;
    float *values = copy_values(player);
    *ARRAY_APPEND(minutes->states) = digest_of(player->trial, values);
    return values;
}

static float *draw_values(struct player *player)
{
    size_t count;
    const struct part *parts = averager_parts(seat_of(player)->averager, &count);
    for (size_t i = 0; i < count; i++)
        random_floats(&player->trial->random, part_values(&parts[i]), parts[i].count, 1);
    return note_state(player);
}

static void start_averager(struct player *player)
{
    struct trial *trial = player->trial;
    const struct trial_params *params = trial->params;
    struct averager_options options = averager_default_options("trial");
    options.mode = dht_status(player->dht).client || (player->number && trial_chance(trial, 0.1)) ? MODE_CLIENT
                   : trial_chance(trial, 0.1)                                                     ? MODE_AUX
                                                                                                  : MODE_NODE;
    options.bandwidth = trial_chance(trial, 0.5) ? NAN : 1 + random_exponential(&trial->random, 10);
    options.target_group_size = params->group_size;
    options.codec = (enum codec)params->compression;
    options.part_bytes = params->part_bytes;
    options.connections = (unsigned)params->connections;
    options.matchmaking_ns = MATCHMAKING_NS;
    options.silence_ns = SILENCE_NS;
    struct tensor_list tensors = {.count = TENSORS};
    for (size_t i = 0; i < TENSORS; i++) {
        size_t count = i ? params->num_values / 3 : params->num_values - params->num_values / 3;
        tensors.items[i] = tensor_matrix(1, count, payload_allocate(count * sizeof(float), &(uint8_t *){NULL}));
    }
    struct seat *seat = player->own = ARENA_ARRAY(&trial->arena, struct seat, 1);
    *seat = (struct seat){averager_create(player->dht, &options, tensors.items, TENSORS), options.mode};
    tensor_list_clear(&tensors);
    draw_values(player);
}

static void stop_averager(struct player *player)
{
    averager_free(seat_of(player)->averager);
}

static bool lists(const struct turn *turn, const struct turn *member)
{
    for (size_t i = 0; i < turn->member_count; i++)
        if (turn->members[i] == member)
            return true;
    return false;
}

static bool read_members(struct turn *turn, const struct step_report *report)
{
    struct trial *trial = turn->ticket.player->trial;
    const struct minutes *minutes = trial->own;
    if (report->member_count == 1 || report->member_count > trial->params->group_size)
        return false;
    for (size_t i = 0; i < report->member_count; i++) {
        struct span data = report->members[i].user_data;
        size_t serial = data.size == 5 ? read_big_endian(data.data + 1, 4) : SIZE_MAX;
        if (serial >= minutes->turns.count || lists(turn, minutes->turns.items[serial]))
            return false;
        turn->members[turn->member_count++] = minutes->turns.items[serial];
    }
    return report->member_count == 0 || lists(turn, turn);
}

// A member that gave up on its leader may be listed in one group and take part in another. Then the first is not full.
static void check_agreement(const struct turn *turn)
{
    const struct minutes *minutes = turn->ticket.player->trial->own;
    for (size_t i = 0; i < minutes->turns.count; i++) {
        const struct turn *other = minutes->turns.items[i];
        bool must_agree =
            (turn->is_full && lists(turn, other) && other->member_count) || (other->is_full && lists(other, turn));
        if (must_agree && memcmp(turn->members, other->members, sizeof turn->members) != 0)
            violate(turn->ticket.player->trial->run, INVARIANT_GROUP_AGREED,
                    "peers %u and %u averaged together, but each reports another group", turn->ticket.player->number,
                    other->ticket.player->number);
    }
}

// Whether the values from `first` on are the weighted mean of those members, which are bits of `subset`.
static bool is_mean_of(const struct turn *turn, unsigned subset, const float *after, size_t first, size_t count)
{
    double tolerance = turn->ticket.player->trial->params->compression ? 1e-2 : 1e-5;
    for (size_t i = first; i < first + count; i++) {
        double sum = 0, weight = 0;
        for (size_t member = 0; member < turn->member_count; member++) {
            double own_weight = subset >> member & 1 ? turn->members[member]->weight : 0;
            sum += own_weight * turn->members[member]->before[i];
            weight += own_weight;
        }
        if (!(fabs(after[i] - (weight > 0 ? sum / weight : turn->before[i])) <= tolerance))
            return false;
    }
    return true;
}

static void check_values(const struct turn *turn, enum step_status status, const float *after)
{
    static const char *const STATUSES[] = {"full", "partial", "failed"};
    static const char *const CLAIMS[] = {"their weighted mean", "the weighted mean of any of them", "as it was"};
    struct player *player = turn->ticket.player;
    size_t part_count;
    const struct part *parts = averager_parts(seat_of(player)->averager, &part_count);
    unsigned all = (1U << turn->member_count) - 1;
    for (size_t i = 0, first = 0; i < part_count; first += parts[i++].count) {
        bool holds = false;
        for (unsigned subset = status == STEP_FULL ? all : 0; !holds && subset <= (status == STEP_FAILED ? 0 : all);
             subset++)
            holds = is_mean_of(turn, subset, after, first, parts[i].count);
        if (!holds)
            violate(player->trial->run, INVARIANT_WEIGHTED_MEAN,
                    "after a %s step with %zu members, part %zu of peer %u is not %s", STATUSES[status],
                    turn->member_count, i, player->number, CLAIMS[status]);
    }
}

static void on_stepped(void *context, const struct step_report *report)
{
    struct turn *turn = context;
    struct player *player = turn->ticket.player;
    struct trial *trial = player->trial;
    if (!ticket_close(&turn->ticket))
        return;
    seat_of(player)->is_busy = false;
    turn->is_full = report->status == STEP_FULL;
    if (!read_members(turn, report)) {
        violate(trial->run, INVARIANT_GROUP_AGREED, "peer %u reports a group of %zu that nobody can have formed",
                player->number, report->member_count);
        return;
    }
    if (turn->member_count)
        check_agreement(turn);
    check_values(turn, report->status, note_state(player));
    struct minutes *minutes = trial->own;
    minutes->full_probes += trial->is_probing && turn->is_full;
    minutes->partial_probes += trial->is_probing && turn->member_count && !turn->is_full;
}

static void step(struct player *player)
{
    struct trial *trial = player->trial;
    struct minutes *minutes = trial->own;
    struct turn *turn = TICKET_OPEN(player, struct turn, "a step");
    double weight = trial_chance(trial, 0.05) ? 0 : 0.25 + 3 * random_fraction(&trial->random);
    uint8_t serial[5] = {0xce}; // msgpack's 32-bit integer
    write_big_endian(serial + 1, 4, minutes->turns.count);
    *ARRAY_APPEND(minutes->turns) = turn;
    turn->weight = seat_of(player)->mode == MODE_AUX ? 0 : weight;
    turn->before = draw_values(player);
    seat_of(player)->is_busy = true;
    averager_step(seat_of(player)->averager,
                  &(struct step_request){.weight = weight,
                                         .user_data = span_of(serial, sizeof serial),
                                         .timeout_ns = trial->is_probing ? PROBE_TIMEOUT_NS : STEP_TIMEOUT_NS,
                                         .done = on_stepped,
                                         .context = turn});
}

static void on_downloaded(void *context, const char *error)
{
    struct turn *turn = context;
    struct player *player = turn->ticket.player;
    const struct minutes *minutes = player->trial->own;
    if (!ticket_close(&turn->ticket))
        return;
    seat_of(player)->is_busy = false;
    uint64_t digest = digest_of(player->trial, copy_values(player));
    bool is_whole = error && digest == digest_of(player->trial, turn->before);
    for (size_t i = 0; !error && i < minutes->states.count; i++)
        is_whole |= minutes->states.items[i] == digest;
    if (!is_whole)
        violate(player->trial->run, INVARIANT_WHOLE_CONTENT, "after a download that %s, peer %u holds %s",
                error ? "failed" : "succeeded", player->number, error ? "other values" : "a state that nobody had");
}

static void act(struct player *player)
{
    if (seat_of(player)->is_busy)
        return;
    if (!trial_chance(player->trial, 0.1)) {
        step(player);
        return;
    }
    struct turn *turn = TICKET_OPEN(player, struct turn, "a download");
    turn->before = copy_values(player);
    seat_of(player)->is_busy = true;
    averager_download(seat_of(player)->averager, on_downloaded, turn);
}

// An applicant can give up on its leader just as it is accepted, so even without a fault one round may be partial.
static bool probe(struct trial *trial, unsigned round)
{
    struct minutes *minutes = trial->own;
    size_t ready = 0;
    for (size_t peer = 0; peer < trial->params->num_peers; peer++)
        ready += player_is_ready(&trial->players[peer]);
    if (ready < 2 || (minutes->full_probes > 0 && minutes->partial_probes == 0))
        return false;
    if (round == PROBE_ROUNDS)
        violate(trial->run, INVARIANT_RECOVERS, "%zu peers stepped at once %d times without a fault, and %s", ready,
                PROBE_ROUNDS, minutes->partial_probes ? "still lose members" : "form no group");
    minutes->full_probes = minutes->partial_probes = 0;
    for (size_t peer = 0; peer < trial->params->num_peers; peer++)
        if (player_is_ready(&trial->players[peer]))
            step(&trial->players[peer]);
    return true;
}

static void end(struct trial *trial)
{
    struct minutes *minutes = trial->own;
    free(minutes->turns.items);
    free(minutes->states.items);
}

const struct trial_rules AVERAGING_RULES = {begin, start_averager, act, probe, stop_averager, end};
