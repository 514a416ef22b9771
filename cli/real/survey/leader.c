#include "cli/real/survey/leader.h"

#include "base/log.h"
#include "base/text.h"
#include "cli/real/survey/scenario_text.h"

#include <math.h>
#include <stdlib.h>

// A measurement lasts at least so many round trips, since TCP needs them to reach its rate.
#define MEASURED_ROUND_TRIPS 30
// An order may take a few times as long as it should, and this much more, before its machine is dropped.
#define OVERTIME_FACTOR 4
#define OVERTIME_S 180
#define RATE_MAX_BITS_PER_S 1e14
#define PROGRESS_PERIOD_NS (15 * NS_PER_S)

enum phase {
    MEETING,
    ROSTER,
    CALIBRATION,
    PINGS,
    RATES,
    ROLL_CALL,
    FAREWELL
};

struct seat {
    struct leader *leader;
    handle stream;
    unsigned owed_answers;
};

struct leader {
    struct member *member;
    struct leader_options options;
    struct findings *findings;
    struct seat seats[SURVEY_MACHINES_MAX];
    enum phase phase;
    int64_t deadline_ns, reported_ns;
    struct survey_step step;
    size_t step_index, present_at_step;
    double moved_bytes;
    bool is_advancing, has_failures;
};

static struct world *world_of(const struct leader *leader)
{
    return leader->member->flows.world;
}

static bool is_running(const struct leader *leader)
{
    return leader->member->loop_peer->self.peer != NULL;
}

static timer_fn advance;

// The next phase begins from a timer, because the leader's own member may answer while orders are still being given.
static void advance_soon(struct leader *leader)
{
    if (!leader->is_advancing && is_running(leader))
        world_after(world_of(leader), 0, advance, leader);
    leader->is_advancing = true;
}

static void lose(struct leader *leader, size_t index, const char *reason)
{
    struct surveyed_machine *machine = &leader->findings->machines[index];
    leader->seats[index].owed_answers = 0;
    world_cancel(world_of(leader), leader->seats[index].stream);
    advance_soon(leader);
    if (!machine->is_present || leader->phase == FAREWELL || !is_running(leader))
        return;
    machine->is_present = false;
    error_set(&machine->absence, "%s was lost: %s", machine->name, reason);
    log_warning("%s", machine->absence.message);
}

static void give_order(struct leader *leader, size_t index, json_t *order)
{
    leader->seats[index].owed_answers++;
    if (index > 0) {
        survey_send(world_of(leader), leader->seats[index].stream, order);
        return;
    }
    member_obey(leader->member, order);
    json_decref(order);
}

static void begin_phase(struct leader *leader, enum phase phase, double expected_s)
{
    leader->phase = phase;
    leader->deadline_ns = world_now_ns(world_of(leader)) + to_ns(OVERTIME_FACTOR * expected_s + OVERTIME_S);
    advance_soon(leader);
}

static void order_all(struct leader *leader, enum phase phase, json_t *order)
{
    begin_phase(leader, phase, 0);
    for (size_t i = phase == FAREWELL; i < leader->findings->machine_count; i++)
        if (leader->findings->machines[i].is_present)
            give_order(leader, i, json_incref(order));
    json_decref(order);
}

static void take_rate(struct leader *leader, size_t index, const json_t *answer)
{
    double number = survey_number(json_object_get(answer, "number"), 0, (double)leader->step.probe_count - 1);
    if (isnan(number) || leader->step.probes[(size_t)number].machine != index)
        return;
    leader->step.probes[(size_t)number].bits_per_s =
        survey_number(json_object_get(answer, "rate"), 0, RATE_MAX_BITS_PER_S);
    leader->moved_bytes += fmax(survey_number(json_object_get(answer, "bytes"), 0, 2 * SURVEY_BYTES_MAX), 0);
}

static void take_answer(struct leader *leader, size_t index, const json_t *answer)
{
    struct surveyed_machine *machine = &leader->findings->machines[index];
    const char *error = json_text_at(answer, "error");
    if (leader->seats[index].owed_answers == 0 || leader->phase == FAREWELL)
        return;
    leader->seats[index].owed_answers--;
    advance_soon(leader);
    if (error) {
        struct error printable;
        text_sanitize(printable.message, sizeof printable.message, span_of_text(error));
        log_warning("a measurement on %s has failed: %s", machine->name, printable.message);
        leader->has_failures = true;
    } else if (leader->phase == CALIBRATION) {
        findings_take_profile(leader->findings, index, json_object_get(answer, "profile"));
    } else if (leader->phase == RATES) {
        take_rate(leader, index, answer);
    } else if (leader->phase == PINGS) {
        const json_t *list = json_object_get(answer, "round_trips");
        for (size_t i = 0; i < leader->findings->machine_count; i++)
            machine->round_trips_s[i] = i == index ? NAN : survey_number(json_array_get(list, i), 1e-9, 60);
    }
}

