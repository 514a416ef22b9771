// The CUDA back end on the emulated GPU. None of this says that it has run on hardware, or how fast.
#include "compute/cpu/device_open.h"
#include "compute/expert_state.h"
#include "tests/devices/suite.h"
#include "tests/support/emulated_gpu.h"
#include "tests/support/shell.h"

#define SMALL_RUN "real --preset ffn_forward --hid_dim 32 --batch_size 8 --num_clients 4 --num_batches_per_client 3"

static struct error error;

TestSuite(emulated_gpu, .init = shell_enter, .fini = shell_leave);

// Runs the device suite under AddressSanitizer, with a module of build/emulated.
static struct shell_result run_suite(const char *module, const char *settings, const char *flags)
{
    return shell("APIARY_CUDA_MODULE=" BINARY_DIR "/emulated/%s.so APIARY_EMULATION='%s' " BINARY_DIR
                 "/emulated/device-check-sanitized --quick %s 2>&1",
                 module, settings, flags);
}

static void expect_suite_to_pass(const char *settings, const char *flags)
{
    struct shell_result result = run_suite("sanitized", settings, flags);
    cr_expect(result.status == 0 && strstr(result.output, "(emulated)"), "%s", result.output);
}

Test(emulated_gpu, passes_the_suite_with_threads_in_order_and_late_streams)
{
    expect_suite_to_pass("order=forward streams=late", "");
}

Test(emulated_gpu, passes_the_suite_with_threads_reversed_on_a_second_gpu)
{
    expect_suite_to_pass("order=reversed streams=late gpus=2", "--device cuda:1");
}

Test(emulated_gpu, passes_the_suite_with_threads_shuffled_and_eager_streams)
{
    expect_suite_to_pass("order=shuffled streams=eager", "");
}

Test(emulated_gpu, passes_the_suite_at_the_lower_precisions)
{
    expect_suite_to_pass("", "--precision tf32");
    expect_suite_to_pass("", "--precision bf16");
}

static void expect_caught(const char *fault, const char *settings, const char *only, const char *words)
{
    struct shell_result result = run_suite(fault, settings, arena_print(&test_arena, "--only %s", only));
    cr_expect_neq(result.status, 0, "%s went unnoticed", fault);
    expect_contains(result.output, words);
}

// tests/emulation/CMakeLists.txt plants these faults.
Test(emulated_gpu, the_suite_catches_each_planted_fault)
{
    expect_caught("no_barrier", "order=forward", "column_sums", "FAILED  column_sums");
    expect_caught("no_second_barrier", "order=reversed", "layer_norm_backward", "FAILED  layer_norm_backward");
    expect_caught("overrun", "", "accumulate", "ERROR: AddressSanitizer");
    expect_caught("misaligned", "", "accumulate", "misaligned address");
    expect_caught("early_reuse", "streams=late", "copies", "FAILED  copies");
    expect_caught("early_release", "streams=late", "pinned_copies", "FAILED  pinned_copies");
    expect_caught("free_on_caller", "", "accumulate", "cudaFree may wait for the whole GPU");
}

static const struct expert_spec SPEC = {EXPERT_FFN, 4, .optimizer.kind = OPTIMIZER_ADAM};

// Returns a digest of the answers, or 0 after a failure, which `error` then explains.
static uint64_t run_requests(struct expert *expert, struct device_queue *queue, enum direction direction, size_t count,
                             size_t samples)
{
    struct expert_task *tasks = ARENA_ARRAY(&test_arena, struct expert_task, count);
    struct expert_task **pointers = ARENA_ARRAY(&test_arena, struct expert_task *, count);
    for (size_t i = 0; i < count; i++) {
        *(pointers[i] = &tasks[i]) = (struct expert_task){random_expert_inputs(&expert->spec, samples, 1, i)};
        if (direction == FORWARD)
            payload_release(tasks[i].inputs.items[--tasks[i].inputs.count].data);
    }
    error.message[0] = '\0';
    uint64_t digest = expert_run(expert, queue, direction, pointers, count, 0, &error);
    for (size_t i = 0; i < count; i++) {
        cr_assert_eq(tasks[i].outputs.count, digest != 0);
        digest = digest ? payload_hash(digest, tasks[i].outputs.items[0].data) : 0;
        tensor_list_clear(&tasks[i].inputs);
        tensor_list_clear(&tasks[i].outputs);
    }
    return digest;
}

