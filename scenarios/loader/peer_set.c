#include "scenarios/loader/peer_set.h"

#include <ctype.h>
#include <stdlib.h>
#include <string.h>

void peer_set_add(struct peer_set *set, uint32_t first, uint32_t end)
{
    *ARRAY_APPEND(set->ranges) = (struct peer_range){first, end};
}

static bool take_number(const char **text, unsigned long *number)
{
    *text += strspn(*text, " ");
    if (!isdigit((unsigned char)**text))
        return false;
    char *end;
    *number = strtoul(*text, &end, 10);
    *text = end + strspn(end, " ");
    return true;
}

bool peer_set_parse(struct peer_set *set, const char *list, uint32_t peer_count, struct error *error)
{
    for (const char *next = list;; next++) {
        unsigned long first = 0, last;
        bool valid = take_number(&next, &first);
        last = first;
        if (valid && *next == '-') {
            next++;
            valid = take_number(&next, &last) && last >= first;
        }
        if (!valid || (*next && *next != ','))
            return FAIL(error, "\"%s\" is not a list of peers such as \"0, 5-9\"", list);
        if (last >= peer_count)
            return FAIL(error, "there is no peer %lu: they are numbered 0 to %u", last, peer_count - 1);
        peer_set_add(set, (uint32_t)first, (uint32_t)last + 1);
        if (!*next)
            return true;
    }
}

bool peer_set_has(const struct peer_set *set, uint32_t peer)
{
    for (size_t i = 0; i < set->ranges.count; i++)
        if (peer >= set->ranges.items[i].first && peer < set->ranges.items[i].end)
            return true;
    return false;
}

void peer_set_free(struct peer_set *set)
{
    free(set->ranges.items);
    *set = (struct peer_set){0};
}
