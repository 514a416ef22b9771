#include "sim/addresses.h"

#include "sim/dial.h"

// A length, and then the host's number.
#define ADDRESS_BYTES 9

void addresses_init(struct simulation *simulation)
{
    simulation->addresses = NEW_ARRAY(uint8_t, (size_t)simulation->host_count * ADDRESS_BYTES);
    for (size_t number = 0; number < simulation->host_count; number++) {
        uint8_t *address = simulation->addresses + number * ADDRESS_BYTES;
        address[0] = ADDRESS_BYTES - 1;
        write_big_endian(address + 1, ADDRESS_BYTES - 1, number);
    }
}

struct span addresses_hint(struct peer *peer, const struct peer_id *other)
{
    const struct simulation *simulation = simulation_of(host_of(peer));
    size_t number = host_number_in_id(other);
    return number < simulation->host_count ? span_of(simulation->addresses + number * ADDRESS_BYTES, ADDRESS_BYTES)
                                           : (struct span){0};
}

void addresses_learn(struct peer *peer, const struct peer_id *other, struct span hint)
{
    struct simulation *simulation = simulation_of(host_of(peer));
    if (hint.size == 0 || span_equal(hint, addresses_hint(peer, other)) || simulation->wrong_hint.message[0])
        return;
    error_set(&simulation->wrong_hint, "peer %u was given a wrong address hint for peer %u", host_number(host_of(peer)),
              host_number_in_id(other));
}
