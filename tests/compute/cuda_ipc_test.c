// Who may free memory that is shared through CUDA IPC, and when. This process exports a tensor, and a child imports it.
// The emulation aborts a process that frees memory which another has open.
#include "compute/cpu/device_open.h"
#include "compute/cuda/module.h"
#include "net/real/transports/transports.h"
#include "net/transfer/region.h"
#include "tests/support/emulated_gpu.h"
#include "tests/support/shell.h"

#include <signal.h>
#include <sys/prctl.h>
#include <sys/socket.h>
#include <sys/wait.h>
#include <unistd.h>

#define TENSOR_BYTES (4 * MIB)
#define UNLEASED_ANSWER_BYTES 72

static struct emulation *emulation;
static struct device *gpu;
static struct region region;
static struct transfer_side transfer_side;
static struct transport_handshake invitation, answer;
static struct error error;
static pid_t importer;
static int importer_socket;
static int64_t objects_before;

static void open_end(void)
{
    gpu = device_open((struct device_choice){CHOOSE_CUDA}, &error);
    cr_assert(gpu, "%s", error.message);
    objects_before = emulation->live_objects;
    region =
        (struct region){TENSOR_BYTES, .on_device = true, .device_memory = device_allocate(gpu, TENSOR_BYTES, &error)};
    struct transport_site site = {gpu, .on_one_machine = true};
    transfer_side = (struct transfer_side){tensor_transport_open(TRANSPORT_CUDA_IPC, &site, &error), &region};
    cr_assert(transfer_side.transport->ops->invite(&transfer_side, &invitation, &error));
}

// The importer copies the tensor for each answer that it is sent, and replies with the error, which is empty after a
// success.
_Noreturn static void be_importer(int socket)
{
    prctl(PR_SET_PDEATHSIG, SIGKILL);
    open_end();
    prctl(PR_SET_NAME, "apiary-device");
    const struct tensor_transport_ops *ops = transfer_side.transport->ops;
    struct device_queue *queue = device_queue_open(gpu);
    for (ssize_t size; (size = read(socket, answer.bytes, sizeof answer.bytes)) > 0;) {
        if (ops->attach(&transfer_side, span_of(answer.bytes, (size_t)size), &error) &&
            ops->receive(&transfer_side, 0, TENSOR_BYTES, queue, &error))
            error.message[0] = '\0';
        if (write(socket, &error, sizeof error) < 0)
            break;
    }
    _exit(0);
}

static void begin_with(const char *module)
{
    int sockets[2];
    emulation = emulated_gpu_install();
    if (module)
        setenv(CUDA_MODULE_VARIABLE, module, 1);
    cr_assert_eq(socketpair(AF_UNIX, SOCK_SEQPACKET, 0, sockets), 0);
    if ((importer = fork()) == 0)
        be_importer(sockets[1]);
    close(sockets[1]);
    importer_socket = sockets[0];
    open_end();
    cr_assert(transfer_side.transport->ops->provide(transfer_side.transport, &region, &error), "%s", error.message);
    cr_assert(transfer_side.transport->ops->answer(&transfer_side, span_of(invitation.bytes, invitation.size), &answer,
                                                   &error));
}

static void begin(void)
{
    begin_with(NULL);
}

static void end(void)
{
    transfer_side.transport->ops->detach(&transfer_side);
    transfer_side.transport->ops->close(transfer_side.transport);
    device_close(gpu);
    kill(importer, SIGKILL);
    waitpid(importer, NULL, 0);
}

static bool import(void)
{
    cr_assert_gt(write(importer_socket, answer.bytes, answer.size), 0);
    cr_assert_eq(read(importer_socket, &error, sizeof error), sizeof error, "the importer has died");
    return !error.message[0];
}

static void release(void)
{
    device_release(gpu, region.device_memory, TENSOR_BYTES);
}

static void import_freeze_and_release(void)
{
    cr_assert(import(), "%s", error.message);
    kill(importer, SIGSTOP);
    waitpid(importer, NULL, WUNTRACED);
    release();
}

static bool is_freed_within(int milliseconds)
{
    for (; milliseconds > 0 && __atomic_load_n(&emulation->live_objects, __ATOMIC_RELAXED) > objects_before;
         milliseconds--)
        usleep(1000);
    return milliseconds > 0;
}

TestSuite(cuda_ipc, .init = begin, .fini = end);

// PyTorch's DataLoader forks its workers in this way.
Test(cuda_ipc, a_child_that_was_forked_meanwhile_holds_nothing)
{
    cr_assert(import(), "%s", error.message);
    pid_t child = fork();
    if (child == 0) {
        prctl(PR_SET_PDEATHSIG, SIGKILL);
        pause();
        _exit(0);
    }
    release();
    cr_expect(is_freed_within(20000));
    kill(child, SIGKILL);
    waitpid(child, NULL, 0);
}

Test(cuda_ipc, an_idle_importer_closes_what_has_been_released_and_cannot_open_it_again)
{
    cr_assert(import() && import(), "%s", error.message);
    release();
    cr_assert(is_freed_within(20000));
    cr_assert_not(import());
    expect_contains(error.message, "it has been released");
}

Test(cuda_ipc, a_frozen_importer_keeps_only_its_tensor_allocated_and_only_until_it_goes_on)
{
    import_freeze_and_release();
    cr_assert_null(device_allocate(gpu, emulation->memory_bytes, &error));
    expect_contains(error.message, "another process still has 1 released tensor open");
    objects_before++;
    device_release(gpu, device_allocate(gpu, MIB, &error), MIB);
    cr_assert(is_freed_within(20000), "a later free had to wait");
    objects_before--;
    cr_assert_not(is_freed_within(100));
    kill(importer, SIGCONT);
    cr_assert(is_freed_within(20000));
}

Test(cuda_ipc, the_death_of_an_importer_frees_the_tensor)
{
    import_freeze_and_release();
    cr_assert_not(is_freed_within(100));
    kill(importer, SIGKILL);
    cr_assert(is_freed_within(20000));
}

Test(cuda_ipc, the_gpu_closes_although_an_importer_never_answers, .timeout = 60)
{
    import_freeze_and_release();
    transfer_side.transport->ops->detach(&transfer_side);
    transfer_side.transport->ops->close(transfer_side.transport);
    device_close(gpu);
    cr_assert_eq(emulation->live_objects, 1);
    open_end();
}

Test(cuda_ipc, an_answer_that_names_no_lease_opens_nothing)
{
    answer.bytes[64] ^= 1; // the pipe's inode
    cr_assert_not(import());
    expect_contains(error.message, "failed to open the sender's memory");
    answer.size--;
    cr_assert_not(import());
    expect_contains(error.message, "malformed");
    release();
}

Test(cuda_ipc, what_a_sender_without_leases_offers_is_closed_after_each_copy)
{
    answer.size = UNLEASED_ANSWER_BYTES;
    import_freeze_and_release();
    cr_assert(is_freed_within(20000));
}

Test(cuda_ipc, what_a_receiver_without_leases_has_seen_is_never_freed)
{
    answer.size = 0;
    cr_assert(transfer_side.transport->ops->answer(&transfer_side, (struct span){0}, &answer, &error));
    cr_assert(answer.size == UNLEASED_ANSWER_BYTES && import(), "%s", error.message);
    release();
    cr_assert_not(is_freed_within(200));
}

Test(cuda_ipc_planted, the_emulation_catches_a_free_of_memory_that_is_open, .signal = SIGABRT)
{
    begin_with(BINARY_DIR "/emulated/free_while_open.so");
    close(STDERR_FILENO);
    import_freeze_and_release();
    end();
}
