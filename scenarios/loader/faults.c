// Reads and writes the keys of [[faults]]. scenarios/runner/faults.c injects the faults.
#include "base/text.h"
#include "scenarios/loader/sections.h"
#include "scenarios/workloads/workload.h"

#include <strings.h>

#define RESTART_DOWNTIME_S 1.0
#define CHURN_DOWNTIME_S 30.0
#define SLOW_FACTOR 10.0

#define F struct fault_spec
const struct field FAULT_FIELDS[] = {
    {TYPED_FIELD("kind", FIELD_CHOICE, F, kind), .choices = FAULT_KINDS},
    {"phase", FIELD_OTHER},
    {QUANTITY_FIELD("at", F, at_s, UNIT_SECONDS), .fallback = "0"},
    {QUANTITY_FIELD("duration", F, duration_s, UNIT_SECONDS), .endless = true},
    {TYPED_FIELD("hosts", FIELD_TEXT, F, hosts)},
    {TYPED_FIELD("peers", FIELD_TEXT, F, peers)},
    {COUNT_FIELD("count", F, count)},
    {QUANTITY_FIELD("share", F, share, UNIT_FRACTION)},
    {TYPED_FIELD("other_hosts", FIELD_TEXT, F, other_hosts)},
    {TYPED_FIELD("one_way", FIELD_BOOL, F, one_way)},
    {QUANTITY_FIELD("factor", F, factor, UNIT_NUMBER), .least = 1, .most = 1e6},
    {QUANTITY_FIELD("rate", F, rate_per_s, UNIT_PER_S), .least = 1e-7, .most = 1e6},
    {QUANTITY_FIELD("downtime", F, downtime_s, UNIT_SECONDS), .endless = true},
    {"trace", FIELD_OTHER},
    {QUANTITY_FIELD("speedup", F, speedup, UNIT_NUMBER), .least = 0.1, .most = 1e9},
    {TYPED_FIELD("silent", FIELD_BOOL, F, silent)},
    {0},
};
#undef F

static const struct {
    const char *keys;
    enum fault_kind kind;
} OWN_KEYS[] = {
    {"other_hosts|one_way", FAULT_PARTITION},
    {"factor", FAULT_SLOW},
    {"rate|downtime|trace|speedup|silent", FAULT_CHURN},
};

// Returns the one fault kind that accepts this key, or -1 if every kind does.
static int owner_of(const char *key)
{
    for (size_t i = 0; i < COUNT_OF(OWN_KEYS); i++)
        if (text_choice_index(OWN_KEYS[i].keys, key) >= 0)
            return (int)OWN_KEYS[i].kind;
    return -1;
}

// Adds the peers of the host group or the region of that name.
static bool add_hosts(const struct topology *topology, struct peer_set *set, const struct setting *name,
                      struct error *error)
{
    struct suggestion suggestion = {.typed = name->text};
    for (int by_region = 0; by_region < 2; by_region++) {
        bool found = false;
        for (size_t i = 0; i < topology->groups.count; i++) {
            const struct host_group *group = &topology->groups.items[i];
            const char *own = by_region ? group->region_name : group->name;
            if (own && strcasecmp(own, name->text) == 0) {
                peer_set_add(set, group->first_peer, group->first_peer + (uint32_t)group->count);
                found = true;
            } else if (own) {
                suggestion_offer(&suggestion, span_of_text(own));
            }
        }
        if (found)
            return true;
    }
    error_set(error, "there is no host group or region \"%s\"", name->text);
    suggestion_append(&suggestion, "", error);
    return setting_blame(name, error);
}

