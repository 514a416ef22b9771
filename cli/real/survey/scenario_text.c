#include "cli/real/survey/scenario_text.h"

#include "base/samples.h"
#include "cli/real/calibrate/calibrate.h"
#include "scenarios/loader/sections.h"

// A rate below this share of another is held back by something else. A smaller gap may be noise.
#define HELD_BACK_SHARE 0.8
// The simulator's connection carries this many bytes in a round trip, over the root of the loss (docs/model.md).
#define LOSS_WINDOW_BYTES (1.22 * 1460)
#define LOSS_MAX 0.5
#define RATE_MIN_BITS_PER_S 1e3
#define LOOPBACK_RTT_S 50e-6

static struct short_text rate_text(double bits_per_s)
{
    return isnan(bits_per_s) ? (struct short_text){"unknown"}
                             : unit_format(UNIT_BITS_PER_S, fmax(bits_per_s, RATE_MIN_BITS_PER_S));
}

static void write_rate(struct buffer *text, const char *key, double bits_per_s)
{
    if (isnan(bits_per_s))
        buffer_print(text, "# The %s could not be measured.\n", key);
    else
        buffer_print(text, "%s = \"%s\"\n", key, rate_text(bits_per_s).text);
}

// A site has the name of its first machine. Returns NULL if all of its machines were lost.
static const char *site_name(const struct findings *findings, size_t site)
{
    size_t machines[SURVEY_MACHINES_MAX];
    return findings_list_site(findings, site, machines) ? findings->machines[machines[0]].name : NULL;
}

// Returns the median over the pairs of their machines, or NAN if no pair could connect.
static double site_round_trip_s(const struct findings *findings, size_t a, size_t b)
{
    size_t first[SURVEY_MACHINES_MAX], second[SURVEY_MACHINES_MAX];
    size_t first_count = findings_list_site(findings, a, first), second_count = findings_list_site(findings, b, second);
    struct samples samples = {0};
    for (size_t i = 0; i < first_count; i++)
        for (size_t j = 0; j < second_count; j++)
            if (!isnan(findings_round_trip_s(findings, first[i], second[j])))
                samples_add(&samples, findings_round_trip_s(findings, first[i], second[j]));
    double median_s = samples.values.count ? samples_median(&samples) : NAN;
    samples_free(&samples);
    return median_s;
}

static bool is_one_connection_slower(const struct route *route)
{
    return route->one_bits_per_s < HELD_BACK_SHARE * route->many_bits_per_s;
}

// A scenario has one window, so it is the most that any connection has carried in a round trip. That counts only if
// more connections carried more. Within a site they do so because of the processors, so those routes are left out.
static double write_window(const struct findings *findings, struct buffer *text)
{
    struct network_spec defaults = {0};
    struct error ignored;
    fields_read(NETWORK_FIELDS, NULL, &defaults, &ignored);
    double limited_bytes = 0, free_bytes = 0;
    for (size_t a = 0; a < findings->site_count; a++)
        for (size_t b = 0; b < findings->site_count; b++) {
            const struct route *route = &findings->routes[a][b];
            double *most = is_one_connection_slower(route) ? &limited_bytes : &free_bytes;
            *most = a == b ? *most : fmax(*most, route->one_bits_per_s / 8 * site_round_trip_s(findings, a, b));
        }
    bool is_found = limited_bytes > HELD_BACK_SHARE * free_bytes;
    double window_bytes =
        is_found ? fmin(fmax(limited_bytes, 4 * KIB), GIB) : fmin(fmax(free_bytes, defaults.tcp_window_bytes), GIB);
    buffer_print(text, "\n[network]\n# %s\ntcp_window = \"%.0f kB\"\n",
                 is_found ? "The most that one connection carried in a round trip, where several carried more."
                          : "No connection was seen to reach its window, so this is not a measured limit.",
                 window_bytes / 1e3);
    return window_bytes;
}

static void write_host(const struct findings *findings, const struct surveyed_machine *machine, const char *name,
                       struct buffer *text)
{
    buffer_print(text, "[[hosts]]\nname = ");
    toml_write_text(text, span_of_text(name));
    buffer_print(text, "\ncount = 1\nregion = ");
    toml_write_text(text, span_of_text(site_name(findings, machine->site)));
    buffer_print(text, "\n");
    write_rate(text, "uplink", machine->uplink_bits_per_s);
    write_rate(text, "downlink", machine->downlink_bits_per_s);
}

static void write_machine(const struct findings *findings, size_t index, struct buffer *text)
{
    const struct surveyed_machine *machine = &findings->machines[index];
    buffer_print(text, "\n# %s\n", machine->description);
    for (size_t i = 0; i < index; i++)
        if (findings->machines[i].is_present && !isnan(findings_round_trip_s(findings, index, i)))
            buffer_print(text, "#   %s from %s\n",
                         unit_format(UNIT_SECONDS, findings_round_trip_s(findings, index, i)).text,
                         findings->machines[i].name);
        else if (findings->machines[i].is_present)
            buffer_print(text, "#   no connection with %s\n", findings->machines[i].name);
    write_host(findings, machine, machine->name, text);
    if (index > 0 && !findings_is_reachable(findings, index))
        buffer_print(text, "reachable = false # the others could not dial it\n");
    buffer_print(text, "[hosts.profile]\n");
    if (isnan(machine->profile.io_bits_per_s))
        buffer_print(text, "# Its costs were not measured, and are those of the default host.\n");
    calibrate_write_profile(&machine->profile, text);
}

