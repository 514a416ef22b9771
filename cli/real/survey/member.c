#include "cli/real/survey/member.h"

#include "base/machine.h"
#include "cli/real/calibrate/calibrate.h"
#include "cli/real/survey/pings.h"
#include "scenarios/loader/sections.h"

#include <stdlib.h>
#include <sys/utsname.h>

#define RUNNING_ORDERS_MAX (2 * SURVEY_PARTNERS_MAX)

struct running_order {
    struct member *member;
    json_int_t number;
    // The rest is for a calibration.
    struct job job;
    struct calibrate_options options;
    struct host_profile profile;
    bool is_calibrated;
    struct error error;
};

void member_open(struct member *member, void (*answer)(void *context, json_t *answer), void *context)
{
    member->answer = answer;
    member->context = context;
    member->flows = (struct flows){loop_peer_world(member->loop_peer), member->roster, 0, member->silence_ns};
    flows_serve(&member->flows);
    pings_serve(member->flows.world);
}

// Processes with the same boot id share a machine, whatever their host names are.
json_t *member_hello(const struct member *member)
{
    struct utsname system = {0};
    struct buffer description = {0}, boot_id = {0};
    struct error ignored;
    uname(&system);
    machine_describe(&description);
    buffer_read_file(&boot_id, "/proc/sys/kernel/random/boot_id", KIB, &ignored);
    json_t *hello = json_pack(
        "{s:o, s:i, s:o, s:o, s:i, s:o}", "name", json_text(member->name ? member->name : system.nodename), "rank",
        (int)member->rank, "machine", json_text(buffer_text(&description)), "boot_id", json_text(buffer_text(&boot_id)),
        "cores", (int)machine_cores(), "addresses", survey_addresses_text(world_own_addresses(member->flows.world)));
    buffer_free(&description);
    buffer_free(&boot_id);
    return hello;
}

static void finish_order(struct running_order *running, json_t *answer)
{
    struct member *member = running->member;
    json_object_set_new(answer, "number", json_integer(running->number));
    free(running);
    member->running_orders--;
    if (member->loop_peer->self.peer)
        member->answer(member->context, answer);
    else
        json_decref(answer);
}

static void fail_order(struct running_order *running, const char *reason)
{
    finish_order(running, json_pack("{s:o}", "error", json_text(reason)));
}

static bool take_roster(struct running_order *running, const json_t *order)
{
    struct member *member = running->member;
    const json_t *machines = json_object_get(order, "machines");
    if (json_array_size(machines) > SURVEY_MACHINES_MAX || member->flows.member_count > 0)
        return false;
    member->flows.member_count = json_array_size(machines);
    for (size_t i = 0; i < member->flows.member_count; i++) {
        const char *id = json_text_at(json_array_get(machines, i), "id");
        const char *text = json_text_at(json_array_get(machines, i), "addresses");
        struct buffer addresses = {0};
        struct error ignored;
        if (!id || !peer_id_from_text(&member->roster[i], span_of_text(id)))
            member->roster[i] = (struct peer_id){0};
        else if (text && address_list_parse(&addresses, text, NULL, &ignored) && addresses.size &&
                 !peer_id_equal(&member->roster[i], &member->flows.world->self))
            real_peer_introduce(member->loop_peer->self.peer, &member->roster[i], buffer_span(&addresses));
        buffer_free(&addresses);
    }
    finish_order(running, json_object());
    return true;
}

static void run_calibration(struct job *job, struct device_queue *queue)
{
    (void)queue;
    struct running_order *running = CONTAINER_OF(job, struct running_order, job);
    running->is_calibrated = calibrate_profile(&running->options, &running->profile, &running->error);
}

static void on_calibrated(struct job *job, enum failure failure)
{
    struct running_order *running = CONTAINER_OF(job, struct running_order, job);
    if (failure || !running->is_calibrated) {
        fail_order(running, running->error.message);
        return;
    }
    json_t *profile = json_object();
    for (const struct field *field = PROFILE_FIELDS; field->name; field++)
        json_object_set_new(profile, field->name, json_plain_number(field_number(field, &running->profile)));
    finish_order(running, json_pack("{s:o}", "profile", profile));
}

