// Tests of `real average`, with processes on loopback.
#include "base/files.h"
#include "compute/safetensors.h"
#include "tests/support/shell.h"

#include <math.h>

TestSuite(live_average, .init = shell_enter, .fini = shell_leave);

// Runs two peers, each with its own extra flags, and prints their exit statuses.
#define PAIR(first, second)                                                                                            \
    "flags='--target_group_size 2 --min_matchmaking_time 0.5'\n"                                                       \
    "real average --tensors a --out mean_a $flags " first " >ready &\n"                                                \
    "until [ -s ready ]; do kill -0 $! || exit; sleep 0.02; done\n"                                                    \
    "real average --tensors b --out mean_b $flags " second " --initial_peers $(cut -d' ' -f2 ready) >/dev/null\n"      \
    "status=$?; wait $!; echo $? $status"

static void add(struct tensor_file *file, const char *name, enum dtype dtype, uint32_t count, const void *element)
{
    uint8_t *bytes;
    struct tensor tensor = {dtype, 1, {count}, payload_allocate(count * dtype_bytes(dtype), &bytes)};
    for (size_t i = 0; i < count; i++)
        memcpy(bytes + i * dtype_bytes(dtype), element, dtype_bytes(dtype));
    tensor_file_add(file, name, tensor);
}

// Writes a model in which every value is 1, or 5 if `is_five`.
static void write_model(const char *path, bool is_five, const char *name, uint32_t count)
{
    struct tensor_file file = {.metadata = json_pack("{s:s}", "format", "pt")};
    struct error error;
    add(&file, "a_half", DTYPE_FLOAT16, 3, &(uint16_t){is_five ? 0x4500 : 0x3c00}); // this misaligns the next tensor
    add(&file, name, DTYPE_FLOAT32, count, &(float){is_five ? 5 : 1});
    add(&file, "c_bfloat", DTYPE_BFLOAT16, 7, &(uint16_t){is_five ? 0x40a0 : 0x3f80});
    add(&file, "d_steps", DTYPE_INT64, 1, &(int64_t){is_five ? 5 : 1});
    add(&file, "e_empty", DTYPE_FLOAT32, 0, NULL);
    cr_assert(tensor_file_write(&file, path, &error));
    tensor_file_free(&file);
}

Test(live_average, two_files_become_their_weighted_mean_in_their_own_types)
{
    write_model("a", false, "b_float", 400000);
    write_model("b", true, "b_float", 400000);
    const char *before = shell_output("sha1sum a b");
    cr_assert_str_eq(shell_output(PAIR("--weight 3", "")), "0 0\n");
    cr_assert_str_eq(shell_output("sha1sum a b"), before);
    for (int peer = 0; peer < 2; peer++) {
        static const enum dtype TYPES[] = {DTYPE_FLOAT16, DTYPE_FLOAT32, DTYPE_BFLOAT16, DTYPE_INT64, DTYPE_FLOAT32};
        struct tensor_file mean = {0};
        struct error error;
        cr_assert(tensor_file_read(&mean, peer ? "mean_b" : "mean_a", &error) && mean.tensors.count == 5);
        cr_assert_str_eq(text_at(mean.metadata, "format"), "pt");
        for (size_t i = 0; i < 5; i++) {
            const struct tensor *tensor = &mean.tensors.items[i].tensor;
            const float *values = floats_of(tensor);
            cr_assert_eq(tensor->dtype, TYPES[i]);
            for (size_t j = 0; j < tensor_count(tensor); j += 3)
                cr_assert_eq(values[j], i != 3 ? 2 : peer ? 5 : 1);
        }
        tensor_file_free(&mean);
    }
}

// Runs both peers with the same flags, and expects them to log `words`.
static void expect_both_to_log(const char *flags, const char *statuses, const char *words)
{
    struct shell_result result = shell("set -f; rm -f ready; both='%s'\n" PAIR("$both", "$both"), flags);
    cr_expect_str_eq(result.output, statuses, "%s: %s", flags, result.errors);
    expect_contains(result.errors, words);
}

Test(live_average, the_log_says_which_guarantee_a_step_got)
{
    write_model("a", false, "b_float", 20000);
    write_model("b", true, "b_float", 20000);
    expect_both_to_log("--silence_timeout 20s --allreduce_timeout 1min", "0 0\n", "the same bits");
    expect_both_to_log("--compression float16", "0 0\n", "its own rounding");
    expect_both_to_log("--atomic true --compression float16", "0 0\n", "the same bits");
    expect_both_to_log("--atomic --compression float16", "0 0\n", "the same bits");
    expect_both_to_log("--atomic false", "0 0\n", "not atomic");
    expect_both_to_log("--no_atomic", "0 0\n", "not atomic");
}

