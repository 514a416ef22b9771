#include "net/averaging/group.h"

#include "base/hash.h"
#include "net/wire/pack.h"
#include "net/wire/proto.h"

#include <math.h>
#include <stdarg.h>
#include <stdio.h>
#include <stdlib.h>

#define GROUP_ID_MAX_BYTES 256
// Ratios of bandwidths must stay finite.
#define BANDWIDTH_MIN 1e-30

void gather_write(struct buffer *gather, const struct averager_options *options, struct span user_data)
{
    msgpack_packer packer = pack_into(gather);
    msgpack_pack_array(&packer, 3);
    if (isnan(options->bandwidth))
        msgpack_pack_nil(&packer);
    else
        msgpack_pack_double(&packer, options->bandwidth);
    msgpack_pack_uint8(&packer, (uint8_t)options->mode);
    pack_binary(gather, user_data.size ? user_data : span_of_text("\xc0"));
}

static bool gather_read(struct group_member *member, struct span gather, struct arena *arena)
{
    msgpack_unpacked list;
    if (!unpack_value(&list, gather))
        return false;
    const msgpack_object *items = list.data.via.array.ptr;
    member->bandwidth = NAN;
    bool valid = list.data.type == MSGPACK_OBJECT_ARRAY && list.data.via.array.size == 3 &&
                 (items[0].type == MSGPACK_OBJECT_NIL || (unpack_number(&items[0], &member->bandwidth) &&
                                                          member->bandwidth >= 0 && member->bandwidth < 1e30)) &&
                 items[1].type == MSGPACK_OBJECT_POSITIVE_INTEGER && items[1].via.u64 <= MODE_AUX &&
                 items[2].type == MSGPACK_OBJECT_BIN;
    if (valid) {
        member->mode = (enum averager_mode)items[1].via.u64;
        member->bandwidth = member->mode == MODE_CLIENT ? 0 : member->bandwidth;
        if (member->bandwidth > 0)
            member->bandwidth = fmax(member->bandwidth, BANDWIDTH_MIN);
        member->user_data = arena_copy(arena, unpack_span(&items[2]));
    }
    msgpack_unpacked_destroy(&list);
    return valid;
}

bool gather_is_valid(struct span gather)
{
    struct arena arena = {0};
    bool is = gather_read(&(struct group_member){0}, gather, &arena);
    arena_free(&arena);
    return is;
}

void member_info_write(Pb__MemberInfo *fields, const struct member_info *info)
{
    pb__member_info__init(fields);
    if (!info->is_known)
        return;
    fields->atomic = 1 + info->atomic;
    fields->weight = info->weight;
    fields->revision = info->revision;
    fields->guards_revision = info->guards_revision;
    fields->layout_hash = info->layout_hash;
    fields->codec = info->codec;
    fields->part_bytes = info->part_bytes;
    fields->is_uncompressed = info->is_uncompressed;
    fields->takes_whole_mean = info->takes_whole_mean;
    fields->silence_ns = info->silence_ns;
    fields->planner_version = info->planner_version;
    fields->insists_on_trees = info->insists_on_trees;
    fields->has_no_values = info->has_no_values;
    fields->allreduce_ns = info->allreduce_ns;
    fields->survey_pause_ns = info->survey_pause_ns;
    fields->state_digest = info->state_digest;
    fields->state_priority = info->state_priority;
}

struct member_info member_info_read(const Pb__MemberInfo *fields)
{
    if (!fields || fields->atomic == 0 || fields->atomic > 1 + ATOMIC_OFF || fields->codec >= CODEC_COUNT ||
        !(fields->weight >= 0 && fields->weight < WEIGHT_MAX) || fields->revision > ROUND_MAX ||
        !isfinite(fields->state_priority))
        return (struct member_info){0};
    return (struct member_info){.is_known = true,
                                .atomic = (enum atomic_setting)(fields->atomic - 1),
                                .weight = fields->weight,
                                .revision = fields->revision,
                                .guards_revision = fields->guards_revision,
                                .layout_hash = fields->layout_hash,
                                .part_bytes = fields->part_bytes,
                                .codec = (enum codec)fields->codec,
                                .is_uncompressed = fields->is_uncompressed,
                                .takes_whole_mean = fields->takes_whole_mean,
                                .silence_ns = fields->silence_ns,
                                .planner_version = fields->planner_version,
                                .insists_on_trees = fields->insists_on_trees,
                                .has_no_values = fields->has_no_values && fields->weight == 0,
                                .allreduce_ns = fields->allreduce_ns,
                                .survey_pause_ns = fields->survey_pause_ns,
                                .state_digest = fields->state_digest,
                                .state_priority = fields->state_priority};
}

