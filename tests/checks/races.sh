#!/usr/bin/env bash
# ./run races [PATTERN]: the tests that have threads, under ThreadSanitizer.
set -euo pipefail

# Reports go to files, since those of a server that a test has started would otherwise be lost with its log.
reports=$(mktemp --directory)
trap 'rm -r "$reports"' EXIT
pattern=${1:-'@(*_real/*|library/*|library_experts/*|library_transfer/each*|live_*|misbehaving_clients/*|expert/the_cpu*)'}
status=0
# The sanitizer cannot cope with the widest randomization of addresses that newer kernels use.
# UCX hooks mmap and related calls unless told not to, and the sanitizer has hooked them already.
UCX_MEM_EVENTS=no TSAN_OPTIONS="log_path=$reports/race halt_on_error=1" setarch "$(uname -m)" --addr-no-randomize \
    "$APIARY_BIN/apiary_races" "$pattern" || status=$?
for report in "$reports"/race.*; do
    [[ -e $report ]] && cat "$report" >&2 && status=1
done
exit "$status"
