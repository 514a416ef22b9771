#include "cli/real/run/rank_mesh.h"

#include "base/machine.h"
#include "cli/real/run/rendezvous.h"

#include <stdlib.h>

#define SIGNS_OF_LIFE_PER_TIMEOUT 10

struct ray {
    struct rank_link rank_link;
    struct rank_mesh *rank_mesh; // NULL unless it is open
    int64_t heard_ns;
};

struct rank_mesh {
    uint32_t rank, rank_count;
    struct ray *rays;   // by rank
    json_t *machines;   // NULL for a fork
    int64_t timeout_ns; // of silence
    int64_t shown_life_ns;
    const struct rank_mesh_events *events;
    void *context;
};

static struct rank_mesh *create(struct run_env *env, uint32_t rank, uint32_t rank_count, int64_t timeout_ns)
{
    struct rank_mesh *rank_mesh = NEW(struct rank_mesh);
    *rank_mesh = (struct rank_mesh){rank, rank_count, NEW_ARRAY(struct ray, rank_count), .timeout_ns = timeout_ns};
    env->rank = rank;
    env->rank_count = rank_count;
    return rank_mesh;
}

struct rank_mesh *rank_mesh_fork(struct run_env *env, struct error *error)
{
    struct rank_link rank_link;
    if (!rank_link_fork(&rank_link, error))
        return NULL;
    struct rank_mesh *rank_mesh = create(env, rank_link.child ? 0 : 1, 2, NEVER_NS);
    rank_mesh->rays[1 - rank_mesh->rank] = (struct ray){rank_link, rank_mesh};
    env->is_forked = true;
    return rank_mesh;
}

struct rank_mesh *rank_mesh_meet(struct run_env *env, const struct launch *launch, const char *purpose,
                                 struct error *error)
{
    struct meeting meeting;
    if (!rendezvous(&meeting, launch, purpose, error))
        return NULL;
    struct rank_mesh *rank_mesh = create(env, launch->rank, launch->rank_count, to_ns(launch->timeout_s));
    rank_mesh->machines = meeting.machines;
    for (uint32_t rank = 0; rank < rank_mesh->rank_count; rank++)
        if (meeting.sockets[rank] >= 0)
            rank_mesh->rays[rank] = (struct ray){{.socket = meeting.sockets[rank]}, rank_mesh};
    memcpy(env->host, meeting.host, sizeof env->host);
    env->on_one_machine = false;
    free(meeting.sockets);
    return rank_mesh;
}

static void close_ray(struct ray *ray)
{
    if (ray->rank_mesh)
        rank_link_close(&ray->rank_link);
    ray->rank_mesh = NULL;
}

static void lose(struct ray *ray, const char *how)
{
    struct rank_mesh *rank_mesh = ray->rank_mesh;
    uint32_t rank = (uint32_t)(ray - rank_mesh->rays);
    const char *machine = json_string_value(json_array_get(rank_mesh->machines, rank));
    struct error cause;
    if (!rank_mesh->machines)
        error_set(&cause, "the process of peer 0 %s; the machine may have run out of memory", how);
    else if (machine)
        error_set(&cause, "rank %u, on %.*s, %s", rank, (int)strcspn(machine, ":"), machine, how);
    else
        error_set(&cause, "rank %u %s", rank, how);
    close_ray(ray);
    rank_mesh->events->lost(rank_mesh->context, rank, cause.message);
}

static void route(struct rank_mesh *rank_mesh, uint32_t from, uint32_t to, const json_t *envelope)
{
    if (rank_mesh->rank != 0)
        to = 0;
    for (uint32_t rank = to == ALL_OTHER_RANKS ? 0 : to; rank <= to && rank < rank_mesh->rank_count; rank++)
        if (rank != from && rank_mesh->rays[rank].rank_mesh)
            rank_link_send(&rank_mesh->rays[rank].rank_link, envelope);
}