// Only an uncompressed step gives the same bits unasked, so the log shows whether any tensor was compressed.
Test(live_average, codecs_are_chosen_by_size_and_by_name)
{
    write_model("a", false, "b_float", 20000);
    write_model("b", true, "b_float", 20000);
    expect_both_to_log("--compression float16 --compression_threshold 20001", "0 0\n", "the same bits");
    expect_both_to_log("--small_compression float16 --compression_threshold 4", "0 0\n", "its own rounding");
    expect_both_to_log("--tensor_compression c_*=float16", "0 0\n", "its own rounding");
    expect_both_to_log("--tensor_compression [abc]_*=none,*=float16", "0 0\n", "the same bits");
    expect_both_to_log("--compression uniform_8bit --tensor_compression b_float=none", "0 0\n", "the same bits");
    expect_refusal(2, "real average --tensors a --out x --tensor_compression d_steps=none", "no averaged tensor");
    expect_refusal(2, "real average --tensors a --out x --tensor_compression b_float=half", "not one of");
    expect_refusal(2, "real average --tensors a --out x --tensor_compression b_float", "PATTERN=CODEC");
    expect_refusal(2, "real average --tensors a --out x --small_compression float16", "--compression_threshold");
}

Test(live_average, a_step_that_can_have_no_mean_names_the_cause)
{
    write_model("a", false, "b_float", 10);
    write_model("b", true, "b_float", 10);
    expect_both_to_log("--weight 0", "1 1\n", "all members have the weight 0");
    expect_both_to_log("--bandwidth 0", "1 1\n", "no member can reduce");
    expect_refusal(2, "real average --tensors a --out x --weight 1e38", "--weight");
}

Test(live_average, peers_with_other_shapes_or_names_are_told_so_and_write_nothing)
{
    write_model("a", false, "b_float", 10);
    write_model("b", true, "b_float", 11);
    struct shell_result result = shell(PAIR("--timeout 4", "--timeout 2") "; ls");
    expect_contains(result.errors, "other shapes");
    cr_assert_str_eq(result.output, "1 1\na\nb\nready\n");
    write_model("b", true, "b_other", 10);
    result = shell("rm ready; " PAIR("", "") "; ls");
    expect_contains(result.errors, "other names");
    cr_assert_str_eq(result.output, "1 1\na\nb\nready\n");
}

Test(live_average, bad_files_are_refused_before_anything_starts)
{
    struct tensor_file file = {0};
    struct error error;
    add(&file, "weights", DTYPE_FLOAT32, 2, &(float){NAN});
    cr_assert(tensor_file_write(&file, "nan", &error));
    tensor_file_free(&file);
    write_model("a", false, "b_float", 1000);
    shell_output("head -c 2000 a >short; echo 'not a model' >text; ln -s a link");
    expect_refusal(2, "real average --tensors short --out x", "cut short");
    expect_refusal(2, "real average --tensors text --out x", "safetensors");
    expect_refusal(2, "real average --tensors nan --out x", "weights: it holds a NaN");
    expect_refusal(2, "real average --tensors missing --out x", "missing");
    expect_refusal(2, "real average --tensors a --out link", "same file");
    expect_refusal(2, "real average --tensors a --out nowhere/x", "cannot write");
    expect_refusal(2, "real average --tensors a --out x --prefix a.b", "dots");
}

// The helper starts the swarm, and serves two pairs in turn.
static void expect_help(const char *helper, const char *flags)
{
    struct shell_result result =
        shell("rm -f ready mean_?; flags='--target_group_size 3 --min_group_size 3 %s'\n"
              "real average --auxiliary %s $flags >ready 2>log & helper=$!\n"
              "until [ -s ready ]; do kill -0 $helper || exit; sleep 0.02; done\n"
              "flags=\"$flags --initial_peers $(cut -d' ' -f2 ready)\"\n"
              "for pair in 1 2; do\n"
              "  real average --tensors a --out mean_a $flags >/dev/null &\n"
              "  real average --tensors b --out mean_b $flags >/dev/null && wait $! && echo full\n"
              "done\n"
              "until (($(grep -c helped log) == 2)); do sleep 0.02; done; kill $helper; wait $helper; echo $?",
              flags, helper);
    cr_expect_str_eq(result.output, "full\nfull\n143\n", "%s", result.errors);
    expect_contains(result.errors, strstr(flags, "trees") ? "limited by" : "the plan: flat, 3 of 3 members reducing");
    struct tensor_file mean;
    cr_assert(tensor_file_read(&mean, "mean_b", &(struct error){0}));
    cr_expect_eq(floats_of(tensor_file_find(&mean, "b_float"))[399999], 3);
    tensor_file_free(&mean);
}

Test(live_average, an_auxiliary_peer_needs_only_the_shapes_and_serves_one_group_after_another)
{
    write_model("a", false, "b_float", 400000);
    write_model("b", true, "b_float", 400000);
    shell_output("head -c 1000 a >header; printf '\\xef\\xbb\\xbf[[3],\\r\\n [400000], [7]]\\r\\n' >shapes");
    expect_help("--tensors header", "");
    expect_help("--shapes shapes", "--plan trees");
}

