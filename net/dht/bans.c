#include "net/dht/bans.h"

#include "base/keyed_hash.h"

#include <stdlib.h>

#define BANS_MAX 1024
// With a first ban of 5 s, a peer is forgotten after about a day.
#define FAILURES_MAX 14

struct ban {
    struct contact contact;
    struct list by_age;
    int64_t failed_ns, until_ns;
    unsigned failures;
};

void bans_init(struct bans *bans, int64_t first_ban_ns)
{
    *bans = (struct bans){.first_ban_ns = first_ban_ns};
    list_init(&bans->by_age);
}

void bans_free(struct bans *bans)
{
    TABLE_EACH (ban, &bans->table, struct ban)
        free(ban);
    table_free(&bans->table);
}

static bool is_of_peer(const void *ban, const void *peer)
{
    return peer_id_equal(&((const struct ban *)ban)->contact.peer, peer);
}

static struct ban *find(const struct bans *bans, const struct peer_id *peer)
{
    return bans->table.count ? table_find(&bans->table, keyed_hash(peer_id_span(peer)), is_of_peer, peer) : NULL;
}

static bool is_of_contact(const void *ban, const void *contact)
{
    const struct contact *wanted = contact;
    return is_of_peer(ban, &wanted->peer) && dht_id_equal(&((const struct ban *)ban)->contact.id, &wanted->id);
}

static struct ban *find_exactly(const struct bans *bans, const struct contact *contact)
{
    return table_find(&bans->table, keyed_hash(peer_id_span(&contact->peer)), is_of_contact, contact);
}

static void drop(struct bans *bans, struct ban *ban)
{
    if (!ban)
        return;
    table_remove(&bans->table, keyed_hash(peer_id_span(&ban->contact.peer)), ban);
    list_remove(&ban->by_age);
    free(ban);
}

void bans_add(struct bans *bans, const struct contact *contact, int64_t now_ns)
{
    struct ban *ban = find_exactly(bans, contact);
    if (ban && ban->until_ns > now_ns)
        return; // concurrent calls that fail count as one failure
    if (ban && ban->failures == FAILURES_MAX) {
        drop(bans, ban);
        return;
    }
    if (!ban) {
        if (bans->table.count == BANS_MAX)
            drop(bans, LIST_FIRST(&bans->by_age, struct ban, by_age));
        ban = NEW(struct ban);
        ban->contact = *contact;
        table_add(&bans->table, keyed_hash(peer_id_span(&contact->peer)), ban);
    }
    ban->failed_ns = now_ns;
    ban->until_ns = now_ns + (bans->first_ban_ns << ban->failures++);
    list_move_to_end(&bans->by_age, &ban->by_age);
}

void bans_lift(struct bans *bans, const struct peer_id *peer)
{
    for (struct ban *ban; (ban = find(bans, peer));)
        drop(bans, ban);
}

bool bans_cover(const struct bans *bans, const struct contact *contact, int64_t now_ns)
{
    const struct ban *ban = find_exactly(bans, contact);
    return ban && ban->until_ns > now_ns;
}

bool bans_pick_for_retry(struct bans *bans, int64_t now_ns, struct contact *contact)
{
    LIST_EACH (ban, &bans->by_age, struct ban, by_age) {
        if (ban->until_ns <= now_ns) {
            *contact = ban->contact;
            list_move_to_end(&bans->by_age, &ban->by_age);
            return true;
        }
    }
    return false;
}

size_t bans_list_since(const struct bans *bans, int64_t since_ns, struct contact *contacts, size_t limit)
{
    size_t count = 0;
    for (const struct list *link = bans->by_age.previous; link != &bans->by_age && count < limit;
         link = link->previous) {
        const struct ban *ban = CONTAINER_OF(link, struct ban, by_age);
        if (ban->failed_ns >= since_ns)
            contacts[count++] = ban->contact;
    }
    return count;
}
