// hivemind uses SciPy's "interior-point" method: the homogeneous algorithm of Andersen and Andersen, "The MOSEK
// interior point optimizer for linear programming" (2000), with Mehrotra's corrector. This file follows the same
// iteration, in the paper's notation, on the standard form that SciPy's presolve leaves. For n members, of which m have
// a bandwidth:
//
//   minimize t, with all variables at least 0, subject to
//   (n - 2) / b[i] * w[i] - t + slack = -1 / b[i]    the m time rows
//   w[i] + slack = 1                                 the m bound rows
//   -sum(w) + slack = -1                             the sum row
//
// The variables are each row's slack, then w, then t. The structure makes an iteration linear in m.
#include "net/averaging/allreduce/stock_solver.h"

#include "base/arena.h"
#include "base/memory.h"
#include "base/random.h"

#include <math.h>
#include <stdlib.h>

// These four are SciPy's and hivemind's.
#define TOLERANCE 1e-8
#define STEP_SHARE 0.99995
#define CENTERING_MAX 0.1
#define BANDWIDTH_MIN 1e-9
// A run that takes longer has lost its way, and so may a stock member's.
#define ITERATIONS_MAX 60
// SciPy rejects a result that breaks a constraint by 3e-4.
#define VIOLATION_MAX 1e-4
// A stock member's rounding depends on its BLAS. To see what that may change, further runs disturb the normal equations
// by more than rounding does, and move the tolerance. The margin is a multiple of the farthest that they land.
#define NOISY_RUNS 8
#define NOISE 2e-15
#define TOLERANCE_NOISE 0.02
#define MARGIN_FACTOR 30
#define MARGIN_MIN 1e-13
// Where the last pivot shrinks to this share of its diagonal element, SciPy may turn to other ways of solving the
// equations. Those end elsewhere within the tolerance.
#define SINGULAR_PIVOT 1e-15
#define SINGULAR_MARGIN (3 * TOLERANCE)

struct point {
    double *x, *y, *z, tau, kappa;
};

struct solver {
    size_t members, rows, columns;
    double *slopes, *b, *c;
    struct point at, step;
    double *primal_residual, *dual_residual, gap_residual, mu;
    // The factors of A D A', where D is x / z. The bound rows are eliminated first. That leaves a diagonal plus a
    // constant for the time rows, so each column of their L has one value, and the sum row as a border.
    double *d, *bound_pivots, *time_pivots, *multipliers, *border, *solved_border, sum_pivot;
    double *p, *q, *complementarity, *scratch;
    double noise;
    bool was_singular;
    struct random random;
    struct arena arena;
};

static double dot(const double *a, const double *b, size_t count)
{
    double sum = 0;
    for (size_t i = 0; i < count; i++)
        sum += a[i] * b[i];
    return sum;
}

static void multiply(const struct solver *solver, const double *x, double *product)
{
    size_t m = solver->members;
    const double *w = x + solver->rows;
    product[2 * m] = x[2 * m];
    for (size_t i = 0; i < m; i++) {
        product[i] = solver->slopes[i] * w[i] - w[m] + x[i];
        product[m + i] = w[i] + x[m + i];
        product[2 * m] -= w[i];
    }
}

static void multiply_transposed(const struct solver *solver, const double *y, double *product)
{
    size_t m = solver->members;
    double *w = product + solver->rows;
    memcpy(product, y, solver->rows * sizeof *y);
    w[m] = 0;
    for (size_t i = 0; i < m; i++) {
        w[i] = solver->slopes[i] * y[i] + y[m + i] - y[2 * m];
        w[m] -= y[i];
    }
}

static double noise_of(struct solver *solver, double size)
{
    return size * solver->noise * (2 * random_fraction(&solver->random) - 1);
}

static void solve_time_rows(const struct solver *solver, double *values)
{
    double sum = 0;
    for (size_t i = 0; i < solver->members; i++) {
        values[i] -= sum;
        sum += solver->multipliers[i] * values[i];
    }
    sum = 0;
    for (size_t i = solver->members; i-- > 0;) {
        values[i] = values[i] / solver->time_pivots[i] - solver->multipliers[i] * sum;
        sum += values[i];
    }
}

static void factorize(struct solver *solver)
{
    size_t m = solver->members;
    double *d = solver->d, *d_w = d + solver->rows;
    for (size_t j = 0; j < solver->columns; j++)
        d[j] = solver->at.x[j] / solver->at.z[j];
    double constant = d_w[m], corner = d[2 * m], whole_corner = corner;
    for (size_t i = 0; i < m; i++) {
        double slope = solver->slopes[i], slack = d[m + i] + noise_of(solver, d_w[i] + d[m + i]);
        solver->bound_pivots[i] = d_w[i] + slack;
        double rest = d_w[i] * slack / solver->bound_pivots[i];
        double diagonal = slope * slope * rest + d[i] + noise_of(solver, slope * slope * d_w[i] + d[i] + d_w[m]);
        solver->time_pivots[i] = diagonal + constant;
        solver->multipliers[i] = constant / solver->time_pivots[i];
        constant = diagonal * solver->multipliers[i];
        solver->border[i] = solver->solved_border[i] = -slope * rest;
        corner += rest + noise_of(solver, d_w[i]);
        whole_corner += d_w[i];
    }
    solve_time_rows(solver, solver->solved_border);
    solver->sum_pivot = corner - dot(solver->border, solver->solved_border, m);
    solver->was_singular |= solver->noise == 0 && solver->sum_pivot < SINGULAR_PIVOT * whole_corner;
}

