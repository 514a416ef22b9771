// Tests libapiary's downloads and shared state through its public header.
#include "api/apiary.h"
#include "tests/support/shell.h"
#include "tests/support/testbed.h"

#include <math.h>

#define PEERS 3
#define COUNT 100000
#define BYTES(text) ((apiary_bytes){text, sizeof(text) - 1})
#define STATE(metadata, tensors) (&(apiary_state){sizeof(apiary_state), BYTES(metadata), tensors, COUNT_OF(tensors)})
#define DOWNLOAD(...) (&(apiary_download_options){sizeof(apiary_download_options), __VA_ARGS__})

static apiary_peer *peers[PEERS];
static float values[PEERS][COUNT];
static apiary_error error;

static apiary_task *expect_end(apiary_task *task, apiary_status status, const char *words)
{
    cr_assert_eq(apiary_wait(task, 60), status, "%s", apiary_message(task));
    expect_contains(apiary_message(task), words);
    return task;
}

static void finish(apiary_task *task, apiary_status status, const char *words)
{
    apiary_release(expect_end(task, status, words));
}

static apiary_peer_info info_of(unsigned peer)
{
    apiary_peer_info info = {sizeof info};
    apiary_peer_describe(peers[peer], &info);
    return info;
}

static void start_peers(void)
{
    peers[0] = apiary_peer_start(NULL, NULL);
    for (unsigned i = 1; i < PEERS; i++) {
        peers[i] = apiary_peer_start(&(apiary_peer_options){sizeof(apiary_peer_options), info_of(0).addresses}, NULL);
        finish(apiary_join(peers[i]), APIARY_DONE, "");
    }
}

static void stop_peers(void)
{
    for (unsigned i = 0; i < PEERS; i++)
        apiary_peer_stop(peers[i]);
    expect_no_leaks();
}

TestSuite(library_state, .init = start_peers, .fini = stop_peers);

static apiary_averager *try_averager(unsigned peer, float value, apiary_averager_options options)
{
    for (size_t i = 0; i < COUNT; i++)
        values[peer][i] = value;
    options.size = sizeof options;
    options.prefix = "test";
    options.target_group_size = 2;
    return apiary_averager_create(peers[peer], &options, &(apiary_tensor){values[peer], (int64_t[]){COUNT}, 1}, 1,
                                  &error);
}

static apiary_averager *joiner_at(unsigned peer)
{
    return try_averager(peer, 0, (apiary_averager_options){.withholds_state = true});
}

// Waits until the DHT has that many donors' records.
static void await_donors(size_t count)
{
    for (bool is_there = false; !is_there;) {
        apiary_task *get = expect_end(apiary_get(peers[PEERS - 1], "test.all_averagers", true), APIARY_DONE, "");
        is_there = apiary_entry_at(get, count - 1) != NULL;
        apiary_release(get);
    }
}

static apiary_averager *donor_with(apiary_averager_options options)
{
    apiary_averager *donor = try_averager(0, 1, options);
    cr_assert(donor, "%s", error.message);
    await_donors(1);
    return donor;
}

static apiary_download_info describe(const apiary_task *download)
{
    apiary_download_info info = {sizeof info};
    apiary_download_describe(download, &info);
    return info;
}

static void step_together(apiary_averager *first, apiary_averager *second)
{
    apiary_task *step = apiary_step(first, 1, NULL);
    finish(apiary_step(second, 1, NULL), APIARY_DONE, "");
    finish(step, APIARY_DONE, "");
}

Test(library_state, a_download_names_its_revision_and_donors_and_goes_back_only_if_asked)
{
    apiary_averager *first = donor_with((apiary_averager_options){0}), *second = joiner_at(1), *third = joiner_at(2);
    step_together(first, second);
    apiary_task *download = expect_end(apiary_download(third), APIARY_DONE, "");
    apiary_download_info info = describe(download);
    cr_expect(info.has_revision && info.revision == 1 && info.round == 1 && apiary_revision(third) == 1);
    cr_expect(info.tensor_count == 1 && info.written_count == 1 && info.metadata.size == 0 && values[2][0] == 0.5);
    cr_expect_str_eq(apiary_donor_at(download, 0)->id, info_of(0).id);
    cr_expect(apiary_donor_at(download, 0)->bytes == sizeof values[0] && !apiary_donor_at(download, 1));
    apiary_release(download);

    // The first peer starts anew, with the same values and the revision 0.
    apiary_averager_close(first);
    step_together(second, third);
    try_averager(0, 0.5, (apiary_averager_options){0});
    for (bool was_asked = false; !was_asked;) { // until its new record has replaced the withdrawn one
        download = expect_end(apiary_download(third), APIARY_FAILED, "");
        info = describe(download);
        was_asked = strstr(apiary_message(download), "no newer") != NULL;
        apiary_release(download);
    }
    cr_expect(info.is_newest && !info.has_timed_out);
    download = expect_end(apiary_download_with(third, DOWNLOAD(.allows_older = true)), APIARY_DONE, "");
    cr_expect(apiary_revision(third) == 0 && describe(download).reused_bytes == sizeof values[0]);
    apiary_release(download);
}

