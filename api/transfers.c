#include "api/transfers.h"

#include "base/digest.h"
#include "base/text.h"
#include "net/real/transports/transports.h"
#include "net/wire/proto.h"

#include <glob.h>
#include <stdio.h>
#include <stdlib.h>
#include <unistd.h>

#define SILENCE_TIMEOUT_NS (30 * NS_PER_S)
#define FIRST_POLL_NS (100 * NS_PER_US)
#define LONGEST_POLL_NS (50 * NS_PER_MS)

static void destroy(struct attachment *attachment)
{
    struct transfers *transfers = CONTAINER_OF(attachment, struct transfers, attachment);
    transfer_free(transfers->node);
    for (struct loan *loan; (loan = LIST_POP(&transfers->loans, struct loan, link));)
        loan->returned(loan, true);
    transfers_free_offers(transfers);
    for (size_t kind = 0; kind < TRANSPORT_COUNT; kind++) {
        if (transfers->transports[kind])
            transfers->transports[kind]->ops->close(transfers->transports[kind]);
        free(transfers->transport_errors[kind]);
    }
    free(transfers);
}

struct transfers *transfers_of(apiary_peer *peer)
{
    if (peer->transfers)
        return peer->transfers;
    struct transfers *transfers = peer->transfers = NEW(struct transfers);
    struct world *world = dht_world(peer->self.dht);
    *transfers = (struct transfers){{.destroy = destroy}, peer, world, transfer_start(world, SILENCE_TIMEOUT_NS)};
    list_init(&transfers->fetches);
    list_init(&transfers->loans);
    list_append(&peer->attachments, &transfers->attachment.link);
    return transfers;
}

struct tensor_transport *transfers_transport(struct transfers *transfers, enum tensor_transport_kind kind,
                                             struct device *device, struct error *error)
{
    bool is_for_device = kind == TRANSPORT_CUDA_IPC || kind == TRANSPORT_NCCL;
    struct span name = text_choice_at(TENSOR_TRANSPORT_NAMES, (int)kind);
    if (is_for_device != (device != NULL)) {
        error_set(error, "%.*s cannot move a tensor that is %s", (int)name.size, name.data,
                  device ? "on a GPU" : "in the host's memory");
        return NULL;
    }
    struct transport_site site = {device, .on_one_machine = kind == TRANSPORT_SHM || kind == TRANSPORT_CUDA_IPC};
    if (!transfers->transports[kind] && !transfers->transport_errors[kind] &&
        !(transfers->transports[kind] = tensor_transport_open(kind, &site, error))) {
        error_prefix(error, "%.*s cannot run here", (int)name.size, name.data);
        transfers->transport_errors[kind] = duplicate(error, sizeof *error);
    }
    if (transfers->transport_errors[kind])
        *error = *transfers->transport_errors[kind];
    return transfers->transports[kind];
}

static bool has_rdma(void)
{
    glob_t found;
    bool has = glob("/sys/class/infiniband/*", GLOB_NOSORT, NULL, &found) == 0;
    globfree(&found);
    return has;
}

// Without RDMA, UCX would use TCP too, and is slower at that.
enum tensor_transport_kind transfers_far_transport(const struct transfers *transfers, bool on_device)
{
    if (!transfers->peer->self.peer->allow_plaintext)
        return TRANSPORT_TCP;
    return on_device ? TRANSPORT_NCCL : has_rdma() ? TRANSPORT_UCX : TRANSPORT_TCP;
}

static void check_return(void *context, enum failure failure)
{
    struct loan *loan = context;
    if (failure)
        return;
    if (loan->region->references > 1 || (loan->region->block && !block_is_exclusive(loan->region->block))) {
        world_after(loan->transfers->world, loan->poll_ns, check_return, loan);
        loan->poll_ns = MIN(2 * loan->poll_ns, LONGEST_POLL_NS);
        return;
    }
    list_remove(&loan->link);
    loan->returned(loan, false);
}

void transfers_await_return(struct transfers *transfers, struct loan *loan)
{
    loan->transfers = transfers;
    loan->poll_ns = FIRST_POLL_NS;
    list_append(&transfers->loans, &loan->link);
    check_return(loan, FAILURE_NONE);
}

