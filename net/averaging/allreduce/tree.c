#include "net/averaging/allreduce/tree.h"

#include "net/marks.h"

#include <stdlib.h>

// No further piece is begun while this many are being encoded, or while this much waits for room in the streams.
#define ENCODING_MAX 16
#define WAITING_MAX_BYTES (16 * MIB)

// This peer's place in one tree.
struct role {
    uint8_t parent;
    size_t source_count, own_place;
    uint8_t sources[MAP_MEMBERS_MAX]; // its children and itself, in the members' order
};

// A piece from when its first version is there until it has been answered.
struct piece {
    struct job job;
    struct tree_reducer *reducer;
    size_t index, awaited;
    const struct role *role;
    enum {
        PIECE_OPEN,
        PIECE_WORKING, // a job has it
        PIECE_SENT,
    } state;
    struct contribution *contributions; // by source, and one more for part_reduce_towards
    struct tree_stream **child_streams; // by source
    struct tree_stream *parent_stream;
    double weight;             // of all sources
    struct part partial;       // their mean, if the answer will be a difference to it
    struct tensor outgoing;    // for the parent
    struct part_answer answer; // from the parent, and then this peer's own
    bool is_sound;
};

struct tree_reducer {
    struct allreduce *allreduce;
    const struct step_plan *plan;
    struct role *roles;    // by tree
    struct piece **pieces; // by index; NULL before and after
    bool *are_answered;
    uint64_t *offsets;               // in encoded bytes, by index, and one more
    size_t owed[MAP_MEMBERS_MAX];    // pieces and answers that each member has yet to send
    size_t next_piece, oldest_piece; // the first that has not been begun, and that has not been answered
    unsigned encoding_count;
    bool is_cancelled;
};

static const struct part *part_of(const struct piece *piece)
{
    return &piece->reducer->plan->pieces.items[piece->index];
}

static const struct role *role_in(const struct tree_reducer *reducer, size_t index)
{
    return &reducer->roles[reducer->plan->piece_trees[index]];
}

static bool is_leaf(const struct piece *piece)
{
    return piece->role->source_count == 1;
}

static bool is_answered_by_mean(const struct piece *piece)
{
    return piece->reducer->allreduce->plan.encodes_means || part_of(piece)->codec == CODEC_NONE;
}

static struct piece *piece_at(struct tree_reducer *reducer, size_t index)
{
    if (reducer->pieces[index])
        return reducer->pieces[index];
    const struct role *role = role_in(reducer, index);
    struct piece *piece = reducer->pieces[index] = NEW(struct piece);
    *piece = (struct piece){.reducer = reducer,
                            .index = index,
                            .awaited = role->source_count,
                            .role = role,
                            .contributions = NEW_ARRAY(struct contribution, role->source_count + 1),
                            .child_streams = NEW_ARRAY(struct tree_stream *, role->source_count)};
    return piece;
}

static void drop_contributions(struct piece *piece)
{
    for (size_t i = 0; i < piece->role->source_count; i++) {
        payload_release(piece->contributions[i].tensor.data);
        piece->contributions[i].tensor.data = NULL;
    }
}

static void piece_free(struct piece *piece)
{
    piece->reducer->pieces[piece->index] = NULL;
    drop_contributions(piece);
    block_release(piece->partial.bytes.block);
    payload_release(piece->outgoing.data);
    payload_release(piece->answer.tensor.data);
    free(piece->contributions);
    free(piece->child_streams);
    free(piece);
}

static void start_job(struct piece *piece, struct job job)
{
    piece->state = PIECE_WORKING;
    piece->job = job;
    piece->job.codec = part_of(piece)->codec;
    piece->reducer->allreduce->pending++;
    if (job.is_brief)
        world_compute(piece->reducer->allreduce->context->world, &piece->job);
    else
        averaging_compute(piece->reducer->allreduce->context, &piece->job);
}

// Names whoever has sent what the arithmetic refused.
static void complain(struct piece *piece, enum failure failure)
{
    struct allreduce *allreduce = piece->reducer->allreduce;
    struct error cause;
    bool has_culprit = false;
    for (size_t i = 0; !failure && i < piece->role->source_count; i++) {
        if (!piece->contributions[i].is_bad)
            continue;
        describe_bad_tensor(&cause, part_of(piece), &piece->contributions[i].tensor);
        allreduce_lose(allreduce, piece->role->sources[i], "as a sender, ", cause.message);
        has_culprit = true;
    }
    if (!has_culprit)
        allreduce_lose(allreduce, allreduce->group->own, "", failure ? outcome_of(failure).detail : OWN_FAULT);
}

