// Emulates cuBLAS's products as its manual defines them: column-major, with its limits on leading dimensions, strides
// and the workspace, on the handle's stream, and with the scalars read at the call.
#include "base/memory.h"
#include "tests/emulation/runtime.h"

#include <cublas_v2.h>
#include <stdlib.h>
#include <string.h>

#define WORKSPACE_ALIGNMENT_BYTES 256

struct cublasContext {
    int gpu;
    cudaStream_t stream;
    bool has_workspace;
};

struct operand {
    const float *data;
    bool is_transposed;
    long long rows, columns; // as stored
    long long leading, stride;
};

struct gemm {
    struct operand a, b, c;
    long long depth, batches;
    float alpha, beta;
    cublasComputeType_t type;
};

const char *cublasGetStatusString(cublasStatus_t status)
{
    static const char *const TEXTS[] = {"success", "the library was not initialized",
                                        "an unsupported value or parameter was passed to the function",
                                        "the function failed to launch on the GPU"};
    return TEXTS[status];
}

static cublasStatus_t end_with(cudaError_t status, cublasStatus_t failure)
{
    return call_end(status) ? failure : CUBLAS_STATUS_SUCCESS;
}

cublasStatus_t cublasCreate(cublasHandle_t *handle)
{
    cudaError_t status = call_begin();
    if (!status) {
        *handle = NEW(struct cublasContext);
        (*handle)->gpu = current_gpu();
        apiary_emulation.live_objects++;
    }
    return end_with(status, CUBLAS_STATUS_NOT_INITIALIZED);
}

cublasStatus_t cublasDestroy(cublasHandle_t handle)
{
    cudaError_t status = call_begin();
    streams_drain_all(handle->gpu, "cublasDestroy");
    free(handle);
    apiary_emulation.live_objects--;
    return end_with(status, CUBLAS_STATUS_NOT_INITIALIZED);
}

cublasStatus_t cublasSetStream(cublasHandle_t handle, cudaStream_t stream)
{
    cudaError_t status = call_begin();
    if (!status)
        *handle = (struct cublasContext){handle->gpu, stream, .has_workspace = false};
    return end_with(status, CUBLAS_STATUS_NOT_INITIALIZED);
}

cublasStatus_t cublasSetWorkspace(cublasHandle_t handle, void *workspace, size_t bytes)
{
    cudaError_t status = call_begin();
    if (!status && ((uintptr_t)workspace % WORKSPACE_ALIGNMENT_BYTES || !memory_is_on(handle->gpu, workspace, bytes)))
        status = cudaErrorInvalidValue;
    handle->has_workspace = !status;
    return end_with(status, CUBLAS_STATUS_INVALID_VALUE);
}

// TF32 is cut to 10 bits of mantissa, and bfloat16 rounded to 7: the coarsest that each type allows.
static float coarsen(float value, cublasComputeType_t type)
{
    uint32_t bits;
    memcpy(&bits, &value, sizeof bits);
    if (type == CUBLAS_COMPUTE_32F_FAST_TF32)
        bits &= 0xffffe000;
    else if (type == CUBLAS_COMPUTE_32F_FAST_16BF && value == value)
        bits = (bits + 0x7fff + (bits >> 16 & 1)) & 0xffff0000;
    memcpy(&value, &bits, sizeof bits);
    return value;
}

// Writes op(operand), column-major and without padding.
static void unpack(float *dense, const struct operand *operand, long long batch, cublasComputeType_t type)
{
    for (long long column = 0; column < operand->columns; column++)
        for (long long row = 0; row < operand->rows; row++)
            dense[operand->is_transposed ? row * operand->columns + column : column * operand->rows + row] =
                coarsen(operand->data[batch * operand->stride + column * operand->leading + row], type);
}

// It touches only the emulation's own memory, so the sanitizers would only slow it down.
__attribute__((no_sanitize("address", "undefined"))) static void
multiply_column(float *restrict sums, const float *restrict a, const float *restrict b, long long m, long long k)
{
    memset(sums, 0, (size_t)m * sizeof *sums);
    for (long long i = 0; i < k; i++)
        for (long long row = 0; row < m; row++)
            sums[row] += a[i * m + row] * b[i];
}

static void run_gemm(void *argument)
{
    const struct gemm *gemm = argument;
    long long m = gemm->c.rows, n = gemm->c.columns, k = gemm->depth;
    float *a = NEW_ARRAY(float, (size_t)(m * k + k * n + m)), *b = a + m * k, *sums = b + k * n;
    for (long long batch = 0; batch < gemm->batches; batch++) {
        unpack(a, &gemm->a, batch, gemm->type);
        unpack(b, &gemm->b, batch, gemm->type);
        for (long long column = 0; column < n; column++) {
            float *c = (float *)gemm->c.data + batch * gemm->c.stride + column * gemm->c.leading;
            multiply_column(sums, a, b + column * k, m, k);
            for (long long row = 0; row < m; row++)
                c[row] = gemm->alpha * sums[row] + (gemm->beta == 0 ? 0 : gemm->beta * c[row]);
        }
    }
    free(a);
}

