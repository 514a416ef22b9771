// JSON helpers on top of the Jansson library.
#pragma once

#include "base/buffer.h"

#include <jansson.h>

// Makes a JSON string from any bytes. If they are not valid UTF-8, each non-ASCII byte becomes '?'. NULL gives null.
json_t *json_text(const char *text);
// Returns an integer if the number is whole, null if it is not finite, and else a real.
json_t *json_plain_number(double value);
// Returns the string under that key, or NULL.
const char *json_text_at(const json_t *object, const char *key);
// Appends the value on one line, with each number in the shortest form that reads back the same.
void json_append(struct buffer *text, const json_t *value);
