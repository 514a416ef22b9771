// The blacklist of peers that failed to answer, like hivemind's Blacklist. Lookups skip a banned peer for a time that
// doubles with each failure. Upkeep retries such peers now and then, which reconnects the halves of a partitioned
// swarm. A ban is for one node id of a peer, so it does not outlast a restart.
#pragma once

#include "base/list.h"
#include "base/table.h"
#include "net/dht/id.h"

struct bans {
    struct table table;
    struct list by_age; // the peer that was tried longest ago comes first
    int64_t first_ban_ns;
};

void bans_init(struct bans *bans, int64_t first_ban_ns);
void bans_free(struct bans *bans);

void bans_add(struct bans *bans, const struct contact *contact, int64_t now_ns);
// Lifts the bans on all of the peer's node ids.
void bans_lift(struct bans *bans, const struct peer_id *peer);
bool bans_cover(const struct bans *bans, const struct contact *contact, int64_t now_ns);
// Picks the peer that was tried longest ago among those whose ban has run out. False if there is none.
bool bans_pick_for_retry(struct bans *bans, int64_t now_ns, struct contact *contact);
// Lists up to `limit` peers that have failed since then, the latest tried first, and returns their number.
size_t bans_list_since(const struct bans *bans, int64_t since_ns, struct contact *contacts, size_t limit);
