#include "cli/real/survey/findings.h"

#include "net/real/addresses/address_text.h"
#include "scenarios/loader/sections.h"

#include <stdio.h>
#include <stdlib.h>
#include <strings.h>

// This leaves room for a number behind a name.
#define NAME_MAX_BYTES (MACHINE_TEXT_BYTES - 32)

struct findings *findings_create(size_t machine_count)
{
    struct findings *findings = NEW(struct findings);
    findings->machine_count = machine_count;
    for (size_t a = 0; a < machine_count; a++) {
        struct surveyed_machine *machine = &findings->machines[a];
        machine->uplink_bits_per_s = machine->downlink_bits_per_s = NAN;
        for (size_t b = 0; b < machine_count; b++) {
            machine->round_trips_s[b] = NAN;
            findings->routes[a][b] = (struct route){0, 0, 0, NAN, NAN, NAN, NAN};
        }
    }
    return findings;
}

void findings_free(struct findings *findings)
{
    for (size_t i = 0; findings && i < findings->machine_count; i++)
        buffer_free(&findings->machines[i].addresses);
    free(findings);
}

// The text is UTF-8, and is cut between characters. Control characters would break a comment or a terminal.
static void copy_text(char destination[MACHINE_TEXT_BYTES], const char *text)
{
    size_t size = strnlen(text, NAME_MAX_BYTES);
    while (size > 0 && ((uint8_t)text[size] & 0xc0) == 0x80)
        size--;
    memcpy(destination, text, size);
    destination[size] = '\0';
    for (size_t i = 0; i < size; i++)
        if ((uint8_t)text[i] < ' ' || text[i] == 0x7f)
            destination[i] = '?';
}

static void set_profile_key(struct host_profile *profile, const struct field *field, const json_t *value)
{
    struct host_profile changed = *profile;
    struct error ignored;
    if (json_is_number(value) && field_parse(field, format_exactly(json_number_value(value)).text, &changed, &ignored))
        *profile = changed;
}

bool findings_take_hello(struct surveyed_machine *machine, const struct peer_id *id, const json_t *hello)
{
    const char *name = json_text_at(hello, "name"), *description = json_text_at(hello, "machine");
    const char *boot_id = json_text_at(hello, "boot_id"), *addresses = json_text_at(hello, "addresses");
    struct error ignored;
    machine->addresses.size = 0;
    if (!name || !description || !boot_id || !addresses ||
        (*addresses && !address_list_parse(&machine->addresses, addresses, NULL, &ignored)))
        return false;
    machine->id = *id;
    copy_text(machine->name, *name ? name : "unnamed");
    copy_text(machine->description, description);
    copy_text(machine->boot_id, boot_id);
    fields_unset(PROFILE_FIELDS, &machine->profile);
    set_profile_key(&machine->profile, fields_find(PROFILE_FIELDS, "cores"), json_object_get(hello, "cores"));
    return true;
}

void findings_take_profile(struct findings *findings, size_t machine, const json_t *profile)
{
    for (size_t i = 0; i < findings->machine_count; i++)
        for (const struct field *field = PROFILE_FIELDS; field->name && findings_same_host(findings, i, machine);
             field++)
            set_profile_key(&findings->machines[i].profile, field, json_object_get(profile, field->name));
}

// A scenario's names are the same in any letter case.
static bool is_name_taken(const struct findings *findings, size_t machine, const char *reserved)
{
    const char *name = findings->machines[machine].name;
    for (size_t i = 0; i < machine; i++)
        if (strcasecmp(findings->machines[i].name, name) == 0)
            return true;
    return strcasecmp(name, reserved) == 0;
}

void findings_make_names_unique(struct findings *findings, const char *reserved)
{
    for (size_t i = 0; i < findings->machine_count; i++) {
        char *name = findings->machines[i].name;
        size_t size = strlen(name);
        for (unsigned number = 2; size > 0 && is_name_taken(findings, i, reserved); number++)
            snprintf(name + size, MACHINE_TEXT_BYTES - size, "-%u", number);
    }
}

void findings_group_sites(struct findings *findings)
{
    size_t founders[SURVEY_MACHINES_MAX] = {0};
    for (size_t i = 0; i < findings->machine_count; i++) {
        if (!findings->machines[i].is_present)
            continue;
        size_t site = 0;
        while (site < findings->site_count && !(findings_round_trip_s(findings, i, founders[site]) < SITE_ROUND_TRIP_S))
            site++;
        if (site == findings->site_count)
            founders[findings->site_count++] = i;
        findings->machines[i].site = site;
    }
}

void findings_raise_host_rates(struct findings *findings)
{
    for (size_t i = 0; i < findings->site_count * findings->site_count; i++) {
        const struct route *route = &findings->routes[i / findings->site_count][i % findings->site_count];
        struct surveyed_machine *from = &findings->machines[route->from], *to = &findings->machines[route->to];
        double bits_per_s = fmax(route->one_bits_per_s, route->many_bits_per_s);
        from->uplink_bits_per_s = fmax(from->uplink_bits_per_s, bits_per_s);
        to->downlink_bits_per_s = fmax(to->downlink_bits_per_s, bits_per_s);
    }
}

size_t findings_count_present(const struct findings *findings)
{
    size_t count = 0;
    for (size_t i = 0; i < findings->machine_count; i++)
        count += findings->machines[i].is_present;
    return count;
}

bool findings_same_host(const struct findings *findings, size_t a, size_t b)
{
    const struct surveyed_machine *first = &findings->machines[a], *second = &findings->machines[b];
    return a == b || (first->boot_id[0] && strcmp(first->boot_id, second->boot_id) == 0 &&
                      strcmp(first->description, second->description) == 0);
}

bool findings_can_dial(const struct findings *findings, size_t from, size_t to)
{
    return from != to && !isnan(findings->machines[from].round_trips_s[to]);
}

// Behind NAT, a machine can still be dialed from its own site, so the other sites decide.
bool findings_is_reachable(const struct findings *findings, size_t machine)
{
    bool has_strangers = false, is_dialed = false;
    for (size_t i = 0; i < findings->machine_count; i++) {
        bool is_stranger =
            findings->machines[i].is_present && findings->machines[i].site != findings->machines[machine].site;
        if (is_stranger && findings_can_dial(findings, i, machine))
            return true;
        has_strangers |= is_stranger;
        is_dialed |= findings_can_dial(findings, i, machine);
    }
    return is_dialed && !has_strangers;
}

double findings_round_trip_s(const struct findings *findings, size_t a, size_t b)
{
    return fmin(findings->machines[a].round_trips_s[b], findings->machines[b].round_trips_s[a]);
}

size_t findings_list_site(const struct findings *findings, size_t site, size_t machines[SURVEY_MACHINES_MAX])
{
    size_t count = 0;
    for (size_t i = 0; i < findings->machine_count; i++)
        if (findings->machines[i].is_present && findings->machines[i].site == site)
            machines[count++] = i;
    return count;
}
