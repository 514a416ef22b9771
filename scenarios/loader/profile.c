// Reads and writes the keys of a host profile, which give the speeds of a simulated host.
#include "scenarios/loader/presets.h"
#include "scenarios/loader/sections.h"

#define P struct host_profile
#define RATE_FIELD(key, member) QUANTITY_FIELD(key, P, member, UNIT_BITS_PER_S), .least = 1e3, .endless = true
// scenarios/profiles/default.toml gives the source of the defaults.
const struct field PROFILE_FIELDS[] = {
    {COUNT_FIELD("cores", P, cores), .fallback = "8", .least = 1, .most = 4096},
    {IO_THREADS_FIELD(P, io_threads), .fallback = "auto"},
    {QUANTITY_FIELD("message_time", P, message_s, UNIT_SECONDS), .fallback = "10 us", .most = 10},
    {QUANTITY_FIELD("stream_time", P, stream_s, UNIT_SECONDS), .fallback = "0", .most = 10},
    {QUANTITY_FIELD("handshake_time", P, handshake_s, UNIT_SECONDS), .fallback = "500 us", .most = 10},
    {QUANTITY_FIELD("io_rate", P, io_bits_per_s, UNIT_BITS_PER_S), .fallback = "1.5 GB/s", .least = 1e3},
    {RATE_FIELD("socket_rate", socket_bits_per_s), .fallback = "4 GB/s"},
    {RATE_FIELD("dht_rate", dht_bits_per_s), .fallback = "200 MB/s"},
    {QUANTITY_FIELD("loopback_rtt", P, loopback_rtt_s, UNIT_SECONDS), .fallback = "50 us", .most = 1},
    {QUANTITY_FIELD("core_speed", P, core_flops, UNIT_FLOPS), .fallback = "80 GFLOP/s", .least = 1e6},
    {QUANTITY_FIELD("memory_rate", P, memory_bits_per_s, UNIT_BITS_PER_S), .fallback = "20 GB/s", .least = 1e6},
    {RATE_FIELD("matrix_memory_rate", matrix_bits_per_s), .fallback = "20 GB/s"},
    {RATE_FIELD("float16_rate", codec_bits_per_s[CODEC_FLOAT16]), .fallback = "15 GB/s"},
    {RATE_FIELD("meanstd_16bit_rate", codec_bits_per_s[CODEC_MEANSTD_16BIT]), .fallback = "10 GB/s"},
    {RATE_FIELD("uniform_8bit_rate", codec_bits_per_s[CODEC_UNIFORM_8BIT]), .fallback = "4 GB/s"},
    {RATE_FIELD("quantile_8bit_rate", codec_bits_per_s[CODEC_QUANTILE_8BIT]), .fallback = "400 MB/s"},
    {RATE_FIELD("blockwise_8bit_rate", codec_bits_per_s[CODEC_BLOCKWISE_8BIT]), .fallback = "2 GB/s"},
    {COUNT_FIELD("devices", P, devices), .fallback = "0", .most = 64},
    {QUANTITY_FIELD("device_speed", P, device_flops, UNIT_FLOPS), .fallback = "10 TFLOP/s", .least = 1e6},
    {QUANTITY_FIELD("device_memory_rate", P, device_bits_per_s, UNIT_BITS_PER_S), .fallback = "300 GB/s", .least = 1e6},
    {RATE_FIELD("staging_rate", staging_bits_per_s), .fallback = "unlimited"},
    {QUANTITY_FIELD("staging_time", P, staging_s, UNIT_SECONDS), .fallback = "0", .most = 3600},
    {QUANTITY_FIELD("dispatch_time", P, dispatch_s, UNIT_SECONDS), .fallback = "5 us", .most = 10},
    {QUANTITY_FIELD("job_time", P, job_s, UNIT_SECONDS), .fallback = "30 us", .most = 3600},
    {0},
};
#undef P

// A profile that gives io_rate without io_threads gets one I/O thread, so the rate is that of the whole host. Version
// 0.1.0 had only one thread, and every profile that it measured or recorded has an io_rate, so those keep their
// results.
static bool read_table(struct host_profile *profile, const struct setting *table, struct error *error)
{
    if (!fields_read(PROFILE_FIELDS, table, profile, error))
        return false;
    if (setting_find(table, "io_rate") && !setting_find(table, "io_threads"))
        profile->io_threads = 1;
    return true;
}

bool profile_read(struct arena *arena, struct host_profile *profile, const struct setting *setting, struct error *error)
{
    if (!setting || setting->kind != SETTING_SCALAR)
        return read_table(profile, setting, error);
    if (!*setting->text) {
        error_set(error, "the value is empty");
        return setting_blame(setting, error);
    }
    const struct preset *built_in = PROFILES;
    while (built_in->name && !setting_keys_equal(built_in->name, setting->text))
        built_in++;
    const char *path = built_in->name ? built_in->name : setting_path(arena, setting);
    const char *text = built_in->name ? built_in->text : settings_read_file(arena, path, error);
    if (!text) {
        error_append(error, "; a profile is a file, a table, or one of");
        for (built_in = PROFILES; built_in->name; built_in++)
            error_append(error, "%s %s", built_in == PROFILES ? "" : ",", built_in->name);
        return setting_blame(setting, error);
    }
    if (!text[strspn(text, " \t\r\n")]) // an interrupted calibration leaves an empty file
        return FAIL_AT(setting, error, "the profile %s is empty", path);
    const struct setting *table = settings_parse(arena, path, text, error);
    return table && read_table(profile, table, error);
}

void profile_write(const struct host_profile *profile, struct buffer *text)
{
    buffer_print(text, "profile = { ");
    fields_write(PROFILE_FIELDS, profile, ", ", text);
    text->size -= strlen(", ");
    buffer_print(text, " }\n");
}
