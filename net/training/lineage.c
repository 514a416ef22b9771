// A priority is the revision plus a fraction, whose upper bits are a rank and whose lower bits come from the digest.
#include "net/training/lineage.h"

#include "base/hash.h"
#include "base/text.h"
#include "net/wire/pack.h"

#include <inttypes.h>
#include <math.h>
#include <stdio.h>

#define DIGEST_BITS 20
#define FIRST_RANK_BITS 32
#define LATER_RANK_BITS 12
#define METADATA_FIELDS 3

struct settings_text lineage_describe_settings(const struct diloco_options *options, const struct model_tensor *tensors,
                                               size_t count)
{
    uint64_t layout = 0;
    for (const struct model_tensor *each = tensors; each < tensors + count; each++)
        layout = hash_combine(hash_combine(layout, 2 * each->fragment + each->is_buffer), tensor_count(&each->layout));
    struct span codec = options->top_k ? span_of_text("sparse") : text_choice_at(CODEC_NAMES, options->averager.codec);
    struct settings_text settings;
    snprintf(settings.text, sizeof settings.text,
             "outer_lr %.9g, outer_momentum %.9g%s, compression %.*s, top_k %u, and %u fragment%s with the layout "
             "%08" PRIx32,
             options->outer_rate, options->outer_momentum, options->takes_adam ? " (Adam)" : "", (int)codec.size,
             codec.data, options->top_k, options->fragment_count, options->fragment_count == 1 ? "" : "s",
             (uint32_t)layout);
    return settings;
}

static double fraction_of(uint64_t rank, int rank_bits, uint64_t digest)
{
    rank = MIN(rank, ((uint64_t)1 << rank_bits) - 1);
    return ldexp((double)(rank << DIGEST_BITS | digest >> (64 - DIGEST_BITS)), -rank_bits - DIGEST_BITS);
}

void lineage_begin(struct diloco_progress *progress, uint64_t weights_digest, const struct settings_text *settings,
                   double unix_time_s)
{
    uint64_t digest = hash_bytes(weights_digest, span_of_text(settings->text)) | 1;
    if (digest == progress->digest)
        return;
    uint64_t rank = progress->digest ? UINT32_MAX : UINT32_MAX - (uint64_t)fmin(fmax(unix_time_s, 1), UINT32_MAX - 1);
    progress->digest = digest;
    progress->priority = fraction_of(rank, FIRST_RANK_BITS, digest);
}

void lineage_advance(struct diloco_progress *progress, struct span sync_id, size_t member_count)
{
    progress->revision++;
    progress->digest = hash_bytes(hash_combine(progress->digest, member_count), sync_id) | 1;
    progress->priority = (double)progress->revision + fraction_of(member_count, LATER_RANK_BITS, progress->digest);
}

bool lineage_is_better(const struct diloco_progress *own, double priority)
{
    if (!(priority > own->priority) || priority >= 1)
        return priority > own->priority;
    uint64_t bits = (uint64_t)ldexp(priority, FIRST_RANK_BITS + DIGEST_BITS);
    return bits % (1 << DIGEST_BITS) != own->digest >> (64 - DIGEST_BITS);
}

void lineage_write(struct buffer *metadata, const struct diloco_progress *progress,
                   const struct settings_text *settings)
{
    msgpack_packer packer = pack_into(metadata);
    msgpack_pack_array(&packer, METADATA_FIELDS);
    msgpack_pack_uint64(&packer, progress->digest);
    msgpack_pack_double(&packer, progress->priority);
    pack_text(metadata, span_of_text(settings->text));
}

static bool read_fields(struct diloco_progress *progress, const msgpack_object *list,
                        const struct settings_text *settings, struct error *error)
{
    const msgpack_object *fields = list->via.array.ptr;
    double priority;
    if (list->type != MSGPACK_OBJECT_ARRAY || list->via.array.size < METADATA_FIELDS ||
        fields[0].type != MSGPACK_OBJECT_POSITIVE_INTEGER || fields[0].via.u64 == 0 ||
        !unpack_number(&fields[1], &priority) || !(priority >= 0 && isfinite(priority)) ||
        fields[2].type != MSGPACK_OBJECT_STR)
        return FAIL(error, "the peers of this run do not use DiLoCo");
    struct span theirs = unpack_span(&fields[2]);
    if (!span_equal(theirs, span_of_text(settings->text)))
        return FAIL(error, "the run has %.*s; this peer has %s", (int)MIN(theirs.size, SETTINGS_MAX_BYTES), theirs.data,
                    settings->text);
    progress->digest = fields[0].via.u64;
    progress->priority = priority;
    return true;
}

bool lineage_read(struct diloco_progress *progress, struct span metadata, const struct settings_text *settings,
                  struct error *error)
{
    msgpack_unpacked value;
    if (!unpack_value(&value, metadata))
        return read_fields(progress, &(msgpack_object){MSGPACK_OBJECT_NIL}, settings, error);
    bool is_read = read_fields(progress, &value.data, settings, error);
    msgpack_unpacked_destroy(&value);
    return is_read;
}
