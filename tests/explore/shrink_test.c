// Tests that the explorer shrinks a failing scenario to a minimal one.
#include "sim/explore/shrink.h"

#include <criterion/criterion.h>

Test(shrink, only_what_the_failure_needs_is_left)
{
    struct buffer text = {0};
    buffer_print(&text, "workload = 'experts_trial'\nseed = 3\n\n[params]\nnum_peers = 6\nstorm = 20\n\n"
                        "[network]\nrtt = 0.1\n\n[[faults]]\nkind = 'restart'\nat = 2\ncount = 2\n\n"
                        "[[faults]]\nkind = 'partition'\nat = 4\npeers = '1'\n\n"
                        "[[faults]]\nkind = 'slow'\nduration = 5\ncount = 1\n");
    struct violation violation = {INVARIANT_RECOVERS};
    shrink(&text, &violation, 20);
    cr_assert_str_eq(buffer_text(&text),
                     "workload = 'experts_trial'\nseed = 3\n\n[params]\nnum_peers = 2\nstorm = 1\n\n"
                     "[[faults]]\nkind = 'partition'\npeers = '1'\n");
    cr_assert(strstr(violation.what.message, "peer 0 cannot"), "%s", violation.what.message);
    buffer_free(&text);
}
