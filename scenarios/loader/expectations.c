// Reads and writes the [expect] table: conditions on metrics, such as ">= 0.99", that a run must meet.
#include "base/text.h"
#include "scenarios/loader/sections.h"
#include "scenarios/workloads/workload.h"

static bool find_metric(const struct workload *workload, struct expectation *expectation, const struct setting *setting,
                        struct error *error)
{
    expectation->metric = workload_metric(workload, setting->key);
    expectation->name = setting->key;
    if (expectation->metric)
        return true;
    struct suggestion suggestion = {.typed = setting->key};
    const struct metric_spec *lists[] = {workload->metrics, COMMON_METRICS};
    for (size_t i = 0; i < COUNT_OF(lists); i++)
        for (const struct metric_spec *metric = lists[i]; metric->name; metric++)
            suggestion_offer(&suggestion, span_of_text(metric->name));
    error_set(error, "%s: the %s workload has no metric \"%s\"", setting->origin, workload->name, setting->key);
    suggestion_append(&suggestion, "", error);
    return false;
}

static bool read_condition(struct expectation *expectation, const char *text, struct error *error)
{
    static const struct {
        const char *sign;
        bool below, equal, above;
    } SIGNS[] = {{">=", false, true, true}, {"≥", false, true, true},   {"<=", true, true, false},
                 {"≤", true, true, false},  {"==", false, true, false}, {"!=", true, false, true},
                 {">", false, false, true}, {"<", true, false, false},  {"=", false, true, false},
                 {"", false, true, false}};
    size_t i = 0;
    while (strncmp(text, SIGNS[i].sign, strlen(SIGNS[i].sign)) != 0)
        i++;
    expectation->text = text;
    expectation->below = SIGNS[i].below;
    expectation->equal = SIGNS[i].equal;
    expectation->above = SIGNS[i].above;
    if (unit_parse(expectation->metric->unit, text + strlen(SIGNS[i].sign), &expectation->bound, error))
        return true;
    error_append(error, "; an expectation is one of >=, >, <=, <, == and !=, and a value");
    return false;
}

bool expectations_read(struct scenario *scenario, const struct setting *root, struct error *error)
{
    const struct setting *table = setting_find(root, "expect");
    if (!setting_expect(table, SETTING_TABLE, error))
        return false;
    SETTING_EACH (setting, table) {
        struct expectation *expectation = ARRAY_APPEND(scenario->expectations);
        if (!find_metric(scenario->workload, expectation, setting, error) ||
            !setting_expect(setting, SETTING_SCALAR, error))
            return false;
        if (!read_condition(expectation, setting->text, error))
            return setting_blame(setting, error);
    }
    return true;
}

void expectations_write(const struct scenario *scenario, struct buffer *text)
{
    for (size_t i = 0; i < scenario->expectations.count; i++) {
        buffer_print(text, "%s%s = ", i ? "" : "\n[expect]\n", scenario->expectations.items[i].name);
        toml_write_text(text, span_of_text(scenario->expectations.items[i].text));
        buffer_append_byte(text, '\n');
    }
}
