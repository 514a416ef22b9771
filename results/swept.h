// Finds the values that a run's sweep gave to its keys.
#pragma once

#include "base/buffer.h"

#include <jansson.h>

// Returns a new object with a value for each key of the record's `swept`, in that order, under the name that the record
// has for it. The value is null if the record has none.
json_t *swept_settings(const json_t *record);
// Appends one of those values, with its unit.
void swept_describe(struct buffer *text, const json_t *record, const char *key, const json_t *value);
