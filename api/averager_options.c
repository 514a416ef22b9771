#include "api/averager_options.h"

#include "api/tensors.h"
#include "base/text.h"

#include <math.h>

#define PREFIX_MAX_BYTES 200
#define PART_MAX_BYTES (2 * MIB)
#define TIME_MAX_S 1e7

static bool check_range(const char *name, double value, double least, double most, struct error *error)
{
    return value == 0 || (value >= least && value <= most) ||
           FAIL(error, "%s must be from %g to %g, and is %g", name, least, most, value);
}

static bool read_time(const char *name, double given_s, int64_t *time_ns, struct error *error)
{
    *time_ns = given_s > 0 ? to_ns(given_s) : *time_ns;
    return check_range(name, given_s, 1e-3, TIME_MAX_S, error);
}

static bool check_name(const char *name, const char *given, struct error *error)
{
    return (given && *given && !strpbrk(given, ".\n") && strlen(given) <= PREFIX_MAX_BYTES) ||
           FAIL(error, "%s must be a text of 1 to %d bytes, without dots", name, PREFIX_MAX_BYTES);
}

static bool read_atomic(apiary_atomic given, enum atomic_setting *atomic, struct error *error)
{
    static const enum atomic_setting SETTINGS[] = {
        [APIARY_ATOMIC_AUTO] = ATOMIC_AUTO, [APIARY_ATOMIC_TRUE] = ATOMIC_REQUIRED, [APIARY_ATOMIC_FALSE] = ATOMIC_OFF};
    if ((size_t)given >= COUNT_OF(SETTINGS))
        return FAIL(error, "atomic must be a value of apiary_atomic, and is %d", (int)given);
    *atomic = SETTINGS[given];
    return true;
}

static bool read_plan(const char *given, enum planning_setting *planning, struct error *error)
{
    int choice = PLANNING_AUTO;
    if (given && !text_choose(PLANNING_NAMES, given, &choice, error))
        return FAIL_WITHIN(error, "plan");
    *planning = (enum planning_setting)choice;
    return true;
}

static bool check_contradictions(const apiary_averager_options *given, struct error *error)
{
    if (given->owns_no_parts && given->bandwidth != 0)
        return FAIL(error, "owns_no_parts stands for the bandwidth 0, so state no other");
    if (given->owns_no_parts && given->auxiliary)
        return FAIL(error, "an auxiliary peer only reduces, so it must own parts and cannot have the bandwidth 0");
    if (given->client_mode && given->auxiliary)
        return FAIL(error, "an auxiliary peer must be reachable, so it cannot be in client_mode");
    if (given->has_no_values && !given->auxiliary)
        return FAIL(error, "only an auxiliary peer can do without values");
    if (given->has_no_values && given->device && strcmp(given->device, "cpu") != 0)
        return FAIL(error, "a peer without values reduces on the CPU, so give no device");
    if (given->keeps_values && given->averaging_alpha != 0)
        return FAIL(error, "keeps_values stands for the averaging_alpha 0, so state no other");
    if (given->small_compression && !given->compression_threshold)
        return FAIL(error, "small_compression needs a compression_threshold");
    if (given->further_state && given->gives_state_on_request)
        return FAIL(error, "a state that is given on request is whole, so there can be no further_state");
    if (given->tensor_compressions && (given->compression || given->compression_threshold))
        return FAIL(error, "tensor_compressions takes the place of compression and compression_threshold");
    return true;
}

bool averager_options_translate(struct averager_options *options, const apiary_averager_options *given,
                                struct error *error)
{
    *options = averager_default_options(given->prefix);
    options->class_name = given->class_name ? given->class_name : options->class_name;
    options->requires_grad = given->requires_grad;
    options->target_group_size = given->target_group_size;
    options->min_group_size = given->min_group_size ? given->min_group_size : options->min_group_size;
    options->initial_group_bits = given->initial_group_bits ? given->initial_group_bits : "";
    options->tags_rounds = given->tags_rounds;
    options->mode = given->auxiliary ? MODE_AUX : given->client_mode ? MODE_CLIENT : MODE_NODE;
    options->has_no_values = given->has_no_values;
    options->bandwidth = given->bandwidth > 0 || given->owns_no_parts ? given->bandwidth : NAN;
    options->part_bytes = given->part_size_bytes ? given->part_size_bytes : options->part_bytes;
    options->alpha = given->averaging_alpha > 0 || given->keeps_values ? (float)given->averaging_alpha : options->alpha;
    options->connections = (unsigned)given->connections_per_peer;
    options->shares_state = !given->withholds_state;
    return check_name("prefix", options->prefix, error) && check_name("class_name", options->class_name, error) &&
           check_range("target_group_size", (double)given->target_group_size, 2, GROUP_MEMBERS_MAX, error) &&
           check_range("min_group_size", (double)given->min_group_size, 2,
                       (double)(given->target_group_size ? given->target_group_size : GROUP_MEMBERS_MAX), error) &&
           group_bits_check(options->initial_group_bits, error) &&
           caller_codec_read("compression", given->compression, &options->codec, error) &&
           caller_codec_read("state_compression", given->state_compression, &options->state_codec, error) &&
           check_range("part_size_bytes", (double)given->part_size_bytes, sizeof(float), PART_MAX_BYTES, error) &&
           check_range("connections_per_peer", (double)given->connections_per_peer, 1, CONNECTIONS_MAX, error) &&
           check_range("bandwidth", given->bandwidth, 1e-9, 1e18, error) &&
           check_range("averaging_alpha", given->averaging_alpha, 1e-9, 2, error) &&
           read_time("min_matchmaking_time", given->min_matchmaking_time_s, &options->matchmaking_ns, error) &&
           read_time("request_timeout", given->request_timeout_s, &options->request_timeout_ns, error) &&
           read_time("silence_timeout", given->silence_timeout_s, &options->silence_ns, error) &&
           read_time("allreduce_timeout", given->allreduce_timeout_s, &options->allreduce_timeout_ns, error) &&
           read_atomic(given->atomic, &options->atomic, error) && read_plan(given->plan, &options->planning, error) &&
           check_contradictions(given, error);
}

bool tensor_codecs_translate(enum codec **codecs, enum codec *main_codec, const apiary_averager_options *given,
                             const struct tensor *tensors, size_t count, struct error *error)
{
    enum codec small, large = *main_codec;
    if (!given->tensor_compressions && !given->compression_threshold)
        return true;
    if (!caller_codec_read("small_compression", given->small_compression, &small, error))
        return false;
    *codecs = NEW_ARRAY(enum codec, count);
    size_t largest = 0;
    for (size_t i = 0; i < count; i++) {
        if (!given->tensor_compressions)
            (*codecs)[i] = tensor_count(&tensors[i]) < given->compression_threshold ? small : large;
        else if (!given->tensor_compressions[i])
            return FAIL(error, "tensor %zu: tensor_compressions has no codec for it", i);
        else if (!caller_codec_read("compression", given->tensor_compressions[i], &(*codecs)[i], error))
            return FAIL_WITHIN(error, "tensor %zu", i);
        largest = tensor_count(&tensors[i]) > tensor_count(&tensors[largest]) ? i : largest;
    }
    *main_codec = (*codecs)[largest];
    return true;
}
