// Whole averagers on the testbed, driven by hand. Each starts with one tensor, all of whose values are its own number.
#pragma once

#include "net/averaging/averager.h"
#include "tests/support/shell.h"
#include "tests/support/testbed.h"

#define TEST_PEERS_MAX 18
#define SLOW_LINKS "network = {rtt = '40 ms', uplink = '8 Mbit/s'}\n"

extern struct test_peer {
    struct dht *dht;
    struct averager *averager, *retired;
    struct peer_id id;
    float *values;
    size_t count;
    bool is_stepping;

    // Of its latest step.
    struct step_report report;
    char cause[2048], plan[512];
    char gathered[TEST_PEERS_MAX +
                  1]; // by peer: 'o' for a member, 'x' for a lost one, 's' for a stale one, else '-' or the end
    int slowest;      // a peer, or -1
    double ended_s;

    // Of its latest download; `cause` and `ended_s` are too.
    struct download_report download; // only its numbers last
    uint64_t bytes_from[TEST_PEERS_MAX];
} test_peers[TEST_PEERS_MAX];
extern struct averager_options test_options; // for the peers that are added from now on
extern size_t pending_count;                 // operations that have not called back
extern int64_t step_timeout_ns;
extern bool download_allows_older;

void averagers_open(const struct run_backend *backend, unsigned peer_count, const char *tables);
void averagers_add(unsigned peer, size_t count);
void averagers_add_all(unsigned peer_count, size_t count);
// Retires its averager, and gives it a new one.
void averagers_recreate(unsigned peer);
void averagers_close(void);
void averagers_count_done(void);

void start_step(unsigned peer, double weight);
void start_steps(unsigned peer_count);
void start_download(unsigned peer);
void await_allreduce(unsigned peer);
void freeze_peer(unsigned peer);

// How many of that peer's values are this one.
size_t count_of(unsigned peer, double value);
void expect_all(unsigned peer, enum step_status status, double value);
