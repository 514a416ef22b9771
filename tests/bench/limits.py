"""Measures this machine's limits: peak FLOP/s, loopback round trip, TCP throughput and cipher speed."""

import json
import os
import resource
import statistics
import subprocess

from bench.processes import POLL_PERIOD_S, output_of
from bench.runner import SHORT_REPEATS, Metrics, Runner

IPERF_PORT = "5201"  # in a network namespace of our own
CIPHERS = ("aes-128-gcm", "aes-256-gcm", "chacha20-poly1305")
NOISE_PLAINTEXT_BYTES = 65519  # the most that one Noise message holds


def cores() -> int:
    return len(os.sched_getaffinity(0))


def children_processor_time_s() -> float:
    usage = resource.getrusage(resource.RUSAGE_CHILDREN)
    return usage.ru_utime + usage.ru_stime


def multiply_add_flops_per_s(run: Runner) -> float:
    return float(json.loads(output_of(run.ours.program("bench_multiply_add", str(cores()), "2")))["flops_per_s"])


def round_trip_s(run: Runner) -> float:
    trips_s = [
        json.loads(output_of(run.ours.program("bench_round_trip")))["round_trip_s"] for _ in range(SHORT_REPEATS)
    ]
    return run.record("tcp", {"round_trip_s": statistics.median(trips_s)})["round_trip_s"]


def iperf(run: Runner) -> Metrics:
    """Measures one TCP stream: its rate, and the processor time that both ends together spend on a byte."""
    before_s = children_processor_time_s()
    command = ["iperf3", "--server", "--one-off", "--bind", "127.0.0.1", "--port", IPERF_PORT, "--forceflush"]
    with subprocess.Popen(command, stdout=subprocess.PIPE) as server:
        try:
            assert server.stdout and server.stdout.readline()  # it prints once it listens
            output = output_of(["iperf3", "--client", "127.0.0.1", "--port", IPERF_PORT, "--time", "3", "--json"])
            server.wait(POLL_PERIOD_S)
        finally:
            server.kill()
    received = json.loads(output)["end"]["sum_received"]
    byte_time_s = (children_processor_time_s() - before_s) / received["bytes"]
    return run.record("iperf3", {"bytes_per_s": received["bits_per_second"] / 8, "byte_time_s": byte_time_s})


def cipher_bytes_per_s(cipher: str, *flags: str) -> float:
    """Returns the bytes per second of processor time, which OpenSSL prints at the end of its +F line."""
    command = ["openssl", "speed", "-mr", "-seconds", "1", "-bytes", str(NOISE_PLAINTEXT_BYTES), *flags, "-evp", cipher]
    return next(float(line.split(":")[-1]) for line in output_of(command).splitlines() if line.startswith("+F:"))


def fastest_cipher_byte_time_s(run: Runner) -> float:
    """Returns the processor time to encrypt and decrypt one byte with the fastest cipher."""
    times_s = {
        cipher: 1 / cipher_bytes_per_s(cipher) + 1 / cipher_bytes_per_s(cipher, "-decrypt") for cipher in CIPHERS
    }
    run.record("openssl", {f"{cipher}-byte_time_s": time_s for cipher, time_s in times_s.items()})
    return min(times_s.values())
