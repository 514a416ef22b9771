// Threads that share out the pieces of a loop. Several callers may use one team at once.
#pragma once

#include <stddef.h>

struct team;
typedef void piece_fn(void *context, size_t piece);

// `size` counts the caller, who works too.
struct team *team_create(unsigned size);
void team_destroy(struct team *team);
// Returns once every piece has run. Idle threads sleep and never spin: the network needs the same cores.
void team_run(struct team *team, size_t pieces, piece_fn *run, void *context);
