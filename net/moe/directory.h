// Declares experts in the DHT and finds their servers: hivemind's declare_experts and get_experts. Declaring is one
// dht_store and finding is one dht_get, with their deadlines. announcer.h repeats the declaration. The records are:
//
//   for the uid  key        subkey  value
//   -----------  ---        ------  -----
//   ffn.1.2      "ffn.1.2"  none    the server's peer id
//   ffn.1.2      "ffn.1."   2       (uid, peer id), and likewise for each longer prefix of a deeper grid
//   ffn.7        "ffn.7"    none    the server's peer id
//   ffn.7        "ffn.7."   -1      (uid, peer id)
#pragma once

#include "net/dht/dht.h"

// A valid uid is a name without dots, followed by one or more ".N" without leading zeros.
bool expert_uid_is_valid(const char *uid);

// The records that declare a set of experts. Under a prefix, each subkey holds one of the experts with that next
// coordinate.
struct expert_records {
    ARRAY(struct dht_record) records;
    struct arena arena;
};

// The uids must be valid.
void expert_records_init(struct expert_records *records, const char *const *uids, size_t count,
                         const struct peer_id *server, double expiration_s);
void expert_records_free(struct expert_records *records);

// `done` receives a verdict for every record, including those of the prefixes.
void experts_declare(struct dht *dht, const char *const *uids, size_t count, const struct peer_id *server,
                     double expiration_s, dht_stored_fn *done, void *context);

// Receives one borrowed peer id for each uid. Its size is 0 if no server was found.
typedef void experts_found_fn(void *context, const struct peer_id *servers, size_t count);
void experts_find(struct dht *dht, const char *const *uids, size_t count, experts_found_fn *done, void *context);
