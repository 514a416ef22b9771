// Reads values: dht_get, and the entry point that the cache refresh uses. It matches hivemind's DHTNode.get_many_by_id.
//
//   state of a key  message    how it ends
//   --------------  -------    -----------
//   local           none       The key is done if storage or the cache has a sufficient value.
//   pending         rpc_find   Replies are validated and merged. The key is done when the value suffices, when another
//                              get of the same key has found enough, or when its lookup settles (lookup.h).
//   done            rpc_store  With caching on, a new value is cached here, and at the nearest node that lacked it.
//                              Nobody waits for that store.
//
// Each call has call_timeout_ns; the get has no deadline of its own. Entries that expire while it runs are dropped
// before the callback. traversal.h lists how the search differs from that of hivemind.
#pragma once

#include "net/dht/node.h"

struct get_request {
    const struct dht_id *keys;
    size_t count;
    double sufficient_s;  // a key is done once it has a value that expires at this Unix time or later
    bool refreshes_cache; // if set, the cache is written but not read
    dht_found_fn *done;   // optional
    void *context;
};

void get_start(struct dht *dht, const struct get_request *request);
