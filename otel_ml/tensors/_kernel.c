/* A tensor's statistics and exponential histogram in one pass, without the GIL. _kernel.pyi has the types. */

#include <Python.h>

#include "_kernel_tally.h"

#include "_kernel_scan.h"

#if defined(__x86_64__) || (defined(_M_X64) && !defined(_M_ARM64EC))
#define X86_64 1
#include "_kernel_avx2.h"
#else
#define X86_64 0
#include <fenv.h>
#endif

/* Values between two drains of the 32-bit counters. */
#define STRETCH ((size_t)1 << 30)

/* Taking the GIL back from a busy thread costs milliseconds, so a few microseconds' work keeps it. */
#define WORTH_RELEASING (1 << 14)

/* Below this many values, clearing and adding up several tables costs more than they save. */
#define WORTH_TABLES (1 << 14)

static int avx2_available;

/* The thread may have been set to flush subnormals to zero, or to trap on NaN. */
#if X86_64
typedef unsigned FloatMode;

static void enter_default_mode(FloatMode *saved)
{
    *saved = _mm_getcsr();
    _mm_setcsr(_MM_MASK_MASK);
}

static void restore_mode(const FloatMode *saved)
{
    _mm_setcsr(*saved);
}
#else
typedef fenv_t FloatMode;

static void enter_default_mode(FloatMode *saved)
{
    fegetenv(saved);
    fesetenv(FE_DFL_ENV);
}

static void restore_mode(const FloatMode *saved)
{
    fesetenv(saved);
}
#endif

typedef struct {
    Tally tally;
    double doubles[BLOCK];
    uint32_t tables[TABLES][2 * FLOAT_SLOTS + 200]; /* Padded, so that they use different cache sets. */
    uint16_t slots[BLOCK];
} Workspace;

static size_t at_most(size_t size, size_t limit)
{
    return size < limit ? size : limit;
}

/* Fill the waiting slots with one that belongs to no bucket. */
static void discard_slots(Workspace *work, size_t size)
{
    for (size_t i = 0; i < size; i++)
        work->slots[i] = END_NORMAL_SLOT;
}

/* Add up to `size` values, and return how many. A block with NaN, Inf or subnormals is done over. */
static size_t add_block(Workspace *work, Scan *scan, const char *data, size_t size, int type, int use_avx2)
{
    Tally *tally = &work->tally;
    scan->center = tally->count ? tally->center : load_float(data, 0, type);
#if X86_64
    if (use_avx2 && size >= AVX2_STEP) {
        size -= size % AVX2_STEP;
        scan_avx2(data, size, type, scan);
    } else
#endif
        scan_portable(data, size, type, scan);
    if (isfinite(scan->squares) && scan->least_slot >= FIRST_NORMAL_SLOT && tally->zoom == 1) {
        add_range(tally, scan->min, scan->max);
        add_sums(tally, size, scan->center, scan->total, scan->squares);
    } else {
        discard_slots(work, size);
        for (size_t i = 0; i < size; i++)
            work->doubles[i] = load_float(data, i, type);
        add_doubles(tally, (const char *)work->doubles, size, work->doubles);
    }
    return size;
}

static void drain_table(Tally *tally, const uint32_t *table)
{
    for (int sign = 0; sign < 2; sign++) {
        const uint32_t *counts = table + sign * FLOAT_SLOTS;
        for (int group = FIRST_NORMAL_SLOT; group < END_NORMAL_SLOT; group += 8) {
            uint64_t words[4];
            memcpy(words, counts + group, sizeof words);
            if (!(words[0] | words[1] | words[2] | words[3]))
                continue;
            int first = group + 8 * (DOUBLE_BIAS - FLOAT_BIAS);
            cover_slots(tally, first, first + 8);
            for (int i = 0; i < 8; i++)
                tally->counts[sign][first + i] += counts[group + i];
        }
    }
}

static void add_floats(Workspace *work, const char *data, size_t size, int type, int use_avx2)
{
    size_t tables = size < WORTH_TABLES ? 1 : TABLES, waiting = at_most(size, BLOCK);
    Scan scan = {.slots = work->slots};
    for (size_t i = 0; i < TABLES; i++)
        scan.tables[i] = work->tables[i % tables];
    memset(work->tables, 0, tables * sizeof work->tables[0]);
    discard_slots(work, waiting);
    for (size_t done = 0; done < size;) {
        const char *block = data + done * width_of(type);
        done += add_block(work, &scan, block, at_most(size - done, BLOCK), type, use_avx2);
    }
    for (size_t i = 0; i < waiting; i++)
        scan.tables[i % TABLES][work->slots[i]]++;
    for (size_t i = 0; i < tables; i++)
        drain_table(&work->tally, work->tables[i]);
}

static void add_span(Workspace *work, const char *data, size_t size, int type, int use_avx2)
{
    FloatMode mode;
    enter_default_mode(&mode);
    size_t step = type == FLOAT64 ? BLOCK : STRETCH;
    for (size_t done = 0; done < size; done += step) {
        const char *start = data + done * width_of(type);
        if (type == FLOAT64)
            add_doubles(&work->tally, start, at_most(size - done, step), work->doubles);
        else
            add_floats(work, start, at_most(size - done, step), type, use_avx2);
    }
    restore_mode(&mode);
}

