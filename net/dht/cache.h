// Refreshes a node's cache of values: after its own stores, and shortly before a cached value that it has read would
// expire. It matches hivemind's DHTNode._update_cache_on_store and _refresh_stale_cache_entries.
#pragma once

#include "net/dht/node.h"

void cache_after_store(struct dht *dht, const struct dht_record *record, enum dht_verdict verdict);
// Fetches the key again just before the cached value expires.
void cache_keep_fresh(struct dht *dht, const struct dht_id *key, double expiration_s);
void cache_refresh_free(struct cache_refresh *refresh);
