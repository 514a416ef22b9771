// A program written for the release's apiary.h. It calls every function, names every option, and checks the results.
// It stands for the binaries that users already have, so do not adapt it to a later interface.
//
// Its arguments are an identity file and the peer id in it. It writes one file into the current folder.
#include <apiary.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/mman.h>
#include <time.h>
#include <unistd.h>

#define TIMEOUT_S 20
#define VALUE_COUNT 1500
#define CHECK(condition) check(condition, #condition, __LINE__)
#define BYTES(literal) ((apiary_bytes){literal, sizeof(literal) - 1})
#define GUARDED(type, ...) ((type *)copy_before_guard_page(&(type){__VA_ARGS__}, sizeof(type)))

static void check(bool holds, const char *condition, int line)
{
    if (holds)
        return;
    fprintf(stderr, "release_program.c:%d: failed: %s\n", line, condition);
    exit(1);
}

// The copy ends where an inaccessible page begins, so a library that reads or writes past the old size of a struct
// crashes. It is never freed.
static void *copy_before_guard_page(const void *data, size_t size)
{
    size_t page = (size_t)sysconf(_SC_PAGESIZE);
    char *pages = mmap(NULL, 2 * page, PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);
    CHECK(pages != MAP_FAILED && mprotect(pages + page, page, PROT_NONE) == 0);
    return memcpy(pages + page - size, data, size);
}

static bool bytes_equal(apiary_bytes a, apiary_bytes b)
{
    return a.size == b.size && memcmp(a.data, b.data, a.size) == 0;
}

// Waits for the task, and releases it.
static apiary_status finish(apiary_task *task)
{
    apiary_status status = apiary_wait(task, TIMEOUT_S);
    if (status > APIARY_DONE)
        fprintf(stderr, "a task ended with: %s\n", apiary_message(task));
    apiary_release(task);
    return status;
}

static const apiary_peer_info *describe(apiary_peer *peer)
{
    apiary_peer_info *info = GUARDED(apiary_peer_info, .size = sizeof *info);
    apiary_peer_describe(peer, info);
    CHECK(info->size == sizeof *info);
    return info;
}

static apiary_peer *start_signer(apiary_peer *root, const char *identity_path)
{
    FILE *allowed = fopen("allowed.txt", "w");
    CHECK(allowed && fprintf(allowed, "%s\n", describe(root)->id) > 0 && fclose(allowed) == 0);
    const apiary_peer_options *options =
        GUARDED(apiary_peer_options, .size = sizeof *options, .initial_peers = describe(root)->addresses,
                .host_maddrs = "/ip4/127.0.0.1/tcp/0", .announce_maddrs = NULL, .identity_path = identity_path,
                .client_mode = false, .allow_plaintext = false, .signs_records = true, .join_timeout_s = TIMEOUT_S,
                .wait_timeout_s = 10, .allow_peers = "allowed.txt", .max_queued_bytes = 1 << 28);
    apiary_peer *signer = apiary_peer_start(options, NULL);
    CHECK(signer && finish(apiary_join(signer)) == APIARY_DONE);
    return signer;
}

static void check_dht(apiary_peer *writer, apiary_peer *reader)
{
    double later_s = (double)time(NULL) + 100;
    CHECK(finish(apiary_store(writer, "plain", BYTES(""), BYTES("\x2a"), later_s)) == APIARY_DONE);
    CHECK(finish(apiary_store(writer, "plain", BYTES(""), BYTES("\x2b"), later_s - 1)) == APIARY_FAILED);
    CHECK(finish(apiary_store(writer, "votes", BYTES("\x01"), BYTES("\xc3"), later_s + 1)) == APIARY_DONE);

    apiary_task *get = apiary_get(reader, "plain", false);
    CHECK(apiary_wait(get, APIARY_FOREVER) == APIARY_DONE && !apiary_entry_at(get, 1));
    const apiary_entry *entry = apiary_entry_at(get, 0);
    CHECK(entry && !entry->subkey.size && bytes_equal(entry->value, BYTES("\x2a")) && entry->expiration_s == later_s);
    apiary_release(get);

    get = apiary_get(reader, "votes", true);
    CHECK(apiary_wait(get, APIARY_FOREVER) == APIARY_DONE);
    entry = apiary_entry_at(get, 0);
    CHECK(entry && bytes_equal(entry->subkey, BYTES("\x01")) && bytes_equal(entry->value, BYTES("\xc3")));
    apiary_release(get);

    const apiary_peer_info *info = describe(writer);
    CHECK(!info->is_client && info->known_peers == 1 && info->silent_peers == 0 && info->connections >= 1);
    CHECK(info->stored_keys == 2 && info->stored_bytes > 0 && info->refusals == 0 && !info->last_refusal[0]);
}

