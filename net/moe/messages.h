// Encodes and decodes the messages of the expert protocol, hivemind's ConnectionHandler.
#pragma once

#include "base/buffer.h"
#include "net/moe/hosted.h"
#include "net/wire/tensors.h"
#include "net/world.h"

#define MOE_INFO "ConnectionHandler.rpc_info"
#define MOE_FORWARD "ConnectionHandler.rpc_forward"
#define MOE_BACKWARD "ConnectionHandler.rpc_backward"
#define MOE_BACKWARD_STREAM "ConnectionHandler.rpc_backward_stream"
#define MOE_FORWARD_STREAM "ConnectionHandler.rpc_forward_stream"

// Stock clients stream anything larger, and so do ours.
#define MOE_UNARY_MAX_BYTES (2 * MIB)
#define MOE_CHUNK_BYTES (4 * MIB)
#define EXPERT_UID_MAX_BYTES 256

// Writes an ExpertRequest, or an ExpertResponse if `uid` is NULL.
struct payload *moe_write(const char *uid, const struct tensor_list *tensors);
// Adds the message's tensors to the reader. Unless `uid` is NULL, it receives the message's uid, or "" if there is
// none.
bool moe_read(const struct payload *message, char uid[EXPERT_UID_MAX_BYTES], struct tensor_reader *reader,
              struct error *error);
// Writes the ExpertInfo from which a stock client learns an expert's inputs and outputs.
struct payload *moe_write_info(const struct expert_spec *spec);
struct payload *moe_write_hosted_info(const struct expert_signature *signature);

// Sends tensors in chunks whenever a stream has room. Set the first two fields and zero the rest. The uid and the
// tensors must outlive the sender.
struct moe_sender {
    const char *uid;
    const struct tensor_list *tensors;
    size_t next_tensor, next_offset;
};

// Call it once to start, and again after each `writable`. It finishes the stream after the last chunk.
void moe_sender_pump(struct moe_sender *sender, struct world *world, handle stream);
