#include "tests/support/averagers.h"

struct test_peer test_peers[TEST_PEERS_MAX];
struct averager_options test_options;
size_t pending_count;
int64_t step_timeout_ns;
bool download_allows_older;

void averagers_count_done(void)
{
    pending_count--;
    testbed_wake();
}

static void on_joined(void *context, struct dht_joined joined)
{
    (void)context;
    cr_assert_null(joined.error);
    averagers_count_done();
}

void averagers_open(const struct run_backend *backend, unsigned peer_count, const char *tables)
{
    test_options = averager_default_options("test");
    test_options.target_group_size = peer_count;
    step_timeout_ns = 20 * NS_PER_S;
    pending_count = 0;
    download_allows_older = false;
    test_options.part_bytes = 16 * KIB;
    testbed_open(backend, TEST_PEERS_MAX, tables, NULL);
}

static void create_averager(unsigned peer)
{
    struct test_peer *test_peer = &test_peers[peer];
    size_t count = test_peer->count;
    uint8_t *bytes;
    struct tensor tensor = {DTYPE_FLOAT32, 1, {(uint32_t)count}, payload_allocate(count * sizeof(float), &bytes)};
    test_peer->values = (float *)(void *)bytes;
    for (size_t i = 0; i < count; i++)
        test_peer->values[i] = (float)peer;
    test_peer->averager = averager_create(test_peer->dht, &test_options, &tensor, 1);
    payload_release(tensor.data);
}

void averagers_add(unsigned peer, size_t count)
{
    struct test_peer *test_peer = &test_peers[peer];
    struct dht_options dht_options = dht_default_options();
    *test_peer = (struct test_peer){dht_create(testbed_start(peer), &dht_options), .count = count};
    test_peer->id = testbed.peers[peer]->self;
    pending_count++;
    dht_join(test_peer->dht, peer ? testbed_introduce(peer, 0) : NULL, peer > 0, on_joined, NULL);
    AWAIT(pending_count == 0);
    create_averager(peer);
}

static void retire(void *averager)
{
    averager_retire(averager);
}

void averagers_recreate(unsigned peer)
{
    test_peers[peer].retired = test_peers[peer].averager;
    averager_lock(test_peers[peer].retired, retire, test_peers[peer].retired);
    create_averager(peer);
}

void averagers_add_all(unsigned peer_count, size_t count)
{
    for (unsigned peer = 0; peer < peer_count; peer++)
        averagers_add(peer, count);
}

void averagers_close(void)
{
    testbed_close();
    for (struct test_peer *each = test_peers; each < test_peers + TEST_PEERS_MAX; each++) {
        averager_free(each->averager);
        averager_free(each->retired);
        if (each->dht)
            dht_free(each->dht);
        *each = (struct test_peer){0};
    }
}

static void on_stepped(void *context, const struct step_report *report)
{
    struct test_peer *test_peer = context;
    test_peer->report = *report;
    test_peer->slowest = report->slowest ? report->slowest->user_data.data[0] - 'a' : -1;
    test_peer->ended_s = testbed_now_s();
    test_peer->is_stepping = false;
    snprintf(test_peer->cause, sizeof test_peer->cause, "%s", report->cause ? report->cause : "");
    snprintf(test_peer->plan, sizeof test_peer->plan, "%s", report->plan ? report->plan : "");
    memset(test_peer->gathered, '-', TEST_PEERS_MAX);
    for (size_t i = 0; i < report->member_count; i++)
        test_peer->gathered[report->members[i].user_data.data[0] - 'a'] = report->members[i].loss       ? 'x'
                                                                          : report->members[i].is_stale ? 's'
                                                                                                        : 'o';
    for (size_t last = TEST_PEERS_MAX; last > 0 && test_peer->gathered[last - 1] == '-';)
        test_peer->gathered[--last] = '\0';
    averagers_count_done();
}

void start_step(unsigned peer, double weight)
{
    uint8_t letter = (uint8_t)('a' + peer);
    pending_count++;
    test_peers[peer].is_stepping = true;
    averager_step(test_peers[peer].averager, &(struct step_request){weight, span_of(&letter, 1), step_timeout_ns,
                                                                    .done = on_stepped, .context = &test_peers[peer]});
}

void start_steps(unsigned peer_count)
{
    for (unsigned peer = 0; peer < peer_count; peer++)
        start_step(peer, 1);
}

size_t count_of(unsigned peer, double value)
{
    size_t count = 0;
    for (size_t i = 0; i < test_peers[peer].count; i++)
        count += fabs(test_peers[peer].values[i] - value) < 1e-5;
    return count;
}

void expect_all(unsigned peer, enum step_status status, double value)
{
    cr_expect_eq(test_peers[peer].report.status, status, "peer %u: %s", peer, test_peers[peer].cause);
    cr_expect_eq(count_of(peer, value), test_peers[peer].count, "peer %u has %g", peer, test_peers[peer].values[0]);
}

void await_allreduce(unsigned peer)
{
    while (!averager_status(test_peers[peer].averager).is_reducing)
        testbed_run_for(1e-3);
}

void freeze_peer(unsigned peer)
{
    testbed.env->ops->freeze(testbed.env, peer, true);
}

static void on_downloaded(void *context, const struct download_report *report)
{
    struct test_peer *test_peer = context;
    test_peer->download = *report;
    test_peer->ended_s = testbed_now_s();
    memset(test_peer->bytes_from, 0, sizeof test_peer->bytes_from);
    for (size_t i = 0; i < report->source_count; i++)
        for (unsigned peer = 0; peer < TEST_PEERS_MAX; peer++)
            if (peer_id_equal(&test_peers[peer].id, &report->sources[i].peer))
                test_peer->bytes_from[peer] = report->sources[i].bytes;
    snprintf(test_peer->cause, sizeof test_peer->cause, "%s", report->error ? report->error : "");
    averagers_count_done();
}

void start_download(unsigned peer)
{
    pending_count++;
    averager_download(test_peers[peer].averager,
                      &(struct download_request){on_downloaded, &test_peers[peer], download_allows_older});
}
