/* The quick way through a block of float32, bfloat16 or float16, in portable C.
 *
 * A scan assumes that every value is zero or a normal float32, and notes enough to tell afterwards whether
 * that was so. The slots that it finds are therefore counted later, during the scan of the next block, which
 * also lets the integer units count while the vector units compute.
 */

#ifdef _MSC_VER
#define SPECIALIZED static __forceinline
#else
#define SPECIALIZED static inline __attribute__((always_inline))
#endif

/* NumPy's type characters. It has no bfloat16, which comes as its bits. */
enum { FLOAT16 = 'e', BFLOAT16 = 'H', FLOAT32 = 'f', FLOAT64 = 'd' };

#define FLOAT_SLOTS (1 << 11)
#define FLOAT_BIAS 127

/* Of each sign, the first eight slots are those of subnormals. The last eight are those of NaN, and of the
 * zeros, which subtracting one wraps round. */
#define FIRST_NORMAL_SLOT 8
#define END_NORMAL_SLOT (FLOAT_SLOTS - 8)

/* Neighbours are counted in different tables, or values of one bucket would each wait for the last. */
#define TABLES 4

static const uint32_t FLOAT_CARRIES[8] = {0x46A3F, 0x7C810, 0xA012A, 0xAFB0D, 0xA98D6, 0x8BB04, 0x53F3A, 0};

typedef struct {
    double center;
    uint32_t *tables[TABLES]; /* Counts by slot, the positive ones first. */
    uint16_t *slots;          /* The last block's slots, each of which is counted and then replaced. */

    /* What the scan found. */
    double total, squares;
    float min, max;
    int least_slot; /* Of either sign. */
} Scan;

static inline size_t width_of(int type)
{
    return type == FLOAT64 ? 8 : type == FLOAT32 ? 4 : 2;
}

static inline float as_float(uint32_t bits)
{
    float value;
    memcpy(&value, &bits, sizeof value);
    return value;
}

static inline uint32_t as_bits(float value)
{
    uint32_t bits;
    memcpy(&bits, &value, sizeof bits);
    return bits;
}

static inline float from_float16(uint32_t half)
{
    uint32_t sign = (half & 0x8000) << 16, magnitude = half & 0x7FFF;
    uint32_t rebias = magnitude < 0x7C00 ? FLOAT_BIAS - 15 : 255 - 31;
    uint32_t normal = (magnitude << 13) + (rebias << 23);
    uint32_t subnormal = as_bits((float)(int32_t)magnitude / (1 << 24));
    uint32_t is_subnormal = 0 - (uint32_t)(magnitude < 0x400); /* A branch would not vectorise. */
    return as_float(sign | (subnormal & is_subnormal) | (normal & ~is_subnormal));
}

/* memcpy reads from any alignment, and compiles to a plain load. */
SPECIALIZED float load_float(const char *data, size_t i, int type)
{
    uint32_t bits;
    uint16_t half;
    if (type == FLOAT32) {
        memcpy(&bits, data + 4 * i, 4);
        return as_float(bits);
    }
    memcpy(&half, data + 2 * i, 2);
    return type == BFLOAT16 ? as_float((uint32_t)half << 16) : from_float16(half);
}

SPECIALIZED void load_floats_as(const char *data, size_t size, int type, float *values)
{
    for (size_t i = 0; i < size; i++)
        values[i] = load_float(data, i, type);
}

static void load_floats(const char *data, size_t size, int type, float *values)
{
    if (type == FLOAT32)
        load_floats_as(data, size, FLOAT32, values);
    else if (type == BFLOAT16)
        load_floats_as(data, size, BFLOAT16, values);
    else
        load_floats_as(data, size, FLOAT16, values);
}

/* Turns a float's bits into an integer of the same order, and back. Compilers vectorise a minimum of
 * integers, but not one of floats. */
static inline int32_t ordered(uint32_t bits)
{
    return (int32_t)(bits ^ ((0 - (bits >> 31)) >> 1));
}

static void scan_range(const float *values, size_t size, Scan *scan)
{
    int32_t min = INT32_MAX, max = INT32_MIN;
    for (size_t i = 0; i < size; i++) {
        int32_t key = ordered(as_bits(values[i]));
        min = key < min ? key : min;
        max = key > max ? key : max;
    }
    scan->min = as_float((uint32_t)ordered((uint32_t)min));
    scan->max = as_float((uint32_t)ordered((uint32_t)max));
}

static void scan_sums_and_slots(const float *values, size_t size, Scan *scan)
{
    uint16_t *slots = scan->slots;
    double center = scan->center, total = 0, squares = 0;
    for (size_t i = 0; i < size; i++) {
        double distance = values[i] - center;
        total += distance;
        squares += distance * distance;
        uint32_t below = as_bits(values[i]) - 1;
        scan->tables[i % TABLES][slots[i]]++;
        slots[i] = (uint16_t)((below + FLOAT_CARRIES[(below >> 20) & 7]) >> 20);
    }
    scan->total = total;
    scan->squares = squares;
}

static int least_slot(const uint16_t *slots, size_t size)
{
    int16_t least = FLOAT_SLOTS;
    for (size_t i = 0; i < size; i++) {
        int16_t slot = (int16_t)(slots[i] % FLOAT_SLOTS);
        least = slot < least ? slot : least;
    }
    return least;
}

/* What compilers can vectorise has a loop of its own. The block stays in the cache between them. */
static void scan_portable(const char *data, size_t size, int type, Scan *scan)
{
    float values[BLOCK];
    load_floats(data, size, type, values);
    scan_range(values, size, scan);
    scan_sums_and_slots(values, size, scan);
    scan->least_slot = least_slot(scan->slots, size);
}
