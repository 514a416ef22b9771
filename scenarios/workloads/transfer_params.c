// Parses the transfer workload's parameters: its lists of sizes, transports and tests.
#include "base/text.h"
#include "scenarios/workloads/transfer.h"

#include <ctype.h>
#include <stdio.h>
#include <strings.h>

#define TENSOR_MAX_BYTES (1024.0 * GIB)
// Having more small tensors in flight than this gains nothing.
#define DEPTH_MAX 64

#define P struct transfer_params
const struct field TRANSFER_PARAMS[] = {
    {TYPED_FIELD("sizes", FIELD_TEXT, P, size_names), .is_list = true, .fallback = "4B,150KB,1MB,100MB,1GB",
     .help = "sizes of the tensors"},
    {TYPED_FIELD("transports", FIELD_TEXT, P, transport_names), .is_list = true, .fallback = "auto",
     .help = "any of tcp, shm, shm_handover, ucx, cuda_ipc and nccl"},
    {TYPED_FIELD("tests", FIELD_TEXT, P, test_names), .is_list = true,
     .fallback = "throughput_new_send_per_recv,throughput_same_send_per_recv,latency_test", .help = "the tests to run"},
    {TYPED_FIELD("enable_10gb", FIELD_BOOL, P, enable_10gb), .fallback = "false", .help = "add the size 10GB"},
    {TYPED_FIELD("enable_torch_bench", FIELD_BOOL, P, enable_torch_bench), .fallback = "false",
     .help = "add the two tests on streams that are open already"},
    {TYPED_FIELD("enable_nixl", FIELD_BOOL, P, enable_nixl), .fallback = "false", .help = "add the transport ucx"},
    {TYPED_FIELD("memory", FIELD_CHOICE, P, on_device), .choices = "host|device", .fallback = "host",
     .help = "where the tensors of tcp and ucx are: host or device"},
    {COUNT_FIELD("num_transfers", P, num_transfers), .least = 1, .most = 1e5,
     .help = "transfers in a throughput test; default 50, 10 or 1, by size"},
    {QUANTITY_FIELD("max_in_flight", P, in_flight_bytes, UNIT_BYTES), .least = 1,
     .help = "size of each peer's pool; default 4 MiB or two tensors"},
    {QUANTITY_FIELD("timeout", P, timeout_s, UNIT_SECONDS), .fallback = "30 s", .least = 0.01,
     .help = "how long either peer may be silent"},
    {0},
};
#undef P

// The size labels of Ray's benchmark, in which KB, MB and GB are powers of 1024.
static const struct transfer_size LABELED_SIZES[] = {
    {"4B", 4}, {"150KB", 150 * KIB}, {"1MB", MIB}, {"100MB", 100 * MIB}, {"1GB", GIB}, {"10GB", 10 * GIB},
};

typedef bool item_fn(struct transfer_params *params, const char *item, struct error *error);

static bool read_list(struct transfer_params *params, const char *list, item_fn *read_item, struct error *error)
{
    struct arena arena = {0};
    char *rest = arena_print(&arena, "%s", list);
    bool valid = true, is_empty = true;
    for (char *item; valid && (item = strsep(&rest, ","));) {
        item = text_trim(item);
        is_empty &= !*item;
        valid = !*item || read_item(params, item, error);
    }
    arena_free(&arena);
    return valid && (!is_empty || FAIL(error, "the list is empty"));
}

