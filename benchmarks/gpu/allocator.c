/* A pluggable allocator for torch.cuda.memory.CUDAPluggableAllocator. Link it against libcudart. */
#include <stddef.h>

int cudaMallocAsync(void **pointer, size_t size, void *stream);
int cudaFreeAsync(void *pointer, void *stream);

void *allocate(size_t size, int device, void *stream) {
    void *pointer = NULL;
    cudaMallocAsync(&pointer, size, stream);
    return pointer;
}

void release(void *pointer, size_t size, int device, void *stream) { cudaFreeAsync(pointer, stream); }
