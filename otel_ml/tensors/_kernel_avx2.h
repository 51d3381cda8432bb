/* The scan of _kernel_scan.h on AVX2. Only these functions are compiled for it, so any x86-64 loads them. */

#include <immintrin.h>

#ifdef _MSC_VER
#include <intrin.h>
#else
#include <cpuid.h>
#endif

#if defined(__GNUC__) || defined(__clang__)
#define AVX2 __attribute__((target("avx2,fma,f16c")))
#else
#define AVX2
#endif

#define AVX2_STEP 16
#define PREFETCH_BYTES 2048

static int detect_avx2(void)
{
    const uint32_t fma = 1u << 12, osxsave = 1u << 27, avx = 1u << 28, f16c = 1u << 29, avx2 = 1u << 5;
    const uint32_t needed = fma | osxsave | avx | f16c, saves_ymm = 6;
#ifdef _MSC_VER
    int basic[4], extended[4];
    __cpuid(basic, 1);
    __cpuidex(extended, 7, 0);
    return (basic[2] & needed) == needed && (extended[1] & avx2) && (_xgetbv(0) & saves_ymm) == saves_ymm;
#else
    unsigned a, b, c, d;
    if (!__get_cpuid(1, &a, &b, &c, &d) || (c & needed) != needed)
        return 0;
    __asm__ volatile("xgetbv" : "=a"(a), "=d"(d) : "c"(0));
    return (a & saves_ymm) == saves_ymm && __get_cpuid_count(7, 0, &a, &b, &c, &d) && (b & avx2);
#endif
}

typedef struct {
    __m256d total[2], squares[2];
    __m256 min, max;
    __m256i least_slot;
} Lanes;

AVX2 SPECIALIZED __m256 load_eight(const char *data, size_t i, int type)
{
    if (type == FLOAT32)
        return _mm256_loadu_ps((const float *)(data + 4 * i));
    __m128i halves = _mm_loadu_si128((const __m128i *)(data + 2 * i));
    if (type == FLOAT16)
        return _mm256_cvtph_ps(halves);
    return _mm256_castsi256_ps(_mm256_slli_epi32(_mm256_cvtepu16_epi32(halves), 16));
}

/* Loading half of the eight again is cheaper than extracting it. */
AVX2 SPECIALIZED __m128 load_four(const char *data, size_t i, int type)
{
    if (type == FLOAT32)
        return _mm_loadu_ps((const float *)(data + 4 * i));
    __m128i halves = _mm_loadl_epi64((const __m128i *)(data + 2 * i));
    if (type == FLOAT16)
        return _mm_cvtph_ps(halves);
    return _mm_castsi128_ps(_mm_unpacklo_epi16(_mm_setzero_si128(), halves));
}

AVX2 SPECIALIZED void add_four(Lanes *lanes, int half, __m128 values, __m256d center)
{
    __m256d distances = _mm256_sub_pd(_mm256_cvtps_pd(values), center);
    lanes->total[half] = _mm256_add_pd(lanes->total[half], distances);
    lanes->squares[half] = _mm256_fmadd_pd(distances, distances, lanes->squares[half]);
}

/* Add eight values to the statistics, and return their slots. */
AVX2 SPECIALIZED __m256i scan_eight(Lanes *lanes, const char *data, size_t i, int type, __m256d center)
{
    __m256 values = load_eight(data, i, type);
    add_four(lanes, 0, load_four(data, i, type), center);
    add_four(lanes, 1, load_four(data, i + 4, type), center);
    lanes->min = _mm256_min_ps(lanes->min, values);
    lanes->max = _mm256_max_ps(lanes->max, values);
    __m256i below = _mm256_sub_epi32(_mm256_castps_si256(values), _mm256_set1_epi32(1));
    __m256i table = _mm256_loadu_si256((const __m256i *)FLOAT_CARRIES);
    __m256i carries = _mm256_permutevar8x32_epi32(table, _mm256_srli_epi32(below, 20));
    return _mm256_srli_epi32(_mm256_add_epi32(below, carries), 20);
}

