#include "net/moe/fan_out.h"

#include <stdlib.h>

static void cancel_remaining_calls(void *context, enum failure failure)
{
    const struct fan_out *fan_out = context; // which may be gone after a failure
    for (size_t i = 0; !failure && i < fan_out->call_count; i++)
        world_cancel(fan_out->world, fan_out->calls[i]->operation);
}

// A streamed call has no deadline while its bytes move, so one timer cancels all calls.
static void set_deadline(struct fan_out *fan_out, int64_t deadline_ns)
{
    struct world *world = fan_out->world;
    fan_out->deadline_ns = deadline_ns;
    world_cancel(world, fan_out->cutoff_timer);
    if (deadline_ns != NEVER_NS)
        fan_out->cutoff_timer = world_after(world, deadline_ns - world_now_ns(world), cancel_remaining_calls, fan_out);
}

static void end_call(struct fan_out *fan_out)
{
    int64_t now_ns = world_now_ns(fan_out->world);
    if (--fan_out->calls_left == 0) {
        world_cancel(fan_out->world, fan_out->cutoff_timer);
        free(fan_out->answers);
        fan_out->done(fan_out);
    } else if (fan_out->samples_short == 0 && fan_out->deadline_ns - now_ns > fan_out->grace_ns) {
        set_deadline(fan_out, now_ns + fan_out->grace_ns);
    }
}

static void on_reply(void *context, struct outcome outcome, const struct tensor_list *outputs)
{
    struct fan_call *call = context;
    struct fan_out *fan_out = call->fan_out;
    if (outputs) {
        call->reply = tensor_list_share(outputs);
    } else {
        error_set(&call->failure, "%s", outcome.failure == FAILURE_CANCELLED ? "the time was up" : outcome.detail);
        fan_out->last_failure = &call->failure;
    }
    for (size_t i = 0; outputs && i < call->sample_count; i++)
        fan_out->samples_short -= ++fan_out->answers[call->samples[i]] == MAX(fan_out->least_answers, 1);
    end_call(fan_out);
}

// A sample that no call carries is not waited for.
static size_t count_carried_samples(const struct fan_out *fan_out)
{
    bool *is_carried = NEW_ARRAY(bool, fan_out->sample_count);
    size_t count = 0;
    for (size_t i = 0; i < fan_out->call_count; i++) {
        for (size_t row = 0; row < fan_out->calls[i]->sample_count; row++) {
            count += !is_carried[fan_out->calls[i]->samples[row]];
            is_carried[fan_out->calls[i]->samples[row]] = true;
        }
    }
    free(is_carried);
    return count;
}

void fan_out_start(struct fan_out *fan_out)
{
    fan_out->answers = NEW_ARRAY(size_t, fan_out->sample_count);
    fan_out->samples_short = count_carried_samples(fan_out);
    fan_out->calls_left = fan_out->call_count + 1;
    set_deadline(fan_out, fan_out->deadline_ns);
    for (size_t i = 0; i < fan_out->call_count; i++) {
        struct fan_call *call = fan_out->calls[i];
        call->fan_out = fan_out;
        call->operation = expert_call(
            fan_out->world,
            &(struct expert_call){&call->server, call->uid, fan_out->direction, &call->request, call->reply_limit_bytes,
                                  fan_out->call_timeout_ns, on_reply, call, call->expected_reply_bytes});
    }
    end_call(fan_out);
}
