/* Bucket counts in the three forms that they are written in. A model has tens of thousands at each step. */

#define PY_SSIZE_T_CLEAN
#include <Python.h>
#include <stdint.h>

/* Writes `size` counts, and returns the end of what it wrote. */
typedef char *(*Format)(char *out, const uint64_t *counts, Py_ssize_t size);

#define MOST_BYTES 23 /* For one count in any form: twenty digits, two quotes and a comma. */

static char *as_json(char *out, const uint64_t *counts, Py_ssize_t size)
{
    for (Py_ssize_t i = 0; i < size; i++) {
        char digits[20];
        int length = 0;
        for (uint64_t rest = counts[i]; rest || !length; rest /= 10)
            digits[length++] = (char)('0' + rest % 10);
        if (i)
            *out++ = ',';
        *out++ = '"';
        while (length)
            *out++ = digits[--length];
        *out++ = '"';
    }
    return out;
}

static char *as_varints(char *out, const uint64_t *counts, Py_ssize_t size)
{
    for (Py_ssize_t i = 0; i < size; i++) {
        uint64_t rest = counts[i];
        for (; rest > 127; rest >>= 7)
            *out++ = (char)(rest | 128);
        *out++ = (char)rest;
    }
    return out;
}

static char *as_narrowest(char *out, const uint64_t *counts, Py_ssize_t size)
{
    uint64_t bits = 0;
    for (Py_ssize_t i = 0; i < size; i++)
        bits |= counts[i];
    int width = bits >> 32 ? 8 : bits >> 16 ? 4 : bits >> 8 ? 2 : 1;
    for (Py_ssize_t i = 0; i < size; i++)
        for (int byte = 0; byte < width; byte++)
            *out++ = (char)(counts[i] >> 8 * byte);
    return out;
}

/* On failure, an exception is set. */
static uint64_t read_count(PyObject *item)
{
    /* The short way is for an `int` that is sure to fit. */
    int overflow;
    long small = PyLong_CheckExact(item) ? PyLong_AsLongAndOverflow(item, &overflow) : -1;
    if (small >= 0)
        return (uint64_t)small;
    PyObject *number = PyNumber_Index(item);
    uint64_t count = number ? PyLong_AsUnsignedLongLong(number) : UINT64_MAX;
    Py_XDECREF(number);
    return count;
}

static PyObject *encode(PyObject *sequence, Format format, PyObject *(*build)(const char *, Py_ssize_t))
{
    PyObject *tuple = PySequence_Tuple(sequence), *result = NULL;
    if (!tuple)
        return NULL;
    Py_ssize_t size = PyTuple_Size(tuple);
    uint64_t *counts = PyMem_Calloc((size_t)size + 1, sizeof *counts + MOST_BYTES);
    if (!counts)
        PyErr_NoMemory();
    for (Py_ssize_t i = 0; counts && i < size; i++)
        if ((counts[i] = read_count(PyTuple_GetItem(tuple, i))) == UINT64_MAX && PyErr_Occurred())
            break;
    if (!PyErr_Occurred()) {
        char *start = (char *)(counts + size);
        result = build(start, format(start, counts, size) - start);
    }
    PyMem_Free(counts);
    Py_DECREF(tuple);
    return result;
}

static PyObject *quoted(PyObject *module, PyObject *counts)
{
    return encode(counts, as_json, PyUnicode_FromStringAndSize);
}

static PyObject *varints(PyObject *module, PyObject *counts)
{
    return encode(counts, as_varints, PyBytes_FromStringAndSize);
}

static PyObject *narrowest(PyObject *module, PyObject *counts)
{
    return encode(counts, as_narrowest, PyBytes_FromStringAndSize);
}

static PyMethodDef methods[] = {
    {"quoted", quoted, METH_O, "As the items of a JSON array of strings."},
    {"varints", varints, METH_O, "As the content of a packed protobuf field."},
    {"narrowest", narrowest, METH_O, "Little-endian, in as few of 1, 2, 4 or 8 bytes each as hold them all."},
    {NULL, NULL, 0, NULL},
};

static PyModuleDef definition = {PyModuleDef_HEAD_INIT, "_counts", NULL, 0, methods};

PyMODINIT_FUNC PyInit__counts(void)
{
    return PyModuleDef_Init(&definition);
}
