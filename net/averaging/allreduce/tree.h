// The all-reduce along a plan's trees (planning/step_plan.h). It is private to this folder, and always atomic.
//
// Each piece has its tree. A member waits for the piece from its children there, and sends the weighted mean of theirs
// and its own to its parent, with the sum of the weights. The root answers as a reducer of the flat scheme does. An
// answer that is the mean is passed down as it is. One that is a difference is added to the mean that was sent, and
// each child gets its own difference to that, so that every rounding residue stays where it arose.
//
// The streams and messages are those of rpc_aggregate_part, with the child as the caller. Pieces and answers carry
// their index, and may come in any order: in one order, a piece of a deep tree would hold up those of a shallow one.
// The plan's window bounds what is under way. The streams stay open until the verdict ends the all-reduce.
#pragma once

#include "net/averaging/allreduce/internal.h"

struct tree_stream;

// tree.c, which has the pieces.
struct tree_reducer *tree_start(struct allreduce *allreduce);
// Makes it let go of the all-reduce, in a callback of its own.
void tree_cancel(struct tree_reducer *reducer);
void tree_free(struct tree_reducer *reducer);
// Whether that member still owes this peer a piece or an answer.
bool tree_awaits(const struct tree_reducer *reducer, size_t member);
// Take over the tensor's data if they return NULL. Otherwise they return what is wrong with the message.
const char *tree_take_piece(struct tree_reducer *reducer, struct tree_stream *stream, size_t member,
                            const Pb__AveragingData *fields, struct tensor tensor);
const char *tree_take_answer(struct tree_reducer *reducer, size_t member, const Pb__AveragingData *fields,
                             struct tensor tensor);
// Starts on further pieces, as far as the window and the streams allow.
void tree_release_pieces(struct tree_reducer *reducer);

// tree_streams.c, which has the streams.
struct tree_streams *tree_streams_create(struct allreduce *allreduce);
void tree_streams_open(struct tree_streams *streams, size_t parent, unsigned count);
// Takes over a stream that a child has opened, whose events go to TREE_STREAM_EVENTS. NULL if that has too many.
struct tree_stream *tree_streams_adopt(struct tree_streams *streams, size_t child, handle stream);
extern const struct stream_events TREE_STREAM_EVENTS;
// Sends a piece of that size on the parent's emptiest stream, and returns that.
struct tree_stream *tree_streams_send_piece(struct tree_streams *streams, size_t parent, struct payload *message,
                                            size_t piece_bytes);
void tree_stream_note_answer(struct tree_stream *stream, size_t piece_bytes);
// A message that finds no room waits for it.
void tree_stream_send(struct tree_stream *stream, struct payload *message);
// The bytes of the pieces that wait so.
size_t tree_streams_waiting_bytes(const struct tree_streams *streams);
bool tree_streams_are_open(const struct tree_streams *streams, size_t member);
void tree_streams_send_keepalives(struct tree_streams *streams);
void tree_streams_cancel(struct tree_streams *streams);
// All of them must have closed.
void tree_streams_free(struct tree_streams *streams);