enum {
    BEFORE,
    STEP,
    AFTER,
    PASSES
};

static void expect_clear_cause(void)
{
    cr_assert(strstr(error.message, "cuda:0"), "%s", error.message);
}

static void run_expert_lifecycle(uint64_t digests[PASSES])
{
    struct device *device = device_open((struct device_choice){CHOOSE_CUDA}, &error);
    struct device_queue *queue = device ? device_queue_open(device) : NULL;
    struct expert *expert = queue ? expert_create(queue, &SPEC, &error) : NULL;
    for (int pass = BEFORE; pass < PASSES; pass++)
        if (!(digests[pass] = expert ? run_requests(expert, queue, pass == STEP ? BACKWARD : FORWARD, 1, 1) : 0))
            expect_clear_cause();
    expert_destroy(expert);
    if (queue)
        device_queue_close(queue);
    device_close(device);
}

// A step that failed has either changed nothing, or has put the expert out of service.
Test(emulated_gpu, whichever_call_fails_there_is_an_error_or_the_right_answer_and_no_leak)
{
    struct emulation *emulation = emulated_gpu_install();
    uint64_t right[PASSES], got[PASSES], failures = 0, recoveries = 0;
    run_expert_lifecycle(right);
    cr_assert(right[BEFORE] && right[STEP] && right[AFTER] && right[AFTER] != right[BEFORE]);
    for (uint64_t call = 1, calls = emulation->calls; call <= calls; call++) {
        // The queues are set up alike, so most of those calls are left out.
        for (int is_lost = 0; is_lost <= (call % 7 == 0) && (call < 40 || call > calls / 3); is_lost++) {
            emulation->fail_at = emulation->calls + call;
            emulation->lose_at = is_lost ? emulation->fail_at : 0;
            run_expert_lifecycle(got);
            cr_assert(!got[BEFORE] || got[BEFORE] == right[BEFORE], "call %lu", call);
            cr_assert(!got[STEP] || got[STEP] == right[STEP], "call %lu", call);
            cr_assert(!got[AFTER] || got[AFTER] == right[got[STEP] ? AFTER : BEFORE], "call %lu", call);
            cr_assert_eq(emulation->live_objects, 0, "call %lu", call);
            failures += !got[BEFORE] || !got[STEP] || !got[AFTER];
            recoveries += !got[STEP] && got[AFTER];
        }
    }
    cr_expect(failures > 100 && recoveries > 10, "%lu failures, %lu recoveries", failures, recoveries);
}

Test(emulated_gpu, a_batch_that_does_not_fit_fails_alone)
{
    struct emulation *emulation = emulated_gpu_install();
    struct device *device = emulated_gpu_open();
    struct device_queue *queue = device_queue_open(device);
    struct expert *expert = expert_create(queue, &SPEC, &error);
    uint64_t right = run_requests(expert, queue, FORWARD, 1, 3);
    size_t memory_bytes = emulation->memory_bytes;
    emulation->memory_bytes = 0;
    cr_expect_eq(run_requests(expert, queue, BACKWARD, 1, 100), 0);
    expect_contains(error.message, "cuda:0 (emulated) has no room for another");
    emulation->memory_bytes = memory_bytes;
    cr_expect(right && run_requests(expert, queue, FORWARD, 1, 3) == right);
    expert_destroy(expert);
    device_queue_close(queue);
    device_close(device);
}

