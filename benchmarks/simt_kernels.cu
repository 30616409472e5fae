// The kernels of simt_kernels.py in CUDA C++, line for line.

constexpr int THREADS = 256;
constexpr int TILE = 32;
constexpr int ROWS_PER_PASS = 8;
constexpr int BINS = 256;

extern "C" __global__ void saxpy(float a, const float* x, float* y, int n) {
    int i = blockIdx.x * blockDim.x + threadIdx.x;
    if (i < n) y[i] = a * x[i] + y[i];
}

extern "C" __global__ void reduction(const float* x, float* total, int n) {
    __shared__ float warp_sums[THREADS / 32];
    int thread = threadIdx.x;
    float sum = 0;
    for (int i = blockIdx.x * THREADS + thread; i < n / 4; i += gridDim.x * THREADS) {
        float4 four = reinterpret_cast<const float4*>(x)[i];
        sum += four.x + four.y + four.z + four.w;
    }
    for (int distance = 16; distance > 0; distance /= 2) sum += __shfl_down_sync(0xffffffff, sum, distance);
    if (thread % 32 == 0) warp_sums[thread / 32] = sum;
    __syncthreads();
    if (thread == 0) {
        for (int warp = 1; warp < THREADS / 32; ++warp) sum += warp_sums[warp];
        atomicAdd(total, sum);
    }
}

extern "C" __global__ void transpose(const float* source, float* out, int rows, int columns) {
    __shared__ float tile[TILE][TILE + 1];
    int top = blockIdx.y * TILE, left = blockIdx.x * TILE, x = threadIdx.x, y = threadIdx.y;
#pragma unroll
    for (int dy = 0; dy < TILE; dy += ROWS_PER_PASS)
        if (top + y + dy < rows && left + x < columns) tile[y + dy][x] = source[(top + y + dy) * columns + left + x];
    __syncthreads();
#pragma unroll
    for (int dy = 0; dy < TILE; dy += ROWS_PER_PASS)
        if (left + y + dy < columns && top + x < rows) out[(left + y + dy) * rows + top + x] = tile[x][y + dy];
}

extern "C" __global__ void histogram(const unsigned char* data, int* counts, int n) {
    __shared__ int local[BINS];
    int thread = threadIdx.x;
    local[thread] = 0;
    __syncthreads();
    for (int i = blockIdx.x * BINS + thread; i < n; i += gridDim.x * BINS) atomicAdd(&local[data[i]], 1);
    __syncthreads();
    atomicAdd(&counts[thread], local[thread]);
}

extern "C" __global__ void n_body(const float4* bodies, float4* accelerations, int n) {
    __shared__ float4 tile[THREADS];
    int thread = threadIdx.x, i = blockIdx.x * THREADS + thread;
    float4 own = bodies[i];
    float ax = 0, ay = 0, az = 0;
    for (int first = 0; first < n; first += THREADS) {
        tile[thread] = bodies[first + thread];
        __syncthreads();
        for (int j = 0; j < THREADS; ++j) {
            float4 other = tile[j];
            float dx = other.x - own.x, dy = other.y - own.y, dz = other.z - own.z;
            float inverse = rsqrtf(dx * dx + dy * dy + dz * dz + 0.01f);
            float pull = other.w * inverse * inverse * inverse;
            ax += dx * pull, ay += dy * pull, az += dz * pull;
        }
        __syncthreads();
    }
    accelerations[i] = make_float4(ax, ay, az, 0);
}

extern "C" __global__ void matmul(const float* a, const float* b, float* c, int n, int depth) {
    __shared__ float a_tile[TILE][TILE], b_tile[TILE][TILE];
    int x = threadIdx.x, y = threadIdx.y, row = blockIdx.y * TILE + y, column = blockIdx.x * TILE + x;
    float sum = 0;
    for (int first = 0; first < depth; first += TILE) {
        a_tile[y][x] = a[row * depth + first + x];
        b_tile[y][x] = b[(first + y) * n + column];
        __syncthreads();
        for (int k = 0; k < TILE; ++k) sum += a_tile[y][k] * b_tile[k][x];
        __syncthreads();
    }
    c[row * n + column] = sum;
}
