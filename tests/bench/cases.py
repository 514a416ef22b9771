"""The benchmark cases and their targets, except those that have a file of their own. Each runs one round."""

import sys
from collections.abc import Callable

from bench import limits
from bench.builds import Build
from bench.processes import RunError
from bench.runner import SHORT_REPEATS, VERY_SHORT_REPEATS, Metrics, PairedMetrics, Runner
from bench.table import FASTER, Baseline, Figure, Row, memory_row
from bench.thread_times import ServerThreadTimes

GIB = 2**30
SHARE_OF_PEAK = 0.88
# Long enough that the first page faults do not affect the result.
STEADY_NOP = "real --preset nop --device cpu --num_batches_per_client 1e6 --duration 5s"


def against_hivemind(run: Runner, what: str, command: str, target: float, repeats: int = 1) -> Row:
    """Compares with hivemind, with a process for each client on both sides, since hivemind needs that.

    Call it after a run of the same command, which supplies the number of clients.
    """
    ours = run.apiary(command, run.latest["params"]["num_clients"] + 1, repeats)["samples_per_s"]
    stock = Baseline("hivemind", run.stock("throughput")["samples_per_s"], target)
    return Row(f"{what}, a process for each client", "samples/s", ours, [stock])


def against_peak(run: Runner, command: str) -> tuple[PairedMetrics, Baseline]:
    """Compares with the machine's peak FLOP/s.

    The peak is measured just before and after our run. The higher one is converted to samples a second of the expert's
    two matrix products.
    """
    peaks: list[float] = []

    def measure(build: Build) -> Metrics:
        if build is not run.ours:
            return run.run_once(build, command)
        peaks.append(limits.multiply_add_flops_per_s(run))
        metrics = run.run_once(build, command)
        peaks.append(limits.multiply_add_flops_per_s(run))
        return metrics

    metrics = run.paired(measure)
    run.record("multiply-add", {"flops_per_s": max(peaks)})
    flops_per_sample = 16 * run.latest["params"]["hid_dim"] ** 2
    return metrics, Baseline("multiply-add peak", max(peaks) / flops_per_sample, SHARE_OF_PEAK)


def ffn_forward(run: Runner) -> list[Row]:
    what = "`ffn_forward`, 8 clients x 4"
    command = "real --preset ffn_forward --num_clients 8 --num_batches_per_client 4 --device cpu"
    ours, peak = against_peak(run, command)
    bare = Baseline("fastest bare products", run.bare_matrix_products(2048), 0.8)
    return [Row(what, "samples/s", ours["samples_per_s"], [peak, bare]), against_hivemind(run, what, command, 2)]


def training(run: Runner) -> list[Row]:
    what = "`ffn_forward_backward`, 8 clients x 2"
    command = "real --preset ffn_forward_backward --num_clients 8 --num_batches_per_client 2 --device cpu"
    ours = run.apiary(command)["samples_per_s"]
    # A backward pass costs three times as much as a forward pass.
    bare = Baseline("fastest bare products", run.bare_matrix_products(2048) / 4, 0.75)
    return [Row(what, "samples/s", ours, [bare]), against_hivemind(run, what, command, 2)]


def small_batches(run: Runner) -> list[Row]:
    what, command = "`ffn_small_batch`", "real --preset ffn_small_batch --device cpu"
    return [
        Row(what, "samples/s", run.apiary(command, repeats=3)["samples_per_s"]),
        against_hivemind(run, what, command, 4, repeats=3),
    ]


def single_rows(run: Runner) -> list[Row]:
    what = "batch 1 with backprop, 64 clients x 4"
    command = "real --preset ffn_small_batch_512clients --num_clients 64 --num_batches_per_client 4 --device cpu"
    return [
        Row(what, "samples/s", run.apiary(command, repeats=SHORT_REPEATS)["samples_per_s"]),
        against_hivemind(run, what, command, 10, SHORT_REPEATS),
    ]


def transformer(run: Runner) -> list[Row]:
    command = (
        "real --preset default --expert_cls transformer --num_experts 4 --batch_size 8 --num_clients 8 --device cpu"
    )
    cases = [("forward", "--no-backprop --num_batches_per_client 6"), ("with backprop", "--num_batches_per_client 2")]
    return [
        Row(
            f"`transformer`, {what}",
            "samples/s",
            run.apiary(f"{command} {flags}")["samples_per_s"],
            [Baseline("PyTorch, no network", run.stock("local", "pytorch")["samples_per_s"], 1)],
        )
        for what, flags in cases
    ]


