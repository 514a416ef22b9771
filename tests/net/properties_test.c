// Property tests: seeded random operations on the routing table, the DHT's storage, the division of averaging work,
// handles and the scheduler, checked against simple models.
#include "base/handles.h"
#include "base/scheduler.h"
#include "net/averaging/allreduce/shares.h"
#include "net/averaging/bandwidths.h"
#include "net/dht/messages.h"
#include "net/dht/routing.h"
#include "net/dht/storage.h"

#include <criterion/criterion.h>
#include <math.h>

#define SEEDS 40
#define NODES 150

// Each of Criterion's own assertions sends a message, which would dominate the running time.
#define HOLDS(condition)                                                                                               \
    if (!(condition))                                                                                                  \
    cr_assert_fail("with the seed %d: %s", seed, #condition)

static unsigned shared_bits(const struct dht_id *a, const struct dht_id *b)
{
    unsigned bit = 0;
    while (bit < DHT_ID_BITS && dht_id_bit(a, bit) == dht_id_bit(b, bit))
        bit++;
    return bit;
}

// Checks that the buckets partition the id space. Lists their nodes in `contacts`, and returns how many there are.
static size_t check_buckets(int seed, const struct routing_table *table, const struct contact **contacts)
{
    size_t count = 0;
    double covered = 0;
    for (const struct bucket *bucket = table->buckets.items; bucket < table->buckets.items + table->buckets.count;
         bucket++) {
        HOLDS(bucket == table->buckets.items ||
              shared_bits(&bucket[-1].lower, &bucket->lower) < MIN(bucket[-1].depth, bucket->depth));
        HOLDS(bucket == table->buckets.items || memcmp(&bucket[-1].lower, &bucket->lower, DHT_ID_BYTES) < 0);
        HOLDS(bucket->nodes.count <= table->bucket_size && bucket->replacements.count <= table->replacement_limit);
        covered += ldexp(1, -bucket->depth);
        for (size_t i = 0; i < bucket->nodes.count; i++) {
            contacts[count] = &bucket->nodes.items[i].contact;
            HOLDS(shared_bits(&contacts[count++]->id, &bucket->lower) >= bucket->depth);
        }
    }
    HOLDS(fabs(covered - 1) < 1e-12 && count == table->node_count);
    return count;
}

static void check_nearest(int seed, const struct routing_table *table, const struct dht_id *target, size_t limit)
{
    const struct contact *contacts[NODES], *nearest[NODES];
    size_t count = check_buckets(seed, table, contacts);
    size_t found = routing_nearest(table, target, NULL, nearest, limit);
    HOLDS(found == MIN(count, limit));
    for (size_t rank = 0; rank < found; rank++) {
        size_t nearer = 0;
        for (size_t i = 0; i < count; i++)
            nearer += dht_id_nearer(target, &contacts[i]->id, &nearest[rank]->id);
        HOLDS(nearer == rank);
    }
}

Test(properties, a_routing_table_partitions_the_ids_and_gives_exactly_the_nearest)
{
    for (int seed = 0; seed < SEEDS; seed++) {
        struct random random = {(uint64_t)seed};
        struct contact contacts[NODES] = {0};
        struct dht_id own, target;
        struct routing_table table;
        random_bytes(&random, own.bytes, DHT_ID_BYTES);
        routing_init(&table, &own, 1 + seed % 7, 1 + seed % 5, 3);
        for (size_t i = 0; i < NODES; i++) {
            random_bytes(&random, contacts[i].id.bytes, DHT_ID_BYTES);
            contacts[i].peer = peer_id_from_ed25519((uint8_t[ED25519_KEY_BYTES]){(uint8_t)i});
            // Some share a long prefix with the table's own id, as an attacker's would.
            memcpy(contacts[i].id.bytes, own.bytes, i % 4 ? 0 : random_below(&random, 18));
        }
        for (int step = 0; step < 600; step++) {
            const struct contact *contact = &contacts[random_below(&random, NODES)];
            bool adds = random_below(&random, 4) > 0;
            if (adds)
                routing_add(&table, contact, step);
            else
                routing_remove(&table, contact);
            HOLDS(routing_knows(&table, &contact->id) == adds);
            target = contact->id;
            random_bytes(&random, target.bytes + step % DHT_ID_BYTES, 1);
            check_nearest(seed, &table, &target, 1 + (size_t)step % 30);
        }
        routing_free(&table);
    }
}

#define KEYS 2
#define SUBKEYS 120

Test(properties, a_storage_holds_the_latest_live_entry_of_each_subkey_within_its_bytes)
{
    for (int seed = 0; seed < SEEDS; seed++) {
        struct random random = {(uint64_t)seed};
        struct storage storage = {{seed % 2 ? MIB : 3000, 10000, 50}};
        double latest_s[KEYS][SUBKEYS] = {0}, now_s = 1;
        for (int step = 0; step < 2000; step++, now_s += random_fraction(&random) / (step / 500 % 2 ? 1 : 30)) {
            uint8_t key = (uint8_t)random_below(&random, KEYS), subkey = (uint8_t)random_below(&random, SUBKEYS);
            double expiration_s = now_s - 5 + 60 * random_fraction(&random);
            struct dht_record record = {
                {{key}}, span_of(&subkey, 1), span_of(&expiration_s, sizeof expiration_s), expiration_s};
            enum dht_verdict verdict = storage_write(&storage, &record, now_s);
            enum dht_verdict due = expiration_s > now_s + 50               ? DHT_LIVES_TOO_LONG
                                   : expiration_s < now_s                  ? DHT_EXPIRED
                                   : expiration_s <= latest_s[key][subkey] ? DHT_SUPERSEDED
                                                                           : DHT_STORED;
            HOLDS(verdict == due || (verdict == DHT_STORAGE_FULL && due == DHT_STORED && seed % 2 == 0));
            HOLDS(storage.bytes <= storage.limits.total_bytes);
            latest_s[key][subkey] = verdict == DHT_STORED ? expiration_s : latest_s[key][subkey];
            const struct dht_value *value = storage_read(&storage, &record.key, now_s);
            size_t live = 0;
            for (size_t i = 0; i < SUBKEYS; i++)
                live += latest_s[key][i] >= now_s;
            HOLDS((value ? value->entries.count : 0) == live);
            for (size_t i = 0; i < live; i++) {
                struct dht_record entry = dht_value_at(value, i);
                HOLDS(span_equal(entry.value, span_of(&latest_s[key][entry.subkey.data[0]], sizeof(double))));
            }
        }
        storage_drop_expired(&storage, INFINITY);
        HOLDS(storage.bytes == 0 && storage.values.count == 0);
        storage_free(&storage);
    }
}

Test(properties, the_fullest_honest_store_unpacks_and_a_flood_of_empty_fields_does_not)
{
    size_t count = CALL_MAX_BYTES / 40;
    struct store_item *items = NEW_ARRAY(struct store_item, count);
    for (size_t i = 0; i < count; i++)
        items[i].record = (struct dht_record){.value = span_of_text("\xc3"), .expiration_s = 1};
    uint8_t *bytes;
    struct payload *honest = dht_write_store(NULL, items, count), *flood = payload_allocate(CALL_MAX_BYTES, &bytes);
    for (size_t i = 0; i < flood->size; i++)
        bytes[i] = i % 2 ? 0 : 15 << 3;
    struct arena arena = {0};
    struct store_request request;
    cr_assert(dht_read_store(&request, honest, &arena) && request.count == count);
    cr_assert(!dht_read_store(&request, flood, &arena));
    arena_free(&arena);
    payload_release(honest);
    payload_release(flood);
    free(items);
}

#define MEMBERS_MAX 12
#define PARTS_MAX 60

// The time that the slowest member takes. A member sends all but its own share, and receives its share from each of the
// others.
static double transfer_time(const double *bandwidths, const double *shares, size_t count)
{
    double longest = 0;
    for (size_t i = 0; i < count; i++)
        longest = MAX(longest, bandwidths[i] > 0 ? (1 + ((double)count - 2) * shares[i]) / bandwidths[i] : 0);
    return longest;
}

Test(properties, no_shift_of_work_between_two_members_beats_the_shares)
{
    for (int seed = 0; seed < 20 * SEEDS; seed++) {
        struct random random = {(uint64_t)seed};
        size_t count = 3 + random_below(&random, MEMBERS_MAX - 2);
        double bandwidths[MEMBERS_MAX], shares[MEMBERS_MAX], sum = 0;
        for (size_t i = 0; i < count; i++)
            bandwidths[i] =
                i && random_below(&random, 5) == 0 ? 0 : 1 + random_exponential(&random, seed % 2 ? 1 : 100);
        shares_score(bandwidths, count, shares);
        for (size_t i = 0; i < count; i++)
            sum += shares[i];
        for (size_t i = 0; i < count; i++) {
            shares[i] /= sum;
            HOLDS(shares[i] >= 0 && (bandwidths[i] > 0 || shares[i] == 0));
        }
        double best = transfer_time(bandwidths, shares, count);
        for (size_t from = 0; from < count; from++) {
            for (size_t to = 0; to < count; to++) {
                double moved = bandwidths[to] > 0 ? MIN(shares[from], 0.01) : 0, other[MEMBERS_MAX];
                memcpy(other, shares, sizeof other);
                other[from] -= moved;
                other[to] += moved;
                HOLDS(transfer_time(bandwidths, other, count) >= best * (1 - 1e-6));
            }
        }
    }
}

Test(properties, every_part_has_one_reducer_and_a_client_has_none)
{
    for (int seed = 0; seed < 20 * SEEDS; seed++) {
        struct random random = {(uint64_t)seed};
        size_t count = 2 + random_below(&random, MEMBERS_MAX - 1), part_count = 1 + random_below(&random, PARTS_MAX);
        size_t reducer = random_below(&random, count), ends[MEMBERS_MAX];
        double bandwidths[MEMBERS_MAX];
        struct part parts[PARTS_MAX] = {0};
        for (size_t i = 0; i < part_count; i++)
            parts[i].count = random_below(&random, seed % 2 ? 4 : 100000);
        for (size_t i = 0; i < count; i++) {
            uint64_t kind = random_below(&random, 4);
            bandwidths[i] = kind == 0 && i != reducer ? 0 : kind == 1 ? NAN : random_exponential(&random, 10);
        }
        HOLDS(shares_divide(parts, part_count, bandwidths, count, false, ends) && ends[count - 1] == part_count);
        for (size_t i = 0, first = 0; i < count; first = ends[i++])
            HOLDS(ends[i] >= first && (bandwidths[i] != 0 || ends[i] == first));
    }
}

Test(properties, a_leader_announces_bandwidths_on_which_stock_and_released_members_agree)
{
    for (int seed = 0; seed < SEEDS; seed++) {
        struct random random = {(uint64_t)seed};
        struct group_member members[MEMBERS_MAX];
        struct group group = {.members = members, .count = 3 + random_below(&random, MEMBERS_MAX - 2)};
        struct part parts[PARTS_MAX] = {0};
        struct tensor_set tensors = {.parts = {.items = parts, .count = 1 + random_below(&random, PARTS_MAX)}};
        for (size_t i = 0; i < tensors.parts.count; i++)
            parts[i].count = seed % 2 ? 1 + random_below(&random, 4) : 131072;
        double stated[MEMBERS_MAX];
        for (size_t i = 0; i < group.count; i++) {
            uint64_t kind = random_below(&random, 5), digits = random_below(&random, seed % 3 ? 3 : 20);
            stated[i] = i && kind == 0 ? 0 : kind == 1 ? NAN : pow(10, (double)digits - (seed % 3 ? 0 : 7));
            // The second member is a stock one, and the others are of the release or of today.
            members[i] = (struct group_member){.bandwidth = stated[i], .is_apiary = i != 1};
            members[i].info.is_known = i == 0 || (i > 1 && seed % 4 == 0);
        }
        size_t ends[MEMBERS_MAX];
        ProtobufCBinaryData gathered[MEMBERS_MAX] = {0};
        bool was_agreed = bandwidths_divide(&group, &tensors, ends) == DIVISION_AGREED;
        bandwidths_settle(&group, &tensors, gathered, &group.arena);
        HOLDS(bandwidths_divide(&group, &tensors, ends) == DIVISION_AGREED);
        HOLDS(ends[group.count - 1] == tensors.parts.count && was_agreed == !gathered[0].data);
        for (size_t i = 0, first = 0; i < group.count; first = ends[i++])
            HOLDS(stated[i] != 0 || ends[i] == first);
        arena_free(&group.arena);
    }
}

Test(properties, a_handle_names_its_object_until_it_is_removed_and_never_another)
{
    const int seed = 1;
    static handle names[3000];
    static bool is_live[COUNT_OF(names)];
    struct handles handles = {0};
    struct random random = {seed};
    for (size_t count = 0; count < COUNT_OF(names); count++) {
        names[count] = handles_add(&handles, &names[count]);
        is_live[count] = true;
        size_t victim = count - random_below(&random, MIN(count + 1, 20));
        if (is_live[victim])
            handles_remove(&handles, names[victim]);
        is_live[victim] = false;
        for (size_t i = 0; i <= count; i++)
            HOLDS(handles_get(&handles, names[i]) == (is_live[i] ? &names[i] : NULL));
    }
    handles_free(&handles);
}

static struct task *last_run;

static void record_run(struct task *task)
{
    last_run = task;
}

Test(properties, the_scheduler_runs_tasks_by_time_and_equals_in_order_however_far_off)
{
    for (int seed = 0; seed < SEEDS; seed++) {
        struct random random = {(uint64_t)seed};
        struct scheduler scheduler;
        struct task tasks[30] = {0};
        int64_t times_ns[COUNT_OF(tasks)];
        int steps[COUNT_OF(tasks)];
        scheduler_init(&scheduler, NULL);
        for (int step = 0; step < 3000; step++) {
            size_t index = random_below(&random, COUNT_OF(tasks)), first = SIZE_MAX;
            int64_t unit_ns = step % 3 ? NS_PER_S / 4 : 8 * NS_PER_S;
            tasks[index].run = record_run;
            times_ns[index] = (scheduler.now_ns / unit_ns + 1 + (int64_t)random_below(&random, 4)) * unit_ns;
            steps[index] = step;
            if (step % 7)
                scheduler_at(&scheduler, &tasks[index], times_ns[index]);
            else
                scheduler_cancel(&scheduler, &tasks[index]);
            for (size_t i = 0; step % 2 && i < COUNT_OF(tasks); i++)
                if (task_is_scheduled(&tasks[i]) && (first == SIZE_MAX || times_ns[i] < times_ns[first] ||
                                                     (times_ns[i] == times_ns[first] && steps[i] < steps[first])))
                    first = i;
            HOLDS(first == SIZE_MAX || (scheduler_step(&scheduler, NEVER_NS - 1) && last_run == &tasks[first] &&
                                        scheduler.now_ns == times_ns[first]));
        }
        scheduler_free(&scheduler);
    }
}
