"""./run plant-bugs [NAME...]: plants bugs in a copy of the protocols, one by one, for `sim explore` to find."""

import json
import os
import shutil
import subprocess
import sys
from pathlib import Path
from typing import Any, NamedTuple

ROOT = Path(__file__).resolve().parents[2]
WORK = ROOT / "build-planted"
RUNS = 5000


class Bug(NamedTuple):
    name: str
    file: str
    sound: str
    broken: str
    invariant: str | None = None  # that it must break; any will do if this is None
    workload: str | None = None  # that finds it soonest


BUGS = [
    Bug("dropped_expiry_check", "net/dht/get.c", "dht_value_drop_expired(&get->values[i], now_s);", "(void)now_s;"),
    Bug(
        "value_under_another_key",
        "net/dht/get.c",
        "*item = node_item_of(&each->id,",
        "*item = node_item_of(&get->pending[first].id,",
    ),
    Bug("first_copy_taken_for_latest", "net/dht/get.c", "latest ? INFINITY :", "latest ? 0 :"),
    Bug("missing_deadline", "net/dht/node.c", ".timeout_ns = dht->options.call_timeout_ns", ".timeout_ns = INT64_MAX"),
    # Either of the two mends a split swarm by itself.
    Bug(
        "no_upkeep_or_redialing",
        "net/dht/upkeep.c",
        "if (!dht->upkeep_started)",
        "dht->initial_peer_count = 0;\n    if (dht->upkeep_started)",
    ),
    Bug(
        "store_completes_twice",
        "net/dht/store.c",
        "    store->done(store->context,",
        "    for (int i = 0; i <= store->stopped; i++) store->done(store->context,",
    ),
    Bug(
        "update_applied_twice",
        "net/moe/batcher.c",
        "    if (batch->kind == WORK_SNAPSHOT)\n        batch->succeeded",
        "    if (batch->kind == WORK_BACKWARD && batch->tasks.count > 1) {\n"
        "        struct expert_task again = {batch->tasks.items[0]->inputs}, *tasks = &again;\n"
        "        expert_run(batch->owner->expert, device_queue, BACKWARD, &tasks, 1, 0, &batch->error);\n"
        "        tensor_list_clear(&again.outputs);\n"
        "    }\n"
        "    if (batch->kind == WORK_SNAPSHOT)\n        batch->succeeded",
    ),
    Bug(
        "replies_swapped",
        "net/moe/batcher.c",
        "    dispatch(batcher); // first",
        "    if (batch->tasks.count == 2 && rows_of(task_at(batch, 0)) == rows_of(task_at(batch, 1))) {\n"
        "        struct tensor_list first = batch->tasks.items[0]->outputs;\n"
        "        batch->tasks.items[0]->outputs = batch->tasks.items[1]->outputs;\n"
        "        batch->tasks.items[1]->outputs = first;\n"
        "    }\n"
        "    dispatch(batcher); // first",
    ),
    Bug("never_declared_again", "net/moe/announcer.c", "announcer->period_ns, declare", "INT64_MAX, declare"),
    Bug(
        "part_counted_twice",
        "net/averaging/allreduce/reducer.c",
        "{each, fields->weight}",
        "{each, fields->weight * (index == 1 ? 2 : 1)}",
    ),
    Bug(
        "other_state_let_in",
        "net/averaging/step_rules.c",
        "        exclude_other_states(group);\n",
        "        (void)exclude_other_states;\n",
        workload="training",
    ),
    Bug(
        "messages_in_own_order",
        "net/training/passes.c",
        "messages, i * bytes, factor",
        "messages, (i + state->world->self.bytes[9]) % member_count * bytes, factor",
        workload="training",
    ),
    Bug("lost_member_kept_secret", "net/averaging/allreduce/reducer.c", "? slot->missing : 0;", "? 0 : 0;"),
    Bug(
        "followers_told_another_group",
        "net/averaging/matchmaking/leader.c",
        "    begin.address_hints = ",
        "    if (begin.n_gathered > 2) begin.gathered[1] = begin.gathered[2];\n    begin.address_hints = ",
    ),
    Bug(
        "leak_after_a_loss",
        "net/averaging/allreduce/reducer.c",
        "payload_release(slot->contributions[member].tensor.data);",
        "",
    ),
    Bug(
        "minority_decides",
        "net/averaging/agreement/internal.h",
        "2 * count + has_leader > agreement->group.count",
        "count > 0",
        "one_result",
        "averaging_trial",
    ),
    Bug(
        "residue_kept_when_strict",
        "net/averaging/allreduce/reducer.c",
        "return allreduce->plan.encodes_means ||",
        "return false ||",
        "one_result",
        "averaging_trial",
    ),
    Bug(
        "only_messages_show_life",
        "net/averaging/liveness.c",
        "stats = world_link_stats(world, peer);",
        "stats = {0};",
        "nobody_lost",
        "rounds_trial",
    ),
    Bug(
        "left_over_peer_stranded",
        "net/averaging/matchmaking/leader.c",
        "strands = left > 0 &&",
        "strands = false &&",
        "no_round_skipped",
        "rounds_trial",
    ),
    Bug(
        "waits_for_the_dead",
        "net/averaging/matchmaking/leader.c",
        "!is_full && present >= least &&",
        "!is_full && (!search->matchmaker->roster.has_lost || search->matchmaker->roster.keys->bits[0]) &&"
        " present >= least &&",
        "speed_returns",
        "rounds_trial",
    ),
    Bug(
        "site_counts_as_one_member",
        "net/averaging/allreduce/tree.c",
        "fields.weight = piece->weight;",
        "fields.weight = piece->reducer->allreduce->plan.weight;",
        "weighted_mean",
        "rounds_trial",
    ),
    Bug(
        "residue_kept_along_trees",
        "net/averaging/allreduce/tree.c",
        "return piece->reducer->allreduce->plan.encodes_means ||",
        "return false ||",
        "one_result",
        "averaging_trial",
    ),
    Bug(
        "donors_mixed",
        "net/averaging/state/snapshot.c",
        "checksum_equal(&snapshot->pieces[own].checksum, &other->pieces[theirs].checksum)",
        "true",
        "one_revision",
        "joining_trial",
    ),
    Bug(
        "revision_of_the_wrong_moment",
        "net/averaging/state/download.c",
        "download->pass = *result;",
        "download->pass = *result;\n        download->pass.revision = result->newest_revision;",
        "one_revision",
        "joining_trial",
    ),
    Bug(
        "priority_before_revision",
        "net/averaging/state/survey.c",
        "is_ready &= !(donor->query && donor->hides_revision) &&",
        "is_ready = survey->useful > 0 || survey->pending == 0, is_ready &=",
        "newest_state",
        "joining_trial",
    ),
    Bug(
        "lost_records_believed",
        "net/averaging/state/survey.c",
        "if (!survey->is_state_offered && !survey->has_asked_unlisted) {",
        "survey->is_state_listed = true;\n    if (false) {",
        "newest_state",
        "joining_trial",
    ),
    Bug(
        "older_state_taken",
        "net/averaging/state/download.c",
        "*request, least_revision,",
        "*request, 0 * least_revision,",
        "never_backwards",
        "joining_trial",
    ),
    Bug(
        "no_catching_up",
        "net/averaging/state/download.c",
        "} else if (should_catch_up(download)) {",
        "} else if (false && should_catch_up(download)) {",
        "joiner_returns",
        "joining_trial",
    ),
    Bug(
        "lost_relay_not_replaced",
        "net/nat/auto_relay.c",
        "    fill_places(self);\n    self->changed(",
        "    if (reservation->held_since_ns == NEVER_NS)\n        fill_places(self);\n    self->changed(",
        "hidden_reached",
        "dht_trial",
    ),
    Bug(
        "both_begin_the_handshake",
        "net/nat/hole_punch.c",
        "punch->addresses), punch->leads);",
        "punch->addresses), true);",
        "hidden_reached",
        "dht_trial",
    ),
    Bug(
        "failed_dial_back_counts",
        "net/nat/autonat_service.c",
        "reply || outcome.failure == FAILURE_UNSUPPORTED",
        "reply || outcome.failure",
        "hidden_reached",
        "dht_trial",
    ),
    Bug("region_reused_too_soon", "net/transfer/region.c", "block_is_exclusive(region->block)", "true"),
]


