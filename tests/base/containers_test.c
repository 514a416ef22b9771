// The heap, hash table and rope under seeded random operations, compared with plain arrays; and exact_math.
#include "base/exact_math.h"
#include "base/random.h"
#include "base/rope.h"
#include "base/scheduler.h"
#include "base/table.h"

#include <criterion/criterion.h>
#include <math.h>

#define ITEMS 200

Test(containers, the_heap_gives_the_least_key_and_of_equals_the_oldest)
{
    struct heap heap = {0};
    struct heap_node nodes[ITEMS] = {0};
    int64_t ranks[ITEMS]; // the key, then the step at which it was set
    struct random random = {1};
    for (int step = 0; step < 20000; step++) {
        size_t index = random_below(&random, ITEMS), least = ITEMS;
        int64_t key = (int64_t)random_below(&random, 40) - 10;
        ranks[index] = key * 100000 + step;
        if (key < -3)
            heap_remove(&heap, &nodes[index]);
        else
            heap_set(&heap, &nodes[index], key);
        for (size_t i = 0; i < ITEMS; i++)
            least = nodes[i].position && (least == ITEMS || ranks[i] < ranks[least]) ? i : least;
        if ((heap_first(&heap) ? heap_first(&heap)->node : nodes + ITEMS) != nodes + least)
            cr_assert_fail("step %d", step);
    }
    heap_free(&heap);
}

static bool is_same(const void *item, const void *key)
{
    return item == key;
}

Test(containers, the_table_finds_what_it_holds_despite_collisions)
{
    struct table table = {0};
    bool held[ITEMS] = {0};
    struct random random = {2};
    for (int step = 0; step < 5000; step++) {
        size_t index = random_below(&random, ITEMS);
        if (held[index])
            table_remove(&table, hash_word(index % 50), &held[index]);
        else
            table_add(&table, hash_word(index % 50), &held[index]);
        held[index] = !held[index];
        for (size_t i = 0; i < ITEMS; i++)
            if ((table_find(&table, hash_word(i % 50), is_same, &held[i]) != NULL) != held[i])
                cr_assert_fail("step %d, item %zu", step, i);
    }
    table_free(&table);
}

Test(containers, a_rope_gives_back_the_bytes_that_went_in)
{
    struct block *source = block_allocate(8 * MIB);
    struct random random = {3};
    struct rope first = {0}, second = {0};
    struct arena arena = {0};
    random_bytes(&random, source->data, 8 * MIB);
    size_t written = 0, taken = 0;
    while (written < 7 * MIB) {
        size_t scale = (size_t)1 << random_below(&random, 16), size = random_below(&random, scale);
        if (size % 2)
            rope_append_copy(&first, span_of(source->data + written, size));
        else
            rope_append_slice(&first, (struct slice){source, written, size});
        written += size;
        rope_move(&second, &first, random_below(&random, first.size + 1));
        struct payload *part = rope_take(&second, random_below(&random, second.size + 1));
        cr_assert(span_equal(payload_flatten(part, &arena), span_of(source->data + taken, part->size)), "at %zu",
                  taken);
        taken += part->size;
        payload_release(part);
    }
    cr_assert_eq(taken + first.size + second.size, written);
    rope_clear(&first);
    rope_clear(&second);
    cr_assert(block_is_exclusive(source));
    block_release(source);
    arena_free(&arena);
}

Test(exact_math, agrees_with_the_c_library)
{
    for (int i = -700; i < 700; i++) {
        double x = i * 0.997;
        cr_assert_float_eq(exact_exp(x) / exp(x), 1, 1e-13, "at %g", x);
        cr_assert_float_eq(exact_log(exp(x)), x, 1e-13 * (1 + fabs(x)), "at %g", x);
    }
}
