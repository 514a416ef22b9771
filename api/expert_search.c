// Implements the functions of apiary_experts.h that look for experts, or for free uids, in the DHT.
#include "api/peer.h"
#include "base/keyed_hash.h"
#include "base/table.h"
#include "net/moe/beam_search.h"
#include "net/moe/directory.h"
#include "net/moe/uid_choice.h"

#include <math.h>
#include <stdlib.h>

#define UIDS_MAX 1000000
#define SEARCH_TIMEOUT_NS (60 * NS_PER_S)
#define ROUTES_MAX ((size_t)1 << 26)
#define AXIS_SIZE_MAX 1000000

struct finding {
    apiary_peer *peer;
    apiary_task *task;
    const char *const *uids;
    size_t count;
};

static const char *keep_id(apiary_task *task, const struct peer_id *id)
{
    return id->size ? arena_print(&task->arena, "%s", peer_id_to_text(id).text) : NULL;
}

static void on_found(void *context, const struct peer_id *servers, size_t count)
{
    apiary_task *task = context;
    for (size_t i = 0; i < count; i++)
        task->experts.items[i].server = keep_id(task, &servers[i]);
    task_end(task, APIARY_DONE, NULL);
}

static void find(void *context)
{
    const struct finding *finding = context;
    if (peer_unready_reason(finding->peer))
        task_end(finding->task, APIARY_INVALID, peer_unready_reason(finding->peer));
    else if (finding->count == 0)
        task_end(finding->task, APIARY_DONE, NULL);
    else
        experts_find(finding->peer->self.dht, finding->uids, finding->count, on_found, finding->task);
}

static void add_expert(apiary_task *task, const char *uid)
{
    *ARRAY_APPEND(task->experts) = (apiary_expert){arena_print(&task->arena, "%s", uid)};
}

apiary_task *apiary_find_experts(apiary_peer *peer, const char *const *uids, size_t count)
{
    struct error error;
    for (size_t i = 0; i < count; i++)
        if (!caller_uid_check(uids[i], &error))
            return task_invalid(error.message);
    struct finding finding = {peer, task_create(), uids, count};
    for (size_t i = 0; i < count; i++)
        add_expert(finding.task, uids[i]);
    peer_run(peer, find, &finding);
    return finding.task;
}

const apiary_expert *apiary_expert_at(const apiary_task *task, size_t index)
{
    return task_has_ended(task) && index < task->experts.count ? &task->experts.items[index] : NULL;
}

struct choosing {
    struct uid_choice choice;
    apiary_peer *peer;
    apiary_task *task;
};

static void on_chosen(struct uid_choice *choice, const char *error)
{
    struct choosing *choosing = CONTAINER_OF(choice, struct choosing, choice);
    for (size_t i = 0; !error && i < choice->uids.count; i++)
        add_expert(choosing->task, choice->uids.items[i]);
    task_end(choosing->task, error ? APIARY_FAILED : APIARY_DONE, error);
    uid_choice_free(choice);
    free(choosing);
}

static void choose(void *context)
{
    struct choosing *choosing = context;
    choosing->choice.dht = choosing->peer->self.dht;
    if (peer_unready_reason(choosing->peer))
        on_chosen(&choosing->choice, peer_unready_reason(choosing->peer));
    else
        uid_choice_start(&choosing->choice);
}

apiary_task *apiary_choose_uids(apiary_peer *peer, const char *pattern, size_t count, const char *const *preferred,
                                size_t preferred_count)
{
    struct uid_rule rule = {pattern, NULL, count};
    struct error error;
    if (count == 0 || count > UIDS_MAX)
        return task_invalid("num_experts must be from 1 to a million");
    if (!uid_rule_check(&rule, &error))
        return task_invalid(error.message);
    apiary_task *task = task_create();
    struct choosing *choosing = NEW(struct choosing);
    rule.pattern = pattern ? arena_print(&task->arena, "%s", pattern) : NULL;
    *choosing = (struct choosing){{rule, .done = on_chosen}, peer, task};
    for (size_t i = 0; i < preferred_count; i++)
        uid_choice_reuse(&choosing->choice, preferred[i]);
    peer_run(peer, choose, choosing);
    return task;
}

struct apiary_grid {
    struct attachment attachment;
    apiary_peer *peer;
    struct expert_grid shape;
    struct beam_searcher *searcher;
};

static void destroy(struct attachment *attachment)
{
    apiary_grid *grid = CONTAINER_OF(attachment, apiary_grid, attachment);
    beam_searcher_free(grid->searcher);
    free(grid);
}

static void attach(void *context)
{
    apiary_grid *grid = context;
    list_append(&grid->peer->attachments, &grid->attachment.link);
}

static bool read_grid(struct expert_grid *shape, const char *prefix, const int64_t *sizes, size_t axis_count,
                      struct error *error)
{
    if (!prefix || !*prefix || strchr(prefix, '.'))
        return FAIL(error, "the uids' prefix must be one word, without a dot within it");
    if (axis_count == 0 || axis_count > GRID_MAX_AXES)
        return FAIL(error, "a grid has 1 to %d axes", GRID_MAX_AXES);
    for (shape->axes = 0; shape->axes < axis_count; shape->axes++) {
        if (sizes[shape->axes] < 1 || sizes[shape->axes] > AXIS_SIZE_MAX)
            return FAIL(error, "each axis of a grid has 1 to %d indices", AXIS_SIZE_MAX);
        shape->sizes[shape->axes] = (uint32_t)sizes[shape->axes];
    }
    return true;
}