struct region *region_borrow(void *data, size_t size, struct device *device)
{
    struct region *region = region_create_empty(size);
    if (!device) {
        region_adopt(region, block_borrow(data));
        return region;
    }
    region->on_device = region->memory.on_device = region->memory.is_borrowed = true;
    region->device = region->memory.device = device;
    region->device_memory = region->memory.device_bytes = data;
    return region;
}

bool transfer_device_choose(apiary_peer *peer, const char *name, void *data, struct device **device,
                            struct error *error)
{
    struct tensor first_byte = {DTYPE_UINT8, .data = payload_of_block(block_borrow(data), 1)};
    bool chosen = peer_gpu_choose(&peer->gpu, name, &(struct caller_tensors){&first_byte, 1}, device, error);
    payload_release(first_byte.data);
    return chosen;
}

bool transport_kind_read(enum tensor_transport_kind *kind, const char *name, struct error *error)
{
    static const enum tensor_transport_kind KINDS[] = {TRANSPORT_AUTO, TRANSPORT_TCP,      TRANSPORT_SHM,
                                                       TRANSPORT_UCX,  TRANSPORT_CUDA_IPC, TRANSPORT_NCCL};
    int choice = 0;
    if (name && !text_choose("auto|tcp|shm|ucx|cuda_ipc|nccl", name, &choice, error))
        return FAIL_WITHIN(error, "transport");
    *kind = KINDS[choice];
    return true;
}

bool reference_read(struct reference *reference, apiary_bytes bytes, struct arena *arena, struct error *error)
{
    const Pb__TensorReference *fields = proto_unpack(&pb__tensor_reference__descriptor, span_of_bytes(bytes), arena);
    *reference = (struct reference){fields};
    bool valid = transfer_read_reference(fields, &reference->owner, &reference->layout);
    reference->byte_count = valid ? tensor_layout_bytes(&reference->layout) : 0;
    for (unsigned axis = 0; valid && axis < reference->layout.rank; axis++)
        valid = reference->layout.shape[axis] <= INT64_MAX;
    return (valid && (fields->elements.len == 0 || fields->elements.len == reference->byte_count)) ||
           FAIL(error, "this is not a tensor's reference, or it has been damaged");
}

bool apiary_reference_describe(apiary_bytes bytes, apiary_reference_info *info, apiary_error *error)
{
    struct reference reference;
    struct arena arena = {0};
    struct error cause;
    bool valid = reference_read(&reference, bytes, &arena, &cause) || error_export(&cause, error);
    if (valid) {
        apiary_reference_info ours = {MIN(info->size, sizeof ours), dtype_name(reference.layout.dtype),
                                      reference.layout.rank, .byte_count = reference.byte_count};
        memcpy(ours.shape, reference.layout.shape, sizeof ours.shape);
        snprintf(ours.owner, sizeof ours.owner, "%s", peer_id_to_text(&reference.owner).text);
        text_sanitize(ours.tag, sizeof ours.tag, proto_span(reference.fields->tag));
        memcpy(info, &ours, ours.size);
    }
    arena_free(&arena);
    return valid;
}

static uint64_t machine_hash;

static void hash_machine(void)
{
    char boot_id[64] = {0}, pid_namespace[64] = {0};
    FILE *file = fopen("/proc/sys/kernel/random/boot_id", "re");
    if (file && fread(boot_id, 1, sizeof boot_id, file) &&
        readlink("/proc/self/ns/pid", pid_namespace, sizeof pid_namespace) > 0)
        machine_hash = hash_bytes(hash_bytes(geteuid(), span_of(boot_id, sizeof boot_id)),
                                  span_of(pid_namespace, sizeof pid_namespace));
    if (file)
        fclose(file);
}

uint64_t machine_mark(uint64_t offer_number)
{
    static pthread_once_t once = PTHREAD_ONCE_INIT;
    pthread_once(&once, hash_machine);
    uint8_t digest[SHA256_BYTES];
    digest_sha256(digest, span_of(&machine_hash, sizeof machine_hash), span_of(&offer_number, sizeof offer_number));
    return read_big_endian(digest, sizeof(uint64_t));
}
