// nccl: one NCCL communicator of two ranks for each peer and direction, on which a tensor is one send and one receive.
// Communicators are non-blocking, so that a job can give up on a dead peer.
#include "compute/cuda/queue.h"
#include "net/real/transports/cuda/module.h"

#if !__has_include(<nccl.h>)

struct tensor_transport *cuda_nccl_open(struct cuda_device *gpu, struct error *error)
{
    (void)gpu;
    error_set(error, "this build has no NCCL, since nccl.h was not found when it was made");
    return NULL;
}

#else

#include "net/real/transports/cuda/nccl_library.h"
#include "net/transfer/region.h"
#include "net/transfer/sessions.h"

#include <stdlib.h>
#include <time.h>

// A wait polls this many times without a pause, and then sleeps between polls.
#define BUSY_POLLS 200
#define SLEEP_NS 50000
// A sender's stream may end before its own GPU is done, so it polls this many more times: about half a second.
#define GRACE_POLLS 5000

enum {
    RECEIVER_RANK,
    SENDER_RANK,
    RANK_COUNT
};

struct nccl {
    struct tensor_transport transport;
    struct cuda_device *gpu;
    struct sessions sessions;
    const struct nccl_library *library;
};

struct nccl_session {
    struct session common;
    struct cuda_device *gpu;
    const struct nccl_library *library;
    struct cleanup_task destruction; // may run after the transport has closed
    ncclUniqueId id;                 // the receiver makes it
    pthread_mutex_t lock;            // held by the job that uses the communicator
    ncclComm_t communicator;
};

struct message {
    struct nccl_session *session;
    bool succeeded;
};

static struct nccl *nccl_of(struct tensor_transport *transport)
{
    return CONTAINER_OF(transport, struct nccl, transport);
}

// Aborting also ends the kernels that wait for the other side.
static void abort_communicator(struct nccl_session *session)
{
    atomic_store(&session->common.is_broken, true);
    if (session->communicator && cudaSetDevice(session->gpu->index) == cudaSuccess)
        session->library->ncclCommAbort(session->communicator);
    session->communicator = NULL;
}

static void destroy_session(struct cleanup_task *task)
{
    struct nccl_session *session = CONTAINER_OF(task, struct nccl_session, destruction);
    abort_communicator(session);
    pthread_mutex_destroy(&session->lock);
    free(session);
}

// Aborting frees NCCL's buffers on the GPU, which the peer's thread must not wait for.
static void destroy_session_later(struct session *common)
{
    struct nccl_session *session = CONTAINER_OF(common, struct nccl_session, common);
    session->destruction = (struct cleanup_task){destroy_session, .frees_memory = true};
    cleanup_submit(session->gpu->cleanup, &session->destruction);
}

static struct nccl_session *find_session(const struct transfer_side *transfer_side, bool sends)
{
    struct session *common = sessions_find(&nccl_of(transfer_side->transport)->sessions, &transfer_side->remote, sends);
    return common ? CONTAINER_OF(common, struct nccl_session, common) : NULL;
}

static struct nccl_session *add_session(const struct transfer_side *transfer_side, bool sends, const void *id)
{
    struct nccl *nccl = nccl_of(transfer_side->transport);
    struct nccl_session *session = NEW(struct nccl_session);
    session->gpu = nccl->gpu;
    session->library = nccl->library;
    memcpy(&session->id, id, sizeof session->id);
    pthread_mutex_init(&session->lock, NULL);
    sessions_add(&nccl->sessions, &session->common, &transfer_side->remote, sends);
    return session;
}

// The invitation and the answer both consist of the communicator's id.
static bool begin_message(struct transfer_side *transfer_side, struct nccl_session *session,
                          struct transport_handshake *handshake)
{
    session_retain(&session->common);
    transfer_side->state = duplicate(&(struct message){session}, sizeof(struct message));
    return transport_handshake_append(handshake, &session->id, sizeof session->id);
}

static bool invite(struct transfer_side *transfer_side, struct transport_handshake *handshake, struct error *error)
{
    const struct nccl_library *nccl = nccl_of(transfer_side->transport)->library;
    struct nccl_session *session = find_session(transfer_side, false);
    ncclUniqueId id;
    ncclResult_t result = session ? ncclSuccess : nccl->ncclGetUniqueId(&id);
    if (result != ncclSuccess)
        return FAIL(error, "NCCL failed to start: %s", nccl->ncclGetErrorString(result));
    return begin_message(transfer_side, session ? session : add_session(transfer_side, false, &id), handshake);
}

static bool is_id_of(const struct nccl_session *session, struct span handshake)
{
    return session && span_equal(handshake, span_of(&session->id, sizeof session->id));
}

static bool answer(struct transfer_side *transfer_side, struct span invitation, struct transport_handshake *handshake,
                   struct error *error)
{
    if (invitation.size != sizeof(ncclUniqueId))
        return FAIL(error, "the invitation has no NCCL id");
    struct nccl_session *session = find_session(transfer_side, true);
    return begin_message(transfer_side,
                         is_id_of(session, invitation) ? session : add_session(transfer_side, true, invitation.data),
                         handshake);
}

