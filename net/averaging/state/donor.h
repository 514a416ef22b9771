// Giving this peer's state to others: hivemind's rpc_download_state, and its _declare_for_download_periodically.
//
// A donor keeps a record under PREFIX.all_averagers, which lives 30 s and is renewed every 15 s. Its value is a
// priority: 1 once the peer has stepped, 0 before, and nil when it retires.
//
// an upload's state  event                        action
// accepted           the request has ended        asks for the tensors' read lock; with 4 uploads running, it refuses
// waiting            the lock is granted          copies and encodes all tensors in one job
// copying            the job is done              unlocks, and sends the metadata and then the tensors in 1 MiB chunks
// sending            all chunks have been sent    finishes the stream
//
// An upload ends if nothing moves for silence_ns. An Apiary downloader gets a sign of life every silence_ns while the
// donor is in an all-reduce or is copying.
#pragma once

#include "net/averaging/matchmaking/key_manager.h"
#include "net/averaging/tensor_lock.h"

#define DONORS_KEY_NAME "all_averagers"

struct donor;

// The arguments must outlive the donor. `keys` has the round and the group bits, which are sent as metadata.
struct donor *donor_create(struct averaging_context *context, const struct key_manager *keys, struct tensor_lock *lock);
// Begins to serve downloads, if the options allow that and it has not begun yet.
void donor_start(struct donor *donor);
// Raises its priority, since its state is now the swarm's or is about to be. It also starts the donor.
void donor_note_step(struct donor *donor);
unsigned donor_upload_count(const struct donor *donor);
// Withdraws its record, and ends the uploads that wait for the lock.
void donor_retire(struct donor *donor);
// Call it after the peer has stopped.
void donor_free(struct donor *donor);