static void note_answered(struct tree_reducer *reducer, size_t index, struct part_answer answer)
{
    allreduce_stage(reducer->allreduce, index, answer);
    reducer->are_answered[index] = true;
    while (reducer->oldest_piece < reducer->plan->pieces.count && reducer->are_answered[reducer->oldest_piece])
        reducer->oldest_piece++;
}

// Each contribution has been replaced by its answer, unless all get the mean.
static void pass_answers_on(struct piece *piece)
{
    for (size_t i = 0; i < piece->role->source_count; i++) {
        if (i == piece->role->own_place)
            continue;
        Pb__AveragingData fields = PB__AVERAGING_DATA__INIT;
        fields.code = CODE_AVERAGED_PART;
        fields.part = (uint32_t)piece->index + 1;
        fields.is_mean = piece->answer.is_mean;
        const struct tensor *answer = fields.is_mean ? &piece->answer.tensor : &piece->contributions[i].tensor;
        tree_stream_send(piece->child_streams[i], averaging_write_data(&fields, answer));
    }
    note_answered(piece->reducer, piece->index, piece->answer);
    piece->answer.tensor.data = NULL;
    piece_free(piece);
}

// Takes this peer's own difference out of the contributions, which have all been answered.
static bool take_own_delta(struct piece *piece)
{
    struct contribution *own = &piece->contributions[piece->role->own_place];
    bool is_sound = true;
    for (size_t i = 0; i < piece->role->source_count; i++)
        is_sound &= i == piece->role->own_place || piece->contributions[i].tensor.data;
    payload_release(piece->answer.tensor.data);
    piece->answer = (struct part_answer){own->tensor};
    own->tensor.data = NULL;
    return is_sound && (!own->is_own || part_accepts(part_of(piece), &piece->answer));
}

static void reduce_at_root(struct job *job, struct device_queue *queue)
{
    struct piece *piece = CONTAINER_OF(job, struct piece, job);
    size_t count = piece->role->source_count;
    if (is_answered_by_mean(piece) && part_reduce_to_mean(part_of(piece), queue, piece->contributions, count)) {
        piece->answer = (struct part_answer){piece->contributions[piece->role->own_place == 0].tensor, true};
        payload_retain(piece->answer.tensor.data);
        piece->is_sound = true;
        return;
    }
    part_reduce_to_deltas(part_of(piece), queue, piece->contributions, count);
    piece->is_sound = take_own_delta(piece) && !is_answered_by_mean(piece);
}

static void work_in_answer(struct job *job, struct device_queue *queue)
{
    struct piece *piece = CONTAINER_OF(job, struct piece, job);
    if (!piece->partial.bytes.block) {
        piece->is_sound = part_accepts(part_of(piece), &piece->answer);
        return;
    }
    if (!part_apply(&piece->partial, NULL, &piece->answer, 1))
        return;
    part_reduce_towards(part_of(piece), queue, piece->contributions, piece->role->source_count, &piece->partial);
    piece->parent_stream = NULL; // whatever has gone wrong now is not the parent's fault
    piece->is_sound = take_own_delta(piece);
}

static void on_answer_ready(struct job *job, enum failure failure)
{
    struct piece *piece = CONTAINER_OF(job, struct piece, job);
    struct tree_reducer *reducer = piece->reducer;
    if (!failure && piece->is_sound) {
        pass_answers_on(piece);
        tree_release_pieces(reducer);
    } else if (!failure && piece->parent_stream) {
        struct error cause;
        describe_bad_tensor(&cause, part_of(piece), &piece->answer.tensor);
        allreduce_lose(reducer->allreduce, piece->role->parent, "as a reducer, ", cause.message);
    } else {
        complain(piece, failure);
    }
    allreduce_release(reducer->allreduce);
}

const char *tree_take_answer(struct tree_reducer *reducer, size_t member, const Pb__AveragingData *fields,
                             struct tensor tensor)
{
    struct piece *piece = fields->part - 1 < reducer->plan->pieces.count ? reducer->pieces[fields->part - 1] : NULL;
    if (!piece || piece->state != PIECE_SENT || piece->role->parent != member ||
        (bool)fields->is_mean != is_answered_by_mean(piece))
        return "it sent an answer that was not due";
    reducer->owed[member]--;
    tree_stream_note_answer(piece->parent_stream, part_encoded_bytes(part_of(piece)));
    piece->answer = (struct part_answer){tensor, fields->is_mean};
    piece->is_sound = false;
    struct job job = {work_in_answer, on_answer_ready, "check answer"};
    answer_set_check_cost(&job, part_of(piece), &piece->answer);
    if (piece->partial.bytes.block) {
        double all_bytes = (double)(piece->role->source_count * part_of(piece)->count * sizeof(float));
        job = (struct job){work_in_answer,         on_answer_ready,
                           "answer children",      .flops = all_bytes / sizeof(float),
                           .bytes = 2 * all_bytes, .coded_bytes = 2 * all_bytes};
    }
    start_job(piece, job);
    return NULL;
}