static void describe_route(const struct findings *findings, const struct route *route, struct buffer *text)
{
    if (route->connections == 0)
        return;
    buffer_print(text, "# %s to %s: %s over one connection, %s over %u", findings->machines[route->from].name,
                 findings->machines[route->to].name, rate_text(route->one_bits_per_s).text,
                 rate_text(route->many_bits_per_s).text, route->connections);
    if (!isnan(route->crowd_bits_per_s))
        buffer_print(text, ", %s from several machines at once", rate_text(route->crowd_bits_per_s).text);
    buffer_print(text, "\n");
}

static double path_bits_per_s(const struct route *route)
{
    return route->one_bits_per_s > route->many_bits_per_s ? route->one_bits_per_s : route->many_bits_per_s;
}

static bool is_path_slower_than_hosts(const struct findings *findings, const struct route *route)
{
    return path_bits_per_s(route) < HELD_BACK_SHARE * fmin(findings->machines[route->from].uplink_bits_per_s,
                                                           findings->machines[route->to].downlink_bits_per_s);
}

static bool is_shared(const struct route *route)
{
    return route->crowd_bits_per_s < HELD_BACK_SHARE * route->unshared_bits_per_s;
}

// It writes only the limits that the hosts' rates and the window do not explain.
static void write_limits(const struct findings *findings, const struct route *there, const struct route *back,
                         double round_trip_s, double window_bytes, struct buffer *text)
{
    if ((is_path_slower_than_hosts(findings, there) || is_path_slower_than_hosts(findings, back)) &&
        !isnan(there->many_bits_per_s + back->many_bits_per_s)) {
        write_rate(text, "throughput", path_bits_per_s(there));
        write_rate(text, "reverse_throughput", path_bits_per_s(back));
    }
    if (is_shared(there) || is_shared(back))
        write_rate(text, "bandwidth", there->crowd_bits_per_s + back->crowd_bits_per_s);
    const struct route *faster = back->one_bits_per_s > there->one_bits_per_s ? back : there;
    double carried_bytes = faster->one_bits_per_s / 8 * round_trip_s;
    if (is_one_connection_slower(faster) && carried_bytes < HELD_BACK_SHARE * window_bytes)
        buffer_print(text, "loss = %.3g # not counted: it gives one connection the rate that was measured\n",
                     fmin(pow(LOSS_WINDOW_BYTES / carried_bytes, 2), LOSS_MAX));
}

static void write_link(const struct findings *findings, size_t a, size_t b, double window_bytes, struct buffer *text)
{
    double round_trip_s = site_round_trip_s(findings, a, b);
    if (!site_name(findings, a) || !site_name(findings, b) || (a == b && a > 0 && isnan(round_trip_s)))
        return;
    buffer_print(text, "\n");
    describe_route(findings, &findings->routes[a][b], text);
    if (a != b)
        describe_route(findings, &findings->routes[b][a], text);
    if (isnan(round_trip_s)) {
        buffer_print(text, a == b ? "# Between the first machine and the root.\n"
                                  : "# Neither could dial the other. This is the way through the first machine.\n");
        round_trip_s =
            fmax(a == b ? 0 : site_round_trip_s(findings, a, 0) + site_round_trip_s(findings, 0, b), LOOPBACK_RTT_S);
    }
    buffer_print(text, "[[links]]\nbetween = [");
    toml_write_text(text, span_of_text(site_name(findings, a)));
    buffer_print(text, ", ");
    toml_write_text(text, span_of_text(site_name(findings, b)));
    buffer_print(text, "]\nrtt = \"%s\"\n", unit_format(UNIT_SECONDS, round_trip_s).text);
    if (a != b)
        write_limits(findings, &findings->routes[a][b], &findings->routes[b][a], round_trip_s, window_bytes, text);
}

void survey_write_scenario(const struct findings *findings, struct buffer *text)
{
    size_t present = findings_count_present(findings);
    buffer_print(
        text,
        "# %zu machines, as `real survey` measured them. Rates count payload, and a machine's own are the most\n"
        "# that the others could take from it or give to it. A region is a site: machines within %.0f ms.\n",
        present, SITE_ROUND_TRIP_S * 1e3);
    for (size_t i = 0; i < findings->machine_count; i++)
        if (!findings->machines[i].is_present)
            buffer_print(text, "# Left out: %s\n", findings->machines[i].absence.message);
    buffer_print(text,
                 "workload = \"averaging\"\n\n[params]\nnum_peers = %zu\ntarget_group_size = %zu\n"
                 "num_parameters = 10_000_000 # put your model's size here\n",
                 present, present);
    double window_bytes = write_window(findings, text);
    for (size_t i = 0; i < findings->machine_count; i++)
        if (findings->machines[i].is_present)
            write_machine(findings, i, text);
    buffer_print(text, "\n# The workload's last peer is the DHT's root, which averages nothing.\n");
    write_host(findings, findings->machines, ROOT_HOST_NAME, text);
    for (size_t a = 0; a < findings->site_count; a++)
        for (size_t b = a; b < findings->site_count; b++)
            write_link(findings, a, b, window_bytes, text);
}
