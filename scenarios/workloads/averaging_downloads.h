// Watches the averaging workload's downloads: whether they move, how new their states are, and whether their links can
// keep up.
#pragma once

#include "scenarios/workloads/averaging_revisions.h"
#include "scenarios/workloads/averaging_stats.h"

struct download_watch {
    struct averaging_stats *stats;
    struct watched_peer {
        struct revision_log revisions; // empty unless it is a donor
        bool is_downloading;
        int64_t began_ns;
        uint64_t received_bytes;
    } * peers;
    size_t download_count; // that are under way
    uint32_t newest;       // the peer whose revision was noted last
    struct task check;
    bool has_warned;
};

// The watch must not move.
void download_watch_init(struct download_watch *watch, struct averaging_stats *stats);
void download_watch_free(struct download_watch *watch);
// Call it after each step and download of a peer that is a donor.
void download_watch_note_revision(struct download_watch *watch, uint32_t peer, uint64_t revision);
void download_watch_begin(struct download_watch *watch, uint32_t peer);
// Adds the download to the statistics.
void download_watch_end(struct download_watch *watch, uint32_t peer, const struct download_report *report);
// The peer has stopped.
void download_watch_forget(struct download_watch *watch, uint32_t peer);
