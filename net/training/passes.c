// The jobs that pass over a DiLoCo peer's tensors, and the outer step on a sync's result.
#include "base/hash.h"
#include "compute/scratch.h"
#include "net/training/outer_state.h"

#include <stdlib.h>

// Enough to repay a job, and little enough to keep all cores busy.
#define JOB_VALUES (2 * MIB)
// So many values of each array fit a core's cache together.
#define PIECE_VALUES 32768
// A device has no such cache, and pays for each launch.
#define DEVICE_PIECE_VALUES JOB_VALUES
// A shadow needs only as many jobs as a host has cores.
#define SHADOW_JOBS_MAX 16
// The float32 arrays that a pass reads and writes, about.
#define ARRAYS_PER_PASS 3
// Adding an entry of a sparse message reads and writes a cache line.
#define SCATTERED_BYTES_PER_MESSAGE_BYTE 64

struct running_pass {
    struct outer_state *state;
    struct pass pass;
    float residue_factor;
    size_t job_count;
    uint64_t digest;
    struct error error;
};

// Works on a run of one tensor's values, and on the whole tensors after that up to `end_entry`.
struct pass_job {
    struct job job;
    struct running_pass *running;
    size_t entry, first, count, end_entry;
    uint64_t digest;
    struct error error;
};

static bool is_in_pass(const struct pass *pass, const struct outer_entry *entry)
{
    if (!entry->is_trained)
        return pass->kind == PASS_WRITE_MODEL
                   ? pass->revision > 0
                   : pass->kind != PASS_WITHDRAW && pass->kind != PASS_MERGE && pass->kind != PASS_SAVE;
    // Buffers change before a first step, and so are no part of the first weights. They are 0 there until their sync.
    if (entry->given.is_buffer && pass->kind == PASS_WRITE_MODEL)
        return pass->revision > entry->given.fragment;
    bool has_work = entry->is_sparse || entry->codec != CODEC_NONE;
    if (pass->kind == PASS_CAPTURE)
        has_work |= entry->tensor.deltas != NULL;
    if (pass->kind == PASS_CAPTURE || pass->kind == PASS_WITHDRAW)
        return has_work && entry->given.fragment == pass->fragment;
    return pass->kind != PASS_MERGE || entry->given.fragment == pass->fragment;
}

static bool copy_checkpoint(const struct pass *pass, const struct outer_entry *entry, struct outer_range range,
                            struct error *error)
{
    // What a checkpoint lacks is 0.
    bool is_copied =
        pass->kind == PASS_SAVE ||
        (outer_clear(range, entry->tensor.momenta, entry->tensor.second_moments, error) && outer_forget(range, error));
    for (enum outer_array which = 0; is_copied && which < OUTER_ARRAY_COUNT; which++) {
        float *array = outer_entry_array(entry, which), *host = pass->checkpoint->arrays[which];
        host = host ? host + entry->first_value + range.first : NULL;
        if (array && host)
            is_copied = outer_copy(range, array, host, pass->kind == PASS_SAVE, error);
        else if (host && pass->kind == PASS_SAVE)
            memset(host, 0, range.count * sizeof *host);
    }
    return is_copied;
}

static bool pass_over_range(struct pass_job *self, const struct outer_entry *entry, struct outer_range range)
{
    const struct running_pass *running = self->running;
    const struct diloco_options *options = running->state->options;
    struct error *error = &self->error;
    switch (running->pass.kind) {
    case PASS_READ_MODEL:
        return entry->given.is_buffer ? outer_clear(range, entry->tensor.weights, NULL, error)
                                      : outer_read_model(range, &self->digest, error) && outer_forget(range, error);
    case PASS_CAPTURE:
        return entry->is_sparse ? outer_add_to_errors(range, options->error_decay, 1, error)
                                : outer_take_deltas(range, running->residue_factor, error);
    case PASS_WITHDRAW:
        return entry->is_sparse ? outer_add_to_errors(range, 1, -1, error) : outer_forget(range, error);
    case PASS_MERGE:
        return outer_write_model(range, options->mixing, error);
    case PASS_WRITE_MODEL:
        return outer_write_model(range, 0, error) && outer_forget(range, error);
    default:
        return copy_checkpoint(&running->pass, entry, range, error);
    }
}

