#include "net/moe/beam_search.h"

#include "base/keyed_hash.h"
#include "base/table.h"
#include "net/marks.h"
#include "net/wire/pack.h"

#include <math.h>
#include <stdlib.h>

// How long a prefix's successors, or their absence, stay cached. Servers declare their experts every 30 s by default.
#define CACHE_LIFETIME_NS (10 * NS_PER_S)
// The subkey under which a one-dimensional grid lists its experts.
#define FLAT_COORDINATE (-1)

struct successor {
    uint32_t coordinate;
    struct peer_id server;
};

struct prefix {
    struct grid_cell cell; // coordinates beyond `depth` are 0
    size_t depth;
    int64_t known_until_ns;
    uint64_t wanted_in;                 // the last round in which a search listed it for lookup
    ARRAY(struct successor) successors; // in a flat grid, the expert itself
};

struct beam_searcher {
    struct dht *dht;
    char *name;
    struct expert_grid grid;
    struct table prefixes;
    uint64_t rounds;
};

struct search {
    struct beam_searcher *searcher;
    float *scores;
    size_t rows, beam_size, least_count; // least_count becomes 0 once it has looked anew
    int64_t started_ns;
    ARRAY(struct prefix *) wanted;
    handle deadline;
    bool is_looking, is_late, reported;
    struct found_expert *experts;
    size_t *counts;
    beams_found_fn *done;
    void *context;
};

struct beam_searcher *beam_searcher_create(struct dht *dht, const char *prefix, const struct expert_grid *grid)
{
    struct beam_searcher *searcher = NEW(struct beam_searcher);
    *searcher = (struct beam_searcher){dht, duplicate_text(prefix), *grid};
    return searcher;
}

void beam_searcher_free(struct beam_searcher *searcher)
{
    TABLE_EACH (prefix, &searcher->prefixes, struct prefix) {
        free(prefix->successors.items);
        free(prefix);
    }
    table_free(&searcher->prefixes);
    free(searcher->name);
    free(searcher);
}

void beam_searcher_name(const struct beam_searcher *searcher, const struct grid_cell *cell, size_t depth,
                        struct buffer *name)
{
    buffer_print(name, "%s", searcher->name);
    for (size_t axis = 0; axis < depth; axis++)
        buffer_print(name, ".%u", cell->at[axis]);
}

static bool is_same_prefix(const void *item, const void *key)
{
    const struct prefix *a = item, *b = key;
    return a->depth == b->depth && grid_cells_equal(&a->cell, &b->cell);
}

static struct prefix *prefix_at(struct beam_searcher *searcher, const struct grid_cell *cell, size_t depth)
{
    struct prefix key = {.depth = depth, .known_until_ns = INT64_MIN};
    memcpy(key.cell.at, cell->at, depth * sizeof *cell->at);
    uint64_t hash = KEYED_HASH_OF(key.cell) + depth;
    struct prefix *prefix = table_find(&searcher->prefixes, hash, is_same_prefix, &key);
    if (!prefix)
        table_add(&searcher->prefixes, hash, prefix = duplicate(&key, sizeof key));
    return prefix;
}

void beam_searcher_exclude(struct beam_searcher *searcher, const struct grid_cell *cell)
{
    size_t last = searcher->grid.axes - 1;
    struct prefix *prefix = prefix_at(searcher, cell, MAX(last, 1));
    for (size_t i = prefix->successors.count; i-- > 0;)
        if (last == 0 || prefix->successors.items[i].coordinate == cell->at[last])
            prefix->successors.items[i] = prefix->successors.items[--prefix->successors.count];
}

static void forget(struct beam_searcher *searcher)
{
    TABLE_EACH (prefix, &searcher->prefixes, struct prefix)
        prefix->known_until_ns = INT64_MIN;
}

// True if the cached prefix can be used. Otherwise it is listed for lookup.
static bool is_known(struct search *search, struct prefix *prefix)
{
    if (search->is_late || prefix->known_until_ns > search->started_ns)
        return true;
    if (prefix->wanted_in != search->searcher->rounds)
        *ARRAY_APPEND(search->wanted) = prefix;
    prefix->wanted_in = search->searcher->rounds;
    return false;
}

