// The UCX tensor transport, which uses RDMA where there is any, and otherwise shared memory or TCP. A tensor is one
// tagged message, so no peer ever names an address in another's memory. The library is loaded only at first use,
// because loading it hooks the allocator.
#include "net/real/transports/transports.h"

#if !__has_include(<ucp/api/ucp.h>)

struct tensor_transport *ucx_transport_open(bool on_one_machine, struct error *error)
{
    (void)on_one_machine;
    error_set(error, "this build has no UCX; install libucx-dev, and build in a new folder");
    return NULL;
}

#else

#include "base/machine.h"
#include "net/transfer/region.h"
#include "net/transfer/sessions.h"

#include <dlfcn.h>
#include <poll.h>
#include <pthread.h>
#include <stdlib.h>
#include <ucp/api/ucp.h>

// After this long without progress, a job sleeps until UCX has something to do.
#define SPIN_NS (200 * NS_PER_US)
#define SLEEP_MS 10
// The stream may report the end of a transfer before UCX does, so a job waits this much longer.
#define GRACE_NS (500 * NS_PER_MS)

// clang-format off
#define UCX_FUNCTIONS(X) \
    X(ucp_config_read) X(ucp_config_modify) X(ucp_config_release) X(ucp_init_version) X(ucp_cleanup) \
    X(ucp_context_query) X(ucp_worker_create) X(ucp_worker_destroy) X(ucp_worker_get_address) \
    X(ucp_worker_release_address) X(ucp_worker_get_efd) X(ucp_worker_arm) X(ucp_worker_progress) \
    X(ucp_worker_flush_nbx) X(ucp_ep_create) X(ucp_ep_close_nbx) X(ucp_tag_send_sync_nbx) X(ucp_tag_recv_nbx) \
    X(ucp_request_check_status) X(ucp_request_cancel) X(ucp_request_free) X(ucs_status_string)
// clang-format on

struct ucx {
    struct tensor_transport transport;
#define DECLARE(name) __typeof__(name) *name;
    UCX_FUNCTIONS(DECLARE)
    ucp_context_h context;
    struct sessions sessions;
    uint64_t last_tag;
};

// Each session has its own UCX worker, because destroying the worker is the only sure way to make UCX stop using a
// tensor's memory.
struct ucx_session {
    struct session common;
    struct ucx *ucx;
    struct buffer own_address, address;

    pthread_mutex_t lock; // a job holds it while it uses the fields below
    ucp_worker_h worker;
    int wake_descriptor;
    ucp_ep_h endpoint;
    ucs_status_t peer_status;
};

struct message {
    struct ucx_session *session;
    uint64_t tag;
};

static bool check(const struct ucx *ucx, ucs_status_t status, const char *action, struct error *error)
{
    return status == UCS_OK || FAIL(error, "UCX failed to %s: %s", action, ucx->ucs_status_string(status));
}

static void tear_down(struct ucx_session *session)
{
    struct ucx *ucx = session->ucx;
    atomic_store(&session->common.is_broken, true);
    if (session->endpoint) {
        ucp_request_param_t forced = {.op_attr_mask = UCP_OP_ATTR_FIELD_FLAGS, .flags = UCP_EP_CLOSE_FLAG_FORCE};
        void *request = ucx->ucp_ep_close_nbx(session->endpoint, &forced);
        int64_t deadline_ns = machine_monotonic_ns() + GRACE_NS;
        while ((ucx->ucp_worker_progress(session->worker) ||
                (UCS_PTR_IS_PTR(request) && ucx->ucp_request_check_status(request) == UCS_INPROGRESS)) &&
               machine_monotonic_ns() < deadline_ns)
            continue;
        if (UCS_PTR_IS_PTR(request))
            ucx->ucp_request_free(request);
    }
    if (session->worker)
        ucx->ucp_worker_destroy(session->worker);
    session->endpoint = NULL;
    session->worker = NULL;
}

static void destroy_session(struct session *common)
{
    struct ucx_session *session = CONTAINER_OF(common, struct ucx_session, common);
    tear_down(session);
    pthread_mutex_destroy(&session->lock);
    buffer_free(&session->own_address);
    buffer_free(&session->address);
    free(session);
}