Test(live_average, an_auxiliary_peer_refuses_what_it_cannot_use)
{
    shell_output("echo '[[3], [2.5]]' >fraction; echo '[3, 4]' >flat; echo '[(3, 4)]' >tuples; : >empty\n"
                 "echo '[[4000000000, 4000]]' >huge");
    expect_refusal(2, "real average --auxiliary", "either --tensors or --shapes");
    expect_refusal(2, "real average --auxiliary --shapes fraction", "tensor 1: its shape is not a list");
    expect_refusal(2, "real average --auxiliary --shapes flat", "tensor 0: its shape is not a list");
    expect_refusal(2, "real average --auxiliary --shapes tuples", "line 1 is not JSON");
    expect_refusal(2, "real average --auxiliary --shapes empty", "not JSON");
    expect_refusal(2, "real average --auxiliary --shapes huge", "more than 1e+12 values");
    expect_refusal(2, "real average --auxiliary --shapes flat --out x", "no result");
    expect_refusal(2, "real average --shapes flat --out x", "only for --auxiliary");
}

Test(live_average, a_signal_ends_the_wait)
{
    write_model("a", false, "b_float", 10);
    cr_assert_str_eq(shell_output("real average --tensors a --out x >ready & until [ -s ready ]; do sleep 0.02; done\n"
                                  "kill $!; wait $!; echo $?; ls"),
                     "143\na\nready\n");
}

static void write_raw(const char *path, const char *header, const char *data)
{
    struct error error;
    struct span pieces[] = {span_of(&(uint64_t){strlen(header)}, sizeof(uint64_t)), span_of_text(header),
                            span_of_text(data)};
    cr_assert(file_replace(path, pieces, COUNT_OF(pieces), &error));
}

// As float16 values, the mean of "AA" and "CA" is "BA".
Test(live_average, a_published_folder_meets_a_single_file_and_keeps_what_is_not_averaged)
{
#define ENTRY(name, type, length, first, end)                                                                          \
    "\"" name "\":{\"dtype\":\"" type "\",\"shape\":[" #length "],\"data_offsets\":[" #first "," #end "]}"
#define KEPT ENTRY("b", "I8", 3, 0, 3) "," ENTRY("c", "F4", 4, 3, 5) "," ENTRY("d", "F64", 1, 5, 13)
    shell_output("mkdir a; echo {} >a/config.json; echo old >a/pytorch_model.bin");
    write_raw("a/1.safetensors", "{" KEPT "}", "int44float 64");
    write_raw("a/2.safetensors", "{" ENTRY("a", "F16", 1, 0, 2) "}", "AA");
    write_file("a/model.safetensors.index.json",
               "{\"weight_map\": {\"b\": \"1.safetensors\", \"a\": \"2.safetensors\"}}");
    write_raw("b", "{" KEPT "," ENTRY("a", "F16", 1, 13, 15) "}", "INT55FLOAT 64CA");
    cr_assert_str_eq(
        shell_output(PAIR("", "") "; ls mean_a; tail -c 13 mean_a/1.*; tail -c 2 mean_a/2.*; tail -c 15 mean_b"),
        "0 0\n1.safetensors\n2.safetensors\nconfig.json\nmodel.safetensors.index.json\n"
        "float 64int44BAFLOAT 64BAINT55");
    shell_output("grep -aqF '\"dtype\":\"F4\",\"shape\":[4]' <(tr -d ' ' <mean_b)");
    expect_refusal(2, "real average --tensors a --out mean_a", "exists");
    expect_refusal(2, "real average --tensors a --out a/1.safetensors", "never changed");
    expect_refusal(2, "rm a/2.*; real average --tensors a/model.safetensors.index.json --out x", "a/2.safetensors");
}

Test(live_average, a_model_past_the_machine_is_refused_by_its_header)
{
    write_raw("huge", "{\"w\":{\"dtype\":\"F16\",\"shape\":[10000000,10000000],\"data_offsets\":[0,200000000000000]}}",
              "");
    expect_refusal(2, "real average --tensors huge --out x", "its tensors need about 546 TiB of memory");
}

Test(live_average, a_mask_of_infinities_is_kept_and_an_overflowed_weight_is_refused)
{
#define MASKED "{" ENTRY("a", "F16", 1, 0, 2) "," ENTRY("mask", "BF16", 2, 2, 6) "}"
    write_raw("a", MASKED, "AA\x80\xff\x80\xff");
    write_raw("b", MASKED, "CA\x80\xff\x80\xff");
    cr_assert_str_eq(shell_output(PAIR("", "") "; tail -c 6 mean_a"), "0 0\nBA\x80\xff\x80\xff");
    write_raw("c", MASKED, "AA\x80\xff\x80\x3f");
    expect_refusal(2, "real average --tensors c --out x", "mask: it holds a NaN or an infinity");
}
