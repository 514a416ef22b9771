// The kernels of outer optimizers. Like those of averaging, they round as the host does.
#include "compute/cuda/grid.h"
#include "compute/cuda/halves.h"

namespace
{

constexpr unsigned THREAD_VALUES = CHUNK_VALUES / BLOCK_THREADS;
constexpr uint32_t MAGNITUDE = 0x7fffffff;

// As bfloats_from_floats in compute/half.c.
__device__ uint16_t to_bfloat(float value)
{
    uint32_t bits = __float_as_uint(value);
    if ((bits & MAGNITUDE) > 0x7f800000)
        return uint16_t((bits | (bits & 0x007f0000 ? 0 : 0x00400000)) >> 16);
    return uint16_t((bits + 0x7fff + (bits >> 16 & 1)) >> 16);
}

__device__ float read_element(const void *data, element kind, size_t place)
{
    if (kind == ELEMENT_FLOAT32)
        return static_cast<const float *>(data)[place];
    if (kind == ELEMENT_FLOAT64)
        return float(static_cast<const double *>(data)[place]);
    uint16_t bits = static_cast<const uint16_t *>(data)[place];
    return kind == ELEMENT_FLOAT16 ? widen(bits) : __uint_as_float(uint32_t(bits) << 16);
}

__device__ void write_element(void *data, element kind, size_t place, float value)
{
    if (kind == ELEMENT_FLOAT32)
        static_cast<float *>(data)[place] = value;
    else if (kind == ELEMENT_FLOAT64)
        static_cast<double *>(data)[place] = value;
    else if (kind == ELEMENT_FLOAT16)
        assign(static_cast<uint16_t *>(data)[place], value);
    else
        static_cast<uint16_t *>(data)[place] = to_bfloat(value);
}

// The loop over the axes has a fixed length, so that it is unrolled and the arrays stay among the parameters.
template <int N> __global__ void convert_kernel(convert pass)
{
    EACH_GROUP (pass.count) {
        size_t rest = pass.first + group, place = pass.view.rank ? 0 : rest;
        for (unsigned axis = 0; axis < VIEW_MAX_RANK; axis++) {
            if (axis < pass.view.rank) {
                place += rest % pass.view.shape[axis] * pass.view.strides[axis];
                rest /= pass.view.shape[axis];
            }
        }
        if (pass.writes_view)
            write_element(pass.view.data, pass.view.element, place, pass.values[group]);
        else
            pass.values[group] = read_element(pass.view.data, pass.view.element, place);
    }
}

template <int N> __global__ void combine_kernel(combine pass)
{
    EACH_GROUP (pass.count) {
        Floats<N> x = load<N>(pass.first, group), y = load<N>(pass.second, group);
        for (int i = 0; i < N; i++)
            x.at[i] = __fadd_rn(__fmul_rn(pass.first_factor, x.at[i]), __fmul_rn(pass.second_factor, y.at[i]));
        store<N>(pass.output, group, x);
    }
}

// Counts are far below 2^24, so floats hold them exactly.
__device__ unsigned count_in_block(unsigned count)
{
    return unsigned(reduce<BLOCK_THREADS>(float(count), Sum{}));
}

// The sum over the threads before this one. All threads of the block must call it.
__device__ unsigned count_before(unsigned count)
{
    __shared__ unsigned counts[BLOCK_THREADS];
    counts[threadIdx.x] = count;
    __syncthreads();
    unsigned sum = 0;
    for (unsigned thread = 0; thread < threadIdx.x; thread++)
        sum += counts[thread];
    __syncthreads();
    return sum;
}

// A key is the bits of a value's size plus one, so that 0 stands for a place beyond the chunk.
__device__ uint32_t key_of(float value)
{
    return (__float_as_uint(value) & MAGNITUDE) + 1;
}

__device__ unsigned count_from(const Group<uint32_t, THREAD_VALUES> &keys, uint32_t least)
{
    unsigned count = 0;
    for (unsigned i = 0; i < THREAD_VALUES; i++)
        count += keys.at[i] >= least;
    return count;
}

// A block takes a chunk, and each of its threads a run of the values. They find the k-th largest key bit by bit.
__global__ void top_k_kernel(top_k pass)
{
    for (size_t number = blockIdx.x; number < pass.chunks.count; number += gridDim.x) {
        chunk own = chunk_at(&pass.chunks, number);
        unsigned k = pass.chunks.k < own.size ? pass.chunks.k : own.size, first = threadIdx.x * THREAD_VALUES;
        Group<uint32_t, THREAD_VALUES> keys;
        for (unsigned i = 0; i < THREAD_VALUES; i++)
            keys.at[i] = first + i < own.size ? key_of(pass.values[chunk_place(&pass.chunks, own, first + i)]) : 0;
        uint32_t least = 0;
        for (uint32_t bit = 1U << 31; bit; bit >>= 1)
            least |= count_in_block(count_from(keys, least | bit)) >= k ? bit : 0;
        unsigned above = count_from(keys, least + 1), ties = count_from(keys, least) - above;
        unsigned spare_ties = k - count_in_block(above), earlier_ties = count_before(ties);
        size_t entry =
            number * pass.chunks.k + count_before(above) + (earlier_ties < spare_ties ? earlier_ties : spare_ties);
        for (unsigned i = 0; i < THREAD_VALUES; i++) {
            if (keys.at[i] > least || (keys.at[i] == least && earlier_ties++ < spare_ties)) {
                pass.indices[entry] = uint16_t(first + i);
                pass.kept[entry++] = pass.values[chunk_place(&pass.chunks, own, first + i)];
            }
        }
    }
}

// One thread takes a whole chunk, since another peer's message may name an index twice.
template <int N> __global__ void scatter_kernel(scatter pass)
{
    EACH_GROUP (pass.chunks.count) {
        chunk own = chunk_at(&pass.chunks, group);
        for (unsigned i = 0; i < pass.chunks.k && i < own.size; i++) {
            size_t entry = group * pass.chunks.k + i;
            if (pass.indices[entry] >= own.size)
                continue;
            float &value = pass.values[chunk_place(&pass.chunks, own, pass.indices[entry])];
            value = __fadd_rn(value, __fmul_rn(pass.factor, pass.addends[entry]));
        }
    }
}

} // namespace

cudaError_t launch_convert(kernel_queue queue, const convert *pass)
{
    return launch(convert_kernel<1>, blocks_for(pass->count), BLOCK_THREADS, queue, *pass);
}

cudaError_t launch_combine(kernel_queue queue, const combine *pass)
{
    return launch_groups(combine_kernel<4>, combine_kernel<1>, queue, pass, pass->count, pass->output, pass->first,
                         pass->second);
}

cudaError_t launch_top_k(kernel_queue queue, const top_k *pass)
{
    return launch(top_k_kernel, blocks_for(pass->chunks.count * BLOCK_THREADS), BLOCK_THREADS, queue, *pass);
}

cudaError_t launch_scatter(kernel_queue queue, const scatter *pass)
{
    return launch(scatter_kernel<1>, blocks_for(pass->chunks.count), BLOCK_THREADS, queue, *pass);
}