def nop(run: Runner) -> list[Row]:
    what, command = "`nop`, 8 clients x 16", "real --preset nop --num_clients 8 --device cpu"
    return [
        Row(what, "samples/s", run.apiary(command, repeats=3)["samples_per_s"], release_target=FASTER),
        against_hivemind(run, what, command, 5, repeats=3),
    ]


def nop_limits(run: Runner) -> list[Row]:
    def payload_gb_per_s(security: str) -> Figure:
        """Returns the payload rate of both directions together."""
        rate = run.apiary(f"{STEADY_NOP} --num_clients 8 --security {security}")["samples_per_s"]
        return rate * (2 * 4 * int(run.latest["params"]["hid_dim"]) / 1e9)

    encrypted = payload_gb_per_s("noise")
    cipher_byte_time_s, socket = limits.fastest_cipher_byte_time_s(run), limits.iperf(run)
    limit = Baseline("cipher and socket", limits.cores() / (cipher_byte_time_s + socket["byte_time_s"]) / 1e9, 0.8)
    stream = Baseline("one iperf3 stream", socket["bytes_per_s"] / 1e9, 0.9)
    return [
        Row("`nop`, 8 clients for 5 s", "GB/s", encrypted, [limit], release_target=FASTER),
        Row("`nop`, 8 clients for 5 s, unencrypted", "GB/s", payload_gb_per_s("none"), [stream]),
    ]


def io_threads(run: Runner) -> list[Row]:
    """Measures the busiest thread's share of the server's time, which predicts how well more cores would scale."""

    def measure(build: Build) -> Metrics:
        times = ServerThreadTimes()
        flags = "--io_threads 8" if build is run.ours else ""  # the release has one thread, and no such flag
        metrics = run.run_once(build, f"{STEADY_NOP} --num_clients 32 {flags}", on_start=times.start)
        return {"busiest_thread_share": times.largest_share(metrics["serve_time_s"])}

    share = run.paired(measure)
    run.record("procfs", share.ours)
    if run.release:
        run.record("procfs", share.release, run.release)
    what, percent = (
        "`nop`, 32 clients, `--io_threads 8`: the server's busiest thread",
        share["busiest_thread_share"] * 100,
    )
    return [
        Row(what, "% of its time", percent, [Baseline("a fifth", 20, 1)], lower_is_better=True, release_target=None)
    ]


def dht_rows(what: str, ours: PairedMetrics, name: str, theirs: Metrics, target: float) -> list[Row]:
    for who, metrics in [("Apiary", ours.ours), ("The release", ours.release), (name, theirs)]:
        if min(metrics["store_success_rate"], metrics["get_success_rate"]) < 0.99:
            raise RunError(f"{who} lost records, so its times do not compare: {metrics}")
    return [
        Row(f"{what}, {verb}", "µs a record", ours[key] * 1e6, [Baseline(name, theirs[key] * 1e6, target)], True)
        for verb, key in (("store", "mean_store_time_s"), ("get", "mean_get_time_s"))
    ]


def dht(run: Runner) -> list[Row]:
    command = "real --preset dht_32peers"
    together = run.apiary(command, repeats=VERY_SHORT_REPEATS)
    opendht = run.other("opendht", run.ours.program("bench_opendht"))
    apart = run.apiary(command, run.latest["params"]["num_peers"], VERY_SHORT_REPEATS)
    return [
        *dht_rows("`dht_32peers`, one process", together, "OpenDHT, one process", opendht, 1),
        *dht_rows("`dht_32peers`, a process for each peer", apart, "hivemind", run.stock("dht"), 30),
    ]


def averaging(run: Runner) -> list[Row]:
    command, key = "real --preset averaging_16peers", "mean_allreduce_time_s"
    together = run.apiary(command, repeats=3)
    apart = run.apiary(command, run.latest["params"]["num_peers"] + 1, 3)  # the DHT's root peer takes one more rank
    stock = Baseline("hivemind", 1e3 * run.stock("hivemind", module="averaging_peers")[key], 8)
    what = "`averaging_16peers`, `atomic` unset"
    return [
        Row(f"{what}, one process, all-reduce", "ms", together[key] * 1e3, lower_is_better=True),
        Row(f"{what}, a process for each peer, all-reduce", "ms", apart[key] * 1e3, [stock], True),
        memory_row(f"{what}, one process", "MiB", together["peak_rss_bytes"] * 2**-20, 600),
    ]


