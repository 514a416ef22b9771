#include "compute/gate.h"

#include "base/exact_math.h"
#include "base/memory.h"
#include "compute/optimizer.h"

#include <math.h>
#include <stdlib.h>

#define GRID_MAX_CELLS 1e9

bool grid_parse(struct expert_grid *grid, const char *text, struct error *error)
{
    double cells = 1;
    *grid = (struct expert_grid){0};
    for (const char *rest = text; *rest && grid->axes < GRID_MAX_AXES;) {
        char *end;
        unsigned long size = strtoul(rest, &end, 10);
        cells *= (double)size;
        if (size == 0 || size > UINT16_MAX || cells > GRID_MAX_CELLS)
            break;
        grid->sizes[grid->axes++] = (uint32_t)size;
        if (!*end)
            return true;
        rest = end + strspn(end, " xX,");
    }
    return FAIL(error, "\"%s\" is not a grid, such as \"4x4\": that is up to %d sizes from 1 to %d", text,
                GRID_MAX_AXES, UINT16_MAX);
}

size_t grid_scores(const struct expert_grid *grid)
{
    size_t count = 0;
    for (size_t axis = 0; axis < grid->axes; axis++)
        count += grid->sizes[axis];
    return count;
}

size_t grid_cells(const struct expert_grid *grid)
{
    size_t count = 1;
    for (size_t axis = 0; axis < grid->axes; axis++)
        count *= grid->sizes[axis];
    return count;
}

// Within the loop, `first` is the index of the axis's first score.
#define EACH_AXIS(grid) for (size_t axis = 0, first = 0; axis < (grid)->axes; first += (grid)->sizes[axis++])

static size_t weight_count(const struct gate *gate)
{
    return grid_scores(&gate->spec.grid) * (gate->spec.width + 1);
}

void gate_init(struct gate *gate, const struct gate_spec *spec)
{
    *gate = (struct gate){*spec, .random = random_stream(spec->seed, "gate", 0)};
    size_t count = weight_count(gate);
    gate->weights = NEW_ARRAY(float, 4 * count + grid_scores(&spec->grid));
    gate->gradients = gate->weights + count;
    gate->first_moments = gate->gradients + count;
    gate->second_moments = gate->first_moments + count;
    gate->utilization = gate->second_moments + count;
    random_floats(&gate->random, gate->weights, count, (float)(1 / sqrt((double)spec->width)));
    EACH_AXIS (&spec->grid)
        for (size_t i = 0; i < spec->grid.sizes[axis]; i++)
            gate->utilization[first + i] = 1.0F / (float)spec->grid.sizes[axis];
}

void gate_free(struct gate *gate)
{
    free(gate->weights);
}

static double dot(const float *a, const float *b, size_t count)
{
    double sum = 0;
    for (size_t i = 0; i < count; i++)
        sum += (double)a[i] * b[i];
    return sum;
}

static void add_scaled(float *sum, const float *values, double factor, size_t count)
{
    for (size_t i = 0; i < count; i++)
        sum[i] += (float)(factor * values[i]);
}

static void softmax(float *probabilities, const float *scores, size_t count)
{
    double largest = -INFINITY, sum = 0;
    for (size_t i = 0; i < count; i++)
        largest = MAX(largest, scores[i]);
    for (size_t i = 0; i < count && isfinite(largest); i++)
        sum += exact_exp(scores[i] - largest);
    for (size_t i = 0; i < count; i++)
        probabilities[i] = sum > 0 ? (float)(exact_exp(scores[i] - largest) / sum) : 0;
}

static void gate_input(const struct gate *gate, const struct gate_pass *pass, size_t row, float *input)
{
    for (size_t i = 0, place = row * gate->spec.width; i < gate->spec.width; i++, place++)
        input[i] = pass->inputs[place] * (pass->noise ? 1 + pass->noise[place] : 1);
}

