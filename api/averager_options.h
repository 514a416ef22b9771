// Validates a caller's averager options, and converts them to the types of net/averaging.
#pragma once

#include "api/apiary.h"
#include "net/averaging/averager.h"

// `options` borrows the caller's strings.
bool averager_options_translate(struct averager_options *options, const apiary_averager_options *given,
                                struct error *error);
// Where the options choose codecs by tensor or by size, allocates *codecs, which the caller frees even after a failure,
// and sets *main_codec to that of the largest tensor, by which messages name the choice.
bool tensor_codecs_translate(enum codec **codecs, enum codec *main_codec, const apiary_averager_options *given,
                             const struct tensor *tensors, size_t count, struct error *error);
