// Shares, keys and whole all-reduces, against what stock hivemind computes and sends.
#include "base/text.h"
#include "net/averaging/allreduce/allreduce.h"
#include "net/averaging/allreduce/stock_shares.h"
#include "net/averaging/allreduce/stock_solver.h"
#include "net/averaging/matchmaking/keys.h"
#include "net/averaging/messages.h"
#include "tests/support/testbed.h"
#include "tests/support/vectors.h"

#define MEMBERS_MAX 64

static size_t read_numbers(const json_t *list, double *numbers)
{
    for (size_t i = 0; i < json_array_size(list); i++)
        numbers[i] = json_is_null(json_array_get(list, i)) ? NAN : json_number_value(json_array_get(list, i));
    return json_array_size(list);
}

static void expect_shares(const json_t *vector, const double *scores, size_t count, double slack)
{
    size_t shares[MEMBERS_MAX];
    double expected[MEMBERS_MAX];
    read_numbers(at(vector, "shares"), expected);
    shares_apportion(scores, count, (size_t)number_at(vector, "vector_size"), shares);
    for (size_t i = 0; i < count; i++)
        cr_expect(fabs((double)shares[i] - expected[i]) <= slack, "%zu is not %.0f", shares[i], expected[i]);
}

Test(averaging_vectors, shares_are_stocks_or_known_not_to_be)
{
    const json_t *vectors = vectors_load("load_balancing");
    json_t *vector;
    size_t i, solved = 0;
    double numbers[MEMBERS_MAX], scores[MEMBERS_MAX];
    json_array_foreach (at(vectors, "apportion"), i, vector)
        expect_shares(vector, numbers, read_numbers(at(vector, "scores"), numbers), 0);
    json_array_foreach (at(vectors, "balance"), i, vector) {
        size_t count = read_numbers(at(vector, "bandwidths"), numbers);
        bool is_equal = strcmp(text_at(vector, "kind"), "equal") == 0, agrees = shares_score(numbers, count, scores);
        cr_expect(agrees || !is_equal, "case %zu", i);
        if (agrees && number_at(vector, "min_size") == 0)
            expect_shares(vector, scores, count, is_equal ? 0 : 2);
        solved += agrees && !is_equal;
    }
    cr_assert_geq(solved, 6);
}

Test(averaging_vectors, stocks_solver_is_followed_also_where_it_has_many_optima)
{
    json_t *vector;
    size_t i, degenerate = 0;
    json_array_foreach (at(vectors_load("load_balancing"), "balance"), i, vector) {
        double bandwidths[MEMBERS_MAX], scores[MEMBERS_MAX], expected[MEMBERS_MAX];
        size_t count = read_numbers(at(vector, "bandwidths"), bandwidths), ends[MEMBERS_MAX], sum = 0;
        if (number_at(vector, "min_size") != 0)
            continue;
        // With parts of one element, the ends are the shares. Larger vectors get parts that no share divides.
        size_t total = (size_t)number_at(vector, "vector_size"), size = total > 1000 ? 997 : 1;
        size_t part_count = divide_up(total, size);
        struct part *parts = NEW_ARRAY(struct part, part_count);
        for (size_t part = 0; part < part_count; part++)
            parts[part].count = MIN(size, total - part * size);
        cr_assert(stock_shares_divide(parts, part_count, bandwidths, count, ends), "case %zu", i);
        free(parts);
        read_numbers(at(vector, "shares"), expected);
        for (size_t member = 0; member < count; member++) {
            sum += (size_t)expected[member];
            cr_expect_eq(ends[member], sum == total ? part_count : (sum + size / 2) / size, "case %zu", i);
        }
        if (count <= 2 || strcmp(text_at(vector, "kind"), "lp_degenerate") != 0)
            continue;
        degenerate++;
        read_numbers(at(vector, "lp_scores"), expected);
        cr_expect_lt(stock_solver_predict(bandwidths, count, scores), 1e-6, "case %zu", i);
        for (size_t member = 0; member < count; member++)
            cr_expect_float_eq(scores[member], expected[member], 1e-9, "case %zu", i);
    }
    cr_assert_geq(degenerate, 2);
}

Test(averaging_vectors, a_part_that_the_solvers_rounding_may_give_to_either_member_is_not_guessed)
{
    // Stock's scores give the first member 500,834,000 of a billion elements, give or take 500.
    const double bandwidths[] = {1000, 500, 10}, failing[] = {1e-7, 1e12, 1e9};
    size_t ends[3], doubts = 0;
    for (size_t first = 500833000; first <= 500834000; first++) {
        struct part parts[] = {{first}, {1000}, {1000000000 - 1000 - first}};
        bool is_certain = stock_shares_divide(parts, 3, bandwidths, 3, ends);
        cr_assert(!is_certain || ends[0] == (doubts ? 1 : 2), "%zu", first);
        doubts += !is_certain;
    }
    cr_assert(doubts > 0 && doubts < 500, "%zu", doubts);
    cr_assert_not(stock_shares_divide(&(struct part){1000}, 1, failing, 3, ends));
}

