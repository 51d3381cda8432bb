/* CRC32C, by the processor's own instruction where it has one and by tables elsewhere. */

#define PY_SSIZE_T_CLEAN
#include <Python.h>
#include <stdint.h>
#include <string.h>

/* Below this, handing the GIL over costs more than the checksum. */
#define RELEASE_GIL_BYTES (1 << 20)
/* The instruction takes three cycles and can start one every cycle, so three lanes run side by side. */
#define LANE 1024

typedef uint32_t (*extend_fn)(uint32_t, const uint8_t *, size_t);

/* tables[k][b] is the state that byte b leaves once k zero bytes have followed it. */
static uint32_t tables[8][256];

static uint32_t extend_by_table(uint32_t state, const uint8_t *p, size_t n) {
    for (; n >= 8; p += 8, n -= 8) {
        state = tables[7][(state ^ p[0]) & 255] ^ tables[6][((state >> 8) ^ p[1]) & 255] ^
                tables[5][((state >> 16) ^ p[2]) & 255] ^ tables[4][(state >> 24) ^ p[3]] ^
                tables[3][p[4]] ^ tables[2][p[5]] ^ tables[1][p[6]] ^ tables[0][p[7]];
    }
    for (; n; p++, n--) state = tables[0][(state ^ *p) & 255] ^ (state >> 8);
    return state;
}

static void fill_tables(void) {
    for (uint32_t b = 0; b < 256; b++) {
        uint32_t state = b;
        for (int bit = 0; bit < 8; bit++) state = (state >> 1) ^ (state & 1 ? 0x82F63B78u : 0);
        tables[0][b] = state;
    }
    for (int k = 1; k < 8; k++)
        for (int b = 0; b < 256; b++) tables[k][b] = tables[0][tables[k - 1][b] & 255] ^ (tables[k - 1][b] >> 8);
}

#if defined(__GNUC__) && defined(__x86_64__)
#include <nmmintrin.h>
#define INSTRUCTION __attribute__((target("sse4.2")))
#define HAS_INSTRUCTION() __builtin_cpu_supports("sse4.2")
#define STEP(state, word) _mm_crc32_u64(state, word)
#elif defined(__ARM_FEATURE_CRC32) && defined(__AARCH64EL__)
#include <arm_acle.h>
#define INSTRUCTION
#define HAS_INSTRUCTION() 1
#define STEP(state, word) __crc32cd((uint32_t)(state), word)
#endif

#ifdef INSTRUCTION
/* lane_tables[k][b] is what byte k of a state, when it is b, leaves after a lane of zeros. */
static uint32_t lane_tables[4][256];

static void fill_lane_tables(void) {
    static const uint8_t zeros[LANE];
    for (int k = 0; k < 4; k++)
        for (uint32_t b = 0; b < 256; b++) {
            uint32_t rest = b & (b - 1);
            lane_tables[k][b] =
                rest ? lane_tables[k][rest] ^ lane_tables[k][b ^ rest] : extend_by_table(b << 8 * k, zeros, LANE);
        }
}

static inline uint64_t skip_lane(uint64_t state) {
    return lane_tables[0][state & 255] ^ lane_tables[1][(state >> 8) & 255] ^ lane_tables[2][(state >> 16) & 255] ^
           lane_tables[3][(state >> 24) & 255];
}

static inline uint64_t load(const uint8_t *p) {
    uint64_t word;
    memcpy(&word, p, 8);
    return word;
}

INSTRUCTION static uint32_t extend_by_instruction(uint32_t start, const uint8_t *p, size_t n) {
    uint64_t state = start;
    for (; n >= 3 * LANE; p += 3 * LANE, n -= 3 * LANE) {
        uint64_t second = 0, third = 0;
        for (size_t i = 0; i < LANE; i += 8) {
            state = STEP(state, load(p + i));
            second = STEP(second, load(p + LANE + i));
            third = STEP(third, load(p + 2 * LANE + i));
        }
        state = skip_lane(skip_lane(state) ^ second) ^ third;
    }
    for (; n >= 8; p += 8, n -= 8) state = STEP(state, load(p));
    return extend_by_table((uint32_t)state, p, n);
}
#endif

static extend_fn fastest = extend_by_table;

static PyObject *checksum(PyObject *args, extend_fn extend) {
    const uint8_t *data;
    Py_ssize_t size;
    unsigned int value = 0;
    /* The 3.10 stable ABI has no buffer protocol, but "y#" takes bytes and contiguous NumPy arrays. */
    if (!PyArg_ParseTuple(args, "y#|I", &data, &size, &value)) return NULL;
    PyThreadState *thread = size >= RELEASE_GIL_BYTES ? PyEval_SaveThread() : NULL;
    uint32_t result = ~extend(~(uint32_t)value, data, (size_t)size);
    if (thread) PyEval_RestoreThread(thread);
    return PyLong_FromUnsignedLong(result);
}

static PyObject *crc32c(PyObject *module, PyObject *args) { return checksum(args, fastest); }

static PyObject *crc32c_by_table(PyObject *module, PyObject *args) { return checksum(args, extend_by_table); }

static PyMethodDef methods[] = {
    {"crc32c", crc32c, METH_VARARGS, "The CRC32C of data, continued from value."},
    {"crc32c_by_table", crc32c_by_table, METH_VARARGS, "The same, as a processor without the instruction does it."},
    {NULL, NULL, 0, NULL},
};

static struct PyModuleDef definition = {PyModuleDef_HEAD_INIT, "_crc32c", NULL, -1, methods};

PyMODINIT_FUNC PyInit__crc32c(void) {
    fill_tables();
#ifdef INSTRUCTION
    if (HAS_INSTRUCTION()) {
        fill_lane_tables();
        fastest = extend_by_instruction;
    }
#endif
    return PyModule_Create(&definition);
}