def copy_sources() -> Path:
    """Keeps the times of unchanged files, so that the next build is short."""
    ignored = shutil.ignore_patterns(".*", "build", "build-*", "*.db")
    shutil.copytree(ROOT, WORK / "source", ignore=ignored, dirs_exist_ok=True)
    options = ["-DCMAKE_BUILD_TYPE=Debug", "-DCMAKE_C_FLAGS=-O1", "-DAPIARY_CUDA=OFF", "-DAPIARY_TESTS=OFF"]
    subprocess.run(["cmake", "-S", WORK / "source", "-B", WORK, "-GNinja", *options], check=True, capture_output=True)
    return WORK / "source"


def explore(workload: str | None) -> Any:
    built = subprocess.run(["ninja", "-C", WORK, "sim"], capture_output=True, text=True, check=False)
    if built.returncode:
        sys.exit(built.stdout)
    flags = ["--runs", str(RUNS), "--stop_early", "--json", "--output", str(WORK / "found")]
    flags += ["--workload", workload] if workload else []
    return json.loads(subprocess.run([WORK / "bin/sim", "explore", *flags], capture_output=True, check=False).stdout)


def is_caught(bug: Bug, source: Path) -> bool:
    path = source / bug.file
    sound = path.read_text()
    path.write_text(sound.replace(bug.sound, bug.broken))
    try:
        result = explore(bug.workload)
    finally:
        path.write_text(sound)
    if not result["violations"]:
        print(f"{bug.name:30} MISSED in {result['runs']} runs", flush=True)
        return False
    finding = result["findings"][0]
    faults = Path(finding["scenario"]).read_text().count("[[faults]]")
    print(
        f"{bug.name:30} breaks {finding['invariant']:16} at seed {finding['seed']:4}; shrunk to {faults} faults",
        flush=True,
    )
    return bug.invariant in (None, finding["invariant"])


def main(names: list[str]) -> int:
    if unknown := set(names) - {bug.name for bug in BUGS}:
        sys.exit(f"There is no bug {min(unknown)}. There are: {' '.join(bug.name for bug in BUGS)}")
    for bug in BUGS:
        if (ROOT / bug.file).read_text().count(bug.sound) != 1:
            sys.exit(f"{bug.file} has changed, and {bug.name} no longer has one place in it")
    source = copy_sources()
    # A copy gets its old time back, which must not let an object with a bug in it pass for current.
    for file in {bug.file for bug in BUGS}:
        os.utime(source / file)
    caught = [is_caught(bug, source) for bug in BUGS if bug.name in names or not names]
    print(f"{sum(caught)} of {len(caught)} caught")
    return 0 if all(caught) else 1


if __name__ == "__main__":
    sys.exit(main(sys.argv[1:]))