def gloo(run: Runner) -> list[Row]:
    """Compares with Gloo's all-reduce. Only the first row does the same work as Gloo, so only it has a target.

    Plain Gloo promises nothing after a loss, so our steps are not atomic either. The release's never are.
    """
    command = "real --preset averaging_16peers --num_peers 4 --num_parameters 2373888 --num_rounds 50 --spawn_dtime 0"
    ours_s = {
        (codec, ranks): run.apiary(
            f"{command} --security none --compression {codec}", ranks, new_flags="--atomic false"
        )["allreduce_p50_s"]
        for ranks in (1, 4)
        for codec in ("float16", "none")
    }
    theirs_ms = 1e3 * run.stock("gloo", "gloo", "averaging_peers")["allreduce_p50_s"]
    return [
        Row(
            f"all-reduce of 4 {'processes' if ranks > 1 else 'peers in one process'}, unencrypted, codec {codec}, "
            "`atomic = false`",
            "ms",
            time_s * 1e3,
            [Baseline("Gloo, 4 processes, float32", theirs_ms, 1 if (codec, ranks) == ("none", 4) else None)],
            lower_is_better=True,
        )
        for (codec, ranks), time_s in reversed(ours_s.items())
    ]


def library(run: Runner) -> list[Row]:
    size, key = "100000000", "step_p50_s"
    # This run only supplies the scenario under which the steps below are recorded.
    run.run_once(
        run.ours,
        f"real --preset averaging_16peers --num_peers 2 --num_parameters {size} --num_rounds 1 --compression none",
    )
    program, script = run.ours.program("bench_step", size, "8"), [sys.executable, "-m", "bench.step"]
    from_c = run.paired(lambda build: run.time_averaging_steps("libapiary", program, build))[key]
    from_python = run.paired(
        lambda build: run.time_averaging_steps("apiary-python", [*script, "apiary", size, "8"], build)
    )
    stock = run.time_averaging_steps("hivemind", [*script, "hivemind", size, "3"])[key]
    what, against = (
        "a step of 2 on 100 million values, `atomic` unset",
        [Baseline("hivemind", stock, 8), Baseline("from C", from_c.ours, 0.91)],
    )
    return [
        Row(f"{what}, from C", "s", from_c, lower_is_better=True),
        Row(f"{what}, from Python", "s", from_python[key], against, lower_is_better=True),
    ]


def sim_averaging(run: Runner) -> list[Row]:
    command = "sim --preset averaging_4continents"
    one = run.run_once(run.ours, f"{command} --connections_per_peer 1 --plan flat")["steady_allreduce_s"]
    first = run.apiary(f"{command} --num_rounds 1")["mean_allreduce_time_s"]
    # The release has no figure for the later steps alone, and there they take as long as the first.
    later = Figure(run.run_once(run.ours, command)["steady_allreduce_s"], first.release)
    against = [Baseline("limit", 3.5, 1), Baseline("one connection", one, 8)]
    return [
        Row("sim `averaging_4continents`, the second all-reduce", "s", later, against, lower_is_better=True),
        Row("the first, with its survey", "s", first, lower_is_better=True, release_target=None),
    ]


def full_size(run: Runner) -> list[Row]:
    experts, peak = against_peak(run, "real --preset ffn_forward --device cpu")
    swarm, what = run.apiary("real --preset dht_1024peers"), "`dht_1024peers`, one process"
    succeeded = swarm.derive(lambda metrics: 100 * min(metrics["store_success_rate"], metrics["get_success_rate"]))
    return [
        Row("`ffn_forward`, whole preset", "samples/s", experts["samples_per_s"], [peak]),
        memory_row("`ffn_forward`, whole preset", "GiB", experts["peak_rss_bytes"] * (1 / GIB), 4),
        Row(what, "s of wall time", swarm["wall_time_s"], lower_is_better=True),
        memory_row(what, "GiB", swarm["peak_rss_bytes"] * (1 / GIB), 2),
        Row(what, "% succeed", succeeded, [Baseline("all", 100, 1)], release_target=None),
    ]


CASES: dict[str, Callable[[Runner], list[Row]]] = {
    case.__name__: case
    for case in (
        ffn_forward,
        training,
        small_batches,
        single_rows,
        transformer,
        nop,
        nop_limits,
        io_threads,
        dht,
        averaging,
        gloo,
        library,
        sim_averaging,
        full_size,
    )
}
# These runs take minutes, over which the noise averages out.
ONE_ROUND_ONLY = {"full_size"}
