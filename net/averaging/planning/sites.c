#include "net/averaging/planning/sites.h"

#include <math.h>
#include <stdlib.h>

// Two round trips are alike if they differ by less than this share of the longer one, and this much besides.
#define ROUND_TRIP_TOLERANCE 0.15
#define ROUND_TRIP_NOISE_S 0.002

// A home link adds up to this much to all round trips of its member.
#define ACCESS_DELAY_MAX_S 0.025
#define ACCESS_SAMPLES_MIN 4
// Where samples differ, even the shortest may have met a queue of this many times their spread.
#define SPREAD_FACTOR 2

// What a round trip may be without other traffic.
struct interval {
    double least_s, most_s; // both are 0 if it was not measured
};

struct site_search {
    struct network_map *map;
    const struct survey_data *data;
    const struct pair_evidence *evidence;
    struct interval round_trips[MAP_MEMBERS_MAX][MAP_MEMBERS_MAX];
};

// A round trip that is longer than a detour through some third member has met a queue.
static struct interval bound_round_trip(const struct survey_data *data, size_t member, size_t other)
{
    double most_s = survey_round_trip_s(data, member, other);
    double spread_s =
        MAX(data->members[member]->round_trip_spreads[other], data->members[other]->round_trip_spreads[member]);
    double least_s = most_s - SPREAD_FACTOR * spread_s;
    for (size_t third = 0; third < data->member_count; third++) {
        double first_s = survey_round_trip_s(data, member, third), second_s = survey_round_trip_s(data, third, other);
        most_s = first_s > 0 && second_s > 0 ? MIN(most_s, first_s + second_s) : most_s;
    }
    return (struct interval){MIN(least_s, most_s), most_s};
}

static struct interval shifted(struct interval interval, double added_s)
{
    return interval.most_s > 0 ? (struct interval){interval.least_s + added_s, interval.most_s + added_s}
                               : (struct interval){0};
}

// Up to 1 unless the first is clearly the longer one.
static double excess(struct interval longer, struct interval shorter)
{
    return shorter.most_s > 0
               ? MAX(longer.least_s - shorter.most_s, 0) / (ROUND_TRIP_TOLERANCE * longer.most_s + ROUND_TRIP_NOISE_S)
               : 0;
}

static int by_value(const void *a, const void *b)
{
    return (*(const double *)a > *(const double *)b) - (*(const double *)a < *(const double *)b);
}

// How much the member's own link adds to its round trips, beyond what the other's does.
static double access_difference_s(const struct survey_data *data, size_t member, size_t other)
{
    double differences_s[MAP_MEMBERS_MAX];
    size_t count = 0;
    for (size_t third = 0; third < data->member_count; third++) {
        double own_s = survey_round_trip_s(data, member, third), other_s = survey_round_trip_s(data, other, third);
        if (third != member && third != other && own_s > 0 && other_s > 0)
            differences_s[count++] = own_s - other_s;
    }
    qsort(differences_s, count, sizeof *differences_s, by_value);
    // With few others, a path of its own would pass for such a difference.
    return count >= ACCESS_SAMPLES_MIN ? MIN(MAX(differences_s[count / 2], -ACCESS_DELAY_MAX_S), ACCESS_DELAY_MAX_S)
                                       : 0;
}

// But for their own links, the members of a site are equally far from any third one, and nobody is nearer to them than
// they are to each other.
static double distance(const struct site_search *search, size_t member, size_t other)
{
    const struct survey_data *data = search->data;
    double access_s = access_difference_s(data, member, other), worst = 0;
    struct interval between = shifted(search->round_trips[member][other], -2 * ACCESS_DELAY_MAX_S);
    for (size_t third = 0; third < data->member_count; third++) {
        if (third == member || third == other)
            continue;
        struct interval own = shifted(search->round_trips[member][third], MAX(-access_s, 0));
        struct interval others = shifted(search->round_trips[other][third], MAX(access_s, 0));
        worst = MAX(worst, MAX(excess(own, others), excess(others, own)));
        if (between.least_s > 0)
            worst = MAX(worst, MAX(excess(between, own), excess(between, others)));
    }
    return worst;
}

static double top_rate(const struct pair_evidence *evidence, size_t member, size_t member_count)
{
    double top = 0;
    for (size_t other = 0; other < member_count; other++)
        top = MAX(top, evidence->bytes_per_s[member][other]);
    return top;
}

// Reducers come first, since everybody has measured them. Fast members come before slow ones, whose flows say less.
static void order_members(const struct survey_data *data, const struct pair_evidence *evidence, size_t *order)
{
    double rates[MAP_MEMBERS_MAX];
    const bool *may_reduce = data->roles->may_reduce;
    for (size_t i = 0; i < data->member_count; i++) {
        rates[i] = top_rate(evidence, i, data->member_count);
        size_t place = i;
        for (; place > 0; place--) {
            size_t before = order[place - 1];
            if (may_reduce[before] != may_reduce[i] ? may_reduce[before] : rates[before] >= rates[i])
                break;
            order[place] = before;
        }
        order[place] = i;
    }
}

struct fit {
    double misfit;      // up to 1 if the member may be in that site
    double bytes_per_s; // its fastest flow with the site's members
};

// `placed` are the members that have a site so far, and the first in each site stands for its round trips.
static struct fit fit_of(const struct site_search *search, size_t member, size_t site, const size_t *placed,
                         size_t placed_count)
{
    const struct pair_evidence *evidence = search->evidence;
    struct fit fit = {-1};
    double apart = 0, measured = 0;
    for (size_t i = 0; i < placed_count; i++) {
        size_t other = placed[i];
        if (search->map->members[other].site != site)
            continue;
        if (fit.misfit < 0)
            fit.misfit = distance(search, member, other);
        apart += evidence->are_apart[member][other];
        measured += evidence->bytes_per_s[member][other] > 0 || evidence->are_apart[member][other];
        fit.bytes_per_s = MAX(fit.bytes_per_s, evidence->bytes_per_s[member][other]);
    }
    // Where half of its flows into the site were held back on the way, that is no noise.
    fit.misfit = MAX(fit.misfit, 2 * apart >= measured && apart > 0 ? 1 + apart / measured : 0);
    return fit;
}

static bool is_better(struct fit fit, struct fit other)
{
    if (fit.misfit > 1 || other.misfit > 1 || fit.bytes_per_s == other.bytes_per_s)
        return fit.misfit < other.misfit;
    return fit.bytes_per_s > other.bytes_per_s;
}

void sites_find(struct network_map *map, const struct survey_data *data, const struct pair_evidence *evidence)
{
    size_t order[MAP_MEMBERS_MAX];
    order_members(data, evidence, order);
    struct site_search *search = NEW(struct site_search);
    search->map = map;
    search->data = data;
    search->evidence = evidence;
    for (size_t i = 0; i < data->member_count; i++)
        for (size_t j = 0; j < i; j++)
            if (!map_is_relayed(map, i, j)) // the detour says nothing of where the two are
                search->round_trips[i][j] = search->round_trips[j][i] = bound_round_trip(data, i, j);
    map->site_count = 0;
    for (size_t i = 0; i < data->member_count; i++) {
        struct fit best = {INFINITY};
        size_t best_site = 0;
        for (size_t site = 0; site < map->site_count; site++) {
            struct fit fit = fit_of(search, order[i], site, order, i);
            best_site = is_better(fit, best) ? site : best_site;
            best = best_site == site ? fit : best;
        }
        if (best.misfit > 1 && map->site_count < MAP_SITES_MAX)
            best_site = map->site_count++;
        map->members[order[i]].site = (uint8_t)best_site;
    }
    free(search);
}
