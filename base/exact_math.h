// Deterministic exp and log, which give the same bits everywhere because they use only the four basic operations. The C
// library's results differ between processors, which would change a simulated run. The relative error is below 1e-13.
#pragma once

double exact_exp(double x);
// Requires x > 0.
double exact_log(double x);
