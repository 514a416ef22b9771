// Encrypts a connection's bytes into Noise's transport messages ("records"), and decrypts them. A record is a 2-byte
// length, the ciphertext and a tag. cipher.h does the cryptography.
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

// Encrypts and consumes all of `plain`, and appends the records to `sealed`.
bool records_seal(struct cipher *cipher, struct rope *sealed, struct rope *plain);

// Finds whole records, wherever the socket's reads happen to end. Zero-initialize it to start.
struct record_splitter {
    struct block *partial; // a copy of the incomplete record so far, or NULL
    size_t partial_bytes;
};

// Appends the records that `input` completes to `sealed`, each within one slice, and returns their number.
size_t records_split(struct record_splitter *splitter, struct rope *sealed, struct slice input);
// Decrypts the output of records_split into memory from `buffer`, appends it to `plain`, and empties `sealed`. Returns
// false at the first record that is forged or malformed.
bool records_open(struct cipher *cipher, struct rope *plain, struct rope *sealed, struct read_buffer *buffer);