Test(emulated_gpu, requests_cause_no_allocation_and_no_wait_for_the_whole_device)
{
    struct emulation *emulation = emulated_gpu_install();
    struct device *device = emulated_gpu_open();
    struct device_queue *queue = device_queue_open(device);
    struct expert *expert = expert_create(queue, &SPEC, &error);
    cr_assert(run_requests(expert, queue, BACKWARD, 64, 1));
    struct emulation before = *emulation;
    cr_assert(run_requests(expert, queue, FORWARD, 64, 1));
    cr_expect_eq(emulation->transfers - before.transfers, 2, "64 requests are one upload and one download");
    for (size_t count = 1; count <= 64; count += 21)
        cr_assert(run_requests(expert, queue, FORWARD, count, 1) && run_requests(expert, queue, BACKWARD, count, 1));
    cr_expect_eq(emulation->allocations, before.allocations);
    cr_expect_eq(emulation->device_waits, before.device_waits);
    cr_expect_eq(emulation->pageable_copies, 0);
    expert_destroy(expert);
    device_queue_close(queue);
    device_close(device);
}

Test(emulated_gpu, an_allocation_without_room_waits_for_the_frees_before_it)
{
    struct emulation *emulation = emulated_gpu_install();
    struct device *device = emulated_gpu_open();
    for (int i = 0; i < 200; i++) {
        void *most = device_allocate(device, emulation->memory_bytes / 4 * 3, &error);
        cr_assert(most, "%s", error.message);
        device_release(device, most, emulation->memory_bytes / 4 * 3);
    }
    device_close(device);
    cr_expect_eq(emulation->live_objects, 0);
}

Test(emulated_gpu, short_slices_between_long_ones_cause_no_wait_and_alone_are_staged)
{
    struct emulation *emulation = emulated_gpu_install();
    emulation->gpus = 2;
    struct device *first = device_open((struct device_choice){CHOOSE_CUDA, {0, 1}, 2}, &error), *device = first->next;
    struct device_queue *queue = device_queue_open(device);
    struct block *block = block_allocate_in(first->host_pool, MIB);
    struct payload *payload = payload_with_slices(40, 20 * (50000 + 12));
    for (size_t i = 0; i < payload->slice_count; i++)
        payload->slices[i] = (struct slice){block_retain(block), i, i % 2 ? 12 : 50000};
    void *memory = device_queue_workspace(queue, payload->size, &error);
    struct emulation before = *emulation;
    device_queue_upload_payload(queue, memory, payload);
    cr_expect_eq(emulation->waits, before.waits);
    payload_release(payload);
    cr_assert(!block_is_exclusive(block) && device->ops->finish(queue, &error) && block_is_exclusive(block));
    cr_expect_eq(emulation->staged_bytes - before.staged_bytes, 20 * 12);
    cr_expect_eq(emulation->direct_bytes, 20 * 50000);
    device_queue_close(queue);
    device_close(first);
    cr_expect_eq(emulation->live_objects, 0);
    block->data[0] = 1; // it has outlived the GPU
    block_release(block);
}

// Returns the share of a run's bytes between host and GPU that went through staging buffers.
static double staged_share(const char *settings, const char *run)
{
    char *rest;
    double staged = strtod(shell_output("APIARY_EMULATION=prints_bytes=1 %s %s >/dev/null 2>log && "
                                        "grep 'direct bytes:' log | tail -n 1 | cut -d : -f 2",
                                        settings, run),
                           &rest);
    return staged / (staged + strtod(rest, NULL));
}

#define LARGE_REQUESTS                                                                                                 \
    "real --preset ffn_forward --device cuda --hid_dim 32 --batch_size 4096 --num_clients 1 --num_experts 1 "          \
    "--num_batches_per_client 3 "

// What stays staged is the weights, and the ends of reads that were short.
Test(emulated_gpu, large_requests_go_from_the_socket_to_the_gpu_and_back_without_staging)
{
    emulated_gpu_install();
    cr_expect_lt(staged_share("", LARGE_REQUESTS "--security none"), 0.1);
    cr_expect_lt(staged_share("", LARGE_REQUESTS), 0.1);
    cr_expect_eq(staged_share("APIARY_PINNED_MIB=0", LARGE_REQUESTS), 1);
    expect_refusal(2, "APIARY_PINNED_MIB=1GB " LARGE_REQUESTS, "APIARY_PINNED_MIB must be a whole number of MiB");
}

