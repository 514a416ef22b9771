#include "scenarios/workloads/admission.h"

#include <stdlib.h>

#define JOINS_AT_A_TIME 32

// The root joins first and alone, because the others need its address.
static void admit(struct task *task)
{
    struct admission *admission = CONTAINER_OF(task, struct admission, task);
    struct run *run = admission->run;
    uint32_t count = run->scenario->peer_count;
    while (!run->finished && admission->started < count &&
           admission->joining < (run->peers[count - 1].state == PEER_NOT_STARTED ? 1 : JOINS_AT_A_TIME)) {
        uint32_t peer = (admission->started++ + count - 1) % count;
        admission->joining++;
        run_send_to_host_of(run, peer, json_pack("{s:I}", "join", (json_int_t)peer));
    }
    if (!run->finished && admission->joining == 0 && run->phase == 0)
        admission->all_joined(admission);
}

void admission_begin(struct admission *admission, struct run *run, void (*all_joined)(struct admission *admission))
{
    *admission = (struct admission){run, all_joined, .are_joining = NEW_ARRAY(bool, run->scenario->peer_count),
                                    .task.run = admit};
    if (run_is_rank_zero(run))
        run_after_pause(run, &admission->task, 0);
    run_begin_phase(run, 0, run->scenario->peer_count, "peers");
}

bool admission_on_message(struct admission *admission, const json_t *message)
{
    struct run *run = admission->run;
    uint32_t peer;
    if (message_get_peer(run, message, "join", &peer)) {
        admission->are_joining[peer] = true;
        run->scenario->workload->peer_back(run->state, peer);
        return true;
    }
    if (!json_object_get(message, "joined"))
        return false;
    admission->joining--;
    run_advance(run, 1);
    run_after_pause(run, &admission->task, 0);
    return true;
}

size_t admission_find_bootstrap(struct run *run, uint32_t peer, struct peer_id *bootstrap)
{
    uint32_t candidates = run->scenario->peer_count;
    while (candidates > 0 && (candidates - 1 == peer || !run_peer_is_alive(run, candidates - 1) ||
                              !run_peer_is_reachable(run, candidates - 1)))
        candidates--;
    *bootstrap = candidates ? run_peer_introduce(run, peer, candidates - 1) : (struct peer_id){0};
    return candidates > 0;
}

void admission_end_joining(struct admission *admission, uint32_t peer)
{
    if (!admission->are_joining[peer])
        return;
    admission->are_joining[peer] = false;
    run_send_to_rank_zero(admission->run, json_pack("{s:b}", "joined", true));
}

void admission_free(struct admission *admission)
{
    scheduler_cancel(&admission->run->env->thread_context->scheduler, &admission->task);
    free(admission->are_joining);
}
