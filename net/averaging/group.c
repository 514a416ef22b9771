#include "net/averaging/group.h"

#include "net/wire/pack.h"
#include "net/wire/proto.h"

#include <math.h>
#include <stdlib.h>

#define GROUP_ID_MAX_BYTES 256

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
        member->user_data = arena_copy(arena, unpack_span(&items[2]));
    }
    msgpack_unpacked_destroy(&list);
    return valid;
}

struct group *group_read(const Pb__MessageFromLeader *begin, const struct peer_id *self)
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
        group->own = peer_id_equal(&member->peer, self) ? i : group->own;
    }
    if (valid && group->own < count)
        return group;
    group_free(group);
    return NULL;
}

void group_free(struct group *group)
{
    if (group)
        arena_free(&group->arena);
    free(group);
}
