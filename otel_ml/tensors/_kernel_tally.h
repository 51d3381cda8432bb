/* The running state of one summary, and the general way to add to it: as doubles, whatever their value.
 *
 * _slots.py explains how a slot, which numbers a bucket, follows from a float's bits.
 */

#include <math.h>
#include <stdint.h>
#include <string.h>

/* Values between two moves of the center. A block and its slots stay in the first-level cache. */
#define BLOCK 2048

#define DOUBLE_SLOTS (1 << 14)
#define DOUBLE_BIAS 1023
#define DOUBLE_SIGN (UINT64_C(1) << 63)
#define DOUBLE_INFINITY (UINT64_C(0x7FF) << 52)
#define DOUBLE_SMALLEST_NORMAL (UINT64_C(1) << 52)

static const uint64_t DOUBLE_CARRIES[8] = {
    0x8D47C382AE86,  0xF901F5CE48EB,  0x140252AC9D5D9, 0x15F619980C434,
    0x1531ABDD55F25, 0x1176066A52C53, 0xA7E723045B79,  0,
};

typedef struct {
    uint64_t count, nans, infs;
    double min, max;

    /* The sum and the sum of squares of `value * zoom - center`. The center follows the mean, so that
     * nothing cancels, and the zoom is 1 unless the squares would leave the range of a double. */
    double zoom, center, total, squares;

    /* By sign and slot. Only slots from `first` up to `end` have been cleared: clearing them all would
     * take longer than summarising a small tensor. */
    int first, end;
    uint64_t counts[2][DOUBLE_SLOTS];
} Tally;

static void start_tally(Tally *tally)
{
    tally->count = tally->nans = tally->infs = 0;
    tally->min = INFINITY;
    tally->max = -INFINITY;
    tally->zoom = 1;
    tally->center = tally->total = tally->squares = 0;
    tally->first = tally->end = 0;
}

static void clear_slots(Tally *tally, int first, int end)
{
    for (int sign = 0; sign < 2; sign++)
        memset(&tally->counts[sign][first], 0, (size_t)(end - first) * sizeof(uint64_t));
}

/* Make the slots from `first` up to `end` ready for counting. */
static void cover_slots(Tally *tally, int first, int end)
{
    if (tally->first == tally->end)
        tally->first = tally->end = first;
    if (first < tally->first) {
        clear_slots(tally, first, tally->first);
        tally->first = first;
    }
    if (end > tally->end) {
        clear_slots(tally, tally->end, end);
        tally->end = end;
    }
}

static void add_range(Tally *tally, double min, double max)
{
    tally->min = min < tally->min ? min : tally->min;
    tally->max = max > tally->max ? max : tally->max;
}

/* Add the sums of `count` more values, then move the center to the new mean. They were taken about
 * `center`, which is the tally's own unless these are its first values. */
static void add_sums(Tally *tally, size_t count, double center, double total, double squares)
{
    tally->count += count;
    total += tally->total;
    double size = (double)tally->count;
    tally->center = center + total / size;
    double move = tally->center - center;
    tally->squares += squares - move * (2 * total - size * move);
    tally->total = total - size * move;
}

static void adjust_zoom(Tally *tally)
{
    double peak = tally->max > -tally->min ? tally->max : -tally->min;
    double zoom = peak > 1e90 ? ldexp(1, -600) : peak < 1e-90 && peak > 0 ? ldexp(1, 600) : 1;
    double change = zoom / tally->zoom;
    tally->center *= change;
    tally->total *= change;
    tally->squares = tally->squares * change * change;
    tally->zoom = zoom;
}

static inline uint64_t bits_of_double(double value)
{
    uint64_t bits;
    memcpy(&bits, &value, sizeof bits);
    return bits;
}

static inline int double_slot(uint64_t below)
{
    return (int)((below + DOUBLE_CARRIES[(below >> 49) & 7]) >> 49);
}

typedef struct {
    size_t count;
    double min, max;
    uint64_t least; /* One less than the bits of the smallest magnitude other than zero. */
} Finite;

/* Copy the finite values to `kept`, and count the others. */
static Finite keep_finite(Tally *tally, const char *data, size_t size, double *kept)
{
    size_t count = 0, nans = 0;
    double min = INFINITY, max = -INFINITY;
    uint64_t least = UINT64_MAX;
    for (size_t i = 0; i < size; i++) {
        double value;
        memcpy(&value, data + i * sizeof value, sizeof value);
        uint64_t magnitude = bits_of_double(value) & ~DOUBLE_SIGN;
        if (magnitude >= DOUBLE_INFINITY) {
            nans += magnitude > DOUBLE_INFINITY;
            continue;
        }
        least = magnitude - 1 < least ? magnitude - 1 : least;
        min = min < value ? min : value;
        max = max > value ? max : value;
        kept[count++] = value;
    }
    tally->nans += nans;
    tally->infs += size - count - nans;
    return (Finite){count, min, max, least};
}

static void count_doubles(Tally *tally, const double *values, Finite finite)
{
    /* OpenTelemetry counts every subnormal double with the smallest normal one. */
    uint64_t lowest = finite.least < DOUBLE_SMALLEST_NORMAL ? DOUBLE_SMALLEST_NORMAL - 1 : finite.least;
    uint64_t highest = bits_of_double(finite.max > -finite.min ? finite.max : -finite.min) - 1;
    cover_slots(tally, double_slot(lowest), double_slot(highest > lowest ? highest : lowest) + 1);
    for (size_t i = 0; i < finite.count; i++) {
        uint64_t bits = bits_of_double(values[i]), magnitude = bits & ~DOUBLE_SIGN;
        uint64_t below = (magnitude > lowest ? magnitude : lowest + 1) - 1;
        tally->counts[bits >> 63][double_slot(below)] += magnitude != 0;
    }
}

static void sum_doubles(Tally *tally, const double *values, size_t count)
{
    double zoom = tally->zoom, center = tally->count ? tally->center : values[0] * zoom;
    double total = 0, squares = 0;
    for (size_t i = 0; i < count; i++) {
        double distance = values[i] * zoom - center;
        total += distance;
        squares += distance * distance;
    }
    add_sums(tally, count, center, total, squares);
}

/* Add a block of any doubles. `scratch` has room for them, and may be where they are. */
static void add_doubles(Tally *tally, const char *data, size_t size, double *scratch)
{
    Finite finite = keep_finite(tally, data, size, scratch);
    if (!finite.count)
        return;
    if (finite.least != UINT64_MAX)
        count_doubles(tally, scratch, finite);
    add_range(tally, finite.min, finite.max);
    adjust_zoom(tally);
    sum_doubles(tally, scratch, finite.count);
}