static size_t read_shapes(const json_t *shapes, struct tensor *tensors)
{
    for (size_t i = 0; i < json_array_size(shapes); i++) {
        double lengths[TENSOR_MAX_RANK];
        tensors[i] = (struct tensor){.rank = (unsigned)read_numbers(json_array_get(shapes, i), lengths)};
        for (unsigned axis = 0; axis < tensors[i].rank; axis++)
            tensors[i].shape[axis] = (uint32_t)lengths[axis];
    }
    return json_array_size(shapes);
}

static struct averager_options options_of(const json_t *vector)
{
    struct averager_options options = averager_default_options("test");
    options.codec = (enum codec)text_choice_index(CODEC_NAMES, text_at(vector, "codec"));
    options.part_bytes = (size_t)number_at(vector, "part_size_bytes");
    return options;
}

static struct dht *start_node(unsigned peer)
{
    struct dht_options options = dht_default_options();
    return dht_create(testbed_start(peer), &options);
}

Test(averaging_vectors, parts_go_to_the_same_members)
{
    json_t *vector, *owned, *expected;
    size_t i, member, place;
    json_array_foreach (at(vectors_load("load_balancing"), "partition"), i, vector) {
        testbed_open(&SIM_BACKEND, 2, "", NULL);
        struct dht *node = start_node(0);
        struct tensor tensors[MEMBERS_MAX];
        struct averager_options options = options_of(vector);
        struct averager *averager =
            averager_create(node, &options, tensors, read_shapes(at(vector, "shapes"), tensors));
        double numbers[MEMBERS_MAX];
        size_t count = read_numbers(at(vector, "shares"), numbers), shares[MEMBERS_MAX], ends[MEMBERS_MAX], part_count;
        for (member = 0; member < count; member++)
            shares[member] = (size_t)numbers[member];
        const struct part *parts = averager_parts(averager, &part_count), *next = parts;
        shares_assign(parts, part_count, shares, count, 0, ends);
        json_array_foreach (at(vector, "parts_by_peer"), member, owned) {
            json_array_foreach (owned, place, expected) {
                cr_assert(next->tensor == number_at(expected, "0") && next->first == number_at(expected, "1") &&
                              next->count == number_at(expected, "2"),
                          "case %zu", i);
                next++;
            }
            cr_assert_eq(parts + ends[member], next, "case %zu", i);
        }
        testbed_close();
        averager_free(averager);
        dht_free(node);
    }
}

Test(averaging_vectors, group_bits_are_those_that_python_draws)
{
    json_t *sequence, *round;
    size_t i, j;
    json_array_foreach (at(vectors_load("group_keys"), "sequences"), i, sequence) {
        size_t count = (size_t)number_at(sequence, "group_size");
        for (size_t member = 0; member < count; member++) {
            char bits[GROUP_BITS_MAX + 1];
            snprintf(bits, sizeof bits, "%s", text_at(sequence, "initial_bits"));
            json_array_foreach (at(sequence, "rounds"), j, round) {
                group_bits_advance(bits, hex_at(round, "group_id"), member, count,
                                   (size_t)json_number_value(json_object_get(sequence, "target_group_size")));
                cr_expect_str_eq(bits, json_string_value(json_array_get(at(round, "bits"), member)));
            }
        }
    }
}

Test(averaging_vectors, schema_hashes_match)
{
    json_t *vector;
    size_t i;
    json_array_foreach (vectors_load("schema_hash"), i, vector) {
        struct tensor tensors[MEMBERS_MAX];
        uint8_t hash[SHA1_BYTES];
        schema_hash(hash, tensors, read_shapes(at(vector, "shapes"), tensors),
                    json_is_true(at(vector, "requires_grad")));
        if (strcmp(text_at(vector, "dtype"), "float32") == 0)
            expect_bytes(span_of(hash, sizeof hash), hex_at(vector, "hash"), "the hash");
    }
}

// One member is Apiary's, and the others replay what stock members sent.
static struct replay {
    const json_t *stream;
    handle id;
    size_t received;
} replays[MEMBERS_MAX];
static size_t pending;
static double tolerance;

static void send_all(struct world *world, const struct replay *replay, const char *direction)
{
    for (size_t i = 0; i < json_array_size(at(replay->stream, direction)); i++)
        world_send(world, replay->id,
                   payload_copy_of(hex_at(replay->stream, arena_print(&test_arena, "%s.%zu", direction, i))));
    world_finish(world, replay->id);
}

static void on_request(void *context, struct payload *message)
{
    struct replay *replay = context;
    expect_payload(payload_retain(message),
                   hex_at(replay->stream, arena_print(&test_arena, "requests.%zu", replay->received++)), "a request");
}

static void on_requests_ended(void *context)
{
    struct replay *replay = context;
    send_all(testbed.peers[(int)number_at(replay->stream, "reducer")], replay, "replies");
}

