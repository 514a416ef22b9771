#include "cli/real/survey/messages.h"

#include "net/real/addresses/multiaddr.h"

#include <math.h>

#define KEEPALIVES_PER_TIMEOUT 10

struct payload *survey_pack(json_t *message)
{
    struct buffer text = {0};
    json_append(&text, message);
    struct payload *payload = payload_copy_of(buffer_span(&text));
    buffer_free(&text);
    json_decref(message);
    return payload;
}

// These messages are few and small, so a full stream means that the other side has stopped reading.
static void send_or_give_up(struct world *world, handle stream, struct payload *payload)
{
    if (world_send(world, stream, payload) != SEND_FULL)
        return;
    payload_release(payload);
    world_cancel(world, stream);
}

void survey_send(struct world *world, handle stream, json_t *message)
{
    send_or_give_up(world, stream, survey_pack(message));
}

void survey_send_keepalive(struct world *world, handle stream)
{
    send_or_give_up(world, stream, payload_copy_of((struct span){0}));
}

// The other side may have a shorter timeout than this one.
int64_t survey_keepalive_period_ns(int64_t silence_ns)
{
    return MIN(silence_ns / KEEPALIVES_PER_TIMEOUT, NS_PER_S);
}

json_t *survey_unpack(const struct payload *payload)
{
    if (payload->size == 0 || payload->size > SURVEY_CREDIT_BYTES)
        return NULL;
    struct arena arena = {0};
    struct span text = payload_flatten(payload, &arena);
    json_t *message = json_loadb((const char *)text.data, text.size, 0, NULL);
    arena_free(&arena);
    return message;
}

double survey_number(const json_t *value, double least, double most)
{
    double number = json_number_value(value);
    return json_is_number(value) && number >= least && number <= most ? number : NAN;
}

json_t *survey_addresses_text(struct span addresses)
{
    struct buffer text = {0};
    for (struct multiaddr address; address_list_next(&addresses, &address);) {
        if (text.size)
            buffer_append_byte(&text, ' ');
        multiaddr_print(&text, &address, NULL);
    }
    json_t *value = json_text(buffer_text(&text));
    buffer_free(&text);
    return value;
}