static void set_leader(struct group *group, const struct peer_id *leader)
{
    group->leader = group_find(group, leader);
    for (size_t i = 0; i < group->count && group->leader == group->count; i++)
        if (group->members[i].mode != MODE_CLIENT)
            group->leader = i;
    group->leader %= group->count;
}

struct group *group_read(const Pb__MessageFromLeader *begin, const struct peer_id *self, const struct peer_id *leader)
{
    size_t count = begin->n_ordered_peer_ids;
    if (count != begin->n_gathered || count > GROUP_MEMBERS_MAX || begin->group_id.len == 0 ||
        begin->group_id.len > GROUP_ID_MAX_BYTES)
        return NULL;
    struct group *group = NEW(struct group);
    group->id = arena_copy(&group->arena, proto_span(begin->group_id));
    group->members = ARENA_ARRAY(&group->arena, struct group_member, count);
    group->count = group->own = count;
    bool valid = true;
    for (size_t i = 0; valid && i < count; i++) {
        struct group_member *member = &group->members[i];
        valid = peer_id_from_bytes(&member->peer, proto_span(begin->ordered_peer_ids[i])) &&
                gather_read(member, proto_span(begin->gathered[i]), &group->arena);
        for (size_t j = 0; j < i; j++)
            valid &= !peer_id_equal(&member->peer, &group->members[j].peer);
        member->is_apiary = i < begin->n_are_apiary && begin->are_apiary[i];
        member->info = member_info_read(i < begin->n_infos ? begin->infos[i] : NULL);
        group->own = peer_id_equal(&member->peer, self) ? i : group->own;
    }
    if (!valid || group->own == count) {
        group_free(group);
        return NULL;
    }
    set_leader(group, leader);
    group->network_map = arena_copy(&group->arena, proto_span(begin->network_map));
    return group;
}

static int compare_ids(const void *a, const void *b)
{
    const struct group_member *first = a, *second = b;
    return memcmp(first->peer.bytes, second->peer.bytes, sizeof first->peer.bytes);
}

struct group *group_of_survivors(const struct group *group, unsigned attempt, uint64_t map_digest)
{
    struct group *survivors = NEW(struct group);
    survivors->map_digest = map_digest;
    survivors->members = ARENA_ARRAY(&survivors->arena, struct group_member, group->count);
    for (size_t i = 0; i < group->count; i++) {
        if (group->members[i].loss)
            continue;
        survivors->members[survivors->count] = group->members[i];
        survivors->members[survivors->count++].bytes_sent = 0;
    }
    if (map_digest)
        qsort(survivors->members, survivors->count, sizeof *survivors->members, compare_ids);
    survivors->own = group_find(survivors, &group->members[group->own].peer);
    set_leader(survivors, &group->members[group->leader].peer);
    size_t suffix_bytes = ATTEMPT_NUMBER_BYTES + sizeof(uint64_t);
    uint8_t *id = ARENA_ARRAY(&survivors->arena, uint8_t, group->id.size + suffix_bytes);
    memcpy(id, group->id.data, group->id.size);
    write_big_endian(id + group->id.size, ATTEMPT_NUMBER_BYTES, attempt);
    write_big_endian(id + group->id.size + ATTEMPT_NUMBER_BYTES, sizeof(uint64_t), group_digest(survivors));
    survivors->id = span_of(id, group->id.size + (attempt ? suffix_bytes : 0));
    return survivors;
}

uint64_t group_digest(const struct group *group)
{
    uint64_t digest = group->map_digest;
    for (size_t i = 0; i < group->count; i++)
        digest = hash_bytes(digest, peer_id_span(&group->members[i].peer));
    return digest;
}

size_t group_survivor_count(const struct group *group)
{
    size_t count = 0;
    for (size_t i = 0; i < group->count; i++)
        count += !group->members[i].loss;
    return count;
}

void group_lose(struct group *group, size_t member, const char *format, ...)
{
    char cause[LOSS_MAX_BYTES];
    va_list arguments;
    va_start(arguments, format);
    vsnprintf(cause, sizeof cause, format, arguments);
    va_end(arguments);
    if (!group->members[member].loss)
        group->members[member].loss = arena_print(&group->arena, "%s", cause);
}

size_t group_find(const struct group *group, const struct peer_id *peer)
{
    size_t member = 0;
    while (member < group->count && !peer_id_equal(&group->members[member].peer, peer))
        member++;
    return member;
}

void group_free(struct group *group)
{
    if (group)
        arena_free(&group->arena);
    free(group);
}
