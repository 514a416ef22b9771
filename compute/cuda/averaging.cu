// The kernels of averaging. They round after every step, as the host does, so that a peer's results do not depend on
// where its tensors live: the __f*_rn functions are never fused into a multiply-add.
#include "compute/cuda/grid.h"
#include "compute/cuda/halves.h"

namespace
{

template <int N, typename Value> __global__ void accumulate_kernel(accumulate pass)
{
    EACH_GROUP (pass.count) {
        Group<Value, N> x = load<N>(static_cast<const Value *>(pass.values), group);
        Floats<N> sums = pass.is_first ? Floats<N>{} : load<N>(pass.sums, group);
        for (int i = 0; i < N; i++)
            sums.at[i] = __fadd_rn(sums.at[i], __fmul_rn(pass.factor, widen(x.at[i])));
        store<N>(pass.sums, group, sums);
    }
}

template <int N, typename Value> __global__ void delta_kernel(delta pass)
{
    Value *values = static_cast<Value *>(pass.values);
    EACH_GROUP (pass.count) {
        Group<Value, N> x = load<N>(values, group);
        Floats<N> mean = load<N>(pass.mean, group);
        for (int i = 0; i < N; i++) {
            float value = widen(x.at[i]);
            assign(x.at[i],
                   __fadd_rn(__fmul_rn(pass.kept, value), __fmul_rn(pass.factor, __fsub_rn(mean.at[i], value))));
        }
        store<N>(values, group, x);
    }
}

template <int N> __global__ void pack_halves_kernel(pack_halves pass)
{
    EACH_GROUP (pass.count) {
        Floats<N> x = load<N>(pass.values, group);
        Group<uint16_t, N> halves;
        for (int i = 0; i < N; i++)
            assign(halves.at[i], x.at[i]);
        store<N>(pass.halves, group, halves);
    }
}

// Several threads may write the flag at once, but all write the same value.
template <int N> __global__ void flag_non_finite_kernel(flag_non_finite pass)
{
    EACH_GROUP (pass.count) {
        Floats<N> x = load<N>(pass.values, group);
        for (int i = 0; i < N; i++)
            if (!isfinite(x.at[i]))
                *pass.flag = 1;
    }
}

template <typename Value> cudaError_t launch_accumulate_of(kernel_queue queue, const accumulate *pass)
{
    return launch_groups(accumulate_kernel<4, Value>, accumulate_kernel<1, Value>, queue, pass, pass->count, pass->sums,
                         static_cast<const Value *>(pass->values));
}

template <typename Value> cudaError_t launch_delta_of(kernel_queue queue, const delta *pass)
{
    return launch_groups(delta_kernel<4, Value>, delta_kernel<1, Value>, queue, pass, pass->count, pass->mean,
                         static_cast<const Value *>(pass->values));
}

} // namespace

cudaError_t launch_accumulate(kernel_queue queue, const accumulate *pass)
{
    return pass->are_halves ? launch_accumulate_of<uint16_t>(queue, pass) : launch_accumulate_of<float>(queue, pass);
}

cudaError_t launch_delta(kernel_queue queue, const delta *pass)
{
    return pass->are_halves ? launch_delta_of<uint16_t>(queue, pass) : launch_delta_of<float>(queue, pass);
}

cudaError_t launch_pack_halves(kernel_queue queue, const pack_halves *pass)
{
    return launch_groups(pack_halves_kernel<4>, pack_halves_kernel<1>, queue, pass, pass->count, pass->halves,
                         pass->values);
}

cudaError_t launch_flag_non_finite(kernel_queue queue, const flag_non_finite *pass)
{
    return launch_groups(flag_non_finite_kernel<4>, flag_non_finite_kernel<1>, queue, pass, pass->count, pass->values);
}
