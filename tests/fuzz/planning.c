// Fuzzes what the planner takes from other members: a leader's map, and the measurements in their votes. The first byte
// chooses the group's size and roles. Then come the map and each member's measurement, each after two bytes of length.
#include "net/averaging/planning/meter.h"
#include "net/averaging/planning/survey.h"
#include "net/wire/proto.h"
#include "tests/fuzz/fuzz.h"

#include <stdlib.h>

#define MEMBERS_MIN 3
#define MEMBERS_MAX 6
#define VALUES 1000000

static struct span take_message(struct span *input)
{
    size_t size = fuzz_take_byte(input);
    return fuzz_take_piece(input, size << 8 | fuzz_take_byte(input));
}

static void require_readable(const struct network_map *map)
{
    struct buffer bytes = {0};
    struct network_map copy;
    map_write(&bytes, map);
    REQUIRE(map_read(&copy, buffer_span(&bytes), map->member_count) && map_digest(&copy) == map_digest(map));
    buffer_free(&bytes);
}

static void probe(struct network_map *map, struct survey_data *data)
{
    bool are_sound = true;
    data->round_count = map->next_probe == PROBE_PING ? 0 : map->round_count + 1;
    for (size_t i = 0; i < map->member_count; i++) {
        REQUIRE(map->next_probe == PROBE_PING || survey_schedule(map, data->roles, i, 4.0 * VALUES).end_s > 0);
        are_sound &= measurement_is_sound(data->members[i], data->member_count, data->round_count);
    }
    if (are_sound)
        survey_advance(map, data, 4.0 * VALUES);
}

static void plan(struct network_map *map, const struct group *group, const struct survey_data *data)
{
    struct tensor shape = tensor_matrix(1, VALUES, NULL);
    struct tensor_set tensors;
    size_t ends[MEMBERS_MAX];
    tensor_set_init(&tensors, &shape, 1, (struct part_layout){512 * KIB}, false);
    for (size_t i = 0; i < group->count; i++)
        ends[i] = tensors.parts.count;
    struct step_plan *made = step_plan_create(map, group, &tensors, ends, CHOOSE_TREES);
    REQUIRE(step_plan_has_trees(made) && made->hops < group->count);
    meter_update_map(map, made, data->members);
    struct buffer line = {0};
    step_plan_describe(&line, made, map, group);
    buffer_free(&line);
    step_plan_free(made);
    tensor_set_free(&tensors);
}

static void run(struct span input)
{
    uint8_t mode = fuzz_take_byte(&input);
    struct group_member members[MEMBERS_MAX] = {0};
    struct group group = {.members = members, .count = MEMBERS_MIN + mode % (MEMBERS_MAX - MEMBERS_MIN + 1)};
    // The first two always reduce, and the last two always have values.
    for (size_t i = 0; i < group.count; i++)
        members[i].bandwidth = i < 2 || !(mode >> (2 + i) & 1);
    members[0].info.has_no_values = mode >> 2 & 1;
    struct member_roles roles = member_roles_of(&group);
    struct survey_data data = {.member_count = group.count, .roles = &roles};
    struct network_map map;
    struct arena arena = {0};
    if (!map_read(&map, take_message(&input), group.count))
        return;
    for (size_t i = 0; i < group.count; i++)
        data.members[i] = proto_unpack(&pb__measurement__descriptor, take_message(&input), &arena);
    if (map.next_probe == PROBE_NONE)
        plan(&map, &group, &data);
    else
        probe(&map, &data);
    require_readable(&map);
    arena_free(&arena);
}

static void add_message(struct buffer *seed, struct buffer *message)
{
    buffer_append(seed, span_of((uint8_t[]){(uint8_t)(message->size >> 8), (uint8_t)message->size}, 2));
    buffer_append(seed, buffer_span(message));
    buffer_free(message);
}

static void write_seeds(void)
{
    enum {
        COUNT = MEMBERS_MIN + 1
    };
    for (enum probe_kind kind = PROBE_NONE; kind <= PROBE_PLAN; kind++) {
        struct network_map map = {kind, kind == PROBE_PLAN, COUNT, 2};
        for (size_t i = 0; i < map_resource_count(&map); i++)
            map_set_rate(&map, i, 1e6 * (double)(i + 1), i % 2);
        map.members[0].site = 1;
        struct buffer seed = {0}, message = {0};
        map_write(&message, &map);
        add_message(&seed, &message);
        Pb__ProbeRound round = PB__PROBE_ROUND__INIT;
        round.n_rates = round.n_connections = round.n_are_paced = COUNT;
        round.rates = (float[COUNT]){1e6F, 1e5F, 3e7F, 2e6F};
        round.connections = (uint32_t[COUNT]){1, 2, 1, 1};
        round.are_paced = (protobuf_c_boolean[COUNT]){true};
        round.duration_s = 1;
        Pb__Measurement measurement = PB__MEASUREMENT__INIT;
        measurement.round_trip_spreads = (float[COUNT]){0.001F};
        measurement.n_round_trips = measurement.n_round_trip_spreads = measurement.n_backlogs = COUNT;
        measurement.round_trips = (float[COUNT]){0.1F, 0.001F, 0.001F, 0.1F};
        measurement.backlogs = round.rates;
        measurement.elapsed_s = 100;
        measurement.n_rounds = kind < PROBE_HUBS ? 0 : map.round_count + 1;
        measurement.rounds = (Pb__ProbeRound *[]){&round, &round};
        for (size_t i = 0; i < COUNT; i++) {
            proto_append(&message, &measurement.base);
            add_message(&seed, &message);
        }
        fuzz_add_seed(COUNT - MEMBERS_MIN, buffer_span(&seed));
        buffer_free(&seed);
    }
}

const struct fuzz_target FUZZ_PLANNING = {"planning", run, write_seeds};