static bool parse_size(struct transfer_size *size, const char *text, struct error *error)
{
    size_t length = 0;
    for (const char *next = text; *next && length < sizeof size->label - 1; next += MAX(text_blank_length(next), 1))
        if (!text_blank_length(next))
            size->label[length++] = *next;
    for (size_t i = 0; i < COUNT_OF(LABELED_SIZES); i++) {
        if (strcasecmp(size->label, LABELED_SIZES[i].label) == 0) {
            *size = LABELED_SIZES[i];
            return true;
        }
    }
    double bytes;
    if (!unit_parse(UNIT_BYTES, text, &bytes, error))
        return false;
    if (strpbrk(size->label, "kKmMgGtT") && !strpbrk(size->label, "iI"))
        return FAIL(error,
                    "\"%s\" could mean powers of 1000 or of 1024: write KiB, MiB or GiB, or one of the labels 4B, "
                    "150KB, 1MB, 100MB, 1GB and 10GB",
                    text);
    if (bytes < 1 || bytes > TENSOR_MAX_BYTES || bytes != floor(bytes))
        return FAIL(error, "%s is not a whole number of bytes from 1 B to 1 TiB", text);
    size->bytes = (size_t)bytes;
    if (isdigit((unsigned char)size->label[length - 1]))
        snprintf(size->label, sizeof size->label, "%zuB", size->bytes);
    return true;
}

static bool add_size(struct transfer_params *params, const char *text, struct error *error)
{
    struct transfer_size size = {0};
    if (!parse_size(&size, text, error))
        return false;
    for (size_t i = 0; i < params->size_count; i++)
        if (strcmp(params->sizes[i].label, size.label) == 0)
            return true;
    if (params->size_count == TRANSFER_SIZES_MAX)
        return FAIL(error, "there are more than %d sizes", TRANSFER_SIZES_MAX);
    size.transfers = params->num_transfers != UNSET_COUNT ? params->num_transfers
                     : size.bytes <= 100 * MIB            ? 50
                     : size.bytes <= GIB                  ? 10
                                                          : 1;
    // By default there are at least two regions, so that one is filled or checked while the other is transferred.
    double fitting = isnan(params->in_flight_bytes) ? MAX(4.0 * MIB / (double)size.bytes, 2)
                                                    : MAX(params->in_flight_bytes / (double)size.bytes, 1);
    size.depth = (unsigned)MIN(fitting, (double)MIN(size.transfers, DEPTH_MAX));
    params->sizes[params->size_count++] = size;
    return true;
}

static bool add_test(struct transfer_params *params, const char *name, struct error *error)
{
    int test = text_choice_index("torch_latency|torch_throughput", name);
    if (test >= 0)
        test += TEST_RAW_LATENCY;
    else if (!text_choose(TRANSFER_TESTS, name, &test, error))
        return false;
    params->tests |= 1U << test;
    return true;
}

static bool add_transport(struct transfer_params *params, const char *name, struct error *error)
{
    int kind;
    if (!text_choose(TENSOR_TRANSPORT_NAMES "|auto", name, &kind, error))
        return false;
    if (kind == TRANSPORT_COUNT)
        params->transports |=
            1U << TRANSPORT_TCP | 1U << TRANSPORT_SHM | 1U << TRANSPORT_CUDA_IPC | 1U << TRANSPORT_NCCL;
    else
        params->named_transports |= 1U << kind;
    return true;
}

bool transfer_params_prepare(void *untyped, uint32_t *peer_count, const char **faulty_key, struct error *error)
{
    struct transfer_params *params = untyped;
    *peer_count = 2;
    *faulty_key = "sizes";
    if (!read_list(params, params->size_names, add_size, error) ||
        (params->enable_10gb && !add_size(params, "10GB", error)))
        return false;
    *faulty_key = "tests";
    if (!read_list(params, params->test_names, add_test, error))
        return false;
    if (params->enable_torch_bench)
        params->tests |= 1U << TEST_RAW_LATENCY | 1U << TEST_RAW_THROUGHPUT;
    *faulty_key = "transports";
    if (!read_list(params, params->transport_names, add_transport, error))
        return false;
    if (params->enable_nixl)
        params->named_transports |= 1U << TRANSPORT_UCX;
    params->transports |= params->named_transports;
    *faulty_key = "";
    return transfer_check_output_path(error);
}

bool transfer_is_on_device(const struct transfer_params *params, enum tensor_transport_kind kind)
{
    return kind == TRANSPORT_CUDA_IPC || kind == TRANSPORT_NCCL ||
           (params->on_device && (kind == TRANSPORT_TCP || kind == TRANSPORT_UCX));
}
