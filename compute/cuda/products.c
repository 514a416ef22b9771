// Matrix products through cuBLAS. It is column-major, and so sees every matrix transposed: output^T = right^T left^T.
#include "compute/cuda/queue.h"

#include <limits.h>

static const cublasComputeType_t COMPUTE_TYPES[] = {[PRECISION_FP32] = CUBLAS_COMPUTE_32F,
                                                    [PRECISION_TF32] = CUBLAS_COMPUTE_32F_FAST_TF32,
                                                    [PRECISION_BF16] = CUBLAS_COMPUTE_32F_FAST_16BF};

static cublasOperation_t operation_on(const struct matrix *matrix)
{
    return matrix->transposed ? CUBLAS_OP_T : CUBLAS_OP_N;
}

// cuBLAS batches along one axis only. We give it the first, along which the outputs do not interleave; it might take
// interleaved outputs for overlapping ones.
static cublasStatus_t multiply_along_first_axis(const struct cuda_queue *queue, const struct product *product,
                                                size_t inner)
{
    const struct matrix *output = &product->output, *left = &product->left, *right = &product->right;
    const float *a = right->data + inner * right->batch_strides[1], *b = left->data + inner * left->batch_strides[1];
    float *c = output->data + inner * output->batch_strides[1];
    const float kept = product->accumulates ? 1 : 0; // with 0, cuBLAS does not read the output
    int m = (int)product->columns, n = (int)product->rows, k = (int)product->depth;
    cublasComputeType_t type = COMPUTE_TYPES[queue->gpu->device.precision];
    const struct blas_library *cublas = queue->gpu->cublas;
    // A single product has no strides, and the batched call is not documented to take 0 for one.
    if (product->batches[0] == 1)
        return cublas->cublasGemmEx(queue->blas, operation_on(right), operation_on(left), m, n, k, &product->scale, a,
                                    CUDA_R_32F, (int)right->stride, b, CUDA_R_32F, (int)left->stride, &kept, c,
                                    CUDA_R_32F, (int)output->stride, type, CUBLAS_GEMM_DEFAULT);
    return cublas->cublasGemmStridedBatchedEx(
        queue->blas, operation_on(right), operation_on(left), m, n, k, &product->scale, a, CUDA_R_32F,
        (int)right->stride, (long long)right->batch_strides[0], b, CUDA_R_32F, (int)left->stride,
        (long long)left->batch_strides[0], &kept, c, CUDA_R_32F, (int)output->stride,
        (long long)output->batch_strides[0], (int)product->batches[0], type, CUBLAS_GEMM_DEFAULT);
}

static bool fits_ints(const struct product *product)
{
    return (product->rows | product->columns | product->depth | product->batches[0] | product->output.stride |
            product->left.stride | product->right.stride) <= INT_MAX;
}

void cuda_multiply(struct device_queue *common, const struct product *product)
{
    struct cuda_queue *queue = cuda_queue_of(common);
    if (!cuda_queue_ready(queue) ||
        !cuda_require(queue, fits_ints(product), "multiply matrices", "a side is longer than cuBLAS takes"))
        return;
    for (size_t inner = 0; inner < product->batches[1] && !queue->has_failed; inner++)
        cuda_check_blas(queue, multiply_along_first_axis(queue, product, inner), "multiply matrices");
    if (!queue->has_failed && product->bias)
        cuda_check(queue, launch_bias_activation(kernel_queue_of(queue), product), "launch the kernel bias_activation");
}