static void fill(float *values, float value)
{
    for (size_t i = 0; i < VALUE_COUNT; i++)
        values[i] = value;
}

static bool all_equal(const float *values, float value)
{
    for (size_t i = 0; i < VALUE_COUNT; i++)
        if (values[i] != value)
            return false;
    return true;
}

// Two tensors share `values`, so that the size of apiary_tensor matters.
static apiary_averager *create_averager(apiary_peer *peer, float *values, bool withholds_state)
{
    const apiary_tensor tensors[] = {{values, (int64_t[]){20, 50}, 2}, {values + 1000, (int64_t[]){500}, 1}};
    const apiary_averager_options *options =
        GUARDED(apiary_averager_options, .size = sizeof *options, .prefix = "program", .target_group_size = 2,
                .min_group_size = 2, .initial_group_bits = "", .compression = "float16", .state_compression = "none",
                .part_size_bytes = 1024, .connections_per_peer = 2, .bandwidth = 100, .averaging_alpha = 0.5,
                .min_matchmaking_time_s = 10, .request_timeout_s = 5, .silence_timeout_s = 10, .auxiliary = false,
                .withholds_state = withholds_state, .tags_rounds = true, .requires_grad = true,
                .class_name = "GradientAverager", .device = "cpu");
    apiary_averager *averager =
        apiary_averager_create(peer, options, copy_before_guard_page(tensors, sizeof tensors), 2, NULL);
    CHECK(averager != NULL);
    return averager;
}

static apiary_task *step(apiary_averager *averager, double weight, apiary_bytes gather, bool only_follows)
{
    return apiary_step(averager, weight,
                       GUARDED(apiary_step_options, .size = sizeof(apiary_step_options), .gather = gather,
                               .only_follows = only_follows, .timeout_s = TIMEOUT_S));
}

static void check_averaging(apiary_peer *root, apiary_peer *signer)
{
    static float ours[VALUE_COUNT], theirs[VALUE_COUNT];
    fill(ours, 1);
    fill(theirs, 9);
    apiary_averager *donor = create_averager(root, ours, false), *other = create_averager(signer, theirs, true);

    apiary_task *leading = step(donor, 3, BYTES("\x01"), false);
    CHECK(apiary_wait(leading, 0) == APIARY_PENDING);
    CHECK(finish(step(other, 1, BYTES("\x02"), true)) == APIARY_DONE);
    CHECK(apiary_wait(leading, TIMEOUT_S) == APIARY_DONE && !apiary_member_at(leading, 2));
    for (size_t i = 0; i < 2; i++) {
        const apiary_member *member = apiary_member_at(leading, i);
        CHECK(member && !member->loss && member->gather.size == 1);
        CHECK(strcmp(member->id, describe(bytes_equal(member->gather, BYTES("\x01")) ? root : signer)->id) == 0);
    }
    apiary_release(leading);
    // The weighted mean is 3, and averaging_alpha moves each peer half of the way there.
    CHECK(all_equal(ours, 2) && all_equal(theirs, 6) && apiary_round(donor) == 1);

    CHECK(finish(apiary_lock(donor)) == APIARY_DONE);
    CHECK(finish(apiary_step(donor, 1, NULL)) == APIARY_INVALID);
    fill(ours, 0.1F);
    apiary_unlock(donor);
    while (finish(apiary_download(other)) != APIARY_DONE) // The donor's DHT record may not be stored yet.
        usleep(50000);
    CHECK(all_equal(theirs, 0.1F) && apiary_round(other) == 1);
    CHECK(finish(apiary_download(donor)) == APIARY_FAILED); // The other peer withholds its state.

    apiary_task *cancelled = apiary_step(donor, 1, NULL);
    apiary_cancel(donor);
    CHECK(finish(cancelled) == APIARY_FAILED && all_equal(ours, 0.1F));
    apiary_averager_close(donor);
    apiary_averager_close(other);
}

int main(int count, char **arguments)
{
    CHECK(count == 3 && apiary_version()[0]);
    apiary_error *error = GUARDED(apiary_error, "");
    apiary_peer_options wrong = {.size = sizeof wrong, .host_maddrs = "nonsense"};
    CHECK(!apiary_peer_start(&wrong, error) && strstr(error->message, "nonsense"));

    apiary_peer *root = apiary_peer_start(
        GUARDED(apiary_peer_options, .size = sizeof(apiary_peer_options), .allow_plaintext = true), error);
    CHECK(root && finish(apiary_join(root)) == APIARY_DONE);
    apiary_peer *signer = start_signer(root, arguments[1]);
    CHECK(strcmp(describe(signer)->id, arguments[2]) == 0 && strstr(describe(signer)->owner, "[owner:ssh-rsa "));

    check_dht(signer, root);
    check_averaging(root, signer);
    apiary_peer_stop(signer);
    apiary_peer_stop(root);
    return 0;
}