SPECIALIZED void count_four(uint32_t *const *tables, const uint16_t *slots)
{
    tables[0][slots[0]]++;
    tables[1][slots[1]]++;
    tables[2][slots[2]]++;
    tables[3][slots[3]]++;
}

AVX2 SPECIALIZED void fold_lanes(const Lanes *lanes, Scan *scan)
{
    double total[4], squares[4];
    float min[8], max[8];
    uint16_t least[16];
    _mm256_storeu_pd(total, _mm256_add_pd(lanes->total[0], lanes->total[1]));
    _mm256_storeu_pd(squares, _mm256_add_pd(lanes->squares[0], lanes->squares[1]));
    _mm256_storeu_ps(min, lanes->min);
    _mm256_storeu_ps(max, lanes->max);
    _mm256_storeu_si256((__m256i *)least, lanes->least_slot);
    for (int i = 1; i < 8; i++) {
        min[0] = min[0] < min[i] ? min[0] : min[i];
        max[0] = max[0] > max[i] ? max[0] : max[i];
    }
    scan->total = (total[0] + total[1]) + (total[2] + total[3]);
    scan->squares = (squares[0] + squares[1]) + (squares[2] + squares[3]);
    scan->min = min[0];
    scan->max = max[0];
    scan->least_slot = least_slot(least, 16);
}

AVX2 SPECIALIZED void scan_avx2_as(const char *data, size_t size, int type, Scan *scan)
{
    uint32_t *const tables[TABLES] = {scan->tables[0], scan->tables[1], scan->tables[2], scan->tables[3]};
    uint16_t *slots = scan->slots;
    __m256d center = _mm256_set1_pd(scan->center);
    Lanes lanes;
    lanes.total[0] = lanes.total[1] = lanes.squares[0] = lanes.squares[1] = _mm256_setzero_pd();
    lanes.min = _mm256_set1_ps(INFINITY);
    lanes.max = _mm256_set1_ps(-INFINITY);
    __m256i without_sign = lanes.least_slot = _mm256_set1_epi16(FLOAT_SLOTS - 1);
    /* Zeros have the last slot, and half of a tensor may be zeros. Each lane gets a counter of its own. */
    __m256i zero_slots = _mm256_sub_epi16(_mm256_set1_epi16(2 * FLOAT_SLOTS - 1),
                                          _mm256_setr_epi16(0, 0, 0, 0, 1, 1, 1, 1, 2, 2, 2, 2, 3, 3, 3, 3));
    for (size_t i = 0; i < size; i += AVX2_STEP) {
        _mm_prefetch((const char *)((uintptr_t)data + i * width_of(type) + PREFETCH_BYTES), _MM_HINT_T0);
        count_four(tables, slots + i);
        count_four(tables, slots + i + 4);
        count_four(tables, slots + i + 8);
        count_four(tables, slots + i + 12);
        __m256i first = scan_eight(&lanes, data, i, type, center);
        __m256i found = _mm256_packus_epi32(first, scan_eight(&lanes, data, i + 8, type, center));
        _mm256_storeu_si256((__m256i *)(slots + i), _mm256_min_epi16(found, zero_slots));
        if (type != FLOAT16) /* Its smallest values are normal as float32. */
            lanes.least_slot = _mm256_min_epi16(lanes.least_slot, _mm256_and_si256(found, without_sign));
    }
    fold_lanes(&lanes, scan);
}

/* `size` is a multiple of AVX2_STEP. */
AVX2 static void scan_avx2(const char *data, size_t size, int type, Scan *scan)
{
    if (type == FLOAT32)
        scan_avx2_as(data, size, FLOAT32, scan);
    else if (type == BFLOAT16)
        scan_avx2_as(data, size, BFLOAT16, scan);
    else
        scan_avx2_as(data, size, FLOAT16, scan);
}
