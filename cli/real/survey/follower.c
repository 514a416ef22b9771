#include "cli/real/survey/follower.h"

#include "base/log.h"

static struct world *world_of(const struct follower *follower)
{
    return follower->member->flows.world;
}

static void give_up(struct follower *follower, const char *what, const char *reason)
{
    if (follower->member->loop_peer->self.peer)
        log_error("%s: %s", what, reason);
    loop_peer_stop(follower->member->loop_peer, EXIT_FAILED);
}

static void send_answer(void *context, json_t *answer)
{
    struct follower *follower = context;
    survey_send(world_of(follower), follower->stream, answer);
}

static void on_order(void *context, struct payload *message)
{
    struct follower *follower = context;
    world_grant(world_of(follower), follower->stream, message->size);
    json_t *order = follower->member->loop_peer->self.peer ? survey_unpack(message) : NULL;
    const char *kind = json_text_at(order, "order");
    if (kind && strcmp(kind, "end") == 0)
        loop_peer_stop(follower->member->loop_peer, EXIT_DONE);
    else if (order)
        member_obey(follower->member, order);
    json_decref(order);
}

static void on_closed(void *context, struct outcome outcome)
{
    give_up(context, "lost the first machine, or was dropped by it", outcome.detail);
}

static void send_keepalive(void *context, enum failure failure)
{
    struct follower *follower = context;
    if (failure)
        return;
    survey_send_keepalive(world_of(follower), follower->stream);
    world_after(world_of(follower), survey_keepalive_period_ns(follower->member->silence_ns), send_keepalive, follower);
}

static void on_welcome(void *context, struct outcome outcome, struct payload *reply)
{
    (void)reply;
    static const struct stream_events EVENTS = {.message = on_order, .closed = on_closed};
    struct follower *follower = context;
    if (outcome.failure) {
        give_up(follower, "cannot join the survey",
                outcome.failure == FAILURE_UNSUPPORTED
                    ? "that peer leads none; give the address that the first machine has printed"
                    : outcome.detail);
        return;
    }
    log_info("joined the survey; the first machine shows its progress, and writes the scenario");
    follower->stream =
        world_open(world_of(follower), &follower->leader, SURVEY_ORDERS,
                   &(struct stream_reader){&EVENTS, follower, SURVEY_CREDIT_BYTES, follower->member->silence_ns});
    send_keepalive(follower, FAILURE_NONE);
}

void follower_start(struct follower *follower, struct member *member)
{
    struct swarm_peer *self = &member->loop_peer->self;
    const struct peer_id *given = &self->initial.peers.items[0].id;
    *follower = (struct follower){member, given->size ? *given : real_peer_resolve_placeholder(self->peer, given)};
    member_open(member, send_answer, follower);
    world_call(world_of(follower), &(struct call){&follower->leader, SURVEY_HELLO, survey_pack(member_hello(member)),
                                                  member->silence_ns, .done = on_welcome, .context = follower});
}
