// Noise's records on a connection: a 2-byte length, the ciphertext and a tag.
#pragma once

#include "base/rope.h"
#include "net/real/libp2p/cipher.h"
#include "net/real/loop/read_buffer.h"

#define RECORD_LENGTH_BYTES 2
#define RECORD_PLAIN_MAX_BYTES ((size_t)UINT16_MAX - CIPHER_TAG_BYTES)
#define RECORD_MAX_BYTES ((size_t)UINT16_MAX + RECORD_LENGTH_BYTES)

static inline size_t records_needed_for(size_t plain_bytes)
{
    return divide_up(plain_bytes, RECORD_PLAIN_MAX_BYTES);
}

// Moves all of `plain` into records at the end of `sealed`.
bool records_seal(struct cipher *cipher, struct rope *sealed, struct rope *plain);

// Finds whole records, wherever the reads happen to end. All zeros is the start.
struct record_splitter {
    struct block *partial; // a copy of the record that has come in part, or NULL
    size_t partial_bytes;
};

// Appends the records that `input` completes, each within one slice, and gives their number.
size_t records_split(struct record_splitter *splitter, struct rope *sealed, struct slice input);
// Decrypts what records_split gave into room from `buffer`, appends it to `plain`, and empties `sealed`. False at the
// first record that is forged or malformed.
bool records_open(struct cipher *cipher, struct rope *plain, struct rope *sealed, struct read_buffer *buffer);