// It runs as a job, so that the keepalives go on.
static bool start_calibration(struct running_order *running, const json_t *order)
{
    struct member *member = running->member;
    running->options = (struct calibrate_options){
        member->device, survey_number(json_object_get(order, "seconds"), 0, SURVEY_SECONDS_MAX),
        member->loop_peer->flags.options.allow_plaintext};
    if (isnan(running->options.duration_s) || member->running_orders > 1)
        return false;
    running->job = (struct job){run_calibration, on_calibrated, "calibrate"};
    world_compute(member->flows.world, &running->job);
    return true;
}

static void on_pinged(void *context, const double *round_trips_s, size_t count)
{
    json_t *list = json_array();
    for (size_t i = 0; i < count; i++)
        json_array_append_new(list, json_plain_number(round_trips_s[i]));
    finish_order(context, json_pack("{s:o}", "round_trips", list));
}

static void on_flow_measured(void *context, struct flow_result result)
{
    if (result.error)
        fail_order(context, result.error);
    else
        finish_order(context, json_pack("{s:f, s:f}", "rate", result.bits_per_s, "bytes", result.bytes));
}

static bool start_flow(struct running_order *running, const json_t *order)
{
    struct member *member = running->member;
    const json_t *partners = json_object_get(order, "partners");
    struct flow_order flow = {.partner_count = json_array_size(partners),
                              .pulls = json_is_true(json_object_get(order, "pulls")),
                              .duration_s = survey_number(json_object_get(order, "seconds"), 1e-3, SURVEY_SECONDS_MAX),
                              .most_bytes = survey_number(json_object_get(order, "bytes"), 0, SURVEY_BYTES_MAX),
                              .round_trip_s = survey_number(json_object_get(order, "rtt"), 0, SURVEY_SECONDS_MAX)};
    if (flow.partner_count > SURVEY_PARTNERS_MAX || isnan(flow.duration_s + flow.most_bytes + flow.round_trip_s))
        return false;
    for (size_t i = 0; i < flow.partner_count; i++) {
        const json_t *partner = json_array_get(partners, i);
        double index = survey_number(json_object_get(partner, "machine"), 0, (double)member->flows.member_count - 1);
        double connections = survey_number(json_object_get(partner, "connections"), 1, SURVEY_CONNECTIONS_MAX);
        if (isnan(index + connections))
            return false;
        flow.partners[i] = member->roster[(size_t)index];
        flow.connections[i] = (unsigned)connections;
        if (flow.partners[i].size == 0 || peer_id_equal(&flow.partners[i], &member->flows.world->self))
            return false;
    }
    flows_measure(&member->flows, &flow, on_flow_measured, running);
    return true;
}

static bool start_order(struct running_order *running, const char *kind, const json_t *order)
{
    struct member *member = running->member;
    if (strcmp(kind, "roster") == 0)
        return take_roster(running, order);
    if (strcmp(kind, "calibrate") == 0)
        return start_calibration(running, order);
    if (strcmp(kind, "flow") == 0)
        return start_flow(running, order);
    if (strcmp(kind, "ping") == 0 && member->flows.member_count > 0)
        pings_start(member->flows.world, member->roster, member->flows.member_count, on_pinged, running);
    else if (strcmp(kind, "roll_call") == 0)
        finish_order(running, json_object());
    else
        return false;
    return true;
}

void member_obey(struct member *member, const json_t *order)
{
    const char *kind = json_text_at(order, "order");
    struct running_order *running = NEW(struct running_order);
    *running = (struct running_order){member, json_integer_value(json_object_get(order, "number"))};
    if (++member->running_orders > RUNNING_ORDERS_MAX || !kind || !start_order(running, kind, order))
        fail_order(running, "it cannot follow the order; all machines need the same version of Apiary");
}

void member_free(struct member *member)
{
    payload_release(member->flows.filler);
}
