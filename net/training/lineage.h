// Which outer state a DiLoCo peer has, as diloco.h describes it, and the metadata that tells a joiner. It is private to
// this folder.
#pragma once

#include "net/training/diloco.h"

#define SETTINGS_MAX_BYTES 256

struct settings_text {
    char text[SETTINGS_MAX_BYTES];
};

// All that must be equal for two peers' outer steps to give the same bits, in words.
struct settings_text lineage_describe_settings(const struct diloco_options *options, const struct model_tensor *tensors,
                                               size_t count);
// Sets the digest and the priority of revision 0. If that has had another digest, the owner has changed the weights.
void lineage_begin(struct diloco_progress *progress, uint64_t weights_digest, const struct settings_text *settings,
                   double unix_time_s);
// Counts a sync that has committed.
void lineage_advance(struct diloco_progress *progress, struct span sync_id, size_t member_count);
// Whether a state with that priority is better than this peer's, and not just the same first weights.
bool lineage_is_better(const struct diloco_progress *own, double priority);

void lineage_write(struct buffer *metadata, const struct diloco_progress *progress,
                   const struct settings_text *settings);
// Sets the digest and the priority. False if the metadata is malformed, or has other settings.
bool lineage_read(struct diloco_progress *progress, struct span metadata, const struct settings_text *settings,
                  struct error *error);