static bool start_worker(struct ucx_session *session, struct error *error)
{
    struct ucx *ucx = session->ucx;
    ucp_worker_params_t params = {.field_mask = UCP_WORKER_PARAM_FIELD_THREAD_MODE,
                                  .thread_mode = UCS_THREAD_MODE_SERIALIZED};
    if (!check(ucx, ucx->ucp_worker_create(ucx->context, &params, &session->worker), "create a worker", error) ||
        !check(ucx, ucx->ucp_worker_get_efd(session->worker, &session->wake_descriptor), "make its events", error))
        return false;
    ucp_address_t *address;
    size_t size;
    if (!check(ucx, ucx->ucp_worker_get_address(session->worker, &address, &size), "give its address", error))
        return false;
    buffer_append(&session->own_address, span_of(address, size));
    ucx->ucp_worker_release_address(session->worker, address);
    return true;
}

// Finds or creates the session. A sender passes the receiver's UCX address, and a receiver passes NULL.
static struct ucx_session *session_with(struct ucx *ucx, const struct peer_id *remote, const struct span *address,
                                        struct error *error)
{
    struct session *known = sessions_find(&ucx->sessions, remote, address != NULL);
    struct ucx_session *session = known ? CONTAINER_OF(known, struct ucx_session, common) : NULL;
    if (session && (!address || span_equal(*address, buffer_span(&session->address))))
        return session;
    session = NEW(struct ucx_session);
    session->ucx = ucx;
    pthread_mutex_init(&session->lock, NULL);
    sessions_add(&ucx->sessions, &session->common, remote, address != NULL);
    if (address)
        buffer_append(&session->address, *address);
    if (start_worker(session, error))
        return session;
    session_forget(&session->common);
    return NULL;
}

static bool begin_message(struct transfer_side *transfer_side, const struct span *address, uint64_t tag,
                          struct error *error)
{
    struct ucx_session *session = session_with(CONTAINER_OF(transfer_side->transport, struct ucx, transport),
                                               &transfer_side->remote, address, error);
    if (!session)
        return false;
    session_retain(&session->common);
    transfer_side->state = duplicate(&(struct message){session, tag}, sizeof(struct message));
    return true;
}

// In both directions, a handshake is the tag followed by the writer's UCX address.
static bool write_handshake(const struct transfer_side *transfer_side, struct transport_handshake *handshake,
                            struct error *error)
{
    const struct message *message = transfer_side->state;
    const struct buffer *address = &message->session->own_address;
    return (transport_handshake_append(handshake, &message->tag, sizeof message->tag) &&
            transport_handshake_append(handshake, address->data, address->size)) ||
           FAIL(error, "UCX's address is too long; name fewer devices in UCX_NET_DEVICES");
}

static bool read_handshake(struct span handshake, uint64_t *tag, struct span *address, struct error *error)
{
    if (handshake.size <= sizeof *tag)
        return FAIL(error, "the other end has sent no UCX address");
    memcpy(tag, handshake.data, sizeof *tag);
    *address = span_from(handshake, sizeof *tag);
    return true;
}

static bool invite(struct transfer_side *transfer_side, struct transport_handshake *handshake, struct error *error)
{
    uint64_t tag = ++CONTAINER_OF(transfer_side->transport, struct ucx, transport)->last_tag;
    return begin_message(transfer_side, NULL, tag, error) && write_handshake(transfer_side, handshake, error);
}

static bool answer(struct transfer_side *transfer_side, struct span invitation, struct transport_handshake *handshake,
                   struct error *error)
{
    uint64_t tag;
    struct span address;
    return read_handshake(invitation, &tag, &address, error) && begin_message(transfer_side, &address, tag, error) &&
           write_handshake(transfer_side, handshake, error);
}