static bool copy_carried(const struct outer_entry *entry, bool to_model, struct device_queue *queue,
                         struct error *error)
{
    struct scratch scratch;
    size_t bytes = tensor_bytes(&entry->given.layout);
    if (!scratch_open(&scratch, queue, 0, error))
        return false;
    if (bytes && to_model)
        scratch.ops->upload(queue, entry->given.view.data, entry->host_bytes, bytes);
    else if (bytes)
        scratch.ops->download(queue, entry->host_bytes, entry->given.view.data, bytes);
    return scratch_close(&scratch, error);
}

static bool pass_over_entry(struct pass_job *self, const struct outer_entry *entry, size_t first, size_t end,
                            struct device_queue *queue)
{
    enum pass_kind kind = self->running->pass.kind;
    if (!entry->is_trained)
        return copy_carried(entry, kind == PASS_WRITE_MODEL, queue, &self->error);
    // A digest must not depend on where the tensors are.
    size_t piece = queue && kind != PASS_READ_MODEL ? DEVICE_PIECE_VALUES : PIECE_VALUES;
    for (; first < end; first += piece)
        if (!pass_over_range(self, entry, (struct outer_range){&entry->tensor, first, MIN(end - first, piece), queue}))
            return false;
    return kind != PASS_CAPTURE || !entry->is_sparse || entry->count == 0 ||
           outer_compress(&entry->tensor, &entry->chunks, queue, entry->host_bytes, &self->error);
}

static void run_job(struct job *job, struct device_queue *queue)
{
    struct pass_job *self = CONTAINER_OF(job, struct pass_job, job);
    bool is_sound = true;
    for (size_t i = self->entry; is_sound && i < self->end_entry; i++) {
        const struct outer_entry *entry = &self->running->state->entries[i];
        if (is_in_pass(&self->running->pass, entry) && !entry->given.is_shadow)
            is_sound = pass_over_entry(self, entry, i == self->entry ? self->first : 0,
                                       i == self->entry ? self->first + self->count : entry->count, queue);
    }
}

static void on_job_done(struct job *job, enum failure failure)
{
    struct pass_job *self = CONTAINER_OF(job, struct pass_job, job);
    struct running_pass *running = self->running;
    if (failure || self->error.message[0])
        error_set(&running->error, "%s", failure ? outcome_of(failure).detail : self->error.message);
    running->digest += self->digest;
    free(self);
    if (--running->job_count > 0)
        return;
    running->pass.done(running->pass.owner, running->digest, running->error.message[0] ? running->error.message : NULL);
    free(running);
}

static void start_job(struct running_pass *running, struct pass_job range, size_t values)
{
    static const char *const NAMES[] = {"read model",  "pseudo-gradient", "withdraw",  "merge",
                                        "write model", "save state",      "load state"};
    struct pass_job *self = duplicate(&range, sizeof range);
    self->running = running;
    self->digest = hash_combine(range.entry, range.first);
    self->job = (struct job){run_job,
                             on_job_done,
                             NAMES[running->pass.kind],
                             running->state->options->device != NULL,
                             .flops = 3 * (double)values,
                             .bytes = (double)(ARRAYS_PER_PASS * sizeof(float) * values)};
    running->job_count++;
    world_compute(running->state->world, &self->job);
}

// The levels of a sparse message are those of a whole tensor.
static size_t values_per_job(const struct pass *pass, const struct outer_entry *entry)
{
    if (!entry->is_trained || (entry->is_sparse && pass->kind == PASS_CAPTURE && !entry->given.is_shadow))
        return SIZE_MAX;
    return entry->given.is_shadow ? MAX(divide_up(entry->count, SHADOW_JOBS_MAX), JOB_VALUES) : JOB_VALUES;
}

