// The sums over a batch's rows, which give the gradients of biases and scales, and the gradient's norm.
#include "compute/cuda/grid.h"

namespace
{

constexpr unsigned BLOCK_WARPS = BLOCK_THREADS / WARP_THREADS;
// With fewer rows in a band, the second kernel would cost more than the bands save.
constexpr size_t BAND_ROWS_MIN = 8 * BLOCK_WARPS;

// The rows are dealt out to `bands` bands, each of which gives one row of sums.
struct banded_sums {
    column_sums of;
    unsigned strips, bands;
};

// A block takes one band of a strip of columns that is a warp wide, and each of its warps some of the band's rows.
template <int N> __global__ void column_sums_kernel(banded_sums banded)
{
    __shared__ Floats<N> of_threads[BLOCK_THREADS];
    const column_sums &pass = banded.of;
    unsigned band = blockIdx.x / banded.strips, warp = threadIdx.x / WARP_THREADS;
    size_t group = size_t(blockIdx.x % banded.strips) * WARP_THREADS + threadIdx.x % WARP_THREADS;
    bool is_inside = group < pass.width / N;
    size_t rows = is_inside ? pass.rows : 0;
    Floats<N> sum = {};
#pragma unroll 4
    for (size_t row = band * BLOCK_WARPS + warp; row < rows; row += banded.bands * BLOCK_WARPS) {
        Floats<N> x = load<N>(pass.values + row * pass.width, group);
        Floats<N> factors = pass.factors ? load<N>(pass.factors + row * pass.width, group) : Floats<N>{};
        for (int i = 0; i < N; i++)
            sum.at[i] += pass.factors ? x.at[i] * factors.at[i] : x.at[i];
    }
    of_threads[threadIdx.x] = sum;
    __syncthreads();
    if (warp != 0 || !is_inside)
        return;
    float *sums = pass.sums + band * pass.width;
    sum = pass.accumulates ? load<N>(sums, group) : Floats<N>{};
    for (unsigned other = threadIdx.x; other < BLOCK_THREADS; other += WARP_THREADS)
        for (int i = 0; i < N; i++)
            sum.at[i] += of_threads[other].at[i];
    store<N>(sums, group, sum);
}

cudaError_t launch_bands(kernel_queue queue, column_sums pass, size_t bands)
{
    bool is_wide = allows_wide_loads(pass.width, pass.sums, pass.values, pass.factors);
    size_t strips = (pass.width / (is_wide ? 4 : 1) + WARP_THREADS - 1) / WARP_THREADS;
    return launch(is_wide ? column_sums_kernel<4> : column_sums_kernel<1>, strips * bands, BLOCK_THREADS, queue,
                  banded_sums{pass, unsigned(strips), unsigned(bands)});
}

// Each block computes one part.
template <int N> __global__ void __launch_bounds__(BLOCK_THREADS_MAX) square_sum_kernel(square_sum pass)
{
    float sum = 0;
#pragma unroll 4
    EACH_GROUP (pass.count) {
        Floats<N> x = load<N>(pass.values, group);
        for (int i = 0; i < N; i++)
            sum += x.at[i] * x.at[i];
    }
    sum = blockDim.x == WARP_THREADS ? reduce<WARP_THREADS>(sum, Sum()) : reduce<BLOCK_THREADS_MAX>(sum, Sum());
    if (threadIdx.x == 0)
        pass.parts[blockIdx.x] = sum;
}

} // namespace

// The strips alone would leave most of a GPU idle, so the bands are summed side by side, and then the bands' sums are
// added up.
cudaError_t launch_column_sums(kernel_queue queue, const column_sums *pass)
{
    size_t bands = pass->rows / BAND_ROWS_MIN;
    if (bands * pass->width > KERNEL_SCRATCH_FLOATS)
        bands = KERNEL_SCRATCH_FLOATS / pass->width;
    if (bands < 2)
        return launch_bands(queue, *pass, 1);
    cudaError_t status =
        launch_bands(queue, {queue.scratch, pass->values, pass->factors, pass->rows, pass->width, false}, bands);
    return status != cudaSuccess
               ? status
               : launch_bands(queue, {pass->sums, queue.scratch, nullptr, bands, pass->width, pass->accumulates}, 1);
}

cudaError_t launch_square_sum(kernel_queue queue, const square_sum *pass)
{
    bool is_short = pass->count <= SQUARE_SUM_PARTS * BLOCK_THREADS_MAX;
    return launch(allows_wide_loads(pass->count, pass->values) ? square_sum_kernel<4> : square_sum_kernel<1>,
                  SQUARE_SUM_PARTS, is_short ? WARP_THREADS : BLOCK_THREADS_MAX, queue, *pass);
}