Test(library_state, the_priority_chooses_among_donors_that_share)
{
    apiary_averager *donors[] = {donor_with((apiary_averager_options){0}), joiner_at(1)}, *joiner = joiner_at(2);
    values[1][0] = 2;
    apiary_set_priority(donors[1], 5);
    apiary_allow_sharing(donors[1], true);
    await_donors(2);
    for (int i = 0; i < 10; i++) { // a tie would go by chance
        finish(apiary_download(joiner), APIARY_DONE, "");
        cr_assert_eq(values[2][0], 2);
    }
    apiary_allow_sharing(donors[1], false);
    finish(apiary_download(joiner), APIARY_DONE, "");
    cr_expect_eq(values[2][0], 1);
}

Test(library_state, a_timeout_ends_only_its_own_download)
{
    apiary_averager *donor = donor_with((apiary_averager_options){0}), *joiner = joiner_at(1);
    finish(apiary_download_with(joiner, DOWNLOAD(.timeout_s = NAN)), APIARY_INVALID, "timeout");
    finish(apiary_lock(donor), APIARY_DONE, "");
    apiary_task *download = apiary_download_with(joiner, DOWNLOAD(.timeout_s = 0.1));
    cr_expect(describe(expect_end(download, APIARY_FAILED, "timeout")).has_timed_out && values[1][0] == 0);
    apiary_release(download);
    download = apiary_download_with(joiner, DOWNLOAD(.timeout_s = 0.3));
    apiary_cancel(joiner);
    finish(download, APIARY_FAILED, "");
    download = apiary_download(joiner);
    cr_expect_eq(apiary_wait(download, 0.5), APIARY_PENDING);
    apiary_unlock(donor);
    finish(download, APIARY_DONE, "");
}

Test(library_state, further_tensors_are_written_in_place_or_can_be_read)
{
    int64_t counts[2] = {7};
    uint16_t halves[2][6] = {{1, 2, 3, 4, 5, 6}}, copy[6];
    const int64_t shape[] = {2, 3};
    const apiary_state_tensor theirs[] = {{&counts[0], NULL, 0, "int64"}, {halves[0], shape, 2, "bfloat16"}};
    const apiary_state_tensor ours[] = {{&counts[1], NULL, 0, "int64"}, {halves[1], shape, 2, "bfloat16"}};
    donor_with((apiary_averager_options){.further_state = STATE("\x2a", theirs)});
    apiary_averager *joiner = joiner_at(1);
    apiary_task *download = expect_end(apiary_download(joiner), APIARY_DONE, "");
    cr_expect_not(apiary_set_state(joiner, STATE("", ours), &error));
    expect_contains(error.message, "apiary_lock");
    finish(apiary_lock(joiner), APIARY_DONE, "");
    cr_assert(apiary_set_state(joiner, STATE("", ours), &error), "%s", error.message);
    apiary_unlock(joiner);
    apiary_task *again = expect_end(apiary_download(joiner), APIARY_DONE, "");
    cr_expect(describe(again).written_count == 3 && counts[1] == 7 && halves[1][5] == 6);
    apiary_release(again);

    apiary_peer_stop(peers[1]); // the first download's tensors outlive their peer
    peers[1] = NULL;
    apiary_download_info info = describe(download);
    cr_expect(info.tensor_count == 3 && info.written_count == 1 && *(const char *)info.metadata.data == 42);
    const apiary_state_tensor *last = apiary_tensor_at(download, 2);
    cr_expect(strcmp(last->dtype, "bfloat16") == 0 && last->rank == 2 && last->shape[1] == 3);
    cr_expect(apiary_tensor_read(download, 2, copy, sizeof copy, NULL) && memcmp(copy, halves[0], sizeof copy) == 0);
    cr_expect_not(apiary_tensor_read(download, 0, copy, sizeof copy, &error));
    expect_contains(error.message, "averager's own");
    cr_expect_not(apiary_tensor_read(download, 1, copy, sizeof copy, &error));
    expect_contains(error.message, "has 8 bytes");
    cr_expect_not(apiary_tensor_read(download, 3, copy, sizeof copy, &error));
    expect_contains(error.message, "no tensor 3");
    apiary_release(download);
}

