// The allow list (--allow_peers): a file with a peer id, or an address that ends in one, on each line.
#pragma once

#include "base/error.h"
#include "base/memory.h"
#include "net/peer_id.h"

// Zero-initialize it for an empty list.
struct peer_list {
    ARRAY(struct peer_id) ids; // sorted
};

// `name` appears in error messages. A list without any id is an error. Call peer_list_free after a failure too.
bool peer_list_parse(struct peer_list *list, const char *name, const char *text, struct error *error);
bool peer_list_read(struct peer_list *list, const char *path, struct error *error);
bool peer_list_has(const struct peer_list *list, const struct peer_id *id);
void peer_list_free(struct peer_list *list);
