// Converts between JSON and the msgpack that hivemind stores, for the command line.
#pragma once

#include "base/buffer.h"

#include <jansson.h>

// {"$hex": "00ff"} is a byte string, and {"$tuple": [...]} a Python tuple.
bool pack_from_json(struct buffer *buffer, const json_t *value, struct error *error);
// A tuple becomes an array, and a printable byte string becomes text. What JSON cannot hold becomes {"$hex": ...}.
json_t *unpack_to_json(struct span bytes);
