#include "cli/real/run/rank_mesh.h"

#include "base/machine.h"
#include "cli/real/run/rendezvous.h"

#include <stdlib.h>

#define HEARTBEATS_PER_TIMEOUT 10

struct remote_rank {
    struct rank_link rank_link;
    struct rank_mesh *rank_mesh; // NULL unless the link is open
    int64_t last_received_ns;
};

struct rank_mesh {
    uint32_t rank, rank_count;
    struct remote_rank *remotes; // by rank
    json_t *machines;            // a description of each rank's machine; NULL if the ranks were forked
    int64_t timeout_ns;          // a rank that is silent for this long is lost
    int64_t last_heartbeat_ns;
    const struct rank_mesh_events *events;
    void *context;
};

static struct rank_mesh *create(struct run_env *env, uint32_t rank, uint32_t rank_count, int64_t timeout_ns)
{
    struct rank_mesh *rank_mesh = NEW(struct rank_mesh);
    *rank_mesh =
        (struct rank_mesh){rank, rank_count, NEW_ARRAY(struct remote_rank, rank_count), .timeout_ns = timeout_ns};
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
    rank_mesh->remotes[1 - rank_mesh->rank] = (struct remote_rank){rank_link, rank_mesh};
    env->is_forked = true;
    return rank_mesh;
}

struct rank_mesh *rank_mesh_connect(struct run_env *env, const struct launch *launch, const char *run_digest,
                                    struct error *error)
{
    struct rank_connections connections;
    if (!rendezvous(&connections, launch, run_digest, error))
        return NULL;
    struct rank_mesh *rank_mesh = create(env, launch->rank, launch->rank_count, to_ns(launch->timeout_s));
    rank_mesh->machines = connections.machines;
    for (uint32_t rank = 0; rank < rank_mesh->rank_count; rank++)
        if (connections.sockets[rank] >= 0)
            rank_mesh->remotes[rank] = (struct remote_rank){{.socket = connections.sockets[rank]}, rank_mesh};
    memcpy(env->host, connections.host, sizeof env->host);
    env->on_one_machine = false;
    free(connections.sockets);
    return rank_mesh;
}

static void close_remote(struct remote_rank *remote)
{
    if (remote->rank_mesh)
        rank_link_close(&remote->rank_link);
    remote->rank_mesh = NULL;
}

static void lose_rank(struct remote_rank *remote, const char *how)
{
    struct rank_mesh *rank_mesh = remote->rank_mesh;
    uint32_t rank = (uint32_t)(remote - rank_mesh->remotes);
    const char *machine = json_string_value(json_array_get(rank_mesh->machines, rank));
    struct error cause;
    if (!rank_mesh->machines)
        error_set(&cause, "the process of peer 0 %s; the machine may have run out of memory", how);
    else if (machine)
        error_set(&cause, "rank %u, on %.*s, %s", rank, (int)strcspn(machine, ":"), machine, how);
    else
        error_set(&cause, "rank %u %s", rank, how);
    close_remote(remote);
    rank_mesh->events->lost(rank_mesh->context, rank, cause.message);
}

static void route(struct rank_mesh *rank_mesh, uint32_t from, uint32_t to, const json_t *envelope)
{
    if (rank_mesh->rank != 0)
        to = 0;
    for (uint32_t rank = to == ALL_OTHER_RANKS ? 0 : to; rank <= to && rank < rank_mesh->rank_count; rank++)
        if (rank != from && rank_mesh->remotes[rank].rank_mesh)
            rank_link_send(&rank_mesh->remotes[rank].rank_link, envelope);
}

void rank_mesh_send(struct rank_mesh *rank_mesh, uint32_t rank, const json_t *message)
{
    json_t *envelope = json_pack("{s:I, s:O}", "to", (json_int_t)rank, "note", message);
    route(rank_mesh, rank_mesh->rank, rank, envelope);
    json_decref(envelope);
}

// An envelope without a message is a heartbeat.
static void on_message(struct rank_link *rank_link, const json_t *envelope)
{
    struct remote_rank *remote = CONTAINER_OF(rank_link, struct remote_rank, rank_link);
    struct rank_mesh *rank_mesh = remote->rank_mesh;
    if (!envelope) {
        lose_rank(remote, "has ended");
        return;
    }
    remote->last_received_ns = machine_monotonic_ns();
    uint32_t from = (uint32_t)(remote - rank_mesh->remotes),
             to = (uint32_t)json_integer_value(json_object_get(envelope, "to"));
    const json_t *message = json_object_get(envelope, "note");
    if (message && rank_mesh->rank == 0)
        route(rank_mesh, from, to, envelope);
    if (message && (to == rank_mesh->rank || to == ALL_OTHER_RANKS))
        rank_mesh->events->message(rank_mesh->context, from, message);
}

void rank_mesh_listen(struct rank_mesh *rank_mesh, struct event_base *base, const struct rank_mesh_events *events,
                      void *context)
{
    rank_mesh->events = events;
    rank_mesh->context = context;
    for (struct remote_rank *remote = rank_mesh->remotes; remote < rank_mesh->remotes + rank_mesh->rank_count;
         remote++) {
        remote->last_received_ns = machine_monotonic_ns();
        if (remote->rank_mesh)
            rank_link_listen(&remote->rank_link, base, on_message);
    }
}

void rank_mesh_heartbeat(struct rank_mesh *rank_mesh)
{
    int64_t now_ns = machine_monotonic_ns();
    if (!rank_mesh->machines || now_ns - rank_mesh->last_heartbeat_ns < rank_mesh->timeout_ns / HEARTBEATS_PER_TIMEOUT)
        return;
    // If this process was itself stalled, it has not yet read the others' heartbeats, and must not time them out.
    bool was_awake = now_ns - rank_mesh->last_heartbeat_ns < rank_mesh->timeout_ns / 2;
    rank_mesh->last_heartbeat_ns = now_ns;
    json_t *empty = json_object();
    route(rank_mesh, rank_mesh->rank, ALL_OTHER_RANKS, empty);
    json_decref(empty);
    struct error silence;
    error_set(&silence, "has been silent for %s (--rank_timeout)",
              unit_format(UNIT_SECONDS, to_seconds(rank_mesh->timeout_ns)).text);
    for (struct remote_rank *remote = rank_mesh->remotes;
         was_awake && remote < rank_mesh->remotes + rank_mesh->rank_count; remote++)
        if (remote->rank_mesh && now_ns - remote->last_received_ns > rank_mesh->timeout_ns)
            lose_rank(remote, silence.message);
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
        close_remote(&rank_mesh->remotes[rank]);
    json_decref(rank_mesh->machines);
    free(rank_mesh->remotes);
    free(rank_mesh);
}
