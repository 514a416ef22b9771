// The messages of hivemind's DecentralizedAverager.
#pragma once

#include "net/wire/hivemind.pb-c.h"
#include "net/wire/tensors.h"
#include "net/world.h"

// hivemind's MessageCode. These values are sent on the wire: do not renumber.
enum averaging_code {
    CODE_NONE,
    CODE_REQUEST_JOIN,
    CODE_ACCEPTED,
    CODE_BEGIN_ALLREDUCE,
    CODE_PART_FOR_AVERAGING,
    CODE_AVERAGED_PART,
    CODE_NOT_DECLARED,
    CODE_NOT_A_LEADER,
    CODE_BAD_EXPIRATION_TIME,
    CODE_BAD_SCHEMA_HASH,
    CODE_BAD_GROUP_ID,
    CODE_DUPLICATE_PEER_ID,
    CODE_GROUP_IS_FULL,
    CODE_NOT_LOOKING_FOR_GROUP,
    CODE_PROTOCOL_VIOLATION,
    CODE_INTERNAL_ERROR,
    CODE_CANCELLED,
    CODE_GROUP_DISBANDED,
    CODE_BAD_GROUP_KEY,
    CODE_ATOMIC_CONFLICT = 100, // Apiary's own
};

// The fields of hivemind's DownloadData, which are written and read without protobuf-c to save a copy.
#define DOWNLOAD_FIELD_METADATA 1
#define DOWNLOAD_FIELD_TENSOR 2

// Explains a code in words, as a sentence about the peer that sent it.
const char *averaging_code_text(uint32_t code);

// Sends a sign of life. Stock peers take one for a malformed message, so send it only to an Apiary peer.
void averaging_show_life(struct world *world, handle stream);
// For a stream that nobody waits for any more, and that a frozen peer would never close.
void averaging_cancel_later(struct world *world, handle stream);
// `tensor` may be NULL.
struct payload *averaging_write_data(const Pb__AveragingData *fields, const struct tensor *tensor);
// The fields live in the arena. The tensor is the caller's, and has no data if the message has none. NULL if malformed.
const Pb__AveragingData *averaging_read_data(const struct payload *message, struct tensor *tensor, struct arena *arena);