// The workloads fill and check their tensors through ordinary memory, which is the share that stays staged.
Test(emulated_gpu, transfers_over_tcp_and_the_parts_of_averaging_are_not_staged)
{
    emulated_gpu_install();
    // Two of the tensor's 13 copies are staged.
    cr_expect_lt(staged_share("",
                              "real --preset transfer --sizes 9MiB --num_transfers 8 --transports tcp --memory device "
                              "--tests throughput_same_send_per_recv --security none --device cuda"),
                 0.2);
    // 12 MB are staged, beside the all-reduce's four kinds of direct copies of 2 MB each.
    cr_expect_lt(staged_share("", "real --preset averaging_16peers --num_peers 3 --num_rounds 1 --spawn_dtime 0 "
                                  "--num_parameters 500000 --compression float16 --security none --device cuda"),
                 0.66);
}

Test(emulated_gpu, each_precision_reaches_the_products)
{
    uint64_t digests[PRECISION_BF16 + 1];
    emulated_gpu_install();
    for (size_t i = 0; i < COUNT_OF(digests); i++) {
        struct device *device = device_open((struct device_choice){CHOOSE_CUDA, .precision = i}, &error);
        struct device_queue *queue = device_queue_open(device);
        struct expert *expert = expert_create(queue, &SPEC, &error);
        digests[i] = run_requests(expert, queue, FORWARD, 1, 5);
        expert_destroy(expert);
        device_queue_close(queue);
        device_close(device);
    }
    cr_expect(digests[0] != digests[1] && digests[1] != digests[2] && digests[0] != digests[2]);
}

Test(emulated_gpu, a_run_says_which_device_it_took_and_records_the_precision)
{
    emulated_gpu_install();
    struct shell_result result = shell(SMALL_RUN " --precision bf16 --json");
    cr_assert_eq(result.status, 0, "%s", result.errors);
    expect_contains(result.errors, "device: cuda:0 (emulated), since it is the first GPU");
    expect_contains(result.output, "\"precision\": \"bf16\"");
    expect_contains(shell_output("results show 1"), "--device cuda:0 --precision bf16");
    result = shell("APIARY_EMULATION=gpus=0 " SMALL_RUN " --precision tf32 --json");
    expect_contains(result.errors, "since no CUDA-capable device is detected; it computes in fp32");
    expect_contains(result.output, "\"precision\": \"fp32\"");
}

Test(emulated_gpu, a_run_that_cannot_have_its_gpu_says_why)
{
    emulated_gpu_install();
    expect_refusal(2, SMALL_RUN " --device cuda:0,1", "no usable GPU for cuda:1: CUDA sees 1 GPU");
    expect_refusal(2, SMALL_RUN " --device cuda:0,0", "names GPU 0 twice");
    expect_refusal(2, SMALL_RUN " --device cuda:0,", "names no GPU");
    expect_refusal(2, SMALL_RUN " --precision fp16", "fp32");
    expect_refusal(2, SMALL_RUN " --device cpu --precision bf16", "the CPU computes in fp32");
    expect_refusal(2, "APIARY_EMULATION=memory_bytes=1e6 " SMALL_RUN " --device cuda", "out of memory");
    expect_refusal(1, "APIARY_EMULATION=memory_bytes=150e6 " SMALL_RUN " --device cuda --hid_dim 1024",
                   "has no room for another");
    expect_refusal(1, "APIARY_EMULATION=lose_at=450 " SMALL_RUN " --device cuda --num_experts 1 --num_clients 40",
                   "cuda:0 failed to");
}

#define AVERAGING_RUN "real --scenario run.toml --device cuda"