apiary_grid *apiary_grid_open(apiary_peer *peer, const char *prefix, const int64_t *sizes, size_t axis_count,
                              apiary_error *error)
{
    struct expert_grid shape = {0};
    struct error cause;
    if (!read_grid(&shape, prefix, sizes, axis_count, &cause))
        return error_export(&cause, error);
    apiary_grid *grid = NEW(apiary_grid);
    *grid = (apiary_grid){{.destroy = destroy}, peer, shape, beam_searcher_create(peer->self.dht, prefix, &shape)};
    peer_run(peer, attach, grid);
    return grid;
}

struct searching {
    apiary_grid *grid;
    apiary_task *task;
    const float *scores;
    size_t sample_count, k_best, k_min;
    int64_t timeout_ns;
};

// The choices of one expert, as places among the search's results.
struct chosen_expert {
    const struct found_expert *found;
    ARRAY(size_t) places;
};

static bool is_at_cell(const void *chosen, const void *cell)
{
    return grid_cells_equal(&((const struct chosen_expert *)chosen)->found->cell, cell);
}

static void write_routes(const struct searching *searching, struct chosen_expert *const *chosen, size_t count,
                         size_t row_count)
{
    apiary_task *task = searching->task;
    size_t axes = searching->grid->shape.axes, row = 0;
    apiary_share *shares = ARENA_ARRAY(&task->arena, apiary_share, count);
    int64_t *samples = ARENA_ARRAY(&task->arena, int64_t, row_count),
            *ranks = ARENA_ARRAY(&task->arena, int64_t, row_count),
            *coordinates = ARENA_ARRAY(&task->arena, int64_t, axes * row_count);
    struct buffer uid = {0};
    for (size_t i = 0; i < count; i++, uid.size = 0) {
        const struct found_expert *found = chosen[i]->found;
        beam_searcher_name(searching->grid->searcher, &found->cell, axes, &uid);
        shares[i] = (apiary_share){
            {arena_text(&task->arena, buffer_span(&uid)), keep_id(task, &found->server)}, row, chosen[i]->places.count};
        for (size_t j = 0; j < chosen[i]->places.count; j++, row++) {
            samples[row] = (int64_t)(chosen[i]->places.items[j] / searching->k_best);
            ranks[row] = (int64_t)(chosen[i]->places.items[j] % searching->k_best);
            for (size_t axis = 0; axis < axes; axis++)
                coordinates[row * axes + axis] = found->cell.at[axis];
        }
    }
    buffer_free(&uid);
    task->routes = (apiary_routes){shares, count, samples, ranks, coordinates, row_count};
}

static void on_searched(void *context, const struct found_expert *experts, const size_t *counts)
{
    struct searching *searching = context;
    ARRAY(struct chosen_expert *) chosen = {0};
    struct table by_cell = {0};
    size_t k_best = searching->k_best, row_count = 0;
    for (size_t place = 0; place < searching->sample_count * k_best; place++) {
        if (place % k_best >= counts[place / k_best])
            continue;
        uint64_t hash = KEYED_HASH_OF(experts[place].cell);
        struct chosen_expert *expert = table_find(&by_cell, hash, is_at_cell, &experts[place].cell);
        if (!expert) {
            expert = *ARRAY_APPEND(chosen) = duplicate(&(struct chosen_expert){&experts[place]}, sizeof *expert);
            table_add(&by_cell, hash, expert);
        }
        *ARRAY_APPEND(expert->places) = place;
        row_count++;
    }
    write_routes(searching, chosen.items, chosen.count, row_count);
    for (size_t i = 0; i < chosen.count; i++) {
        free(chosen.items[i]->places.items);
        free(chosen.items[i]);
    }
    free(chosen.items);
    table_free(&by_cell);
    task_end(searching->task, APIARY_DONE, NULL);
    free(searching);
}

static void search(void *context)
{
    const struct searching *searching = context;
    if (peer_unready_reason(searching->grid->peer))
        task_end(searching->task, APIARY_INVALID, peer_unready_reason(searching->grid->peer));
    else
        beam_search(searching->grid->searcher, searching->scores, searching->sample_count, searching->k_best,
                    searching->k_min, searching->timeout_ns, on_searched, duplicate(searching, sizeof *searching));
}

apiary_task *apiary_grid_search(apiary_grid *grid, const float *scores, size_t sample_count, size_t k_best,
                                size_t k_min, double timeout_s)
{
    struct searching searching = {grid, NULL, scores, sample_count, k_best, k_min, SEARCH_TIMEOUT_NS};
    struct error error;
    if (sample_count == 0 || k_best == 0 || sample_count > ROUTES_MAX / k_best)
        return task_invalid("the number of samples times k_best must be from 1 to 67 million");
    if (!timeout_read("timeout", timeout_s, &searching.timeout_ns, &error))
        return task_invalid(error.message);
    for (size_t i = 0; i < sample_count * grid_scores(&grid->shape); i++)
        if (isnan(scores[i]) || scores[i] == INFINITY)
            return task_invalid("the gate's scores hold a NaN or an infinity");
    searching.task = task_create();
    peer_run(grid->peer, search, &searching);
    return searching.task;
}

const apiary_routes *apiary_routes_of(const apiary_task *search)
{
    return task_has_ended(search) && search->routes.shares ? &search->routes : NULL;
}

struct exclusion {
    apiary_grid *grid;
    struct grid_cell cell;
};

static void exclude(void *context)
{
    const struct exclusion *exclusion = context;
    beam_searcher_exclude(exclusion->grid->searcher, &exclusion->cell);
}

void apiary_grid_exclude(apiary_grid *grid, const int64_t *coordinates)
{
    struct exclusion exclusion = {grid};
    for (size_t axis = 0; axis < grid->shape.axes; axis++)
        exclusion.cell.at[axis] = (uint32_t)coordinates[axis];
    peer_run(grid->peer, exclude, &exclusion);
}