static bool attach(struct transfer_side *transfer_side, struct span answered, struct error *error)
{
    struct ucx_session *session = ((struct message *)transfer_side->state)->session;
    uint64_t tag;
    struct span address;
    if (!read_handshake(answered, &tag, &address, error))
        return false;
    if (session->address.size == 0)
        buffer_append(&session->address, address);
    if (span_equal(address, buffer_span(&session->address)))
        return true;
    atomic_store(&session->common.is_broken, true);
    return FAIL(error, "the sender has lost its UCX connection; the next fetch makes a new one");
}

static ucs_status_t await(struct transfer_side *transfer_side, struct ucx_session *session, void *request)
{
    struct ucx *ucx = session->ucx;
    if (!UCS_PTR_IS_PTR(request))
        return UCS_PTR_STATUS(request);
    ucs_status_t status;
    int64_t moved_ns = machine_monotonic_ns(), wanted_ns = moved_ns;
    while ((status = ucx->ucp_request_check_status(request)) == UCS_INPROGRESS) {
        int64_t now_ns = machine_monotonic_ns();
        if (!atomic_load(&transfer_side->has_ended))
            wanted_ns = now_ns;
        if (session->peer_status != UCS_OK || now_ns - wanted_ns > GRACE_NS) {
            status = session->peer_status != UCS_OK ? session->peer_status : UCS_ERR_CANCELED;
            ucx->ucp_request_cancel(session->worker, request);
            break;
        }
        if (ucx->ucp_worker_progress(session->worker))
            moved_ns = now_ns;
        else if (now_ns - moved_ns > SPIN_NS && ucx->ucp_worker_arm(session->worker) == UCS_OK)
            poll(&(struct pollfd){session->wake_descriptor, POLLIN}, 1, SLEEP_MS);
    }
    ucx->ucp_request_free(request);
    return status;
}

static void on_peer_failed(void *context, ucp_ep_h endpoint, ucs_status_t status)
{
    (void)endpoint;
    ((struct ucx_session *)context)->peer_status = status;
}

// The receiver creates an endpoint too, because only closing its own endpoint aborts a receive that has begun.
static ucs_status_t connect_ends(struct ucx_session *session)
{
    ucp_ep_params_t params = {.field_mask = UCP_EP_PARAM_FIELD_REMOTE_ADDRESS | UCP_EP_PARAM_FIELD_ERR_HANDLING_MODE |
                                            UCP_EP_PARAM_FIELD_ERR_HANDLER,
                              .address = (const ucp_address_t *)session->address.data,
                              .err_mode = UCP_ERR_HANDLING_MODE_PEER,
                              .err_handler = {on_peer_failed, session}};
    return session->endpoint ? UCS_OK : session->ucx->ucp_ep_create(session->worker, &params, &session->endpoint);
}

static ucs_status_t exchange(struct transfer_side *transfer_side, const struct message *message)
{
    struct ucx_session *session = message->session;
    struct ucx *ucx = session->ucx;
    const struct region *region = transfer_side->region;
    void *bytes = region->on_device ? region->device_memory : region->block->data;
    ucp_request_param_t params = {.op_attr_mask = UCP_OP_ATTR_FIELD_MEMORY_TYPE,
                                  .memory_type = region->on_device ? UCS_MEMORY_TYPE_CUDA : UCS_MEMORY_TYPE_HOST};
    if (!session->worker)
        return UCS_ERR_CONNECTION_RESET;
    ucs_status_t status = connect_ends(session);
    if (status != UCS_OK)
        return status;
    if (session->common.sends)
        return await(transfer_side, session,
                     ucx->ucp_tag_send_sync_nbx(session->endpoint, bytes, region->size, message->tag, &params));
    status = await(transfer_side, session,
                   ucx->ucp_tag_recv_nbx(session->worker, bytes, region->size, message->tag, UINT64_MAX, &params));
    // Flush the acknowledgement now, since nothing drives this worker between tensors.
    return status != UCS_OK
               ? status
               : await(transfer_side, session, ucx->ucp_worker_flush_nbx(session->worker, &(ucp_request_param_t){0}));
}

