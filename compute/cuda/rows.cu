// The kernels that work along rows: LayerNorm, softmax and their gradients. ROW_THREADS threads share one row: a warp,
// or a whole block for a long row. They keep the row in registers, so that memory is read and written once.
#include "compute/cuda/grid.h"

namespace
{

// How many groups each thread holds in registers. With groups of four, a warp holds 1,024 values and a block 8,192.
constexpr unsigned HELD_GROUPS = 8;

#define EACH_ROW(rows)                                                                                                 \
    for (size_t row = (size_t(blockIdx.x) * BLOCK_THREADS + threadIdx.x) / ROW_THREADS; row < (rows);                  \
         row += size_t(gridDim.x) * (BLOCK_THREADS / ROW_THREADS))

// One thread's share of a row that is changed in place. What the registers cannot hold goes through memory in each
// pass, where a thread reads back only what it wrote itself.
template <int N, unsigned ROW_THREADS> class RowShare
{
  public:
    __device__ RowShare(float *row, size_t width) : values(row), groups(unsigned(width / N))
    {
        each_held([&](Floats<N> &x, unsigned group) { x = load<N>(values, group); });
    }

    template <typename Visit> __device__ void each(Visit visit)
    {
        each_held(visit);
        for (unsigned group = HELD_GROUPS * ROW_THREADS + threadIdx.x % ROW_THREADS; group < groups;
             group += ROW_THREADS) {
            Floats<N> x = load<N>(values, group);
            visit(x, group);
            store<N>(values, group, x);
        }
    }

    __device__ void write_back()
    {
        each_held([&](Floats<N> &x, unsigned group) { store<N>(values, group, x); });
    }

  private:
    template <typename Visit> __device__ void each_held(Visit visit)
    {
#pragma unroll
        for (unsigned i = 0; i < HELD_GROUPS; i++) {
            unsigned group = i * ROW_THREADS + threadIdx.x % ROW_THREADS;
            if (group < groups)
                visit(held[i], group);
        }
    }

    float *values;
    unsigned groups;
    Floats<N> held[HELD_GROUPS] = {};
};

template <int N, unsigned ROW_THREADS> __global__ void layer_norm_kernel(layer_norm norm)
{
    EACH_ROW (norm.rows) {
        RowShare<N, ROW_THREADS> share(norm.values + row * norm.width, norm.width);
        float sum = 0, squares = 0;
        share.each([&](Floats<N> &x, unsigned group) {
            Floats<N> bias = norm.bias ? load<N>(norm.bias, group) : Floats<N>{};
            Floats<N> residual = norm.residual ? load<N>(norm.residual + row * norm.width, group) : Floats<N>{};
            for (int i = 0; i < N; i++) {
                x.at[i] += bias.at[i] + residual.at[i];
                sum += x.at[i];
            }
        });
        float mean = reduce<ROW_THREADS>(sum, Sum()) / float(norm.width);
        share.each([&](Floats<N> &x, unsigned) {
            for (int i = 0; i < N; i++)
                squares += (x.at[i] - mean) * (x.at[i] - mean);
        });
        float inverse_deviation = rsqrtf(reduce<ROW_THREADS>(squares, Sum()) / float(norm.width) + norm.epsilon);
        if (threadIdx.x % ROW_THREADS == 0)
            norm.inverse_deviations[row] = inverse_deviation;
        share.each([&](Floats<N> &x, unsigned group) {
            Floats<N> scale = load<N>(norm.scale, group), y = load<N>(norm.shift, group);
            for (int i = 0; i < N; i++) {
                x.at[i] = (x.at[i] - mean) * inverse_deviation;
                y.at[i] += x.at[i] * scale.at[i];
            }
            if (norm.output == norm.values)
                x = y;
            else
                store<N>(norm.output + row * norm.width, group, y);
        });
        share.write_back();
    }
}

template <int N, unsigned ROW_THREADS> __global__ void layer_norm_backward_kernel(layer_norm_backward norm)
{
    EACH_ROW (norm.rows) {
        RowShare<N, ROW_THREADS> share(norm.gradient + row * norm.width, norm.width);
        const float *normalized = norm.normalized + row * norm.width;
        float sum = 0, along = 0, inverse_deviation = norm.inverse_deviations[row];
        share.each([&](Floats<N> &gradient, unsigned group) {
            Floats<N> scale = load<N>(norm.scale, group), x = load<N>(normalized, group);
            for (int i = 0; i < N; i++) {
                gradient.at[i] *= scale.at[i];
                sum += gradient.at[i];
                along += gradient.at[i] * x.at[i];
            }
        });
        float mean = reduce<ROW_THREADS>(sum, Sum()) / float(norm.width);
        float mean_along = reduce<ROW_THREADS>(along, Sum()) / float(norm.width);
        share.each([&](Floats<N> &gradient, unsigned group) {
            Floats<N> x = load<N>(normalized, group);
            for (int i = 0; i < N; i++)
                gradient.at[i] = (gradient.at[i] - mean - mean_along * x.at[i]) * inverse_deviation;
        });
        share.write_back();
    }
}

template <int N, unsigned ROW_THREADS> __global__ void softmax_kernel(softmax pass)
{
    EACH_ROW (pass.rows) {
        RowShare<N, ROW_THREADS> share(pass.values + row * pass.width, pass.width);
        const float *mask = pass.hidden + row / pass.rows_per_mask * pass.width;
        float largest = -INFINITY, sum = 0;
        share.each([&](Floats<N> &x, unsigned group) {
            Floats<N> hidden = load<N>(mask, group);
            for (int i = 0; i < N; i++) {
                x.at[i] = hidden.at[i] != 0 ? -INFINITY : x.at[i];
                largest = fmaxf(largest, x.at[i]);
            }
        });
        largest = reduce<ROW_THREADS>(largest, Largest());
        share.each([&](Floats<N> &x, unsigned) {
            for (int i = 0; i < N; i++) {
                x.at[i] = x.at[i] == -INFINITY ? 0 : expf(x.at[i] - largest);
                sum += x.at[i];
            }
        });
        sum = reduce<ROW_THREADS>(sum, Sum());
        float inverse = sum == 0 ? 0 : 1 / sum;
        share.each([&](Floats<N> &x, unsigned) {
            for (int i = 0; i < N; i++)
                x.at[i] *= inverse;
        });
        share.write_back();
    }
}

template <int N, unsigned ROW_THREADS> __global__ void softmax_backward_kernel(softmax_backward pass)
{
    EACH_ROW (pass.rows) {
        RowShare<N, ROW_THREADS> share(pass.gradient + row * pass.width, pass.width);
        const float *probabilities = pass.probabilities + row * pass.width;
        float mean = 0;
        share.each([&](Floats<N> &gradient, unsigned group) {
            Floats<N> p = load<N>(probabilities, group);
            for (int i = 0; i < N; i++)
                mean += gradient.at[i] * p.at[i];
        });
        mean = reduce<ROW_THREADS>(mean, Sum());
        share.each([&](Floats<N> &gradient, unsigned group) {
            Floats<N> p = load<N>(probabilities, group);
            for (int i = 0; i < N; i++)
                gradient.at[i] = p.at[i] * (gradient.at[i] - mean);
        });
        share.write_back();
    }
}

template <typename Pass> struct Variants {
    void (*wide_by_warp)(Pass), (*wide_by_block)(Pass), (*narrow_by_warp)(Pass);
};

#define VARIANTS(name)                                                                                                 \
    Variants<name>                                                                                                     \
    {                                                                                                                  \
        name##_kernel<4, WARP_THREADS>, name##_kernel<4, BLOCK_THREADS>, name##_kernel<1, WARP_THREADS>                \
    }

template <typename Pass, typename... Values>
cudaError_t launch_rows(Variants<Pass> variants, kernel_queue queue, const Pass *pass, const Values *...pointers)
{
    if (pass->width > INT32_MAX)
        return cudaErrorInvalidValue;
    bool is_wide = allows_wide_loads(pass->width, pointers...);
    if (is_wide && pass->width > 4 * HELD_GROUPS * WARP_THREADS)
        return launch(variants.wide_by_block, blocks_for(pass->rows * BLOCK_THREADS), BLOCK_THREADS, queue, *pass);
    return launch(is_wide ? variants.wide_by_warp : variants.narrow_by_warp, blocks_for(pass->rows * WARP_THREADS),
                  BLOCK_THREADS, queue, *pass);
}

} // namespace

cudaError_t launch_layer_norm(kernel_queue queue, const layer_norm *pass)
{
    return launch_rows(VARIANTS(layer_norm), queue, pass, pass->values, pass->output, pass->bias, pass->residual,
                       pass->scale, pass->shift);
}

cudaError_t launch_layer_norm_backward(kernel_queue queue, const layer_norm_backward *pass)
{
    return launch_rows(VARIANTS(layer_norm_backward), queue, pass, pass->gradient, pass->normalized, pass->scale);
}

cudaError_t launch_softmax(kernel_queue queue, const softmax *pass)
{
    return launch_rows(VARIANTS(softmax), queue, pass, pass->values, pass->hidden);
}

cudaError_t launch_softmax_backward(kernel_queue queue, const softmax_backward *pass)
{
    return launch_rows(VARIANTS(softmax_backward), queue, pass, pass->gradient, pass->probabilities);
}