/* Add one `(address, size, type)`. On failure, an exception is set. */
static void add_span_object(Workspace *work, PyObject *span, int use_avx2)
{
    unsigned long long address;
    Py_ssize_t size;
    int type;
    if (!PyArg_ParseTuple(span, "KnC", &address, &size, &type))
        return;
    int is_known = type == FLOAT16 || type == BFLOAT16 || type == FLOAT32 || type == FLOAT64;
    if (!is_known || size < 0 || (size && !address)) {
        PyErr_Format(PyExc_ValueError, "%R is not a span of floats", span);
        return;
    }
    PyThreadState *thread = size >= WORTH_RELEASING ? PyEval_SaveThread() : NULL;
    add_span(work, (const char *)(uintptr_t)address, (size_t)size, type, use_avx2);
    if (thread)
        PyEval_RestoreThread(thread);
}

/* One sign's `(offset, counts)` without zeros at the ends. Its counts are taken off `*rest`. */
static PyObject *build_buckets(const Tally *tally, int sign, uint64_t *rest)
{
    const uint64_t *counts = tally->counts[sign];
    int first = tally->first, end = tally->end;
    while (first < end && !counts[first])
        first++;
    while (first < end && !counts[end - 1])
        end--;
    PyObject *tuple = PyTuple_New(end - first);
    for (int slot = first; tuple && slot < end; slot++) {
        PyObject *count = PyLong_FromUnsignedLongLong(counts[slot]);
        if (!count || PyTuple_SetItem(tuple, slot - first, count) < 0)
            Py_CLEAR(tuple);
        *rest -= counts[slot];
    }
    if (tuple) /* Numbers make no cycle, and the collector would visit each to find that out. */
        PyObject_GC_UnTrack(tuple);
    return Py_BuildValue("iN", first < end ? first - 8 * DOUBLE_BIAS : 0, tuple);
}

static PyObject *build_statistics(const Tally *tally, uint64_t zeros)
{
    /* Volatile keeps the arithmetic between the two changes of mode. */
    volatile double min = NAN, max = NAN, mean = NAN, std = NAN, l2 = 0;
    if (tally->count) {
        FloatMode mode;
        enter_default_mode(&mode);
        volatile double size = (double)tally->count;
        double shift = tally->total / size, center = tally->center + shift;
        double spread = fmax(tally->squares - tally->total * shift, 0);
        min = tally->min;
        max = tally->max;
        mean = center / tally->zoom;
        std = fmin(sqrt(spread / size) / tally->zoom, fmax(-min, max));
        l2 = sqrt(spread + size * center * center) / tally->zoom;
        restore_mode(&mode);
    }
    return Py_BuildValue("KdddddKKK", (unsigned long long)tally->count, min, max, mean, std, l2,
                         (unsigned long long)zeros, (unsigned long long)tally->nans,
                         (unsigned long long)tally->infs);
}

static PyObject *build_result(const Tally *tally)
{
    uint64_t zeros = tally->count;
    PyObject *positive = build_buckets(tally, 0, &zeros);
    PyObject *negative = positive ? build_buckets(tally, 1, &zeros) : NULL;
    PyObject *statistics = negative ? build_statistics(tally, zeros) : NULL;
    return Py_BuildValue("NNN", statistics, positive, negative);
}

static PyObject *summarize(PyObject *module, PyObject *arguments)
{
    PyObject *spans, *span;
    int use_avx2;
    if (!PyArg_ParseTuple(arguments, "Op", &spans, &use_avx2) || !(spans = PyObject_GetIter(spans)))
        return NULL;
    Workspace *work = PyMem_Malloc(sizeof *work);
    if (!work) {
        Py_DECREF(spans);
        return PyErr_NoMemory();
    }
    start_tally(&work->tally);
    while (!PyErr_Occurred() && (span = PyIter_Next(spans))) {
        add_span_object(work, span, use_avx2 && avx2_available);
        Py_DECREF(span);
    }
    PyObject *result = PyErr_Occurred() ? NULL : build_result(&work->tally);
    PyMem_Free(work);
    Py_DECREF(spans);
    return result;
}

static PyObject *has_avx2(PyObject *module, PyObject *unused)
{
    return PyBool_FromLong(avx2_available);
}

static PyMethodDef methods[] = {
    {"summarize", summarize, METH_VARARGS, "The statistics and buckets of some spans of memory."},
    {"has_avx2", has_avx2, METH_NOARGS, "Whether this processor runs the AVX2 scan."},
    {NULL, NULL, 0, NULL},
};

static PyModuleDef definition = {PyModuleDef_HEAD_INIT, "_kernel", NULL, 0, methods};

PyMODINIT_FUNC PyInit__kernel(void)
{
#if X86_64
    avx2_available = detect_avx2();
#endif
    return PyModuleDef_Init(&definition);
}