static int best_first(const void *first, const void *second)
{
    const struct found_expert *a = first, *b = second;
    return a->score != b->score ? (a->score < b->score) - (a->score > b->score)
                                : memcmp(&a->cell, &b->cell, sizeof a->cell);
}

struct beam {
    ARRAY(struct found_expert) entries;
};

static void offer(struct beam *beam, struct found_expert entry)
{
    if (entry.score > -INFINITY)
        *ARRAY_APPEND(beam->entries) = entry;
}

// Cuts the beam to its best entries: prefixes that have successors, or at the last level experts. False if some
// prefixes must be looked up first.
static bool narrow(struct search *search, struct beam *beam, size_t depth)
{
    bool are_experts = depth == search->searcher->grid.axes && depth > 1, settled = true;
    size_t kept = 0;
    if (beam->entries.count)
        qsort(beam->entries.items, beam->entries.count, sizeof *beam->entries.items, best_first);
    for (size_t i = 0; i < beam->entries.count && kept < search->beam_size; i++) {
        struct prefix *prefix = are_experts ? NULL : prefix_at(search->searcher, &beam->entries.items[i].cell, depth);
        bool known = !prefix || is_known(search, prefix);
        settled &= known;
        if (!prefix || !known || prefix->successors.count)
            beam->entries.items[kept++] = beam->entries.items[i];
    }
    beam->entries.count = kept;
    return settled;
}

static void extend(struct search *search, struct beam *beam, size_t depth, const float *scores)
{
    struct beam longer = {0};
    bool is_flat = search->searcher->grid.axes == 1;
    for (size_t i = 0; i < beam->entries.count; i++) {
        const struct prefix *prefix = prefix_at(search->searcher, &beam->entries.items[i].cell, depth);
        for (size_t j = 0; j < prefix->successors.count; j++) {
            struct found_expert entry = beam->entries.items[i];
            entry.server = prefix->successors.items[j].server;
            if (!is_flat) {
                entry.cell.at[depth] = prefix->successors.items[j].coordinate;
                entry.score += scores[entry.cell.at[depth]];
            }
            offer(&longer, entry);
        }
    }
    free(beam->entries.items);
    *beam = longer;
}

// Each round searches the row from the start, which is cheap since prefixes are cached.
static void search_row(struct search *search, size_t row)
{
    const struct expert_grid *grid = &search->searcher->grid;
    const float *scores = search->scores + row * grid_scores(grid);
    struct beam beam = {0};
    for (uint32_t coordinate = 0; coordinate < grid->sizes[0]; coordinate++)
        offer(&beam, (struct found_expert){{{coordinate}}, .score = scores[coordinate]});
    bool settled = narrow(search, &beam, 1);
    for (size_t depth = 1; settled && depth < MAX(grid->axes, 2); depth++) {
        scores += grid->sizes[depth - 1];
        extend(search, &beam, depth, scores);
        settled = grid->axes == 1 || narrow(search, &beam, depth + 1);
    }
    search->counts[row] = settled ? MIN(beam.entries.count, search->beam_size) : 0;
    for (size_t i = 0; i < search->counts[row]; i++)
        search->experts[row * search->beam_size + i] = beam.entries.items[i];
    free(beam.entries.items);
}

static bool read_successor(const struct beam_searcher *searcher, const struct prefix *prefix, struct dht_record record,
                           struct successor *successor)
{
    msgpack_unpacked subkey, value, pair;
    double coordinate = NAN;
    if (unpack_value(&subkey, record.subkey)) {
        unpack_number(&subkey.data, &coordinate);
        msgpack_unpacked_destroy(&subkey);
    }
    bool fits = searcher->grid.axes == 1 ? coordinate == FLAT_COORDINATE
                                         : coordinate >= 0 && coordinate < searcher->grid.sizes[prefix->depth] &&
                                               coordinate == floor(coordinate);
    if (!fits || !unpack_value(&value, record.value))
        return false;
    bool valid = false;
    successor->coordinate = (uint32_t)MAX(coordinate, 0);
    if (unpack_array_in(&pair, &value.data, PACK_TUPLE)) {
        const msgpack_object_array *items = &pair.data.via.array;
        valid = items->size == 2 && items->ptr[1].type == MSGPACK_OBJECT_STR &&
                peer_id_from_text(&successor->server, unpack_span(&items->ptr[1]));
        msgpack_unpacked_destroy(&pair);
    }
    msgpack_unpacked_destroy(&value);
    return valid;
}

