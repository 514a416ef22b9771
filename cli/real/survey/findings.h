// What a survey has learned of its machines and of the network between them. A figure is NAN until it is measured.
#pragma once

#include "cli/real/survey/messages.h"
#include "scenarios/loader/topology.h"

#define MACHINE_TEXT_BYTES 256
// Machines this near each other form a site, and are taken to share their paths to other sites.
#define SITE_ROUND_TRIP_S 2e-3

struct surveyed_machine {
    struct peer_id id; // has size 0 until it has said hello
    char name[MACHINE_TEXT_BYTES], description[MACHINE_TEXT_BYTES], boot_id[MACHINE_TEXT_BYTES];
    struct buffer addresses;
    bool is_present;
    struct error absence; // why it is not, as a sentence
    struct host_profile profile;
    double round_trips_s[SURVEY_MACHINES_MAX]; // to those that it can dial
    double uplink_bits_per_s, downlink_bits_per_s;
    size_t site;
};

// One direction between two sites, or the inside of one.
struct route {
    size_t from, to; // the two machines that stand for the sites
    unsigned connections;
    double one_bits_per_s, many_bits_per_s; // over one connection, and over `connections`
    // With several pairs of machines at once: what they carried, and what they could have if they shared nothing.
    double crowd_bits_per_s, unshared_bits_per_s;
};

struct findings {
    size_t machine_count, site_count;
    struct surveyed_machine machines[SURVEY_MACHINES_MAX];
    struct route routes[SURVEY_MACHINES_MAX][SURVEY_MACHINES_MAX]; // by the sites
};

struct findings *findings_create(size_t machine_count);
void findings_free(struct findings *findings);

// Fills a machine in from its hello. Returns false if that is malformed.
bool findings_take_hello(struct surveyed_machine *machine, const struct peer_id *id, const json_t *hello);
// Gives the profile to every process on that machine. Values that a scenario would refuse are left out.
void findings_take_profile(struct findings *findings, size_t machine, const json_t *profile);
// Numbers those that have the name of an earlier machine, or the reserved one.
void findings_make_names_unique(struct findings *findings, const char *reserved);
void findings_group_sites(struct findings *findings);
// Raises each machine's rates to what it has reached with a single partner, which may be a far but fast one.
void findings_raise_host_rates(struct findings *findings);

size_t findings_count_present(const struct findings *findings);
bool findings_same_host(const struct findings *findings, size_t a, size_t b);
bool findings_can_dial(const struct findings *findings, size_t from, size_t to);
bool findings_is_reachable(const struct findings *findings, size_t machine);
// Is NAN if neither can dial the other.
double findings_round_trip_s(const struct findings *findings, size_t a, size_t b);
// Lists the site's machines that are present, and returns their number.
size_t findings_list_site(const struct findings *findings, size_t site, size_t machines[SURVEY_MACHINES_MAX]);