static void solve_normal_equations(const struct solver *solver, double *values)
{
    size_t m = solver->members;
    const double *d_w = solver->d + solver->rows;
    double *bounds = values + m, *sum = values + 2 * m;
    for (size_t i = 0; i < m; i++) {
        double moved = d_w[i] * bounds[i] / solver->bound_pivots[i];
        values[i] -= solver->slopes[i] * moved;
        *sum += moved;
    }
    *sum = (*sum - dot(solver->solved_border, values, m)) / solver->sum_pivot;
    solve_time_rows(solver, values);
    for (size_t i = 0; i < m; i++) {
        values[i] -= solver->solved_border[i] * *sum;
        bounds[i] = (bounds[i] - d_w[i] * (solver->slopes[i] * values[i] - *sum)) / solver->bound_pivots[i];
    }
}

// Solves -u / D + A'v = f and A u = g. On entry, `u` holds f and `v` holds g.
static void solve_augmented(struct solver *solver, double *u, double *v)
{
    double *columns = solver->scratch, *rows = columns + solver->columns;
    for (size_t j = 0; j < solver->columns; j++)
        columns[j] = solver->d[j] * u[j];
    multiply(solver, columns, rows);
    for (size_t i = 0; i < solver->rows; i++)
        v[i] += rows[i] + noise_of(solver, rows[i]);
    solve_normal_equations(solver, v);
    multiply_transposed(solver, v, columns);
    for (size_t j = 0; j < solver->columns; j++)
        u[j] = solver->d[j] * (columns[j] - u[j] + noise_of(solver, columns[j]));
}

// Newton's step towards the point of the central path at gamma * mu. It corrects for the second-order error of the
// step that it replaces.
static void find_step(struct solver *solver, double gamma)
{
    const struct point *at = &solver->at;
    struct point *step = &solver->step;
    size_t rows = solver->rows, columns = solver->columns;
    double eta = 1 - gamma, target = gamma * solver->mu;
    for (size_t j = 0; j < columns; j++) {
        solver->complementarity[j] = target - at->x[j] * at->z[j] - step->x[j] * step->z[j];
        step->x[j] = eta * solver->dual_residual[j] - solver->complementarity[j] / at->x[j];
    }
    for (size_t i = 0; i < rows; i++)
        step->y[i] = eta * solver->primal_residual[i];
    solve_augmented(solver, step->x, step->y);
    double product = target - at->tau * at->kappa - step->tau * step->kappa;
    step->tau =
        (eta * solver->gap_residual + product / at->tau + step->x[columns - 1] - dot(solver->b, step->y, rows)) /
        (at->kappa / at->tau - solver->p[columns - 1] + dot(solver->b, solver->q, rows));
    step->kappa = (product - at->kappa * step->tau) / at->tau;
    for (size_t i = 0; i < rows; i++)
        step->y[i] += solver->q[i] * step->tau;
    for (size_t j = 0; j < columns; j++) {
        step->x[j] += solver->p[j] * step->tau;
        step->z[j] = (solver->complementarity[j] - at->z[j] * step->x[j]) / at->x[j];
    }
}

// That share of the way to where a variable would reach 0, but at most the whole step.
static double step_length(const struct solver *solver, double share)
{
    const struct point *at = &solver->at, *step = &solver->step;
    double steepest = fmax(-step->tau / at->tau, -step->kappa / at->kappa);
    for (size_t j = 0; j < solver->columns; j++)
        steepest = fmax(steepest, fmax(-step->x[j] / at->x[j], -step->z[j] / at->z[j]));
    return steepest > share ? share / steepest : 1;
}

static void iterate(struct solver *solver)
{
    struct point *at = &solver->at, *step = &solver->step;
    factorize(solver);
    memcpy(solver->p, solver->c, solver->columns * sizeof(double));
    memcpy(solver->q, solver->b, solver->rows * sizeof(double));
    solve_augmented(solver, solver->p, solver->q);
    memset(step->x, 0, solver->columns * sizeof(double));
    step->tau = 0;
    find_step(solver, 0);
    double shortfall = 1 - step_length(solver, 1);
    find_step(solver, shortfall * shortfall * fmin(CENTERING_MAX, shortfall));
    double length = step_length(solver, STEP_SHARE);
    for (size_t j = 0; j < solver->columns; j++) {
        at->x[j] += length * step->x[j];
        at->z[j] += length * step->z[j];
    }
    for (size_t i = 0; i < solver->rows; i++)
        at->y[i] += length * step->y[i];
    at->tau += length * step->tau;
    at->kappa += length * step->kappa;
}