static void on_own_answer(void *context, json_t *answer)
{
    take_answer(context, 0, answer);
    json_decref(answer);
}

static void on_answer(void *context, struct payload *message)
{
    struct seat *seat = context;
    world_grant(world_of(seat->leader), seat->stream, message->size);
    json_t *answer = survey_unpack(message);
    if (answer)
        take_answer(seat->leader, (size_t)(seat - seat->leader->seats), answer);
    json_decref(answer);
}

// During the meeting, the seat is free again for a machine that is started anew.
static void on_closed(void *context, struct outcome outcome)
{
    struct seat *seat = context;
    size_t index = (size_t)(seat - seat->leader->seats);
    lose(seat->leader, index,
         outcome.failure == FAILURE_TIMEOUT ? "it has been silent for too long (--rank_timeout)" : outcome.detail);
    if (seat->leader->phase == MEETING)
        seat->leader->findings->machines[index].id = (struct peer_id){0};
}

// An id of size 0 finds a free seat. Returns the number of machines if there is no such seat.
static size_t find_seat(const struct leader *leader, const struct peer_id *id)
{
    size_t index = 1;
    while (index < leader->findings->machine_count && !peer_id_equal(&leader->findings->machines[index].id, id))
        index++;
    return index;
}

// The address from which a machine has reached the leader goes first, so that the leader's address chooses the network.
static void rank_addresses(struct leader *leader, struct surveyed_machine *machine)
{
    struct buffer ranked = {0};
    struct span own = buffer_span(&machine->addresses);
    struct span lists[] = {world_addresses_as_seen(world_of(leader), &machine->id, own), own};
    for (size_t i = 0; i < COUNT_OF(lists); i++)
        for (struct multiaddr address; address_list_next(&lists[i], &address);)
            if (!multiaddr_is_loopback(&address))
                address_list_add(&ranked, &address, ADDRESS_LIST_MAX);
    if (ranked.size == 0)
        buffer_append(&ranked, own);
    buffer_free(&machine->addresses);
    machine->addresses = ranked;
}

// Returns NULL, or why the machine is refused.
static const char *take_hello(struct leader *leader, const struct peer_id *from, const json_t *hello)
{
    size_t count = leader->findings->machine_count;
    double rank = survey_number(json_object_get(hello, "rank"), 0, (double)count - 1);
    size_t index = rank >= 1 ? (size_t)rank : find_seat(leader, &(struct peer_id){0});
    if (leader->phase != MEETING || index == count)
        return "it has begun without this machine";
    struct surveyed_machine *machine = &leader->findings->machines[index];
    if (isnan(rank) || machine->id.size || find_seat(leader, from) < count)
        return "it has no place for this rank or identity; another job may be using this port";
    if (!findings_take_hello(machine, from, hello))
        return "the hello is malformed";
    rank_addresses(leader, machine);
    return NULL;
}

static void serve_hello(void *context, const struct request *request)
{
    json_t *hello = survey_unpack(request->message);
    const char *refusal = take_hello(context, request->from, hello);
    json_decref(hello);
    if (refusal)
        world_refuse(world_of(context), request->id, refusal);
    else
        world_reply(world_of(context), request->id, payload_copy_of((struct span){0}));
}

static void serve_orders(void *context, const struct request *request)
{
    static const struct stream_events EVENTS = {.message = on_answer, .closed = on_closed};
    struct leader *leader = context;
    struct findings *findings = leader->findings;
    size_t index = find_seat(leader, request->from);
    if (leader->phase != MEETING || index == findings->machine_count || findings->machines[index].is_present) {
        world_refuse(world_of(leader), request->id, "the survey has no place for this machine");
        return;
    }
    leader->seats[index] = (struct seat){leader, request->id};
    findings->machines[index].is_present = true;
    world_accept(
        world_of(leader), request->id,
        &(struct stream_reader){&EVENTS, &leader->seats[index], SURVEY_CREDIT_BYTES, leader->member->silence_ns});
    log_info("%s has come: %zu of %zu", findings->machines[index].name, findings_count_present(findings),
             findings->machine_count);
    advance_soon(leader);
}