static void send_to_parent(struct piece *piece)
{
    Pb__AveragingData fields = PB__AVERAGING_DATA__INIT;
    fields.weight = piece->weight;
    fields.part = (uint32_t)piece->index + 1;
    piece->state = PIECE_SENT;
    piece->parent_stream =
        tree_streams_send_piece(piece->reducer->allreduce->tree_streams, piece->role->parent,
                                averaging_write_data(&fields, &piece->outgoing), part_encoded_bytes(part_of(piece)));
    payload_release(piece->outgoing.data);
    piece->outgoing.data = NULL;
}

static void prepare_for_parent(struct job *job, struct device_queue *queue)
{
    struct piece *piece = CONTAINER_OF(job, struct piece, job);
    if (is_leaf(piece)) {
        piece->outgoing = part_encode(part_of(piece), queue);
        return;
    }
    if (!part_reduce_to_partial(part_of(piece), queue, piece->contributions, piece->role->source_count,
                                &piece->partial))
        return;
    piece->outgoing = part_encode_partial(&piece->partial);
    if (is_answered_by_mean(piece)) {
        drop_contributions(piece);
        block_release(piece->partial.bytes.block);
        piece->partial.bytes.block = NULL;
    }
}

static void on_prepared(struct job *job, enum failure failure)
{
    struct piece *piece = CONTAINER_OF(job, struct piece, job);
    struct tree_reducer *reducer = piece->reducer;
    reducer->encoding_count -= is_leaf(piece);
    if (failure || !piece->outgoing.data)
        complain(piece, failure);
    else
        send_to_parent(piece);
    tree_release_pieces(reducer);
    allreduce_release(reducer->allreduce);
}

static void count_arrival(struct piece *piece)
{
    if (--piece->awaited > 0)
        return;
    const struct part *part = part_of(piece);
    for (size_t i = 0; i < piece->role->source_count; i++)
        piece->weight += piece->contributions[i].weight;
    double own_bytes = (double)(part->count * sizeof(float)), all_bytes = own_bytes * (double)piece->role->source_count;
    struct job job = {prepare_for_parent,
                      on_prepared,
                      "reduce",
                      .flops = 3 * all_bytes / sizeof(float),
                      .bytes = all_bytes + own_bytes,
                      .coded_bytes = all_bytes};
    if (piece->role->parent == TREE_ROOT) {
        job.run = reduce_at_root;
        job.done = on_answer_ready;
        job.bytes = is_answered_by_mean(piece) ? job.bytes : 2 * all_bytes;
        job.coded_bytes = is_answered_by_mean(piece) ? all_bytes : 2 * (all_bytes - own_bytes);
    } else if (is_leaf(piece) && part->codec == CODEC_NONE && !part->device && !part->is_view) {
        // No copy is needed, since the values do not change before the all-reduce has ended.
        piece->outgoing = part_borrow(part);
        send_to_parent(piece);
        return;
    } else if (is_leaf(piece)) {
        piece->reducer->encoding_count++;
        job = (struct job){prepare_for_parent, on_prepared, "encode",
                           .bytes = own_bytes + (double)part_encoded_bytes(part), .coded_bytes = own_bytes};
    }
    mark_if(piece->role->parent != TREE_ROOT && !is_leaf(piece), MARK_PIECE_RELAYED);
    start_job(piece, job);
}

const char *tree_take_piece(struct tree_reducer *reducer, struct tree_stream *stream, size_t member,
                            const Pb__AveragingData *fields, struct tensor tensor)
{
    size_t index = fields->part - 1;
    if (!(fields->weight >= 0 && fields->weight < MAP_MEMBERS_MAX * WEIGHT_MAX))
        return "its weight is negative, not finite, or 1e30 or more";
    // A child's window begins no later than the next piece that this peer has to add its own values to.
    const struct role *role =
        index < reducer->plan->pieces.count && !reducer->are_answered[index] &&
                reducer->offsets[index] < reducer->offsets[reducer->next_piece] + reducer->plan->window_bytes
            ? role_in(reducer, index)
            : NULL;
    const uint8_t *source = role ? memchr(role->sources, (int)member, role->source_count) : NULL;
    struct piece *piece = source && member != reducer->allreduce->group->own ? piece_at(reducer, index) : NULL;
    if (!piece || piece->child_streams[source - role->sources])
        return "it sent a part that was not due";
    reducer->owed[member]--;
    piece->child_streams[source - role->sources] = stream;
    piece->contributions[source - role->sources] = (struct contribution){tensor, fields->weight};
    count_arrival(piece);
    return NULL;
}

