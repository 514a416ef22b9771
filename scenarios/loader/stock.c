// Applies `stock = true`, which gives a scenario hivemind's settings and measured costs.
#include "scenarios/loader/sections.h"
#include "scenarios/workloads/workload.h"

#define STOCK_PROFILE "hivemind-t4"

bool stock_set_params(struct scenario *scenario, struct setting *root, struct error *error)
{
    const struct stock_param *param = scenario->workload->stock_params;
    if (!scenario->stock)
        return true;
    if (!param)
        return FAIL_AT(setting_find(root, "stock"), error,
                       "hivemind's costs are known for the averaging and training workloads only, and this is %s",
                       scenario->workload->name);
    const struct setting *table = setting_find(root, "params");
    if (!setting_expect(table, SETTING_TABLE, error))
        return false;
    for (; param->key; param++)
        if ((param->is_fixed || !setting_find(table, param->key)) &&
            !setting_override(&scenario->arena, root, arena_print(&scenario->arena, "params.%s", param->key),
                              param->value, setting_find(root, "stock")->origin, error))
            return false;
    return true;
}

// The host keeps its own cores and devices. What stock's software costs on it comes from the fitted profile.
bool stock_set_costs(struct scenario *scenario, struct error *error)
{
    struct host_profile stock;
    if (!scenario->stock)
        return true;
    if (!profile_read(&scenario->arena, &stock, &(struct setting){SETTING_SCALAR, .text = STOCK_PROFILE}, error))
        return false;
    for (size_t i = 0; i < scenario->topology.groups.count; i++) {
        struct host_profile *profile = &scenario->topology.groups.items[i].profile;
        profile->io_threads = stock.io_threads;
        profile->io_bits_per_s = stock.io_bits_per_s;
        profile->staging_bits_per_s = stock.staging_bits_per_s;
        profile->staging_s = stock.staging_s;
        profile->stream_s = stock.stream_s;
    }
    return true;
}