// The others know the leader's address already.
static void send_roster(struct leader *leader)
{
    json_t *roster = json_array();
    findings_make_names_unique(leader->findings, ROOT_HOST_NAME);
    for (size_t i = 0; i < leader->findings->machine_count; i++) {
        struct surveyed_machine *machine = &leader->findings->machines[i];
        if (machine->is_present) {
            json_array_append_new(
                roster, json_pack("{s:s, s:o}", "id", peer_id_to_text(&machine->id).text, "addresses",
                                  survey_addresses_text(i ? buffer_span(&machine->addresses) : (struct span){0})));
            continue;
        }
        json_array_append_new(roster, json_null());
        error_set(&machine->absence, "machine %zu of %zu (rank %zu) did not arrive within %s (--rank_timeout)", i + 1,
                  leader->findings->machine_count, i, unit_format(UNIT_SECONDS, leader->options.arrival_s).text);
        log_warning("%s", machine->absence.message);
    }
    order_all(leader, ROSTER, json_pack("{s:s, s:o}", "order", "roster", "machines", roster));
}

// Processes on one machine would disturb each other, so only the first of them measures.
static void start_calibration(struct leader *leader)
{
    const struct findings *findings = leader->findings;
    begin_phase(leader, CALIBRATION, leader->options.calibration_s);
    for (size_t i = 0; leader->options.calibration_s > 0 && i < findings->machine_count; i++) {
        size_t first = 0;
        while (first < i && !(findings->machines[first].is_present && findings_same_host(findings, first, i)))
            first++;
        if (first == i && findings->machines[i].is_present)
            give_order(leader, i,
                       json_pack("{s:s, s:f}", "order", "calibrate", "seconds", leader->options.calibration_s));
    }
}

static double step_duration_s(const struct leader *leader)
{
    double duration_s = leader->options.duration_s;
    for (size_t i = 0; i < leader->step.probe_count; i++)
        duration_s = fmax(duration_s, MEASURED_ROUND_TRIPS * leader->step.probes[i].round_trip_s);
    // One connection that leaves slow start early takes long to reach its rate, where many make up for each other.
    bool is_single = leader->step.probe_count > 0 && leader->step.probes[0].connections[0] == 1;
    return fmin(is_single ? 2 * duration_s : duration_s, SURVEY_SECONDS_MAX);
}

static void warn_of_hidden_machines(const struct findings *findings)
{
    for (size_t i = 1; i < findings->machine_count; i++) {
        const char *name = findings->machines[i].name;
        if (findings->machines[i].is_present && !findings_is_reachable(findings, i))
            log_warning("the others cannot dial %s, so it gets reachable = false; is it behind NAT or a firewall?",
                        name);
        for (size_t j = 0; findings->machines[i].is_present && j < i; j++)
            if (findings->machines[j].is_present && isnan(findings_round_trip_s(findings, i, j)) &&
                (findings_is_reachable(findings, i) || findings_is_reachable(findings, j)))
                log_warning("%s and %s cannot connect, which a scenario cannot say", findings->machines[j].name, name);
    }
}

static void announce_rates(struct leader *leader)
{
    double total_s = 0;
    size_t probe_count = 0;
    for (size_t i = 0; i < schedule_step_count(leader->findings); i++) {
        schedule_plan_step(leader->findings, i, &leader->step);
        total_s += leader->step.probe_count ? step_duration_s(leader) : 0;
        probe_count += leader->step.probe_count;
    }
    log_info("measuring rates in %zu site%s: about %s, and no more than about %s", leader->findings->site_count,
             leader->findings->site_count > 1 ? "s" : "", unit_format(UNIT_SECONDS, total_s).text,
             unit_format(UNIT_BYTES, (double)probe_count * leader->options.most_bytes).text);
    leader->reported_ns = world_now_ns(world_of(leader));
}

static void order_probe(struct leader *leader, size_t number, double duration_s)
{
    const struct rate_probe *probe = &leader->step.probes[number];
    json_t *partners = json_array();
    for (size_t i = 0; i < probe->partner_count; i++)
        json_array_append_new(partners, json_pack("{s:i, s:i}", "machine", (int)probe->partners[i], "connections",
                                                  (int)probe->connections[i]));
    give_order(leader, probe->machine,
               json_pack("{s:s, s:i, s:o, s:b, s:f, s:f, s:f}", "order", "flow", "number", (int)number, "partners",
                         partners, "pulls", probe->pulls, "seconds", duration_s, "bytes", leader->options.most_bytes,
                         "rtt", probe->round_trip_s));
}

static void say_farewell(struct leader *leader)
{
    order_all(leader, FAREWELL, json_pack("{s:s}", "order", "end"));
}

