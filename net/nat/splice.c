#include "net/nat/splice.h"

// A relay that was idle, or whose timer came late, may catch up by this much.
#define BURST_NS (20 * NS_PER_MS)

static struct splice_side *other_side(struct splice_side *side)
{
    return &side->splice->sides[side == side->splice->sides];
}

static void forward(struct splice_side *from)
{
    struct splice *splice = from->splice;
    if (from->pause)
        return;
    if (from->held) {
        size_t size = from->held->size;
        if (world_send(splice->world, other_side(from)->stream, from->held) == SEND_FULL)
            return;
        from->held = NULL;
        splice->pacer->bytes += size;
        world_grant(splice->world, from->stream, size);
    }
    if (from->has_ended)
        world_finish(splice->world, other_side(from)->stream);
}

static void on_paused(void *context, enum failure failure)
{
    (void)failure;
    struct splice_side *from = context;
    from->pause = 0;
    forward(from);
    from->splice->pauses--;
    from->splice->on_pause_over(from->splice);
}

// Messages get their turns in the order of their arrival, so busy circuits share the rate.
static int64_t admit(struct pacer *pacer, size_t bytes, int64_t now_ns)
{
    pacer->free_ns = MAX(pacer->free_ns, now_ns - BURST_NS) + to_ns((double)bytes / pacer->bytes_per_s);
    return pacer->free_ns - now_ns;
}

void splice_take(struct splice_side *from, struct payload *message)
{
    struct splice *splice = from->splice;
    if (message->size == 0)
        return;
    from->held = payload_retain(message);
    from->bytes += message->size;
    int64_t wait_ns =
        splice->pacer->bytes_per_s > 0 ? admit(splice->pacer, message->size, world_now_ns(splice->world)) : 0;
    if (wait_ns > 0) {
        splice->pauses++;
        from->pause = world_after(splice->world, wait_ns, on_paused, from);
    }
    forward(from);
}

void splice_on_writable(struct splice_side *to)
{
    forward(other_side(to));
}

void splice_on_ended(struct splice_side *from)
{
    from->has_ended = true;
    forward(from);
}

void splice_cut(struct splice *splice)
{
    for (struct splice_side *side = splice->sides; side < splice->sides + COUNT_OF(splice->sides); side++) {
        world_cancel(splice->world, side->stream);
        world_cancel(splice->world, side->pause);
        payload_release(side->held);
        side->held = NULL;
    }
}