static void write_averaging_scenario(const char *more)
{
    write_file("run.toml", arena_print(&test_arena,
                                       "workload = 'averaging'\n"
                                       "[params]\n"
                                       "num_peers = 3\ntarget_group_size = 3\nhid_size = 21\nnum_layers = 1\n"
                                       "spawn_dtime = 0\n%s",
                                       more));
}

// The workload checks every step, and the emulation crashes a host that touches a tensor.
Test(emulated_gpu, peers_average_tensors_that_live_on_it)
{
    emulated_gpu_install();
    write_averaging_scenario("num_rounds = 2\n");
    for (int i = 0; i < 2; i++) {
        json_t *run = shell_json(AVERAGING_RUN " --json --compression %s", i ? "float16" : "none");
        cr_expect_str_eq(text_at(run, "device"), "cuda:0 (emulated)");
        cr_expect_eq(number_at(run, "metrics.step_success_rate"), 1);
        cr_expect_lt(number_at(run, "metrics.max_error"), i ? 3e-3 : 1e-6);
    }
}

// Runs gpu-check with a shell script in place of each program that it runs.
static struct shell_result run_gpu_check(const char *program, const char *flags)
{
    write_file("program", arena_print(&test_arena, "#!/bin/sh\n%s\n", program));
    shell_output("chmod +x program && mkdir -p bin && cp program bin/real && cp program bin/device-check");
    return shell("APIARY_BUILD_DIR=. APIARY_PYTHON=./program " SOURCE_DIR "/tests/devices/gpu-check %s", flags);
}

static long count_lines(const char *path)
{
    return strtol(shell_output("wc -l <'%s'", path), NULL, 10);
}

TestSuite(gpu_check, .init = shell_enter, .fini = shell_leave);

Test(gpu_check, ends_with_at_most_60_lines_however_much_fails_and_keeps_all_in_its_folder)
{
    struct shell_result result = run_gpu_check("echo \"$@\"; seq -f 'error: cause %g' 100; exit 1", "--output 'a b/c'");
    cr_expect_eq(result.status, 1);
    cr_expect_str_eq(result.output + 1, shell_output("cat 'a b/c/summary.txt'"));
    cr_expect(count_lines("a b/c/summary.txt") <= 60 && count_lines("a b/c/gpu-check.log") > 1500, "%s", result.output);
    expect_contains(result.output, "FAILED   averaging\n         error: cause 1\n");
    expect_contains(shell_output("cat 'a b/c/gpu-check.log'"), "--db a b/c/results.db");
}

Test(gpu_check, prints_everything_without_a_folder_and_refuses_one_that_it_cannot_write)
{
    struct shell_result result = run_gpu_check("echo \"$@\"; echo '  samples_per_s   656/s'", "--db other.db");
    cr_expect_eq(result.status, 0);
    expect_contains(result.output, "--db other.db");
    expect_contains(result.output, "passed   ffn_forward, encrypted\n         samples_per_s 656/s\n");
    expect_refusal(2, SOURCE_DIR "/tests/devices/gpu-check --output program/below", "cannot write into the folder");
}

TestSuite(without_gpu, .init = shell_enter, .fini = shell_leave);

Test(without_gpu, the_programs_and_the_module_link_no_cuda_library)
{
    const char *libraries =
        shell_output("cd " BINARY_DIR "/bin && ldd sim real results $(find ../lib -name '*_cuda.so')");
    cr_expect(strstr(libraries, "libc.so") && !strstr(libraries, "libcuda") && !strstr(libraries, "libcublas"), "%s",
              libraries);
}

// Hiding the GPUs makes this hold on a machine that has some.
Test(without_gpu, cuda_is_refused_with_the_reason_and_the_suite_is_skipped)
{
    expect_refusal(2, "CUDA_VISIBLE_DEVICES=-1 " SMALL_RUN " --device cuda", "no usable GPU for cuda:0: ");
    struct shell_result result = shell("CUDA_VISIBLE_DEVICES=-1 device-check");
    cr_expect(result.status == 77 && strstr(result.output, "SKIPPED") && !strstr(result.output, "passed"));
}