static void start_step(struct leader *leader)
{
    size_t count = schedule_step_count(leader->findings);
    for (; leader->step_index < count; leader->step_index++) {
        schedule_plan_step(leader->findings, leader->step_index, &leader->step);
        if (leader->step.probe_count > 0)
            break;
    }
    if (leader->step_index == count) {
        findings_raise_host_rates(leader->findings);
        log_info("the measurements have moved %s", unit_format(UNIT_BYTES, leader->moved_bytes).text);
        say_farewell(leader);
        return;
    }
    if (world_now_ns(world_of(leader)) > leader->reported_ns + PROGRESS_PERIOD_NS) {
        log_info("step %zu of at most %zu", leader->step_index + 1, count);
        leader->reported_ns = world_now_ns(world_of(leader));
    }
    double duration_s = step_duration_s(leader);
    leader->present_at_step = findings_count_present(leader->findings);
    begin_phase(leader, RATES, duration_s);
    for (size_t i = 0; i < leader->step.probe_count; i++)
        order_probe(leader, i, duration_s);
}

static bool is_phase_over(const struct leader *leader)
{
    if (leader->phase == MEETING)
        return findings_count_present(leader->findings) == leader->findings->machine_count ||
               world_now_ns(world_of(leader)) >= leader->deadline_ns;
    for (size_t i = 0; i < leader->findings->machine_count; i++)
        if (leader->seats[i].owed_answers > 0)
            return false;
    return true;
}

static void advance(void *context, enum failure failure)
{
    struct leader *leader = context;
    leader->is_advancing = false;
    if (failure || !is_phase_over(leader))
        return;
    size_t present = findings_count_present(leader->findings);
    if (leader->phase == MEETING) {
        send_roster(leader);
    } else if (leader->phase == FAREWELL) {
        loop_peer_stop(leader->member->loop_peer, EXIT_DONE);
    } else if (present < 2 || !leader->findings->machines[0].is_present) {
        say_farewell(leader);
    } else if (leader->phase == ROSTER) {
        start_calibration(leader);
    } else if (leader->phase == CALIBRATION) {
        log_info("measuring round trips");
        order_all(leader, PINGS, json_pack("{s:s}", "order", "ping"));
    } else if (leader->phase == PINGS) {
        findings_group_sites(leader->findings);
        warn_of_hidden_machines(leader->findings);
        announce_rates(leader);
        start_step(leader);
    } else if (leader->phase == RATES) {
        order_all(leader, ROLL_CALL, json_pack("{s:s}", "order", "roll_call"));
    } else {
        if (present == leader->present_at_step) {
            schedule_record_step(&leader->step);
            leader->step_index++;
        }
        start_step(leader);
    }
}

static void on_tick(void *context, enum failure failure)
{
    struct leader *leader = context;
    if (failure)
        return;
    bool is_late = world_now_ns(world_of(leader)) >= leader->deadline_ns;
    for (size_t i = 0; i < leader->findings->machine_count; i++)
        if (is_late && leader->seats[i].owed_answers > 0)
            lose(leader, i, "a measurement on it did not end");
        else if (i > 0 && leader->findings->machines[i].is_present)
            survey_send_keepalive(world_of(leader), leader->seats[i].stream);
    advance_soon(leader);
    world_after(world_of(leader), survey_keepalive_period_ns(leader->member->silence_ns), on_tick, leader);
}

struct leader *leader_start(struct member *member, const struct leader_options *options)
{
    struct leader *leader = NEW(struct leader);
    *leader = (struct leader){member, *options, findings_create(options->machine_count)};
    member_open(member, on_own_answer, leader);
    struct world *world = world_of(leader);
    json_t *hello = member_hello(member);
    leader->findings->machines[0].is_present = findings_take_hello(leader->findings->machines, &world->self, hello);
    json_decref(hello);
    leader->deadline_ns = world_now_ns(world) + to_ns(options->arrival_s);
    world_serve(world, SURVEY_HELLO, HANDLER_CALL, serve_hello, leader);
    world_serve(world, SURVEY_ORDERS, HANDLER_STREAM, serve_orders, leader);
    on_tick(leader, FAILURE_NONE);
    return leader;
}

struct findings *leader_findings(struct leader *leader)
{
    return leader->phase == FAREWELL ? leader->findings : NULL;
}

bool leader_has_gaps(const struct leader *leader)
{
    return leader->has_failures || findings_count_present(leader->findings) < leader->findings->machine_count;
}

void leader_free(struct leader *leader)
{
    if (leader)
        findings_free(leader->findings);
    free(leader);
}