static bool read_victims(const struct scenario *scenario, struct fault_spec *fault, const struct setting *table,
                         struct error *error)
{
    if (fault->count != UNSET_COUNT && !isnan(fault->share))
        return FAIL_AT(table, error, "a fault has either a count or a share, not both");
    if (fault->count != UNSET_COUNT && fault->count > scenario->peer_count)
        return FAIL_AT(setting_find(table, "count"), error, "%.0f is out of range: the run has %u peers",
                       (double)fault->count, scenario->peer_count);
    if (fault->kind != FAULT_CHURN && !fault->hosts && !fault->peers && fault->count == UNSET_COUNT &&
        isnan(fault->share))
        return FAIL_AT(table, error, "this fault strikes nobody: give it a share, a count, hosts or peers");
    if (fault->peers && !peer_set_parse(&fault->named, fault->peers, scenario->peer_count, error))
        return setting_blame(setting_find(table, "peers"), error);
    return (!fault->hosts || add_hosts(&scenario->topology, &fault->named, setting_find(table, "hosts"), error)) &&
           (!fault->other_hosts ||
            add_hosts(&scenario->topology, &fault->others, setting_find(table, "other_hosts"), error));
}

static bool read_churn(struct scenario *scenario, struct fault_spec *fault, const struct setting *table,
                       struct error *error)
{
    const struct setting *trace = setting_find(table, "trace");
    if (!trace == (bool)isnan(fault->rate_per_s))
        return FAIL_AT(table, error, "churn needs either a rate or a trace");
    const struct setting *misplaced = setting_find(table, trace ? "downtime" : "speedup");
    if (misplaced)
        return FAIL_AT(misplaced, error, "this applies to churn from a %s only", trace ? "rate" : "trace");
    if (trace && isnan(fault->speedup))
        fault->speedup = 1;
    if (!trace && isnan(fault->downtime_s))
        fault->downtime_s = CHURN_DOWNTIME_S;
    return !trace || churn_trace_read(&scenario->arena, fault, trace, error);
}

static bool read_fault(struct scenario *scenario, struct fault_spec *fault, const struct setting *table,
                       struct error *error)
{
    const struct setting *phase = setting_find(table, "phase");
    if (!fields_read(FAULT_FIELDS, table, fault, error) || !setting_expect(phase, SETTING_SCALAR, error))
        return false;
    if (!setting_find(table, "kind"))
        return FAIL_AT(table, error, "a fault needs a kind: crash, freeze, restart, partition, slow or churn");
    if (phase && !text_choose(scenario->workload->phases, phase->text, &fault->phase, error))
        return setting_blame(phase, error);
    SETTING_EACH (setting, table) {
        int owner = owner_of(fields_find(FAULT_FIELDS, setting->key)->name);
        struct span name = text_choice_at(FAULT_KINDS, MAX(owner, 0));
        if (owner >= 0 && owner != fault->kind)
            return FAIL_AT(setting, error, "this applies to a fault of the kind %.*s only", (int)name.size, name.data);
    }
    if (isnan(fault->duration_s))
        fault->duration_s = fault->kind == FAULT_RESTART ? RESTART_DOWNTIME_S : INFINITY;
    if (fault->kind == FAULT_SLOW && isnan(fault->factor))
        fault->factor = SLOW_FACTOR;
    return read_victims(scenario, fault, table, error) &&
           (fault->kind != FAULT_CHURN || read_churn(scenario, fault, table, error));
}

bool faults_read(struct scenario *scenario, const struct setting *root, struct error *error)
{
    const struct setting *list = setting_find(root, "faults");
    if (!setting_expect(list, SETTING_LIST, error))
        return false;
    SETTING_EACH (table, list) {
        struct fault_spec *fault = ARRAY_APPEND(scenario->faults);
        *fault = (struct fault_spec){.origin = table->origin, .phase = 1};
        fields_unset(FAULT_FIELDS, fault);
        if (!read_fault(scenario, fault, table, error))
            return false;
    }
    return true;
}

void faults_write(const struct scenario *scenario, struct buffer *text)
{
    for (size_t i = 0; i < scenario->faults.count; i++) {
        const struct fault_spec *fault = &scenario->faults.items[i];
        struct span phase = text_choice_at(scenario->workload->phases, fault->phase);
        buffer_print(text, "\n[[faults]]\nphase = \"%.*s\"\n", (int)phase.size, phase.data);
        for (const struct field *field = FAULT_FIELDS; field->name; field++)
            if (owner_of(field->name) < 0 || owner_of(field->name) == fault->kind)
                fields_write((struct field[]){*field, {0}}, fault, "\n", text);
        if (fault->trace.count)
            churn_trace_write(fault, text);
    }
}