static void on_reply(void *context, struct payload *message)
{
    struct replay *replay = context;
    struct tensor got, expected;
    struct payload *stock =
        payload_copy_of(hex_at(replay->stream, arena_print(&test_arena, "replies.%zu", replay->received++)));
    cr_assert_eq(averaging_read_data(message, &got, &test_arena)->code,
                 averaging_read_data(stock, &expected, &test_arena)->code);
    cr_expect(message->size == stock->size && got.codec == expected.codec &&
              largest_difference(&got, &expected) <= tolerance);
    payload_release(got.data);
    payload_release(expected.data);
    payload_release(stock);
}

static void on_replayed(void *context, struct outcome outcome)
{
    struct replay *replay = context;
    cr_expect(!outcome.failure && replay->received == json_array_size(at(replay->stream, "requests")));
    pending--;
    testbed_wake();
}

static void accept_requests(void *context, const struct request *request)
{
    static const struct stream_events EVENTS = {on_request, on_requests_ended, NULL, on_replayed};
    struct replay *replay = context;
    replay->id = request->id;
    world_accept(testbed.peers[(int)number_at(replay->stream, "reducer")], request->id,
                 &(struct stream_reader){&EVENTS, replay, MIB, NS_PER_S});
}

static void on_reduced(void *owner, struct allreduce_status status)
{
    const struct group *group = owner;
    cr_expect(status.has_changed_values && group_survivor_count(group) == group->count);
    pending--;
    testbed_wake();
}

static void start_replays(const json_t *streams, const struct averaging_context *context, unsigned own)
{
    static const struct stream_events EVENTS = {.message = on_reply, .closed = on_replayed};
    for (size_t i = 0; i < json_array_size(streams); i++) {
        struct replay *replay = &replays[i];
        *replay = (struct replay){json_array_get(streams, i)};
        unsigned sender = (unsigned)number_at(replay->stream, "sender"),
                 reducer = (unsigned)number_at(replay->stream, "reducer");
        pending += sender == own || reducer == own;
        if (sender == own)
            world_serve(testbed.peers[reducer], context->reduce_handler, HANDLER_STREAM, accept_requests, replay);
        if (reducer != own)
            continue;
        replay->id = world_open(testbed.peers[sender], testbed_introduce(sender, own), context->reduce_handler,
                                &(struct stream_reader){&EVENTS, replay, MIB, NS_PER_S});
        send_all(testbed.peers[sender], replay, "requests");
    }
}

static void take_part(const json_t *vector, unsigned own)
{
    double modes[MEMBERS_MAX] = {0}, weights[MEMBERS_MAX] = {0}, bandwidths[MEMBERS_MAX];
    struct group_member members[MEMBERS_MAX];
    struct group group = {hex_at(vector, "group_id"), members, read_numbers(at(vector, "modes"), modes), own};
    read_numbers(at(vector, "weights"), weights);
    testbed_open(&SIM_BACKEND, (unsigned)group.count, "", NULL);
    struct dht *node = start_node(own);
    for (unsigned i = 0; i < group.count; i++) {
        members[i] = (struct group_member){(i == own ? testbed.peers[i] : testbed_start(i))->self};
        bandwidths[i] = modes[i] == MODE_CLIENT ? 0 : NAN;
    }
    const json_t *before = json_array_get(at(vector, "before"), own), *after = json_array_get(at(vector, "after"), own);
    struct tensor tensors[] = {tensor_at(before, "0"), tensor_at(before, "1")};
    struct averager_options options = options_of(vector);
    struct averaging_context context;
    averaging_context_init(&context, node, &options, tensors, COUNT_OF(tensors));
    struct allreduce_service *service = allreduce_service_create(&context);
    size_t ends[MEMBERS_MAX];
    cr_assert(
        shares_divide(context.tensors.parts.items, context.tensors.parts.count, bandwidths, group.count, true, ends));
    tolerance = options.codec ? 0x1p-8 : 1e-6;
    static const struct allreduce_events EVENTS = {.done = on_reduced};
    pending = 1;
    start_replays(at(vector, "streams"), &context, own);
    allreduce_start(service, &(struct allreduce_plan){&group, ends, weights[own]}, &EVENTS, &group);
    AWAIT(pending == 0);
    for (size_t i = 0; i < COUNT_OF(tensors); i++) {
        expect_tensor(&tensors[i], after, i ? "1" : "0", tolerance);
        payload_release(tensors[i].data);
    }
    testbed_close();
    allreduce_service_free(service);
    averaging_context_free(&context);
    dht_free(node);
}

Test(averaging_vectors, each_member_of_an_all_reduce_sends_and_ends_with_what_stock_does)
{
    json_t *vector;
    size_t i;
    json_array_foreach (vectors_load("allreduce"), i, vector)
        for (unsigned own = 0; own < json_array_size(at(vector, "modes")); own++)
            take_part(vector, own);
}