static void proceed(struct search *search);

static void on_found(void *context, const struct dht_value *values, size_t count)
{
    struct search *search = context;
    for (size_t i = 0; i < count; i++) {
        struct prefix *prefix = search->wanted.items[i];
        struct successor successor;
        prefix->known_until_ns = world_now_ns(dht_world(search->searcher->dht)) + CACHE_LIFETIME_NS;
        prefix->successors.count = 0;
        for (size_t j = 0; j < values[i].entries.count; j++)
            if (read_successor(search->searcher, prefix, dht_value_at(&values[i], j), &successor))
                *ARRAY_APPEND(prefix->successors) = successor;
    }
    search->is_looking = false;
    proceed(search);
}

static void look_up_wanted(struct search *search)
{
    struct dht_id *keys = NEW_ARRAY(struct dht_id, search->wanted.count);
    struct buffer name = {0};
    for (size_t i = 0; i < search->wanted.count; i++, name.size = 0) {
        beam_searcher_name(search->searcher, &search->wanted.items[i]->cell, search->wanted.items[i]->depth, &name);
        buffer_append_byte(&name, '.');
        keys[i] = dht_id_of_text(buffer_text(&name));
    }
    search->is_looking = true;
    dht_get(search->searcher->dht, keys, search->wanted.count, true, on_found, search);
    buffer_free(&name);
    free(keys);
}

static void search_rows(struct search *search)
{
    search->searcher->rounds++;
    for (size_t row = 0; row < search->rows; row++)
        search_row(search, row);
}

// The search always reports from this timer's callback, at the deadline or when the timer is cancelled. So `done` never
// runs inside beam_search.
static void on_deadline(void *context, enum failure failure)
{
    struct search *search = context;
    search->is_late = search->reported = true;
    mark_if(!failure, MARK_SEARCH_LATE);
    if (failure != FAILURE_CANCELLED)
        search_rows(search);
    search->done(search->context, search->experts, search->counts);
    if (!search->is_looking)
        proceed(search);
}

static bool some_row_lacks_experts(const struct search *search)
{
    for (size_t row = 0; row < search->rows; row++)
        if (search->counts[row] < search->least_count)
            return true;
    return false;
}

static void proceed(struct search *search)
{
    if (search->reported) {
        free(search->wanted.items);
        free(search->scores);
        free(search->experts);
        free(search->counts);
        free(search);
        return;
    }
    search->wanted.count = 0;
    search_rows(search);
    if (search->wanted.count == 0 && some_row_lacks_experts(search)) {
        search->least_count = 0;
        forget(search->searcher);
        search_rows(search);
    }
    if (search->wanted.count)
        look_up_wanted(search);
    else
        world_cancel(dht_world(search->searcher->dht), search->deadline);
}

void beam_search(struct beam_searcher *searcher, const float *scores, size_t rows, size_t beam_size, size_t least_count,
                 int64_t timeout_ns, beams_found_fn *done, void *context)
{
    struct world *world = dht_world(searcher->dht);
    struct search *search = NEW(struct search);
    *search = (struct search){searcher,
                              duplicate(scores, rows * grid_scores(&searcher->grid) * sizeof *scores),
                              rows,
                              beam_size,
                              least_count,
                              world_now_ns(world),
                              .experts = NEW_ARRAY(struct found_expert, rows * beam_size),
                              .counts = NEW_ARRAY(size_t, rows),
                              .done = done,
                              .context = context};
    search->deadline = world_after(world, timeout_ns, on_deadline, search);
    proceed(search);
}