static struct operand operand_of(const void *data, cublasOperation_t operation, int rows, int columns, int leading,
                                 long long stride)
{
    bool is_transposed = operation == CUBLAS_OP_T;
    return (struct operand){data,    is_transposed, is_transposed ? columns : rows, is_transposed ? rows : columns,
                            leading, stride};
}

static bool is_valid(const struct operand *operand)
{
    return operand->rows >= 0 && operand->columns >= 0 && operand->leading >= MAX(operand->rows, 1);
}

// Returns the number of floats from the operand's first element to its last.
static long long extent(const struct operand *operand, long long batches)
{
    return (batches - 1) * operand->stride + (operand->columns - 1) * operand->leading + operand->rows;
}

static void check_memory(const struct gemm *gemm, int gpu)
{
    const struct operand *operands[] = {&gemm->a, &gemm->b, &gemm->c}, *c = &gemm->c;
    for (size_t i = 0; i < COUNT_OF(operands); i++) {
        const struct operand *each = operands[i];
        long long count = extent(each, gemm->batches);
        if ((uintptr_t)each->data % sizeof(float) || !memory_is_on(gpu, each->data, (size_t)count * sizeof(float)))
            rule_broken("matrix %c of a product is misaligned, or not within one allocation", (char)('A' + i));
        if (each != c && each->data < c->data + extent(c, gemm->batches) && c->data < each->data + count)
            rule_broken("the output of a product overlaps an input");
    }
    if (gemm->batches > 1 && c->stride < extent(c, 1))
        rule_broken("the outputs of a batch overlap");
}

static cublasStatus_t queue_gemm(cublasHandle_t handle, struct gemm gemm)
{
    cudaError_t status = call_begin();
    if (status)
        return end_with(status, CUBLAS_STATUS_EXECUTION_FAILED);
    if (!is_valid(&gemm.a) || !is_valid(&gemm.b) || !is_valid(&gemm.c) || gemm.batches < 0)
        return end_with(cudaErrorInvalidValue, CUBLAS_STATUS_INVALID_VALUE);
    if (handle->gpu != current_gpu() || !handle->has_workspace)
        rule_broken("a cuBLAS handle was used on another GPU than its own, or without its workspace");
    check_memory(&gemm, handle->gpu);
    return end_with(stream_enqueue(handle->stream, run_gemm, &gemm, sizeof gemm), CUBLAS_STATUS_EXECUTION_FAILED);
}

cublasStatus_t cublasGemmStridedBatchedEx(cublasHandle_t handle, cublasOperation_t transa, cublasOperation_t transb,
                                          int m, int n, int k, const void *alpha, const void *a, cudaDataType a_type,
                                          int lda, long long stride_a, const void *b, cudaDataType b_type, int ldb,
                                          long long stride_b, const void *beta, void *c, cudaDataType c_type, int ldc,
                                          long long stride_c, int batch_count, cublasComputeType_t compute_type,
                                          cublasGemmAlgo_t algorithm)
{
    if (a_type != CUDA_R_32F || b_type != CUDA_R_32F || c_type != CUDA_R_32F || algorithm != CUBLAS_GEMM_DEFAULT)
        rule_broken("only float32 matrices and the default algorithm are emulated");
    if (!stride_a || !stride_b || !stride_c)
        rule_broken("a batch has the stride 0");
    return queue_gemm(handle, (struct gemm){operand_of(a, transa, m, k, lda, stride_a),
                                            operand_of(b, transb, k, n, ldb, stride_b),
                                            operand_of(c, CUBLAS_OP_N, m, n, ldc, stride_c), k, batch_count,
                                            *(const float *)alpha, *(const float *)beta, compute_type});
}

cublasStatus_t cublasGemmEx(cublasHandle_t handle, cublasOperation_t transa, cublasOperation_t transb, int m, int n,
                            int k, const void *alpha, const void *a, cudaDataType a_type, int lda, const void *b,
                            cudaDataType b_type, int ldb, const void *beta, void *c, cudaDataType c_type, int ldc,
                            cublasComputeType_t compute_type, cublasGemmAlgo_t algorithm)
{
    return cublasGemmStridedBatchedEx(handle, transa, transb, m, n, k, alpha, a, a_type, lda, 1, b, b_type, ldb, 1,
                                      beta, c, c_type, ldc, 1, 1, compute_type, algorithm);
}