static bool attach(struct transfer_side *transfer_side, struct span answered, struct error *error)
{
    return is_id_of(((struct message *)transfer_side->state)->session, answered) ||
           FAIL(error, "the sender's answer is malformed");
}

// Waits until NCCL has finished the call that returned `result`, and the queue's stream is empty. A failure is recorded
// in the queue.
static bool await(struct transfer_side *transfer_side, struct cuda_queue *queue, ncclResult_t result,
                  const char *action)
{
    struct nccl_session *session = ((struct message *)transfer_side->state)->session;
    const struct nccl_library *nccl = session->library;
    for (size_t polls = 0, polls_after_end = 0; result == ncclSuccess || result == ncclInProgress; polls++) {
        ncclResult_t asked = nccl->ncclCommGetAsyncError(session->communicator, &result);
        result = asked == ncclSuccess ? result : asked;
        cudaError_t status = result == ncclSuccess ? cudaStreamQuery(queue->stream) : cudaErrorNotReady;
        if (status != cudaErrorNotReady)
            return cuda_check(queue, status, action);
        cudaGetLastError(); // clears the error, which cuBLAS would otherwise report as its own
        if (atomic_load(&transfer_side->has_ended) && ++polls_after_end > GRACE_POLLS)
            return cuda_require(queue, false, action, "the other peer has gone");
        if (polls >= BUSY_POLLS)
            nanosleep(&(struct timespec){.tv_nsec = SLEEP_NS}, NULL);
    }
    return cuda_require(queue, false, action, nccl->ncclGetErrorString(result));
}

static bool connect_ends(struct transfer_side *transfer_side, struct nccl_session *session, struct cuda_queue *queue)
{
    if (session->communicator)
        return true;
    if (atomic_load(&session->common.is_broken))
        return cuda_require(queue, false, "connect through NCCL", "an earlier transfer broke the connection");
    ncclConfig_t config = NCCL_CONFIG_INITIALIZER;
    config.blocking = 0;
    int rank = session->common.sends ? SENDER_RANK : RECEIVER_RANK;
    return await(
        transfer_side, queue,
        session->library->ncclCommInitRankConfig(&session->communicator, RANK_COUNT, session->id, rank, &config),
        "connect through NCCL");
}

static bool exchange(struct transfer_side *transfer_side, struct nccl_session *session, struct cuda_queue *queue)
{
    const struct nccl_library *nccl = session->library;
    void *bytes = transfer_side->region->device_memory;
    size_t size = transfer_side->region->size;
    if (session->common.sends)
        return await(transfer_side, queue,
                     nccl->ncclSend(bytes, size, ncclInt8, RECEIVER_RANK, session->communicator, queue->stream),
                     "send through NCCL");
    return await(transfer_side, queue,
                 nccl->ncclRecv(bytes, size, ncclInt8, SENDER_RANK, session->communicator, queue->stream),
                 "receive through NCCL");
}

static bool move(struct transfer_side *transfer_side, struct device_queue *common, struct error *error)
{
    struct message *message = transfer_side->state;
    struct nccl_session *session = message->session;
    struct cuda_queue *queue = cuda_queue_of(common);
    pthread_mutex_lock(&session->lock);
    if (!cuda_queue_ready(queue) || !connect_ends(transfer_side, session, queue) ||
        !exchange(transfer_side, session, queue))
        abort_communicator(session);
    pthread_mutex_unlock(&session->lock);
    return message->succeeded = cuda_finish(common, error);
}

static bool receive(struct transfer_side *transfer_side, size_t offset, size_t size, struct device_queue *queue,
                    struct error *error)
{
    (void)offset;
    (void)size;
    return move(transfer_side, queue, error);
}

// Sends and receives match by their order, so after one that was left out the communicator is of no use.
static void detach(struct transfer_side *transfer_side)
{
    struct message *message = transfer_side->state;
    if (!message->succeeded)
        atomic_store(&message->session->common.is_broken, true);
    session_release(&message->session->common);
    free(message);
}

static void close_transport(struct tensor_transport *transport)
{
    sessions_clear(&nccl_of(transport)->sessions);
    free(nccl_of(transport));
}

struct tensor_transport *cuda_nccl_open(struct cuda_device *gpu, struct error *error)
{
    static const struct tensor_transport_ops OPS = {close_transport,  .invite = invite, .answer = answer,
                                                    .attach = attach, .send = move,     .receive = receive,
                                                    .detach = detach};
    const struct nccl_library *library = nccl_load(error);
    if (!library)
        return NULL;
    struct nccl *nccl = NEW(struct nccl);
    nccl->transport = (struct tensor_transport){&OPS, "nccl", .takes_device = true, .is_serial = true};
    nccl->gpu = gpu;
    nccl->library = library;
    sessions_init(&nccl->sessions, destroy_session_later);
    return &nccl->transport;
}

#endif