void rank_mesh_send(struct rank_mesh *rank_mesh, uint32_t rank, const json_t *note)
{
    json_t *envelope = json_pack("{s:I, s:O}", "to", (json_int_t)rank, "note", note);
    route(rank_mesh, rank_mesh->rank, rank, envelope);
    json_decref(envelope);
}

// An envelope without a note is a sign of life.
static void hear(struct rank_link *rank_link, const json_t *envelope)
{
    struct ray *ray = CONTAINER_OF(rank_link, struct ray, rank_link);
    struct rank_mesh *rank_mesh = ray->rank_mesh;
    if (!envelope) {
        lose(ray, "has ended");
        return;
    }
    ray->heard_ns = machine_monotonic_ns();
    uint32_t from = (uint32_t)(ray - rank_mesh->rays),
             to = (uint32_t)json_integer_value(json_object_get(envelope, "to"));
    const json_t *note = json_object_get(envelope, "note");
    if (note && rank_mesh->rank == 0)
        route(rank_mesh, from, to, envelope);
    if (note && (to == rank_mesh->rank || to == ALL_OTHER_RANKS))
        rank_mesh->events->heard(rank_mesh->context, from, note);
}

void rank_mesh_listen(struct rank_mesh *rank_mesh, struct event_base *base, const struct rank_mesh_events *events,
                      void *context)
{
    rank_mesh->events = events;
    rank_mesh->context = context;
    for (struct ray *ray = rank_mesh->rays; ray < rank_mesh->rays + rank_mesh->rank_count; ray++) {
        ray->heard_ns = machine_monotonic_ns();
        if (ray->rank_mesh)
            rank_link_listen(&ray->rank_link, base, hear);
    }
}

void rank_mesh_keep_watch(struct rank_mesh *rank_mesh)
{
    int64_t now_ns = machine_monotonic_ns();
    if (!rank_mesh->machines || now_ns - rank_mesh->shown_life_ns < rank_mesh->timeout_ns / SIGNS_OF_LIFE_PER_TIMEOUT)
        return;
    // If this process was itself held up, it has yet to read what came meanwhile.
    bool was_awake = now_ns - rank_mesh->shown_life_ns < rank_mesh->timeout_ns / 2;
    rank_mesh->shown_life_ns = now_ns;
    json_t *empty = json_object();
    route(rank_mesh, rank_mesh->rank, ALL_OTHER_RANKS, empty);
    json_decref(empty);
    struct error silence;
    error_set(&silence, "has been silent for %s (--rank_timeout)",
              unit_format(UNIT_SECONDS, to_seconds(rank_mesh->timeout_ns)).text);
    for (struct ray *ray = rank_mesh->rays; was_awake && ray < rank_mesh->rays + rank_mesh->rank_count; ray++)
        if (ray->rank_mesh && now_ns - ray->heard_ns > rank_mesh->timeout_ns)
            lose(ray, silence.message);
}

void rank_mesh_describe_machines(const struct rank_mesh *rank_mesh, struct buffer *text)
{
    for (size_t first = 0, last; first < json_array_size(rank_mesh->machines); first = last + 1) {
        const json_t *machine = json_array_get(rank_mesh->machines, first);
        for (last = first; json_equal(machine, json_array_get(rank_mesh->machines, last + 1));)
            last++;
        if (last == first)
            buffer_print(text, "%srank %zu", first ? "; " : "", first);
        else
            buffer_print(text, "%sranks %zu-%zu", first ? "; " : "", first, last);
        buffer_print(text, " on %s", json_string_value(machine));
    }
}

void rank_mesh_close(struct rank_mesh *rank_mesh)
{
    for (uint32_t rank = 0; rank < rank_mesh->rank_count; rank++)
        close_ray(&rank_mesh->rays[rank]);
    json_decref(rank_mesh->machines);
    free(rank_mesh->rays);
    free(rank_mesh);
}
