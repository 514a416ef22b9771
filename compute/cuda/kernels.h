// Launchers of the module's own kernels. They queue the work and return the launch's status.
#pragma once

#include <cuda_runtime_api.h>

#ifdef __cplusplus
extern "C" {
#endif

#include "compute/operations.h"

// The size of each stream's scratch memory, in which a launcher may keep results between two of its kernels.
#define KERNEL_SCRATCH_FLOATS (128 * 1024)

struct kernel_queue {
    cudaStream_t stream;
    float *scratch;
};

// output = activation(output + bias)
cudaError_t launch_bias_activation(struct kernel_queue queue, const struct product *pass);
cudaError_t launch_map(struct kernel_queue queue, const struct map *pass);
cudaError_t launch_update(struct kernel_queue queue, const struct update *pass);

cudaError_t launch_layer_norm(struct kernel_queue queue, const struct layer_norm *pass);
cudaError_t launch_layer_norm_backward(struct kernel_queue queue, const struct layer_norm_backward *pass);
cudaError_t launch_softmax(struct kernel_queue queue, const struct softmax *pass);
cudaError_t launch_softmax_backward(struct kernel_queue queue, const struct softmax_backward *pass);

cudaError_t launch_column_sums(struct kernel_queue queue, const struct column_sums *pass);
cudaError_t launch_square_sum(struct kernel_queue queue, const struct square_sum *pass);

cudaError_t launch_accumulate(struct kernel_queue queue, const struct accumulate *pass);
cudaError_t launch_delta(struct kernel_queue queue, const struct delta *pass);
cudaError_t launch_pack_halves(struct kernel_queue queue, const struct pack_halves *pass);
cudaError_t launch_flag_non_finite(struct kernel_queue queue, const struct flag_non_finite *pass);

cudaError_t launch_convert(struct kernel_queue queue, const struct convert *pass);
cudaError_t launch_combine(struct kernel_queue queue, const struct combine *pass);
cudaError_t launch_top_k(struct kernel_queue queue, const struct top_k *pass);
cudaError_t launch_scatter(struct kernel_queue queue, const struct scatter *pass);

#ifdef __cplusplus
}
#endif
