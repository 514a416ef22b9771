#include "net/real/libp2p/records.h"

static bool seal_record(struct cipher *cipher, uint8_t **next, struct rope *plain)
{
    size_t left = MIN(plain->size, RECORD_PLAIN_MAX_BYTES);
    write_big_endian(*next, RECORD_LENGTH_BYTES, left + CIPHER_TAG_BYTES);
    *next += RECORD_LENGTH_BYTES;
    bool sealed = cipher_seal_begin(cipher);
    while (sealed && left > 0) {
        struct span piece = slice_span(&plain->slices[plain->first]);
        piece.size = MIN(piece.size, left);
        sealed = cipher_seal_piece(cipher, *next, piece);
        *next += piece.size;
        left -= piece.size;
        rope_drop(plain, piece.size);
    }
    sealed = sealed && cipher_seal_end(cipher, *next);
    *next += CIPHER_TAG_BYTES;
    return sealed;
}

bool records_seal(struct cipher *cipher, struct rope *sealed, struct rope *plain)
{
    size_t size = plain->size + records_needed_for(plain->size) * (RECORD_LENGTH_BYTES + CIPHER_TAG_BYTES);
    struct block *block = block_allocate(size);
    uint8_t *next = block->data;
    bool is_sealed = true;
    while (is_sealed && plain->size > 0)
        is_sealed = seal_record(cipher, &next, plain);
    if (is_sealed)
        rope_append_slice(sealed, (struct slice){block, 0, size});
    block_release(block);
    rope_clear(plain);
    return is_sealed;
}

// Returns the size of the record that starts here. While its length prefix is incomplete, returns the prefix's size.
static size_t record_bytes(struct span start)
{
    return RECORD_LENGTH_BYTES +
           (start.size < RECORD_LENGTH_BYTES ? 0 : read_big_endian(start.data, RECORD_LENGTH_BYTES));
}

// Takes bytes from the front of `input`. Returns true once the partial record is whole.
static bool extend_partial(struct record_splitter *splitter, struct slice *input)
{
    for (;;) {
        size_t missing =
            record_bytes(span_of(splitter->partial->data, splitter->partial_bytes)) - splitter->partial_bytes;
        size_t step = MIN(missing, input->size);
        if (step == 0)
            return missing == 0;
        memcpy(splitter->partial->data + splitter->partial_bytes, slice_span(input).data, step);
        splitter->partial_bytes += step;
        input->offset += step;
        input->size -= step;
    }
}

size_t records_split(struct record_splitter *splitter, struct rope *sealed, struct slice input)
{
    size_t count = 0;
    if (splitter->partial && extend_partial(splitter, &input)) {
        rope_append_slice(sealed, (struct slice){splitter->partial, 0, splitter->partial_bytes});
        block_release(splitter->partial);
        *splitter = (struct record_splitter){0};
        count++;
    }
    struct span rest = slice_span(&input), record;
    while (span_take(&rest, record_bytes(rest), &record))
        count++;
    rope_append_slice(sealed, (struct slice){input.block, input.offset, input.size - rest.size});
    if (rest.size) {
        splitter->partial = block_allocate(rest.size < RECORD_LENGTH_BYTES ? RECORD_MAX_BYTES : record_bytes(rest));
        splitter->partial_bytes = rest.size;
        memcpy(splitter->partial->data, rest.data, rest.size);
    }
    return count;
}

static bool open_record(struct cipher *cipher, struct rope *plain, struct span body, struct read_buffer *buffer)
{
    struct slice room = read_buffer_room(buffer, body.size);
    if (!cipher_open(cipher, room.block->data + room.offset, body, (struct span){0}))
        return false;
    rope_append_slice(plain, read_buffer_commit(buffer, body.size - CIPHER_TAG_BYTES));
    return true;
}

bool records_open(struct cipher *cipher, struct rope *plain, struct rope *sealed, struct read_buffer *buffer)
{
    bool is_valid = true;
    for (uint32_t i = sealed->first; i < sealed->end; i++) {
        struct span rest = slice_span(&sealed->slices[i]), record;
        while (is_valid && span_take(&rest, record_bytes(rest), &record))
            is_valid = open_record(cipher, plain, span_from(record, RECORD_LENGTH_BYTES), buffer);
    }
    rope_clear(sealed);
    return is_valid;
}
