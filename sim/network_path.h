// Carries a frame from one host to another, with queueing delay, propagation delay, jitter, packet loss and partitions.
#pragma once

#include "sim/rpc.h"

// A bulk frame gets here after its TCP flow has sent it, so it pays only the propagation delay and the cost of one
// message.
void network_path_send(struct frame *frame);
// How long a small message that leaves now would take one way, in the queues of the links and on the path.
int64_t network_path_delay_ns(const struct host *from, const struct host *to);
// The same there and back, through a relay.
int64_t network_path_round_trip_ns(const struct host *from, const struct host *relay, const struct host *to);
// If the task is a frame's arrival or delivery, prefetches what that will touch.
void network_path_prefetch(struct task *task);
// Resumes the frames that no partition or frozen relay blocks any more.
void network_path_release_held(struct simulation *simulation);
// Frees all frames in flight.
void network_path_drop_all(struct simulation *simulation);