Test(library_state, a_wrong_state_is_named)
{
    int8_t bytes[4];
    const struct {
        apiary_state_tensor tensors[2];
        const char *words;
    } cases[] = {
        {{{bytes, NULL, 0, "int8"}, {bytes + 1, NULL, 0, "int7"}}, "tensor 1 of the state: its dtype \"int7\""},
        {{{bytes}}, "dtype"},
        {{{NULL, NULL, 0, "int8"}}, "NULL"},
        {{{bytes, NULL, 1, "int8"}}, "shape"},
        {{{bytes, NULL, 9, "int8"}}, "axes"},
        {{{bytes, NULL, 0, "int16"}, {bytes + 1, NULL, 0, "int8"}}, "tensors 0 and 1 share memory"},
        {{{bytes, NULL, 0, "int8"}, {values[0] + 5, NULL, 0, "int8"}}, "with averaged tensor 0"},
    };
    for (size_t i = 0; i < COUNT_OF(cases); i++) {
        cr_assert_null(try_averager(0, 1, (apiary_averager_options){.further_state = STATE("", cases[i].tensors)}));
        expect_contains(error.message, cases[i].words);
    }
    apiary_averager_options options = {.further_state = &(apiary_state){sizeof(apiary_state), BYTES("\x01\x02")}};
    cr_assert_null(try_averager(0, 1, options));
    expect_contains(error.message, "msgpack");
    options.gives_state_on_request = true;
    cr_assert_null(try_averager(0, 1, options));
    expect_contains(error.message, "no further_state");
    finish(apiary_await_state_request(joiner_at(0)), APIARY_INVALID, "gives_state_on_request");
}

Test(library_state, a_state_on_request_is_copied_or_withheld_and_never_the_plain_one)
{
    int32_t given = 5, taken = 0;
    const apiary_state_tensor tensors[] = {{&given, NULL, 0, "int32"}}, wrong[] = {{&given, NULL, 0, "int33"}};
    apiary_averager *donor = donor_with((apiary_averager_options){.gives_state_on_request = true});
    apiary_averager *joiner = joiner_at(1);
    cr_expect_not(apiary_give_state(donor, STATE("", tensors), &error));
    expect_contains(error.message, "no download has asked");

    apiary_task *download = apiary_download_with(joiner, DOWNLOAD(.takes_any_state = true));
    cr_assert_eq(apiary_wait(download, 0.2), APIARY_PENDING); // the request waits for the owner
    finish(apiary_await_state_request(donor), APIARY_DONE, "");
    finish(apiary_await_state_request(donor), APIARY_INVALID, "not been answered");
    cr_assert(apiary_give_state(donor, STATE("\x01", tensors), &error), "%s", error.message);
    given = 6;
    cr_expect(apiary_tensor_read(expect_end(download, APIARY_DONE, ""), 0, &taken, sizeof taken, NULL));
    cr_expect(taken == 5 && describe(download).written_count == 0 && values[1][0] == 0);
    apiary_release(download);

    download = apiary_download(joiner);
    finish(apiary_await_state_request(donor), APIARY_DONE, "");
    apiary_withhold_state(donor, "not today");
    finish(download, APIARY_FAILED, "not today");
    download = apiary_download(joiner);
    finish(apiary_await_state_request(donor), APIARY_DONE, "");
    cr_expect_not(apiary_give_state(donor, STATE("", wrong), &error));
    finish(download, APIARY_FAILED, "int33");
}

Test(library_state, a_step_waits_for_the_reader_and_a_reader_for_the_lock)
{
    apiary_averager *first = donor_with((apiary_averager_options){0}), *second = joiner_at(1);
    finish(apiary_lock(first), APIARY_DONE, "");
    apiary_task *reading = apiary_lock_reading(first);
    finish(apiary_lock_reading(first), APIARY_INVALID, "a reader already");
    apiary_unlock_reading(first);
    finish(reading, APIARY_FAILED, "cancelled");
    reading = apiary_lock_reading(first);
    apiary_unlock(first);
    finish(reading, APIARY_DONE, "");
    apiary_task *steps[] = {apiary_step(first, 1, NULL), apiary_step(second, 1, NULL)};
    cr_expect(apiary_wait(steps[0], 0.5) == APIARY_PENDING && values[0][0] == 1);
    apiary_unlock_reading(first);
    finish(steps[0], APIARY_DONE, "");
    finish(steps[1], APIARY_DONE, "");
}

Test(library_state, closing_and_stopping_end_what_waits_for_the_owner)
{
    for (unsigned peer = 0; peer < 2; peer++) {
        apiary_averager *averager = try_averager(peer, 1, (apiary_averager_options){.gives_state_on_request = true});
        apiary_task *request = apiary_await_state_request(averager);
        finish(apiary_lock_reading(averager), APIARY_DONE, "");
        apiary_task *lock = apiary_lock(averager);
        if (peer == 0) {
            apiary_averager_close(averager);
        } else {
            apiary_peer_stop(peers[peer]);
            peers[peer] = NULL;
        }
        cr_assert_eq(apiary_wait(request, 0), APIARY_FAILED);
        finish(request, APIARY_FAILED, peer == 0 ? "closed" : "stopped");
        cr_expect_neq(apiary_wait(lock, 0), APIARY_PENDING);
        apiary_release(lock);
    }
}