void outer_state_pass(struct outer_state *state, const struct pass *pass)
{
    struct running_pass *running = NEW(struct running_pass);
    *running = (struct running_pass){state, *pass};
    if (pass->kind == PASS_CAPTURE) {
        running->residue_factor = (float)(state->fragments[pass->fragment].weight / pass->weight);
        state->fragments[pass->fragment].weight = pass->weight;
    }
    // There is one job at least, so that the callback always comes later.
    for (size_t entry = 0, first = 0; entry < state->entry_count;) {
        const struct outer_entry *head = &state->entries[entry];
        size_t count = is_in_pass(pass, head) ? MIN(head->count - first, values_per_job(pass, head)) : head->count;
        size_t values = is_in_pass(pass, head) ? count : 0, end = entry + 1;
        bool ends_entry = first + count == head->count;
        for (; ends_entry && end < state->entry_count; end++) {
            size_t more = is_in_pass(pass, &state->entries[end]) ? state->entries[end].count : 0;
            if (values + more > JOB_VALUES)
                break;
            values += more;
        }
        start_job(running, (struct pass_job){.entry = entry, .first = first, .count = count, .end_entry = end}, values);
        entry = ends_entry ? end : entry;
        first = ends_entry ? 0 : first + count;
    }
}

// Only an answer with a message for each member is whole, and all members get the same one.
static bool apply_messages(const struct outer_state *state, struct exchanged_tensor exchanged, const struct part *part,
                           const struct payload *messages, const struct group_member *members, size_t member_count,
                           struct device_queue *queue, struct error *error)
{
    const struct outer_tensor *tensor = &exchanged.entry->tensor;
    struct chunks chunks = outer_message_chunks(&exchanged.entry->chunks, exchanged.message);
    size_t bytes = part->bytes.size;
    double total_weight = 0;
    for (size_t i = 0; i < member_count; i++)
        total_weight += members[i].info.weight;
    bool is_applied = true;
    for (size_t i = 0; is_applied && i < MIN(member_count, messages->size / bytes); i++) {
        float factor = (float)(-state->options->outer_rate * members[i].info.weight / total_weight);
        is_applied = outer_add_message(tensor->weights, &chunks, messages, i * bytes, factor, queue, error);
    }
    struct payload *own = payload_of_slice(part->bytes);
    is_applied = is_applied && outer_add_message(tensor->errors, &chunks, own, 0, -1, queue, error);
    payload_release(own);
    return is_applied;
}

bool outer_state_apply(const struct outer_state *state, unsigned fragment, uint64_t revision, const struct part *part,
                       const struct part_answer *answer, const struct group_member *members, size_t member_count,
                       struct device_queue *queue)
{
    struct exchanged_tensor exchanged = state->fragments[fragment].tensors.items[part->tensor];
    const struct outer_entry *entry = exchanged.entry;
    const struct diloco_options *options = state->options;
    struct error ignored; // the step reports that its result was not applied whole
    if (part->shadow)
        return true;
    if (entry->is_sparse)
        return apply_messages(state, exchanged, part, answer->tensor.data, members, member_count, queue, &ignored);
    struct outer_rule rule = {entry->given.is_buffer ? 1 : options->outer_rate, options->outer_momentum,
                              divide_up(revision, options->fragment_count)};
    return outer_descend((struct outer_range){&entry->tensor, part->first, part->count, queue}, &rule, &answer->tensor,
                         &ignored);
}

double outer_state_applied_bytes(const struct outer_state *state, unsigned fragment, const struct part *part,
                                 size_t member_count)
{
    double bytes = (double)(part->count * sizeof(float));
    return state->fragments[fragment].tensors.items[part->tensor].entry->is_sparse
               ? SCATTERED_BYTES_PER_MESSAGE_BYTE * bytes * (double)(member_count + 1)
               : ARRAYS_PER_PASS * bytes;
}

// A download skips what a joiner holds already, so the probes of shadows must change as values would.
void outer_state_end_sync(const struct outer_state *state, unsigned fragment, const struct part *parts, size_t count,
                          uint64_t digest)
{
    for (const struct part *part = parts; part < parts + count; part++)
        if (part->shadow && state->shared_fragments.items[part->tensor] == fragment)
            part_values(part)[0] = (float)(uint32_t)digest;
}