void tree_release_pieces(struct tree_reducer *reducer)
{
    struct allreduce *allreduce = reducer->allreduce;
    while (!reducer->is_cancelled && reducer->next_piece < reducer->plan->pieces.count) {
        size_t index = reducer->next_piece;
        if (role_in(reducer, index)->parent == TREE_ABSENT) {
            note_answered(reducer, reducer->next_piece++, (struct part_answer){0});
            continue;
        }
        if (reducer->offsets[index] >= reducer->offsets[reducer->oldest_piece] + reducer->plan->window_bytes ||
            reducer->encoding_count >= ENCODING_MAX ||
            tree_streams_waiting_bytes(allreduce->tree_streams) >= WAITING_MAX_BYTES)
            return;
        struct piece *piece = piece_at(reducer, reducer->next_piece++);
        piece->contributions[piece->role->own_place] =
            (struct contribution){.weight = allreduce->plan.weight, .is_own = !part_of(piece)->is_blank};
        count_arrival(piece);
    }
}

bool tree_awaits(const struct tree_reducer *reducer, size_t member)
{
    return reducer->owed[member] > 0;
}

static struct role role_of(const struct tree *tree, const struct group *group)
{
    struct role role = {tree->parents[group->own]};
    for (size_t i = 0; i < group->count; i++) {
        role.own_place = i == group->own ? role.source_count : role.own_place;
        if (i == group->own || tree->parents[i] == group->own)
            role.sources[role.source_count++] = (uint8_t)i;
    }
    return role;
}

// A connection that carried only a few pieces would hardly leave slow start.
static void open_streams(struct tree_reducer *reducer, const size_t *piece_counts)
{
    const struct allreduce *allreduce = reducer->allreduce;
    const struct group *group = allreduce->group;
    for (size_t step = 1; step < group->count; step++) {
        size_t parent = (group->own + step) % group->count, count = allreduce->context->options.connections;
        if (count == 0)
            count = MAX(MIN(step_plan_connections(reducer->plan, group->own, parent), piece_counts[parent] / 2), 1);
        tree_streams_open(allreduce->tree_streams, parent, (unsigned)MIN(count, piece_counts[parent]));
    }
}

struct tree_reducer *tree_start(struct allreduce *allreduce)
{
    const struct step_plan *plan = allreduce->plan.measured;
    size_t count = plan->pieces.count, piece_counts[MAP_MEMBERS_MAX] = {0};
    struct tree_reducer *reducer = NEW(struct tree_reducer);
    *reducer = (struct tree_reducer){allreduce,
                                     plan,
                                     NEW_ARRAY(struct role, plan->packing.trees.count),
                                     NEW_ARRAY(struct piece *, count),
                                     NEW_ARRAY(bool, count),
                                     NEW_ARRAY(uint64_t, count + 1)};
    for (size_t i = 0; i < plan->packing.trees.count; i++)
        reducer->roles[i] = role_of(&plan->packing.trees.items[i], allreduce->group);
    for (size_t index = 0; index < count; index++) {
        const struct role *role = role_in(reducer, index);
        reducer->offsets[index + 1] = reducer->offsets[index] + part_encoded_bytes(&plan->pieces.items[index]);
        for (size_t i = 0; i < role->source_count; i++)
            reducer->owed[role->sources[i]] += i != role->own_place;
        if (role->parent < TREE_ROOT) {
            reducer->owed[role->parent]++;
            piece_counts[role->parent]++;
        }
    }
    allreduce->pending++;
    allreduce->tree_streams = tree_streams_create(allreduce);
    open_streams(reducer, piece_counts);
    tree_release_pieces(reducer);
    return reducer;
}

static void on_cancelled(void *context, enum failure failure)
{
    (void)failure;
    allreduce_release(context);
}

void tree_cancel(struct tree_reducer *reducer)
{
    if (reducer->is_cancelled)
        return;
    reducer->is_cancelled = true;
    tree_streams_cancel(reducer->allreduce->tree_streams);
    world_after(reducer->allreduce->context->world, 0, on_cancelled, reducer->allreduce);
}

void tree_free(struct tree_reducer *reducer)
{
    for (size_t index = 0; index < reducer->plan->pieces.count; index++)
        if (reducer->pieces[index])
            piece_free(reducer->pieces[index]);
    tree_streams_free(reducer->allreduce->tree_streams);
    free(reducer->roles);
    free(reducer->pieces);
    free(reducer->are_answered);
    free(reducer->offsets);
    free(reducer);
}
