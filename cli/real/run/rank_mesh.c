#include "cli/real/run/rank_mesh.h"

#include "base/machine.h"
#include "cli/real/run/rendezvous.h"

#include <stdlib.h>

#define SIGNS_OF_LIFE_PER_TIMEOUT 10

struct ray {
    struct partner partner;
    struct star *star; // NULL unless it is open
    int64_t heard_ns;
};

struct star {
    uint32_t rank, rank_count;
    struct ray *rays;   // by rank
    json_t *machines;   // NULL for a fork
    int64_t timeout_ns; // of silence
    int64_t shown_life_ns;
    const struct star_events *events;
    void *context;
};

static struct star *create(struct stage *stage, uint32_t rank, uint32_t rank_count, int64_t timeout_ns)
{
    struct star *star = NEW(struct star);
    *star = (struct star){rank, rank_count, NEW_ARRAY(struct ray, rank_count), .timeout_ns = timeout_ns};
    stage->rank = rank;
    stage->rank_count = rank_count;
    return star;
}

struct star *star_fork(struct stage *stage, struct error *error)
{
    struct partner partner;
    if (!partner_fork(&partner, error))
        return NULL;
    struct star *star = create(stage, partner.child ? 0 : 1, 2, NEVER_NS);
    star->rays[1 - star->rank] = (struct ray){partner, star};
    stage->is_forked = true;
    return star;
}

struct star *star_meet(struct stage *stage, const struct launch *launch, const char *purpose, struct error *error)
{
    struct meeting meeting;
    if (!rendezvous(&meeting, launch, purpose, error))
        return NULL;
    struct star *star = create(stage, launch->rank, launch->rank_count, to_ns(launch->timeout_s));
    star->machines = meeting.machines;
    for (uint32_t rank = 0; rank < star->rank_count; rank++)
        if (meeting.sockets[rank] >= 0)
            star->rays[rank] = (struct ray){{.socket = meeting.sockets[rank]}, star};
    memcpy(stage->host, meeting.host, sizeof stage->host);
    stage->on_one_machine = false;
    free(meeting.sockets);
    return star;
}

static void close_ray(struct ray *ray)
{
    if (ray->star)
        partner_close(&ray->partner);
    ray->star = NULL;
}

static void lose(struct ray *ray, const char *how)
{
    struct star *star = ray->star;
    uint32_t rank = (uint32_t)(ray - star->rays);
    const char *machine = json_string_value(json_array_get(star->machines, rank));
    struct error cause;
    if (!star->machines)
        error_set(&cause, "the process of peer 0 %s; the machine may have run out of memory", how);
    else if (machine)
        error_set(&cause, "rank %u, on %.*s, %s", rank, (int)strcspn(machine, ":"), machine, how);
    else
        error_set(&cause, "rank %u %s", rank, how);
    close_ray(ray);
    star->events->lost(star->context, rank, cause.message);
}

static void route(struct star *star, uint32_t from, uint32_t to, const json_t *envelope)
{
    if (star->rank != 0)
        to = 0;
    for (uint32_t rank = to == ALL_OTHER_RANKS ? 0 : to; rank <= to && rank < star->rank_count; rank++)
        if (rank != from && star->rays[rank].star)
            partner_send(&star->rays[rank].partner, envelope);
}

void star_send(struct star *star, uint32_t rank, const json_t *note)
{
    json_t *envelope = json_pack("{s:I, s:O}", "to", (json_int_t)rank, "note", note);
    route(star, star->rank, rank, envelope);
    json_decref(envelope);
}

// An envelope without a note is a sign of life.
static void hear(struct partner *partner, const json_t *envelope)
{
    struct ray *ray = CONTAINER_OF(partner, struct ray, partner);
    struct star *star = ray->star;
    if (!envelope) {
        lose(ray, "has ended");
        return;
    }
    ray->heard_ns = machine_monotonic_ns();
    uint32_t from = (uint32_t)(ray - star->rays), to = (uint32_t)json_integer_value(json_object_get(envelope, "to"));
    const json_t *note = json_object_get(envelope, "note");
    if (note && star->rank == 0)
        route(star, from, to, envelope);
    if (note && (to == star->rank || to == ALL_OTHER_RANKS))
        star->events->heard(star->context, from, note);
}

void star_listen(struct star *star, struct event_base *base, const struct star_events *events, void *context)
{
    star->events = events;
    star->context = context;
    for (struct ray *ray = star->rays; ray < star->rays + star->rank_count; ray++) {
        ray->heard_ns = machine_monotonic_ns();
        if (ray->star)
            partner_listen(&ray->partner, base, hear);
    }
}

void star_keep_watch(struct star *star)
{
    int64_t now_ns = machine_monotonic_ns();
    if (!star->machines || now_ns - star->shown_life_ns < star->timeout_ns / SIGNS_OF_LIFE_PER_TIMEOUT)
        return;
    // If this process was itself held up, it has yet to read what came meanwhile.
    bool was_awake = now_ns - star->shown_life_ns < star->timeout_ns / 2;
    star->shown_life_ns = now_ns;
    json_t *empty = json_object();
    route(star, star->rank, ALL_OTHER_RANKS, empty);
    json_decref(empty);
    struct error silence;
    error_set(&silence, "has been silent for %s (--rank_timeout)",
              unit_format(UNIT_SECONDS, to_seconds(star->timeout_ns)).text);
    for (struct ray *ray = star->rays; was_awake && ray < star->rays + star->rank_count; ray++)
        if (ray->star && now_ns - ray->heard_ns > star->timeout_ns)
            lose(ray, silence.message);
}

void star_describe_machines(const struct star *star, struct buffer *text)
{
    for (size_t first = 0, last; first < json_array_size(star->machines); first = last + 1) {
        const json_t *machine = json_array_get(star->machines, first);
        for (last = first; json_equal(machine, json_array_get(star->machines, last + 1));)
            last++;
        if (last == first)
            buffer_print(text, "%srank %zu", first ? "; " : "", first);
        else
            buffer_print(text, "%sranks %zu-%zu", first ? "; " : "", first, last);
        buffer_print(text, " on %s", json_string_value(machine));
    }
}

void star_close(struct star *star)
{
    for (uint32_t rank = 0; rank < star->rank_count; rank++)
        close_ray(&star->rays[rank]);
    json_decref(star->machines);
    free(star->rays);
    free(star);
}