struct distances {
    double primal, dual, objective;
};

static struct distances update_residuals(struct solver *solver)
{
    const struct point *at = &solver->at;
    double *primal = solver->primal_residual, *dual = solver->dual_residual;
    multiply(solver, at->x, primal);
    for (size_t i = 0; i < solver->rows; i++)
        primal[i] = solver->b[i] * at->tau - primal[i];
    multiply_transposed(solver, at->y, dual);
    for (size_t j = 0; j < solver->columns; j++)
        dual[j] = solver->c[j] * at->tau - dual[j] - at->z[j];
    double bound = dot(solver->b, at->y, solver->rows), gap = at->x[solver->columns - 1] - bound;
    solver->gap_residual = gap + at->kappa;
    solver->mu = (dot(at->x, at->z, solver->columns) + at->tau * at->kappa) / (double)(solver->columns + 1);
    return (struct distances){sqrt(dot(primal, primal, solver->rows)), sqrt(dot(dual, dual, solver->columns)),
                              fabs(gap) / (at->tau + fabs(bound))};
}

static bool is_feasible(const struct solver *solver)
{
    bool holds = true;
    for (size_t i = 0; i < solver->rows; i++)
        holds &= (solver->at.x[i] + solver->primal_residual[i]) / solver->at.tau > -VIOLATION_MAX;
    return holds;
}

// False if it does not reach a solution.
static bool run(struct solver *solver, double tolerance)
{
    struct point *at = &solver->at;
    for (size_t j = 0; j < solver->columns; j++)
        at->x[j] = at->z[j] = 1;
    memset(at->y, 0, solver->rows * sizeof(double));
    at->tau = at->kappa = 1;
    struct distances first = update_residuals(solver);
    for (unsigned i = 0; i < ITERATIONS_MAX; i++) {
        iterate(solver);
        struct distances now = update_residuals(solver);
        // With a tau this small, SciPy may take the program for infeasible.
        if (!(at->tau > tolerance * fmax(1, at->kappa)))
            return false;
        if (now.primal <= tolerance * fmax(1, first.primal) && now.dual <= tolerance * fmax(1, first.dual) &&
            now.objective <= tolerance)
            return is_feasible(solver);
    }
    return false;
}

static void solver_init(struct solver *solver, const double *bandwidths, size_t count)
{
    size_t m = 0;
    for (size_t i = 0; i < count; i++)
        m += bandwidths[i] > 0;
    *solver = (struct solver){.members = m, .rows = 2 * m + 1, .columns = 3 * m + 2};
    double **vectors[] = {&solver->slopes,
                          &solver->b,
                          &solver->c,
                          &solver->at.x,
                          &solver->at.y,
                          &solver->at.z,
                          &solver->step.x,
                          &solver->step.y,
                          &solver->step.z,
                          &solver->primal_residual,
                          &solver->dual_residual,
                          &solver->d,
                          &solver->bound_pivots,
                          &solver->time_pivots,
                          &solver->multipliers,
                          &solver->border,
                          &solver->solved_border,
                          &solver->p,
                          &solver->q,
                          &solver->complementarity};
    for (size_t i = 0; i < COUNT_OF(vectors); i++)
        *vectors[i] = ARENA_ARRAY(&solver->arena, double, solver->columns);
    solver->scratch = ARENA_ARRAY(&solver->arena, double, solver->columns + solver->rows);
    for (size_t i = 0, row = 0; i < count; i++) {
        if (bandwidths[i] > 0) {
            solver->slopes[row] = ((double)count - 2) / fmax(bandwidths[i], BANDWIDTH_MIN);
            solver->b[row] = -1 / bandwidths[i];
            solver->b[m + row++] = 1;
        }
    }
    solver->b[2 * m] = -1;
    solver->c[solver->columns - 1] = 1;
}

double stock_solver_predict(const double *bandwidths, size_t count, double *scores)
{
    struct solver solver;
    solver_init(&solver, bandwidths, count);
    double spread = 0;
    for (unsigned pass = 0; pass <= NOISY_RUNS && isfinite(spread); pass++) {
        solver.noise = pass ? NOISE : 0;
        bool is_solved = run(&solver, TOLERANCE * (pass == 0  ? 1
                                                   : pass % 2 ? 1 + TOLERANCE_NOISE
                                                              : 1 - TOLERANCE_NOISE));
        const double *w = solver.at.x + solver.rows;
        for (size_t i = 0; i < count; i++) {
            double score = bandwidths[i] > 0 ? *w++ / solver.at.tau : 0;
            scores[i] = pass ? scores[i] : score;
            spread = is_solved ? fmax(spread, fabs(score - scores[i])) : INFINITY;
        }
    }
    arena_free(&solver.arena);
    return MARGIN_FACTOR * spread + (solver.was_singular ? SINGULAR_MARGIN : MARGIN_MIN);
}