void gate_score(struct gate *gate, struct gate_pass *pass, const float *inputs, size_t rows, bool trains)
{
    const struct gate_spec *spec = &gate->spec;
    size_t width = spec->width, scores = grid_scores(&spec->grid);
    bool is_noisy = trains && spec->is_switch;
    *pass = (struct gate_pass){
        rows, duplicate(inputs, rows * width * sizeof *inputs), .scores = NEW_ARRAY(float, rows *scores),
        .probabilities = NEW_ARRAY(float, rows *scores), .outputs = NEW_ARRAY(float, rows *width)};
    if (is_noisy && spec->jitter > 0)
        random_floats(&gate->random, pass->noise = NEW_ARRAY(float, rows *width), rows * width, (float)spec->jitter);
    float *input = NEW_ARRAY(float, width), *bias = duplicate(gate->weights + scores * width, scores * sizeof *bias);
    for (size_t i = 0; is_noisy && i < scores; i++)
        bias[i] = random_fraction(&gate->random) < spec->grid_keep_rate ? bias[i] : -INFINITY;
    for (size_t row = 0; row < rows; row++) {
        gate_input(gate, pass, row, input);
        for (size_t i = 0; i < scores; i++)
            pass->scores[row * scores + i] = (float)(dot(input, gate->weights + i * width, width) + bias[i]);
        EACH_AXIS (&spec->grid)
            softmax(pass->probabilities + row * scores + first, pass->scores + row * scores + first,
                    spec->grid.sizes[axis]);
    }
    free(input);
    free(bias);
}

// Sets the weights of one row's routes. A Switch uses the product of a route's probabilities, and a mixture the softmax
// of the summed scores over the routes that were answered.
static void weigh(const struct gate *gate, const struct gate_pass *pass, struct route *routes, size_t count)
{
    const struct expert_grid *grid = &gate->spec.grid;
    size_t start = routes->row * grid_scores(grid);
    double largest = -INFINITY, sum = 0;
    for (struct route *route = routes; route < routes + count; route++) {
        double logit = 0, product = 1;
        EACH_AXIS (grid) {
            logit += pass->scores[start + first + route->cell.at[axis]];
            product *= pass->probabilities[start + first + route->cell.at[axis]];
        }
        route->weight = gate->spec.is_switch ? product * route->answered : logit;
        largest = route->answered ? MAX(largest, logit) : largest;
    }
    if (gate->spec.is_switch)
        return;
    for (struct route *route = routes; route < routes + count; route++)
        sum += route->weight = route->answered ? exact_exp(route->weight - largest) : 0;
    for (struct route *route = routes; route < routes + count && sum > 0; route++)
        route->weight /= sum;
}

static void update_utilization(struct gate *gate, const struct gate_pass *pass)
{
    const struct expert_grid *grid = &gate->spec.grid;
    double answered = 0, memory = gate->spec.utilization_memory;
    for (size_t i = 0; i < pass->route_count; i++)
        answered += pass->routes[i].answered;
    for (size_t i = 0; i < grid_scores(grid) && answered > 0; i++)
        gate->utilization[i] *= (float)memory;
    for (size_t i = 0; i < pass->route_count; i++) {
        EACH_AXIS (grid)
            gate->utilization[first + pass->routes[i].cell.at[axis]] +=
                pass->routes[i].answered ? (float)((1 - memory) / answered) : 0;
    }
}

void gate_combine(struct gate *gate, struct gate_pass *pass, bool trains)
{
    const struct expert_grid *grid = &gate->spec.grid;
    size_t width = gate->spec.width;
    for (size_t start = 0, end = 0; start < pass->route_count; start = end) {
        while (end < pass->route_count && pass->routes[end].row == pass->routes[start].row)
            end++;
        weigh(gate, pass, pass->routes + start, end - start);
    }
    for (size_t i = 0; i < pass->route_count; i++)
        if (pass->routes[i].answered)
            add_scaled(pass->outputs + pass->routes[i].row * width, pass->answers + i * width, pass->routes[i].weight,
                       width);
    if (!gate->spec.is_switch)
        return;
    add_scaled(pass->outputs, pass->inputs, 1, pass->rows * width);
    if (trains)
        update_utilization(gate, pass);
    for (size_t row = 0; row < pass->rows; row++) {
        EACH_AXIS (grid)
            pass->balancing_loss += grid->sizes[axis] / (double)pass->rows *
                                    dot(pass->probabilities + row * grid_scores(grid) + first,
                                        gate->utilization + first, grid->sizes[axis]);
    }
}