static bool move(struct transfer_side *transfer_side, struct device_queue *queue, struct error *error)
{
    const struct message *message = transfer_side->state;
    struct ucx_session *session = message->session;
    // Finishing makes the queue's GPU this thread's current one, which UCX relies on.
    if (queue && !queue->device->ops->finish(queue, error))
        return false;
    pthread_mutex_lock(&session->lock);
    ucs_status_t status = exchange(transfer_side, message);
    if (status != UCS_OK)
        tear_down(session);
    pthread_mutex_unlock(&session->lock);
    return check(session->ucx, status, session->common.sends ? "send" : "receive", error);
}

static bool receive(struct transfer_side *transfer_side, size_t offset, size_t size, struct device_queue *queue,
                    struct error *error)
{
    (void)offset;
    (void)size;
    return move(transfer_side, queue, error);
}

static void detach(struct transfer_side *transfer_side)
{
    session_release(&((struct message *)transfer_side->state)->session->common);
    free(transfer_side->state);
}

static void close_transport(struct tensor_transport *transport)
{
    struct ucx *ucx = CONTAINER_OF(transport, struct ucx, transport);
    sessions_clear(&ucx->sessions);
    if (ucx->context)
        ucx->ucp_cleanup(ucx->context);
    free(ucx);
}

// The library is never unloaded, since its hooks stay installed. The user's own environment variables override these.
static bool load(struct ucx *ucx, struct error *error)
{
    setenv("UCX_LOG_FILE", "stderr", false);
    setenv("UCX_DEBUG_SIGNO", "0", false);       // otherwise UCX takes over SIGHUP
    setenv("UCX_MM_ERROR_HANDLING", "y", false); // otherwise UCX skips shared memory, as unable to detect a dead peer
    setenv("UCX_WARN_UNUSED_ENV_VARS", "n", false);
    void *library = dlopen("libucp.so.0", RTLD_NOW | RTLD_LOCAL);
    bool loaded = library != NULL;
#define LOAD(name) loaded = loaded && (*(void **)&ucx->name = dlsym(library, #name));
    UCX_FUNCTIONS(LOAD)
    return loaded || FAIL(error, "UCX cannot be loaded: %s", dlerror());
}

static bool start_context(struct ucx *ucx, bool on_one_machine, struct error *error)
{
    ucp_config_t *config;
    if (!check(ucx, ucx->ucp_config_read(NULL, NULL, &config), "read its settings", error))
        return false;
    // UCX listens on every network device that it may use, so keep it to loopback when that is enough.
    if (on_one_machine && !getenv("UCX_NET_DEVICES"))
        ucx->ucp_config_modify(config, "NET_DEVICES", "lo");
    ucp_params_t params = {.field_mask = UCP_PARAM_FIELD_FEATURES | UCP_PARAM_FIELD_MT_WORKERS_SHARED,
                           .features = UCP_FEATURE_TAG | UCP_FEATURE_WAKEUP,
                           .mt_workers_shared = 1};
    ucs_status_t status = ucx->ucp_init_version(UCP_API_MAJOR, UCP_API_MINOR, &params, config, &ucx->context);
    ucx->ucp_config_release(config);
    ucp_context_attr_t attributes = {.field_mask = UCP_ATTR_FIELD_MEMORY_TYPES};
    if (!check(ucx, status, "start", error) ||
        !check(ucx, ucx->ucp_context_query(ucx->context, &attributes), "describe itself", error))
        return false;
    ucx->transport.takes_device = attributes.memory_types & UCS_BIT(UCS_MEMORY_TYPE_CUDA);
    return true;
}

struct tensor_transport *ucx_transport_open(bool on_one_machine, struct error *error)
{
    static const struct tensor_transport_ops OPS = {close_transport,  .invite = invite, .answer = answer,
                                                    .attach = attach, .send = move,     .receive = receive,
                                                    .detach = detach};
    struct ucx *ucx = NEW(struct ucx);
    ucx->transport = (struct tensor_transport){&OPS, "ucx", .takes_host = true, .is_serial = true};
    sessions_init(&ucx->sessions, destroy_session);
    if (load(ucx, error) && start_context(ucx, on_one_machine, error))
        return &ucx->transport;
    close_transport(&ucx->transport);
    return NULL;
}

#endif
