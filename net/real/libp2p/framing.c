#include "net/real/libp2p/framing.h"

#include "net/real/libp2p/multistream.h"
#include "net/wire/fields.h"

#define ENVELOPE_MAX_BYTES (4 * MIB)
#define MARKED_HEADER_BYTES 9

// Fields of the daemon's PersistentConnectionRequest, and of the two messages inside it.
enum {
    ENVELOPE_CALL_ID = 1,
    ENVELOPE_REQUEST = 3,
    ENVELOPE_RESPONSE = 4,
    REQUEST_PEER = 1,
    REQUEST_NAME = 2,
    REQUEST_DATA = 3,
    RESPONSE_DATA = 1,
    RESPONSE_ERROR = 2,
    RPC_ERROR_MESSAGE = 1,
};

static void begin_envelope(struct rope *output, const uint8_t *call_id, uint32_t field, size_t body_bytes)
{
    delimited_write_length(output, field_size(ENVELOPE_CALL_ID, CALL_ID_BYTES) + field_size(field, body_bytes));
    field_append(output, ENVELOPE_CALL_ID, span_of(call_id, CALL_ID_BYTES));
    field_append_header(output, field, body_bytes);
}

void framing_write_request(struct rope *output, const uint8_t call_id[CALL_ID_BYTES], const struct peer_id *callee,
                           const char *name, const struct payload *request)
{
    begin_envelope(output, call_id, ENVELOPE_REQUEST,
                   field_size(REQUEST_PEER, callee->size) + field_size(REQUEST_NAME, strlen(name)) +
                       field_size(REQUEST_DATA, request->size));
    field_append(output, REQUEST_PEER, peer_id_span(callee));
    field_append(output, REQUEST_NAME, span_of_text(name));
    field_append_header(output, REQUEST_DATA, request->size);
    rope_append_payload(output, request);
}

void framing_write_response(struct rope *output, const uint8_t call_id[CALL_ID_BYTES], struct frame frame)
{
    uint32_t field = frame.kind == FRAME_ERROR ? RESPONSE_ERROR : RESPONSE_DATA;
    begin_envelope(output, call_id, ENVELOPE_RESPONSE, field_size(field, frame.payload->size));
    field_append_header(output, field, frame.payload->size);
    rope_append_payload(output, frame.payload);
}

static struct payload *cut_one(const struct payload *message, uint32_t field)
{
    struct payload *value = NULL;
    return message && fields_cut(message, field, &value, 1, NULL) == 1 ? value : NULL;
}

static enum parsed read_envelope(struct rope *input, uint8_t *call_id, uint32_t field, struct payload **body)
{
    struct payload *envelope;
    enum parsed parsed = delimited_read(input, ENVELOPE_MAX_BYTES, &envelope);
    if (parsed != PARSED_WHOLE)
        return parsed;
    struct payload *id = cut_one(envelope, ENVELOPE_CALL_ID);
    *body = id && id->size == CALL_ID_BYTES ? cut_one(envelope, field) : NULL;
    if (*body)
        payload_read(id, 0, call_id, CALL_ID_BYTES);
    payload_release(id);
    payload_release(envelope);
    return *body ? PARSED_WHOLE : PARSED_INVALID;
}

enum parsed framing_read_request(struct rope *input, uint8_t call_id[CALL_ID_BYTES], struct frame *frame)
{
    struct payload *body;
    enum parsed parsed = read_envelope(input, call_id, ENVELOPE_REQUEST, &body);
    if (parsed != PARSED_WHOLE)
        return parsed;
    *frame = (struct frame){FRAME_MESSAGE, cut_one(body, REQUEST_DATA)};
    payload_release(body);
    return frame->payload ? PARSED_WHOLE : PARSED_INVALID;
}

enum parsed framing_read_response(struct rope *input, const uint8_t call_id[CALL_ID_BYTES], struct frame *frame)
{
    uint8_t echoed_id[CALL_ID_BYTES];
    struct payload *body;
    enum parsed parsed = read_envelope(input, echoed_id, ENVELOPE_RESPONSE, &body);
    if (parsed != PARSED_WHOLE)
        return parsed;
    *frame = (struct frame){FRAME_MESSAGE, NULL};
    if (memcmp(echoed_id, call_id, CALL_ID_BYTES) == 0) {
        frame->payload = cut_one(body, RESPONSE_DATA);
        if (!frame->payload)
            *frame = (struct frame){FRAME_ERROR, cut_one(body, RESPONSE_ERROR)};
    }
    payload_release(body);
    return frame->payload ? PARSED_WHOLE : PARSED_INVALID;
}

void framing_write_marked(struct rope *output, struct frame frame)
{
    size_t size = frame.payload ? frame.payload->size : 0;
    uint8_t header[MARKED_HEADER_BYTES] = {frame.kind != FRAME_MESSAGE};
    write_big_endian(header + 1, 8, frame.kind == FRAME_ERROR ? field_size(RPC_ERROR_MESSAGE, size) : size);
    rope_append_copy(output, span_of(header, sizeof header));
    if (frame.kind == FRAME_ERROR)
        field_append_header(output, RPC_ERROR_MESSAGE, size);
    if (frame.payload)
        rope_append_payload(output, frame.payload);
}

size_t framing_begin_marked(struct rope *input, size_t limit_bytes)
{
    uint8_t header[MARKED_HEADER_BYTES];
    if (rope_peek(input, header, sizeof header) < sizeof header || header[0] != 0)
        return 0;
    uint64_t size = read_big_endian(header + 1, 8);
    if (size == 0 || size > MIN(limit_bytes, STREAM_MESSAGE_MAX_BYTES))
        return 0;
    rope_drop(input, sizeof header);
    return size;
}

enum parsed framing_read_marked(struct rope *input, bool from_caller, struct frame *frame)
{
    uint8_t header[MARKED_HEADER_BYTES];
    if (rope_peek(input, header, sizeof header) < sizeof header)
        return PARSED_PARTLY;
    uint64_t size = read_big_endian(header + 1, 8);
    if (header[0] > 1 || size > STREAM_MESSAGE_MAX_BYTES)
        return PARSED_INVALID;
    if (input->size < sizeof header + size)
        return PARSED_PARTLY;
    rope_drop(input, sizeof header);
    struct payload *body = rope_take(input, size);
    *frame = (struct frame){FRAME_MESSAGE, body};
    if (header[0] == 0)
        return PARSED_WHOLE;
    *frame =
        from_caller ? (struct frame){FRAME_END, NULL} : (struct frame){FRAME_ERROR, cut_one(body, RPC_ERROR_MESSAGE)};
    if (!from_caller && !frame->payload)
        frame->payload = payload_copy_of(span_of_text("the handler failed and gave no reason"));
    payload_release(body);
    return PARSED_WHOLE;
}