static void add_route_gradient(const struct gate *gate, const struct gate_pass *pass, size_t index,
                               const float *output_gradient, float *by_scores)
{
    const struct expert_grid *grid = &gate->spec.grid;
    const struct route *route = &pass->routes[index];
    size_t width = gate->spec.width, start = route->row * grid_scores(grid);
    const float *gradient = output_gradient + route->row * width;
    double along = dot(gradient, pass->answers + index * width, width);
    double by_logit =
        route->weight * (along - (gate->spec.is_switch ? 0 : dot(gradient, pass->outputs + route->row * width, width)));
    EACH_AXIS (grid) {
        by_scores[start + first + route->cell.at[axis]] += (float)by_logit;
        if (gate->spec.is_switch)
            add_scaled(by_scores + start + first, pass->probabilities + start + first, -by_logit, grid->sizes[axis]);
    }
}

static void add_balancing_gradient(const struct gate *gate, const struct gate_pass *pass, double weight,
                                   float *by_scores)
{
    const struct expert_grid *grid = &gate->spec.grid;
    for (size_t start = 0; start < pass->rows * grid_scores(grid); start += grid_scores(grid)) {
        EACH_AXIS (grid) {
            const float *probabilities = pass->probabilities + start + first, *utilization = gate->utilization + first;
            double mean = dot(probabilities, utilization, grid->sizes[axis]),
                   factor = weight * grid->sizes[axis] / (double)pass->rows;
            for (size_t i = 0; i < grid->sizes[axis]; i++)
                by_scores[start + first + i] += (float)(factor * probabilities[i] * (utilization[i] - mean));
        }
    }
}

void gate_backward(struct gate *gate, const struct gate_pass *pass, const float *output_gradient,
                   double balancing_weight, float *input_gradient)
{
    size_t width = gate->spec.width, scores = grid_scores(&gate->spec.grid);
    float *by_scores = NEW_ARRAY(float, pass->rows *scores), *input = NEW_ARRAY(float, width);
    for (size_t i = 0; i < pass->route_count; i++)
        if (pass->routes[i].answered)
            add_route_gradient(gate, pass, i, output_gradient, by_scores);
    if (gate->spec.is_switch)
        add_balancing_gradient(gate, pass, balancing_weight, by_scores);
    memset(input_gradient, 0, pass->rows * width * sizeof *input_gradient);
    for (size_t row = 0; row < pass->rows; row++) {
        gate_input(gate, pass, row, input);
        for (size_t i = 0; i < scores; i++) {
            add_scaled(gate->gradients + i * width, input, by_scores[row * scores + i], width);
            gate->gradients[scores * width + i] += by_scores[row * scores + i];
            add_scaled(input_gradient + row * width, gate->weights + i * width, by_scores[row * scores + i], width);
        }
    }
    for (size_t i = 0; gate->spec.is_switch && i < pass->rows * width; i++)
        input_gradient[i] = input_gradient[i] * (pass->noise ? 1 + pass->noise[i] : 1) + output_gradient[i];
    free(by_scores);
    free(input);
}

void gate_step(struct gate *gate, double learning_rate)
{
    struct update update = optimizer_update_at(&(struct optimizer_spec){OPTIMIZER_ADAM, learning_rate}, gate->steps++);
    update.weights = gate->weights;
    update.first_moments = gate->first_moments;
    update.second_moments = gate->second_moments;
    update.gradients = gate->gradients;
    update.count = weight_count(gate);
    reference_update(&update);
    memset(gate->gradients, 0, update.count * sizeof *gate->gradients);
}

void gate_pass_free(struct gate_pass *pass)
{
    void *arrays[] = {pass->inputs, pass->noise,   pass->scores, pass->probabilities,
                      pass->routes, pass->answers, pass->outputs};
    for (size_t i = 0; i < COUNT_OF(arrays); i++)
        free(arrays[i]);
    *pass = (struct gate_pass){0};
}
