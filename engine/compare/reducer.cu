// The statistics of engine/compare/statistics.py, each in one pass over two arrays.
// The types Got and Want are defined in front of this text. Each block of threads writes one record of FIELDS numbers.

#define FIELDS 5
#define MOST_WARPS 32
#define UNROLL 4  // Loads in flight for each thread, which is what keeps the memory busy.

typedef long long Index;

__device__ inline double distance_of(Got got, Want want) {
    if (Got(1) / Got(2) == 0 && Want(1) / Want(2) == 0) {
        // float64 would lose the low bits of large integers. The unsigned difference is exact even where it wraps.
        const unsigned long long high = (unsigned long long)got, low = (unsigned long long)want;
        const bool above = (got < 0) != (want < 0) ? want < 0 : high > low;
        return (double)(above ? high - low : low - high);
    }
    return fabs((double)got - (double)want);
}

__device__ inline double infinity() { return __longlong_as_double(0x7ff0000000000000LL); }

struct Excess {
    double of[FIELDS];  // Ratio, place, largest distance, elements off, and whether any is irregular.

    __device__ static Excess none() { return Excess{{-1.0, 0.0, 0.0, 0.0, 0.0}}; }

    __device__ void join(const Excess& other) {
        if (other.of[0] > of[0] || (other.of[0] == of[0] && other.of[1] < of[1])) {
            of[0] = other.of[0];
            of[1] = other.of[1];
        }
        of[2] = fmax(of[2], other.of[2]);
        of[3] += other.of[3];
        of[4] = fmax(of[4], other.of[4]);
    }

    __device__ void add(Got got, Want want, double bound, Index place) {
        double distance = distance_of(got, want), ratio = distance == 0.0 ? 0.0 : distance / bound;
        const bool irregular = !isfinite(distance);
        if (irregular) {
            const bool alike = (double)got == (double)want || (got != got && want != want);
            ratio = distance = alike ? 0.0 : infinity();
        } else if (ratio != ratio) {
            ratio = infinity();
        }
        join(Excess{{ratio, (double)place, distance, ratio > 1.0 ? 1.0 : 0.0, irregular ? 1.0 : 0.0}});
    }
};

struct Gap {
    double of[FIELDS];  // Largest distance, noise, signal, elements lost, and elements gained.

    __device__ static Gap none() { return Gap{{0.0, 0.0, 0.0, 0.0, 0.0}}; }

    __device__ void join(const Gap& other) {
        of[0] = fmax(of[0], other.of[0]);
        for (int field = 1; field < FIELDS; ++field) of[field] += other.of[field];
    }

    __device__ void add(Got got, Want want, double, Index) {
        const bool kept = isfinite((double)got), known = isfinite((double)want);
        const double distance = kept && known ? distance_of(got, want) : 0.0, value = kept && known ? (double)want : 0.0;
        join(Gap{{distance, distance * distance, value * value, known && !kept ? 1.0 : 0.0, kept && !known ? 1.0 : 0.0}});
    }
};

// Afterwards the first thread of the warp has the record of all.
template <typename Record>
__device__ void join_warp(Record& own) {
    for (int reach = warpSize / 2; reach > 0; reach /= 2) {
        Record other;
        for (int field = 0; field < FIELDS; ++field) other.of[field] = __shfl_down_sync(0xffffffffu, own.of[field], reach);
        own.join(other);
    }
}

// An element's bound is floor + bound[place], or floor + bound[0] with a step of 0.
template <typename Record>
__device__ void measure(const Got* __restrict__ got, const Want* __restrict__ want, const double* __restrict__ bound,
                        Index step, double floor, Index count, double* __restrict__ records) {
    __shared__ double of_warps[MOST_WARPS][FIELDS];
    const Index stride = (Index)gridDim.x * blockDim.x;
    Record own = Record::none();
    for (Index first = (Index)blockIdx.x * blockDim.x + threadIdx.x; first < count; first += UNROLL * stride) {
        Got gots[UNROLL];
        Want wants[UNROLL];
        double bounds[UNROLL];
#pragma unroll
        for (int turn = 0; turn < UNROLL; ++turn) {
            const Index place = first + turn * stride < count ? first + turn * stride : first;
            gots[turn] = got[place];
            wants[turn] = want[place];
            bounds[turn] = bound ? bound[place * step] : 0.0;
        }
#pragma unroll
        for (int turn = 0; turn < UNROLL; ++turn) {
            const Index place = first + turn * stride;
            if (place < count) own.add(gots[turn], wants[turn], bounds[turn] + floor, place);
        }
    }
    join_warp(own);
    const unsigned lane = threadIdx.x % warpSize, warp = threadIdx.x / warpSize;
    if (lane == 0) {
        for (int field = 0; field < FIELDS; ++field) of_warps[warp][field] = own.of[field];
    }
    __syncthreads();
    if (warp != 0) return;
    own = Record::none();
    if (lane < blockDim.x / warpSize) {
        for (int field = 0; field < FIELDS; ++field) own.of[field] = of_warps[lane][field];
    }
    join_warp(own);
    if (lane == 0) {
        for (int field = 0; field < FIELDS; ++field) records[blockIdx.x * FIELDS + field] = own.of[field];
    }
}

extern "C" __global__ void excess(const Got* got, const Want* want, const double* bound, Index step, double floor,
                                  Index count, double* records) {
    measure<Excess>(got, want, bound, step, floor, count, records);
}

extern "C" __global__ void gap(const Got* got, const Want* want, Index count, double* records) {
    measure<Gap>(got, want, 0, 0, 0.0, count, records);
}
